"""Tracks the channels that limits depend on, and selects the limits that apply at a timestamp.

A *selector* is a sequence of conditions, each a conjunction of comparisons. Its *variant* at a
timestamp is the index of the first condition that holds. Its last condition is empty, and so always
holds. Channels with equal conditions share a selector.
"""

import operator
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import msgspec
import numpy as np

from midwatch.detectors.protocol import Bools, Floats, Ints
from midwatch.engine.checks.categories import NO_LABEL, CategoryTable, list_shared_codes
from midwatch.engine.settings.channel_schema import Comparison
from midwatch.engine.settings.schema import EngineSettings
from midwatch.engine.telemetry.channels import Channels
from midwatch.engine.telemetry.clock import LiveBatch
from midwatch.engine.telemetry.encoded_batch import EncodedBatch, Records
from midwatch.engine.telemetry.samples import Codes
from midwatch.engine.times import FOREVER, MINUTE, NEVER

type Conditions = tuple[tuple[Comparison, ...], ...]

_MAX_TIMELINE_LENGTH = 20_000
_NO_INPUT = -1
_ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


class ModeTimeline(msgspec.Struct):
    """One channel's reports in time order. The first entry covers all earlier times."""

    time: Ints = msgspec.field(default_factory=lambda: np.array([NEVER]))
    column: Codes = msgspec.field(default_factory=lambda: np.zeros(1, np.int32))
    value: Floats = msgspec.field(default_factory=lambda: np.array([np.nan]))  # NaN if unknown.
    # The column and value that arrived last, regardless of their timestamp.
    last_received: tuple[int, float] = (0, np.nan)

    def mark_changes(self) -> Bools:
        """Return, for each entry but the first, whether it differs from the previous one."""
        changed: Bools = (self.value[1:] != self.value[:-1]) | (np.diff(self.column) != 0)
        return changed


class VariantChange(NamedTuple):
    selector: int
    indices: Ints  # Of the samples after which the variant may differ.
    variants: Ints


class ModeTracker:
    def __init__(
        self, settings: EngineSettings, channels: Channels, timelines: dict[str, ModeTimeline]
    ) -> None:
        self._channels = channels
        self.categories = CategoryTable(channels)
        names = settings.build_channel_resolver().list_context_channels()
        self._inputs = {name: index for index, name in enumerate(names)}
        for name in timelines.keys() - self._inputs.keys():
            del timelines[name]
        self._timelines = [timelines.setdefault(name, ModeTimeline()) for name in self._inputs]
        self._input_by_column = np.zeros(0, np.int64)
        self._changed_at = list(map(_find_last_change, self._timelines))  # By input.
        self._operands: dict[Comparison, Records] = {}
        self._selector_ids: dict[Conditions, int] = {}
        self._selectors: list[Conditions] = []
        self._selectors_by_input: dict[int, list[int]] = defaultdict(list)
        # By selector: a timestamp, and the variant that applies from then on.
        self._constant_from, self._final_variant = np.zeros((2, 0), np.int64)
        self._outdated_selectors: set[int] = set()

    def register_selector(self, conditions: Conditions) -> int:
        if conditions not in self._selector_ids:
            selector = self._selector_ids[conditions] = len(self._selectors)
            self._selectors.append(conditions)
            self._outdated_selectors.add(selector)
            for index in self.list_inputs(selector):
                self._selectors_by_input[index].append(selector)
        return self._selector_ids[conditions]

    def list_inputs(self, selector: int) -> list[int]:
        conditions = self._selectors[selector]
        return sorted({self._inputs[item.channel] for items in conditions for item in items})

    def seed_timelines(self, latest: EncodedBatch) -> None:
        """Start each empty timeline from its channel's sample in `latest`."""
        for index, samples in self._split_by_input(latest):
            if np.isnan(self._timelines[index].value[-1]):
                self._insert_reports(index, latest[samples].sort_by_time())

    def record_modes(self, batch: EncodedBatch) -> None:
        for index, samples in self._split_by_input(batch):
            self._insert_reports(index, batch[samples])

    def select_variants(self, selectors: Ints, time: Ints) -> Ints:
        """Return the variant of each of `selectors` at the corresponding timestamp."""
        self._update_selectors()
        variants: Ints = self._final_variant[selectors]
        earlier = np.flatnonzero(time < self._constant_from[selectors])
        for selector, indices in _group_indices(selectors[earlier], earlier):
            variants[indices] = self._evaluate_selector(selector, time[indices])
        return variants

    def find_variant_changes(self, live: LiveBatch) -> Iterator[VariantChange]:
        """Yield the effect of the reports in `live`, which must have been recorded."""
        reports: dict[int, list[Ints]] = defaultdict(list)
        for index, samples in self._split_by_input(live.batch):
            if live.batch.time[samples].min() <= self._changed_at[index]:
                for selector in self._selectors_by_input[index]:
                    reports[selector].append(samples)
        for selector, parts in reports.items():
            indices = np.sort(np.concatenate(parts))
            variants = self._evaluate_selector(selector, live.clock[indices])
            changed = np.diff(variants, prepend=-1) != 0
            yield VariantChange(selector, indices[changed], variants[changed])

    def find_last_reports(self, until: int) -> Ints:
        """Return, by input, the timestamp of its last report at or before `until`."""
        times = (timeline.time for timeline in self._timelines)
        return np.array([time[time.searchsorted(until, "right") - 1] for time in times], np.int64)

    def reset(self) -> None:
        """After a clock reset, keep only the last received report: older timestamps are invalid."""
        for timeline in self._timelines:
            column, value = timeline.last_received
            timeline.time = np.array([NEVER])
            timeline.column, timeline.value = np.array([column], np.int32), np.array([value])
        self._changed_at = [NEVER] * len(self._timelines)
        self._outdated_selectors.update(range(len(self._selectors)))

    def compact_timelines(self) -> None:
        """Keep each change, the report before it, and otherwise one report a minute.

        The periodic reports show where the live timeline resumes after a recorder dump.
        """
        for timeline in self._timelines:
            if len(timeline.time) > _MAX_TIMELINE_LENGTH:
                changed = timeline.mark_changes()
                is_boundary = changed | (np.diff(timeline.time // MINUTE) != 0)
                kept = np.flatnonzero(np.append(True, is_boundary) | np.append(changed, True))
                kept = np.append(0, kept[1:][-_MAX_TIMELINE_LENGTH * 3 // 4 :])
                timeline.time, timeline.column = timeline.time[kept], timeline.column[kept]
                timeline.value = timeline.value[kept]

    def _split_by_input(self, batch: EncodedBatch) -> Iterator[tuple[int, Ints]]:
        """Yield each input that has valid samples in `batch`, with their indices."""
        if not self._inputs:
            return
        if added := self._channels.names[len(self._input_by_column) :]:
            inputs = [self._inputs.get(name, _NO_INPUT) for name in added]
            self._input_by_column = np.append(self._input_by_column, inputs)
        sample_inputs = self._input_by_column[batch.column]
        samples = np.flatnonzero((sample_inputs != _NO_INPUT) & ~np.isnan(batch.value))
        yield from _group_indices(sample_inputs[samples], samples)

    def _insert_reports(self, index: int, reports: EncodedBatch) -> None:
        timeline = self._timelines[index]
        timeline.last_received = (int(reports.column[-1]), float(reports.value[-1]))
        is_unchanged = (
            reports.time.min() >= self._changed_at[index]
            and (reports.value == timeline.value[-1]).all()
            and (reports.column == timeline.column[-1]).all()
        )
        time = np.append(timeline.time, reports.time)
        is_sorted = (np.diff(time[-len(reports) - 1 :]) >= 0).all()
        order = slice(None) if is_sorted else np.argsort(time, kind="stable")
        timeline.time = time[order]
        timeline.column = np.append(timeline.column, reports.column)[order]
        timeline.value = np.append(timeline.value, reports.value)[order]
        if not is_unchanged:
            self._changed_at[index] = _find_last_change(timeline)
            self._outdated_selectors.update(self._selectors_by_input[index])

    def _update_selectors(self) -> None:
        if added_count := len(self._selectors) - len(self._final_variant):
            self._constant_from = np.pad(self._constant_from, (0, added_count))
            self._final_variant = np.pad(self._final_variant, (0, added_count))
        while self._outdated_selectors:
            selector = self._outdated_selectors.pop()
            changes = (self._changed_at[index] for index in self.list_inputs(selector))
            self._constant_from[selector] = max(changes)
            (self._final_variant[selector],) = self._evaluate_selector(
                selector, np.array([FOREVER])
            )

    def _evaluate_selector(self, selector: int, time: Ints) -> Ints:
        self.categories.update_table()
        states = {}
        for index in self.list_inputs(selector):
            timeline = self._timelines[index]
            entry = timeline.time.searchsorted(time, "right") - 1
            states[index] = self.categories.decode_samples(
                timeline.column[entry], timeline.value[entry]
            )
        conditions = self._selectors[selector]
        holds = np.ones((len(conditions), len(time)), bool)
        for row, comparisons in zip(holds, conditions, strict=True):
            for comparison in comparisons:
                row &= self._compare_states(comparison, *states[self._inputs[comparison.channel]])
        variants: Ints = holds.argmax(axis=0)
        return variants

    def _compare_states(self, comparison: Comparison, number: Floats, label: Ints) -> Bools:
        """Every comparison with an unknown value is false."""
        if comparison not in self._operands:
            enumeration = self._channels.resolve_settings(comparison.channel).enumeration
            texts = [comparison.value, *list_shared_codes([comparison.value], enumeration)]
            self._operands[comparison] = self.categories.encode_states(texts, enumeration)
        operand, *shared_codes = self._operands[comparison]
        if comparison.operator in _ORDERINGS:
            return np.asarray(_ORDERINGS[comparison.operator](number, operand["number"]))
        is_equal: Bools = (number == operand["number"]) | (label == operand["label"])
        for code in shared_codes:
            is_equal |= number == code["number"]
        is_known: Bools = ~np.isnan(number) | (label != NO_LABEL)
        return is_equal if comparison.operator == "==" else is_known & ~is_equal


def _find_last_change(timeline: ModeTimeline) -> int:
    return int(timeline.time[1:][timeline.mark_changes()].max(initial=NEVER))


def _group_indices(keys: Ints, indices: Ints) -> Iterator[tuple[int, Ints]]:
    """Yield each distinct key with its `indices`, in their original order."""
    if len(keys):
        order = np.argsort(keys, kind="stable")
        for group in np.split(order, np.flatnonzero(np.diff(keys[order])) + 1):
            yield int(keys[group[0]]), indices[group]
