"""Finds and follows the changes of one source, a day at a time."""

from collections.abc import Iterator
from typing import NamedTuple

import msgspec
import numpy as np

from midwatch.detectors.protocol import Floats, Ints
from midwatch.detectors.trends.accumulator import STATISTIC_COUNT, DailyAccumulator
from midwatch.detectors.trends.baseline import (
    ALONE,
    BEST_RELATION,
    LAGS,
    PERIODIC,
    SECOND_RELATION,
    WINDOW_DAYS,
    Baseline,
    Exclusion,
    Scores,
    fit_baseline,
    has_enough_history,
)
from midwatch.detectors.trends.change import Change
from midwatch.detectors.trends.series import ColumnTraits, select_series
from midwatch.detectors.trends.table import SMOOTHING_ROWS, DailyTable

# Relations are sought within blocks of consecutive columns, so that the cost is linear.
BLOCK_WIDTH = 128
_BLOCK_SERIES = BLOCK_WIDTH * STATISTIC_COUNT
_MIN_FIT_INTERVAL, _MAX_FIT_INTERVAL = 7, 28  # Days.
_FITS_PER_HISTORY = 4
# Channels that move together are following their environment, unless they move this many
# thresholds further than they ever did.
_COMMON_CHANGE_SCORE = 3.0
# While a predictor is the likelier cause of a broken relation, wait for it up to this score.
_MAX_DEFERRED_SCORE = 3.0
_MIN_ATTRIBUTION_SCORE = 0.5  # With a smaller lead, either side of a relation may have changed.
_MAX_ONSET_DAYS = 56  # How far back the onset of a change from a periodic baseline is sought.
_OPEN_ENDED = 1 << 40


class _Candidate(NamedTuple):
    series_index: int
    model: int
    suspects: Ints  # Indices of series.


class TrendMonitor(msgspec.Struct):
    accumulator: DailyAccumulator = msgspec.field(default_factory=DailyAccumulator)
    table: DailyTable = msgspec.field(default_factory=DailyTable)
    baselines: dict[int, Baseline] = {}  # By block.
    exclusions: list[Exclusion] = []

    def find_changes(self, day: int, traits: ColumnTraits) -> list[Change]:
        """Return the changes that are new on `day`. Their series are then not tested again."""
        changes = []
        for baseline in self.list_baselines(day, traits):
            changes += self._find_block_changes(baseline, day)
        for change in changes:
            self._set_exclusion(Exclusion(change.series, change.onset_day, _OPEN_ENDED, False), day)
        return changes

    def list_baselines(self, day: int, traits: ColumnTraits) -> list[Baseline]:
        """Return the baseline of each block, fitting those that are due."""
        if not has_enough_history(self.table, day):
            return []
        blocks = range(-(-self.table.values.shape[1] // _BLOCK_SERIES))
        return list(filter(None, (self._update_baseline(block, day, traits) for block in blocks)))

    def end_change(self, change: Change, day: int, is_nominal: bool) -> None:
        """Test the series again, against its values from `day` on."""
        last_day = day + SMOOTHING_ROWS  # Until then, smoothed values include earlier rows.
        self.exclusions = [
            exclusion
            for exclusion in self.exclusions
            if exclusion.last_day > day - WINDOW_DAYS
            and (exclusion.series, exclusion.last_day) != (change.series, _OPEN_ENDED)
        ]
        self._set_exclusion(Exclusion(change.series, change.onset_day, last_day, is_nominal), day)

    def _set_exclusion(self, exclusion: Exclusion, day: int) -> None:
        self.exclusions.append(exclusion)
        if baseline := self.baselines.get(exclusion.series // _BLOCK_SERIES):
            baseline.apply_exclusion(exclusion, day)

    def _update_baseline(self, block: int, day: int, traits: ColumnTraits) -> Baseline | None:
        history_days = day - self.table.days[0]
        interval = min(max(history_days // _FITS_PER_HISTORY, _MIN_FIT_INTERVAL), _MAX_FIT_INTERVAL)
        baseline = self.baselines.get(block)
        # The blocks of a wide source have different intervals, so that few are fitted on one day.
        if baseline and 0 <= day - baseline.fit_day < interval + block % _MIN_FIT_INTERVAL:
            return baseline
        width = self.table.values.shape[1] // STATISTIC_COUNT
        columns = np.arange(block * BLOCK_WIDTH, min((block + 1) * BLOCK_WIDTH, width))
        selection = select_series(self.accumulator, traits, columns)
        if not len(selection.series):
            return None
        exclusions = [entry for entry in self.exclusions if entry.series // _BLOCK_SERIES == block]
        baseline = self.baselines[block] = fit_baseline(self.table, day, selection, exclusions)
        return baseline

    def _find_block_changes(self, baseline: Baseline, day: int) -> list[Change]:
        scores = baseline.score_day(self.table, day)
        if not (np.abs(scores.score) > 1).any():
            return []
        columns = baseline.series // STATISTIC_COUNT
        changes: list[Change] = []
        for index, model, suspects in _rank_candidates(baseline, scores.score):
            # A faulty predictor breaks the relations of healthy channels too.
            predictor_columns = set(columns[baseline.predictors[model, index]]) - {columns[index]}
            if any(change.column in predictor_columns for change in changes):
                continue
            for lag_index in (PERIODIC, *range(PERIODIC)):
                if not abs(scores.score[model, lag_index, index]) > 1:
                    continue
                change = _create_change(baseline, scores, day, model, lag_index, index)
                lag = change.period or int(LAGS[lag_index])
                if change.is_confirmed(self.table, lag):
                    change.estimate_onset(
                        self.table, min(lag, _MAX_ONSET_DAYS) if change.period else lag
                    )
                    change.suspect_columns = columns[suspects].tolist()
                    changes.append(change)
                    break
        return changes


def _rank_candidates(baseline: Baseline, scores: Floats) -> Iterator[_Candidate]:
    """Yield the significant series, the likeliest cause first.

    A broken relation does not tell which side changed. The side that did also departs from its
    second relation or, if it has none, from its own history.
    """
    highest, lowest = np.fmax.reduce(scores, axis=1), np.fmin.reduce(scores, axis=1)
    extreme = np.where(highest > -lowest, highest, lowest)
    alone, related = np.abs(extreme[ALONE]), np.abs(extreme[BEST_RELATION])
    second = np.where(np.isnan(extreme[SECOND_RELATION]), extreme[ALONE], extreme[SECOND_RELATION])
    evidence = np.nan_to_num(np.fmin(related, np.abs(second)))
    evidence[extreme[BEST_RELATION] * second < 0] = 0
    is_alone = (np.minimum(alone, np.abs(second)) > 1) | (alone > _COMMON_CHANGE_SCORE)
    is_second = (np.abs(extreme[SECOND_RELATION]) > 1) & (evidence > _MIN_ATTRIBUTION_SCORE)
    candidates = np.flatnonzero((is_alone | is_second | (related > 1)) & baseline.is_monitored)
    for index in candidates[np.argsort(-evidence[candidates], kind="stable")].tolist():
        predictors = baseline.predictors[BEST_RELATION, index]
        is_deferred = evidence[predictors].max() > evidence[index] and (
            related[index] < _MAX_DEFERRED_SCORE
        )
        if related[index] > 1 and not is_deferred:
            is_suspect = (related[predictors] > _MIN_ATTRIBUTION_SCORE) & (predictors != index)
            is_suspect &= evidence[index] < np.minimum(
                _MIN_ATTRIBUTION_SCORE + evidence[predictors], 1
            )
            yield _Candidate(index, BEST_RELATION, predictors[is_suspect])
        elif is_second[index]:
            yield _Candidate(index, SECOND_RELATION, predictors[:0])
        elif is_alone[index]:
            yield _Candidate(index, ALONE, predictors[:0])


def _create_change(
    baseline: Baseline, scores: Scores, day: int, model: int, lag_index: int, index: int
) -> Change:
    period = int(baseline.period[index]) if lag_index == PERIODIC else 0
    lag = period or int(LAGS[lag_index])
    direction = 1 if scores.score[model, lag_index, index] > 0 else -1
    ageing = float(baseline.ageing[model, lag_index, index])
    coefficients = baseline.coefficients[model, index]
    predictors = baseline.series[baseline.predictors[model, index]]
    return Change(
        series=int(baseline.series[index]),
        quantity=int(baseline.quantity[index]),
        direction=direction,
        predictors=predictors[coefficients != 0].tolist(),
        coefficients=coefficients[coefficients != 0].tolist(),
        reference_day=day - lag,
        period=period,
        ageing_per_day=ageing / lag if ageing * direction > 0 else 0.0,
        threshold=float(scores.threshold[model, lag_index, index]),
        drift_per_day=float(np.nan_to_num(baseline.weekly_spread[index])) / int(LAGS[0]),
        detected_day=day,
        day=day,
    )
