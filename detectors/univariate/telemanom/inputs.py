"""The inputs that all forecasters share: telecommands and channels whose role is `input`."""

from dataclasses import dataclass

import numpy as np

from midwatch.detectors.protocol import (
    Arrays,
    ChannelKind,
    Float32Array,
    Floats,
    Ints,
    Layout,
    Rows,
)
from midwatch.detectors.univariate.learned_limits import learn_range

# Network inputs are clipped to this many half ranges; training says nothing about larger values.
MAX_INPUT = 3


@dataclass(frozen=True)
class SharedInputs:
    """One entry per numeric column, and one per code of a state or command column."""

    column: Ints
    centre: Floats  # The midpoint of a numeric column's range, or the code.
    half_range: Floats  # Half of a numeric column's range, or 0 for a code.

    @staticmethod
    def fit(rows: Rows, layout: Layout) -> SharedInputs:
        entries: list[tuple[float, float, float]] = []
        for column in np.flatnonzero(
            ~layout.monitored | (layout.kinds == ChannelKind.COMMAND)
        ).tolist():
            present = rows.values[:, column][~np.isnan(rows.values[:, column])]
            if not len(present) or present.min() == present.max():
                continue
            if layout.kinds[column] == ChannelKind.COMMAND:
                entries.append((column, 1, 0))
            elif layout.kinds[column] == ChannelKind.STATE:
                entries += [(column, code, 0) for code in np.unique(present)]
            else:
                midpoint, half_range = learn_range(present[:, None])
                entries.append((column, midpoint[0], half_range[0]))
        index, centre, half_range = np.array(entries, np.float64).reshape(-1, 3).T
        return SharedInputs(index.astype(np.int64), centre.copy(), half_range.copy())

    def encode(self, rows: Rows) -> Float32Array:
        """Return one column per entry. A missing value is encoded as zero."""
        values = rows.values.take(self.column, axis=1)
        with np.errstate(all="ignore"):
            encoded = np.where(
                self.half_range > 0, (values - self.centre) / self.half_range, values == self.centre
            )
        return np.asarray(np.nan_to_num(encoded.clip(-MAX_INPUT, MAX_INPUT)), np.float32)

    def save(self) -> Arrays:
        return {
            "input_column": self.column,
            "input_centre": self.centre,
            "input_half_range": self.half_range,
        }

    @staticmethod
    def load(saved: Arrays) -> SharedInputs:
        return SharedInputs(saved["input_column"], saved["input_centre"], saved["input_half_range"])
