"""Loads the public data sets as gridded rows, and scores alarms against their labels."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from benchmarks.measure import PUBLIC_DATA
from midwatch.backtest.archives import Archive, open_archive
from midwatch.backtest.labels import read_labels
from midwatch.backtest.metrics.detection_counts import DetectionCounts, count_detections, sum_counts
from midwatch.backtest.metrics.ground_truth import ANY_CHANNEL, GroundTruth, LabelledEvent
from midwatch.backtest.metrics.intervals import Intervals, merge_intervals
from midwatch.detectors.protocol import Floats, Ints
from midwatch.detectors.registry import DETECTORS
from midwatch.engine.settings.schema import EngineSettings
from midwatch.engine.telemetry.regrid import GriddedTelemetry, regrid_samples

# The minimum F0.5 of the default detector. These sets take part in every selection.
TARGETS = {
    "esa_train": 0.80,
    "smap_msl": 0.82,
    "asd": 0.75,
    "lasp_faults": 0.68,
    "nab": 0.64,
    "wells_3w": 0.62,
}
# Their labels are incomplete or late, so they are reported and never selected on.
UNSELECTED_SETS = ("metropt", "ims_bearings")
UNLABELLED_SETS = ("exports/grbalpha", "exports/enso")
MAX_UNLABELLED_EPISODES_PER_MONTH = 1.2
THRESHOLD_FACTORS = 2 ** np.linspace(-2, 3, 41)

type Trace = tuple[Ints, Floats]  # Row times and their scores.


@dataclass
class LabelledSet:
    name: str

    @cached_property
    def archive(self) -> Archive:
        return open_archive(PUBLIC_DATA / self.name / "telemetry.parquet")

    @cached_property
    def truths(self) -> dict[str, GroundTruth]:
        """By source. Every labelled event counts, whatever its category."""
        labels = read_labels(PUBLIC_DATA / self.name / "labels.csv")
        return {
            source: GroundTruth(map(_convert_event, labels.get_events(source)), window)
            for source, window in labels.scored.items()
        }

    def grid_sources(self) -> Iterator[GriddedTelemetry]:
        for source in self.truths:
            yield regrid_samples(self.archive.read_blocks(source), EngineSettings())

    def count_alarms(self, alarms: Iterable[Intervals]) -> DetectionCounts:
        """`alarms` has an entry for each source, in the order of `truths`."""
        return sum_counts(map(count_detections, self.truths.values(), alarms, strict=True))

    def sweep_threshold(self, traces: Sequence[Trace]) -> list[DetectionCounts]:
        """Return the counts at each of `THRESHOLD_FACTORS`, with one trace for each source."""
        return [
            self.count_alarms(_group_alarms(trace, threshold) for trace in traces)
            for threshold in THRESHOLD_FACTORS
        ]


def _convert_event(event) -> LabelledEvent:
    intervals = merge_intervals((interval.start, interval.end) for interval in event.intervals)
    return LabelledEvent(event.id, "anomaly", {ANY_CHANNEL: intervals})


def _group_alarms(trace: Trace, threshold: float) -> Intervals:
    """Group the rows above `threshold` by the engine's default quiet time."""
    time, score = trace
    step = np.median(np.diff(time[:1000]))
    quiet_time = max(EngineSettings().group_within, DETECTORS["novelty"].quiet_steps * step)
    alarm_times = time[score > threshold]
    return merge_intervals(np.column_stack([alarm_times, alarm_times]), int(quiet_time))
