"""Compares `cluster-lof` with plain scikit-learn: fit a month of 100 channels, score the next.

Both compute the paper's score, with the same features and neighbour count, on one thread. The
peer searches every training row, and is given the cluster count that Midwatch's gap statistic
selected. It needs about 4 GB. It scores a fifth of the next month, and that time is extrapolated;
agreement is measured on those rows. The month has no faults, which is the hard case: its top 1%
of scores are barely above the rest.

With one initialisation, scikit-learn's default, K-means converges to a different local optimum for
each seed, so the peer disagrees with itself. It is timed with one initialisation, and the target
applies to agreement with its best of 40, which is not timed. Both are printed.
"""

import sys
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.measure import report_measurement, time_call
from benchmarks.month import run_isolated, simulate_month
from midwatch.detectors.common.windows import sample_indices, split_into_blocks
from midwatch.detectors.multivariate import cluster_lof
from midwatch.detectors.multivariate.features import FeatureEncoder
from midwatch.detectors.protocol import Arrays, Floats

CHANNEL_COUNT, STEP_SECONDS = 100, 18
PEER_FRACTION = 0.2
QUANTILE = 0.99
INITIALISATION_COUNT = 40


def time_midwatch() -> tuple[float, Floats, int]:
    options = cluster_lof.OPTIONS(relations=False, scale_quantile=QUANTILE)
    rows, layout = simulate_month(CHANNEL_COUNT, STEP_SECONDS)
    with threadpool_limits(1):
        cluster_lof.fit(rows[:200], layout, options)  # Imports and compiles.
        fit = time_call(lambda: cluster_lof.fit(rows, layout, options))
        model: Any = fit.result.model
        rows = rows[[0]]  # One month is in memory at a time, as in the daemon.
        rows, _ = simulate_month(CHANNEL_COUNT, STEP_SECONDS, month=1)
        state: Arrays = {}
        slices = split_into_blocks(len(rows))
        score = time_call(lambda: [model.score(rows[block], state).total for block in slices])
    return (
        fit.cpu_seconds + score.cpu_seconds,
        np.concatenate(score.result),
        len(model.core.centroids),
    )


class PlainScikitLearn:
    def __init__(self, values: Any, cluster_count: int) -> None:
        # Imported here, so that they do not add to the memory measured for Midwatch.
        from sklearn.decomposition import PCA
        from sklearn.neighbors import LocalOutlierFactor

        self.pca = PCA(0.95).fit(values)
        self.points = self.pca.transform(values)
        neighbours = cluster_lof.compute_neighbour_count(*self.points.shape)
        self.lof = LocalOutlierFactor(neighbours, novelty=True).fit(self.points)
        self.reference_factor = np.quantile(-self.lof.negative_outlier_factor_, QUANTILE)
        self.fit_clusters(cluster_count, seed=0)

    def fit_clusters(self, cluster_count: int, seed: int, initialisation_count: int = 1) -> None:
        from sklearn.cluster import KMeans

        self.k_means = KMeans(cluster_count, n_init=initialisation_count, random_state=seed).fit(
            self.points
        )
        self.reference_distance = np.quantile(
            self.k_means.transform(self.points).min(axis=1), QUANTILE
        )

    def score_outlier_factor(self, values: Any) -> Any:
        return -0.7 * self.lof.score_samples(self.pca.transform(values)) / self.reference_factor

    def score_distance(self, values: Any) -> Any:
        nearest = self.k_means.transform(self.pca.transform(values)).min(axis=1)
        return 0.3 * nearest / self.reference_distance


def compute_agreement(scores: Floats, peer: Floats, top_fraction: float = 0.01) -> float:
    """Return the percentage of the top 1% of `scores` that are in the peer's `top_fraction`."""
    top = scores >= np.quantile(scores, 0.99)
    return 100 * float(np.mean(peer[top] >= np.quantile(peer, 1 - top_fraction)))


def main() -> bool:
    (seconds, scores, cluster_count), megabytes = run_isolated(time_midwatch)
    encoded = FeatureEncoder.fit(*simulate_month(CHANNEL_COUNT, STEP_SECONDS))
    indices = sample_indices(len(scores), round(PEER_FRACTION * len(scores)))
    next_month = simulate_month(CHANNEL_COUNT, STEP_SECONDS, month=1).rows
    test_values = encoded.encoder.encode(next_month, {}).values[indices]
    with threadpool_limits(1):
        fit = time_call(lambda: PlainScikitLearn(encoded.matrix.values, cluster_count))
        score = time_call(
            lambda: (
                fit.result.score_outlier_factor(test_values),
                fit.result.score_distance(test_values),
            )
        )
        factor, single_start = score.result[0], sum(score.result)
        fit.result.fit_clusters(cluster_count, seed=1)
        reseeded = factor + fit.result.score_distance(test_values)
        fit.result.fit_clusters(cluster_count, seed=0, initialisation_count=INITIALISATION_COUNT)
        peer = factor + fit.result.score_distance(test_values)
    peer_seconds, scores = fit.cpu_seconds + score.cpu_seconds / PEER_FRACTION, scores[indices]
    targets_met = [
        report_measurement("cluster-lof, a month fitted and one scored", seconds, "CPU s"),
        report_measurement(
            "plain scikit-learn, its scoring scaled from a fifth", peer_seconds, "CPU s"
        ),
        report_measurement(
            "speed against plain scikit-learn", peer_seconds / seconds, "x", at_least=10
        ),
        report_measurement("peak memory", megabytes, "MB", at_most=650),
        report_measurement(
            "our top 1% that are in its top 1%", compute_agreement(scores, peer), "%", at_least=95
        ),
        report_measurement(
            "our top 1% that are in its top 2%", compute_agreement(scores, peer, 0.02), "%"
        ),
        report_measurement(
            "from one K-means start: our top 1% in its top 1%",
            compute_agreement(scores, single_start),
            "%",
        ),
        report_measurement(
            "from one K-means start: its own, reseeded",
            compute_agreement(reseeded, single_start),
            "%",
        ),
    ]
    return all(targets_met)


if __name__ == "__main__":
    sys.exit(not main())
