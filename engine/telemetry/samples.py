"""A columnar block of one source's samples: the output of decoders and archive readers."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from midwatch.detectors.protocol import Bools, Floats, Ints

Codes = NDArray[np.int32]

# Bits of `Samples.flags`.
INVALID = 1  # The sender flagged the value invalid. Stored, never evaluated.
STALE = 2  # A notice that the channel has expired. Stored, never evaluated.
PLAYBACK = 4  # From a recorder dump.
NO_TIMESTAMP = 8  # `time` is the time of receipt, so duplicates cannot be detected.
QUEUED = 16  # No timestamp, and delayed in transit: checked against limits, but not scored.
ON_CHANGE = 32  # The protocol sends a value only when it changes. Not stored.

NO_CATEGORY = -1


@dataclass(frozen=True)
class Samples:
    """Samples in arrival order. All arrays have the same length."""

    names: Sequence[str]
    channel: Codes  # Index into `names`.
    time: Ints  # Unix nanoseconds, UTC, from `times.EARLIEST` to `times.LATEST`.
    value: Floats  # Booleans are 0 and 1. Ignored on input if the sample has a category.
    flags: NDArray[np.uint8]
    categories: Sequence[str] = ()  # The enumerated values, such as mode names.
    # Index into `categories`, or NO_CATEGORY. None if all samples are numeric.
    category: Codes | None = None
    received: Ints | None = None  # Wall-clock time of receipt, if known.
    units: Mapping[str, str] = field(default_factory=dict)  # By channel name.

    def __len__(self) -> int:
        return len(self.time)

    def __getitem__(self, index: slice | Ints | Bools) -> Samples:
        return replace(
            self,
            channel=self.channel[index],
            time=self.time[index],
            value=self.value[index],
            flags=self.flags[index],
            category=None if self.category is None else self.category[index],
            received=None if self.received is None else self.received[index],
        )

    def get_category_codes(self) -> Codes:
        """Return `category`, or NO_CATEGORY for each sample if that is None."""
        return np.full(len(self), NO_CATEGORY, np.int32) if self.category is None else self.category

    def sort_by(self, *keys: Ints) -> Samples:
        """Sort stably by `keys`, most significant first. Returns `self` if every key is sorted."""
        if all((key[1:] >= key[:-1]).all() for key in keys):
            return self
        return self[np.lexsort(keys[::-1])]

    def sort_by_time(self) -> Samples:
        return self.sort_by(self.time)

    @staticmethod
    def from_table(names: Sequence[str], time: Ints, values: Floats) -> Samples:
        """Convert `values`, with a row per time and a column per name. NaN means no sample."""
        row, column = np.nonzero(~np.isnan(values))
        flags = np.zeros(len(row), np.uint8)
        return Samples(names, column.astype(np.int32), time[row], values[row, column], flags)

    @staticmethod
    def from_blocks(blocks: Sequence[Samples]) -> Samples:
        """Concatenate one or more blocks, whose `names` and `categories` may differ."""
        if len(blocks) == 1:
            return blocks[0]
        names, channel = _merge_dictionaries([(block.names, block.channel) for block in blocks])
        categories: Sequence[str] = ()
        category = received = None
        if any(block.category is not None for block in blocks):
            categories, category = _merge_dictionaries(
                [(block.categories, block.get_category_codes()) for block in blocks]
            )
        if any(block.received is not None for block in blocks):
            received = np.concatenate(
                [block.time if block.received is None else block.received for block in blocks]
            )
        units: dict[str, str] = {}
        for block in blocks:
            units.update(block.units)
        return Samples(
            names,
            channel,
            np.concatenate([block.time for block in blocks]),
            np.concatenate([block.value for block in blocks]),
            np.concatenate([block.flags for block in blocks]),
            categories,
            category,
            received,
            units,
        )


def _merge_dictionaries(
    columns: Sequence[tuple[Sequence[str], Codes]],
) -> tuple[Sequence[str], Codes]:
    """Concatenate (dictionary, codes) pairs, recoding them against one merged dictionary."""
    merged: dict[str, int] = {}
    lookups: dict[int, Codes] = {}
    for dictionary, _ in columns:
        if id(dictionary) not in lookups:
            codes = [merged.setdefault(text, len(merged)) for text in dictionary]
            lookups[id(dictionary)] = np.array([*codes, NO_CATEGORY], np.int32)
    return list(merged), np.concatenate(
        [lookups[id(dictionary)][codes] for dictionary, codes in columns]
    )


class History(Protocol):
    """Storage for one source's accepted samples: Parquet when live, memory in replay.

    The engine reads it to detect duplicates, and the trainer to get training data. The value of
    a categorical sample is the category's code; `read` must return both code and category.
    """

    def append(self, samples: Samples) -> None: ...

    def read(self, start: int, end: int) -> Iterator[Samples]:
        """Yield all appended samples with `start <= time < end`, in blocks of bounded size.

        Times are non-decreasing within and across blocks. Samples of one channel with equal
        times keep their arrival order.
        """
