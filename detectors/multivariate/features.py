"""Encodes a group's channels as standardised features for the multivariate models.

A numeric channel is standardised. A counter that is not configured as one is differenced. A state
channel is one-hot encoded, with one indicator per frequent code and one for all other codes. A
channel with too few values is omitted.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from midwatch.detectors.common.windows import (
    Scaling,
    sample_indices,
    slide_windows,
    split_into_blocks,
)
from midwatch.detectors.protocol import (
    Arrays,
    Bools,
    ChannelKind,
    DegenerateFitError,
    Float32Array,
    Floats,
    Ints,
    Layout,
    Rows,
)

MIN_ROWS = 32
# The forms of a feature. These numbers are stored in `FeatureEncoder.form`.
NUMBER, INCREMENT, INDICATOR, OTHER = range(4)
# With this spread, an indicator that is on half of the time has a standard deviation of 1.
_INDICATOR_SPREAD = 0.5
# With this spread, a code absent from training scores like a number far out of its range.
_UNSEEN_CODE_SPREAD = 0.05
_MAX_CODES = 8
_MIN_PRESENT_FRACTION = 0.1
_EXEMPLAR_COUNT = 256
# A value is in range until it exceeds the training range by this fraction of that range.
_RANGE_MARGIN = 0.1


@dataclass(frozen=True)
class _FeatureSpec:
    column: int
    form: int
    centre: float
    spread: float
    constant: bool
    code: float = np.nan


@dataclass(frozen=True)
class FeatureMatrix:
    """Encoded rows, with one column per feature."""

    values: Float32Array  # Never NaN: unknown values are imputed.
    known: Bools  # False where the value is imputed.
    after_gap: Bools

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, index: slice | Ints) -> FeatureMatrix:
        return FeatureMatrix(self.values[index], self.known[index], self.after_gap[index])


@dataclass(frozen=True)
class FeatureEncoder:
    """Each array has one entry per feature. The features of one column are adjacent."""

    column: Ints
    form: Ints  # NUMBER, INCREMENT, INDICATOR or OTHER.
    code: Floats  # The state code that turns an indicator on.
    monitored: Bools
    scaling: Scaling
    low: Float32Array  # The range seen in training, scaled, with a margin.
    high: Float32Array
    exemplars: Float32Array  # A sample of training rows, from which missing values are imputed.

    @staticmethod
    def fit(rows: Rows, layout: Layout) -> EncodedRows:
        """Choose and scale the features of `rows`, and encode those rows."""
        if len(rows) < MIN_ROWS:
            raise DegenerateFitError(f"only {len(rows)} rows, and {MIN_ROWS} are needed")
        specs = [
            spec
            for column, kind in enumerate(layout.kinds)
            for spec in _plan_features(column, rows.values[:, column].copy(), rows.after_gap, kind)
        ]
        columns = np.array([spec.column for spec in specs], np.int64)
        if not layout.monitored[columns].any():
            raise DegenerateFitError("no monitored channel has enough values")
        infinite = np.full(len(columns), np.inf, np.float32)
        draft = FeatureEncoder(
            column=columns,
            form=np.array([spec.form for spec in specs]),
            code=np.array([spec.code for spec in specs]),
            monitored=layout.monitored[columns],
            scaling=Scaling(
                centre=np.array([spec.centre for spec in specs]),
                spread=np.array([spec.spread for spec in specs]),
                constant=np.array([spec.constant for spec in specs]),
            ),
            low=-infinite,
            high=infinite,
            exemplars=infinite[:0],
        )
        values = np.empty((len(rows), len(columns)), np.float32)
        state: Arrays = {}
        for block in split_into_blocks(len(rows)):
            values[block] = draft._scale_rows(rows[block], state)
        known = ~np.isnan(values)
        low, high = np.fmin.reduce(values), np.fmax.reduce(values)
        margin = _RANGE_MARGIN * np.maximum(high - low, 1)
        known_counts = known.sum(axis=1)
        candidate_rows = np.flatnonzero(known_counts >= np.quantile(known_counts, 0.75))
        exemplars = np.nan_to_num(
            values[candidate_rows[sample_indices(len(candidate_rows), _EXEMPLAR_COUNT)]]
        )
        encoder = replace(draft, low=low - margin, high=high + margin, exemplars=exemplars)
        for block in split_into_blocks(len(rows)):
            encoder._impute_missing(values[block], known[block])
        return EncodedRows(encoder, FeatureMatrix(values, known, rows.after_gap))

    def __len__(self) -> int:
        return len(self.column)

    def encode(self, rows: Rows, state: Arrays) -> FeatureMatrix:
        values = self._scale_rows(rows, state)
        # An input that is out of range is treated as missing, so that it cannot raise a score.
        known = self.is_in_range(values) | (self.monitored & ~np.isnan(values))
        self._impute_missing(values, known)
        return FeatureMatrix(values, known, rows.after_gap)

    def is_in_range(self, values: Float32Array) -> Bools:
        return (values >= self.low) & (values <= self.high)

    def reduce_to_columns(self, contributions: Float32Array, column_count: int) -> Float32Array:
        """Return, for each of `column_count` columns, the largest contribution of its features."""
        columns = np.zeros((len(contributions), column_count), np.float32)
        for rank in self._indices_by_rank:
            rank_columns = self.column[rank]
            columns[:, rank_columns] = np.maximum(columns[:, rank_columns], contributions[:, rank])
        return columns

    def decode_values(self, scaled: Float32Array, column_count: int) -> Floats:
        """Convert features to engineering units; NaN unless a column is a monitored `NUMBER`."""
        if column_count not in self._decodings:
            feature = np.full(column_count, -1)
            numbers = np.flatnonzero((self.form == NUMBER) & self.monitored)
            feature[self.column[numbers]] = numbers
            centre = np.where(feature < 0, np.nan, self.scaling.centre[feature])
            self._decodings[column_count] = feature, self.scaling.spread[feature], centre
        feature, spread, centre = self._decodings[column_count]
        return np.asarray(scaled.take(feature, axis=1) * spread + centre)

    def save(self) -> Arrays:
        return self.scaling.save() | {
            "column": self.column,
            "form": self.form,
            "code": self.code,
            "monitored": self.monitored,
            "low": self.low,
            "high": self.high,
            "exemplars": self.exemplars,
        }

    @staticmethod
    def load(saved: Arrays) -> FeatureEncoder:
        return FeatureEncoder(
            column=saved["column"],
            form=saved["form"],
            code=saved["code"],
            monitored=saved["monitored"],
            scaling=Scaling.load(saved),
            low=saved["low"],
            high=saved["high"],
            exemplars=saved["exemplars"],
        )

    @cached_property
    def _decodings(self) -> dict[int, tuple[Ints, Floats, Floats]]:
        """A cache, by column count, of each column's feature, spread and centre."""
        return {}

    @cached_property
    def _indices_by_rank(self) -> list[Ints]:
        """The indices of every column's first feature, then of the second features, and so on."""
        rank = np.arange(len(self)) - np.searchsorted(self.column, self.column)
        return [np.flatnonzero(rank == rank_index) for rank_index in range(rank.max() + 1)]

    @cached_property
    def _indices_by_form(self) -> tuple[Ints, Ints, Ints]:
        counters, indicators = np.flatnonzero(self.form == INCREMENT), self.form >= INDICATOR
        return counters, np.flatnonzero(indicators), np.flatnonzero(self.form[indicators] == OTHER)

    def _scale_rows(self, rows: Rows, state: Arrays) -> Float32Array:
        values = rows.values.take(self.column, axis=1)
        values[np.isinf(values)] = np.nan
        counters, indicators, other_indices = self._indices_by_form
        if len(counters):
            values[:, counters] = _compute_increments(values[:, counters], rows.after_gap, state)
        if len(indicators):
            values[:, indicators] = _encode_indicators(
                values[:, indicators], self.code[indicators], other_indices
            )
        return self.scaling.scale_values(values)

    def _impute_missing(self, values: Float32Array, known: Bools) -> None:
        """Impute in place from the nearest exemplar; the mean may be far from every real row."""
        if known.all():
            return
        incomplete_rows = np.flatnonzero(~known.all(axis=1))
        mask, candidates = known[incomplete_rows], self.exemplars.astype(np.float64).T
        observed = np.where(mask, values[incomplete_rows].clip(self.low, self.high), 0)
        distance = mask @ candidates**2 - 2 * (observed @ candidates)
        # Rounding varies with the block size, so ties are broken by index instead.
        nearest = (distance + 1e-7 * np.arange(candidates.shape[1])).argmin(axis=1)
        values[incomplete_rows] = np.where(mask, values[incomplete_rows], self.exemplars[nearest])


@dataclass(frozen=True)
class EncodedRows:
    """A fitted encoder and its training rows."""

    encoder: FeatureEncoder
    matrix: FeatureMatrix


def _plan_features(column: int, values: Floats, after_gap: Bools, kind: int) -> list[_FeatureSpec]:
    """Return the features of one column. Infinities in `values` are overwritten with NaN."""
    values[np.isinf(values)] = np.nan
    present = values[~np.isnan(values)]
    if len(present) < max(MIN_ROWS // 2, _MIN_PRESENT_FRACTION * len(values)):
        return []
    if kind == ChannelKind.COMMAND:
        constant = present.min() == present.max()
        return [_FeatureSpec(column, NUMBER, present.mean(), _INDICATOR_SPREAD, constant)]
    if kind == ChannelKind.STATE:
        return _plan_indicators(column, present)
    form = NUMBER
    if kind == ChannelKind.NUMBER and _is_counter(present):
        increments = _compute_increments(values, after_gap, {})
        if not np.isnan(increments).all():
            form, values = INCREMENT, increments
    scaling = Scaling.fit(values[:, None])
    return [_FeatureSpec(column, form, scaling.centre[0], scaling.spread[0], scaling.constant[0])]


def _plan_indicators(column: int, present: Floats) -> list[_FeatureSpec]:
    codes, first_indices, counts = np.unique(present, return_index=True, return_counts=True)
    frequent = np.lexsort((first_indices, -counts))[:_MAX_CODES]
    indicators = [
        _FeatureSpec(column, INDICATOR, fraction, _INDICATOR_SPREAD, len(codes) == 1, code)
        for code, fraction in zip(codes[frequent], counts[frequent] / len(present), strict=True)
    ]
    all_listed = len(codes) <= _MAX_CODES
    other_spread = _UNSEEN_CODE_SPREAD if all_listed else _INDICATOR_SPREAD
    return [*indicators, _FeatureSpec(column, OTHER, 0.0, other_spread, all_listed)]


def _is_counter(present: Floats) -> bool:
    """Return True for integers that rise often and fall rarely, as at a wraparound."""
    rises, falls = (present[1:] > present[:-1]).sum(), (present[1:] < present[:-1]).sum()
    return bool(rises >= 16 and falls * 50 <= rises and (present == np.rint(present)).all())


def _compute_increments(values: Floats, after_gap: Bools, state: Arrays) -> Floats:
    """Return the differences between rows; NaN at a wraparound or reset, and after a gap."""
    pairs = slide_windows(values, after_gap, 2, state, "counters")
    with np.errstate(over="ignore"):
        increments: Floats = pairs.values[1:] - pairs.values[:-1]
    increments[increments < 0] = np.nan
    increments[~pairs.complete] = np.nan
    return increments


def _encode_indicators(values: Floats, code: Floats, other_indices: Ints) -> Floats:
    """`other_indices` gives each column's `OTHER` indicator, which is on when no listed one is."""
    on = values == code
    starts = np.concatenate([[0], other_indices[:-1] + 1])
    listed = np.logical_or.reduceat(on, starts, axis=1)
    # Relations learned in the listed states do not apply in another, so those become unknown.
    indicators = np.where(np.repeat(listed, other_indices + 1 - starts, axis=1), on, np.nan)
    indicators[:, other_indices] = np.where(np.isnan(values[:, other_indices]), np.nan, ~listed)
    return indicators
