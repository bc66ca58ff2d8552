"""An external merge sort: samples are added in any order and read by source in arrival order.

Samples are buffered into runs; each run is sorted and written to a spool file as small pages.
Reading merges the pages and keeps at most one page per run in memory. The sort key is the time of
receipt where known, then the timestamp, then insertion order.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike, NDArray

from midwatch.backtest.archives import limits
from midwatch.backtest.archives.diagnostics import quote_text
from midwatch.backtest.archives.events import TimeRange
from midwatch.engine.errors import InputError
from midwatch.engine.telemetry.samples import NO_CATEGORY, Codes, Samples
from midwatch.engine.times import EARLIEST, LATEST

RUN_SAMPLES = 2**21
PAGE_SAMPLES = 2**13
BLOCK_SAMPLES = 2**17
_CODEC = pa.Codec("lz4")
_COLUMNS: dict[str, DTypeLike] = {
    "time": np.int64,
    "received": np.int64,
    "value": np.float64,
    "channel": np.int32,
    "category": np.int32,
    "flags": np.uint8,
}
_DELTA_ENCODED = ("time", "received")  # Differences repeat, so they compress well.


class Page(NamedTuple):
    """The location of a page in the spool file. Pages compare by their first sample's sort key."""

    arrival: int
    time: int
    offset: int
    size: int
    rows: int
    columns: tuple[str, ...]


@dataclass
class SourceIndex:
    """The dictionaries, pages and totals of one source in the spool file."""

    names: dict[str, int] = field(default_factory=dict)
    categories: dict[str, int] = field(default_factory=dict)
    units: dict[str, str] = field(default_factory=dict)
    pages: list[Page] = field(default_factory=list)
    sample_count: int = 0
    time_range: TimeRange = TimeRange(LATEST, EARLIEST)  # noqa: RUF009 - It is immutable.


class SpoolWriter:
    def __init__(self, file: IO[bytes]) -> None:
        self.indexes: dict[str, SourceIndex] = {}
        self.sample_count = 0
        self._file = file
        self._run: dict[str, list[Samples]] = {}
        self._flushed_count = 0

    def add(self, source: str, samples: Samples) -> None:
        if not len(samples):
            return
        index = self.indexes.setdefault(source, SourceIndex())
        channel = _translate_codes(samples.channel, samples.names, index.names)
        category, value = None, samples.value
        if samples.category is not None and samples.category.max() != NO_CATEGORY:
            category = _translate_codes(samples.category, samples.categories, index.categories)
            value = np.where((category != NO_CATEGORY) & np.isnan(value), category, value)
        self._check_limits(source, samples)
        index.units.update(samples.units)
        index.sample_count += len(samples)
        start, end = index.time_range
        index.time_range = TimeRange(
            min(start, int(samples.time.min())), max(end, int(samples.time.max()))
        )
        recoded = Samples(
            (), channel, samples.time, value, samples.flags, (), category, samples.received
        )
        self._run.setdefault(source, []).append(recoded)
        self.sample_count += len(samples)
        if self.sample_count - self._flushed_count >= RUN_SAMPLES:
            self.flush()

    def flush(self) -> None:
        while self._run:
            source, blocks = self._run.popitem()
            run = _merge_blocks(blocks)
            pages = (
                self._write_page(run[start : start + PAGE_SAMPLES])
                for start in range(0, len(run), PAGE_SAMPLES)
            )
            self.indexes[source].pages += pages
        self._flushed_count = self.sample_count
        self._file.flush()

    def _write_page(self, samples: Samples) -> Page:
        columns = {name: getattr(samples, name) for name in _COLUMNS}
        stored = {
            name: np.diff(column, prepend=0) if name in _DELTA_ENCODED else column
            for name, column in columns.items()
            if column is not None
        }
        content = b"".join(np.asarray(stored[name], _COLUMNS[name]).tobytes() for name in stored)
        offset = self._file.tell()
        size = self._file.write(_CODEC.compress(content))
        first = int(get_arrival_times(samples)[0]), int(samples.time[0])
        return Page(*first, offset, size, len(samples), tuple(stored))

    def _check_limits(self, source: str, added: Samples) -> None:
        index = self.indexes[source]
        if len(self.indexes) > limits.MAX_SOURCES:
            raise InputError(f"more than {limits.MAX_SOURCES:,} sources; select some with --source")
        if len(index.names) > limits.MAX_CHANNELS:
            raise InputError(
                f"{quote_text(source)} has more than {limits.MAX_CHANNELS:,} channels; "
                "select some with --channel"
            )
        if len(index.categories) > limits.MAX_CATEGORIES and added.category is not None:
            _, first_indices = np.unique(added.category, return_index=True)
            text_channel = added.names[int(np.bincount(added.channel[first_indices]).argmax())]
            raise InputError(
                f"{quote_text(source)} has more than {limits.MAX_CATEGORIES:,} categories; "
                f"if {quote_text(text_channel)} is free text, exclude it with --skip-channel"
            )


def read_sorted_blocks(file: IO[bytes], index: SourceIndex) -> Iterator[Samples]:
    """Yield one source's samples in sorted order, in blocks of at most 2 * `BLOCK_SAMPLES`."""
    names, categories = list(index.names), list(index.categories)
    pages = sorted(index.pages)
    buffered: dict[int, Samples] = {}  # By file offset, which is insertion order.
    loaded_count = 0
    for page, next_page in zip(pages, [*pages[1:], None], strict=True):
        buffered[page.offset] = _read_page(file, page)
        loaded_count += page.rows
        if next_page and loaded_count < BLOCK_SAMPLES:
            continue
        ready = []
        for offset in sorted(buffered):
            samples = buffered.pop(offset)
            ready_count = _count_before(samples, offset, next_page) if next_page else len(samples)
            ready.append(samples[:ready_count])
            if ready_count < len(samples):
                buffered[offset] = samples[ready_count:]
        merged = replace(
            _merge_blocks(ready), names=names, categories=categories, units=index.units
        )
        for start in range(0, len(merged), 2 * BLOCK_SAMPLES):
            yield merged[start : start + 2 * BLOCK_SAMPLES]
        loaded_count = 0


def _read_page(file: IO[bytes], page: Page) -> Samples:
    file.seek(page.offset)
    size = page.rows * sum(np.dtype(_COLUMNS[name]).itemsize for name in page.columns)
    content = _CODEC.decompress(file.read(page.size), size)
    columns: dict[str, Any] = {}
    byte_offset = 0
    for name in page.columns:
        column = np.frombuffer(content, _COLUMNS[name], page.rows, byte_offset)
        columns[name] = column.cumsum() if name in _DELTA_ENCODED else column
        byte_offset += column.nbytes
    return Samples((), **columns)


def _count_before(samples: Samples, offset: int, page: Page) -> int:
    """Count the entries of sorted `samples`, read from `offset`, that precede `page`."""
    low, high = get_arrival_times(samples).searchsorted([page.arrival, page.arrival + 1])
    return int(low + samples.time[low:high].searchsorted(page.time + (offset < page.offset)))


def get_arrival_times(samples: Samples) -> NDArray[np.int64]:
    """Return the times of receipt, or the timestamps if those are unknown."""
    return samples.time if samples.received is None else samples.received


def _merge_blocks(blocks: Sequence[Samples]) -> Samples:
    """Concatenate and sort `blocks`, whose codes must refer to the same dictionaries."""

    def concatenate_column(name: str) -> Any:
        return np.concatenate([getattr(block, name) for block in blocks])

    category = received = None
    if any(block.category is not None for block in blocks):
        category = np.concatenate([block.get_category_codes() for block in blocks])
    if any(block.received is not None for block in blocks):
        received = np.concatenate([get_arrival_times(block) for block in blocks])
    run = Samples(
        (),
        concatenate_column("channel"),
        concatenate_column("time"),
        concatenate_column("value"),
        concatenate_column("flags"),
        (),
        category,
        received,
    )
    return run.sort_by_time() if received is None else run.sort_by(received, run.time)


def _translate_codes(codes: Codes, texts: Sequence[str], dictionary: dict[str, int]) -> Codes:
    """Translate `codes` from `texts` to `dictionary`, adding the texts that are used to it."""
    used = np.zeros(len(texts) + 1, bool)
    used[codes] = True
    lookup = np.full(len(used), NO_CATEGORY, np.int32)
    for code in np.flatnonzero(used[:-1]).tolist():
        lookup[code] = dictionary.setdefault(texts[code], len(dictionary))
    return lookup[codes]
