"""Finds, for each series, the series of other columns that predict its changes."""

from typing import NamedTuple

import numpy as np

from midwatch.detectors.protocol import Bools, Floats, Ints
from midwatch.detectors.trends.accumulator import STATISTIC_COUNT

RELATION_COUNT = 2  # The best relation, and the best that shares no column with it.
_MIN_EXPLAINED_VARIANCE = 0.75
_MIN_SECOND_PREDICTOR_GAIN = 0.6  # The fraction of the remaining variance that it explains.
_MIN_INDEPENDENT_VARIANCE = 0.02  # Of the second predictor, given the first.
# Of two equally good predictors, a redundant sensor stays valid over the wider range.
_MAX_GAIN_ERROR = 0.1
_MIN_OVERLAP = 0.8  # The fraction of a series' changes for which its predictor has one too.


class Relations(NamedTuple):
    """Arrays of relation by series by predictor. An unused predictor is the series itself."""

    predictors: Ints
    coefficients: Floats  # 0 for an unused predictor.


def fit_relations(changes: Floats, series: Ints, can_predict: Bools) -> Relations:
    """Fit `changes`, an array of series by day, by forward selection of up to two predictors."""
    columns, statistics = np.divmod(series, STATISTIC_COUNT)
    is_valid = ~np.isnan(changes)
    counts = is_valid.sum(axis=1)
    filled = np.where(is_valid, changes, 0)
    centred = (filled - (filled.sum(axis=1) / np.maximum(counts, 1))[:, None]) * is_valid
    norms = np.sqrt((centred**2).sum(axis=1))
    norms[norms == 0] = 1
    normalized, presence = centred / norms[:, None], is_valid.astype(np.float32)
    correlation = normalized @ normalized.T
    is_allowed = can_predict & (columns[:, None] != columns)
    is_allowed &= presence @ presence.T >= _MIN_OVERLAP * counts[:, None]
    slopes = correlation * norms[:, None] / norms
    is_redundant = (statistics[:, None] == statistics) & (np.abs(slopes - 1) < _MAX_GAIN_ERROR)
    costs = (1 - correlation**2 + _MIN_INDEPENDENT_VARIANCE) / (1 + is_redundant)
    own = np.arange(len(columns))
    predictors = np.empty((RELATION_COUNT, len(own), 2), np.int64)
    coefficients = np.empty(predictors.shape)
    for relation in range(RELATION_COUNT):
        first = np.argmin(np.where(is_allowed, costs, np.inf), axis=1)
        first_correlation = correlation[own, first] * is_allowed[own, first]
        between = correlation[first]
        independent = np.maximum(1 - between**2, _MIN_INDEPENDENT_VARIANCE)
        partial = correlation - first_correlation[:, None] * between
        gains = partial**2 / independent * (is_allowed & (independent > _MIN_INDEPENDENT_VARIANCE))
        second = np.argmax(gains, axis=1)
        gain = gains[own, second]
        has_second = gain > _MIN_SECOND_PREDICTOR_GAIN * np.abs(1 - first_correlation**2)
        second_weight = has_second * partial[own, second] / independent[own, second]
        weights = np.column_stack(
            [first_correlation - second_weight * between[own, second], second_weight]
        )
        weights[first_correlation**2 + gain * has_second < _MIN_EXPLAINED_VARIANCE] = 0
        chosen = np.where(weights != 0, np.column_stack([first, second]), own[:, None])
        predictors[relation] = chosen
        coefficients[relation] = weights * norms[:, None] / norms[chosen]
        is_allowed &= (columns[chosen[:, :1]] != columns) & (columns[chosen[:, 1:]] != columns)
    return Relations(predictors, coefficients)
