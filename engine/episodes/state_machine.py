"""The alarm state machine, shared by limit, learned, stale and silent episodes.

An episode has three separate pieces of state. Checks drive its `Condition` through `TRANSITIONS`.
Operators set `acknowledged`. Shelves set `shelved` (see `shelves`).

Invariants:

1. Operators are notified when an episode opens and when `notification` increments, unless it is
   shelved. Every increment clears the acknowledgement, and nothing else does.
2. An acknowledgement covers the violation that the operator saw: neither a materially worse
   reading, nor a violation after a return to normal.
3. Acknowledging and shelving never change the condition. A change of condition alone is published
   and notifies nobody.
4. Severity never decreases.
5. A closed episode never reopens. Only `new_level` can be corrected, to `recovered`.
"""

from enum import Enum, StrEnum, auto
from typing import NamedTuple

from midwatch.engine.times import HOUR, MINUTE, SECOND

# A ramp to magnitude M notifies at most log2(1 + M / (_WORSE_SCALE_FRACTION * scale)) more times.
_WORSE_FACTOR = 2.0
_WORSE_SCALE_FRACTION = 0.1
# The observed quiet time that confirms each successive return to normal; the last value repeats.
# The first return is published at once, and chatter soon stops producing messages.
_RETURN_DELAYS = (0, 10 * SECOND, MINUTE, 5 * MINUTE, 15 * MINUTE)
STABLE_DURATION = HOUR  # This much quiet time is not chatter, so the delays start again.


class Condition(StrEnum):
    """The values are stored in snapshots."""

    VIOLATING = "violating"
    RETURNING = "returning"  # Normal for less than the return delay, so still `in_alarm`.
    NORMAL = "normal"
    NEW_LEVEL = "new_level"  # Closed, and listed until acknowledged or corrected.
    NEW_LEVEL_RETURNED = "new_level_returned"  # The same, but normal now.
    CLOSED = "closed"


IN_ALARM_CONDITIONS = (Condition.VIOLATING, Condition.RETURNING, Condition.NEW_LEVEL)


class Event(Enum):
    VIOLATION = auto()
    ESCALATION = auto()  # A higher severity, a new channel or violation type, or a worse reading.
    QUIET = auto()  # Normal for less than the return delay.
    RETURN = auto()
    RECOVERED = auto()  # This and the next two are the close reasons.
    NEW_LEVEL = auto()
    NO_DATA = auto()


class Output(Enum):
    NONE = auto()
    PUBLISH = auto()
    NOTIFY_IF_ACKNOWLEDGED = auto()  # Otherwise publish: the last notification is unanswered.
    NOTIFY = auto()  # Also removes the episode's own shelves.


class Transition(NamedTuple):
    condition: Condition
    output: Output


_CLOSING = {
    Event.RECOVERED: Transition(Condition.CLOSED, Output.PUBLISH),
    Event.NEW_LEVEL: Transition(Condition.NEW_LEVEL, Output.PUBLISH),
    Event.NO_DATA: Transition(Condition.CLOSED, Output.PUBLISH),
}
# A missing entry is an error in the calling check.
TRANSITIONS: dict[Condition, dict[Event, Transition]] = {
    Condition.VIOLATING: {
        Event.VIOLATION: Transition(Condition.VIOLATING, Output.NONE),
        Event.ESCALATION: Transition(Condition.VIOLATING, Output.NOTIFY),
        Event.QUIET: Transition(Condition.RETURNING, Output.NONE),
        Event.RETURN: Transition(Condition.NORMAL, Output.PUBLISH),
        **_CLOSING,
    },
    Condition.RETURNING: {
        Event.VIOLATION: Transition(Condition.VIOLATING, Output.NONE),
        Event.ESCALATION: Transition(Condition.VIOLATING, Output.NOTIFY),
        Event.QUIET: Transition(Condition.RETURNING, Output.NONE),
        Event.RETURN: Transition(Condition.NORMAL, Output.PUBLISH),
        **_CLOSING,
    },
    Condition.NORMAL: {
        Event.VIOLATION: Transition(Condition.VIOLATING, Output.NOTIFY_IF_ACKNOWLEDGED),
        Event.ESCALATION: Transition(Condition.VIOLATING, Output.NOTIFY),
        Event.QUIET: Transition(Condition.NORMAL, Output.NONE),
        Event.RETURN: Transition(Condition.NORMAL, Output.NONE),
        **_CLOSING,
    },
    Condition.NEW_LEVEL: {
        Event.VIOLATION: Transition(Condition.NEW_LEVEL, Output.NONE),
        Event.ESCALATION: Transition(Condition.NEW_LEVEL, Output.NOTIFY),
        Event.QUIET: Transition(Condition.NEW_LEVEL, Output.NONE),
        Event.RETURN: Transition(Condition.NEW_LEVEL_RETURNED, Output.PUBLISH),
        Event.RECOVERED: Transition(Condition.CLOSED, Output.PUBLISH),
    },
    Condition.NEW_LEVEL_RETURNED: {
        Event.VIOLATION: Transition(Condition.NEW_LEVEL, Output.NOTIFY_IF_ACKNOWLEDGED),
        Event.ESCALATION: Transition(Condition.NEW_LEVEL, Output.NOTIFY),
        Event.QUIET: Transition(Condition.NEW_LEVEL_RETURNED, Output.NONE),
        Event.RETURN: Transition(Condition.NEW_LEVEL_RETURNED, Output.NONE),
        Event.RECOVERED: Transition(Condition.CLOSED, Output.PUBLISH),
    },
    Condition.CLOSED: {},
}


def compute_escalation_threshold(notified_magnitude: float, scale: float) -> float:
    """Return the magnitude above which a reading is materially worse than the notified one."""
    return _WORSE_FACTOR * notified_magnitude + _WORSE_SCALE_FRACTION * scale


def get_return_delay(return_count: int) -> int:
    """Return the quiet time that confirms a return, after `return_count` recent returns."""
    return _RETURN_DELAYS[min(return_count, len(_RETURN_DELAYS) - 1)]
