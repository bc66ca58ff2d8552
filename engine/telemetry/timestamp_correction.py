"""Maps the timestamps of frozen and skewed publishers onto one timeline per source.

A channel is *real-time* while its timestamps advance at the rate of the wall clock, and its *lag*
is the wall clock minus its timestamp. The reference lag is the one on which channels agree.

| Fault  | Evidence                                                 | Corrected timestamp         |
|--------|----------------------------------------------------------|-----------------------------|
| Frozen | A repeated timestamp, with a new value or a violation    | Plus the elapsed wall clock |
| Skewed | A real-time channel with another lag than a live one has | Plus the difference in lag  |

In an archive, or from a publisher that is faster than real time, the wall clock measures nothing.
A frozen timestamp then advances by the channel's sampling interval for each repeat, and a lag is
measured from the channel that is furthest ahead. A step of the whole source is left to `clock`.
"""

from collections import Counter
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from midwatch.detectors.common.jit import compile_kernel
from midwatch.detectors.protocol import Floats, Ints
from midwatch.engine.settings.schema import TimeSettings
from midwatch.engine.telemetry.channels import Channels
from midwatch.engine.telemetry.encoded_batch import EncodedBatch, Records, extend_records
from midwatch.engine.telemetry.samples import NO_TIMESTAMP, PLAYBACK, Codes
from midwatch.engine.times import DAY, HOUR, LATEST, MINUTE, NEVER, SECOND

# A timestamp is frozen after this long, and after three of the channel's sampling intervals.
_MIN_FROZEN_DURATION = 30 * SECOND
_REPORT_DURATION = HOUR  # After a frozen channel's last sample, while others continue.
MIN_STEP_DURATION = 5 * SECOND  # Of real-time samples, before a backward step is accepted.
_MIN_REPEAT_COUNT = 3  # Fewer are explained by redelivery.
# Without the wall clock, a timestamp is frozen after this many repeats, if that is several times as
# many as the previous timestamp had: a coarse clock repeats each of its timestamps.
_MIN_COUNTED_REPEATS, _COUNTED_REPEAT_FACTOR = 8, 3
# An irregular channel needs more repeats, and each counts as at most this interval.
_MIN_IRREGULAR_REPEATS, _MAX_IRREGULAR_INTERVAL = 256, MINUTE
_MIN_SKEWED_STEPS = 2  # In step with the leading channel, before a lag behind it is corrected.
_RATE_TOLERANCE_DIVISOR = 4  # A real-time clock's rate is within a quarter of the wall clock's.

_COLUMN_DTYPE = np.dtype(
    [
        ("timestamp", np.int64),  # The last one received, uncorrected.
        ("newest_timestamp", np.int64),
        ("received", np.int64),  # Wall-clock time at which `timestamp` first arrived.
        ("last_received", np.int64),
        ("value", np.float64),
        ("interval", np.int64),
        ("previous_interval", np.int64),
        ("repeat_count", np.int64),
        ("offset", np.int64),
        ("skewed_since", np.int64),  # Wall-clock time, or 0.
        ("skewed_count", np.int64),
        ("skew_timeout", np.int64),  # After this, the previous clock has missed its samples.
        ("sample_count", np.int64),  # With `timestamp`, whenever they arrived.
        ("previous_sample_count", np.int64),
        ("lead_timestamp", np.int64),  # The reference's, when `timestamp` first arrived.
        ("trailing_count", np.int64),  # Consecutive steps at a constant lag behind that.
        ("is_real_time", np.bool_),  # Whether the step to `timestamp` was.
        ("has_new_data", np.bool_),  # The repeats of `timestamp` are not merely a cached packet.
        ("frozen", np.bool_),
    ],
    align=True,
)
_REFERENCE_DTYPE = np.dtype(
    [
        ("lag", np.int64),
        ("confirmed_at", np.int64),  # Wall-clock time, or 0.
        ("interval", np.int64),  # Of the channel that confirmed `lag`.
        ("frozen_timestamp", np.int64),
        ("frozen_since", np.int64),  # Wall-clock time, or 0.
        ("counted_duration", np.int64),  # Since `frozen_timestamp`, by the count of repeats.
        ("lead_timestamp", np.int64),  # The last one of the channel that is furthest ahead.
        ("lead_column", np.int64),
    ]
)


class CorrectionState(msgspec.Struct):
    columns: Records = msgspec.field(default_factory=lambda: np.zeros(0, _COLUMN_DTYPE))
    reference: Records = msgspec.field(default_factory=lambda: np.zeros(1, _REFERENCE_DTYPE))


class TimestampCorrector:
    def __init__(self, settings: TimeSettings, channels: Channels, state: CorrectionState) -> None:
        self._settings = settings
        self._channels = channels
        self._state = state
        self._bounds = np.zeros((0, 2))

    def get_frozen_timestamp(self) -> int | None:
        """Return the timestamp that the most recently received frozen channel repeats."""
        columns = self._state.columns
        if not len(frozen := columns[columns["frozen"]]):
            return None
        # A poller repeats the old timestamp of an unchanged value while the clock runs.
        is_clock = frozen["has_new_data"] | (
            frozen["received"] > columns["received"].max() - _MIN_FROZEN_DURATION
        )
        is_recent = frozen["last_received"] > columns["last_received"].max() - _REPORT_DURATION
        if not len(frozen := frozen[is_clock & is_recent]):
            return None
        return int(frozen["timestamp"][frozen["last_received"].argmax()])

    def correct_timestamps(self, batch: EncodedBatch, outcomes: Counter[str]) -> Ints:
        """Return the corrected timestamps: `batch.time` itself if there is no correction."""
        state = self._state
        if len(self._bounds) < len(self._channels):
            state.columns = extend_records(
                state.columns, len(self._channels), timestamp=NEVER, newest_timestamp=NEVER
            )
            added = [
                (limits.low, limits.high) if limits and limits.persistence else (None, None)
                for limits in (
                    next((level for level in entry.get_levels() if level.persistence), None)
                    for entry in self._channels.configured[len(self._bounds) :]
                )
            ]
            self._bounds = np.concatenate([self._bounds, np.array(added, float)])
        corrected = np.empty(len(batch), np.int64)
        is_changed, frozen_count = _correct_timestamps(
            batch.column,
            batch.time,
            batch.value,
            batch.flags,
            batch.received,
            self._bounds,
            state.columns,
            state.reference,
            self._settings.reorder_within,
            self._settings.reset_after,
            corrected,
        )
        outcomes["frozen_clock"] += frozen_count
        return corrected if is_changed else batch.time


@compile_kernel(cache=True)
def is_real_time(timestamp_step: int, wall_clock_step: int) -> bool:
    """Return True if a clock that advanced by `timestamp_step` runs at the wall clock's rate."""
    tolerance = wall_clock_step // _RATE_TOLERANCE_DIVISOR
    return wall_clock_step > 0 and -tolerance <= timestamp_step - wall_clock_step <= tolerance


@compile_kernel(cache=True)
def _correct_timestamps(
    column: Codes,
    time: Ints,
    value: Floats,
    flags: NDArray[np.uint8],
    received: Ints,
    bounds: Floats,
    columns: Records,
    reference_record: Records,
    tolerance: int,
    reset_after: int,
    out_time: Ints,
) -> tuple[bool, int]:
    """Fill `out_time`; return whether it differs from `time`, and the number of frozen samples."""
    reference, is_changed, frozen_count = reference_record[0], False, 0
    for index in range(len(time)):
        record, timestamp, wall_time = columns[column[index]], time[index], received[index]
        frozen_duration = 0
        if flags[index] & PLAYBACK == 0:
            if timestamp != record.timestamp:
                if wall_time > 0 and flags[index] & NO_TIMESTAMP == 0:
                    _follow_leading_channel(record, reference, timestamp, wall_time, tolerance)
                    lead = timestamp + min(record.offset, 0)
                    if lead > reference.lead_timestamp or column[index] == reference.lead_column:
                        reference.lead_timestamp, reference.lead_column = lead, column[index]
                    _prefer_accurate_clock(record, reference, timestamp, wall_time, tolerance)
                _record_timestamp(record, reference, timestamp, wall_time, tolerance, reset_after)
            else:
                record.repeat_count += wall_time > record.last_received
                record.sample_count += 1
                record.has_new_data |= (
                    abs(value[index] - record.value) > 0
                    or value[index] < bounds[column[index], 0]
                    or value[index] > bounds[column[index], 1]
                )
                timeout = 3 * min(record.interval, record.previous_interval)
                duration = wall_time - record.received
                if record.repeat_count >= _MIN_REPEAT_COUNT and duration > max(
                    timeout, _MIN_FROZEN_DURATION
                ):
                    record.frozen = True
                if flags[index] & NO_TIMESTAMP == 0:
                    _count_frozen_duration(record, reference)
                if wall_time > 0 and record.frozen and record.has_new_data:
                    frozen_duration = duration
                    if not reference.frozen_since or reference.frozen_timestamp != timestamp:
                        reference.counted_duration *= reference.frozen_timestamp == timestamp
                        reference.frozen_timestamp = timestamp
                        reference.frozen_since = record.received
            # Channels that froze together share a clock, although some of them never change.
            if reference.frozen_since and timestamp == reference.frozen_timestamp:
                frozen_duration = wall_time - reference.frozen_since
            elif (
                record.frozen
                and abs(record.received - reference.frozen_since) <= _MIN_FROZEN_DURATION
            ):
                frozen_duration = wall_time - record.received
            if timestamp == reference.frozen_timestamp:
                frozen_duration = max(frozen_duration, reference.counted_duration)
            frozen_count += frozen_duration > 0
            record.value, record.last_received = value[index], wall_time
        correction = record.offset + frozen_duration
        if correction and not NEVER < float(timestamp) + correction < LATEST:
            correction = 0
        out_time[index] = timestamp + correction
        is_changed |= correction != 0
    return is_changed, frozen_count


@compile_kernel(cache=True, inline="always")
def _count_frozen_duration(record: Any, reference: Any) -> None:
    """Measure a freeze by the repeats of `record.timestamp`, if the wall clock cannot."""
    if record.is_real_time or not (record.has_new_data and record.previous_interval):
        return
    interval, min_count = min(record.interval, record.previous_interval), _MIN_COUNTED_REPEATS
    if not is_real_time(record.interval, record.previous_interval):
        interval, min_count = min(interval, _MAX_IRREGULAR_INTERVAL), _MIN_IRREGULAR_REPEATS
    if record.sample_count <= max(min_count, _COUNTED_REPEAT_FACTOR * record.previous_sample_count):
        return
    if reference.frozen_timestamp != record.timestamp:
        reference.frozen_timestamp = record.timestamp
        reference.frozen_since = reference.counted_duration = 0
    duration = (record.sample_count - 1) * (interval // record.previous_sample_count)
    record.frozen, reference.counted_duration = True, max(reference.counted_duration, duration)


@compile_kernel(cache=True, inline="always")
def _follow_leading_channel(
    record: Any, reference: Any, timestamp: int, wall_time: int, tolerance: int
) -> None:
    """Correct a constant lag behind the leading channel, at more than twice real time."""
    lag = reference.lead_timestamp - timestamp
    lead_step = reference.lead_timestamp - record.lead_timestamp
    record.lead_timestamp = reference.lead_timestamp
    step = 0 if record.timestamp == NEVER else timestamp - record.timestamp
    if step <= 2 * (wall_time - record.received):
        record.trailing_count = 0
    elif lag <= tolerance // 2:
        record.offset, record.trailing_count = min(record.offset, 0), 0
    elif (
        lag - record.offset > tolerance + min(step, record.interval or step)
        and timestamp > record.newest_timestamp
        and is_real_time(step, lead_step)
    ):
        record.trailing_count += 1
        if record.trailing_count >= _MIN_SKEWED_STEPS:
            record.offset, record.trailing_count = lag, 0
    else:
        record.trailing_count = 0


@compile_kernel(cache=True, inline="always")
def _prefer_accurate_clock(
    record: Any, reference: Any, timestamp: int, wall_time: int, tolerance: int
) -> None:
    """Move the reference to a clock that agrees with the wall clock, instead of correcting it."""
    lag = wall_time - timestamp
    if (
        abs(lag) <= tolerance // 2
        and abs(lag - reference.lag) > tolerance
        and is_real_time(timestamp - record.timestamp, wall_time - record.received)
    ):
        reference.lag, record.offset = lag, 0


@compile_kernel(cache=True, inline="always")
def _record_timestamp(
    record: Any, reference: Any, timestamp: int, wall_time: int, tolerance: int, reset_after: int
) -> None:
    """Update `record` and `reference` with a `timestamp` other than the column's previous one."""
    step = 0 if record.timestamp == NEVER else timestamp - record.timestamp
    wall_clock_step = wall_time - record.received
    real_time = step > 0 and is_real_time(step, wall_clock_step)
    is_newest = timestamp > record.newest_timestamp
    if record.frozen and record.timestamp == reference.frozen_timestamp:
        reference.frozen_since = reference.counted_duration = 0
    if step > 0:
        record.previous_interval, record.interval = record.interval, min(step, DAY)
    record.timestamp, record.received = timestamp, wall_time
    record.newest_timestamp = max(record.newest_timestamp, timestamp)
    record.repeat_count, record.has_new_data, record.frozen = 0, False, False
    record.previous_sample_count, record.sample_count = record.sample_count, 1
    record.is_real_time = real_time
    if wall_time <= 0:
        return
    lag = wall_time - timestamp
    if (real_time or record.offset > 0) and abs(lag - reference.lag) <= tolerance // 2:
        record.offset = 0  # The publisher's clock has been set.
    skew = lag - record.offset - reference.lag
    if not reference.confirmed_at or abs(skew) <= tolerance:
        record.skewed_since = record.skewed_count = 0
    elif not record.skewed_since or abs(step - wall_clock_step) > tolerance:
        record.skewed_since, record.skewed_count = wall_time, 0
        record.skew_timeout = min(max(2 * record.interval, MIN_STEP_DURATION), reset_after)
    if not real_time:
        return
    if record.skewed_since:
        record.skewed_count += 1
        if reference.confirmed_at > record.skewed_since:
            # Timestamps that the channel has already passed may be a dump sent in real time.
            if is_newest or wall_time - record.skewed_since >= record.skew_timeout:
                record.offset += skew
                record.skewed_since = record.skewed_count = 0
            return
        is_reference_overdue = wall_time - reference.confirmed_at > 3 * reference.interval
        # The source clock follows the publisher that is ahead, unless the other is accurate.
        is_preferred = skew < 0 and abs(reference.lag) > tolerance // 2
        if record.skewed_count < 2 or not (is_preferred or is_reference_overdue):
            return
        record.skewed_since = record.skewed_count = 0
    reference.lag, reference.confirmed_at = lag - record.offset, wall_time
    reference.interval = min(record.interval, record.previous_interval or DAY)
