"""Reads a few channels from a history, without decoding the other channels' rows into samples.

Every row group holds all channels, so the first read of a time range costs as much as the source is
wide. The selected rows are cached, so that a plot's refresh or zoom does not.
"""

import threading
from collections import OrderedDict
from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from midwatch.daemon.store.segments import HistoryView, Segment, read_row_group
from midwatch.engine.storage.arrow import from_arrow
from midwatch.engine.telemetry.samples import Samples

MAX_CACHED_ROWS = 2_000_000  # About 50 MB.
_ENTRY_OVERHEAD_ROWS = 100
_COLUMNS = ["time", "channel", "value", "text", "valid", "stale"]

type _CacheKey = tuple[Segment, int, frozenset[str]]


class _SelectionCache:
    """Thread-safe. The least recently used entries are evicted."""

    def __init__(self) -> None:
        self._entries: OrderedDict[_CacheKey, Samples] = OrderedDict()
        self._row_count, self._lock = 0, threading.Lock()

    def load_selection(self, key: _CacheKey) -> Samples | None:
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
                return self._entries[key]
        samples = _read_selection(*key)
        with self._lock:
            if samples is not None and self._entries.setdefault(key, samples) is samples:
                self._row_count += len(samples) + _ENTRY_OVERHEAD_ROWS
            while self._row_count > MAX_CACHED_ROWS:
                self._row_count -= len(self._entries.popitem(last=False)[1]) + _ENTRY_OVERHEAD_ROWS
        return samples


_cache = _SelectionCache()


def read_channels(
    view: HistoryView, channels: Collection[str], start: int, end: int
) -> Iterator[Samples]:
    """Yield the samples of `channels` with `start <= time < end`, in time order."""
    names = frozenset(channels)
    unflushed = (
        [_select_samples(Samples.from_blocks(view.unflushed), names)] if view.unflushed else []
    )
    return replace(view, unflushed=unflushed).read(
        start, end, lambda segment, index: _cache.load_selection((segment, index, names))
    )


def read_channel(view: HistoryView, channel: str, near: int) -> Iterator[Samples]:
    """Yield the unflushed samples, then `channel` of each file, nearest to `near` first.

    A file that cannot be read is marked as damaged.
    """
    if view.unflushed:
        yield Samples.from_blocks(view.unflushed)
    segments = [segment for segment in view.segments if segment.row_groups]
    names = frozenset([channel])
    for segment in sorted(segments, key=lambda segment: _get_distance(segment, near)):
        keys = ((segment, index, names) for index in range(len(segment.row_groups)))
        if blocks := list(filter(None, map(_cache.load_selection, keys))):
            yield Samples.from_blocks(blocks)


def _get_distance(segment: Segment, timestamp: int) -> int:
    return max(segment.row_groups[0].min_time - timestamp, timestamp - segment.max_time, 0)


def _read_selection(segment: Segment, group_index: int, names: frozenset[str]) -> Samples | None:
    if (table := read_row_group(segment, group_index, _COLUMNS)) is None:
        return None
    channel = table["channel"].combine_chunks()
    is_requested = pc.is_in(channel.dictionary, pa.array(names, pa.string()))
    table = table.filter(is_requested.take(channel.indices))
    # Without its dictionary, the result lists only the selected names.
    selected_names = table["channel"].cast(pa.string())
    return from_arrow(table.set_column(_COLUMNS.index("channel"), "channel", selected_names))


def _select_samples(samples: Samples, names: frozenset[str]) -> Samples:
    return samples[np.array([name in names for name in samples.names])[samples.channel]]
