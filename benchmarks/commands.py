"""Runs the `midwatch` command for other benchmarks, and times the first run after an install."""

import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from benchmarks.measure import Timing, report_measurement, time_call
from support.harness import DaemonHarness, wait_until
lazy from support.synthetic_telemetry import LIMITED_CHANNELS, START_SECONDS

COMPILATION_TIMEOUT_SECONDS = 600


def run_midwatch(*arguments: object) -> Timing[subprocess.CompletedProcess[bytes]]:
    command = [sys.executable, "-m", "midwatch.cli", *map(str, arguments)]
    return time_call(lambda: subprocess.run(command, check=True, stdout=subprocess.DEVNULL))


def simulate_archive(directory: Path, *options: object) -> list[object]:
    """Write a labelled archive, and return the command arguments for it and its labels."""
    run_midwatch("simulate", directory, *options)
    return [directory / "telemetry.parquet", "--labels", directory / "labels.csv"]


def time_daemon_start(directory: Path, label: str) -> None:
    """A limit violation is published as soon as the daemon is healthy."""
    start_time = time.monotonic()
    with DaemonHarness(directory, channels=LIMITED_CHANNELS) as harness:
        daemon = psutil.Process(harness.daemon.process.pid)

        def report_times(event: str) -> None:
            report_measurement(f"{label}: {event}", time.monotonic() - start_time, "s")
            report_measurement("  the daemon's own process", sum(daemon.cpu_times()[:2]), "CPU s")
            running_seconds = sum(sum(child.cpu_times()[:2]) for child in daemon.children())
            child_seconds = running_seconds + sum(daemon.cpu_times()[2:4])
            report_measurement("  its child processes", child_seconds, "CPU s")

        harness.send("K7", START_SECONDS, volts=19.0)
        harness.wait_for_episodes(1)
        report_times("from start to the first limit alarm")
        wait_until(
            lambda: "compiling" not in harness.daemon.get("/healthz")[1],
            timeout=COMPILATION_TIMEOUT_SECONDS,
            interval=0.5,
        )
        report_times("to learned scoring")


def main() -> None:
    os.environ.pop("NUMBA_CACHE_LOCATOR_CLASSES", None)
    with TemporaryDirectory() as name:
        directory = Path(name)
        os.environ["NUMBA_CACHE_DIR"] = str(directory / "daemon-cache")
        for label in ("first run", "second run"):
            time_daemon_start(directory / label, f"run, {label}")
        os.environ["NUMBA_CACHE_DIR"] = str(directory / "replay-cache")
        [archive, *_] = simulate_archive(directory / "archive", "--days", 10, "--step", "5m")
        for label in ("first run", "second run"):
            timing = run_midwatch("replay", archive)
            report_measurement(f"replay of 10 days, {label}", timing.cpu_seconds, "CPU s")


if __name__ == "__main__":
    main()
