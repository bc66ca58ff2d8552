"""Principal component analysis, and K-means with k chosen by the gap statistic."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from importlib import import_module

import numpy as np
from threadpoolctl import ThreadpoolController
lazy from sklearn.cluster import KMeans
lazy from sklearn.exceptions import ConvergenceWarning
lazy from sklearn.metrics import pairwise_distances

from midwatch.detectors.common.windows import sample_indices, split_into_blocks
from midwatch.detectors.protocol import Float32Array, Floats, Ints

_GAP_SAMPLE_ROWS = 1024
_GAP_REFERENCE_COUNT = 5
# K-means initialisations: a few to compare values of k, and more for the centroids of a model.
_TRIAL_INIT_COUNT, _FINAL_INIT_COUNT = 2, 10

type _KMeans = KMeans  # Introspecting an annotation would resolve the lazy import.


@dataclass(frozen=True)
class PrincipalAxes:
    mean: Floats
    axes: Floats  # One per row, in descending order of variance.
    variance_fractions: Floats


@dataclass(frozen=True)
class SilhouetteResult:
    silhouette: float  # The mean over all points; 0 if they fall in one cluster.
    labels: Ints


@contextmanager
def limit_to_one_thread() -> Iterator[None]:
    """Make summation order independent of the core count, and leave the other cores free."""
    with _get_thread_controller().limit(limits=1):
        yield


@cache
def _get_thread_controller() -> ThreadpoolController:
    # A controller sees only the libraries already loaded, and KMeans has its own OpenMP runtime.
    import_module("sklearn.cluster")
    return ThreadpoolController()


def compute_principal_axes(values: Floats | Float32Array) -> PrincipalAxes:
    mean = values.mean(axis=0, dtype=np.float64)
    if len(values) < len(mean):
        _, singular_values, axes = np.linalg.svd(values - mean, full_matrices=False)
        variances = singular_values**2
    else:
        centred = (values[block] - mean for block in split_into_blocks(len(values)))
        variances, eigenvectors = np.linalg.eigh(sum(block.T @ block for block in centred))
        variances, axes = variances[::-1].clip(0), eigenvectors.T[::-1]
    # An axis's sign is arbitrary. Fixing it makes similar data give similar plots.
    signs = np.sign(np.take_along_axis(axes, np.abs(axes).argmax(axis=1)[:, None], axis=1))
    fractions = variances / (variances.sum() or 1)
    return PrincipalAxes(mean, np.ascontiguousarray(axes * signs), fractions)


def count_axes_needed(variance_fractions: Floats, min_variance: float) -> int:
    """Return how many axes explain the fraction `min_variance` of the variance."""
    index = np.searchsorted(variance_fractions.cumsum(), min_variance * variance_fractions.sum())
    return min(int(index) + 1, len(variance_fractions))


def compute_silhouettes(points: Floats, cluster_counts: Sequence[int]) -> list[SilhouetteResult]:
    """Run K-means for each of `cluster_counts`."""
    distances = pairwise_distances(points)
    results = []
    for k in cluster_counts:
        labels = _fit_k_means(points, k, _TRIAL_INIT_COUNT).labels_.astype(np.int64)
        results.append(SilhouetteResult(compute_silhouette(distances, labels), labels))
    return results


def compute_silhouette(distances: Floats, labels: Ints) -> float:
    """scikit-learn's `silhouette_score`, without its loop over rows, which dominated a profile."""
    _, cluster, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    if len(sizes) == 1:
        return 0.0
    is_member = cluster[:, None] == np.arange(len(sizes))
    sums = distances @ is_member.astype(np.float64)
    nearest_other = np.where(is_member, np.inf, sums / sizes).min(axis=1)
    with np.errstate(invalid="ignore"):  # A point that is alone in its cluster scores 0.
        own = sums[is_member] / (sizes[cluster] - 1)
        return float(np.nan_to_num((nearest_other - own) / np.maximum(own, nearest_other)).mean())


def select_cluster_count(points: Floats | Float32Array, max_clusters: int) -> int:
    """Return the smallest k whose gap statistic is within one standard error of that of k + 1.

    From Tibshirani, Walther and Hastie (2001). `points` must be on their principal axes, because
    the uniform reference is drawn from their bounding box.
    """
    generator = np.random.default_rng(0)
    shape = (_GAP_REFERENCE_COUNT, *points.shape)
    references = generator.uniform(points.min(axis=0), points.max(axis=0), shape)
    max_clusters = min(max_clusters, len(np.unique(points, axis=0)))
    previous_gap = -np.inf
    for k in range(1, max_clusters):
        log_inertias = np.log([_fit_k_means(sample, k, 1).inertia_ for sample in references])
        inertia = _fit_k_means(points, k, _TRIAL_INIT_COUNT).inertia_
        gap = log_inertias.mean() - np.log(max(inertia, 1e-30))
        if previous_gap >= gap - log_inertias.std() * np.sqrt(1 + 1 / _GAP_REFERENCE_COUNT):
            return k - 1
        previous_gap = gap
    return max_clusters


def fit_centroids(points: Floats | Float32Array, max_clusters: int) -> Floats:
    k = select_cluster_count(points[sample_indices(len(points), _GAP_SAMPLE_ROWS)], max_clusters)
    return np.asarray(_fit_k_means(points, k, _FINAL_INIT_COUNT).cluster_centers_)


def _fit_k_means(points: Floats | Float32Array, k: int, init_count: int) -> _KMeans:
    """Fit in float64 with a fixed seed on one thread, so that the result is reproducible."""
    # Points that differ only by rounding can give fewer than k clusters, which is harmless.
    with (
        limit_to_one_thread(),
        warnings.catch_warnings(action="ignore", category=ConvergenceWarning),
    ):
        return KMeans(k, n_init=init_count, random_state=0).fit(points.astype(np.float64))
