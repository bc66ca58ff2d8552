"""Parquet files of samples in time order, and a k-way merge that reads several as one."""

import errno
import heapq
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from midwatch.daemon.store.directory import create_durably
from midwatch.engine.storage.arrow import PARQUET_OPTIONS, SCHEMA, from_arrow, to_arrow
from midwatch.engine.telemetry.samples import Samples
from midwatch.engine.times import NEVER

ROW_GROUP_SIZE = 1 << 16
_MIN_SELECTED_ROWS = ROW_GROUP_SIZE // 16
# These errors indicate a fault of the host, not a damaged file.
_HOST_ERRNOS = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EACCES)
_TIME_COLUMN_INDEX = SCHEMA.names.index("time")


class _TimeRange(NamedTuple):
    min_time: int
    max_time: int


@dataclass(eq=False)
class Segment:
    """One file, which contains the flushes numbered `first_flush` to `last_flush`."""

    path: Path
    first_flush: int
    last_flush: int
    size_bytes: int
    damaged: bool = field(default=False, init=False)

    @cached_property
    def row_groups(self) -> list[_TimeRange]:
        """The time range of each row group. Empty if the file is damaged."""
        try:
            metadata = pq.read_metadata(self.path)
            groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
            statistics = [group.column(_TIME_COLUMN_INDEX).statistics for group in groups]
            return [_TimeRange(column.min_raw, column.max_raw) for column in statistics]
        except (OSError, ValueError, pa.ArrowException) as error:
            self.handle_read_error(error)
            return []

    def handle_read_error(self, error: Exception) -> None:
        """Mark the file as damaged, or raise `error` if it is a fault of the host."""
        if isinstance(error, MemoryError) or getattr(error, "errno", None) in _HOST_ERRNOS:
            raise error
        self.damaged = True

    @property
    def max_time(self) -> int:
        return self.row_groups[-1].max_time if self.row_groups else NEVER


type RowGroupLoader = Callable[[Segment, int], Samples | None]


def write_segment(path: Path, source: str, blocks: Iterable[Samples]) -> None:
    """The blocks must be in time order."""
    options = PARQUET_OPTIONS | {"write_statistics": ["time"], "write_page_checksum": True}
    with create_durably(path), pq.ParquetWriter(path, SCHEMA, **options) as writer:
        for block in blocks:
            writer.write_table(to_arrow(source, block), ROW_GROUP_SIZE)


def _slice_time_range(sorted_samples: Samples, start: int, end: int) -> Samples:
    start_index, end_index = sorted_samples.time.searchsorted((start, end))
    return sorted_samples[start_index:end_index]


@dataclass(frozen=True)
class HistoryView:
    """An immutable view of a history. Any thread or process may read it."""

    segments: Sequence[Segment]
    unflushed: Sequence[Samples] = ()

    def append(self, samples: Samples) -> None:
        raise TypeError("a HistoryView is read-only")

    def read(
        self, start: int, end: int, load_row_group: RowGroupLoader | None = None
    ) -> Iterator[Samples]:
        """Yield the samples in time order. `load_row_group` may select some of each file's."""
        # A selection has few rows, and a caller that needs only its first block should not wait.
        min_row_count = _MIN_SELECTED_ROWS if load_row_group else 0
        load_row_group = load_row_group or _load_row_group
        # A heap of row groups: (first unread timestamp, segment index, row group index).
        # Row groups are released between blocks, which bounds memory however they overlap.
        unread = [
            (max(min_time, start), segment_index, group_index)
            for segment_index, segment in enumerate(self.segments)
            if segment.max_time >= start
            for group_index, (min_time, max_time) in enumerate(segment.row_groups)
            if min_time < end and max_time >= start
        ]
        unflushed = None
        if self.unflushed:
            sorted_samples = Samples.from_blocks(self.unflushed).sort_by_time()
            unflushed = _slice_time_range(sorted_samples, start, end)
        if unflushed:
            for group_index, offset in enumerate(range(0, len(unflushed), ROW_GROUP_SIZE)):
                unread.append((int(unflushed.time[offset]), len(self.segments), group_index))
        heapq.heapify(unread)
        while unread:
            loaded: dict[tuple[int, int], Samples] = {}
            first_time, row_count = unread[0][0], 0
            while unread and (row_count < 2 * ROW_GROUP_SIZE or unread[0][0] == first_time):
                unread_from, segment_index, group_index = heapq.heappop(unread)
                if unflushed and segment_index == len(self.segments):
                    row_group: Samples | None = unflushed[
                        group_index * ROW_GROUP_SIZE : (group_index + 1) * ROW_GROUP_SIZE
                    ]
                else:
                    row_group = load_row_group(self.segments[segment_index], group_index)
                if row_group and (part := _slice_time_range(row_group, unread_from, end)):
                    loaded[segment_index, group_index] = part
                    row_count += max(len(part), min_row_count)
            next_unread_time = unread[0][0] if unread else end
            ready_blocks = []
            for (segment_index, group_index), part in sorted(loaded.items()):
                split_index = int(part.time.searchsorted(next_unread_time))
                if split_index:
                    ready_blocks.append(part[:split_index])
                if split_index < len(part):
                    heapq.heappush(
                        unread, (int(part.time[split_index]), segment_index, group_index)
                    )
            if ready_blocks:
                yield Samples.from_blocks(ready_blocks).sort_by_time()


def read_row_group(segment: Segment, group_index: int, columns: list[str]) -> pa.Table | None:
    """Return None if the file is damaged or missing, so that the other files can still be read."""
    try:
        with pq.ParquetFile(
            segment.path, metadata=_read_metadata(segment), page_checksum_verification=True
        ) as file:
            return file.read_row_group(group_index, columns, use_threads=False)
    except (OSError, ValueError, pa.ArrowException) as error:
        segment.handle_read_error(error)
        return None


@lru_cache(maxsize=6)
def _read_metadata(segment: Segment) -> pq.FileMetaData:
    """It describes every row group, so parsing it for each would take quadratic time."""
    return pq.read_metadata(segment.path)


@lru_cache(maxsize=6)
def _load_row_group(segment: Segment, group_index: int) -> Samples | None:
    table = read_row_group(segment, group_index, SCHEMA.names[1:])
    return None if table is None else from_arrow(table)
