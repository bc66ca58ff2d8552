"""Statistics of each channel's recent periods, from which its baseline is computed.

A period is a sixth of `group_within` of the channel's observed time, and at least four rows.
"""

from typing import Any, NamedTuple

import msgspec
import numpy as np
from numba.extending import register_jitable

from midwatch.detectors.common.jit import compile_kernel
from midwatch.detectors.protocol import Bools, Floats, Ints
from midwatch.engine.telemetry.encoded_batch import Records

HISTORY_PERIOD_COUNT = 32  # At one hour each, this covers a daily cycle.
# The indices of a period's `features`. NOISE is the mean change between consecutive rows, and RATE
# is the increase per nanosecond.
MEAN, DEVIATION, NOISE, RATE = range(4)
FEATURE_COUNT = 4
_PERIODS_PER_GROUPING = 6
_MIN_PERIOD_ROWS = 4
# A channel that usually varies is stuck once it has been constant for this many periods, which is
# longer than a night. It then keeps its history, so that being stuck never becomes its baseline.
_STUCK_PERIOD_COUNT = 16
_MIN_VARYING_FRACTION = 0.25  # Of its earlier periods, for a channel that usually varies.
# A coarsely quantised channel rests at a value that it has just been varying around. That is so if
# the value is within this many of its latest varying periods; one may contain a jump to it.
_MIN_RESTING_PERIODS, _LATEST_VARYING_PERIODS = 2, 4
_MAX_FORWARD_FILL_STEPS = 4  # Forward-filled rows repeat a timestamp; the next row makes up for it.

PERIOD_DTYPE = np.dtype(
    [
        ("low", np.float64),
        ("high", np.float64),
        ("features", np.float64, FEATURE_COUNT),
        ("row_count", np.int32),  # 0 for an empty slot.
        ("rise_count", np.int32),
        ("fall_count", np.int32),
        ("max_run_length", np.int32),  # The most consecutive rows with one value.
        ("level", np.int32),  # The number of episodes for which the channel was abnormal.
        ("fractional", np.bool_),  # Whether any value was not an integer.
    ],
    align=True,
)
_COLUMN_DTYPE = np.dtype(
    [
        ("time", np.int64),  # Of the latest row with a value.
        ("value", np.float64),
        ("rate", np.float64),  # Per nanosecond, between the two latest samples.
        ("row_duration", np.int64),  # The observed time that the latest row stands for.
        ("run_length", np.int64),
        ("constant_period_count", np.int64),  # Consecutive periods.
        ("next_slot", np.int64),
        ("stuck_value", np.float64),  # The latest at which it was stuck outside an episode, or NaN.
        ("periods_since_stuck", np.int64),  # Stored periods.
        ("min_normal_mean", np.float64),  # Over all periods outside episodes, however old.
        ("max_normal_mean", np.float64),
        # Sums over the open period. Values are relative to `origin`, to limit rounding errors.
        ("origin", np.float64),
        ("value_sum", np.float64),
        ("square_sum", np.float64),
        ("change_sum", np.float64),
        ("change_count", np.int64),
        ("increase", np.float64),
        ("increase_duration", np.int64),
        ("observed_duration", np.int64),
        ("alarmed", np.bool_),
    ],
    align=True,
)


class Timing(NamedTuple):
    period: int
    # The most observed time that one row stands for. Without any allowance for the gap before a
    # pass, an episode of a source with minutes of contact a day would stay open for months.
    max_row_duration: int


def compute_timing(group_within: int, step: int) -> Timing:
    period = group_within // _PERIODS_PER_GROUPING
    return Timing(period, max(period // 2, _MAX_FORWARD_FILL_STEPS * step))


class ChannelHistory(msgspec.Struct):
    columns: Records = msgspec.field(default_factory=lambda: np.zeros(0, _COLUMN_DTYPE))
    open_periods: Records = msgspec.field(default_factory=lambda: np.zeros(0, PERIOD_DTYPE))
    # For each column, a ring buffer of its periods without a detector's alarm.
    periods: Records = msgspec.field(
        default_factory=lambda: np.zeros((0, HISTORY_PERIOD_COUNT), PERIOD_DTYPE)
    )

    def extend_width(self, width: int) -> None:
        if (added_count := width - len(self.columns)) <= 0:
            return
        columns = np.zeros(added_count, _COLUMN_DTYPE)
        columns["value"] = columns["rate"] = columns["stuck_value"] = np.nan
        columns["min_normal_mean"], columns["max_normal_mean"] = np.inf, -np.inf
        periods = np.zeros((added_count, HISTORY_PERIOD_COUNT), PERIOD_DTYPE)
        self.columns = np.concatenate([self.columns, columns])
        self.open_periods = np.concatenate([self.open_periods, periods[:, 0]])
        self.periods = np.concatenate([self.periods, periods])

    def get_periods(self, column: int) -> Records:
        """Return the stored periods of `column`, oldest first."""
        slots = self.columns["next_slot"][column] + np.arange(HISTORY_PERIOD_COUNT)
        periods: Records = self.periods[column].take(slots, mode="wrap")
        return np.compress(periods["row_count"] > 0, periods)

    def discard_noise(self) -> None:
        """Forget the change between rows, which depends on the grid's step."""
        self.periods["features"][..., NOISE] = np.nan
        self.columns["change_sum"] = np.nan

    def copy(self) -> ChannelHistory:
        return ChannelHistory(self.columns.copy(), self.open_periods.copy(), self.periods.copy())


@register_jitable(_nrt=False, forceinline=True)
def add_values(
    column: Any,
    period: Any,
    rows: tuple[Ints, Floats, Bools],
    index: int,
    start: int,
    stop: int,
    timing: tuple[int, int],
) -> int:
    """Add the rows from `start` to the open `period` of the column `index`. `timing` is a `Timing`.

    Return `stop`, or the row that belongs to the next period. A period ends just before that row,
    so an alarm on its last row still marks it. The sums are local variables, which is three times
    faster than updating the records in each row.
    """
    times, values, after_gap = rows
    period_duration, max_row_duration = timing
    time, value, origin, run_length = column.time, column.value, column.origin, column.run_length
    rate, row_duration, observed = column.rate, column.row_duration, column.observed_duration
    value_sum, square_sum = column.value_sum, column.square_sum
    change_sum, change_count = column.change_sum, column.change_count
    increase, increase_duration = column.increase, column.increase_duration
    low, high, is_fractional = period.low, period.high, period.fractional
    row_count, max_run_length = period.row_count + 0, period.max_run_length + 0
    rise_count, fall_count = period.rise_count + 0, period.fall_count + 0
    for row in range(start, stop):
        if np.isnan(values[row, index]):
            continue
        if observed >= period_duration and row_count >= _MIN_PERIOD_ROWS:
            stop = row
            break
        change, value = values[row, index] - value, values[row, index]
        elapsed, time = max(times[row] - time, 0) if change == change else 0, times[row]
        if not row_count:
            origin = low = high = value
        run_length = run_length * (change == 0) + 1
        row_duration = min(elapsed, max_row_duration)
        observed += row_duration
        value_sum += value - origin
        square_sum += (value - origin) ** 2
        if change == change and not after_gap[row]:
            change_sum += abs(change)
            change_count += 1
        if elapsed:
            rate = change / elapsed
            increase += max(change, 0.0)
            increase_duration += elapsed * (change >= 0)
        low, high = min(low, value), max(high, value)
        row_count, max_run_length = row_count + 1, max(max_run_length, run_length)
        rise_count += change > 0
        fall_count += change < 0
        is_fractional |= value != np.floor(value)
    column.time, column.value, column.origin, column.run_length = time, value, origin, run_length
    column.rate, column.row_duration, column.observed_duration = rate, row_duration, observed
    column.value_sum, column.square_sum = value_sum, square_sum
    column.change_sum, column.change_count = change_sum, change_count
    column.increase, column.increase_duration = increase, increase_duration
    period.low, period.high, period.fractional = low, high, is_fractional
    period.row_count, period.max_run_length = row_count, max_run_length
    period.rise_count, period.fall_count = rise_count, fall_count
    return stop


@compile_kernel(cache=True)
def compute_features(column: Any, period: Any) -> None:
    mean, features = column.value_sum / period.row_count, period.features
    features[MEAN] = column.origin + mean
    features[DEVIATION] = np.sqrt(max(column.square_sum / period.row_count - mean**2, 0.0))
    features[NOISE] = column.change_sum / column.change_count if column.change_count else np.nan
    duration = column.increase_duration
    features[RATE] = column.increase / duration if duration else np.nan


@compile_kernel(cache=True)
def store_period(column: Any, open_periods: Records, index: int, ring: Records) -> None:
    """Store `open_periods[index]` in `ring` unless it is alarmed or stuck, and start the next."""
    period = open_periods[index]
    is_constant = period.low == period.high
    is_continued = is_constant and column.run_length > period.row_count
    column.constant_period_count = column.constant_period_count + 1 if is_continued else is_constant
    is_stuck = (
        is_constant
        and (
            period.level > 0
            or (
                column.constant_period_count >= _STUCK_PERIOD_COUNT
                and not _is_resting(column, ring, period.low)
            )
        )
        and _discard_stuck_periods(column, ring, period.low)
    )
    if is_stuck and not period.level:
        column.stuck_value, column.periods_since_stuck = period.low, 0
    if not (column.alarmed or is_stuck):
        column.periods_since_stuck += 1
        ring[column.next_slot] = open_periods[index]
        column.next_slot = (column.next_slot + 1) % HISTORY_PERIOD_COUNT
        if not period.level:
            column.min_normal_mean = min(column.min_normal_mean, period.features[MEAN])
            column.max_normal_mean = max(column.max_normal_mean, period.features[MEAN])
    period.row_count = period.rise_count = period.fall_count = period.max_run_length = 0
    period.level, period.fractional, column.alarmed = 0, False, False
    column.value_sum = column.square_sum = column.change_sum = column.increase = 0.0
    column.change_count = column.increase_duration = column.observed_duration = 0


@compile_kernel(cache=True)
def _is_resting(column: Any, ring: Records, value: float) -> bool:
    varying_count = containing_count = 0
    for age in range(len(ring)):
        period = ring[(column.next_slot - 1 - age) % HISTORY_PERIOD_COUNT]
        if (
            period.row_count
            and period.low < period.high
            and varying_count < _LATEST_VARYING_PERIODS
        ):
            varying_count += 1
            containing_count += period.low <= value <= period.high
    return containing_count >= min(_MIN_RESTING_PERIODS, varying_count)


@compile_kernel(cache=True)
def _discard_stuck_periods(column: Any, ring: Records, value: float) -> bool:
    """If the channel usually varies, drop the periods that equal `value` and return True."""
    stuck_count = earlier_count = varying_count = 0
    for age in range(len(ring)):
        period = ring[(column.next_slot - 1 - age) % HISTORY_PERIOD_COUNT]
        if period.row_count and not earlier_count and period.low == period.high == value:
            stuck_count += 1
        elif period.row_count:
            earlier_count += 1
            varying_count += period.low < period.high
    if varying_count <= _MIN_VARYING_FRACTION * earlier_count:
        return False
    column.next_slot = (column.next_slot - stuck_count) % HISTORY_PERIOD_COUNT
    for period in ring:
        if period.low == period.high == value:
            period.row_count = 0
    return True
