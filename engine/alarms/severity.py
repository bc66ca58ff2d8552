"""The severity of a learned alarm, from its deviation in multiples of the channel's own range."""

from typing import Any, NamedTuple

from numba.extending import register_jitable

from midwatch.engine.alarms.baselines import is_counter
from midwatch.engine.alarms.conditions import CONFIRMATION_ROWS
from midwatch.engine.message import SEVERITIES
from midwatch.engine.times import HOUR

_WATCH, _WARNING, _CRITICAL = map(SEVERITIES.index, ("WATCH", "WARNING", "CRITICAL"))
_WARNING_RANGES = 1.0
_CRITICAL_RANGES = 3.0
_WARNING_DURATION = HOUR  # Of a detector's alarms, however small the deviation.


class Assessment(NamedTuple):
    """Of one alarmed row of one channel."""

    distance: float  # From the baseline's range; negative below it.
    scale: float  # The size of that range.
    is_critical: bool
    severity: int  # An index into SEVERITIES.
    could_notify: bool  # Whether a reading of the row could.


@register_jitable
def assess_alarm(condition: Any, value: float, row_duration: int, is_state: bool) -> Assessment:
    """Assess an alarmed row that has not been recorded in `condition`."""
    distance, scale, is_critical = _measure_deviation(condition.baseline, value, is_state)
    is_large = abs(distance) > _WARNING_RANGES * scale
    row_count, critical_count = condition.alarm_row_count + 1, condition.critical_row_count + 1
    is_sustained = (
        row_count >= CONFIRMATION_ROWS
        and condition.detector_alarm_duration + row_duration >= _WARNING_DURATION
    )
    severity = _WARNING if is_large or is_sustained else _WATCH
    if is_critical and critical_count >= CONFIRMATION_ROWS:
        severity = _CRITICAL
    peak = condition.peak_distances[int(distance > 0)] if condition.in_alarm else 0.0
    could_notify = (
        row_count == 1
        or (is_large and abs(distance) > peak)
        or (is_critical and critical_count == CONFIRMATION_ROWS)
    )
    return Assessment(distance, scale, is_critical, severity, could_notify)


@register_jitable
def count_alarm(condition: Any, assessment: Assessment, row_duration: int) -> None:
    condition.alarm_row_count += 1
    condition.critical_row_count += assessment.is_critical
    condition.detector_alarm_duration += row_duration
    side = int(assessment.distance > 0)
    condition.peak_distances[side] = max(condition.peak_distances[side], abs(assessment.distance))


@register_jitable
def _measure_deviation(baseline: Any, value: float, is_state: bool) -> tuple[float, float, bool]:
    """Return the first three fields of an `Assessment`."""
    low, high = baseline.low, baseline.high
    if is_counter(baseline) or not (value < low or value > high):
        return 0.0, 0.0, False
    if is_state:  # Codes have no order or distance.
        return 1.0, 0.0, False
    familiar_low, familiar_high = baseline.min_familiar, baseline.max_familiar
    scale = high - low or familiar_high - familiar_low
    # A value that was once normal, or the first change of a constant, may be a sensor resuming.
    is_critical = 0 < _CRITICAL_RANGES * scale <= max(value - familiar_high, familiar_low - value)
    return value - (high if value > high else low), scale, is_critical
