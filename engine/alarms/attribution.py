"""Attributes alarmed rows to channels."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numba.extending import register_jitable
from numpy.typing import NDArray

from midwatch.detectors.common.jit import compile_kernel
from midwatch.detectors.protocol import Bools, ChangeType, Floats, Ints, Rows
from midwatch.detectors.registry import DETECTORS
from midwatch.engine.models.scoring import ModelScores
from midwatch.engine.telemetry.channels import Channels
from midwatch.engine.telemetry.encoded_batch import Records

# A multichannel model spreads one fault over related channels, so smaller contributions than
# this fraction of the largest are not attributed.
_MIN_CONTRIBUTION_FRACTION = 0.25
_MAX_SCORE = 1e300  # JSON has no infinity.
ONSET_RATIO = 0.5  # An episode starts where score / threshold last rose through this.
NO_FINDING = -1  # As an index.

_FINDING_DTYPE = np.dtype(
    [
        ("ratio", np.float64),
        ("expected_low", np.float64),  # NaN if unknown.
        ("expected_high", np.float64),
        ("model", np.int32),  # An index into `ScoredBlock.results`.
        ("owner", np.int32),  # The index of the channel's open condition.
        ("change", np.int8),
        ("is_routine", np.bool_),  # `continuation_kernel` sets this, the next and `owner`.
        ("could_lead", np.bool_),
    ],
    align=True,
)
_MODEL_DTYPE = np.dtype([(name, np.int64) for name in ("stride", "row_duration", "close_delay")])


class BlockAlarms(NamedTuple):
    """The findings of consecutive alarmed rows of a block, as arrays."""

    rows: Ints  # The indices of the alarmed rows.
    slots: NDArray[np.int32]  # By alarmed row and column: an index into `findings`, or NO_FINDING.
    findings: Records
    models: Records  # For each of `ScoredBlock.results`.


_NO_ALARMS = BlockAlarms(
    np.zeros(0, np.int64),
    np.zeros((0, 0), np.int32),
    np.zeros(0, _FINDING_DTYPE),
    np.zeros(0, _MODEL_DTYPE),
)


@dataclass(frozen=True, slots=True, kw_only=True)
class Finding:
    """One channel's part in one alarmed row."""

    column: int
    channel: str
    time: int
    value: float
    ratio: float  # The channel's own score divided by the threshold.
    score: float  # The row's.
    detector: str
    stride: int
    change: ChangeType
    expected_low: float | None
    expected_high: float | None
    residual: float  # The value minus the nearest expected value, or 0 if either is unknown.


@dataclass(frozen=True)
class ScoredBlock:
    """A block of rows with the scores of every model."""

    channels: Channels
    rows: Rows
    results: Sequence[ModelScores]
    thresholds: Mapping[str, float]
    ratio: Floats  # For each row, the maximum of score divided by threshold.
    step: int
    model_id: str | None
    group_within: int

    @cached_property
    def possible_onsets(self) -> Ints:
        """The rows that follow a gap, or a ratio of at most `ONSET_RATIO`."""
        is_possible = self.rows.after_gap.copy()
        is_possible[1:] |= self.ratio[:-1] <= ONSET_RATIO
        return is_possible.nonzero()[0]

    def attribute_rows(self, rows: Ints) -> BlockAlarms:
        """Return a finding for each monitored channel that alarmed, in each of `rows`."""
        if not len(rows):
            return _NO_ALARMS
        slots = np.full((len(rows), self.rows.values.shape[1]), NO_FINDING, np.int32)
        findings, finding_count = np.empty(slots.size, _FINDING_DTYPE), 0
        has_univariate_finding, models = np.zeros(len(rows), bool), []
        for model, result in enumerate(self.results):
            close_delay = self.get_close_delay(result.detector, result.stride)
            models.append((result.stride, self.step * result.stride, close_delay))
            ratios = np.minimum(result.total[rows] / self.thresholds[result.detector], _MAX_SCORE)
            if not len(alarms := (ratios > 1).nonzero()[0]):
                continue
            model_rows = _to_model_rows(result, rows[alarms])
            contributions = result.scores.channels[model_rows]
            finding_count = _attribute_model(
                alarms,
                ratios,
                np.ascontiguousarray(contributions, np.float64),
                float(np.finfo(contributions.dtype).max),
                *_select_descriptions(result, model_rows),
                result.columns,
                self.channels.traits["monitored"][result.columns],
                DETECTORS[result.detector].multichannel,
                model,
                has_univariate_finding,
                slots,
                findings,
                finding_count,
            )
        return BlockAlarms(rows, slots, findings, np.array(models, _MODEL_DTYPE))

    def get_close_delay(self, detector: str, stride: int) -> int:
        return max(self.group_within, round(self.step * stride * DETECTORS[detector].quiet_steps))

    def list_findings(self, alarms: BlockAlarms, alarm: int, columns: list[int]) -> list[Finding]:
        """Return the findings of `columns` in the row `alarms.rows[alarm]`, by descending ratio."""
        row, slots = int(alarms.rows[alarm]), alarms.slots[alarm]
        findings = []
        for column in sorted(columns, key=slots.__getitem__):
            ratio, low, high, model, _, change, *_ = alarms.findings[slots[column]].tolist()
            result = self.results[model]
            findings.append(self._create_finding(result, row, column, ratio, low, high, change))
        return sorted(findings, key=lambda finding: -finding.ratio)

    def describe_column(self, row: int, column: int) -> Finding | None:
        """Return a finding for a channel that has not alarmed at `row`, if a model scores it."""
        for result in self.results:
            if result.row_indices is None and column in result.columns:
                index = result.columns.tolist().index(column)
                lows, highs, changes = _select_descriptions(result, np.array([row]))
                low, high, change = lows.item(index), highs.item(index), changes.item(index)
                return self._create_finding(result, row, column, 1.0, low, high, change)
        return None

    def _create_finding(
        self,
        result: ModelScores,
        row: int,
        column: int,
        ratio: float,
        low: float,
        high: float,
        change: int,
    ) -> Finding:
        low, high = _discard_infinity(low), _discard_infinity(high)
        value = self.rows.values.item(row, column)
        return Finding(
            column=column,
            channel=self.channels.names[column],
            time=self.rows.time.item(row),
            value=value,
            ratio=ratio,
            score=min(result.total.item(row), _MAX_SCORE),
            detector=result.detector,
            stride=result.stride,
            change=ChangeType(change),
            expected_low=None if math.isnan(low) else low,
            expected_high=None if math.isnan(high) else high,
            residual=compute_residual(value, low, high),
        )


@register_jitable
def compute_residual(value: float, low: float, high: float) -> float:
    if math.isnan(low) or math.isnan(high) or math.isnan(value):
        return 0.0
    return value - min(max(value, low), high)


def _to_model_rows(result: ModelScores, rows: Ints) -> Ints:
    """Convert row indices of the block to indices into `result.scores`."""
    return rows if result.row_indices is None else np.searchsorted(result.row_indices, rows)


def _select_descriptions(
    result: ModelScores, model_rows: Ints
) -> tuple[Floats, Floats, NDArray[np.int8]]:
    """Return the expected lows, expected highs and change types, with defaults for absent ones."""

    def select_rows[ScalarT: np.generic](
        array: NDArray[ScalarT] | None, default: float, dtype: type[ScalarT]
    ) -> NDArray[ScalarT]:
        if array is None:
            return np.full((len(model_rows), len(result.columns)), default, dtype)
        return np.ascontiguousarray(array[model_rows], dtype)

    scores, is_multichannel = result.scores, DETECTORS[result.detector].multichannel
    default_change = ChangeType.RELATION if is_multichannel else ChangeType.PATTERN
    return (
        select_rows(scores.expected_low, np.nan, np.float64),
        select_rows(scores.expected_high, np.nan, np.float64),
        select_rows(scores.change, default_change, np.int8),
    )


@register_jitable
def _discard_infinity(bound: float) -> float:
    return bound if math.isfinite(bound) else math.nan


@compile_kernel(cache=True)
def _attribute_model(
    alarms: Ints,
    ratios: Floats,
    contributions: Floats,
    max_contribution: float,
    expected_low: Floats,
    expected_high: Floats,
    change: NDArray[np.int8],
    columns: Ints,
    is_monitored: Bools,
    is_multichannel: bool,
    model: int,
    has_univariate_finding: Bools,
    slots: NDArray[np.int32],
    findings: Records,
    finding_count: int,
) -> int:
    """Append one model's findings for the channels that have none, and return the new count.

    The two-dimensional inputs have a row for each of `alarms`, which index `ratios` and `slots`.
    """
    for row in range(len(alarms)):
        alarm, largest = alarms[row], 0.0
        for index in range(len(columns)):
            contribution = contributions[row, index]
            contribution = min(contribution, max_contribution) if contribution > 0 else 0.0
            contributions[row, index], largest = contribution, max(largest, contribution)
        ratio, min_ratio, is_explained = ratios[alarm], 1.0, False
        if is_multichannel:
            # A univariate detector that also alarmed identifies the channels more precisely.
            if has_univariate_finding[alarm]:
                min_ratio = 0.999 * ratio
                for index in range(len(columns)):
                    is_largest = contributions[row, index] == largest
                    is_explained |= is_largest and slots[alarm, columns[index]] != NO_FINDING
            min_ratio = max(min_ratio, _MIN_CONTRIBUTION_FRACTION * ratio)
        if is_explained or not largest:
            continue
        for index in range(len(columns)):
            contribution = contributions[row, index]
            channel_ratio = ratio * (contribution / largest)
            if not (is_monitored[index] and (channel_ratio > min_ratio or contribution == largest)):
                continue
            has_univariate_finding[alarm] |= not is_multichannel
            if slots[alarm, columns[index]] == NO_FINDING:
                finding = findings[finding_count]
                finding.ratio, finding.model = channel_ratio, model
                finding.expected_low = _discard_infinity(expected_low[row, index])
                finding.expected_high = _discard_infinity(expected_high[row, index])
                finding.change = change[row, index]
                slots[alarm, columns[index]], finding_count = finding_count, finding_count + 1
    return finding_count
