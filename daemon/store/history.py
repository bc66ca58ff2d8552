"""One source's samples as a directory of Parquet files, consistent with its checkpoints.

A flush is written under a hidden name, its checkpoint is committed, and then the file is renamed.
After a crash, a hidden file is renamed if its checkpoint exists. Otherwise it is deleted, because
replaying the journal restores its samples. A file's name is the range of flush numbers that it
contains, so the inputs of an interrupted merge can be identified as duplicates.
"""

import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate
from pathlib import Path

from midwatch.daemon.store.directory import rename_durably
from midwatch.daemon.store.segments import HistoryView, Segment, write_segment
from midwatch.engine.telemetry.samples import Samples
from midwatch.engine.times import NEVER

_FILE_NAME_PATTERN = re.compile(r"(\.?)(\d+)-(\d+)\.parquet")
# Small blocks use more memory in object overhead than in samples, so this many are joined.
_COALESCE_BLOCK_COUNT = 256


class ParquetHistory:
    def __init__(self, directory: Path, source: str, flush_number: int = 0) -> None:
        self.directory, self.source = directory, source
        self.segments = _recover_segments(directory, flush_number)
        self._staged: Segment | None = None
        self._staged_block_count = 0
        self._blocks: list[Samples] = []
        self._max_times: list[int] = []  # Running maximum of the blocks' timestamps.
        self._coalesced_count = 0  # The leading blocks that `append` no longer changes.
        self._max_time_on_disk: int | None = None

    @property
    def size_bytes(self) -> int:
        return sum(segment.size_bytes for segment in self.segments)

    @property
    def last_flush(self) -> int:
        return self.segments[-1].last_flush if self.segments else 0

    def append(self, samples: Samples) -> None:
        if not len(samples):
            return
        if self._blocks and (names := self._blocks[-1].names) == samples.names:
            samples = replace(samples, names=names)  # A shared list saves memory and join time.
        self._blocks.append(samples)
        self._max_times.append(max([int(samples.time.max()), *self._max_times[-1:]]))
        if len(self._blocks) - self._coalesced_count >= 2 * _COALESCE_BLOCK_COUNT:
            oldest_blocks = slice(
                self._coalesced_count, self._coalesced_count + _COALESCE_BLOCK_COUNT
            )
            self._blocks[oldest_blocks] = [Samples.from_blocks(self._blocks[oldest_blocks])]
            self._max_times[oldest_blocks] = self._max_times[oldest_blocks][-1:]
            self._coalesced_count += 1

    def read(self, start: int, end: int) -> Iterator[Samples]:
        if self._max_time_on_disk is None:
            self._max_time_on_disk = max(
                (segment.max_time for segment in self.segments), default=NEVER
            )
        segments = list(self.segments) if start <= self._max_time_on_disk else []
        recent_blocks = [
            block[in_range]
            for block in self._blocks[bisect_left(self._max_times, start) :]
            if (in_range := (block.time >= start) & (block.time < end)).any()
        ]
        return HistoryView(segments, recent_blocks).read(start, end)

    def get_view(self) -> HistoryView:
        return HistoryView(list(self.segments), list(self._blocks))

    def seal_blocks(self) -> int:
        """Return the number of buffered blocks, which then do not change until they are flushed."""
        self._coalesced_count = len(self._blocks)
        return self._coalesced_count

    def stage_flush(self, flush_number: int, sealed_count: int | None = None) -> None:
        """Write buffered samples to a hidden file. Raises OSError, with nothing changed.

        With the result of `seal_blocks` as `sealed_count`, another thread may call this.
        """
        self._staged = None
        self._staged_block_count = self.seal_blocks() if sealed_count is None else sealed_count
        if blocks := self._blocks[: self._staged_block_count]:
            path = self.get_hidden_path(flush_number, flush_number)
            write_segment(path, self.source, [Samples.from_blocks(blocks).sort_by_time()])
            self._staged = Segment(path, flush_number, flush_number, path.stat().st_size)

    def commit_flush(self) -> None:
        """Rename the staged file. Call this after its checkpoint is committed."""
        if staged := self._staged:
            self.segments.append(staged)
            count = self._staged_block_count
            if self._max_time_on_disk is not None:
                self._max_time_on_disk = max(self._max_time_on_disk, self._max_times[count - 1])
            self._staged, self._blocks = None, self._blocks[count:]
            block_max_times = (int(block.time.max()) for block in self._blocks)
            self._max_times = list(accumulate(block_max_times, max))
            self._coalesced_count -= count
            with suppress(OSError):  # The next startup then renames it.
                staged.path = _unhide_file(staged.path)

    def get_hidden_path(self, first_flush: int, last_flush: int) -> Path:
        return self.directory / f".{first_flush:010d}-{last_flush:010d}.parquet"

    def replace_segments(self, merged_segments: Sequence[Segment], hidden_path: Path) -> None:
        """Replace the consecutive `merged_segments` with the file at `hidden_path`."""
        index = self.segments.index(merged_segments[0])
        path = _unhide_file(hidden_path)
        merged = Segment(
            path,
            merged_segments[0].first_flush,
            merged_segments[-1].last_flush,
            path.stat().st_size,
        )
        self.segments[index : index + len(merged_segments)] = [merged]
        for segment in merged_segments:
            segment.path.unlink(missing_ok=True)

    def remove_segment(self, segment: Segment) -> None:
        segment.path.unlink(missing_ok=True)
        self.segments.remove(segment)


def _unhide_file(path: Path) -> Path:
    visible_path = path.with_name(path.name.removeprefix("."))
    rename_durably(path, visible_path)
    return visible_path


def _recover_segments(directory: Path, flush_number: int) -> list[Segment]:
    """Complete or roll back interrupted operations, and list the segments in flush order."""
    candidates = []
    for path in list(directory.glob("*.parquet")):
        if not (match := _FILE_NAME_PATTERN.fullmatch(path.name)):
            continue
        is_hidden, first_flush, last_flush = bool(match[1]), int(match[2]), int(match[3])
        if is_hidden and (first_flush != last_flush or last_flush > flush_number):
            path.unlink()
            continue
        path = _unhide_file(path) if is_hidden else path
        candidates.append(Segment(path, first_flush, last_flush, path.stat().st_size))
    candidates.sort(key=lambda segment: (segment.first_flush, -segment.last_flush))
    segments: list[Segment] = []
    for segment in candidates:
        if segments and segment.last_flush <= segments[-1].last_flush:
            segment.path.unlink()
        else:
            segments.append(segment)
    return segments
