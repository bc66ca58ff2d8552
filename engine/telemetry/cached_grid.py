"""A grid that takes its rows from a cache, so that the replays of one archive grid it once.

A *segment* is the result of one unbounded `Grid.add_samples`. It is cached under a digest of all
its inputs, so a replay with other channels, samples or step simply misses. Each replay stops at its
own training deadlines, which only divides a segment's rows. It also resets the gap statistics at
its own fits, so those are not cached. They affect no row.
"""

import zlib
from collections.abc import Callable, Iterator
from hashlib import blake2b
from typing import NamedTuple

import numpy as np
from numpy.lib.recfunctions import repack_fields

from midwatch.detectors.common.jit import compile_kernel
from midwatch.detectors.protocol import ChannelKind, Ints, Rows
from midwatch.engine.telemetry.channels import Channels
from midwatch.engine.telemetry.encoded_batch import EncodedBatch, Records
from midwatch.engine.telemetry.grid import GAP_FIELDS, Grid, GridProgress, GridState, count_gap
from midwatch.engine.telemetry.samples import Codes
from midwatch.engine.times import FOREVER

_MIN_CACHED_SAMPLES = 8192  # A shorter part of a training window is faster to grid than to load.
_VALUE_FIELDS = [name for name in GridState().columns.dtype.names or () if name not in GAP_FIELDS]


class Segment(NamedTuple):
    stop: int  # The first sample that has not been added.
    rows: Rows
    state: GridState  # After it. Its gap statistics are meaningless.


# Returns the segment that has the key, and calls the function if there is none yet.
type SegmentCache = Callable[[str, Callable[[], Segment]], Segment]


class CachedGrid(Grid):
    """Within a segment, its state is incomplete. So it must not be stored in a snapshot."""

    def __init__(self, cache: SegmentCache, channels: Channels, state: GridState) -> None:
        super().__init__(channels, state)
        self._cache = cache
        self._batch: EncodedBatch | None = None
        self._checksum = 0  # Of `_batch`.
        self._index = 0  # Of the next sample in `_batch`.
        self._segment: Segment | None = None  # While it is partly added.
        self._segment_start, self._initial_state = 0, GridState()
        self._returned_row_count = 0

    def add_samples(self, batch: EncodedBatch, start: int, until: int = FOREVER) -> GridProgress:
        """Unless the previous batch is complete, `batch[start:]` must be its remainder."""
        if self._batch is None or self._index == len(self._batch):
            self._batch, self._index, self._checksum = batch, start, _compute_checksum(batch)
        offset, batch = self._index - start, self._batch
        if (segment := self._segment) is None:
            self._segment_start, self._returned_row_count = self._index, 0
            self._initial_state = _copy_state(self._state)
            segment = self._segment = self._load_segment(batch, self._checksum, self._index)
        self._extend_columns()
        record, first_row = self._record, self._returned_row_count
        self._index = _count_gaps(
            batch.column[: segment.stop],
            batch.time,
            self._index,
            until,
            self._state.grid_record,
            self._state.columns,
            self._channels.traits,
        )
        if self._index == segment.stop:
            self._segment = None
            self._adopt_values(segment.state)
            return GridProgress(self._index - offset, segment.rows[first_row:], False)
        # The sample at `until` has closed every earlier cell.
        timestamp, newest = int(batch.time[self._index]), int(record["newest_timestamp"])
        if timestamp > newest:
            self._returned_row_count = int(segment.rows.time.searchsorted(newest, "right"))
        record["origin"] = segment.state.grid_record[0]["origin"]
        cell = (max(timestamp, newest) - self.origin) // self.step
        record["open_cell"] = max(record["open_cell"], cell)
        rows = segment.rows[first_row : self._returned_row_count]
        return GridProgress(self._index - offset, rows, True)

    def iterate_rows(self, batch: EncodedBatch) -> Iterator[Rows]:
        if len(batch) < _MIN_CACHED_SAMPLES:
            yield from Grid(self._channels, self._state).iterate_rows(batch)
            return
        start, checksum = 0, _compute_checksum(batch)
        while start < len(batch):
            start, rows, state = self._load_segment(batch, checksum, start)
            self._adopt_values(state)
            if len(rows):
                yield rows

    def close(self) -> Rows:
        """Within a segment, as at a change of step, this has to grid its first part again."""
        if self._segment and self._batch:
            grid, start = Grid(self._channels, self._initial_state), self._segment_start
            while start < self._index:
                start = grid.add_samples(self._batch[: self._index], start).next_index
            while not grid.add_samples(self._batch, start, -FOREVER).reached_until:
                pass
            self._segment = None
            self._adopt_values(self._initial_state)
        return super().close()

    def _load_segment(self, batch: EncodedBatch, checksum: int, start: int) -> Segment:
        def compute_segment() -> Segment:
            state = _copy_state(self._state)
            stop, rows, _ = Grid(self._channels, state).add_samples(batch, start)
            return Segment(stop, rows.copy(), state)

        self._extend_columns()
        digest = blake2b(repr((checksum, len(batch), start)).encode(), digest_size=16)
        values = self._state.columns[_VALUE_FIELDS]
        for records in (self._state.grid_record, values, self._channels.traits):
            digest.update(repack_fields(records).tobytes())
        return self._cache(digest.hexdigest(), compute_segment)

    def _adopt_values(self, state: GridState) -> None:
        self._state.grid_record[:] = state.grid_record
        self._state.columns[: len(state.columns)][_VALUE_FIELDS] = state.columns[_VALUE_FIELDS]


def _copy_state(state: GridState) -> GridState:
    return GridState(state.grid_record.copy(), state.columns.copy())


def _compute_checksum(batch: EncodedBatch) -> int:
    """It only has to tell apart batches of one length that follow the same state."""
    checksum = 0
    for array in (batch.column, batch.time, batch.value):
        checksum = zlib.crc32(np.ascontiguousarray(array), checksum)
    return checksum


@compile_kernel(cache=True)
def _count_gaps(
    column: Codes,
    time: Ints,
    start: int,
    until: int,
    grid_record: Records,
    columns: Records,
    traits: Records,
) -> int:
    """Update what the training schedule reads of a grid. Return the index at which to stop."""
    grid = grid_record[0]
    for index in range(start, len(column)):
        if time[index] >= until:
            return index
        record = columns[column[index]]
        if traits[column[index]].kind != ChannelKind.COMMAND and time[index] > record.time:
            count_gap(record, time[index], grid.step)
            record.time = time[index]
        grid.newest_timestamp = max(grid.newest_timestamp, time[index])
        grid.width = max(grid.width, column[index] + 1)
    return len(column)
