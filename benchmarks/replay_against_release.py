"""Compares `midwatch replay` with release 0.1.0 on ESA's telemetry, by CPU time.

python -m benchmarks.replay_against_release [--days N] [--paper-days N]

Each version runs with its default settings and with its own config/paper.yaml. The release is
extracted from git, and runs with the installed libraries. It needs about five CPU minutes for each
month of the paper's preset after the first, so that comparison has a shorter span.
"""

import argparse
import io
import os
import subprocess
import sys
import tarfile
import time
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import pyarrow.parquet as pq

from benchmarks.measure import PUBLIC_DATA, report_measurement

RELEASE_COMMIT = "ac1f54c"
PROJECT_ROOT = Path(__file__).resolve().parents[1]
ARCHIVE = PUBLIC_DATA / "esa_train" / "telemetry.parquet"
# The days of telemetry on which each detector fills Numba's cache. Advisories need three weeks.
WARMUP_DAYS = {"novelty": 30, "limits": 2, "lstm-autoencoder": 2, "cluster-lof": 2}
POLL_SECONDS = 0.1


@dataclass(frozen=True)
class Usage:
    cpu_seconds: float
    main_thread_cpu_seconds: float
    wall_seconds: float
    peak_megabytes: float


def extract_release(directory: Path) -> Path:
    command = ["git", "-C", PROJECT_ROOT, "archive", RELEASE_COMMIT]
    content = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
    with tarfile.open(fileobj=io.BytesIO(content)) as archive:
        archive.extractall(directory / "midwatch")
    return directory / "midwatch"


def write_first_days(directory: Path, days: float) -> Path:
    """Return the path of an archive with the first `days` of `ARCHIVE`."""
    if not (path := directory / f"{days:g}-days.parquet").exists():
        metadata = pq.read_metadata(ARCHIVE)
        column_index = metadata.schema.names.index("time")
        start = min(
            metadata.row_group(index).column(column_index).statistics.min
            for index in range(metadata.num_row_groups)
        )
        table = pq.read_table(ARCHIVE, filters=[("time", "<", start + timedelta(days))])
        pq.write_table(table, path, compression="zstd")
    return path


def measure_replay(root: Path, archive: Path, *options: object) -> Usage:
    """Run the code in `root`, which is either this project or an extracted release."""
    environment = os.environ | ({} if root == PROJECT_ROOT else {"PYTHONPATH": str(root.parent)})
    command = [sys.executable, "-P", "-m", "midwatch.cli", "replay", archive, *map(str, options)]
    start_time, main_thread_seconds, peak_bytes = time.perf_counter(), 0.0, 0
    process = psutil.Popen(command, env=environment, stdout=subprocess.DEVNULL)
    # Polled, because the kernel's peak for a child includes the parent's memory before the exec.
    while not os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
        peak_bytes = max(peak_bytes, process.memory_info().rss)
        for thread in process.threads():
            if thread.id == process.pid:
                main_thread_seconds = thread.user_time + thread.system_time
        time.sleep(POLL_SECONDS)
    wall_seconds, cpu_seconds = time.perf_counter() - start_time, sum(process.cpu_times()[:4])
    if status := process.wait():
        raise subprocess.CalledProcessError(status, command)
    return Usage(cpu_seconds, main_thread_seconds, wall_seconds, peak_bytes / 1e6)


def measure_version(
    root: Path, directory: Path, days: float, paper_days: float
) -> tuple[Usage, Usage]:
    """Return the usage with the default settings and with the paper's preset."""
    for detector, warmup_days in WARMUP_DAYS.items():
        measure_replay(root, write_first_days(directory, warmup_days), "--detector", detector)
    default = measure_replay(root, write_first_days(directory, days))
    preset = ("--config", root / "config" / "paper.yaml")
    return default, measure_replay(root, write_first_days(directory, paper_days), *preset)


def report_comparison(name: str, release: Usage, current: Usage) -> None:
    report_measurement(name, current.cpu_seconds, "CPU s")
    report_measurement("  of which in the main thread", current.main_thread_cpu_seconds, "CPU s")
    report_measurement("  wall-clock time", current.wall_seconds, "s")
    report_measurement("  peak memory", current.peak_megabytes, "MB", at_most=1500)
    report_measurement("  the release", release.cpu_seconds, "CPU s")
    report_measurement("  speedup", release.cpu_seconds / current.cpu_seconds, "x", at_least=3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--days", type=float, default=365)
    parser.add_argument("--paper-days", type=float, default=59, help="59 days have one fit")
    arguments = parser.parse_args()
    if not ARCHIVE.exists():
        print(f"skipped: the public data sets are not at {PUBLIC_DATA}")
        return
    days, paper_days = arguments.days, arguments.paper_days
    with TemporaryDirectory() as name:
        directory = Path(name)
        release, current = (
            measure_version(root, directory, days, paper_days)
            for root in (extract_release(directory), PROJECT_ROOT)
        )
        report_comparison(f"default settings, {days:g} days", release[0], current[0])
        report_comparison(f"the paper's preset, {paper_days:g} days", release[1], current[1])
        limits, novelty = (
            measure_replay(PROJECT_ROOT, write_first_days(directory, days), "--detector", detector)
            for detector in ("limits", "novelty")
        )
    report_measurement(f"novelty, {days:g} days", novelty.cpu_seconds, "CPU s")
    ratio = limits.cpu_seconds / novelty.cpu_seconds
    report_measurement("limits, relative to novelty", ratio, "x the CPU time", at_most=1)


if __name__ == "__main__":
    main()
