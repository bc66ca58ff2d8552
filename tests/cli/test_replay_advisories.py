import json

import numpy as np

from support.console_harness import run_command


def test_replay_and_evaluate_report_changes_and_fleet_divergence(tmp_path):
    archive, output, episodes, summary = (
        tmp_path / name for name in ("fleet.csv", "out.jsonl", "episodes.jsonl", "summary.json")
    )
    days = np.arange(50)
    leaks = {"a": 0 * days, "b": 0.05 * np.maximum(days - 35, 0), "c": 0.02 * days, "d": 0 * days}
    noise = np.random.default_rng(0).normal(0, 0.003, len(days))
    rows = [
        f"{source},{np.datetime64('2030-01-01') + day}T00:00:00Z,tank,{20 - leak[day] + noise[day]}"
        for source, leak in leaks.items()
        for day in days
    ]
    archive.write_text("\n".join(["source,time,channel,value", *rows]))
    options = ("--detector", "limits", "--jobs", 1)
    result = run_command(
        "replay", archive, "--episodes", episodes, "--advisories", output, *options
    )
    assert result.exit_code == 0, result.output
    advisories = list(map(json.loads, output.read_text().splitlines()))
    assert [(entry["source"], entry["reference"]) for entry in advisories] == [
        ("b", "history"),
        ("c", "fleet"),
    ]
    assert "advisory_id" not in episodes.read_text()
    assert "Advisories" in run_command("evaluate", archive, "--json", summary, *options).output
    assert json.loads(summary.read_text())["advisories"] == advisories
