"""The default detector: how far each channel is from its own history, relative to its past peaks.

It learns while it scores, so it needs no training and follows drift. `signals`, `cycles` and
`counters` measure a channel; `channel` normalises the signals by `scales`; `source` combines the
channels. support/naive_novelty.py is the same method in plain Python.
"""

from dataclasses import dataclass, field

import numpy as np

from midwatch.detectors.novelty.parameters import Parameters
from midwatch.detectors.options import Options
from midwatch.detectors.protocol import (
    DEFAULT_WARMUP_ROWS,
    Arrays,
    Bools,
    FitResult,
    Floats,
    Layout,
    Rows,
    Scores,
)
lazy from midwatch.detectors.novelty.channel import WARMUP_DURATION, WARMUP_SAMPLES
lazy from midwatch.detectors.novelty.stream import create_source_record, score_rows

FLOOR = 1.0
WARMUP_ROWS = DEFAULT_WARMUP_ROWS


class NoveltyOptions(Options):
    """There are none: `false_alarms_per_month` and `threshold` set its sensitivity."""


OPTIONS = NoveltyOptions


@dataclass(frozen=True)
class Novelty:
    layout: Layout
    parameters: Parameters = field(default_factory=Parameters)  # Only the benchmark passes others.

    def score(self, rows: Rows, state: Arrays) -> Scores:
        return score_rows(rows, self.layout, self.parameters, state)

    def save(self) -> Arrays:
        return {}


def fit(rows: Rows, layout: Layout, options: NoveltyOptions) -> FitResult:
    model = Novelty(layout)
    return FitResult(model, model.score(rows, {}).total)


def load(saved: Arrays, layout: Layout, options: NoveltyOptions) -> Novelty:
    return Novelty(layout)


def get_warm_columns(state: Arrays) -> Bools:
    """Return, for each column in `state`, whether it has finished warming up."""
    return state["channels"]["trust"] > 0 if "channels" in state else np.zeros(0, bool)


def extract_step_independent_state(state: Arrays) -> Arrays:
    """Return only the routine levels: they take years to learn, so history cannot rebuild them."""
    if "source" not in state:
        return {}
    source = create_source_record()
    source["routine_levels"] = state["source"]["routine_levels"]
    return {"source": source}


def estimate_warmup_left(state: Arrays, step: int) -> Floats:
    """Return, for each column in `state`, the nanoseconds of telemetry that it still needs."""
    if "channels" not in state:
        return np.zeros(0)
    clocks = state["channels"]["clock"]
    row_counts, ages = clocks["total_rows"], clocks["age"]
    interval = np.maximum(ages / np.maximum(row_counts - 1, 1), step)
    left = np.maximum((WARMUP_SAMPLES - row_counts) * interval, WARMUP_DURATION - ages)
    return np.asarray(np.maximum(left, 0))
