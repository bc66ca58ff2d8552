"""Chooses the samples of a series that the report keeps: all of them, or most near the cases.

A case is an episode or an event that the report can show. Buckets are ranges of sample indices and
not of time, so a short pass between long gaps is as detailed as continuous telemetry.
"""

from typing import NamedTuple

import numpy as np

from midwatch.backtest.metrics.intervals import Intervals, merge_intervals
from midwatch.detectors.protocol import Ints

CONTEXT_SAMPLES = 100  # The minimum margin on each side of a case.
_MIN_BUCKETS, _MAX_BUCKETS = 4, 600  # For one view.
_MIN_EXACT_SAMPLES, _MAX_EXACT_SAMPLES = 2, 1000  # On each side of a case's start.
_MARGIN_FACTORS = (1, 10)  # The initial view of a case, and a zoomed-out view.
_MIN_GAP_RATIO = 10  # A spacing of more than this many median ones is drawn as a gap.


class PlotPoints(NamedTuple):
    time: Ints
    sample_index: Ints  # In the whole series, so that the page can count the omitted samples.
    segment: Ints  # Changes at each gap.


def build_bucket_edges(sample_count: int, cases: Intervals, point_budget: int) -> Ints:
    """Return sorted sample indices, of which each starts a bucket that keeps up to two points.

    `cases` are ranges of sample indices. Half of `point_budget` keeps every sample around their
    starts, and the rest is divided among their views and the overview.
    """
    if sample_count <= point_budget:
        return np.arange(sample_count)
    cases = np.unique(cases, axis=0)
    case_budget = point_budget // max(len(cases), 1)
    radius = min(max(case_budget // 4, _MIN_EXACT_SAMPLES), _MAX_EXACT_SAMPLES)
    view_count, overview_count = np.clip(
        [case_budget // 10, point_budget // 10], _MIN_BUCKETS, _MAX_BUCKETS
    )
    starts, ends = cases.T
    parts = [np.linspace(0, sample_count, overview_count)]
    parts += [starts[:, None] + np.arange(-radius, radius + 1)]
    for factor in _MARGIN_FACTORS:
        margins = factor * np.maximum(ends - starts, CONTEXT_SAMPLES)
        parts.append(np.linspace(starts - margins, ends + margins, view_count))
    return np.unique(np.concatenate([part.ravel() for part in parts]).astype(np.int64))


def compute_max_spacing(spacings: Ints) -> int:
    """Return the longest time between two samples that is not a gap."""
    spacings = spacings[spacings > 0]
    return _MIN_GAP_RATIO * int(np.quantile(spacings, 0.5, method="lower")) if len(spacings) else 0


def find_segments(time: Ints, max_spacing: int) -> Intervals:
    """Return the intervals in which no spacing of `time` exceeds `max_spacing`."""
    return merge_intervals(np.column_stack([time, time]), max_spacing)
