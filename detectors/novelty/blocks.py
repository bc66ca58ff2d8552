"""Splits a stream into the blocks whose peaks are learned: short at first, then six hours."""

from typing import Any

import numpy as np

from midwatch.detectors.common.jit import compile_kernel

BLOCK_DURATION = 6 * 3600 * 10**9
_FULL_BLOCK_ROWS = 64  # However slow the channel.
_MIN_BLOCK_ROWS = 8
_MIN_BLOCKS_PER_LIFETIME = 16

CLOCK = np.dtype(
    [
        ("time", np.int64),
        ("block_index", np.int64),
        ("block_rows", np.int64),
        ("block_duration", np.int64),  # Excluding gaps.
        ("total_rows", np.int64),
        ("age", np.int64),  # Including gaps, each counted as at most one block.
    ],
    align=True,
)


@compile_kernel(cache=True, forceinline=True)
def is_block_complete(clock: Any, time: int, after_gap: bool) -> bool:
    """Return True if the block is full, or a gap of a whole block precedes the row at `time`."""
    if clock.block_rows < _MIN_BLOCK_ROWS:
        return False
    if after_gap and time - clock.time >= BLOCK_DURATION:
        return True
    is_full = clock.block_rows >= _FULL_BLOCK_ROWS and clock.block_duration >= BLOCK_DURATION
    return bool(is_full or clock.block_rows * _MIN_BLOCKS_PER_LIFETIME >= clock.total_rows)


@compile_kernel(cache=True, forceinline=True)
def count_row(clock: Any, time: int, after_gap: bool, step: int) -> None:
    elapsed = max(time - clock.time, 0) if clock.total_rows else 0
    clock.time = time
    clock.block_rows += 1
    clock.total_rows += 1
    clock.block_duration += step if after_gap else elapsed
    clock.age += min(elapsed, BLOCK_DURATION) if after_gap else elapsed


@compile_kernel(cache=True)
def start_block(clock: Any) -> float:
    """Start the next block, and return the length of the finished one in full blocks."""
    by_rows = min(clock.block_rows / _FULL_BLOCK_ROWS, 1.0)
    length = max(clock.block_duration / BLOCK_DURATION, by_rows)
    clock.block_rows = clock.block_duration = 0
    clock.block_index += 1
    return float(length)


@compile_kernel(cache=True, error_model="numpy")
def get_update_rate(decay: float, length: float, block_count: int) -> float:
    """Return a block's weight in a running mean: equal weights at first, then exponential."""
    return float(max(1 - np.exp(-decay * length), 1 / block_count))
