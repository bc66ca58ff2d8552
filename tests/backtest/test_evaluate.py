import json
import subprocess
import sys
from unittest.mock import Mock

import pandas as pd
import pytest

from midwatch.backtest.archives import directories
from support.labelled_archive import run_command, run_evaluate, write_labelled_archive

LIMITS = ("--detector", "limits")


def get_counts(metrics):
    return metrics["caught"], metrics["missed"], metrics["false"]


def test_summary_metrics_match_hand_computed_values(archive_arguments, tmp_path):
    summary = run_evaluate(tmp_path, *archive_arguments, *LIMITS)
    row = summary["rows"]["limits"]
    assert get_counts(row["figures"]) == (4, 1, 2)
    assert get_counts(row["by_source"]["K8"]) == (2, 0, 0)
    assert row["rare_events"] == {"events": 1, "caught": 1}
    hours = 2 * (20 * 24 - 1 / 6)
    assert row["figures"]["false_per_month"] == pytest.approx(2 * 720 / (hours - 6))
    assert row["figures"]["share_in_alarm"] == pytest.approx(7 / hours)
    assert row["figures"]["false_per_catch"] == 0.5
    assert row["figures"]["median_delay_seconds"] == 0
    assert row["esa_adb"]["anomalies"]["channel"]["recall"] == pytest.approx(4 / 5)
    assert row["esa_adb"]["anomalies_and_rare_events"]["event_wise"]["recall"] == 5 / 6
    assert row["cumulative"][0]["f05"] is None
    assert row["cumulative"][12]["f05"] == 1
    assert row["cumulative"][-1]["f05"] == row["figures"]["f05"]
    assert [episode["verdict"] for episode in row["episodes"]].count("false") == 2
    missed = [
        event["id"] for event in summary["events"] if event["delay_seconds"]["limits"] is None
    ]
    assert missed == ["e9"]


def test_sweep_matches_replay_at_each_threshold(archive_arguments, tmp_path):
    scales = (1, 2, 8)
    specs = [f"--detector=limits:threshold.scale={scale}" for scale in scales]
    rows = list(
        run_evaluate(tmp_path, *archive_arguments, "--split", "2030-01-04", *specs)["rows"].values()
    )
    sweep = {point.pop("scale"): point for point in rows[0]["sweep"]}
    assert [sweep[scale] for scale in scales] == [row["figures"] for row in rows]
    assert [get_counts(sweep[scale]) for scale in scales] == [(4, 1, 2), (4, 1, 0), (0, 5, 0)]


def test_fault_in_training_data_widens_limits_unless_excluded(archive_arguments, tmp_path):
    arguments = (*archive_arguments, *LIMITS, "--source", "K7", "--split", "50%")
    config = write_config_keeping_alarms(tmp_path)
    included = run_evaluate(tmp_path, *arguments, "-c", config)
    assert get_counts(included["rows"]["limits"]["figures"]) == (0, 1, 0)
    excluded = run_evaluate(tmp_path, *arguments, "--leave-out-events")
    assert get_counts(excluded["rows"]["limits"]["figures"]) == (1, 0, 0)


def write_config_keeping_alarms(directory):
    (directory / "plain.yaml").write_text("training: {leave_out_alarms: false}")
    return directory / "plain.yaml"


def test_configured_limits_and_settings_files_become_variants(archive_arguments, tmp_path):
    (config := tmp_path / "site.yaml").write_text(
        "mqtt: {host: private.invalid}\nchannels: {volts: {limits: {high: 30}}}"
    )
    (wide := tmp_path / "wide.yaml").write_text(
        "detector: limits\ndetectors: {limits: {margin: 9}}"
    )
    summary = run_evaluate(tmp_path, *archive_arguments, "-c", config, "--variant", wide, *LIMITS)
    assert summary["baseline"] == "stated limits alone"
    assert {name: get_counts(row["figures"]) for name, row in summary["rows"].items()} == {
        "stated limits alone": (2, 3, 0),
        "limits": (4, 1, 2),
        str(wide): (2, 3, 0),
    }
    assert "private.invalid" not in json.dumps(summary)


def test_limits_detector_is_added_as_baseline(archive_arguments):
    lines = run_command("evaluate", *archive_arguments, "--detector", "zscore").stdout.splitlines()
    assert lines[3].split()[:5] == ["limits", "(baseline)", "4", "1", "2"]
    assert lines[4].startswith("zscore")


def test_archive_is_parsed_once_for_all_rows(archive_arguments, tmp_path, monkeypatch):
    read_samples = Mock(wraps=directories.read_samples)
    monkeypatch.setattr(directories, "read_samples", read_samples)
    specs = [f"--detector=limits:margin={margin}" for margin in (1, 2)]
    run_command("evaluate", archive_arguments[0], *specs, "--report", tmp_path / "report.html")
    assert read_samples.call_count == 1


def test_without_labels_episodes_are_counted_and_listed(archive_arguments, tmp_path):
    row = run_evaluate(tmp_path, archive_arguments[0], *LIMITS)["rows"]["limits"]
    assert row["figures"]["episodes_per_month"] == pytest.approx(7 / 40 * 30, rel=1e-3)
    assert "false" not in row["figures"]
    output = run_command("evaluate", archive_arguments[0], *LIMITS).stdout
    assert all(episode["summary"] in output for episode in row["episodes"])


def test_marks_suppress_recurrences_but_not_a_different_fault(tmp_path):
    manoeuvres = [("K7", start_day, "amps", 3, "rare_event") for start_day in (4, 4.5, 8, 12)]
    archive_arguments = write_labelled_archive(
        tmp_path, [*manoeuvres, ("K7", 16, "amps", -9, "anomaly")]
    )
    unmarked, marked = (
        run_evaluate(tmp_path, *archive_arguments, *LIMITS, *marks)["rows"]["limits"]
        for marks in ([], ["--marks-every", "1d"])
    )
    assert unmarked["rare_events"]["caught"] == 4
    # The second manoeuvre occurs before the first is reviewed.
    assert [episode["events"] for episode in marked["episodes"]] == [["e4"], ["e4.5"], ["e16"]]
    assert marked["marks"] == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--split", "published"], "no published split"),
        (["--split", "01/02/2030"], "neither a time"),
        (["--split", "nan%"], "neither a time"),
        (["--split", "2031-01-01"], "is not between 2030-01-01"),
        (["--from", "100%"], "is not between"),
        (["--leave-out-events"], "need --labels"),
    ],
)
def test_invalid_plan_options_are_reported(archive_arguments, arguments, message):
    assert message in run_command("evaluate", archive_arguments[0], *arguments, exit_code=1).output


@pytest.mark.slow
@pytest.mark.parametrize(("name", "spec"), [("asd", "limits:margin=0"), ("smap_msl", "limits")])
def test_metrics_match_independent_scorer(public_data, tmp_path, name, spec):
    directory = public_data / name
    arguments = (directory / "telemetry.parquet", "--labels", directory / "labels.csv")
    row = run_evaluate(tmp_path, *arguments, "--detector", spec)["rows"][spec]
    (episodes := tmp_path / "out.jsonl").write_text("\n".join(map(json.dumps, row["episodes"])))
    scorer_command = [
        sys.executable,
        public_data.parent / "tools" / "judge.py",
        directory,
        episodes,
    ]
    expected = json.loads(subprocess.run(scorer_command, capture_output=True, check=True).stdout)
    metrics = row["figures"]
    assert expected["caught"] > 0 < expected["false"]
    assert expected.pop("median_delay_min") == round(metrics["median_delay_seconds"] / 60, 1)
    assert expected.pop("false_per_month") == round(metrics["false_per_month"], 2)
    assert expected == {key: round(metrics[key], 3) for key in expected}


def test_outlying_timestamp_does_not_dilute_rates(archive_arguments, tmp_path):
    table = pd.read_parquet(archive_arguments[0])
    outlier = table[:1].assign(time=pd.Timestamp("2000-01-01", tz="UTC"))
    pd.concat([outlier, table]).to_parquet(tmp_path / "stray.parquet", index=False)
    summary = run_evaluate(tmp_path, tmp_path / "stray.parquet", *LIMITS)
    assert summary["sources"][0]["start"] == "2030-01-01T00:00:00Z"
