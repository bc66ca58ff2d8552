"""The daily statistics of a source, for its whole life."""

import math

import msgspec
import numpy as np
from numpy.typing import NDArray

from midwatch.detectors.common.jit import lazy_jit
from midwatch.detectors.protocol import Floats, Ints

# A smoothed value is the median of the last SMOOTHING_ROWS rows, so an event of a day, which
# affects two rows, does not change it. The rows may span _MAX_SMOOTHING_DAYS.
SMOOTHING_ROWS = 5
_MIN_SMOOTHING_ROWS = 3
_MAX_SMOOTHING_DAYS = 10


class DailyTable(msgspec.Struct):
    """Rows are keyed by day, so a source clock that is wrong for a while displaces none."""

    days: Ints = msgspec.field(default_factory=lambda: np.zeros(0, np.int64))  # Ascending.
    values: NDArray[np.float32] = msgspec.field(
        default_factory=lambda: np.zeros((0, 0), np.float32)
    )

    def set_row(self, day: int, row: NDArray[np.float32]) -> None:
        if (added_count := len(row) - self.values.shape[1]) > 0:
            self.values = np.pad(self.values, ((0, 0), (0, added_count)), constant_values=np.nan)
        start, end = self.days.searchsorted((day, day + 1))
        self.days = np.concatenate([self.days[:start], [day], self.days[end:]])
        self.values = np.concatenate([self.values[:start], row[None], self.values[end:]])

    def list_days(self, first_day: int, last_day: int) -> Ints:
        """Return the days that have a row, with both bounds included."""
        start, end = self.days.searchsorted((first_day, last_day + 1))
        return self.days[start:end]

    def read_raw(self, days: Ints, series: Ints) -> Floats:
        """Return an array of `days` by `series`, with NaN where there is no value."""
        return _read_medians(self.days, self.values, days.reshape(-1, 1), series, 1, 1, 1)

    def read_smoothed(self, days: Ints, series: Ints) -> Floats:
        """Like `read_raw`. `days` may also have a column for each of `series`."""
        return _read_medians(
            self.days,
            self.values,
            days[:, None].copy() if days.ndim == 1 else days,
            series,
            SMOOTHING_ROWS,
            _MIN_SMOOTHING_ROWS,
            _MAX_SMOOTHING_DAYS,
        )


@lazy_jit
def _read_medians(
    days: Ints,
    values: NDArray[np.float32],
    requested_days: Ints,
    series: Ints,
    max_rows: int,
    min_rows: int,
    max_days: int,
) -> Floats:
    medians = np.full((len(requested_days), len(series)), np.nan)
    ordered = np.empty(max_rows)
    for request in range(len(requested_days)):
        start = end = 0
        for index in range(len(series)):
            if index < requested_days.shape[1]:
                day, start, end = requested_days[request, index], 0, len(days)
                while start < end:  # Bisect for the first row after `day`.
                    middle = (start + end) // 2
                    if days[middle] <= day:
                        start = middle + 1
                    else:
                        end = middle
                while start > max(end - max_rows, 0) and days[start - 1] > day - max_days:
                    start -= 1
            count = 0
            for row in range(start, end):
                value = values[row, series[index]]
                if not math.isnan(value):
                    position = count
                    while position and ordered[position - 1] > value:
                        ordered[position] = ordered[position - 1]
                        position -= 1
                    ordered[position] = value
                    count += 1
            if count >= min_rows:
                medians[request, index] = (ordered[(count - 1) // 2] + ordered[count // 2]) / 2
    return medians


def compute_quantile(values: Floats, fraction: float) -> Floats:
    """Return the quantile along the last axis, ignoring NaN. `np.nanquantile` loops in Python."""
    ordered = np.sort(values, axis=-1).reshape(-1, values.shape[-1])
    position = np.maximum(np.count_nonzero(~np.isnan(ordered), axis=-1) - 1, 0) * fraction
    rows, index = np.arange(len(ordered)), position.astype(np.int64)
    below, above = ordered[rows, index], ordered[rows, np.ceil(position).astype(np.int64)]
    quantile: Floats = below + (above - below) * (position - index)
    return quantile.reshape(values.shape[:-1])
