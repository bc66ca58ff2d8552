"""Finds the channels that changed during an interval, compared with the time before it.

That time is divided into periods. A channel has changed if its maximum, minimum, mean or range in
the interval, or its step from the period before, is well outside those of the periods; or if it is
in a state that was rare in them.
"""

from collections.abc import Iterator

import numpy as np

from midwatch.detectors.protocol import Floats, Ints
from midwatch.engine.episodes.episode import format_quantity
from midwatch.engine.similarity.result import ChangedChannel
from midwatch.engine.similarity.series import get_valid_mask
from midwatch.engine.telemetry.samples import NO_CATEGORY, Samples
from midwatch.engine.times import DAY, MONTH

_MIN_BASELINE = DAY  # Covers the orbit and the day, so that a cycle is not a change.
_MIN_PERIODS, _MAX_PERIODS = 4, 256
_TAIL_QUANTILE = 0.02  # An earlier glitch in the baseline must not hide this change.
_MIN_STRENGTH = 0.2  # On `asd`, about 2% of channels exceed this in an ordinary interval.
_MAX_STRENGTH = 100.0  # That of a channel that was constant.
_RANGE_WEIGHT = 0.25  # This much of a period's typical range is added to each spread.
_MIN_SAMPLES = 8  # For a meaningful mean or range.
_RARE_STATE_FRACTION = 0.1
_FROZEN_STRENGTH = 2.0
_ROUNDING_ERROR = 1e-9  # Relative, of a sum.
_LOW, _HIGH, _SUM, _COUNT = range(4)
_EMPTY_CELL = np.array([np.inf, -np.inf, 0, 0])


class ChangeFinder:
    """Accumulates blocks of samples in any order. Period 0 is the interval itself."""

    def __init__(self, start: int, end: int, window_duration: int) -> None:
        duration = end - start + 1
        baseline = min(max(_MIN_BASELINE, 8 * window_duration), MONTH)
        self._period = max(duration, baseline // _MAX_PERIODS)
        self._period_count = max(baseline // self._period, 2 * _MIN_PERIODS)
        self._start = start
        self.time_range = (start - self._period * self._period_count, end)
        self._rows: dict[str, int] = {}  # Of each channel in `_statistics`.
        self._statistics = np.empty((4, 0, self._period_count + 1))  # By statistic, row and period.
        self._state_periods: dict[str, dict[str, set[int]]] = {}  # By channel and state.
        self._units: dict[str, str] = {}

    def add_samples(self, samples: Samples) -> None:
        in_range = (samples.time >= self.time_range[0]) & (samples.time <= self.time_range[1])
        if not in_range.any():
            return
        if not (is_selected := in_range & get_valid_mask(samples)).all():
            samples = samples[is_selected]
        self._units.update(samples.units)
        column_count = self._period_count + 1
        period = np.maximum((self._start - 1 - samples.time) // self._period + 1, 0)
        cell, value = self._assign_rows(samples) * column_count + period, samples.value
        if samples.category is not None:
            is_state = samples.category != NO_CATEGORY
            names = list(self._rows)
            keys = cell[is_state] * len(samples.categories) + samples.category[is_state]
            for key in np.unique(keys).tolist():
                state_cell, code = divmod(key, len(samples.categories))
                states = self._state_periods.setdefault(names[state_cell // column_count], {})
                states.setdefault(samples.categories[code], set()).add(state_cell % column_count)
            cell, value = cell[~is_state], value[~is_state]
        table = self._statistics.reshape(4, -1)
        np.minimum.at(table[_LOW], cell, value)
        np.maximum.at(table[_HIGH], cell, value)
        np.add.at(table[_SUM], cell, value)
        np.add.at(table[_COUNT], cell, 1.0)

    def list_changes(self) -> list[ChangedChannel]:
        """Return the strongest change of each channel, strongest first."""
        changes = []
        for name in sorted(self._rows):
            candidates = [*self._describe_numbers(name), *self._describe_states(name)]
            strength, summary = max(candidates, key=lambda item: item[0], default=(0, ""))
            if strength >= _MIN_STRENGTH:
                changes.append(ChangedChannel(name, summary, round(strength, 2)))
        return sorted(changes, key=lambda change: -change.strength)

    def _assign_rows(self, samples: Samples) -> Ints:
        """Return each sample's row, and add rows for new channels."""
        rows = np.zeros(len(samples.names), np.int64)
        for code in np.flatnonzero(np.bincount(samples.channel)).tolist():
            rows[code] = self._rows.setdefault(samples.names[code], len(self._rows))
        _, row_count, column_count = self._statistics.shape
        if new_count := len(self._rows) - row_count:
            new_rows = np.broadcast_to(_EMPTY_CELL[:, None, None], (4, new_count, column_count))
            statistics = np.concatenate([self._statistics, new_rows], axis=1)
            self._statistics = np.ascontiguousarray(statistics)  # So that `reshape` gives a view.
        return rows[samples.channel]

    def _describe_numbers(self, name: str) -> Iterator[tuple[float, str]]:
        table = self._statistics[:, self._rows[name]]
        low, high, total, count = table[:, table[_COUNT] > 0]
        if not table[_COUNT, 0] or len(count) < _MIN_PERIODS:
            return
        unit, extent = self._units.get(name), high - low
        margin = _RANGE_WEIGHT * _compute_median(extent[1:])
        is_comparable = count[0] >= max(_MIN_SAMPLES, _compute_median(count[1:]) / 2)
        mean = total / count
        # Each statistic, its description, and the directions in which it counts as a change.
        statistics = [(high, "rose to", (1,)), (low, "fell to", (-1,))]
        # A sudden change may stay inside the range of a slow cycle.
        for values, verb, (sign,) in statistics if len(count) > _MIN_SAMPLES else ():
            strength = _compute_strength(sign * (values[:-1] - mean[1:]), margin, values[0])
            if strength >= _MIN_STRENGTH:
                yield strength, f"{verb} {_format_pair(values[0], 'from', mean[1], unit)}"
        if is_comparable and extent[0] == 0 and extent[1:].min() > 0:
            yield _FROZEN_STRENGTH, f"stopped varying, at {format_quantity(low[0], unit)}"
        extra = [(mean, "averaged", (1, -1)), (extent, "varied by", (1,))] if is_comparable else []
        for values, verb, signs in [*statistics, *extra]:
            strength = max(_compute_strength(sign * values, margin, values[0]) for sign in signs)
            if values is extent:  # It has no direction, so any other description is preferred.
                strength = min(strength, _MIN_STRENGTH)
            if strength >= _MIN_STRENGTH:
                typical = _compute_median(values[1:])
                yield strength, f"{verb} {_format_pair(values[0], 'typically', typical, unit)}"

    def _describe_states(self, name: str) -> Iterator[tuple[float, str]]:
        if not (states := self._state_periods.get(name)):
            return
        periods = set[int]().union(*states.values())
        periods.update(np.flatnonzero(self._statistics[_COUNT, self._rows[name]]).tolist())
        if len(periods) < _MIN_PERIODS:
            return
        for state, state_periods in states.items():
            fraction = (len(state_periods) - 1) / (len(periods) - 1)
            if 0 in state_periods and fraction < _RARE_STATE_FRACTION:
                yield 1 / max(fraction, 1 / _MAX_STRENGTH), f"was {state}"


def _compute_strength(values: Floats, margin: float, magnitude: float) -> float:
    """Return how far the first of `values` is above the others, relative to their spread."""
    ordered = np.sort(values[1:])
    low, high = _get_quantile(ordered, _TAIL_QUANTILE), _get_quantile(ordered, 1 - _TAIL_QUANTILE)
    excess = float(values[0] - high)
    if not excess > _ROUNDING_ERROR * abs(magnitude):
        return 0.0
    return float(excess / max(high - low + margin, excess / _MAX_STRENGTH))


def _compute_median(values: Floats) -> float:
    return _get_quantile(np.sort(values), 0.5)


def _get_quantile(ordered: Floats, quantile: float) -> float:
    """`np.quantile` of sorted values, without its overhead of 0.1 ms for each call."""
    index, fraction = divmod(quantile * (len(ordered) - 1), 1)
    lower, upper = ordered.item(int(index)), ordered.item(int(index) + (fraction > 0))
    return float(lower + fraction * (upper - lower))


def _format_pair(value: float, relation: str, other: float, unit: str | None) -> str:
    first, second = format_quantity(value, unit, other), format_quantity(other, unit, value)
    return f"{first} ({relation} {second})"
