"""Affiliation precision and recall: the distance between alarms and events, relative to chance.

Huet, Navarro and Rossi, "Local Evaluation of Time Series Anomaly Detection Algorithms", KDD 2022.
The zone of a labelled interval is the time that is nearer to it than to any other. Both scores are
means of piecewise linear functions with known breakpoints, so the midpoint rule is exact.
"""

from itertools import pairwise

import numpy as np

from midwatch.backtest.archives.events import TimeRange
from midwatch.backtest.metrics.intervals import Intervals, clip_intervals, overlaps_any
from midwatch.detectors.protocol import Floats, Ints

CHANCE_PRECISION = 0.5  # ESA-ADB's precision for a zone with no alarm.


def compute_zone_scores(labelled: Intervals, alarms: Intervals, window: TimeRange) -> Floats:
    """Return a (precision, recall) row for each of `labelled`. Both sets must be disjoint."""
    if not len(labelled):
        return np.empty((0, 2))
    labelled, alarms = _extend_instants(labelled), _extend_instants(alarms)
    midpoints = labelled[:-1, 1] + (labelled[1:, 0] - labelled[:-1, 1]) // 2
    boundaries = [window.start, *midpoints.tolist(), window.end + 1]
    scores = []
    for interval, (start, end) in zip(labelled, pairwise(boundaries), strict=True):
        zone_alarms = clip_intervals(alarms, TimeRange(start, end)) - start
        zone_alarms = zone_alarms[zone_alarms[:, 1] > zone_alarms[:, 0]]
        if len(zone_alarms):
            event, zone_width = interval[None] - start, end - start
            precision = _compute_precision(event, zone_alarms, zone_width)
            scores.append((precision, _compute_recall(event, zone_alarms, zone_width)))
        else:
            scores.append((CHANCE_PRECISION, 0))
    return np.array(scores, float)


def _extend_instants(intervals: Intervals) -> Intervals:
    """Give zero-length intervals a duration of 1 ns, so that a mean over them is defined."""
    return np.column_stack([intervals[:, 0], np.maximum(intervals[:, 1], intervals[:, 0] + 1)])


def _compute_precision(event: Intervals, alarms: Intervals, zone_width: int) -> float:
    """Average, over `alarms`, the probability that a random time is further from `event`."""
    start, end = event[0].tolist()
    before, after = start, zone_width - end
    time, weight = _split_intervals(alarms, np.array([start, end, start - after, end + before]))
    distance = _compute_distance(time, event)
    nearer = end - start + np.minimum(distance, before) + np.minimum(distance, after)
    return float(np.average(np.where(distance > 0, 1 - nearer / zone_width, 1), weights=weight))


def _compute_recall(event: Intervals, alarms: Intervals, zone_width: int) -> float:
    """Average, over `event`, the probability that a random time is beyond the nearest alarm."""
    edges = np.r_[0, alarms.ravel(), zone_width]
    time, weight = _split_intervals(event, np.r_[edges, edges[:-1] + np.diff(edges) // 2])
    distance = _compute_distance(time, alarms)
    nearer = np.minimum(distance, time) + np.minimum(distance, zone_width - time)
    return float(np.average(1 - nearer / zone_width, weights=weight))


def _split_intervals(intervals: Intervals, breakpoints: Ints) -> tuple[Ints, Ints]:
    """Split `intervals` at `breakpoints`, and return each segment's midpoint and duration."""
    edges = np.unique(np.r_[intervals.ravel(), breakpoints])
    starts, durations = edges[:-1], np.diff(edges)
    is_inside = overlaps_any(np.column_stack([starts, starts]), intervals - np.array([0, 1]))
    return (starts + durations // 2)[is_inside], durations[is_inside]


def _compute_distance(times: Ints, intervals: Intervals) -> Ints:
    """Return the distance from each of `times` to the nearest of `intervals`."""
    next_index = np.searchsorted(intervals[:, 1], times)
    neighbours = intervals[np.clip([next_index - 1, next_index], 0, len(intervals) - 1)]
    gaps = np.maximum(neighbours[..., 0] - times, times - neighbours[..., 1])
    distance: Ints = np.maximum(gaps.min(axis=0), 0)
    return distance
