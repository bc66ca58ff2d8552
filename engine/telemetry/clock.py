"""The source clock, and the classification of samples as live, quarantined or playback.

The clock is the newest live timestamp. The reorder tolerance is `time.reorder_within`, or three
typical sampling gaps if that is longer.

| Timestamp, relative to the clock     | Class       | Next                                       |
|--------------------------------------|-------------|--------------------------------------------|
| Within the tolerance                 | live        |                                            |
| Ahead by the elapsed wall-clock time | live        |                                            |
| Further ahead                        | quarantined | Live once three agree, otherwise stray     |
| Further behind, or flagged playback  | playback    | A clock reset, if no live sample arrives   |

Old timestamps that advance in real time, with no live sample between them, are a reset within a
few samples, and those samples become live. Others are a reset after `time.reset_after`, or six
times that at the speed of a dump. For a source that is steadily faster than real time, such as a
simulator, its own speed takes the place of real time. A duplicate is evidence for a reset, and is
live if a reset has made its timestamp current again; otherwise it is dropped.

Contact time advances with the clock, but counts a loss of signal as one typical gap.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from midwatch.detectors.common.jit import compile_kernel
from midwatch.detectors.protocol import Bools, Ints
from midwatch.engine.settings.schema import TimeSettings
from midwatch.engine.telemetry.encoded_batch import DUPLICATE, EncodedBatch, Records
from midwatch.engine.telemetry.samples import NO_TIMESTAMP, PLAYBACK, Codes
from midwatch.engine.telemetry.timestamp_correction import MIN_STEP_DURATION, is_real_time
from midwatch.engine.times import DAY, MINUTE, MONTH, NEVER, SECOND

# A clock jump is confirmed by this many distinct timestamps within _CONFIRMATION_WINDOW...
_CONFIRMATION_COUNT = 3
_CONFIRMATION_WINDOW = 7 * DAY
_FORCED_CONFIRMATION_COUNT = 8  # ...or by this many, however far apart they are.
_MAX_BUFFERED_SAMPLES = 500_000  # For the quarantine, and for the dump buffer.
_DUMP_FLUSH_INTERVAL = MINUTE
_DUMP_FLUSH_IDLE_TIME = 2 * SECOND  # Wall-clock time.
_DUMP_END_IDLE_TIME = 10 * MINUTE
# At most one gap in this interval contributes to the typical gap. Otherwise, with channels that
# are sampled together but timestamped one by one, the pause between two sampling cycles would be
# classified as a loss of signal.
_GAP_SAMPLING_INTERVAL = 20 * SECOND

# Fast old timestamps become live after this many times `reset_after`: a simulator was restarted.
_DUMP_RESET_FACTOR = 6
_MIN_SIMULATOR_SPEED = 1.25  # Any slower clock is within the tolerance of real time.
_MAX_RESET_WAIT = 2 * MINUTE  # For the next sample of a suspected reset, before a dump is flushed.

_LIVE, _QUARANTINED, _PLAYBACK, _DROPPED = range(4)
_DUMP_NONE, _DUMP_BUFFERING, _DUMP_FLUSHED = range(3)
_CLOCK_DTYPE = np.dtype(
    [
        ("time", np.int64),  # The source clock.
        ("received", np.int64),  # Wall-clock time at which it last advanced.
        ("contact_time", np.int64),
        ("timestamp_count", np.int64),  # Advances of the clock in this epoch.
        ("typical_gap", np.int64),  # The median of `recent_gaps`.
        ("epoch", np.int64),  # The number of clock resets.
        ("confirmed_timestamp", np.int64),  # The target of a confirmed jump.
        ("quarantined_timestamp_count", np.int64),
        ("last_quarantined_timestamp", np.int64),
        ("quarantined_sample_count", np.int64),
        # Unflagged timestamps behind the tolerance since the clock last advanced.
        ("old_timestamp_count", np.int64),
        ("last_old_timestamp", np.int64),
        ("old_since", np.int64),  # Wall-clock time.
        ("dump_state", np.int64),
        ("dump_sample_count", np.int64),
        ("dump_clock_time", np.int64),  # The source clock at the last playback sample.
        ("dump_first_received", np.int64),  # Wall-clock time.
        ("dump_last_received", np.int64),  # Wall-clock time.
        ("recent_gaps", np.int64, 5),
    ]
)

_RESET_DTYPE = np.dtype(
    [
        # The first sample of the current run of old timestamps.
        ("first_timestamp", np.int64),
        ("first_received", np.int64),
        ("last_received", np.int64),
        ("timestamp_count", np.int64),
        ("clock_gap", np.int64),  # The last advance of the source clock.
        # The source clock's advance per unit of wall-clock time, and where its measurement began.
        ("speed", np.float64),
        ("speed_timestamp", np.int64),
        ("speed_received", np.int64),
        ("is_real_time", np.bool_),
    ],
    align=True,
)


class _StopReason(IntEnum):
    """Why `_classify_until_stop` returned."""

    END_OF_BATCH = 0
    CHECK_QUARANTINE = 1
    DISCARD_QUARANTINE = 2
    RESET_CLOCK = 3
    FLUSH_DUMP = 4
    END_DUMP = 5


@dataclass(frozen=True)
class LiveBatch:
    batch: EncodedBatch
    clock: Ints  # The source clock at the arrival of each sample.
    contact_time: Ints  # The contact time at the arrival of each sample.

    def __getitem__(self, index: slice | Ints | Bools) -> LiveBatch:
        return LiveBatch(self.batch[index], self.clock[index], self.contact_time[index])


@dataclass(frozen=True)
class QuarantinedBatch:
    """Samples with unconfirmed timestamps, to be checked against limits immediately.

    A later event covers the same samples as live, stray or playback.
    """

    batch: EncodedBatch


@dataclass(frozen=True)
class StraySamples:
    """Quarantined samples were dropped, because their timestamps were not confirmed."""

    count: int


class PlaybackDump(msgspec.Struct, frozen=True, tag="dump"):
    """Playback samples in time order. A `batch` of None marks the end of the dump."""

    batch: EncodedBatch | None


class ClockReset(msgspec.Struct, frozen=True, tag="reset"):
    epoch: int


@dataclass(frozen=True)
class ClockStep:
    """Precedes a `ClockReset`: the old clock minus the new one."""

    size: int


ClockEvent = LiveBatch | QuarantinedBatch | StraySamples | PlaybackDump | ClockStep | ClockReset


def _create_clock_record() -> Records:
    record = np.zeros(1, _CLOCK_DTYPE)
    record["time"] = record["confirmed_timestamp"] = NEVER
    record["last_quarantined_timestamp"] = record["last_old_timestamp"] = NEVER
    return record


class ResetDetectionState(msgspec.Struct):
    record: Records = msgspec.field(default_factory=lambda: np.zeros(1, _RESET_DTYPE))
    # By column: the newest live timestamp of this epoch.
    newest: Ints = msgspec.field(default_factory=lambda: np.zeros(0, np.int64))


class ClockState(msgspec.Struct):
    clock_record: Records = msgspec.field(default_factory=_create_clock_record)
    quarantined: list[EncodedBatch] = []
    dump: list[EncodedBatch] = []
    # The start of the current _GAP_SAMPLING_INTERVAL, and the number of gaps sampled so far.
    gap_sampler: Ints = msgspec.field(default_factory=lambda: np.zeros(2, np.int64))
    reset_detection: ResetDetectionState | None = None


class Clock:
    def __init__(self, settings: TimeSettings, state: ClockState) -> None:
        self._settings = settings
        self._state = state
        self._record = state.clock_record[0]
        self._reset = state.reset_detection = state.reset_detection or ResetDetectionState()

    @property
    def time(self) -> int | None:
        return None if self._record["time"] == NEVER else int(self._record["time"])

    @property
    def contact_time(self) -> int:
        return int(self._record["contact_time"])

    def classify_samples(self, batch: EncodedBatch) -> Iterator[ClockEvent]:
        """Advance the clock through `batch`, and yield the resulting events in order."""
        sample_class = np.empty(len(batch), np.int8)
        clock, contact_time = np.empty((2, len(batch)), np.int64)
        if (added_count := int(batch.column.max(initial=-1)) + 1 - len(self._reset.newest)) > 0:
            self._reset.newest = np.append(self._reset.newest, np.full(added_count, NEVER))
        start = 0
        while start < len(batch):
            end, stop_reason = _classify_until_stop(
                batch.column,
                batch.time,
                batch.flags,
                batch.received,
                start,
                self._state.clock_record,
                self._state.gap_sampler,
                self._reset.record,
                self._reset.newest,
                self._settings.reorder_within,
                self._settings.reset_after,
                sample_class,
                clock,
                contact_time,
            )
            if end > start:
                part = LiveBatch(batch, clock, contact_time)
                part = part if end - start == len(batch) else part[start:end]
                yield from self._route_samples(part, sample_class[start:end])
            yield from self._handle_stop(_StopReason(stop_reason))
            start = end

    def handle_tick(self, now: int) -> Iterator[ClockEvent]:
        """Flush or end the dump if its timeout has expired at wall-clock time `now`."""
        record = self._record
        idle_time = now - record["dump_last_received"]
        if record["dump_state"] == _DUMP_BUFFERING:
            buffer_age = now - record["dump_first_received"]
            is_due = idle_time >= _DUMP_FLUSH_IDLE_TIME or buffer_age >= _DUMP_FLUSH_INTERVAL
            if is_due and not (self._is_reset_suspected(now) or self._is_skew_suspected(now)):
                yield from self._handle_stop(_StopReason.FLUSH_DUMP)
        elif record["dump_state"] == _DUMP_FLUSHED and idle_time >= _DUMP_END_IDLE_TIME:
            yield from self._handle_stop(_StopReason.END_DUMP)

    def flush(self) -> Iterator[ClockEvent]:
        """Yield the buffered playback samples, if there are any."""
        if self._record["dump_state"] == _DUMP_BUFFERING:
            yield from self._handle_stop(_StopReason.FLUSH_DUMP)

    def _is_reset_suspected(self, now: int) -> bool:
        """Return True if the next sample may still show the buffered ones to be live."""
        record, run = self._record, self._reset.record[0]
        sampling_gap = int(record["typical_gap"] or run["clock_gap"])
        return bool(
            record["old_timestamp_count"]
            and run["first_received"] > record["received"]
            and (run["is_real_time"] or run["timestamp_count"] == 1)
            and now - run["last_received"] < min(2 * sampling_gap, _MAX_RESET_WAIT)
        )

    def _is_skew_suspected(self, now: int) -> bool:
        """Return True if the buffered samples may be the first of a publisher that is behind."""
        record, newest = self._record, self._reset.newest
        if (
            now - record["dump_first_received"] >= _DUMP_FLUSH_INTERVAL
            or record["received"] < record["dump_first_received"]
            or record["dump_sample_count"] > _CONFIRMATION_COUNT * len(newest)
        ):
            return False
        buffered = EncodedBatch.from_batches(self._state.dump)
        return bool(
            not (buffered.flags & (PLAYBACK | NO_TIMESTAMP)).any()
            and np.bincount(buffered.column).max() <= _CONFIRMATION_COUNT
            and (newest[buffered.column] == NEVER).all()
        )

    def _take_reset_samples(self) -> EncodedBatch | None:
        """Remove and return the buffered samples that already belong to the new epoch."""
        state, run = self._state, self._reset.record[0]
        if not state.dump or not run["is_real_time"]:
            return None
        buffered = EncodedBatch.from_batches(state.dump)
        is_live = (
            (buffered.flags & PLAYBACK == 0)
            & (buffered.received >= run["first_received"])
            & (buffered.time >= run["first_timestamp"])
            & (buffered.time <= self._record["last_old_timestamp"])
        )
        state.dump = [] if is_live.all() else [buffered[~is_live]]
        if not state.dump:
            self._record["dump_state"] = _DUMP_NONE
        return buffered[is_live]

    def _route_samples(
        self, part: LiveBatch, sample_class: NDArray[np.int8]
    ) -> Iterator[ClockEvent]:
        if not sample_class.any():
            yield part
            return
        if (is_live := sample_class == _LIVE).any():
            yield part[is_live]
        if (is_playback := sample_class == _PLAYBACK).any():
            self._state.dump.append(part.batch[is_playback])
            # A sample timestamped on receipt is current, even if the source clock is ahead of it.
            is_current = part.batch.flags & (NO_TIMESTAMP | PLAYBACK) == NO_TIMESTAMP
            if (is_current := is_current & is_playback).any():
                yield QuarantinedBatch(part.batch[is_current])
        if (is_quarantined := sample_class == _QUARANTINED).any():
            self._state.quarantined.append(part.batch[is_quarantined])
            yield QuarantinedBatch(self._state.quarantined[-1])

    def _handle_stop(self, reason: _StopReason) -> Iterator[ClockEvent]:
        state, record = self._state, self._record
        if reason == _StopReason.CHECK_QUARANTINE:
            timestamps = np.unique(np.concatenate([batch.time for batch in state.quarantined]))
            count_in_window = np.count_nonzero(timestamps <= timestamps[0] + _CONFIRMATION_WINDOW)
            if (
                count_in_window >= _CONFIRMATION_COUNT
                or record["quarantined_timestamp_count"] >= _FORCED_CONFIRMATION_COUNT
            ):
                record["confirmed_timestamp"] = timestamps[0]
                yield from self.classify_samples(self._drain_quarantine().sort_by_time())
        elif reason == _StopReason.DISCARD_QUARANTINE:
            yield StraySamples(len(self._drain_quarantine()))
        elif reason == _StopReason.FLUSH_DUMP:
            buffered, state.dump = EncodedBatch.from_batches(state.dump), []
            record["dump_state"], record["dump_sample_count"] = _DUMP_FLUSHED, 0
            yield PlaybackDump(buffered.sort_by_time())
        elif reason == _StopReason.END_DUMP:
            record["dump_state"] = _DUMP_NONE
            yield PlaybackDump(None)
        elif reason == _StopReason.RESET_CLOCK:
            live_samples = self._take_reset_samples()
            yield from self.flush()
            yield PlaybackDump(None)
            if state.quarantined:
                yield StraySamples(len(self._drain_quarantine()))
            run = self._reset.record[0]
            elapsed = max(int(run["first_received"] - record["received"]), 0)
            yield ClockStep(int(record["time"]) + elapsed - int(run["first_timestamp"]))
            epoch, contact_time = int(record["epoch"]) + 1, record["contact_time"]
            state.clock_record[:] = _create_clock_record()
            record["epoch"], record["contact_time"] = epoch, contact_time
            self._reset.newest[:] = NEVER
            yield ClockReset(epoch)
            if live_samples:
                yield from self.classify_samples(live_samples)

    def _drain_quarantine(self) -> EncodedBatch:
        batch, self._state.quarantined = EncodedBatch.from_batches(self._state.quarantined), []
        self._record["quarantined_timestamp_count"] = self._record["quarantined_sample_count"] = 0
        self._record["last_quarantined_timestamp"] = NEVER
        return batch


@compile_kernel(cache=True)
def _classify_until_stop(
    column: Codes,
    time: Ints,
    flags: NDArray[np.uint8],
    received: Ints,
    start: int,
    clock_record: Records,
    gap_sampler: Ints,
    reset_record: Records,
    newest: Ints,
    reorder_within: int,
    reset_after: int,
    out_class: NDArray[np.int8],
    out_clock: Ints,
    out_contact_time: Ints,
) -> tuple[int, int]:
    """Fill the `out_` arrays from `start` on; return the next index and a `_StopReason` value."""
    record, run = clock_record[0], reset_record[0]
    for index in range(start, len(time)):
        timestamp, wall_time = time[index], received[index]
        offset = timestamp - record.time
        reorder_tolerance = max(reorder_within, 3 * min(record.typical_gap, 12 * MONTH))
        flagged_playback = flags[index] & PLAYBACK != 0
        is_duplicate = flags[index] & DUPLICATE != 0
        if flagged_playback or offset < -reorder_tolerance:
            if not flagged_playback and _detect_reset(
                record, run, timestamp, wall_time, reset_after, is_duplicate
            ):
                return index, _StopReason.RESET_CLOCK.value
            if is_duplicate:
                out_class[index] = _DROPPED
                continue
            out_class[index] = _PLAYBACK
            if record.dump_state != _DUMP_BUFFERING:
                record.dump_state, record.dump_first_received = _DUMP_BUFFERING, wall_time
            record.dump_clock_time, record.dump_last_received = record.time, wall_time
            record.dump_sample_count += 1
            if record.dump_sample_count >= _MAX_BUFFERED_SAMPLES:
                return index + 1, _StopReason.FLUSH_DUMP.value
            continue
        if is_duplicate and (
            not record.epoch
            or timestamp <= newest[column[index]]
            or (offset > reorder_tolerance and record.timestamp_count)
        ):
            out_class[index] = _DROPPED
            continue
        matches_wall_clock = (
            record.received > 0 and abs(offset - (wall_time - record.received)) <= reorder_tolerance
        )
        if (
            offset > reorder_tolerance
            and record.timestamp_count
            and not matches_wall_clock
            and timestamp != record.confirmed_timestamp
        ):
            out_class[index] = _QUARANTINED
            record.quarantined_sample_count += 1
            if record.quarantined_sample_count >= _MAX_BUFFERED_SAMPLES:
                return index + 1, _StopReason.DISCARD_QUARANTINE.value
            if timestamp != record.last_quarantined_timestamp:
                record.last_quarantined_timestamp = timestamp
                record.quarantined_timestamp_count += 1
                if record.quarantined_timestamp_count >= _CONFIRMATION_COUNT:
                    return index + 1, _StopReason.CHECK_QUARANTINE.value
            continue
        if offset > 0:
            if record.quarantined_sample_count:
                return index, _StopReason.DISCARD_QUARANTINE.value
            dump_idle_time = record.time - record.dump_clock_time
            if record.dump_state == _DUMP_BUFFERING and dump_idle_time >= _DUMP_FLUSH_INTERVAL:
                return index, _StopReason.FLUSH_DUMP.value
            if record.dump_state == _DUMP_FLUSHED and dump_idle_time >= _DUMP_END_IDLE_TIME:
                return index, _StopReason.END_DUMP.value
            run.clock_gap = min(offset, DAY) if record.timestamp_count else 0
            _measure_speed(record, run, timestamp, wall_time)
            _advance_clock(record, gap_sampler, timestamp, wall_time)
        out_class[index] = _LIVE
        newest[column[index]] = max(newest[column[index]], timestamp)
        out_clock[index], out_contact_time[index] = record.time, record.contact_time
    return len(time), _StopReason.END_OF_BATCH.value


@compile_kernel(cache=True)
def _detect_reset(
    record: Any, run: Any, timestamp: int, wall_time: int, reset_after: int, is_duplicate: bool
) -> bool:
    """Count an old `timestamp`; return True if the old ones are now the source's clock."""
    if timestamp == record.last_old_timestamp:
        return False
    typical_gap, idle_time = min(record.typical_gap, DAY), wall_time - run.last_received
    step = timestamp - record.last_old_timestamp
    if not record.old_timestamp_count or abs(step - idle_time) > max(MINUTE, 3 * typical_gap):
        run.first_timestamp, run.first_received, run.timestamp_count = timestamp, wall_time, 0
    run.last_received = wall_time
    run.timestamp_count += 1
    run_span, run_duration = timestamp - run.first_timestamp, wall_time - run.first_received
    # Duplicates at any other speed than real time are the same archive played again.
    speed = run.speed if run.speed > _MIN_SIMULATOR_SPEED and not is_duplicate else 1.0
    if is_real_time(run_span, run_duration):
        speed = 1.0
    run.is_real_time = is_real_time(int(run_span / speed), run_duration)
    if not record.old_timestamp_count:
        record.old_since = wall_time
    elif idle_time > max(_DUMP_FLUSH_INTERVAL, 3 * typical_gap):
        # The time between two passes does not count towards `reset_after`.
        record.old_since += idle_time - typical_gap
    record.last_old_timestamp = timestamp
    record.old_timestamp_count += 1
    # A clock based on one or two timestamps, far ahead of all later ones, was set by an outlier.
    set_by_outlier = (
        record.timestamp_count < _CONFIRMATION_COUNT and record.time - timestamp > MONTH
    )
    is_dump = run_span > 2 * run_duration or (run.timestamp_count == 1 and step > 2 * idle_time)
    timed_out = wall_time - record.old_since >= max(
        _DUMP_RESET_FACTOR * reset_after if is_dump else reset_after, 3 * typical_gap
    )
    is_running_clock = (
        run.is_real_time
        and run.timestamp_count >= _CONFIRMATION_COUNT
        and run_duration >= max(MIN_STEP_DURATION, 2 * (typical_gap or run.clock_gap) / speed)
    )
    return bool(
        is_running_clock
        or (
            not is_duplicate
            and record.old_timestamp_count >= _CONFIRMATION_COUNT
            and (set_by_outlier or timed_out)
        )
    )


@compile_kernel(cache=True, inline="always")
def _measure_speed(record: Any, run: Any, timestamp: int, wall_time: int) -> None:
    """Update `run.speed` after each `MIN_STEP_DURATION` of samples that arrive without a pause."""
    duration = wall_time - run.speed_received
    if not record.timestamp_count or wall_time - record.received > MIN_STEP_DURATION:
        run.speed = 1.0
    elif duration >= MIN_STEP_DURATION:
        run.speed = (timestamp - run.speed_timestamp) / duration
    else:
        return
    run.speed_timestamp, run.speed_received = timestamp, wall_time


@compile_kernel(cache=True)
def _advance_clock(record: Any, gap_sampler: Ints, timestamp: int, wall_time: int) -> None:
    if not record.timestamp_count:
        gap_sampler[0] = timestamp
    else:
        gap = timestamp - record.time
        in_contact = gap // 3 <= max(record.typical_gap, MINUTE // 3)
        record.contact_time += gap if in_contact else record.typical_gap
        if timestamp - gap_sampler[0] >= _GAP_SAMPLING_INTERVAL:
            gap_sampler[0], gap_sampler[1] = timestamp, gap_sampler[1] + 1
            record.recent_gaps[gap_sampler[1] % 5] = gap
            if gap != record.typical_gap:
                # The median of five, without allocating an array.
                for candidate in range(5):
                    below_count = above_count = 0
                    for other in range(5):
                        below_count += record.recent_gaps[other] < record.recent_gaps[candidate]
                        above_count += record.recent_gaps[other] > record.recent_gaps[candidate]
                    if below_count <= 2 and above_count <= 2:
                        record.typical_gap = record.recent_gaps[candidate]
    record.time, record.received = timestamp, wall_time
    record.timestamp_count += 1
    record.old_timestamp_count = 0
