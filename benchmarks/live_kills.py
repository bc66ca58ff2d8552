"""Compares runs with random SIGKILLs and broker restarts against an uninterrupted run.

Three sources have limit violations, spikes and slow drifts. One sends JSON, and two send CCSDS
packets. The limit comes from the XTCE file.

Each daemon is forked from a server that has only imported the code, so that kills land in message
processing and not in imports.

python -m benchmarks.live_kills [KILLS [SAMPLES [BROKER_RESTARTS]]]
"""

import multiprocessing
import random
import sys
import threading
import time
from collections.abc import Iterator
from itertools import chain, pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np

from benchmarks.live_forked import run_daemon
from benchmarks.live_packets import DriftingTelemetry, write_packet_database
from benchmarks.measure import report_measurement
from support.harness import Broker, Daemon, DaemonHarness, Peer, wait_until
from support.synthetic_telemetry import FAST_TRAINING_SETTINGS, HistoryAudit, index_by_message_id

SOURCE_COUNT, CHANNEL_COUNT = 3, 100
SETTINGS = FAST_TRAINING_SETTINGS | {
    "channels": {},
    "training": {"first_after": "2d", "every": "10d", "window": "10d", "swap_delay": "1h"},
    "false_alarms_per_month": 300,  # Keeps the threshold below the injected spikes.
}
FREQUENT_FLUSH = {"flush_every": "100ms"}  # So that kills land in checkpoints and merges too.
TIMEOUT_SECONDS = 900
_FORK_SERVER = multiprocessing.get_context("forkserver")

type Fleet = list[DriftingTelemetry]


class RunResult(NamedTuple):
    episodes: dict  # By message id.
    advisories: dict
    audits: list[HistoryAudit]


def generate_packets(fleet: Fleet, first: int = 0, last: int | None = None) -> Iterator[tuple]:
    streams = (telemetry.generate_packets(first, last) for telemetry in fleet)
    return chain.from_iterable(zip(*streams, strict=True))


def split_into_ranges(fleet: Fleet, count: int) -> list[tuple[int, int]]:
    return list(pairwise(np.linspace(0, fleet[0].packet_count, count + 1).astype(int).tolist()))


def wait_for_end(daemon: Daemon, timestamp: int) -> None:
    def is_finished() -> bool:
        status = daemon.call_api("status")
        has_backlog = any(source["backlog"] for source in status["sources"])
        return not (status["training"] or status["outbox"]["mqtt"] or has_backlog)

    metric = "midwatch_telemetry_timestamp_seconds"  # Summed over the sources.
    daemon.wait_for_metric(metric, SOURCE_COUNT * timestamp, TIMEOUT_SECONDS)
    wait_until(is_finished, "the backlog to clear", TIMEOUT_SECONDS, interval=0.2)


def finish_run(harness: DaemonHarness, fleet: Fleet) -> RunResult:
    wait_for_end(harness.daemon, fleet[0].timestamps[-1])
    assert harness.daemon.stop() == 0
    harness.peer.publish("barrier", "")
    advisories = {}
    for message in harness.peer.get_payloads("alerts/advisories"):
        assert advisories.setdefault(message["message_id"], message) == message
    audits = [telemetry.audit_history(harness.daemon.state_directory) for telemetry in fleet]
    return RunResult(index_by_message_id(harness.get_episodes()), advisories, audits)


def run_uninterrupted(directory: Path, settings: dict, fleet: Fleet) -> RunResult:
    with DaemonHarness(directory, **settings) as harness:
        harness.peer.publish_all(generate_packets(fleet))
        return finish_run(harness, fleet)


def run_with_kills(directory: Path, settings: dict, fleet: Fleet, kill_count: int) -> RunResult:
    generator = random.Random(0)
    with DaemonHarness(directory, history=FREQUENT_FLUSH, **settings) as harness:
        daemon = harness.daemon
        daemon.kill_process()
        for first, last in split_into_ranges(fleet, kill_count):
            harness.peer.publish_all(generate_packets(fleet, first, middle := (first + last) // 2))
            process = _FORK_SERVER.Process(
                target=run_daemon, args=(daemon.config_path, daemon.log_path)
            )
            process.start()
            try:
                if generator.random() < 0.9:  # The others are killed during recovery.
                    wait_until(daemon.is_ready, "a restart")
                if generator.random() < 0.15:  # Let a fit complete and its model activate.
                    wait_until(lambda: not daemon.get_metric("midwatch_training"), "a fit")
                killer = threading.Timer(generator.uniform(0, 0.4), process.kill)
                killer.start()
                for packet in generate_packets(fleet, middle, last):
                    harness.peer.client.publish(*packet, 1)
                    time.sleep(0.002)
                killer.join()
            finally:
                process.kill()
                process.join()
            assert process.exitcode == -9, daemon.read_output()
        # Otherwise the last daemon, which is not killed, would do the work.
        advisory_count = len(harness.peer.get_payloads("alerts/advisories"))
        assert advisory_count, "no advisory was published before the last kill"
        report_measurement("advisory messages before the last kill", advisory_count)
        daemon.start()
        return finish_run(harness, fleet)


def run_with_broker_restarts(
    directory: Path, settings: dict, fleet: Fleet, restart_count: int
) -> RunResult:
    """Alternate a clean mid-stream restart with a SIGKILL that deletes the broker's state."""
    with DaemonHarness(
        directory, broker := Broker(directory, persistent=True), **settings
    ) as harness:
        for number, (first, last) in enumerate(split_into_ranges(fleet, restart_count)):
            connections = harness.daemon.get_metric("midwatch_connections_total")
            with Peer(broker.port) as publisher:
                publisher.publish_all(generate_packets(fleet, first, last))
            if number % 2:  # Messages that the broker loses are unrecoverable, so drain first.
                wait_for_end(harness.daemon, fleet[0].timestamps[last - 1])
                harness.peer.publish("barrier", "")
                broker.kill_process()
                (directory / "mosquitto.db").unlink(missing_ok=True)
            else:
                broker.stop()
            broker.start()
            harness.daemon.wait_for_metric("midwatch_connections_total", connections + 1)
            assert harness.peer.subscribed.wait(60)
        return finish_run(harness, fleet)


def report_coverage(expected: RunResult) -> bool:
    """Return False if the telemetry does not exercise every kind of message."""
    episodes, advisories = expected.episodes.values(), expected.advisories.values()
    counts = {
        "limit episode messages": sum(message["channels"] == ["volts"] for message in episodes),
        "learned episode messages": sum(message["model"] is not None for message in episodes),
        "advisory messages": len(advisories),
        "  that close one": sum(message["state"] == "closed" for message in advisories),
        "  from the fleet": sum(message["reference"] == "fleet" for message in advisories),
    }
    verdicts = [report_measurement(name, count, at_least=1) for name, count in counts.items()]
    return all(verdicts)


def count_differences(expected: dict, actual: dict) -> int:
    keys = [key for key in expected | actual if actual.get(key) != expected.get(key)]
    for key in keys[:5]:
        print(f"  {key}\n    expected {expected.get(key)}\n    actual   {actual.get(key)}")
    return len(keys)


def report_differences(label: str, expected: RunResult, actual: RunResult) -> bool:
    print(label)
    counts = {
        "samples lost": sum(audit.missing_count for audit in actual.audits),
        "samples duplicated": sum(audit.duplicate_count for audit in actual.audits),
        "episode messages that differ": count_differences(expected.episodes, actual.episodes),
        "advisory messages that differ": count_differences(expected.advisories, actual.advisories),
    }
    verdicts = [report_measurement(f"  {name}", count, at_most=0) for name, count in counts.items()]
    return all(verdicts)


def main(kill_count: int = 200, sample_count: int = 5_000_000, restart_count: int = 20) -> None:
    _FORK_SERVER.set_forkserver_preload(["benchmarks.live_forked"])
    packet_count = sample_count // CHANNEL_COUNT // SOURCE_COUNT
    fleet = [
        DriftingTelemetry(packet_count, CHANNEL_COUNT, f"K{seed}", seed=seed, is_ccsds=seed != 1)
        for seed in range(SOURCE_COUNT)
    ]
    with TemporaryDirectory() as name:
        directory = Path(name)
        settings = SETTINGS | write_packet_database(directory, fleet[0].channel_names)
        expected = run_uninterrupted(directory / "expected", settings, fleet)
        passed = report_coverage(expected)
        if kill_count:
            result = run_with_kills(directory / "kills", settings, fleet, kill_count)
            passed &= report_differences(f"{kill_count} kills", expected, result)
        if restart_count:
            result = run_with_broker_restarts(directory / "broker", settings, fleet, restart_count)
            passed &= report_differences(f"{restart_count} broker restarts", expected, result)
    sys.exit(not passed)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
