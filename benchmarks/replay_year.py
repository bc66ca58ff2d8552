"""Times `midwatch replay` with default settings on a simulated year of 76 channels at 30 s.

A shorter run overestimates the time for a mission, since most fits occur in the first month.

python -m benchmarks.replay_year [DAYS]
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.commands import run_midwatch, simulate_archive
from benchmarks.measure import get_peak_megabytes, report_measurement

CHANNEL_COUNT = 76
STEP_SECONDS = 30
LIFETIME_DAYS = 14 * 365


def main(days: float = 365) -> None:
    with TemporaryDirectory() as name:
        directory = Path(name)
        mission = ("--days", days, "--channels", CHANNEL_COUNT, "--step", f"{STEP_SECONDS}s")
        archive, *_ = simulate_archive(directory, *mission)
        run = run_midwatch("replay", archive, "--advisories", directory / "advisories.jsonl")
    report_measurement(
        f"replay of {days:g} days, {CHANNEL_COUNT} channels at {STEP_SECONDS} s",
        run.wall_seconds,
        "s",
    )
    report_measurement("  CPU time", run.cpu_seconds, "s")
    report_measurement(
        "  samples per CPU second", days * 86_400 / STEP_SECONDS * CHANNEL_COUNT / run.cpu_seconds
    )
    report_measurement("  peak memory", get_peak_megabytes(), "MB", at_most=2000)
    report_measurement(
        "  fourteen years, extrapolated",
        run.cpu_seconds / days * LIFETIME_DAYS / 3600,
        "CPU h",
        at_most=2,
    )


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
