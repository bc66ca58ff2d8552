"""Decides which episode a finding belongs to, and whether it reports anything new."""

import math
from collections.abc import Iterable
from typing import Any

from numba.extending import register_jitable

from midwatch.detectors.protocol import ChangeType
from midwatch.detectors.registry import DETECTORS
from midwatch.engine.alarms.attribution import Finding
from midwatch.engine.alarms.baselines import add_range_margin
from midwatch.engine.alarms.conditions import Status
from midwatch.engine.telemetry.encoded_batch import Records

# Channels go wrong together if their onsets are within this fraction of `group_within`, or steps.
_ONSET_WINDOW_FRACTION, _MIN_ONSET_WINDOW_STEPS = 1 / 8, 4
# A detector's window contains a displacement for up to this many rows after it has ended.
_MAX_RETURN_ROWS = 128
_CONSTANT_CHANGES = (ChangeType.STUCK.value, ChangeType.QUIET.value)
_BEHAVIOUR_CHANGES = (*_CONSTANT_CHANGES, ChangeType.NOISE.value, ChangeType.PERIOD.value)


@register_jitable
def is_return(condition: Any, value: float, residual: float, change: int, stride: int) -> bool:
    """Return True if a finding is the channel coming back to the baseline of `condition`."""
    if condition.displaced_run_length or math.isnan(value):
        return False
    if change in _CONSTANT_CHANGES and condition.baseline.typical_amplitude > 0:
        return False
    if condition.rows_since_displacement >= _MAX_RETURN_ROWS * stride:
        return bool(condition.is_closed and condition.in_alarm)  # From a new behaviour.
    # A shift that is smaller than the amplitude is within the range for part of each cycle.
    return bool(residual * condition.direction <= 0)


@register_jitable
def is_known_level(condition: Any, value: float, finding: Any, row_duration: int) -> bool:
    """Return True if the `finding` record repeats the new level at which the episode closed."""
    low, high = add_range_margin(condition.settled_range[0], condition.settled_range[1])
    if not (condition.is_closed and low <= value <= high):
        return False
    if low == high or finding.change in _BEHAVIOUR_CHANGES:
        return bool(low == high)
    # A detector that expects the new level alarms about something else, or about a step back to it.
    return bool(
        not finding.expected_low <= (low + high) / 2 <= finding.expected_high
        or condition.alarm_duration <= _MAX_RETURN_ROWS * row_duration
    )


def find_related_episodes(
    conditions: Records, finding: Finding, is_displaced: bool, group_within: int, step: int
) -> Iterable[str]:
    """Return the open episodes that the channel of `finding` could join, the best first."""
    window = max(_ONSET_WINDOW_FRACTION * group_within, _MIN_ONSET_WINDOW_STEPS * step)
    ages = conditions["onset_age"]
    # During one fault, a multichannel model attributes its error to one channel after another.
    if DETECTORS[finding.detector].multichannel and not is_displaced:
        ages = conditions["quiet_duration"]
    is_related = (ages <= window) & ~conditions["is_closed"]
    is_related &= conditions["status"] != Status.UNKNOWN
    episode_ids = conditions["episode_id"][is_related][ages[is_related].argsort(kind="stable")]
    return (episode_id.decode() for episode_id in episode_ids)
