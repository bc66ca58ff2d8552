"""Scores the latest change of each series against its own earlier changes over the same lag.

The median of the earlier changes is the series' ageing, and their spread includes every cycle that
it has been through. The changes of the last `lag` days are left out, so a fault does not raise its
own threshold. There are three models: the series alone, and its residuals from two relations.
"""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from midwatch.detectors.common.jit import lazy_jit
from midwatch.detectors.protocol import Bools, Floats, Ints
from midwatch.detectors.trends.accumulator import STATISTIC_COUNT
from midwatch.detectors.trends.relations import fit_relations
from midwatch.detectors.trends.series import SeriesSelection, compute_min_changes
from midwatch.detectors.trends.table import SMOOTHING_ROWS, DailyTable, compute_quantile

# In days. Each series has one more lag, the period of its own cycle, at which that cycle cancels.
LAGS = np.array([7, 14, 28, 56, 112])
PERIODIC = len(LAGS)  # The index of that lag.
ALONE, BEST_RELATION, SECOND_RELATION = range(3)  # The indices of the models.
WINDOW_DAYS = 800  # Two years, so that one can be compared with the other.
_MAX_CHANGES = 96  # Per lag. They are evenly spaced, and neighbouring days add little.
_MIN_CHANGES = 7
_MIN_PERIOD, _MAX_PERIOD = 10, 380
_MIN_PERIODIC_CORRELATION = 0.7
_SPREAD_QUANTILE = 0.95
_SPREAD_FACTOR = 2.0  # Four standard deviations of a normal distribution.
# A cycle that is longer than the history makes the changes drift, by this many spreads per
# duration of the history.
_EXTRAPOLATION_FACTOR = 3.0
_NOISE_FACTOR = 3.5  # Of the median second difference: six standard deviations of a change.
# This many days of changes understate their spread, or a relation's errors, by about half.
_SMALL_SAMPLE_DAYS = 12
_RELATION_TOLERANCE = 0.1  # Of the predicted change: a relation is only approximately linear.


class Exclusion(msgspec.Struct, frozen=True):
    """An interval in which a series was changing. No baseline is compared across it."""

    series: int
    first_day: int
    last_day: int
    is_nominal: bool  # The change reverted, so it is part of the series' ordinary variation.

    def select_rows(self, series: Ints, day: int) -> Bools:
        """A new level is the baseline of every statistic of its column."""
        is_new_level = self.last_day <= day + SMOOTHING_ROWS and not self.is_nominal
        width = STATISTIC_COUNT if is_new_level else 1
        rows: Bools = series // width == self.series // width
        return rows


class Scores(NamedTuple):
    """Arrays of model by lag by series. NaN where the history is too short."""

    score: Floats  # Signed. A magnitude above 1 is significant.
    threshold: Floats


class Baseline(msgspec.Struct):
    fit_day: int
    series: Ints
    is_monitored: Bools
    quantity: Ints
    weekly_spread: Floats  # Of the changes over the shortest lag.
    noise_floor: Floats  # The lowest threshold of each series alone.
    period: Ints  # 0 if the series has no cycle.
    predictors: Ints  # Model by series by predictor. An index into `series`.
    coefficients: Floats
    ageing: Floats  # Model by lag by series: the typical change.
    threshold: Floats
    valid_from: Ints  # The earliest day with which each series may be compared.

    def apply_exclusion(self, exclusion: Exclusion, day: int) -> None:
        """Stop comparing across `exclusion`, and stop predicting from its column."""
        in_column = self.series // STATISTIC_COUNT == exclusion.series // STATISTIC_COUNT
        rows = exclusion.select_rows(self.series, day)
        is_open = self.valid_from > day + SMOOTHING_ROWS
        self.valid_from[rows & (~is_open | (self.series == exclusion.series))] = exclusion.last_day
        models, indices = np.nonzero(
            (in_column[self.predictors] & (self.coefficients != 0)).any(-1)
        )
        self.threshold[models, :, indices] = np.nan

    def score_day(self, table: DailyTable, day: int) -> Scores:
        days = np.empty((len(LAGS) + 2, len(self.series)), np.int64)
        days[0], days[1:-1], days[-1] = day, day - LAGS[:, None], day - self.period
        values = table.read_smoothed(days, self.series)
        values[days < self.valid_from] = np.nan
        scores = Scores(np.full(self.ageing.shape, np.nan), self.threshold.copy())
        _score_changes(
            values[0] - values[1:], self.predictors, self.coefficients, self.ageing, *scores
        )
        return scores


@lazy_jit
def _score_changes(
    changes: Floats,
    predictors: Ints,
    coefficients: Floats,
    ageing: Floats,
    score: Floats,
    threshold: Floats,
) -> None:
    """Fill `score`, and add to `threshold` the tolerance of each relation."""
    for model, lag, series in np.ndindex(score.shape):
        predicted = 0.0
        for term in range(predictors.shape[2]):
            predictor = predictors[model, series, term]
            predicted += coefficients[model, series, term] * changes[lag, predictor]
        residual, typical = changes[lag, series] - predicted, ageing[model, lag, series]
        # Ageing that slows or stops is not a fault.
        expected = np.minimum(np.maximum(residual, np.minimum(typical, 0)), np.maximum(typical, 0))
        threshold[model, lag, series] += _RELATION_TOLERANCE * abs(predicted)
        score[model, lag, series] = (residual - expected) / threshold[model, lag, series]


def fit_baseline(
    table: DailyTable, day: int, selection: SeriesSelection, exclusions: Sequence[Exclusion]
) -> Baseline:
    series, columns = selection.series, selection.series // STATISTIC_COUNT
    days = np.arange(table.list_days(day - WINDOW_DAYS, day)[0], day + 1)
    smoothed = np.ascontiguousarray(table.read_smoothed(days, series).T)
    # A change is valid if both of its days are in the same segment. NaN equals no segment.
    segments = np.zeros(smoothed.shape)
    valid_from = np.full(len(series), days[0], np.int64)
    can_predict = np.ones(len(series), bool)
    for exclusion in exclusions:
        if exclusion.first_day <= day and exclusion.last_day > days[0]:
            in_column = columns == exclusion.series // STATISTIC_COUNT
            can_predict[in_column] &= exclusion.last_day <= day - LAGS[1]
            rows = exclusion.select_rows(series, day)
            valid_from[rows] = np.maximum(valid_from[rows], exclusion.last_day)
            if not exclusion.is_nominal:
                is_after = np.where(days >= exclusion.last_day, 1, np.nan)
                segments[rows] += np.where(days <= exclusion.first_day, 0, is_after)

    def sample_changes(lag: int) -> tuple[Floats, int]:
        """Return an array of series by day, and the number of days between its entries."""
        ends, stride = _space_evenly(lag, len(days) - lag)
        is_valid = segments[:, ends] == segments[:, ends - lag]
        return np.where(is_valid, smoothed[:, ends] - smoothed[:, ends - lag], np.nan), stride

    samples = [sample_changes(lag) for lag in LAGS.tolist() if len(days) >= 2 * lag + _MIN_CHANGES]
    # The latest changes may be those of a fault that is not yet significant.
    weekly, weekly_stride = samples[0]
    fitted_count = max(weekly.shape[1] - int(LAGS[0]) // weekly_stride, _MIN_CHANGES)
    relations = fit_relations(weekly[:, -fitted_count:], series, can_predict)
    own = np.arange(len(series)).repeat(2).reshape(1, -1, 2)
    predictors = np.concatenate([own, relations.predictors])
    coefficients = np.concatenate([np.zeros(own.shape), relations.coefficients])
    has_model = (coefficients != 0).any(axis=-1)
    has_model[ALONE] = True
    models, rows = np.nonzero(has_model)

    def compute_residuals(values: Floats) -> Floats:
        terms = values[predictors[models, rows]] * coefficients[models, rows, :, None]
        residuals: Floats = values[rows] - terms[:, 0] - terms[:, 1]
        return residuals

    ageing, threshold = np.full((2, len(predictors), len(LAGS) + 1, len(series)), np.nan)
    for index, (changes, stride) in enumerate(samples):
        ageing[models, index, rows], threshold[models, index, rows] = _calibrate_threshold(
            compute_residuals(changes), LAGS[index], stride
        )
    threshold *= 1 + (_SMALL_SAMPLE_DAYS / (len(days) - 2 * LAGS[0])) ** 2
    # The smoothed values of the last two weeks are left out, as those of a short lag are.
    period = _find_periods(np.where(np.isnan(segments), np.nan, smoothed)[:, : -LAGS[1]])
    if len(periodic := np.flatnonzero(period)):
        ends, stride = _space_evenly(_MIN_PERIOD, len(days) - LAGS[2])
        row_index, starts = periodic[:, None], ends - period[periodic, None]
        is_valid = (starts >= 0) & (segments[row_index, ends] == segments[row_index, starts])
        changes = np.where(
            is_valid, smoothed[row_index, ends] - smoothed[row_index, starts], np.nan
        )
        ageing[ALONE, PERIODIC, periodic], threshold[ALONE, PERIODIC, periodic] = (
            _calibrate_threshold(changes, period[periodic], stride)
        )
    sampled_days = days[_space_evenly(0, len(days) - LAGS[0])[0]]
    noise = np.zeros(has_model.shape)
    noise[models, rows] = compute_quantile(
        np.abs(compute_residuals(_read_second_differences(table, sampled_days, series))), 0.5
    )
    min_change = compute_min_changes(table, sampled_days, selection)
    floor = np.fmax(_NOISE_FACTOR * noise, min_change)
    threshold[:, :PERIODIC] = np.maximum(threshold[:, :PERIODIC], floor[:, None])
    # A cycle's curvature counts as noise, but cancels at its period.
    threshold[:, PERIODIC] = np.maximum(threshold[:, PERIODIC], min_change)
    # Where the cycle is the main variation, other lags would mistake part of it for a change.
    is_periodic = threshold[ALONE, PERIODIC] < threshold[ALONE, 0] / 2
    threshold[ALONE, 1:PERIODIC, is_periodic] = np.nan
    return Baseline(
        fit_day=day,
        series=series,
        is_monitored=selection.is_monitored,
        quantity=selection.quantity,
        weekly_spread=_measure_spread(weekly)[1],
        noise_floor=floor[ALONE],
        period=period,
        predictors=predictors,
        coefficients=coefficients,
        ageing=ageing,
        threshold=threshold,
        valid_from=valid_from,
    )


def has_enough_history(table: DailyTable, day: int) -> bool:
    days = table.list_days(day - WINDOW_DAYS, day)
    return bool(len(days) and day - days[0] >= 2 * LAGS[0] + _MIN_CHANGES)


def _read_second_differences(table: DailyTable, days: Ints, series: Ints) -> Floats:
    """Return an array of series by day. The step is two days, since adjacent rows overlap."""
    first, middle, last = (table.read_raw(days - lag, series) for lag in (4, 2, 0))
    differences: Floats = (first - 2 * middle + last).T
    return differences


def _space_evenly(start: int, end: int) -> tuple[Ints, int]:
    """Return up to _MAX_CHANGES indices, descending from `end - 1`, and their stride."""
    stride = max(-(-(end - start) // _MAX_CHANGES), 1)
    stride += stride == 7  # A weekly schedule must be sampled on all of its days.
    return np.arange(end - 1, start - 1, -stride), stride


def _measure_spread(changes: Floats) -> tuple[Floats, Floats]:
    """Return the median of each row of `changes`, and a high quantile of the distance from it."""
    median = compute_quantile(changes, 0.5)
    return median, compute_quantile(np.abs(changes - median[:, None]), _SPREAD_QUANTILE)


def _calibrate_threshold(changes: Floats, lag: int | Ints, stride: int) -> tuple[Floats, Floats]:
    """Return the ageing and the threshold of each row of `changes`."""
    ageing, spread = _measure_spread(changes)
    counts = np.count_nonzero(~np.isnan(changes), axis=1)
    duration = np.where(counts >= _MIN_CHANGES, counts * stride, np.nan)
    duration[duration < lag / 2] = np.nan
    return ageing, spread * (_SPREAD_FACTOR + _EXTRAPOLATION_FACTOR * lag / duration)


def _find_periods(smoothed: Floats) -> Ints:
    """Return the lag at which each series' weekly changes repeat best, or 0 if they do not."""
    changes = smoothed[:, LAGS[0] :] - smoothed[:, : -LAGS[0]]
    max_period = min(_MAX_PERIOD, 2 * changes.shape[1] // 3)
    if max_period < 2 * _MIN_PERIOD:
        return np.zeros(len(smoothed), np.int64)
    centred = np.nan_to_num(changes - compute_quantile(changes, 0.5)[:, None])
    size = 1 << (changes.shape[1] + max_period).bit_length()
    spectrum = np.fft.rfft(centred, size)
    products = np.fft.irfft(spectrum.real**2 + spectrum.imag**2, size)[:, 1 : max_period + 1]
    energy, lags = np.cumsum(centred**2, axis=1), np.arange(1, max_period + 1)
    overlap_energy = energy[:, -1 - lags] + energy[:, -1:] - energy[:, lags - 1]
    # Without energy in the overlap, `products` holds only the FFT's rounding error.
    correlation = 2 * products / np.where(overlap_energy > 0, overlap_energy, np.inf)
    # A smooth series is correlated at every short lag. A cycle is anticorrelated first.
    correlation *= (np.minimum.accumulate(correlation, axis=1) < 0) & (lags >= _MIN_PERIOD)
    period = lags[np.argmax(correlation, axis=1)]
    is_cycle = (correlation.max(axis=1) >= _MIN_PERIODIC_CORRELATION) & (period < max_period)
    return np.where(is_cycle, period, 0)
