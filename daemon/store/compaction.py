"""Merges history files, and enforces the retention period and the size cap."""

import os
from collections.abc import Callable, Sequence
from itertools import takewhile
from pathlib import Path

from midwatch.daemon.settings.schema import HistorySettings
from midwatch.daemon.store.history import ParquetHistory
from midwatch.daemon.store.segments import HistoryView, Segment, write_segment
from midwatch.engine.times import EARLIEST, LATEST

FAN_IN = 16
_MAX_MERGED_BYTES = 32 * 2**20


def select_merge(history: ParquetHistory, settings: HistorySettings) -> list[Segment] | None:
    """Return FAN_IN consecutive segments to merge, or None.

    No segment may exceed a quarter of their total size, so a sample is rewritten only a few times.
    The result must be small relative to `max_size` and `retention`, which delete entire files.
    """
    sizes = [segment.size_bytes for segment in history.segments]
    max_bytes = min(_MAX_MERGED_BYTES, settings.max_size // FAN_IN)
    for index in range(len(sizes) - FAN_IN + 1):
        candidate_sizes = sizes[index : index + FAN_IN]
        if 4 * max(candidate_sizes) <= sum(candidate_sizes) <= max_bytes:
            segments = history.segments[index : index + FAN_IN]
            end_times = [segment.max_time for segment in segments]
            if max(end_times) - min(end_times) <= settings.retention // FAN_IN:
                return segments
    return None


def merge_segments(
    history: ParquetHistory, segments: list[Segment], should_continue: Callable[[], bool]
) -> Path | None:
    """Write `segments` as one hidden file, and return its path. Thread-safe.

    Returns None if a segment is damaged or `should_continue` returns False.
    """
    path = history.get_hidden_path(segments[0].first_flush, segments[-1].last_flush)
    blocks = HistoryView(segments).read(EARLIEST, LATEST + 1)
    modified_at = segments[-1].path.stat().st_mtime_ns
    write_segment(path, history.source, takewhile(lambda block: should_continue(), blocks))
    if not should_continue() or any(segment.damaged for segment in segments):
        path.unlink()
        return None
    os.utime(path, ns=(modified_at, modified_at))
    return path


def delete_expired(history: ParquetHistory, retention: int, source_time: int, now: int) -> None:
    """Delete the segments that are older than `retention` by `source_time`, the source's clock.

    A `source_time` ahead of the wall clock `now` deletes nothing early. A segment with timestamps
    after `source_time` (a stray, or from before a clock reset) expires by its modification time.
    """
    for segment in list(history.segments):
        is_expired = segment.max_time < min(source_time, now) - retention and not segment.damaged
        if is_expired or (
            segment.max_time > source_time and _get_modification_time(segment) < now - retention
        ):
            history.remove_segment(segment)


def enforce_cap(histories: Sequence[ParquetHistory], max_bytes: int) -> int:
    """Delete the largest history's oldest segments to meet `max_bytes`. Return the bytes freed."""
    sizes = {history: history.size_bytes for history in histories}
    initial_bytes = total_bytes = sum(sizes.values())
    while total_bytes > max_bytes:
        largest = max(sizes, key=sizes.__getitem__)
        oldest = largest.segments[0]
        largest.remove_segment(oldest)
        sizes[largest] -= oldest.size_bytes
        total_bytes -= oldest.size_bytes
    return initial_bytes - total_bytes


def quarantine_damaged(history: ParquetHistory) -> list[Path]:
    """Rename unreadable files to hidden names, so that other Parquet readers skip them."""
    damaged = [segment for segment in history.segments if segment.damaged]
    for segment in damaged:
        if segment.path.exists():
            segment.path.replace(segment.path.with_name(f".{segment.path.stem}.damaged"))
        history.segments.remove(segment)
    return [segment.path for segment in damaged]


def _get_modification_time(segment: Segment) -> int:
    return segment.path.stat().st_mtime_ns if segment.path.exists() else 0
