"""Admission of samples: accepted ones are stored exactly once, and rejected ones are counted."""

from collections import Counter
from dataclasses import replace

import msgspec
import numpy as np

from midwatch.detectors.common.jit import compile_kernel
from midwatch.detectors.protocol import Bools, Ints
from midwatch.engine.telemetry.channels import REJECTED, Channels
from midwatch.engine.telemetry.encoded_batch import DUPLICATE, EncodedBatch
from midwatch.engine.telemetry.samples import (
    INVALID,
    NO_CATEGORY,
    NO_TIMESTAMP,
    STALE,
    Codes,
    History,
    Samples,
)
from midwatch.engine.telemetry.timestamp_correction import TimestampCorrector
from midwatch.engine.times import DAY, HOUR, NEVER

# Reasons for rejecting a sample. These and the following are the label values of a metric.
REJECTION_OUTCOMES = ("repeat", "not_finite", "name_length", "over_channel_cap", "over_word_cap")
# Irregularities of a sample that was accepted.
ACCEPTED_OUTCOMES = (
    *("invalid", "stale", "word_for_number"),
    *("late", "playback", "stray", "frozen_clock"),
)
OUTCOMES = REJECTION_OUTCOMES + ACCEPTED_OUTCOMES


class DeduplicationState(msgspec.Struct):
    """Upper bounds on stored timestamps, which show most samples to be new without a read."""

    newest: Ints = msgspec.field(default_factory=lambda: np.zeros(0, np.int64))  # By column.
    # By day number, so that one far-future timestamp does not force a read for all later samples.
    newest_in_day: dict[int, int] = {}


class Admission:
    def __init__(
        self,
        channels: Channels,
        history: History,
        corrector: TimestampCorrector,
        state: DeduplicationState,
    ) -> None:
        self._corrector = corrector
        self._channels = channels
        self._history = history
        self._state = state

    def admit_samples(self, samples: Samples, now: int, outcomes: Counter[str]) -> EncodedBatch:
        """Store the new samples. Duplicates are returned too, flagged for the clock to decide."""
        batch = self._channels.encode(samples, now, outcomes)
        if not (accepted := batch.column != REJECTED).all():
            samples, batch = samples[accepted], batch[accepted]
        if not len(batch):
            return batch
        if (time := self._corrector.correct_timestamps(batch, outcomes)) is not batch.time:
            samples, batch = replace(samples, time=time), msgspec.structs.replace(batch, time=time)
        if (duplicates := self._find_duplicates(batch)) is None:
            self._store_samples(samples, batch, outcomes)
            return batch
        outcomes["repeat"] += int(np.count_nonzero(duplicates))
        if not duplicates.all():
            self._store_samples(samples[~duplicates], batch[~duplicates], outcomes)
        return msgspec.structs.replace(batch, flags=batch.flags | duplicates * np.uint8(DUPLICATE))

    def _store_samples(self, samples: Samples, batch: EncodedBatch, outcomes: Counter[str]) -> None:
        if batch.flags.any():
            outcomes["invalid"] += int(np.count_nonzero(batch.flags & INVALID))
            outcomes["stale"] += int(np.count_nonzero(batch.flags & STALE))
        if samples.category is not None:
            value = np.where(samples.category == NO_CATEGORY, samples.value, batch.value)
            samples = replace(samples, value=value)
        self._history.append(samples)

    def _find_duplicates(self, batch: EncodedBatch) -> Bools | None:
        """Return a mask of the duplicates in `batch`, or None if it can have none.

        A duplicate has a timestamp, and the same channel, time, value and validity as an earlier
        sample.
        """
        state = self._state
        if (new_column_count := len(self._channels) - len(state.newest)) > 0:
            state.newest = np.concatenate([state.newest, np.full(new_column_count, NEVER)])
        has_timestamp = batch.flags & NO_TIMESTAMP == 0
        maybe_in_history = has_timestamp & (batch.time <= state.newest[batch.column])
        maybe_in_batch = has_timestamp & _mark_non_advancing(batch.column, batch.time, state.newest)
        stored = (
            self._read_stored_samples(batch.time[maybe_in_history])
            if maybe_in_history.any()
            else []
        )
        for day, newest in _find_newest_per_day(batch.time):
            state.newest_in_day[day] = max(newest, state.newest_in_day.get(day, NEVER))
        if not stored and not maybe_in_batch.any():
            return None
        candidates = np.flatnonzero(
            has_timestamp & np.isin(batch.time, batch.time[maybe_in_history | maybe_in_batch])
        )
        combined = EncodedBatch.from_batches([*stored, batch[candidates]])
        is_duplicate = _mark_duplicates(combined)[-len(candidates) :]
        duplicates = np.zeros(len(batch), bool)
        duplicates[candidates[is_duplicate]] = True
        return duplicates

    def _read_stored_samples(self, times: Ints) -> list[EncodedBatch]:
        """Return the samples in the history whose timestamps are in `times`."""
        times = np.unique(times)
        days, day = np.unique(times // DAY, return_inverse=True)
        newest = np.array(
            [self._state.newest_in_day.get(number, NEVER) for number in days.tolist()]
        )
        if not len(times := times[times <= newest[day]]):
            return []
        return [
            self._channels.encode(block[np.isin(block.time, time_cluster)])
            for time_cluster in np.split(times, np.flatnonzero(np.diff(times) > HOUR) + 1)
            for block in self._history.read(int(time_cluster[0]), int(time_cluster[-1]) + 1)
        ]


@compile_kernel(cache=True)
def _mark_non_advancing(column: Codes, time: Ints, newest: Ints) -> Bools:
    """Mark samples no newer than an earlier one of their column in this batch; update `newest`."""
    batch_newest = np.full(len(newest), NEVER)
    marked = np.empty(len(time), np.bool_)
    for index in range(len(time)):
        column_index = column[index]
        marked[index] = time[index] <= batch_newest[column_index]
        batch_newest[column_index] = max(batch_newest[column_index], time[index])
        newest[column_index] = max(newest[column_index], time[index])
    return marked


def _find_newest_per_day(time: Ints) -> list[tuple[int, int]]:
    newest = int(time.max())
    if int(time.min()) // DAY == newest // DAY:
        return [(newest // DAY, newest)]
    time = np.sort(time, kind="stable")
    day = time // DAY
    is_last_of_day = np.append(day[1:] != day[:-1], True)
    return list(zip(day[is_last_of_day].tolist(), time[is_last_of_day].tolist(), strict=True))


def _mark_duplicates(batch: EncodedBatch) -> Bools:
    # Adding zero maps -0.0 to 0.0, and comparing bit patterns makes NaN equal to itself.
    value = (batch.value + 0.0).view(np.int64)
    keys = (batch.flags & (INVALID | STALE), value, batch.column, batch.time)
    order = np.lexsort(keys)
    is_duplicate = np.zeros(len(batch), bool)
    is_duplicate[order[1:]] = np.logical_and.reduce(
        [key[order[1:]] == key[order[:-1]] for key in keys]
    )
    return is_duplicate
