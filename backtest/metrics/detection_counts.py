"""Counts of caught events and false alarms, which can be summed over sources.

An event is caught if an alarm overlaps it. An alarm that overlaps no label is false. Precision is
multiplied by the fraction of nominal time that is not in alarm (Sehili and Zhang,
arXiv:2308.13068, as in ESA-ADB), so that a permanent alarm scores 0.
"""

from collections.abc import Iterable
from dataclasses import dataclass, fields

import numpy as np

from midwatch.backtest.archives.events import Category
from midwatch.backtest.metrics.ground_truth import ANOMALIES, GroundTruth
from midwatch.backtest.metrics.intervals import (
    Intervals,
    clip_intervals,
    count_overlaps,
    find_first_overlap,
    intersect_intervals,
    overlaps_any,
    sum_durations,
)
from midwatch.detectors.protocol import Ints
from midwatch.engine.times import MONTH

MISSED = np.iinfo(np.int64).max


@dataclass(frozen=True)
class DetectionCounts:
    """Delays and times are in nanoseconds."""

    event_count: int = 0
    delays: tuple[int, ...] = ()  # One for each caught event.
    alarm_count: int = 0
    false_count: int = 0
    redundant_count: int = 0  # Alarms after the first on one interval of an event.
    scored_time: int = 0
    nominal_time: int = 0
    alarm_time: int = 0
    false_alarm_time: int = 0

    def __add__(self, other: DetectionCounts) -> DetectionCounts:
        sums = (getattr(self, field.name) + getattr(other, field.name) for field in fields(self))
        return DetectionCounts(*sums)

    @property
    def caught_count(self) -> int:
        return len(self.delays)

    @property
    def precision(self) -> float:
        true_negative_rate = 1 - divide_or_zero(self.false_alarm_time, self.nominal_time)
        uncorrected = divide_or_zero(self.caught_count, self.caught_count + self.false_count)
        return uncorrected * true_negative_rate

    @property
    def recall(self) -> float:
        return divide_or_zero(self.caught_count, self.event_count)

    @property
    def f05(self) -> float:
        return compute_f05(self.precision, self.recall)

    @property
    def alarming_precision(self) -> float:
        return divide_or_zero(self.caught_count, self.caught_count + self.redundant_count)

    @property
    def false_per_month(self) -> float:
        """False alarms for one source in 30 days of nominal time."""
        return divide_or_zero(self.false_count * MONTH, self.nominal_time)

    @property
    def alarms_per_month(self) -> float:
        return divide_or_zero(self.alarm_count * MONTH, self.scored_time)


def sum_counts(counts: Iterable[DetectionCounts]) -> DetectionCounts:
    return sum(counts, DetectionCounts())


def divide_or_zero(numerator: float, denominator: float) -> float:
    return numerator / denominator if denominator else 0.0


def compute_f05(precision: float, recall: float) -> float:
    return divide_or_zero(1.25 * precision * recall, 0.25 * precision + recall)


def compute_event_delays(truth: GroundTruth, alarms: Intervals) -> Ints:
    """For each event, return the time from its start until it is first in alarm, or MISSED."""
    is_alarmed = overlaps_any(truth.event_intervals, alarms)
    intervals, event_index = truth.event_intervals[is_alarmed], truth.event_index[is_alarmed]
    event_starts = np.array([event.time_range.start for event in truth.events], np.int64)
    detection_times = np.maximum(alarms[find_first_overlap(intervals, alarms), 0], intervals[:, 0])
    delays = np.full(len(truth.events), MISSED)
    np.minimum.at(delays, event_index, detection_times - event_starts[event_index])
    return delays


def count_detections(
    truth: GroundTruth, alarms: Intervals, categories: Iterable[Category] = ANOMALIES
) -> DetectionCounts:
    """Compare `alarms` with `truth`. They must be disjoint, and are clipped to `truth.window`."""
    alarms = clip_intervals(alarms, truth.window)
    selected = truth.mask_events(categories)
    delays = compute_event_delays(truth, alarms)[selected]
    overlap_counts = count_overlaps(truth.event_intervals[selected[truth.event_index]], alarms)
    scored_time = truth.window.end - truth.window.start
    labelled_alarm_time = sum_durations(intersect_intervals(alarms, truth.labelled_intervals))
    return DetectionCounts(
        event_count=len(delays),
        delays=tuple(delays[delays != MISSED].tolist()),
        alarm_count=len(alarms),
        false_count=int((~overlaps_any(alarms, truth.labelled_intervals)).sum()),
        redundant_count=int(np.maximum(overlap_counts - 1, 0).sum()),
        scored_time=scored_time,
        nominal_time=scored_time - sum_durations(truth.labelled_intervals),
        alarm_time=sum_durations(alarms),
        false_alarm_time=sum_durations(alarms) - labelled_alarm_time,
    )
