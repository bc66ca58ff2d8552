"""An in-memory `History`, for replay."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from midwatch.engine.telemetry.samples import Samples

# Appended blocks are merged until one is this large or this many are pending, so that a read
# scans few blocks.
_MIN_BLOCK_SAMPLES = 20_000
_MAX_PENDING_BLOCKS = 256


class MemoryHistory:
    """`retention` is the age beyond which `drop_expired` drops samples; None keeps all.

    `spill_block` may move a block's arrays out of the heap, for example to a memory-mapped file.
    """

    def __init__(
        self,
        retention: int | None = None,
        spill_block: Callable[[Samples], Samples] = lambda block: block,
    ) -> None:
        self._retention = retention
        self._spill_block = spill_block
        self._blocks: list[Samples] = []  # In arrival order; each block is sorted by time.
        self._pending: list[Samples] = []

    def append(self, samples: Samples) -> None:
        self._pending.append(replace(samples, received=None))
        if len(samples) >= _MIN_BLOCK_SAMPLES or len(self._pending) >= _MAX_PENDING_BLOCKS:
            self._blocks.append(self._spill_block(_merge_blocks(self._pending)))
            self._pending = []

    def read(self, start: int, end: int) -> Iterator[Samples]:
        self._pending = [_merge_blocks(self._pending)] if self._pending else []
        parts = [
            block[slice(*np.searchsorted(block.time, [start, end]))]
            for block in self._blocks + self._pending
            if block.time[0] < end and block.time[-1] >= start
        ]
        parts = [part for part in parts if len(part)]
        # Blocks that overlap in time are merged. Usually none overlap.
        order = sorted(range(len(parts)), key=lambda index: parts[index].time[0])
        overlapping: list[int] = []
        overlap_end = start
        for index in order:
            if overlapping and parts[index].time[0] >= overlap_end and index > max(overlapping):
                yield _merge_blocks([parts[member] for member in sorted(overlapping)])
                overlapping = []
            overlapping.append(index)
            overlap_end = max(overlap_end, int(parts[index].time[-1]))
        if overlapping:
            yield _merge_blocks([parts[member] for member in sorted(overlapping)])

    def drop_expired(self, time: int) -> None:
        if self._retention is not None:
            self._blocks = [
                block for block in self._blocks if block.time[-1] >= time - self._retention
            ]


def _merge_blocks(blocks: list[Samples]) -> Samples:
    return Samples.from_blocks(blocks).sort_by_time()
