"""The contract between the engine and a detector.

A detector is a module that implements `Detector`, with one entry in `registry.py`. It never sees
channel names. The conformance tests check three invariants for every model:

- Causality: a row's score depends only on that row and earlier rows.
- Block invariance: scores do not depend on how the rows are split into `score` calls.
- Gap isolation: no window spans a row marked `after_gap`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from midwatch.detectors.options import Options

Floats = NDArray[np.float64]
Float32Array = NDArray[np.float32]
Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]
# Models and their state are named numeric arrays, so storing them needs no pickle. The keys are
# part of the stored format: write them as literals, and add a migration when one changes.
Arrays = dict[str, NDArray[Any]]

# Covers the default window of every detector that does not declare a larger `WARMUP_ROWS`.
DEFAULT_WARMUP_ROWS = 256


class DegenerateFitError(Exception):
    """The training rows cannot support a model. The message is shown to operators."""


class ChannelKind(IntEnum):
    """How a channel's values are interpreted."""

    NUMBER = 0
    STATE = 1  # The code of a category or boolean; its magnitude has no meaning.
    COUNTER = 2  # A configured counter. The grid has already converted it to increments.
    COMMAND = 3  # 1 in a cell where the telecommand was sent, else 0.


class ChangeType(IntEnum):
    """The type of change that caused a channel's score."""

    PATTERN = 0
    SPIKE = 1
    STEP = 2
    RAMP = 3
    NOISE = 4
    PERIOD = 5
    STUCK = 6
    QUIET = 7  # Periodic behaviour stopped.
    NEW_STATE = 8
    RATE = 9  # A counter's rate changed.
    RELATION = 10


@dataclass(frozen=True)
class Layout:
    """The column metadata available to a detector."""

    step: int  # Nanoseconds from row to row.
    kinds: NDArray[np.int8]  # A `ChannelKind` for each column.
    monitored: Bools  # False for inputs, which may affect other columns' scores but have none.

    def __len__(self) -> int:
        return len(self.kinds)

    def select_columns(self, index: Ints) -> Layout:
        return Layout(self.step, self.kinds[index], self.monitored[index])


@dataclass(frozen=True)
class Rows:
    """Consecutive grid cells, oldest first, with a column for each channel."""

    time: Ints  # Unix nanoseconds of the newest sample in or before the cell.
    values: Floats  # Engineering units; NaN where a channel is missing.
    fresh: Bools  # False where the value is forward-filled or missing.
    after_gap: Bools  # True for the first row after a loss of signal or an excluded interval.

    def __len__(self) -> int:
        return len(self.time)

    def __getitem__(self, index: slice | Ints | Bools) -> Rows:
        return Rows(self.time[index], self.values[index], self.fresh[index], self.after_gap[index])

    def copy(self) -> Rows:
        return Rows(self.time.copy(), self.values.copy(), self.fresh.copy(), self.after_gap.copy())

    def select_columns(self, index: Ints) -> Rows:
        values, fresh = self.values.take(index, axis=1), self.fresh.take(index, axis=1)
        return Rows(self.time, values, fresh, self.after_gap)

    @staticmethod
    def from_blocks(blocks: Sequence[Rows]) -> Rows:
        return Rows(
            np.concatenate([block.time for block in blocks]),
            np.concatenate([block.values for block in blocks]),
            np.concatenate([block.fresh for block in blocks]),
            np.concatenate([block.after_gap for block in blocks]),
        )


@dataclass(frozen=True)
class Scores:
    """Anomaly scores. Larger is more anomalous; successive models share one scale."""

    total: Floats  # For each row; NaN where the row could not be scored.
    # For each row and column: its contribution to the total, or 0. Only the order and ratios
    # within a row matter, and only on rows whose total exceeds a tenth of the detector's `FLOOR`.
    channels: Floats | Float32Array
    # For each row and column, if the detector provides them. Needed on those same rows only.
    expected_low: Floats | None = None
    expected_high: Floats | None = None
    change: NDArray[np.int8] | None = None


class Model(Protocol):
    """The immutable result of a fit. Everything that scoring mutates is in `state`."""

    def score(self, rows: Rows, state: Arrays) -> Scores:
        """Score the next rows of a stream, and update `state`, which starts as `{}`."""

    def save(self) -> Arrays:
        """Return what the detector's `load` needs to rebuild this model."""


@dataclass(frozen=True)
class FitResult:
    model: Model
    # A total for each training row, or NaN, corrected for overfitting as far as the method
    # allows. Thresholds are estimated from these.
    calibration: Floats


class Detector[OptionsT: Options](Protocol):
    """The interface of a detector's module. The properties are module constants."""

    @property
    def OPTIONS(self) -> type[OptionsT]:  # noqa: N802
        """The schema of the detector's section in the settings."""

    @property
    def FLOOR(self) -> float:  # noqa: N802
        """The smallest total worth reporting, and the basis of the minimum budget threshold."""

    @property
    def WARMUP_ROWS(self) -> int:  # noqa: N802
        """How many rows of history a model with empty state is given before it goes live."""

    def fit(self, rows: Rows, layout: Layout, options: OptionsT) -> FitResult:
        """Train deterministically on `rows`, or raise `DegenerateFitError`."""

    def load(self, saved: Arrays, layout: Layout, options: OptionsT) -> Model:
        """Rebuild a model from the result of its `save`."""


class OnlineDetector[OptionsT: Options](Detector[OptionsT], Protocol):
    """A detector that learns while it scores.

    It starts from `load({}, ...)` at first contact, keeps its state when a new model is
    activated, and extends that state when its layout gains columns.
    """

    def get_warm_columns(self, state: Arrays) -> Bools:
        """Return, for each column in `state`, whether it has finished warming up."""

    def extract_step_independent_state(self, state: Arrays) -> Arrays:
        """Return the part of `state` that remains valid on a grid with another step."""

    def estimate_warmup_left(self, state: Arrays, step: int) -> Floats:
        """Return, for each column in `state`, the nanoseconds of telemetry that it still needs."""
