"""Compares the episodes and advisories of `midwatch run` with those of `midwatch replay`.

The daemon is fed through Mosquitto, with default settings: one source from each of two public data
sets, and a file of CCSDS packets with slow drifts.

python -m benchmarks.live_equals_replay [DATA_SET | packets]...
"""

import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd

from benchmarks.live_packets import DriftingTelemetry, write_packet_database
from benchmarks.measure import PUBLIC_DATA, report_measurement
from support.harness import DaemonHarness, run_midwatch, wait_until

# Scores differ by rounding, and an open episode's end advances without a message.
COMPARED_KEYS = (
    "state",
    "severity",
    "close_reason",
    "start",
    "detected_at",
    "end",
    "channels",
    "model",
)


def compare_data_set(directory: Path, data_set: str) -> bool:
    table = pd.read_parquet(PUBLIC_DATA / data_set / "telemetry.parquet")
    name = min(table["source"].unique())
    table = table[table["source"] == name]
    table.to_parquet(path := directory / "source.parquet")
    print(f"{data_set}, {name}: {len(table):,} samples")
    return compare_live_with_replay(directory, [path], len(table), {}, min_advisory_count=0)


def compare_packet_file(directory: Path) -> bool:
    telemetry = DriftingTelemetry(13_000, 8, is_ccsds=True)
    packets = [packet for _, packet in telemetry.generate_packets()]
    (path := directory / "pass.ccsds").write_bytes(b"".join(packets))
    settings = write_packet_database(directory, telemetry.channel_names)
    print(f"{len(packets):,} CCSDS packets: {telemetry.values.size:,} samples")
    arguments = [path, "--name", telemetry.source]
    return compare_live_with_replay(
        directory, arguments, telemetry.values.size, settings, min_advisory_count=1
    )


def read_json_lines(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def compare_live_with_replay(
    directory: Path, arguments: list, sample_count: int, settings: dict, min_advisory_count: int
) -> bool:
    """`arguments` name the archive for `replay` and `play`."""
    harness = DaemonHarness(directory, **settings)
    daemon = harness.daemon
    arguments = [*arguments, "--config", daemon.config_path]
    episode_path, advisory_path = directory / "episodes.jsonl", directory / "advisories.jsonl"
    outputs = ["--episodes", episode_path, "--advisories", advisory_path]
    run_midwatch("replay", *arguments, *outputs).check_returncode()
    replayed = read_json_lines(episode_path)
    with harness:
        run_midwatch("play", *arguments, "--speed", 0).check_returncode()
        daemon.wait_for_metric("midwatch_samples_total", sample_count, timeout=1800)
        for gauge in ("backlog_samples", "training", "outbox_pending"):
            wait_until(lambda: not daemon.get_metric(f"midwatch_{gauge}"), gauge, 1800, interval=1)  # noqa: B023
        swap_count, open_episodes = (
            daemon.get_metric("midwatch_model_swaps_total"),
            daemon.call_api("episodes"),
        )
        advisory_lists = daemon.call_api("advisories?recent=10000")
        live_advisories = advisory_lists["open"] + advisory_lists["recent"]
        daemon.stop()
        live = {episode["episode_id"]: episode for episode in harness.get_episodes()}
    live |= {
        episode["episode_id"]: episode
        for episode in open_episodes["active"]
        if episode["episode_id"] in live
    }
    live_set, replay_set = (
        {
            (episode["episode_id"], *(str(episode[key]) for key in COMPARED_KEYS))
            for episode in episodes
        }
        for episodes in (live.values(), replayed)
    )
    for difference in sorted(live_set ^ replay_set):
        print("only live:" if difference in live_set else "only in replay:", *difference)
    live_lines, replay_lines = (
        {json.dumps(advisory, sort_keys=True) for advisory in advisories}
        for advisories in (live_advisories, read_json_lines(advisory_path))
    )
    for difference in sorted(live_lines ^ replay_lines):
        print("only live:" if difference in live_lines else "only in replay:", difference)
    verdicts = [
        report_measurement("  episodes on alerts/episodes", len(live), at_least=1),
        report_measurement("  model swaps", swap_count, at_least=1),
        report_measurement("  differences from replay", len(live_set ^ replay_set), at_most=0),
        report_measurement("  advisories", len(live_lines), at_least=min_advisory_count),
        report_measurement("  differences from replay", len(live_lines ^ replay_lines), at_most=0),
    ]
    return all(verdicts)


def main(*data_sets: str) -> None:
    passed = True
    for data_set in data_sets or ("asd", "lasp_faults", "packets"):
        with TemporaryDirectory() as directory:
            if data_set == "packets":
                passed &= compare_packet_file(Path(directory))
            else:
                passed &= compare_data_set(Path(directory), data_set)
    sys.exit(not passed)


if __name__ == "__main__":
    main(*sys.argv[1:])
