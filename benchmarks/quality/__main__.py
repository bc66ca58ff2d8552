"""Detection quality on all public sets, with default settings, beside four baselines.

python -m benchmarks.quality [--detector NAME] [--no-baselines]

The product runs through the engine, with its own thresholds. A baseline's threshold on each set is
the one that is best on the other sets.
"""

import argparse
import math
import warnings

import numpy as np

from benchmarks.measure import PUBLIC_DATA, report_measurement
from benchmarks.quality import datasets
from benchmarks.quality.baselines import BASELINES, MAX_FOREST_ROWS
from benchmarks.quality.datasets import TARGETS, LabelledSet
from benchmarks.quality.selection import print_row, select_held_out
from midwatch.backtest.archives import Archive, open_archive
from midwatch.backtest.episodes import get_alarm_interval
from midwatch.backtest.metrics.intervals import merge_intervals
from midwatch.backtest.replay import ReplayJob, replay_source
from midwatch.engine.message import EpisodeMessage
from midwatch.engine.settings.schema import EngineSettings
from midwatch.engine.times import DAY, MINUTE

LABELLED_SETS = (*TARGETS, *datasets.UNSELECTED_SETS)


def replay_episodes(archive: Archive, source: str, detector: str) -> list[EpisodeMessage]:
    job = ReplayJob(archive, source, EngineSettings(detector=detector))
    return replay_source(job, lambda progress: None).episodes


def report_labelled_set(labelled: LabelledSet, detector: str) -> None:
    episodes = (replay_episodes(labelled.archive, source, detector) for source in labelled.truths)
    counts = labelled.count_alarms(merge_intervals(map(get_alarm_interval, e)) for e in episodes)
    title = (
        f"{labelled.name}: {counts.caught_count} of {counts.event_count}, "
        f"{counts.false_count} false ({counts.false_per_month:.2f} a month), "
        f"delay {np.median(counts.delays) / MINUTE:.0f} min"
    )
    report_measurement(title, counts.f05, "F0.5", at_least=TARGETS.get(labelled.name))


def report_unlabelled_set(name: str, detector: str) -> None:
    """The period runs from the first to the last day on which several channels have a sample."""
    archive = open_archive(PUBLIC_DATA / name)
    (source,) = archive.sources
    count = len(replay_episodes(archive, source, detector))
    channel_days = {
        (day, block.names[channel])
        for block in archive.read_blocks(source)
        for day, channel in set(
            zip((block.time // DAY).tolist(), block.channel.tolist(), strict=True)
        )
    }
    days, channel_counts = np.unique([day for day, _ in channel_days], return_counts=True)
    months = np.ptp(days[channel_counts > 1]) / 30
    limit = datasets.MAX_UNLABELLED_EPISODES_PER_MONTH
    title = f"{name}: {count} episodes in {months:.0f} months"
    report_measurement(title, count / months, "a month", at_most=limit)


def sweep_baselines(labelled: LabelledSet) -> dict[str, list[float]]:
    sources = list(labelled.grid_sources())
    stride = math.ceil(sum(len(source.rows) for source in sources) / MAX_FOREST_ROWS)
    results = {}
    for title, score in BASELINES.items():
        # A channel can be absent for a whole period.
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            traces = [score(source.rows, stride) for source in sources]
        results[title] = [counts.f05 for counts in labelled.sweep_threshold(traces)]
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--detector", default="novelty")
    parser.add_argument("--baselines", action=argparse.BooleanOptionalAction, default=True)
    arguments = parser.parse_args()
    if not PUBLIC_DATA.is_dir():
        print(f"skipped: the public data sets are not at {PUBLIC_DATA}")
        return
    sweeps = {}
    for name in LABELLED_SETS:
        labelled = LabelledSet(name)
        report_labelled_set(labelled, arguments.detector)
        if arguments.baselines:
            sweeps[name] = sweep_baselines(labelled)
    for name in datasets.UNLABELLED_SETS:
        report_unlabelled_set(name, arguments.detector)
    if sweeps:
        print_row("F0.5, threshold held out", LABELLED_SETS)
        for title in BASELINES:
            f05 = {name: np.array(sweep[title]) for name, sweep in sweeps.items()}
            print_row(title, [f05[name][select_held_out(f05, name)] for name in LABELLED_SETS])
            print_row("  best with hindsight", [f05[name].max() for name in LABELLED_SETS])


if __name__ == "__main__":
    main()
