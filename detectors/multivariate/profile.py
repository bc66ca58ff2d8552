"""Profiles a mission's cluster structure and selects one of the paper's two models.

Alcarria et al. (arXiv:2609.10017) use `cluster-lof` for a mission with compact, separate clusters
and `lstm-autoencoder` otherwise, but publish no cut-off. The rule here: for some k, the K-means
silhouette is at least `MIN_SILHOUETTE`, exceeds that of a uniform distribution with the same
variances by `MIN_SILHOUETTE_GAIN`, and no cluster exceeds `MAX_CLUSTER_FRACTION` of the rows.
"""

from dataclasses import dataclass

import numpy as np
lazy from sklearn.metrics import pairwise_distances

from midwatch.detectors.common.windows import sample_indices
from midwatch.detectors.multivariate.autoencoder import compute_median_run_length
from midwatch.detectors.multivariate.autoencoder.options import AutoencoderOptions
from midwatch.detectors.multivariate.features import FeatureEncoder, FeatureMatrix
from midwatch.detectors.protocol import DegenerateFitError, Floats, Ints, Layout, Rows
lazy from midwatch.detectors.multivariate.clusters import (
    compute_principal_axes,
    compute_silhouettes,
    limit_to_one_thread,
)

CLUSTER_LOF, LSTM_AUTOENCODER = "cluster-lof", "lstm-autoencoder"
CLUSTER_COUNTS = range(2, 9)
MIN_SILHOUETTE = 0.25
MIN_SILHOUETTE_GAIN = 0.2
MAX_CLUSTER_FRACTION = 0.9
# Changing model discards the threshold's history, so the current one is kept within this margin.
HYSTERESIS = 0.03
PERMUTATION_COUNT = 200
SAMPLE_ROWS = 1000
_CLIP_DEVIATIONS = 5.0  # Values are clipped, so that outliers cannot dominate the statistics.


@dataclass(frozen=True)
class DetectorSelection:
    detector: str
    reason: str


@dataclass(frozen=True)
class Clustering:
    k: int
    silhouette: float
    reference_silhouette: float  # Of a uniform distribution with the same principal variances.
    largest_fraction: float  # The fraction of the rows in the largest cluster.
    labels: Ints

    @property
    def required_silhouette(self) -> float:
        return max(MIN_SILHOUETTE, self.reference_silhouette + MIN_SILHOUETTE_GAIN)

    @property
    def margin(self) -> float:
        """The amount by which the silhouette satisfies the rule; negative if it does not."""
        return (
            self.silhouette - self.required_silhouette
            if self.largest_fraction <= MAX_CLUSTER_FRACTION
            else -np.inf
        )


@dataclass(frozen=True)
class Profile:
    points: Floats  # A sample of the rows, standardised, on their principal axes.
    variance_fractions: Floats  # For each axis.
    clusterings: list[Clustering]
    median_run_length: int | None  # Rows between gaps; None if there are no gaps.

    @property
    def best_clustering(self) -> Clustering | None:
        return max(self.clusterings, key=lambda clustering: clustering.margin, default=None)

    def select_detector(self, current: str | None = None) -> DetectorSelection:
        window, best = AutoencoderOptions.model_fields["window"].default, self.best_clustering
        if self.median_run_length is not None and self.median_run_length < window:
            description = f"gap-free runs have about {self.median_run_length} rows"
            return DetectorSelection(
                CLUSTER_LOF, f"{description}, fewer than the autoencoder's {window}"
            )
        if best is None or best.margin == -np.inf:
            return DetectorSelection(
                LSTM_AUTOENCODER, f"no clusters: over {MAX_CLUSTER_FRACTION:.0%} of rows lie in one"
            )
        clustered = best.margin >= {CLUSTER_LOF: -HYSTERESIS, LSTM_AUTOENCODER: HYSTERESIS}.get(
            current or "", 0
        )
        statistics = (
            f"silhouette {best.silhouette:.2f} at k = {best.k}, where uniform data has "
            f"{best.reference_silhouette:.2f} and {best.required_silhouette:.2f} is needed"
        )
        if clustered != (best.margin >= 0):
            return DetectorSelection(current or "", f"kept, being near the cut-off: {statistics}")
        if clustered:
            return DetectorSelection(CLUSTER_LOF, f"separate clusters: {statistics}")
        return DetectorSelection(LSTM_AUTOENCODER, f"weak clusters: {statistics}")


@dataclass(frozen=True)
class EnergyDistance:
    """The energy distance between two samples, and its values under random permutations."""

    distance: float
    permuted_distances: Floats

    @property
    def p_value(self) -> float:
        exceedance_count = np.count_nonzero(self.permuted_distances >= self.distance - 1e-9)
        return float(exceedance_count + 1) / (len(self.permuted_distances) + 1)


def select_detector(rows: Rows, layout: Layout, current: str | None = None) -> DetectorSelection:
    """Select the model for `rows`. `current` names the active one, if any."""
    try:
        encoded = FeatureEncoder.fit(rows, layout)
        return compute_profile(encoded.encoder, encoded.matrix).select_detector(current)
    except DegenerateFitError as error:
        return DetectorSelection(current or CLUSTER_LOF, f"too little data to tell: {error}")


def sample_rows(encoder: FeatureEncoder, matrix: FeatureMatrix) -> Floats:
    """Return the monitored features of up to `SAMPLE_ROWS` rows, spread evenly over `matrix`."""
    sampled = matrix.values[sample_indices(len(matrix), SAMPLE_ROWS)][:, encoder.monitored]
    return sampled.clip(-_CLIP_DEVIATIONS, _CLIP_DEVIATIONS).astype(np.float64)


def compute_profile(encoder: FeatureEncoder, matrix: FeatureMatrix) -> Profile:
    values = sample_rows(encoder, matrix)
    with limit_to_one_thread():
        pca = compute_principal_axes(values)
        points = (values - pca.mean) @ pca.axes.T
        uniform = np.random.default_rng(0).uniform(-1, 1, points.shape) * points.std(axis=0)
        distinct_count = len(np.unique(values, axis=0))
        counts = [k for k in CLUSTER_COUNTS if k <= distinct_count]
        actual = compute_silhouettes(points, counts)
        references = compute_silhouettes(uniform, counts)
        clusterings = [
            Clustering(
                k,
                silhouette=result.silhouette,
                reference_silhouette=reference.silhouette,
                largest_fraction=np.bincount(result.labels).max() / len(points),
                labels=result.labels,
            )
            for k, result, reference in zip(counts, actual, references, strict=True)
        ]
    median_run_length = (
        compute_median_run_length(matrix.after_gap) if matrix.after_gap[1:].any() else None
    )
    return Profile(points, pca.variance_fractions, clusterings, median_run_length)


def compute_energy_distance(first: Floats, second: Floats) -> EnergyDistance:
    """Return twice the mean distance between the samples, minus the mean distance within each."""
    distances = pairwise_distances(np.concatenate([first, second]))
    signed_weights = np.repeat([1 / len(first), -1 / len(second)], [len(first), len(second)])
    permutations = np.random.default_rng(0).permuted(
        np.tile(signed_weights, (PERMUTATION_COUNT, 1)), axis=1
    )
    permutations = np.vstack([signed_weights, permutations])
    energies = -np.einsum("ij,ij->i", permutations @ distances, permutations)
    return EnergyDistance(max(0.0, float(energies[0])), energies[1:])
