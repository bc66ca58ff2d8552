"""Isolation forest on short windows of each channel (Liu, Ting and Zhou, ICDM 2008).

Random splits isolate an anomalous window at a smaller depth than a typical one. The score is the
depth that 99.9% of the channel's training windows reach, divided by the newest window's depth.

scikit-learn's `IsolationForest` is not used, for two reasons. It can be stored only with pickle,
whereas these complete trees are flat arrays that are traversed without branches. Also, every
channel has its own forest, and its per-tree overhead exceeds the cost of growing or traversing
such small trees. The tests compare the depths with it, and `benchmarks.lab_detectors` the speed.
"""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from midwatch.detectors.common.channelwise import (
    MonitoredColumns,
    compute_reference_quantile,
    get_calibration_scores,
    mask_complete_windows,
)
from midwatch.detectors.common.jit import lazy_jit
from midwatch.detectors.common.windows import Scaling, slide_windows
from midwatch.detectors.options import Options, Search
from midwatch.detectors.protocol import (
    DEFAULT_WARMUP_ROWS,
    Arrays,
    FitResult,
    Float32Array,
    Floats,
    Ints,
    Layout,
    Rows,
    Scores,
)

FLOOR = 1.1
WARMUP_ROWS = DEFAULT_WARMUP_ROWS
DEPTH = 8
LEAF_COUNT = 2**DEPTH  # Also the number of windows that each tree is grown from.
MIN_WINDOWS = 32
# From this many windows, applying each split to all of them is faster than traversing per window.
_MIN_VECTORIZED_WINDOWS = 256
_VECTORIZED_BLOCK_ROWS = 4096  # Fits in the L1 cache.


class IsolationForestOptions(Options):
    window: Annotated[int, Search(4, 8, 16, 32, 64)] = Field(16, ge=1, le=256)
    trees: int = Field(100, ge=1, le=1000)


OPTIONS = IsolationForestOptions


@dataclass(frozen=True)
class Forests:
    """Indexed by channel, tree and node. The root is node 1; node n has children 2n and 2n + 1."""

    split_offset: NDArray[np.uint8]  # The index in the window that a node tests.
    split_value: Float32Array  # Values above it go to the second child.
    # For each leaf: its depth, plus the expected depth among the windows that remain in it.
    leaf_depth: Float32Array

    @staticmethod
    def create_empty(channel_count: int, tree_count: int) -> Forests:
        shape = (channel_count, tree_count, LEAF_COUNT)
        split_value, leaf_depth = (
            np.full(shape, np.inf, np.float32),
            np.full(shape, np.nan, np.float32),
        )
        return Forests(np.zeros(shape, np.uint8), split_value, leaf_depth)

    def grow_trees(self, channel: int, series: Float32Array, starts: Ints, window: int) -> None:
        """Grow the trees of `channel` from the windows of `series` that begin at `starts`."""
        generator, size = np.random.default_rng(0), min(LEAF_COUNT, len(starts))
        samples = np.array(
            [generator.choice(starts, size, replace=False) for _ in self.split_value[channel]]
        )
        uniform_draws = generator.random((len(samples), LEAF_COUNT, 2))
        trees = self.split_offset[channel], self.split_value[channel], self.leaf_depth[channel]
        _grow_trees(
            series,
            samples,
            window,
            uniform_draws,
            _compute_expected_depth(np.arange(size + 1)),
            *trees,
        )

    def compute_mean_depth(self, values: Float32Array, window: int) -> Floats:
        """Return each window's mean depth, or NaN. Row 0 is the window `values[:window]`."""
        out = np.empty((max(len(values) - window + 1, 0), values.shape[1]))
        traverse = _traverse_scalar if len(out) < _MIN_VECTORIZED_WINDOWS else _traverse_vectorized
        traverse(
            np.ascontiguousarray(values.T),
            window,
            self.split_offset,
            self.split_value,
            self.leaf_depth,
            out,
        )
        return out


@dataclass(frozen=True)
class IsolationForest:
    columns: MonitoredColumns
    window: int
    scaling: Scaling
    forests: Forests
    reference_depth: Floats

    def score(self, rows: Rows, state: Arrays) -> Scores:
        scaled = self.scaling.scale_values(self.columns.read_numeric(rows))
        windows = slide_windows(scaled, rows.after_gap, self.window, state)
        score = self.reference_depth / self.forests.compute_mean_depth(windows.values, self.window)
        score[~windows.complete] = np.nan
        return self.columns.combine_scores(rows, FLOOR, score)

    def save(self) -> Arrays:
        learned: Arrays = {
            "split_offset": self.forests.split_offset,
            "split_value": self.forests.split_value,
            "leaf_depth": self.forests.leaf_depth,
            "reference_depth": self.reference_depth,
        }
        return self.columns.save() | self.scaling.save() | learned


def fit(rows: Rows, layout: Layout, options: IsolationForestOptions) -> FitResult:
    window = options.window
    columns = MonitoredColumns.fit(rows, layout)
    values = columns.read_numeric(rows)
    scaling = Scaling.fit(values)
    forests = Forests.create_empty(len(columns.numeric_columns), options.trees)
    scaled = scaling.scale_values(values)
    # A constant cannot be split, and a forest without splits never alarms.
    noise = np.random.default_rng(0).standard_normal((len(scaled), 1), np.float32)
    scaled[:, scaling.constant] += noise
    complete = mask_complete_windows(scaled, rows.after_gap, window)[window - 1 :]
    for channel in np.flatnonzero(complete.sum(axis=0) >= MIN_WINDOWS).tolist():
        forests.grow_trees(
            channel, scaled[:, channel].copy(), np.flatnonzero(complete[:, channel]), window
        )
    depth = np.full(scaled.shape, np.nan)
    depth[window - 1 :] = np.where(complete, forests.compute_mean_depth(scaled, window), np.nan)
    model = IsolationForest(columns, window, scaling, forests, -compute_reference_quantile(-depth))
    scores = columns.combine_scores(rows, FLOOR, model.reference_depth / depth)
    # Each tree samples few of the windows, so training scores need no correction for overfitting.
    return FitResult(model, get_calibration_scores(scores, window))


def load(saved: Arrays, layout: Layout, options: IsolationForestOptions) -> IsolationForest:
    forests = Forests(saved["split_offset"], saved["split_value"], saved["leaf_depth"])
    return IsolationForest(
        MonitoredColumns.load(saved),
        options.window,
        Scaling.load(saved),
        forests,
        saved["reference_depth"],
    )


def _compute_expected_depth(count: Ints) -> Floats:
    """Return the mean number of splits that isolates one window among `count`."""
    harmonic = np.log(np.maximum(count - 1, 1)) + np.euler_gamma
    return np.where(count > 2, 2 * harmonic - 2 + 2 / np.maximum(count, 1), count - 1.0)


@lazy_jit
def _grow_trees(
    series: Float32Array,
    samples: Ints,
    window: int,
    uniform_draws: Floats,
    expected_depth: Floats,
    split_offset: NDArray[np.uint8],
    split_value: Float32Array,
    leaf_depth: Float32Array,
) -> None:
    """Below an early leaf, split values stay infinite: traversal ends at its leftmost leaf."""
    for tree in range(len(samples)):
        stack = [(1, 0, samples[tree])]
        while stack:
            node, level, starts = stack.pop()
            low = high = np.float32(0)
            # Find the first offset, starting from a random one, at which the windows differ.
            for attempt in range(window if level < DEPTH and len(starts) > 1 else 0):
                offset = (int(uniform_draws[tree, node, 0] * window) + attempt) % window
                low = high = series[starts[0] + offset]
                for start in starts:
                    low, high = min(low, series[start + offset]), max(high, series[start + offset])
                if low < high:
                    break
            if low == high:
                leaf_depth[tree, (node << (DEPTH - level)) - LEAF_COUNT] = (
                    level + expected_depth[len(starts)]
                )
                continue
            candidate = np.float32(low + uniform_draws[tree, node, 1] * (high - low))
            split_offset[tree, node], split_value[tree, node] = (
                offset,
                candidate if candidate < high else low,
            )
            left_count = 0
            for index, start in enumerate(starts):
                if series[start + offset] <= split_value[tree, node]:
                    starts[index], starts[left_count] = starts[left_count], start
                    left_count += 1
            stack.append((2 * node, level + 1, starts[:left_count]))
            stack.append((2 * node + 1, level + 1, starts[left_count:]))


@lazy_jit
def _traverse_scalar(
    series: Float32Array,
    window: int,
    split_offset: NDArray[np.uint8],
    split_value: Float32Array,
    leaf_depth: Float32Array,
    out: Floats,
) -> None:
    tree_count = split_offset.shape[1]
    nodes = np.empty(tree_count, np.uint32)
    for channel in range(len(series)):
        offsets, split_values, depths = (
            split_offset[channel],
            split_value[channel],
            leaf_depth[channel],
        )
        for row in range(len(out)):
            values = series[channel, row : row + window]
            if np.isnan(values.sum()):
                out[row, channel] = np.nan
                continue
            # One level of all trees at a time, so that consecutive loads are independent.
            nodes[:] = 1
            for _ in range(DEPTH):
                for tree in range(tree_count):
                    node = nodes[tree]
                    nodes[tree] = (
                        node + node + (values[offsets[tree, node]] > split_values[tree, node])
                    )
            total = 0.0
            for tree in range(tree_count):
                total += depths[tree, nodes[tree] - LEAF_COUNT]
            out[row, channel] = total / tree_count


@lazy_jit
def _traverse_vectorized(
    series: Float32Array,
    window: int,
    split_offset: NDArray[np.uint8],
    split_value: Float32Array,
    leaf_depth: Float32Array,
    out: Floats,
) -> None:
    """Compute the same result as `_traverse_scalar` with loops that compile to SIMD instructions.

    Each window is tracked by the leftmost leaf under the node that it has reached.
    """
    tree_count = split_offset.shape[1]
    for channel in range(len(series)):
        for first in range(0, len(out), _VECTORIZED_BLOCK_ROWS):
            values, count = series[channel, first:], min(_VECTORIZED_BLOCK_ROWS, len(out) - first)
            leaves, total = np.empty(count, np.uint8), np.zeros(count)
            for tree in range(tree_count):
                split_values, depths = split_value[channel, tree], leaf_depth[channel, tree]
                leaves[:] = 0
                for level in range(DEPTH):
                    for node in range(1 << level, 2 << level):
                        limit = split_values[node]
                        if limit == np.inf:
                            continue
                        left = np.uint8((node << (DEPTH - level)) - LEAF_COUNT)
                        right = np.uint8(left + (LEAF_COUNT >> (level + 1)))
                        tested_values = values[split_offset[channel, tree, node] :]
                        for row in range(count):
                            leaf = leaves[row]
                            leaves[row] = (
                                right if (leaf == left) & (tested_values[row] > limit) else leaf
                            )
                for row in range(count):
                    total[row] += depths[leaves[row]]
            for row in range(count):
                has_missing = np.isnan(values[row : row + window].sum())
                out[first + row, channel] = np.nan if has_missing else total[row] / tree_count
