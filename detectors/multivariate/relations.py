"""Linear relations between channels, such as a wheel's current and its speed.

The paper's models detect these poorly: PCA discards the directions in which a tight relation
breaks, and 16 latent values cannot represent a window of a hundred channels precisely enough.
So each channel is also predicted by linear regression on the few others that best explain it.
"""

from dataclasses import dataclass

import numpy as np

from midwatch.detectors.common.windows import sample_indices, slide_windows, split_into_blocks
from midwatch.detectors.multivariate.component_scores import (
    MIN_ERROR,
    SINGLE_ROW_QUANTILE,
    ComponentFit,
    ComponentScores,
    estimate_error_scale,
)
from midwatch.detectors.multivariate.features import INDICATOR, FeatureEncoder, FeatureMatrix
from midwatch.detectors.protocol import Arrays, Float32Array, Floats, Ints

PREDICTOR_COUNT = 3
# An error must last this many rows: channels that switch together may be sampled a cell apart.
PERSISTENCE_ROWS = 3
# The fraction of a target's variance that its predictors must explain on held-out rows.
_MIN_EXPLAINED_VARIANCE = 0.75
# The fraction of the remaining variance that each added predictor must remove.
_MIN_GAIN = 0.15
_SAMPLE_ROWS = 8192
_CLIP_DEVIATIONS = 8.0  # Values are clipped for fitting, so that outliers cannot dominate.


@dataclass(frozen=True)
class Relations:
    encoder: FeatureEncoder
    target: Ints  # The features that are predicted. The other arrays have an entry for each.
    predictors: Ints  # `PREDICTOR_COUNT` features; an unused one repeats the first with weight 0.
    weights: Float32Array
    offset: Float32Array
    error_scale: Float32Array

    @staticmethod
    def fit(encoder: FeatureEncoder, matrix: FeatureMatrix) -> ComponentFit[Relations] | None:
        """Fit the relations that pass two-fold cross-validation, or return None if none does.

        The folds are the two halves in time, which exposes a relation that drifts or is spurious.
        The calibration scores are those of the held-out fold.
        """
        target = np.flatnonzero(encoder.monitored & (encoder.form < INDICATOR))
        halves = matrix[: len(matrix) // 2], matrix[len(matrix) // 2 :]
        errors = np.empty((len(matrix), len(target)), np.float16)
        fold_errors = np.split(errors, [len(halves[0])])
        for test_fold, training_fold, out in zip(halves, halves[::-1], fold_errors, strict=True):
            relations, state = _fit_regression(encoder, training_fold, target), Arrays()
            for block in split_into_blocks(len(test_fold)):
                out[block] = relations._compute_errors(test_fold[block], state)[0].clip(max=100)
        full_fit = _fit_regression(encoder, matrix, target)
        sample = errors[sample_indices(len(errors), _SAMPLE_ROWS)].astype(np.float32)
        error_counts = np.count_nonzero(~np.isnan(sample), axis=0)
        unexplained = np.nansum(sample.clip(max=2) ** 2, axis=0) / np.maximum(error_counts, 1)
        is_supported = full_fit.weights.any(axis=1) & (error_counts >= len(sample) / 4)
        kept = np.flatnonzero(is_supported & (unexplained <= 1 - _MIN_EXPLAINED_VARIANCE))
        if not len(kept):
            return None
        error_scale = estimate_error_scale(sample[:, kept], SINGLE_ROW_QUANTILE)
        error_scale += np.float32(MIN_ERROR)
        scores = [
            np.fmax.reduce(errors[block, kept] / error_scale, axis=1)
            for block in split_into_blocks(len(errors))
        ]
        relations = Relations(
            encoder,
            target=full_fit.target[kept],
            predictors=full_fit.predictors[kept],
            weights=full_fit.weights[kept],
            offset=full_fit.offset[kept],
            error_scale=error_scale,
        )
        return ComponentFit(relations, np.concatenate(scores).astype(np.float64))

    def score(self, matrix: FeatureMatrix, state: Arrays) -> ComponentScores:
        errors, predicted = self._compute_errors(matrix, state)
        errors /= self.error_scale
        contributions = np.zeros(matrix.values.shape, np.float32)
        contributions[:, self.target] = np.fmax(errors, 0)
        low, high = np.full_like(contributions, np.nan), np.full_like(contributions, np.nan)
        low[:, self.target] = predicted - self.error_scale
        high[:, self.target] = predicted + self.error_scale
        return ComponentScores(
            np.fmax.reduce(errors, axis=1).astype(np.float64), contributions, low, high
        )

    def save(self) -> Arrays:
        return {
            "target": self.target,
            "predictors": self.predictors,
            "weights": self.weights,
            "offset": self.offset,
            "error_scale": self.error_scale,
        }

    @staticmethod
    def load(encoder: FeatureEncoder, saved: Arrays) -> Relations:
        return Relations(
            encoder,
            target=saved["target"],
            predictors=saved["predictors"],
            weights=saved["weights"],
            offset=saved["offset"],
            error_scale=saved["error_scale"],
        )

    def _compute_errors(
        self, matrix: FeatureMatrix, state: Arrays
    ) -> tuple[Float32Array, Float32Array]:
        """Return the minimum error over `PERSISTENCE_ROWS` rows, and each row's prediction."""
        values = np.where(matrix.known, matrix.values, np.float32(np.nan))
        # A predictor that is out of range is ignored, so its fault is not attributed to targets.
        in_range_values = np.where(self.encoder.is_in_range(values), values, np.float32(np.nan))
        predicted = self.offset + sum(
            in_range_values.take(predictor, axis=1) * weight
            for predictor, weight in zip(self.predictors.T, self.weights.T, strict=True)
        )
        errors = np.abs(values.take(self.target, axis=1) - predicted)
        recent = slide_windows(errors, matrix.after_gap, PERSISTENCE_ROWS, state, "relations")
        for lag in range(PERSISTENCE_ROWS - 1):
            np.minimum(errors, recent.values[lag : lag + len(errors)], out=errors)
        errors[~recent.complete] = np.nan
        return errors, predicted


def _fit_regression(encoder: FeatureEncoder, matrix: FeatureMatrix, target: Ints) -> Relations:
    """Forward selection and least squares, for all targets at once."""
    sample = matrix.values[sample_indices(len(matrix), _SAMPLE_ROWS)]
    sample = sample.clip(-_CLIP_DEVIATIONS, _CLIP_DEVIATIONS)
    mean = sample.mean(axis=0, dtype=np.float64)
    covariance = (sample - mean).T @ (sample - mean) / len(sample)
    index = np.arange(len(target))
    # For each target, after regressing out its predictors so far: every feature's residual
    # variance, and that feature's residual covariance with the target.
    variance = np.tile(covariance.diagonal(), (len(target), 1))
    cross_covariance = covariance[target]
    is_other_column = encoder.column != encoder.column[target, None]
    predictors = np.zeros((len(target), PREDICTOR_COUNT), np.int64)
    used = np.zeros(predictors.shape, bool)
    components: list[Floats] = []
    for slot in range(PREDICTOR_COUNT):
        gain = np.where(
            is_other_column & (variance > 0.01), cross_covariance**2 / np.maximum(variance, 0.01), 0
        )
        best = gain.argmax(axis=1)
        min_gain = np.maximum(_MIN_GAIN * variance[index, target], MIN_ERROR**2 / 4)
        used[:, slot] = gain[index, best] > min_gain
        predictors[:, slot] = np.where(used[:, slot] | (slot == 0), best, predictors[:, 0])
        component = covariance[best] - sum(
            earlier * earlier[index, best, None] for earlier in components
        )
        component *= (used[:, slot] / np.sqrt(np.maximum(variance[index, best], 0.01)))[:, None]
        cross_covariance = cross_covariance - component * component[index, target, None]
        variance = variance - component**2
        components.append(component)
    pair_used = used[:, :, None] & used[:, None, :]
    predictor_covariance = np.where(
        pair_used, covariance[predictors[:, :, None], predictors[:, None]], np.eye(PREDICTOR_COUNT)
    )
    weights = np.linalg.solve(
        predictor_covariance, (used * covariance[target[:, None], predictors])[..., None]
    )
    offset = mean[target] - (weights[..., 0] * mean[predictors]).sum(axis=1)
    return Relations(
        encoder,
        target,
        predictors,
        weights=weights[..., 0].astype(np.float32),
        offset=offset.astype(np.float32),
        error_scale=np.ones(len(target), np.float32),
    )
