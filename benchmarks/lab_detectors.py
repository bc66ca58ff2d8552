"""Compares streaming `zscore`, `isolation-forest` and `matrix-profile` with other libraries.

All get the same windows, tree counts and training rows, on one thread. Rows arrive one at a time,
as in the daemon, and then in blocks, as in a replay, where a library can vectorise. Fitting and
compilation are not timed. Midwatch also ranks the channels and computes their expected ranges.
"""

import sys
from collections.abc import Callable, Iterator
from itertools import cycle

import numba
import numpy as np
import stumpy
from coniferest.isoforest import IsolationForest as ConiferestForest
from numpy.lib.stride_tricks import sliding_window_view
from river import anomaly, stats, utils
from sklearn.ensemble import IsolationForest
from threadpoolctl import threadpool_limits

from benchmarks.measure import report_measurement, time_call
from midwatch.detectors.protocol import Floats, Layout, Rows
from midwatch.detectors.registry import get_detector

CHANNEL_COUNT = 76
TRAINING_ROWS = 10_080  # A week of minutes.
BLOCK_SIZES = (1, 1000)
# Peers process channels separately at equal cost, so a few channels suffice to measure the rate.
PEER_CHANNEL_COUNT = 4
MIN_RUN_SECONDS = 0.2
REPEATS = 3
MIN_SPEEDUP = 2

# Builds a scorer from a channel's training values and the window size. The scorer receives each
# block, preceded by the rest of its first window.
PeerFactory = Callable[[Floats, int], Callable[[Floats], object]]


def make_river_variance(training: Floats, window: int) -> Callable[[Floats], object]:
    rolling = utils.Rolling(stats.Var, window_size=window)
    variance = rolling.obj
    for value in training[-window:].tolist():
        rolling.update(value)

    def score(values: Floats) -> None:
        for value in values[window - 1 :].tolist():
            abs(value - variance.mean.get()) / variance.get() ** 0.5
            rolling.update(value)

    return score


def make_river_gaussian(training: Floats, window: int) -> Callable[[Floats], object]:
    scorer = anomaly.GaussianScorer(window_size=window, grace_period=30)

    def score(values: Floats) -> None:
        for value in values[window - 1 :].tolist():
            scorer.score_one(None, value)
            scorer.learn_one(None, value)

    score(training[-2 * window :])
    return score


def make_river_trees(training: Floats, window: int) -> Callable[[Floats], object]:
    """Half-space trees are river's streaming counterpart of the isolation forest."""
    limits = dict.fromkeys(range(window), (training.min(), training.max()))
    trees = anomaly.HalfSpaceTrees(n_trees=100, height=8, limits=limits, seed=0)
    for subsequence in sliding_window_view(training, window)[:256].tolist():
        trees.learn_one(dict(enumerate(subsequence)))
    return lambda values: [
        trees.score_one(dict(enumerate(subsequence)))
        for subsequence in sliding_window_view(values, window).tolist()
    ]


def make_coniferest_forest(training: Floats, window: int) -> Callable[[Floats], object]:
    def build_windows(values: Floats) -> Floats:
        return np.ascontiguousarray(sliding_window_view(values, window), np.float32)

    forest = ConiferestForest(n_trees=100, n_subsamples=256, n_jobs=1, random_seed=0)
    forest.fit(build_windows(training))
    return lambda values: forest.score_samples(build_windows(values))


def make_sklearn_forest(training: Floats, window: int) -> Callable[[Floats], object]:
    forest = IsolationForest(random_state=0).fit(sliding_window_view(training, window))
    return lambda values: forest.score_samples(sliding_window_view(values, window))


def make_stumpy_join(training: Floats, window: int) -> Callable[[Floats], object]:
    return lambda values: stumpy.aamp(values, window, training, ignore_trivial=False)


def make_stumpy_search(training: Floats, window: int) -> Callable[[Floats], object]:
    return lambda values: [
        stumpy.mass(subsequence, training, normalize=False).min()
        for subsequence in sliding_window_view(values, window)
    ]


def make_stumpy_stream(training: Floats, window: int) -> Callable[[Floats], object]:
    stream = stumpy.aampi(training, window, egress=True)
    return lambda values: [stream.update(value) for value in values[window - 1 :]]


PEERS: dict[str, dict[str, PeerFactory]] = {
    "zscore": {
        "river rolling variance": make_river_variance,
        "river GaussianScorer": make_river_gaussian,
    },
    "isolation-forest": {
        "coniferest": make_coniferest_forest,
        "scikit-learn": make_sklearn_forest,
        "river HalfSpaceTrees": make_river_trees,
    },
    "matrix-profile": {
        "stumpy aamp": make_stumpy_join,
        "stumpy mass": make_stumpy_search,
        "stumpy aampi": make_stumpy_stream,
    },
}


def generate_telemetry() -> Rows:
    count = TRAINING_ROWS + 2 * max(BLOCK_SIZES)
    random = np.random.default_rng(0)
    phase = 2 * np.pi * np.arange(count)[:, None] / 95 + random.uniform(0, 6, CHANNEL_COUNT)
    values = np.sin(phase) + random.normal(0, 0.1, phase.shape)
    time = np.arange(count) * 60 * 10**9
    return Rows(time, values, np.ones(values.shape, bool), time == 0)


def measure_sample_rate(steps: Iterator[object], samples_per_step: int) -> float:
    """Double the step count until a run lasts MIN_RUN_SECONDS, then return the best rate."""
    next(steps)
    count = 1

    def run() -> object:
        return [next(steps) for _ in range(count)]

    while time_call(run).cpu_seconds < MIN_RUN_SECONDS:
        count *= 2
    return count * samples_per_step / time_call(run, REPEATS).cpu_seconds


def compare_with_peers(name: str, rows: Rows) -> bool:
    detector = get_detector(name)
    options = detector.OPTIONS()
    layout = Layout(60 * 10**9, np.zeros(CHANNEL_COUNT, np.int8), np.ones(CHANNEL_COUNT, bool))
    model = detector.fit(rows[:TRAINING_ROWS], layout, options).model
    series, window = rows.values.T[:PEER_CHANNEL_COUNT].copy(), options.window
    peers = {
        peer_name: [make_scorer(values[:TRAINING_ROWS], window) for values in series]
        for peer_name, make_scorer in PEERS[name].items()
    }
    targets_met = True
    for size in BLOCK_SIZES:
        starts, state = range(TRAINING_ROWS, len(rows), size), {}
        model.score(rows[TRAINING_ROWS - window : TRAINING_ROWS], state)
        blocks = [rows[start : start + size] for start in starts]
        midwatch_rate = measure_sample_rate(
            (model.score(block, state) for block in cycle(blocks)), size * CHANNEL_COUNT
        )
        label = f"{name}, blocks of {size}"
        report_measurement(f"{label}: ours", midwatch_rate, "samples/CPU s")
        max_peer_rate = 0.0
        for peer_name, scorers in peers.items():
            steps = (
                score(values[start + 1 - window : start + size])
                for start in cycle(starts)
                for score, values in zip(scorers, series, strict=True)
            )
            rate = measure_sample_rate(steps, size)
            report_measurement(f"{label}: {peer_name}", rate, "samples/CPU s")
            max_peer_rate = max(max_peer_rate, rate)
        targets_met &= report_measurement(
            f"{label}: ours over the fastest",
            midwatch_rate / max_peer_rate,
            "x",
            at_least=MIN_SPEEDUP,
        )
    return targets_met


def main() -> int:
    numba.set_num_threads(1)
    rows = generate_telemetry()
    with threadpool_limits(1):
        targets_met = [compare_with_peers(name, rows) for name in sys.argv[1:] or PEERS]
    return 0 if all(targets_met) else 1


if __name__ == "__main__":
    sys.exit(main())
