"""Learned limits: alarm when a value leaves the range seen in training, widened by a margin.

The score is the distance from the midpoint of that range, scaled so that 1 is the widened limit.
This is the baseline for the other detectors. Limits configured in the settings are separate: the
engine checks those on every raw sample, whatever the detector.
"""

from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
from pydantic import Field

from midwatch.detectors.common.channelwise import MAX_MAGNITUDE, MonitoredColumns
from midwatch.detectors.common.windows import Scaling, split_into_blocks
from midwatch.detectors.options import Options, Search
from midwatch.detectors.protocol import (
    DEFAULT_WARMUP_ROWS,
    Arrays,
    FitResult,
    Floats,
    Layout,
    Rows,
    Scores,
)

FLOOR = 1.0
WARMUP_ROWS = DEFAULT_WARMUP_ROWS
_CELLS_PER_BLOCK = 2**15  # So that the temporary arrays of a fit stay in the CPU's cache.


class LimitsOptions(Options):
    # The fraction by which the range grows, half on each side: 1 doubles it.
    margin: Annotated[float, Search(0.1, 0.25, 0.5, 1, 2)] = Field(0.25, ge=0, le=1000)


OPTIONS = LimitsOptions


@dataclass(frozen=True)
class LearnedLimits:
    columns: MonitoredColumns
    midpoint: Floats
    half_width: Floats  # From the midpoint to either widened limit.

    def score(self, rows: Rows, state: Arrays) -> Scores:
        score = np.abs(self.columns.read_numeric(rows) - self.midpoint) / self.half_width
        low = np.broadcast_to(self.midpoint - self.half_width, score.shape)
        high = np.broadcast_to(self.midpoint + self.half_width, score.shape)
        return self.columns.combine_scores(rows, FLOOR, score, (low, high))

    def save(self) -> Arrays:
        return self.columns.save() | {"midpoint": self.midpoint, "half_width": self.half_width}


def fit(rows: Rows, layout: Layout, options: LimitsOptions) -> FitResult:
    columns = MonitoredColumns.fit(rows, layout)
    extremes = np.stack([np.fmin.reduce(rows.values), np.fmax.reduce(rows.values)])
    midpoint, half_range = learn_range(columns.read_numeric(replace(rows[:2], values=extremes)))
    model = LearnedLimits(columns, midpoint, half_range * (1 + options.margin))
    # Nothing is held out: the `highest` threshold is then the plain training range.
    blocks = split_into_blocks(len(rows), max(_CELLS_PER_BLOCK // len(layout), 1))
    totals = [model.score(rows[block], {}).total for block in blocks]
    return FitResult(model, np.concatenate(totals))


def learn_range(values: Floats) -> tuple[Floats, Floats]:
    """Return each column's midpoint and half range. A constant uses the spread of `Scaling`."""
    low, high = np.nanmin(values, axis=0), np.nanmax(values, axis=0)
    midpoint = (low + high) / 2
    endpoint_scaling = Scaling.fit(np.stack([low, high]))
    # Computed the same way as a score, so that rounding cannot put either end out of range.
    half_range = np.where(
        endpoint_scaling.constant,
        endpoint_scaling.spread,
        np.maximum(high - midpoint, midpoint - low),
    )
    return midpoint, np.maximum(half_range, 1 / MAX_MAGNITUDE)


def load(saved: Arrays, layout: Layout, options: LimitsOptions) -> LearnedLimits:
    return LearnedLimits(MonitoredColumns.load(saved), saved["midpoint"], saved["half_width"])
