"""Replays two real cubesats, and fails if the samples contradict any `recovered`.

python -m benchmarks.recoveries [DETECTOR]     (novelty, unless another is named)
"""

import sys

from benchmarks.measure import PUBLIC_DATA, report_measurement
from midwatch.backtest.archives import open_archive
from midwatch.engine.settings.schema import EngineSettings
from support.recovery_check import find_false_recoveries, read_samples, replay_announcements


def check_export(name: str, detector: str) -> bool:
    archive = open_archive(PUBLIC_DATA / "exports" / name)
    samples = read_samples(archive)
    settings = archive.apply_channel_settings(EngineSettings(detector=detector))
    announcements = replay_announcements(samples, settings)
    descriptions = find_false_recoveries(samples, announcements)
    for description in descriptions:
        print(f"  {description}")
    recovery_count = sum(
        message.close_reason == "recovered" and message.score is not None
        for _, message in announcements
    )
    title = f"{detector} on {name}: contradictions of {recovery_count} recoveries"
    return report_measurement(title, len(descriptions), at_most=0)


def main(detector: str = "novelty") -> int:
    if not PUBLIC_DATA.is_dir():
        print(f"skipped: the public data sets are not at {PUBLIC_DATA}")
        return 0
    results = [check_export(name, detector) for name in ("grbalpha", "enso")]
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
