"""`cluster-lof`: for missions that operate in a few distinct regimes.

Rows are reduced by PCA. A row's score is 0.7 times its local outlier factor plus 0.3 times its
distance to the nearest K-means centroid, each divided by its error scale. From Alcarria et al.,
arXiv:2609.10017, for their Mission 2.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated

import numpy as np
from pydantic import Field

from midwatch.detectors.common.windows import sample_indices, split_into_blocks
from midwatch.detectors.multivariate import model
from midwatch.detectors.multivariate.clusters import (
    compute_principal_axes,
    count_axes_needed,
    fit_centroids,
    limit_to_one_thread,
)
from midwatch.detectors.multivariate.component_scores import (
    MIN_ERROR,
    SINGLE_ROW_QUANTILE,
    ComponentFit,
    ComponentScores,
    estimate_error_scale,
)
from midwatch.detectors.multivariate.features import FeatureEncoder, FeatureMatrix
from midwatch.detectors.options import Options, Search
from midwatch.detectors.protocol import (
    DEFAULT_WARMUP_ROWS,
    Arrays,
    FitResult,
    Float32Array,
    Floats,
    Ints,
    Layout,
    Model,
    Rows,
)
lazy from midwatch.detectors.multivariate.cluster_lof.lof import LocalOutlierFactor

type _LocalOutlierFactor = LocalOutlierFactor  # A dataclass would resolve the lazy import.

FLOOR = 2.5
WARMUP_ROWS = DEFAULT_WARMUP_ROWS
_MIN_NEIGHBOURS = 10
_PCA_ROWS = 32_768
_SAMPLE_ROWS = 8192  # For K-means, and for each feature's error scale.
_CLIP_DEVIATIONS = 30.0  # Values are clipped for PCA, so that one outlier cannot define an axis.
# A calibration score excludes the references within this fraction of the rows on either side.
_EXCLUSION_FRACTION = 0.05


class ClusterLofOptions(Options):
    variance: Annotated[float, Search(0.9, 0.95, 0.99)] = Field(0.95, gt=0, le=1)
    max_clusters: int = Field(10, ge=1, le=100)
    lof_weight: Annotated[float, Search(0.3, 0.7, 1.0)] = Field(0.7, ge=0, le=1)
    references: int = Field(262_144, ge=64, le=1_048_576)
    scale_quantile: float = Field(SINGLE_ROW_QUANTILE, ge=0.95, lt=1)
    relations: bool = True


OPTIONS = ClusterLofOptions


@dataclass(frozen=True)
class Projection:
    """The PCA projection from features to the space in which distances are computed."""

    mean: Floats
    axes: Floats  # Zero for inputs, so that an anomalous input does not raise the score.
    residual_mask: Floats  # 1 for each feature whose residual off the axes counts as a distance.

    def project_values(self, values: Float32Array) -> Float32Array:
        centred = values - self.mean
        points = centred @ self.axes.T
        # The norm of the residual becomes one more dimension.
        residual = np.einsum("ij,ij,j->i", centred, centred, self.residual_mask)
        residual -= np.einsum("ij,ij->i", points, points)
        return np.column_stack([points, np.sqrt(residual.clip(0))]).astype(np.float32)

    def restore_values(self, points: Float32Array) -> Float32Array:
        return (points[:, :-1] @ self.axes + self.mean).astype(np.float32)


@dataclass(frozen=True)
class ClusterLofCore:
    monitored: Float32Array
    projection: Projection
    lof: _LocalOutlierFactor
    centroids: Floats
    weights: Floats  # Of the outlier factor and the centroid distance, each over its error scale.
    error_scale: Float32Array  # For each feature: of its distance from the neighbours' mean.

    def score(self, matrix: FeatureMatrix, state: Arrays) -> ComponentScores:
        terms, expected = self.compute_terms(matrix.values)
        contributions = np.abs(matrix.values - expected) * (self.monitored / self.error_scale)
        return ComponentScores(
            terms @ self.weights,
            contributions,
            expected - self.error_scale,
            expected + self.error_scale,
        )

    def compute_terms(
        self, values: Float32Array, excluded: Ints | None = None
    ) -> tuple[Floats, Float32Array]:
        """Return each row's two score terms, and its neighbours' mean in feature space."""
        points = self.projection.project_values(values)
        result = self.lof.score(points, excluded)
        points64 = points.astype(np.float64)
        squares = (self.centroids**2).sum(axis=1) - 2 * points64 @ self.centroids.T
        distance = np.sqrt(
            (squares.min(axis=1) + np.einsum("ij,ij->i", points64, points64)).clip(0)
        )
        terms = np.column_stack([result.factor, distance])
        return terms, self.projection.restore_values(result.neighbour_means)

    def save(self) -> Arrays:
        return self.lof.save() | {
            "mean": self.projection.mean,
            "axes": self.projection.axes,
            "residual_mask": self.projection.residual_mask,
            "centroids": self.centroids,
            "weights": self.weights,
            "error_scale": self.error_scale,
        }


def compute_neighbour_count(row_count: int, dimensions: int) -> int:
    """Return the neighbourhood size for a search among all `row_count` rows."""
    return round(float(np.sqrt(row_count * dimensions)) / 4)


def fit(rows: Rows, layout: Layout, options: ClusterLofOptions) -> FitResult:
    with limit_to_one_thread():
        return model.fit(rows, layout, options.relations, partial(_fit_core, options))


def load(saved: Arrays, layout: Layout, options: ClusterLofOptions) -> Model:
    return model.load(saved, layout, _load_core)


def _fit_core(
    options: ClusterLofOptions, encoder: FeatureEncoder, matrix: FeatureMatrix
) -> ComponentFit[ClusterLofCore]:
    reference_rows = sample_indices(len(matrix), options.references)
    draft, sampled = (
        _fit_unscaled_core(options, encoder, matrix, reference_rows),
        sample_indices(len(matrix), _SAMPLE_ROWS),
    )
    exclusion_rows = _EXCLUSION_FRACTION * len(matrix)
    terms, errors = np.empty((len(matrix), 2)), []
    for block in split_into_blocks(len(matrix)):
        row_indices = np.arange(len(matrix))[block]
        excluded = np.searchsorted(
            reference_rows, row_indices[:, None] + [-exclusion_rows, exclusion_rows]
        )
        terms[block], expected = draft.compute_terms(matrix.values[block], excluded)
        error = np.where(matrix.known[block], np.abs(matrix.values[block] - expected), np.nan)
        errors.append(error[np.isin(row_indices, sampled)])
    term_scales = np.maximum(estimate_error_scale(terms, options.scale_quantile), [1, MIN_ERROR])
    weights = np.array([options.lof_weight, 1 - options.lof_weight]) / term_scales
    error_scale = estimate_error_scale(np.concatenate(errors)) + np.float32(MIN_ERROR)
    return ComponentFit(replace(draft, weights=weights, error_scale=error_scale), terms @ weights)


def _fit_unscaled_core(
    options: ClusterLofOptions, encoder: FeatureEncoder, matrix: FeatureMatrix, reference_rows: Ints
) -> ClusterLofCore:
    """Fit the model with `reference_rows` as references, leaving its scales empty."""
    projection = _fit_projection(options, encoder, matrix)
    references = np.concatenate(
        [
            projection.project_values(matrix.values[reference_rows[block]])
            for block in split_into_blocks(len(reference_rows))
        ]
    )
    # Scaling the count by the sampled fraction keeps the neighbourhoods the same size in space.
    count = (
        compute_neighbour_count(len(matrix), len(projection.axes))
        * len(reference_rows)
        / len(matrix)
    )
    count = min(max(round(count), _MIN_NEIGHBOURS), len(reference_rows) // 2)
    return ClusterLofCore(
        encoder.monitored.astype(np.float32),
        projection,
        LocalOutlierFactor.fit(references, count, MIN_ERROR),
        fit_centroids(
            references[sample_indices(len(reference_rows), _SAMPLE_ROWS)], options.max_clusters
        ),
        np.empty(0),
        np.empty(0, np.float32),
    )


def _fit_projection(
    options: ClusterLofOptions, encoder: FeatureEncoder, matrix: FeatureMatrix
) -> Projection:
    sample = matrix.values[sample_indices(len(matrix), _PCA_ROWS)]
    sample.clip(-_CLIP_DEVIATIONS, _CLIP_DEVIATIONS, out=sample)
    sample *= encoder.monitored
    pca = compute_principal_axes(sample)
    axis_count = count_axes_needed(pca.variance_fractions, options.variance)
    residual_mask = (encoder.monitored & options.relations).astype(np.float64)
    return Projection(pca.mean, pca.axes[:axis_count] * encoder.monitored, residual_mask)


def _load_core(encoder: FeatureEncoder, saved: Arrays) -> ClusterLofCore:
    return ClusterLofCore(
        encoder.monitored.astype(np.float32),
        Projection(saved["mean"], saved["axes"], saved["residual_mask"]),
        LocalOutlierFactor.load(saved),
        saved["centroids"],
        saved["weights"],
        saved["error_scale"],
    )
