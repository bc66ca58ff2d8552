"""The model shared by `lstm-autoencoder` and `cluster-lof`: encoding, scoring and attribution.

Each detector supplies a `Core`, which is the paper's model. Unless `relations` is off, linear
relations between channels are scored too, and each row takes the higher of the two scores.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from midwatch.detectors.multivariate.component_scores import ComponentFit, ComponentScores
from midwatch.detectors.multivariate.features import FeatureEncoder, FeatureMatrix
from midwatch.detectors.multivariate.relations import Relations
from midwatch.detectors.protocol import (
    Arrays,
    Bools,
    ChangeType,
    FitResult,
    Layout,
    Rows,
    Scores,
)


class Core(Protocol):
    def score(self, matrix: FeatureMatrix, state: Arrays) -> ComponentScores: ...

    def save(self) -> Arrays: ...


@dataclass(frozen=True)
class MultivariateModel:
    column_count: int
    encoder: FeatureEncoder
    core: Core
    relations: Relations | None

    def score(self, rows: Rows, state: Arrays) -> Scores:
        matrix = self.encoder.encode(rows, state)
        scores = self.core.score(matrix, state)
        change = np.full(rows.values.shape, ChangeType.PATTERN, np.int8)
        if self.relations is not None:
            relation_scores = self.relations.score(matrix, state)
            broken = relation_scores.total > np.where(np.isnan(scores.total), 0, scores.total)
            if broken.any():
                # Both sides of a broken relation have similar errors; the core's scores rank them.
                relation_scores.contributions[:] *= 1 + scores.contributions
                scores.copy_rows_from(relation_scores, broken)
                change[broken] = ChangeType.RELATION
        return Scores(
            np.where(_has_monitored_value(matrix, self.encoder), scores.total, np.nan),
            self.encoder.reduce_to_columns(scores.contributions * matrix.known, self.column_count),
            self.encoder.decode_values(scores.low, self.column_count),
            self.encoder.decode_values(scores.high, self.column_count),
            change,
        )

    def save(self) -> Arrays:
        relation_arrays = self.relations.save() if self.relations else {}
        return (
            _add_prefix(self.encoder.save(), "features_")
            | _add_prefix(self.core.save(), "core_")
            | _add_prefix(relation_arrays, "relations_")
        )


def fit(
    rows: Rows,
    layout: Layout,
    with_relations: bool,
    fit_core: Callable[[FeatureEncoder, FeatureMatrix], ComponentFit[Core]],
) -> FitResult:
    encoded = FeatureEncoder.fit(rows, layout)
    encoder, matrix = encoded.encoder, encoded.matrix
    core_fit = fit_core(encoder, matrix)
    relations, calibration = None, core_fit.calibration
    if with_relations and (relations_fit := Relations.fit(encoder, matrix)):
        relations = relations_fit.component
        is_higher = relations_fit.calibration > np.nan_to_num(calibration)
        calibration = np.where(is_higher, relations_fit.calibration, calibration)
    calibration[~_has_monitored_value(matrix, encoder)] = np.nan
    model = MultivariateModel(len(layout), encoder, core_fit.component, relations)
    return FitResult(model, calibration)


def load(
    saved: Arrays, layout: Layout, load_core: Callable[[FeatureEncoder, Arrays], Core]
) -> MultivariateModel:
    encoder = FeatureEncoder.load(_select_prefix(saved, "features_"))
    core = load_core(encoder, _select_prefix(saved, "core_"))
    relation_arrays = _select_prefix(saved, "relations_")
    relations = Relations.load(encoder, relation_arrays) if relation_arrays else None
    return MultivariateModel(len(layout), encoder, core, relations)


def _add_prefix(arrays: Arrays, prefix: str) -> Arrays:
    return {prefix + key: array for key, array in arrays.items()}


def _select_prefix(saved: Arrays, prefix: str) -> Arrays:
    # Contiguous and writable, as in the fit: Numba recompiles its kernels for read-only arrays.
    return {
        key.removeprefix(prefix): np.require(array, None, ["C", "A", "W"])
        for key, array in saved.items()
        if key.startswith(prefix)
    }


def _has_monitored_value(matrix: FeatureMatrix, encoder: FeatureEncoder) -> Bools:
    return np.asarray((matrix.known & encoder.monitored).any(axis=1))
