"""Learns how long a source is ordinarily silent, so that a permanent stop can be detected.

A gap is measured on the source clock and on the wall clock, and the longer counts: a relay may
deliver continuous timestamps in bursts. The longest gap of each recent day with contact is kept.
"""

import msgspec
import numpy as np

from midwatch.detectors.common.jit import compile_kernel
from midwatch.detectors.protocol import Ints
from midwatch.engine.telemetry.encoded_batch import Records
from midwatch.engine.times import DAY, HOUR, MINUTE, MONTH

_TIMEOUT_FACTOR = 5  # Times the longest recent gap.
_MIN_TIMEOUT = 30 * MINUTE
# A source observed for less than these may be in its first pass, with no gap seen yet. Short passes
# can be days apart, and long ones, as in deep space, are daily.
_SHORT_PASS_DURATION, _SHORT_PASS_TIMEOUT = HOUR, 3 * DAY
_LONG_PASS_DURATION, _LONG_PASS_TIMEOUT = 12 * HOUR, DAY
_MAX_GAP = 12 * MONTH
_DAY_COUNT = 30

_PATTERN_DTYPE = np.dtype(
    [
        ("received", np.int64),  # Wall-clock time of the last live sample.
        ("observed_duration", np.int64),
        ("day_start", np.int64),  # `observed_duration` when the current day began.
        ("day_index", np.int64),
        ("longest_gaps", np.int64, _DAY_COUNT),
    ]
)


class ContactPattern(msgspec.Struct):
    record: Records = msgspec.field(default_factory=lambda: np.zeros(1, _PATTERN_DTYPE))

    @property
    def last_received(self) -> int:
        return int(self.record["received"][0])

    def record_samples(self, previous_clock: int, clock: Ints, received: Ints) -> None:
        _record_gaps(self.record, previous_clock, clock, received)

    def get_timeout(self) -> int:
        """Return the duration of silence after which the source is considered stopped."""
        return _compute_timeout(self.record)


@compile_kernel(cache=True)
def _compute_timeout(pattern: Records) -> int:
    record, minimum = pattern[0], _MIN_TIMEOUT
    if record.observed_duration < _SHORT_PASS_DURATION:
        minimum = _SHORT_PASS_TIMEOUT
    elif record.observed_duration <= _LONG_PASS_DURATION:
        minimum = _LONG_PASS_TIMEOUT
    for gap in record.longest_gaps:  # `max()` of an array takes a second to compile.
        minimum = max(minimum, _TIMEOUT_FACTOR * gap)
    return minimum


@compile_kernel(cache=True)
def _record_gaps(pattern: Records, previous_clock: int, clock: Ints, received: Ints) -> None:
    record = pattern[0]
    for index in range(len(clock)):
        clock_gap = min(max(clock[index] - previous_clock, 0), _MAX_GAP)
        gap = max(clock_gap, received[index] - record.received if record.received else 0)
        previous_clock, record.received = clock[index], max(record.received, received[index])
        if gap <= 0:
            continue
        if gap > _MIN_TIMEOUT:
            # An outage is truncated, so that it delays the detection of the next one only a little.
            gap = min(gap, _compute_timeout(pattern), _MAX_GAP)
        record.observed_duration += min(clock_gap, DAY)
        if record.observed_duration - record.day_start >= DAY:
            record.day_start = record.observed_duration
            record.day_index = (record.day_index + 1) % _DAY_COUNT
            record.longest_gaps[record.day_index] = 0
        record.longest_gaps[record.day_index] = max(record.longest_gaps[record.day_index], gap)
