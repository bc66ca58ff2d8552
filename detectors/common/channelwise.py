"""Column selection and score aggregation for the univariate detectors.

Arithmetic on a state channel's codes has no meaning, so all of these detectors apply one rule to
state channels: a code that was absent from the training rows gets a high score.
"""

from dataclasses import dataclass

import numpy as np

from midwatch.detectors.common.windows import count_rows_since_gap
from midwatch.detectors.protocol import (
    Arrays,
    Bools,
    ChangeType,
    ChannelKind,
    DegenerateFitError,
    Float32Array,
    Floats,
    Ints,
    Layout,
    Rows,
    Scores,
)

# Values are clipped to this magnitude, so that a window's sum of squares cannot overflow.
MAX_MAGNITUDE = 1e100
# A new state scores this multiple of the floor, above any threshold estimated from nominal data.
NEW_STATE_FLOOR_FACTOR = 10
# The quantile of a channel's training scores by which its scores are normalised.
REFERENCE_QUANTILE = 1 - 0.001


@dataclass(frozen=True)
class MonitoredColumns:
    """The monitored columns that had data in training."""

    numeric_columns: Ints
    state_columns: Ints
    known_codes: Floats  # For each state column, the codes seen in training, padded with NaN.

    @staticmethod
    def fit(rows: Rows, layout: Layout, min_values: int = 1) -> MonitoredColumns:
        """Select the columns. A numeric column needs `min_values` finite values."""
        value_counts = np.isfinite(rows.values).sum(axis=0) * layout.monitored
        is_number = np.isin(layout.kinds, (ChannelKind.NUMBER, ChannelKind.COUNTER))
        numeric_columns = np.flatnonzero(is_number & (value_counts >= min_values))
        state_columns = np.flatnonzero((layout.kinds == ChannelKind.STATE) & (value_counts > 0))
        if not len(numeric_columns) + len(state_columns):
            raise DegenerateFitError(
                f"no monitored channel has {min_values} or more values in training.window"
            )
        codes = [np.unique(rows.values[:, column]) for column in state_columns]
        known_codes = np.full((len(state_columns), max(map(len, codes), default=0)), np.nan)
        for padded, column_codes in zip(known_codes, codes, strict=True):
            padded[: len(column_codes)] = column_codes
        return MonitoredColumns(numeric_columns, state_columns, known_codes)

    def read_numeric(self, rows: Rows) -> Floats:
        """Return a clipped copy of the numeric columns."""
        values = rows.values.take(self.numeric_columns, axis=1)
        return np.maximum(np.minimum(values, MAX_MAGNITUDE, out=values), -MAX_MAGNITUDE, out=values)

    def combine_scores(
        self,
        rows: Rows,
        floor: float,
        numeric_scores: Floats,
        band: tuple[Floats, Floats] | None = None,
    ) -> Scores:
        """Add the state columns to `numeric_scores` (NaN if unscored); the total is the maximum."""
        channels = self._expand_to_all_columns(rows, numeric_scores)
        change = None
        if len(self.state_columns):
            change = np.full(channels.shape, ChangeType.PATTERN, np.int8)
            change[:, self.state_columns] = ChangeType.NEW_STATE
            channels[:, self.state_columns] = self._flag_unseen_codes(rows) * (
                NEW_STATE_FLOOR_FACTOR * floor
            )
        total = np.fmax.reduce(channels, axis=1)
        low, high = (
            (self._expand_to_all_columns(rows, edge) for edge in band) if band else (None, None)
        )
        return Scores(total, np.fmax(channels, 0), low, high, change)

    def _expand_to_all_columns(self, rows: Rows, numeric_values: Floats) -> Floats:
        if numeric_values.shape == rows.values.shape:
            return numeric_values
        expanded = np.full(rows.values.shape, np.nan)
        expanded[:, self.numeric_columns] = numeric_values
        return expanded

    def _flag_unseen_codes(self, rows: Rows) -> Floats:
        codes = rows.values[:, self.state_columns]
        unseen = ~np.isnan(codes)
        for known_code in self.known_codes.T:
            unseen &= codes != known_code
        return np.where(np.isnan(codes), np.nan, unseen)

    def save(self) -> Arrays:
        return {
            "numeric_columns": self.numeric_columns,
            "state_columns": self.state_columns,
            "known_codes": self.known_codes,
        }

    @staticmethod
    def load(saved: Arrays) -> MonitoredColumns:
        return MonitoredColumns(
            saved["numeric_columns"], saved["state_columns"], saved["known_codes"]
        )


def mask_complete_windows(values: Floats | Float32Array, after_gap: Bools, window: int) -> Bools:
    """Return, for each value, whether the window ending at it has no NaN and no gap."""
    index = np.arange(len(values))
    last_missing = np.maximum.accumulate(np.where(np.isnan(values.T), index, -1), axis=-1)
    complete: Bools = (index - last_missing >= window) & (
        count_rows_since_gap(after_gap, {}) >= window
    )
    return complete.T


def compute_reference_quantile(scores: Floats | Float32Array) -> Floats:
    """Return each column's `REFERENCE_QUANTILE`, ignoring NaN; NaN for a column with no scores.

    Dividing by it puts channels on one scale, so that a noisy channel does not raise the
    threshold for a quiet one.
    """
    columns = (column[~np.isnan(column)] for column in scores.T)
    return np.array(
        [np.quantile(column, REFERENCE_QUANTILE) if len(column) else np.nan for column in columns]
    )


def get_calibration_scores(scores: Scores, window: int) -> Floats:
    """Return the training rows' totals, or raise `DegenerateFitError` if all are NaN."""
    if np.isnan(scores.total).all():
        raise DegenerateFitError(
            f"no channel has enough gap-free telemetry for a window of {window} steps"
        )
    return scores.total
