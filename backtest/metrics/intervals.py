"""Operations on sets of closed time intervals, stored as arrays with one (start, end) row each."""

from collections.abc import Iterable

import numpy as np

from midwatch.backtest.archives.events import TimeRange
from midwatch.detectors.protocol import Bools, Ints

Intervals = Ints


def merge_intervals(intervals: Intervals | Iterable[TimeRange], max_gap: int = 0) -> Intervals:
    """Return the sorted, disjoint union. Intervals at most `max_gap` apart are merged."""
    rows = np.array(intervals if isinstance(intervals, np.ndarray) else list(intervals), np.int64)
    if not len(rows):
        return rows.reshape(0, 2)
    rows = rows[np.argsort(rows[:, 0], kind="stable")]
    max_end = np.maximum.accumulate(rows[:, 1])
    is_gap = rows[1:, 0] - max_end[:-1] > max_gap
    return np.column_stack([rows[np.r_[True, is_gap], 0], max_end[np.r_[is_gap, True]]])


def concatenate_intervals(parts: Iterable[Intervals]) -> Intervals:
    """Concatenate `parts`, which may be empty, without sorting or merging."""
    return np.concatenate([np.empty((0, 2), np.int64), *parts])


def overlaps_window(intervals: Intervals, window: TimeRange) -> Bools:
    return (intervals[:, 0] <= window.end) & (intervals[:, 1] >= window.start)


def clip_intervals(intervals: Intervals, window: TimeRange) -> Intervals:
    return np.clip(intervals[overlaps_window(intervals, window)], window.start, window.end)


def sum_durations(intervals: Intervals) -> int:
    return int((intervals[:, 1] - intervals[:, 0]).sum())


def find_first_overlap(intervals: Intervals, disjoint: Intervals) -> Ints:
    """For each interval, return the index of the first row of `disjoint` that overlaps it.

    Where none overlaps, the index is that of the first later row.
    """
    return np.searchsorted(disjoint[:, 1], intervals[:, 0], "left")


def count_overlaps(intervals: Intervals, disjoint: Intervals) -> Ints:
    """For each interval, return the number of rows of `disjoint` that overlap it."""
    stop = np.searchsorted(disjoint[:, 0], intervals[:, 1], "right")
    return stop - find_first_overlap(intervals, disjoint)


def overlaps_any(intervals: Intervals, disjoint: Intervals) -> Bools:
    return count_overlaps(intervals, disjoint) > 0


def intersect_intervals(left: Intervals, right: Intervals) -> Intervals:
    """Return the intersection. `left` and `right` must each be sorted and disjoint."""
    first, counts = find_first_overlap(left, right), count_overlaps(left, right)
    left_index = np.repeat(np.arange(len(left)), counts)
    right_index = np.repeat(first - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())
    starts = np.maximum(left[left_index, 0], right[right_index, 0])
    return np.column_stack([starts, np.minimum(left[left_index, 1], right[right_index, 1])])
