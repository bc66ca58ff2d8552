"""Four causal baselines. Each maps gridded rows to a trace whose usual threshold is near 1."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import pandas as pd
from krcf import RandomCutForest
from river.anomaly import HalfSpaceTrees

from benchmarks.quality.datasets import Trace
from midwatch.detectors.protocol import Floats, Ints, Rows
from midwatch.engine.times import MONTH

# The two forests take one row per Python call, so a larger set is downsampled to this many rows.
MAX_FOREST_ROWS = 100_000
_FIRST_FIT_ROWS = 128
_MAX_FIT_ROWS = 20_000
_QUANTILE = 0.999
_WINDOW_ROWS = 16
_REFERENCE_WINDOWS = 1024


def score_percentile_limits(rows: Rows, stride: int) -> Trace:
    """Distance from the middle of each channel's 0.1 to 99.9 percentile range, in half ranges."""
    score = np.zeros(len(rows))
    for start, stop in _iterate_periods(rows.time, _FIRST_FIT_ROWS):
        past = _sample_past(rows.values, start, _MAX_FIT_ROWS)
        low, high = np.nanquantile(past, [1 - _QUANTILE, _QUANTILE], axis=0)
        ratios = np.abs(2 * rows.values[start:stop] - low - high) / (high - low + 1e-12)
        score[start:stop] = np.fmax.reduce(ratios, axis=1)
    return rows.time, score


def score_window_distance(rows: Rows, stride: int) -> Trace:
    """Euclidean distance from each window of all channels to the nearest earlier window."""
    count = len(rows) // _WINDOW_ROWS
    time = rows.time[_WINDOW_ROWS - 1 :: _WINDOW_ROWS]
    windows = rows.values[: count * _WINDOW_ROWS].reshape(count, _WINDOW_ROWS, -1)
    score = np.zeros(count)
    for start, stop in _iterate_periods(time, _FIRST_FIT_ROWS // _WINDOW_ROWS):
        past = _sample_past(windows, start, _REFERENCE_WINDOWS)
        mean, deviation = np.nanmean(past, axis=(0, 1)), np.nanstd(past, axis=(0, 1))
        references, queries = (
            np.nan_to_num((part - mean) / np.where(deviation > 0, deviation, 1))
            .reshape(len(part), -1)
            .astype(np.float32)
            for part in (past, windows[start:stop])
        )
        nearest = ((references**2).sum(axis=1) - 2 * queries @ references.T).min(axis=1)
        score[start:stop] = np.sqrt(np.maximum(nearest + (queries**2).sum(axis=1), 0))
    return _normalize_trace(time, score)


def score_half_space_trees(rows: Rows, stride: int) -> Trace:
    """river's `HalfSpaceTrees` with its defaults, on values scaled by their running range."""
    time, values = _downsample_rows(rows, stride)
    low, high = np.minimum.accumulate(values), np.maximum.accumulate(values)
    model, scores = HalfSpaceTrees(seed=0), []
    for row in ((values - low) / (high - low + 1e-12)).tolist():
        features = dict(enumerate(row))
        scores.append(model.score_one(features))
        model.learn_one(features)
    # Its score approaches 1 as the mass falls, so the inverse mass gives a usable ratio.
    return _normalize_trace(time, 1 / (1.001 - np.array(scores)))


def score_random_cut_forest(rows: Rows, stride: int) -> Trace:
    """AWS's random cut forest of 30 trees and shingles of 4, on causally standardised values."""
    time, values = _downsample_rows(rows, stride)
    past = pd.DataFrame(values).expanding()
    values = np.nan_to_num((values - past.mean().to_numpy()) / (past.std().to_numpy() + 1e-12))
    options = {"dimensions": values.shape[1], "shingle_size": 4, "num_trees": 30, "random_seed": 0}
    forest, scores = RandomCutForest(options), []
    for row in values.tolist():
        scores.append(forest.score(row))
        forest.update(row)
    return _normalize_trace(time, np.array(scores))


BASELINES = {
    "percentile limits": score_percentile_limits,
    "window distance": score_window_distance,
    "half-space trees": score_half_space_trees,
    "random cut forest": score_random_cut_forest,
}


def _iterate_periods(time: Ints, first_count: int) -> Iterator[tuple[int, int]]:
    """Yield the index ranges between refits: when the data has doubled, and at least monthly."""
    bounds = [first_count]
    while (start := bounds[-1]) < len(time):
        next_month = int(np.searchsorted(time, time[start] + MONTH))
        bounds.append(min(2 * start, max(next_month, start + 1), len(time)))
    return pairwise(bounds)


def _sample_past(values: Floats, stop: int, max_count: int) -> Floats:
    return values[np.linspace(0, stop - 1, min(stop, max_count)).astype(int)]


def _normalize_trace(time: Ints, score: Floats) -> Trace:
    """Divide each period's scores by the 99.9th percentile of all earlier ones."""
    normalized = np.zeros(len(score))
    for start, stop in _iterate_periods(time, 16):
        level = np.quantile(_sample_past(score, start, _MAX_FIT_ROWS), _QUANTILE)
        normalized[start:stop] = score[start:stop] / (level + 1e-12)
    return time, normalized


def _downsample_rows(rows: Rows, stride: int) -> tuple[Ints, Floats]:
    """Keep each channel's value that is farthest from the median of its `stride` rows."""
    count = len(rows) // stride
    filled = pd.DataFrame(rows.values[: count * stride]).ffill().fillna(0).to_numpy()
    groups = filled.reshape(count, stride, -1)
    deviations = np.abs(groups - np.median(groups, axis=1, keepdims=True))
    extremes = np.take_along_axis(groups, deviations.argmax(axis=1, keepdims=True), axis=1)
    return rows.time[stride - 1 :: stride], extremes[:, 0]
