"""Finds the intervals of a series that resemble a pattern. docs/similar.md explains the choices.

The pattern and the series are reduced to cells, each with its minimum and maximum. They are
compared in several views by concordance, 2 Σqx / (Σq² + Σx²), which is 1 only if shape and size
both agree (Lin, Biometrics 45, 1989, without the term for the means). The similarity is a mean of
the views, in which those that set the pattern apart from its own history weigh most.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from midwatch.detectors.protocol import Floats, Ints
from midwatch.engine.errors import InputError
from midwatch.engine.similarity import kernels
from midwatch.engine.similarity.series import Series
from midwatch.engine.times import SECOND

MIN_SIMILARITY = 0.5  # The same shape scores this at 3.7 times the size, or a 3.7th of it.
CLOSE_SIMILARITY = 0.7
_GAP_RATIO = 5  # As in the grid: more than this many typical intervals is a loss of signal.
_MAX_OUTAGES = 3  # This many long gaps alone do not make a source one that sends in passes.
_MIN_CONTEXT_SAMPLES = 24  # On each side, so that a one-sample event has a baseline.
_MIN_CELL_SAMPLES = 4
_MAX_CELLS = 32  # A recurrence may differ in timing by a few percent of its duration.
_MAX_PHASES = 8  # Alignments of the pattern within one cell.
_MAX_STATES = 8  # The pattern's least frequent states are compared.
_SPIKE_MARGIN = 2  # The neighbours on each side that `compute_spikes` reads.
_ORDINARY_QUANTILE = 0.95  # High enough to find the matching phase of a periodic background.
_MIN_VIEW_WEIGHT = 0.05
_CANDIDATES_PER_MATCH = 20  # Positions that are scored again at every phase.
_MIN_WINDOWS_FOR_FRACTION = 30  # With fewer, one or two recurrences would look routine.
_MAX_STATISTIC_SAMPLES = 5000  # Medians and quantiles use an evenly spread subset of this size.


class Match(NamedTuple):
    similarity: float
    start: int
    end: int
    samples: slice  # Of the series, including the context on each side.


class ScanResult(NamedTuple):
    matches: list[Match]  # Best first.
    close_fraction: float  # Of the windows with data, those that have a close match.


@dataclass(frozen=True)
class _Cells:
    """A series on the shortened time axis, with a margin of empty cells at each end."""

    series: Series
    offset: Ints
    origin: int
    views: list[Floats]


class Pattern:
    """The interval from `start` to `end` of `series`, with context on each side."""

    def __init__(self, series: Series, start: int, end: int) -> None:
        time = series.time
        first, stop = int(time.searchsorted(start)), int(time.searchsorted(end, "right"))
        if first == stop:
            raise InputError("has no valid sample")
        self._step = step = _estimate_step(time)
        self._max_hold = _GAP_RATIO * step
        duration = int(time[stop - 1] - time[first])
        # A gap longer than this separates its two sides as completely as the real gap does.
        self._max_gap = 2 * (duration + 2 * _MIN_CONTEXT_SAMPLES * step)
        offset = kernels.shorten_gaps(time, self._max_hold)
        self.joins_passes = bool(2 * offset[-1] < time[-1] - time[0]) and _has_passes(time, step)
        if self.joins_passes:
            self._max_gap = self._max_hold
        elif offset[-1] != time[-1] - time[0]:
            offset = kernels.shorten_gaps(time, self._max_gap)
        self._start, self._duration = int(offset[first]), int(offset[stop - 1] - offset[first])
        self._context = max(self._duration // 2, _MIN_CONTEXT_SAMPLES * step)
        window = self._duration + 2 * self._context + step
        self._width = step * max(_MIN_CELL_SAMPLES, -(-window // (_MAX_CELLS * step)))
        self._cell_count = -(-window // self._width)
        self.interval = Match(
            1.0, int(time[first]), int(time[stop - 1]), self._select_window(offset, self._start)
        )
        values = series.value[self.interval.samples]
        if values.min() == values.max() and not series.states:
            raise InputError(f"is constant at {values[0]:g}; include the change in the interval")
        codes, counts = np.unique(values if series.states else [], return_counts=True)
        self._states = [series.states[int(code)] for code in codes[counts.argsort()[:_MAX_STATES]]]
        # For each phase: the offset of the interval from its first cell, and the pattern's views.
        phase_count = min(_MAX_PHASES, self._width // step)
        self._leads = [
            self._context + step * (phase * (self._width // step) // phase_count)
            for phase in range(phase_count)
        ]
        self._phases = [self._build_phase(series, offset, lead) for lead in self._leads]
        self._own_cells = self._build_cells(series, offset)
        self._own_scores = self._score_views(self._own_cells.views, self._phases[phase_count // 2])
        self._weights = self._compute_weights()

    def is_resolved_by(self, series: Series) -> bool:
        """Return True if `series` is sampled at least about once in each of the pattern's cells."""
        return _estimate_step(series.time) <= self._width

    def find_matches(self, series: Series, count: int, before: int | None = None) -> ScanResult:
        """Return up to `count` separate matches that start before `before`.

        In the pattern's own series, the pattern itself is excluded.
        """
        is_own = series is self._own_cells.series
        if is_own:
            cells, view_scores = self._own_cells, self._own_scores
        else:
            cells = self._build_cells(series, kernels.shorten_gaps(series.time, self._max_gap))
            view_scores = self._score_views(cells.views, self._phases[len(self._phases) // 2])
        scores = self._combine_views(view_scores)
        separation = self._duration + self._context
        last_start = int(cells.offset[-1])
        if before is not None:
            earlier_count = int(series.time.searchsorted(before))
            last_start = int(cells.offset[earlier_count - 1]) if earlier_count else -1
        scores[max(self._to_position(cells, last_start) + 1, 0) :] = 0
        if is_own:
            low, high = (self._start + sign * separation for sign in (-1, 1))
            scores[max(self._to_position(cells, low) + 1, 0) : self._to_position(cells, high)] = 0
        taken_starts = [self._start] if is_own else []
        matches: list[Match] = []
        for similarity, start in self._refine_candidates(cells, scores, count):
            if len(matches) == count or similarity < MIN_SIMILARITY:
                break
            is_separate = all(abs(start - taken) >= separation for taken in taken_starts)
            if is_separate and -self._duration <= start <= last_start:
                taken_starts.append(start)
                times = (_to_time(cells, edge) for edge in (start, start + self._duration))
                window = self._select_window(cells.offset, start)
                matches.append(Match(min(similarity, 1.0), next(times), next(times), window))
        window_maxima = np.maximum.reduceat(scores, np.arange(0, len(scores), self._cell_count))
        is_close = window_maxima[window_maxima != 0] >= CLOSE_SIMILARITY
        is_measurable = len(is_close) >= _MIN_WINDOWS_FOR_FRACTION
        return ScanResult(matches, float(is_close.mean()) if is_measurable else 0.0)

    def _select_window(self, offset: Ints, start: int) -> slice:
        edges = (start - self._context, start + self._duration + self._context + 1)
        first, stop = offset.searchsorted(edges).tolist()
        return slice(min(first, max(stop - 1, 0)), max(stop, 1))  # At least the held sample.

    def _to_position(self, cells: _Cells, start: int) -> int:
        return (start - self._context - cells.origin) // self._width

    def _build_views(self, series: Series, offset: Ints, origin: int, count: int) -> list[Floats]:
        """Return the envelope and its spikes; or, for each state, whether each cell has it."""
        max_hold = max(self._max_hold, _GAP_RATIO * _estimate_step(series.time))
        used = slice(*offset.searchsorted((origin, origin + count * self._width)).tolist())
        used = slice(max(used.start - 1, 0), used.stop + 1)

        def compute_envelope(value: Floats) -> Floats:
            return kernels.compute_envelope(
                offset[used], value, origin, self._width, count, max_hold
            )

        if not self._states:
            envelope = compute_envelope(series.value[used])
            return [envelope, kernels.compute_spikes(envelope)]
        codes = {state: code for code, state in enumerate(series.states)}
        return [
            compute_envelope((series.value[used] == codes.get(state, -1)).astype(np.float64))
            for state in self._states
        ]

    def _build_phase(self, series: Series, offset: Ints, lead: int) -> list[Floats]:
        origin = self._start - lead - _SPIKE_MARGIN * self._width
        views = self._build_views(series, offset, origin, self._cell_count + 2 * _SPIKE_MARGIN)
        return [view[:, _SPIKE_MARGIN:-_SPIKE_MARGIN].copy() for view in views]

    def _build_cells(self, series: Series, offset: Ints) -> _Cells:
        origin = -self._cell_count * self._width
        count = int(offset[-1]) // self._width + 2 * self._cell_count + 2
        return _Cells(series, offset, origin, self._build_views(series, offset, origin, count))

    def _score_views(self, views: list[Floats], phase: list[Floats]) -> list[Floats]:
        """Only the envelope is centered, which makes the comparison independent of the level."""
        return [
            kernels.compute_concordance(view, pattern, index == 0 and not self._states)
            for index, (view, pattern) in enumerate(zip(views, phase, strict=True))
        ]

    def _compute_weights(self) -> list[float]:
        positions = _select_evenly(len(self._own_scores[0]))
        has_data = ~np.isnan(self._own_cells.views[0][0, positions + self._cell_count // 2])
        positions = positions[has_data] if has_data.any() else positions
        rarities = [
            1 - float(np.nanquantile(scores[positions], _ORDINARY_QUANTILE))
            for scores in self._own_scores
        ]
        weights = [max(rarity, _MIN_VIEW_WEIGHT) for rarity in rarities]
        if not self._states:
            weights[1] *= self._compute_spike_relevance(positions, rarities[0])
        return [weight / sum(weights) for weight in weights]

    def _compute_spike_relevance(self, positions: Ints, shape_rarity: float) -> float:
        """Return 0 to 1: whether the spikes are unusual, and are most of what is unusual."""
        windows = self._own_cells.views[1][:, positions[:, None] + np.arange(self._cell_count)]
        ordinary = np.quantile(np.nansum(windows**2, axis=(0, 2)), _ORDINARY_QUANTILE)
        energy = min(np.nansum(phase[1] ** 2) for phase in self._phases)
        if not energy > ordinary:
            return 0.0
        envelope = self._phases[0][0]
        unusual_energy = shape_rarity * np.nansum((envelope - np.nanmean(envelope)) ** 2)
        return float((1 - ordinary / energy) * energy / max(unusual_energy / 2, energy))

    def _combine_views(self, view_scores: list[Floats]) -> Floats:
        total = self._weights[0] * view_scores[0]
        for weight, scores in zip(self._weights[1:], view_scores[1:], strict=True):
            total += weight * scores
        return np.fmax(total, -1, out=total)  # Values near the float64 limit give NaN.

    def _refine_candidates(
        self, cells: _Cells, scores: Floats, count: int
    ) -> list[tuple[float, int]]:
        """Score the best windows at every phase. Return (similarity, start) pairs, best first."""
        length = self._cell_count
        maxima = np.maximum.reduceat(scores, np.arange(0, len(scores), length))
        candidate_count = min(_CANDIDATES_PER_MATCH * count, len(maxima))
        blocks = np.argpartition(maxima, -candidate_count)[-candidate_count:]
        # Each block's cells are copied with those of the windows that start in it.
        indices = (blocks[:, None] * length + np.arange(2 * length)).ravel()
        views = [view.take(indices, axis=1, mode="clip") for view in cells.views]
        phase_scores = np.array(
            [self._combine_views(self._score_views(views, phase)) for phase in self._phases]
        )
        starts = np.flatnonzero(np.arange(phase_scores.shape[1]) % (2 * length) < length)
        starts = starts[phase_scores[:, starts].max(axis=0) >= MIN_SIMILARITY]
        leads = np.array(self._leads)[phase_scores[:, starts].argmax(axis=0)]
        offsets = cells.origin + indices[starts] * self._width + leads
        similarities = phase_scores[:, starts].max(axis=0)
        return sorted(zip(similarities.tolist(), offsets.tolist(), strict=True), reverse=True)


def _select_evenly(length: int) -> Ints:
    """Return indices whose spacing varies, so that they do not alias with a periodic series."""
    if length <= _MAX_STATISTIC_SAMPLES:
        return np.arange(length)
    fractions = np.arange(_MAX_STATISTIC_SAMPLES) * (5**0.5 - 1) / 2 % 1
    return np.array(fractions * length, np.int64)


def _estimate_step(time: Ints) -> int:
    indices = _select_evenly(len(time) - 1)
    spacing = time[indices + 1] - time[indices]
    return int(np.median(spacing[spacing > 0])) if spacing.any() else SECOND


def _has_passes(time: Ints, step: int) -> bool:
    """Return True if most time is in gaps, even without the few longest, which are outages."""
    spacing = np.diff(time)
    gaps = np.sort(spacing[spacing > _GAP_RATIO * step])
    contact_time = spacing.sum() - gaps.sum()
    return bool(gaps[:-_MAX_OUTAGES].sum() > contact_time)


def _to_time(cells: _Cells, offset: int) -> int:
    """Return the timestamp of `offset`, measured from the nearest sample."""
    index = min(int(cells.offset.searchsorted(offset)), len(cells.offset) - 1)
    if index and offset - cells.offset[index - 1] < cells.offset[index] - offset:
        index -= 1
    return int(cells.series.time[index] + offset - cells.offset[index])
