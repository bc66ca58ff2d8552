"""Whether each channel of a learned episode is abnormal now, according to its own samples.

A detector adapts, so the end of its alarm says nothing about the channel. A row is displaced if
its value is outside the baseline's range, or stuck at the value that alarmed.

| Status    | Condition                                                                 |
|-----------|---------------------------------------------------------------------------|
| ABNORMAL  | A recent row alarmed or was displaced, or the behaviour has changed       |
| SETTLED   | Still abnormal after `close_delay` without a detector's alarm             |
| NORMAL    | Not abnormal                                                              |
| RECOVERED | Normal for `close_delay`, and a whole window matches the baseline         |
| UNKNOWN   | The channel has stopped while its source continues, or it has no baseline |
| EXPIRED   | The episode closed as `new_level` too long ago to be corrected            |

Durations are observed time, unless a field says otherwise.
"""

from enum import IntEnum
from typing import Any

import numpy as np
from numba.extending import register_jitable

from midwatch.detectors.common.jit import compile_kernel
from midwatch.detectors.protocol import Bools, Floats, Ints
from midwatch.engine.alarms.baselines import (
    BASELINE_DTYPE,
    PERIOD_BOUNDS,
    WINDOW_BOUNDS,
    WINDOW_PERIOD_COUNT,
    combine_features,
    is_outside_range,
)
from midwatch.engine.alarms.history import (
    DEVIATION,
    FEATURE_COUNT,
    MEAN,
    add_values,
    compute_features,
    store_period,
)
from midwatch.engine.telemetry.encoded_batch import Record, Records

# The consecutive rows that change a channel from normal to abnormal, or back. One glitch does not.
CONFIRMATION_ROWS = 3
# Each relapse multiplies the rows that a return to normal takes, which bounds chatter.
_RELAPSE_FACTOR = 4
_MAX_REQUIRED_ROWS = 2**30
_MAX_ABSENT_DELAYS = 4  # A channel that is absent for this many times `close_delay` is UNKNOWN.
_DRIFT_MARGIN = 1.5
_RETURN_CHECK_PERIODS = 2  # After an alarm that is taken for a return: includes one whole period.
_LONG_AGO = 2**40  # As a row count.
_MAX_TILE_CELLS = 8192  # Columns are read one at a time, from rows that stay in the cache.
NO_CONDITION = -1  # As an index.


class Status(IntEnum):
    ABNORMAL = 0
    SETTLED = 1
    NORMAL = 2
    RECOVERED = 3
    UNKNOWN = 4
    EXPIRED = 5


# One record for each channel of each episode that is open, or closed as `new_level`.
CONDITION_DTYPE = np.dtype(
    [
        ("episode_id", "S16"),
        ("column", np.int64),
        ("baseline", BASELINE_DTYPE),
        ("close_delay", np.int64),
        ("is_closed", np.bool_),  # Whether the episode is.
        ("status", np.int64),
        ("has_changed", np.bool_),  # Whether the latest row needs the tracker's attention.
        ("in_alarm", np.bool_),
        ("alarm_value", np.float64),  # At the detector's latest alarm.
        ("direction", np.float64),  # The sign of the latest displacement.
        ("row_time", np.int64),  # Of the source's latest row.
        ("abnormal_time", np.int64),  # Of the latest alarmed or displaced row.
        ("onset_age", np.int64),  # Since an alarm last found the channel normal.
        ("quiet_duration", np.int64),  # Since the detector's latest alarm.
        ("normal_duration", np.int64),  # Since `abnormal_time`.
        ("alarm_duration", np.int64),  # Since `in_alarm` became true.
        ("absent_duration", np.int64),
        ("remaining_duration", np.int64),  # Of telemetry time, for a correction after closing.
        ("normal_row_count", np.int64),  # Since `abnormal_time`.
        ("required_row_count", np.int64),  # The `normal_row_count` that clears `in_alarm`.
        ("displaced_run_length", np.int64),
        ("rows_since_displacement", np.int64),
        ("normal_period_count", np.int64),  # Periods that ended since `abnormal_time`.
        ("is_period_abnormal", np.bool_),
        ("mismatch_count", np.int64),  # Consecutive windows that differ from the baseline.
        ("window_features", np.float64, (WINDOW_PERIOD_COUNT, FEATURE_COUNT)),
        ("window_ranges", np.float64, (WINDOW_PERIOD_COUNT, 2)),
        ("settled_range", np.float64, 2),  # The window's range when the episode closed.
        # The features of a period at the baseline, at the new level, or between the two.
        ("known_bounds", np.float64, (FEATURE_COUNT, 2)),
        ("has_new_fault", np.bool_),  # Whether the period that just ended shows a second fault.
        # The inputs of the severity.
        ("alarm_row_count", np.int64),
        ("critical_row_count", np.int64),
        ("detector_alarm_duration", np.int64),
        ("peak_distances", np.float64, 2),  # Below and above the baseline, since the latest onset.
    ],
    align=True,
)


def create_condition(column: int, baseline: Record, time: int, stride: int) -> Record:
    """Return the condition of a channel that is scored every `stride` rows."""
    condition: Record = np.zeros(1, CONDITION_DTYPE)[0]
    condition["column"], condition["baseline"], condition["row_time"] = column, baseline, time
    condition["in_alarm"], condition["required_row_count"] = True, CONFIRMATION_ROWS * stride
    condition["rows_since_displacement"] = _LONG_AGO
    condition["window_features"] = condition["window_ranges"] = np.nan
    return condition


@register_jitable
def is_open(condition: Any) -> bool:
    """Return True if the next alarm on the channel of `condition` belongs to its episode."""
    return bool(not condition["is_closed"] and condition["status"] != Status.RECOVERED.value)


@register_jitable
def record_alarm(condition: Any, time: int, value: float) -> None:
    """Record a detector's alarm on the latest row that `advance_conditions` processed."""
    if not condition.in_alarm:
        condition.onset_age = 0
        condition.peak_distances[0] = condition.peak_distances[1] = 0.0
        condition.required_row_count = min(
            _RELAPSE_FACTOR * condition.required_row_count, _MAX_REQUIRED_ROWS
        )
    if is_outside_range(condition.baseline, value):
        condition.rows_since_displacement = 0
        condition.direction = np.sign(value - condition.baseline.min_value)
    condition.status, condition.in_alarm = Status.ABNORMAL.value, True
    condition.abnormal_time, condition.alarm_value = time, value
    condition.quiet_duration = condition.normal_duration = 0
    condition.normal_row_count = condition.normal_period_count = 0


@register_jitable
def link_conditions(conditions: Records, width: int) -> tuple[Ints, Ints]:
    """Return each column's oldest condition, and each condition's successor in its column."""
    first_indices, next_indices = np.empty(width, np.int64), np.empty(len(conditions), np.int64)
    for column in range(width):
        first_indices[column] = NO_CONDITION
    for index in range(len(conditions) - 1, -1, -1):
        column = conditions[index].column
        if column < width:
            next_indices[index], first_indices[column] = first_indices[column], index
    return first_indices, next_indices


# This is called for each alarmed row and allocates nothing, so `_nrt=False` omits reference counts.
@register_jitable(_nrt=False)
def advance_conditions(
    rows: tuple[Ints, Floats, Bools],
    start: int,
    stop: int,
    timing: tuple[int, int],
    history: tuple[Records, Records, Records],
    conditions: Records,
    links: tuple[Ints, Ints],
) -> tuple[int, bool]:
    """Add rows from `start` to the history and the conditions, until `stop` or a change.

    Return the next row, and whether the row before it set any condition's `has_changed`.
    """
    time, values, _ = rows
    width, has_changed = values.shape[1], False
    tile_rows = _MAX_TILE_CELLS // max(width, 1) + 1
    while start < stop and not has_changed:
        row, tile_stop = start, min(start + tile_rows, stop)
        while len(conditions) and row < tile_stop and not has_changed:
            for index in range(len(conditions)):
                condition = conditions[index]
                column = condition.column
                has_value = column < width and not np.isnan(values[row, column])
                if has_value and links[0][column] == index:
                    _advance_column(rows, column, row, row + 1, timing, history, conditions, links)
                _advance_condition(condition, history[0][column], time[row], has_value, timing[1])
                has_changed |= condition.has_changed
            row += 1
        tile_stop = row if has_changed else tile_stop
        # A column without a condition cannot cause a change, so it follows in one run.
        for column in range(width):
            if links[0][column] == NO_CONDITION:
                _advance_column(rows, column, start, tile_stop, timing, history, conditions, links)
        start = tile_stop
    return start, has_changed


@register_jitable(_nrt=False, forceinline=True)
def _advance_column(
    rows: tuple[Ints, Floats, Bools],
    index: int,
    row: int,
    stop: int,
    timing: tuple[int, int],
    history: tuple[Records, Records, Records],
    conditions: Records,
    links: tuple[Ints, Ints],
) -> None:
    columns, open_periods, periods = history
    column, period = columns[index], open_periods[index]
    while True:
        row = add_values(column, period, rows, index, row, stop, timing)
        if row == stop:
            return
        compute_features(column, period)
        condition_index = links[0][index]
        while condition_index != NO_CONDITION:
            _add_period(conditions[condition_index], period, timing[0])
            condition_index = links[1][condition_index]
        store_period(column, open_periods, index, periods[index])


@register_jitable(forceinline=True)
def _advance_condition(
    condition: Any, column: Any, time: int, has_value: bool, max_row_duration: int
) -> None:
    elapsed, condition.row_time = max(time - condition.row_time, 0), time
    if condition.is_closed and not _is_still_stuck(condition, column):
        condition.remaining_duration -= elapsed
    condition.onset_age += min(elapsed, max_row_duration)
    was_in_alarm, is_progress_due = condition.in_alarm, False
    if has_value:
        _add_row(condition, column)
        # The registry is told the quiet time whenever its row count has doubled.
        row_count = condition.normal_row_count
        is_progress_due = not condition.in_alarm and row_count & (row_count - 1) == 0
    else:
        condition.absent_duration += min(elapsed, max_row_duration)
    status = _compute_status(condition)
    condition.has_changed = (
        status != condition.status
        or was_in_alarm != condition.in_alarm
        or is_progress_due
        or condition.has_new_fault
    )
    condition.status = status


@compile_kernel(cache=True)
def _is_still_stuck(condition: Any, column: Any) -> bool:
    is_constant = condition.settled_range[0] == condition.settled_range[1] == column.value
    is_constant |= column.run_length > condition.baseline.max_run_length
    return bool(is_constant and condition.baseline.typical_amplitude > 0)


@register_jitable(forceinline=True)
def _add_row(condition: Any, column: Any) -> None:
    baseline, value = condition.baseline, column.value
    is_stuck = value == condition.alarm_value and column.run_length > baseline.max_run_length
    is_above = value > baseline.max_value
    is_displaced = is_stuck or is_above or value < baseline.min_value
    condition.displaced_run_length = condition.displaced_run_length + 1 if is_displaced else 0
    condition.absent_duration = 0
    condition.quiet_duration += column.row_duration
    if is_displaced and (condition.in_alarm or condition.displaced_run_length >= CONFIRMATION_ROWS):
        condition.abnormal_time = column.time
        condition.direction = 0 if is_stuck else 1 if is_above else -1
        condition.normal_duration = condition.normal_row_count = 0
        condition.normal_period_count = condition.rows_since_displacement = 0
        condition.is_period_abnormal, condition.mismatch_count = False, 0
    else:
        condition.normal_duration += column.row_duration
        condition.normal_row_count += 1
        condition.rows_since_displacement += 1
    max_delay = condition.close_delay if condition.is_closed else condition.close_delay // 2
    is_confirmed = condition.normal_row_count >= condition.required_row_count or (
        condition.normal_row_count >= CONFIRMATION_ROWS and condition.normal_duration >= max_delay
    )
    in_alarm = (
        (not is_confirmed and (condition.in_alarm or not condition.normal_row_count))
        or condition.is_period_abnormal
        or condition.mismatch_count > WINDOW_PERIOD_COUNT
    )
    if in_alarm and not condition.in_alarm:
        condition.required_row_count = min(
            _RELAPSE_FACTOR * condition.required_row_count, _MAX_REQUIRED_ROWS
        )
    condition.in_alarm = in_alarm
    condition.alarm_duration = condition.alarm_duration + column.row_duration if in_alarm else 0


@compile_kernel(cache=True)
def _add_period(condition: Any, period: Any, period_duration: int) -> None:
    baseline, features, ranges = (
        condition.baseline,
        condition.window_features,
        condition.window_ranges,
    )
    bounds = baseline.feature_bounds
    period.level += condition.in_alarm
    _append_row(features, period.features)
    _append_row(ranges, (period.low, period.high))
    if not condition.is_closed:
        drift = _DRIFT_MARGIN * baseline.drift
        baseline.min_value += min(drift, 0)
        baseline.max_value += max(drift, 0)
        for index in range(len(bounds)):
            bounds[index, MEAN, int(drift > 0)] += drift
    else:
        condition.has_new_fault = _is_new_fault(condition, period, period_duration)
    condition.normal_period_count += 1
    # A displacement or a short alarm would make the period abnormal after the fault has ended.
    condition.is_period_abnormal = (
        (
            condition.normal_row_count > period.row_count
            or condition.alarm_duration >= period_duration
        )
        and condition.rows_since_displacement > period.row_count
        and baseline.min_value <= period.low
        and period.high <= baseline.max_value
        and _is_outside(period.features, bounds[PERIOD_BOUNDS])
    )
    if condition.normal_period_count > WINDOW_PERIOD_COUNT:
        if _is_outside(combine_features(features, 0), bounds[WINDOW_BOUNDS]):
            condition.mismatch_count += 1
        else:
            condition.mismatch_count, condition.is_period_abnormal = 0, False


@compile_kernel(cache=True)
def _is_new_fault(condition: Any, period: Any, period_duration: int) -> bool:
    """Return True if neither the baseline nor the new level of a closed episode explains `period`.

    That is so if an alarm that was taken for a return was not one, or if the channel has become
    stuck, to which a detector that has just learned a fault may be insensitive.
    """
    baseline, bounds, ranges = condition.baseline, condition.known_bounds, condition.window_ranges
    is_stuck, quiet_period_count = bounds[DEVIATION, 0] > 0, 0
    for index in range(WINDOW_PERIOD_COUNT):
        is_stuck &= ranges[index, 0] == ranges[index, 1] == ranges[0, 0]
        quiet_period_count += condition.window_features[index, DEVIATION] < bounds[DEVIATION, 0]
    # A quantised channel whose amplitude fades still varies between its constant periods, unlike
    # a stuck one. After that, or after one report, a constant window is no longer a fault.
    if is_stuck or (period.low < period.high and quiet_period_count > 1):
        bounds[DEVIATION, 0] = 0
    if is_stuck:
        return True
    return bool(
        condition.quiet_duration <= _RETURN_CHECK_PERIODS * period_duration
        and baseline.min_value <= period.low
        and period.high <= baseline.max_value
        and _is_outside(period.features, bounds)
    )


@compile_kernel(cache=True)
def _is_outside(features: Any, bounds: Floats) -> bool:
    for index in range(len(features)):
        if features[index] < bounds[index, 0] or features[index] > bounds[index, 1]:
            return True
    return False


@compile_kernel(cache=True)
def _append_row(window: Floats, row: Any) -> None:
    """Shift `window` by one row. A slice assignment would take seconds to compile."""
    for column in range(len(row)):
        for index in range(len(window) - 1):
            window[index, column] = window[index + 1, column]
        window[-1, column] = row[column]


@compile_kernel(cache=True)
def _compute_status(condition: Any) -> int:
    delay = condition.close_delay
    if condition.remaining_duration < 0:
        return Status.EXPIRED.value
    if condition.absent_duration >= _MAX_ABSENT_DELAYS * delay:
        return Status.UNKNOWN.value
    is_quiet = condition.quiet_duration >= delay
    if condition.in_alarm:
        # One glitch fails as many windows as a window has periods.
        is_lasting = condition.mismatch_count > WINDOW_PERIOD_COUNT or (
            2 * condition.alarm_duration >= delay and condition.normal_row_count == 0
        )
        is_settled = is_quiet and (is_lasting or condition.status == Status.SETTLED.value)
        return Status.SETTLED.value if is_settled else Status.ABNORMAL.value
    is_verified = (
        condition.normal_period_count > WINDOW_PERIOD_COUNT and not condition.mismatch_count
    )
    if not (is_quiet and is_verified and condition.normal_duration >= delay):
        return Status.NORMAL.value
    return Status.UNKNOWN.value if np.isnan(condition.baseline.low) else Status.RECOVERED.value
