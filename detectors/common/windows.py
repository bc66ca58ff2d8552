"""Sliding windows over a stream, row sampling, and column scaling."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from midwatch.detectors.protocol import Arrays, Bools, Float32Array, Floats, Ints

# Scaled values are clipped to this, so that sums of their squares fit in float32.
MAX_SCALED_VALUE = 1e6
# Raw values are clipped to this, so that sums of their squares fit in float64.
_MAX_RAW_VALUE = 1e150
# The spread assigned to a constant channel, as a fraction of its value.
_CONSTANT_SPREAD_FRACTION = 0.01
_BLOCK_ROWS = 4096


@dataclass(frozen=True)
class Windows[FloatT: np.floating]:
    """The window that ends at each row of a block."""

    length: int
    values: NDArray[FloatT]  # The previous `length - 1` rows (initially NaN), then the block.
    run_length: Ints  # For each row of the block: rows since the last gap, inclusive.

    @property
    def complete(self) -> Bools:
        """The rows whose window spans no gap. No other window may be used."""
        return self.run_length >= self.length


def slide_windows[FloatT: np.floating](
    values: NDArray[FloatT], after_gap: Bools, length: int, state: Arrays, key: str = "window"
) -> Windows[FloatT]:
    """Append `values` to a stream, which `state` holds under `{key}_tail` and `{key}_run`."""
    tail = state.get(f"{key}_tail")
    if tail is None:
        tail = np.full((length - 1, *values.shape[1:]), np.nan, values.dtype)
    joined = np.concatenate([tail, values])
    state[f"{key}_tail"] = joined[len(values) :].copy()
    return Windows(length, joined, count_rows_since_gap(after_gap, state, f"{key}_run"))


def count_rows_since_gap(after_gap: Bools, state: Arrays, key: str = "run") -> Ints:
    """Return, for each row, the number of rows since the last gap, including that row."""
    previous_run_length = int(state[key][0]) if key in state else 0
    index = np.arange(len(after_gap))
    run_length = index + 1 - np.maximum.accumulate(np.where(after_gap, index, -previous_run_length))
    if len(run_length):
        state[key] = run_length[-1:].copy()
    return run_length


def split_into_blocks(row_count: int, size: int = _BLOCK_ROWS) -> list[slice]:
    """Split `row_count` rows into slices of at most `size`, to bound temporary memory."""
    return [slice(start, min(start + size, row_count)) for start in range(0, row_count, size)]


def sample_indices(row_count: int, max_count: int) -> Ints:
    """Return at most `max_count` sorted row indices, one from each of that many equal intervals.

    The offset within each interval is random but seeded: a fixed stride could alias with an orbit.
    """
    if row_count <= max_count:
        return np.arange(row_count)
    edges = np.arange(max_count + 1) * row_count // max_count
    return np.random.default_rng(0).integers(edges[:-1], edges[1:])


@dataclass(frozen=True)
class Scaling:
    """Per-column standardisation that is robust to outliers."""

    centre: Floats  # NaN for a column that had no values, which then always scales to NaN.
    spread: Floats  # Always above zero.
    constant: Bools  # The column had at most one distinct value.

    @staticmethod
    def fit(values: Floats, trim: float = 0.001) -> Scaling:
        """Fit the mean and standard deviation, winsorising the fraction `trim` of each tail.

        A column that varies only within those tails is not winsorised, since its rare excursions
        are the only evidence of its scale.
        """
        centre, spread = np.full(values.shape[1], np.nan), np.ones(values.shape[1])
        constant = np.ones(values.shape[1], bool)
        # One column at a time, so that the full matrix is never copied.
        for index, column in enumerate(values.T):
            finite = np.sort(column[np.isfinite(column)]).clip(-_MAX_RAW_VALUE, _MAX_RAW_VALUE)
            if not len(finite):
                continue
            trim_count = int(trim * len(finite))
            if finite[trim_count] < finite[-1 - trim_count]:
                finite = finite.clip(finite[trim_count], finite[-1 - trim_count])
            median = finite[len(finite) // 2]
            offsets = finite - median
            centre[index], deviation = median + offsets.mean(), offsets.std()
            constant[index] = not deviation > 1e-15 * abs(median)
            default_spread = (
                max(_CONSTANT_SPREAD_FRACTION * abs(median), 1e-300) if median else 0.01
            )
            spread[index] = default_spread if constant[index] else deviation
        return Scaling(centre, spread, constant)

    def scale_values(self, values: Floats) -> Float32Array:
        """Return the scaled values, clipped to `MAX_SCALED_VALUE`. NaN is preserved."""
        with np.errstate(over="ignore"):
            scaled = (values - self.centre) / self.spread
        return scaled.clip(-MAX_SCALED_VALUE, MAX_SCALED_VALUE, out=scaled).astype(np.float32)

    def unscale_values(self, scaled: Floats) -> Floats:
        """Convert scaled values back to engineering units."""
        return np.asarray(scaled * self.spread + self.centre, np.float64)

    def save(self) -> Arrays:
        return {"centre": self.centre, "spread": self.spread, "constant": self.constant}

    @staticmethod
    def load(saved: Arrays) -> Scaling:
        return Scaling(saved["centre"], saved["spread"], saved["constant"])
