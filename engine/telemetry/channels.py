"""A source's channels, numbered as columns in order of first appearance.

A channel's numeric and categorical values go to separate columns. A sensor that temporarily
reports `ERR`, or a mode sent sometimes as a name and sometimes as a code, therefore does not
corrupt the state learned for that channel.
"""

from collections import Counter, defaultdict
from functools import cached_property
from typing import NamedTuple

import msgspec
import numpy as np

from midwatch.detectors.protocol import Bools, ChannelKind, Floats, Layout
from midwatch.engine.settings.channel_schema import ChannelSettings
from midwatch.engine.settings.schema import EngineSettings
from midwatch.engine.settings.values import normalize_state
from midwatch.engine.telemetry.encoded_batch import INFINITE, EncodedBatch
from midwatch.engine.telemetry.samples import INVALID, NO_CATEGORY, STALE, Codes, Samples

REJECTED = -1
# Stands for text over `caps.words` or `caps.name_length` on a channel that limits need.
OVERFLOW_CATEGORY = "(text over the caps)"
_MAX_OVER_CAP_NAMES = 20
# Channels that limits need are accepted past `caps.channels`. A pattern matches unboundedly many.
_MAX_CHECKED_OVER_CAP = 100_000
_TRAITS_DTYPE = np.dtype(
    [
        ("kind", np.int8),
        ("categorical", bool),
        ("monitored", bool),
        ("excluded", bool),
        ("on_change", np.int8),  # 1 or 0 if configured, else -1.
        ("stale_after", np.int64),
    ]
)


class _Traits(NamedTuple):
    """One record of `_TRAITS_DTYPE`."""

    kind: ChannelKind
    categorical: bool
    monitored: bool
    excluded: bool
    on_change: int
    stale_after: int


class Column(msgspec.Struct):
    name: str
    categories: dict[str, int] | None  # Code by category; None for a numeric column.


class ChannelTable(msgspec.Struct):
    columns: list[Column] = []
    units: dict[str, str] = {}
    over_cap: list[str] = []


class Channels:
    def __init__(self, settings: EngineSettings, table: ChannelTable) -> None:
        self._settings = settings
        self.resolve_settings = settings.build_channel_resolver()
        self.table = table
        self.names: list[str] = []
        self.category_count = 0  # Of all columns.
        self.configured: list[ChannelSettings] = []
        self.traits = np.zeros(0, _TRAITS_DTYPE)
        self._numeric_columns: dict[str, int] = {}
        self._categorical_columns: dict[str, int] = {}
        self._named_states: dict[int, dict[str, str]] = {}  # By column, then normalized name.
        # A cache of the last lookup: consecutive blocks usually have the same `names`.
        self._last_names: list[str] = []
        self._last_columns = np.zeros(0, np.int32)
        for column in table.columns:
            self._index_column(column)
        self._extend_traits()

    def __len__(self) -> int:
        return len(self.names)

    def get_layout(self, step: int, width: int) -> Layout:
        traits = self.traits[:width]
        return Layout(step, traits["kind"].copy(), traits["monitored"].copy())

    def get_columns(self, name: str) -> list[int]:
        lookups = (self._numeric_columns, self._categorical_columns)
        return [lookup[name] for lookup in lookups if name in lookup]

    def is_excluded(self, name: str) -> bool:
        return any(self.traits["excluded"][column] for column in self.get_columns(name))

    def list_channels_at_word_cap(self) -> list[str]:
        """Return the channels, except excluded ones, that can accept no new category."""
        if self.category_count < (cap := self._settings.caps.words):
            return []
        return [
            column.name
            for column, configured in zip(self.table.columns, self.configured, strict=True)
            if len(column.categories or ()) >= cap
            and (configured.role != "excluded" or configured.has_checks)
        ]

    def get_unit(self, column: int) -> str | None:
        return self.configured[column].unit or self.table.units.get(self.names[column])

    def get_category(self, column: int, value: float) -> str | None:
        categories = self.table.columns[column].categories
        return list(categories)[int(value)] if categories and 0 <= value < len(categories) else None

    def adopt_columns(self, columns: list[Column]) -> bool:
        """Return True if a bundle's `columns` are a prefix of these. An empty table copies them."""
        if not self.names:
            for column in columns:
                self.table.columns.append(
                    Column(column.name, column.categories and dict(column.categories))
                )
                self._index_column(self.table.columns[-1])
            self._extend_traits()
        return len(columns) <= len(self) and all(
            bundle_column.name == own_column.name
            and (bundle_column.categories or {}).items() <= (own_column.categories or {}).items()
            for bundle_column, own_column in zip(columns, self.table.columns, strict=False)
        )

    def encode(
        self, samples: Samples, now: int = 0, outcomes: Counter[str] | None = None
    ) -> EncodedBatch:
        """Encode `samples`. A rejected sample gets the column REJECTED.

        New channels and categories are registered only if `outcomes` is given; rejections are
        counted in it. `now` is the time of receipt of samples that have none.
        """
        flagged = samples.flags & (INVALID | STALE) != 0
        has_category = (
            np.zeros(len(samples), bool)
            if samples.category is None
            else samples.category != NO_CATEGORY
        )
        unusable = ~(np.isfinite(samples.value) | has_category | flagged)
        flags, value = samples.flags, np.where(flagged, np.nan, samples.value)
        if unusable.any():
            # A limit check must see a value that is not finite. For all else it is invalid.
            is_checked = unusable & self._mark_checked(samples, unusable)
            is_infinite = is_checked & np.isinf(value)
            flags = flags | is_checked * np.uint8(INVALID) | is_infinite * np.uint8(INFINITE)
            value = np.where(is_infinite, np.copysign(np.nan, value), value)
            value[is_checked & ~is_infinite] = np.nan
            unusable &= ~is_checked
        column = self._look_up_columns(samples, has_category)
        if outcomes is not None:
            if (unknown := (column == REJECTED) & ~unusable).any():
                self._register_columns(samples[unknown], has_category[unknown], outcomes)
                column = self._look_up_columns(samples, has_category)
            outcomes["not_finite"] += int(np.count_nonzero(unusable))
            self._record_units(samples)
        column[unusable] = REJECTED
        if (
            samples.category is not None
            and (to_encode := has_category & (column != REJECTED) & ~flagged).any()
        ):
            codes = self._encode_categories(
                column[to_encode], samples.category[to_encode], samples, outcomes
            )
            value[to_encode] = codes
            column[np.flatnonzero(to_encode)[np.isnan(codes)]] = REJECTED
        received = np.full(len(samples), now) if samples.received is None else samples.received
        return EncodedBatch(column, samples.time, value, flags, received)

    def _mark_checked(self, samples: Samples, selected: Bools) -> Bools:
        """Mark the samples of channels with limits, among the channels of `selected` samples."""
        has_checks = np.zeros(len(samples.names), bool)
        for code in np.unique(samples.channel[selected]).tolist():
            name = samples.names[code]
            if columns := self.get_columns(name):
                has_checks[code] = self.configured[columns[0]].has_checks
            elif len(name) <= self._settings.caps.name_length:
                has_checks[code] = self.resolve_settings(name).has_checks
        marked: Bools = has_checks[samples.channel]
        return marked

    @cached_property
    def _context_channels(self) -> set[str]:
        return set(self.resolve_settings.list_context_channels())

    @cached_property
    def _context_states(self) -> dict[str, list[str]]:
        """By channel, the states that select the limits of other channels."""
        states = defaultdict(list)
        for key, _ in self.resolve_settings.list_entries():
            for name, state in self.resolve_settings(key).list_context_states():
                states[name].append(state)
        return states

    def _find_substitute_category(self, column: int, text: str) -> str | None:
        """Return the category for `text` that is over a cap, or None if no limit needs it.

        A state that the settings name keeps its identity, so the number of substitutes is bounded.
        """
        name, entry = self.names[column], self.configured[column]
        if not (entry.has_checks or name in self._context_channels):
            return None
        if column not in self._named_states:
            states = [*entry.list_checked_states(), *self._context_states.get(name, ())]
            states += [*map(str, entry.enumeration), *entry.enumeration.values()]
            self._named_states[column] = {normalize_state(state): state for state in states}
        return self._named_states[column].get(normalize_state(text), OVERFLOW_CATEGORY)

    def _is_over_cap(self, name: str) -> bool:
        """Whether a new column exceeds `caps.channels`. One named in the settings never does."""
        is_full = len(self) >= self._settings.caps.channels
        return is_full and not self.resolve_settings.has_exact_entry(name)

    def _is_needed_by_limits(self, name: str) -> bool:
        return len(self) < self._settings.caps.channels + _MAX_CHECKED_OVER_CAP and (
            name in self._context_channels or self.resolve_settings(name).has_checks
        )

    def _look_up_columns(self, samples: Samples, has_category: Bools) -> Codes:
        names, channel = samples.names, samples.channel
        if len(names) > 4 * len(channel):
            used, channel = np.unique(channel, return_inverse=True)  # type: ignore[assignment]
            names = [names[code] for code in used]
        if (names := list(names)) != self._last_names:
            self._last_names = names
            self._last_columns = np.array(
                [self._numeric_columns.get(name, REJECTED) for name in names], np.int32
            )
        column: Codes = self._last_columns[channel]
        if has_category.any():
            categorical_columns = np.array(
                [self._categorical_columns.get(name, REJECTED) for name in names], np.int32
            )
            column[has_category] = categorical_columns[channel[has_category]]
        return column

    def _register_columns(
        self, samples: Samples, has_category: Bools, outcomes: Counter[str]
    ) -> None:
        caps = self._settings.caps
        keys = samples.channel.astype(np.int64) * 2 + has_category
        keys = keys.astype(np.min_scalar_type(keys.max()))  # NumPy radix sorts up to 16 bits.
        _, first_indices, counts = np.unique(keys, return_index=True, return_counts=True)
        for index, count in sorted(zip(first_indices.tolist(), counts.tolist(), strict=True)):
            name = samples.names[samples.channel[index]]
            if not 0 < len(name) <= caps.name_length:
                outcomes["name_length"] += count
                continue
            if self._is_over_cap(name):
                over_cap = self.table.over_cap
                if len(over_cap) < _MAX_OVER_CAP_NAMES and name not in over_cap:
                    over_cap.append(name)
                if not self._is_needed_by_limits(name):
                    outcomes["over_channel_cap"] += count
                    continue
            self.table.columns.append(Column(name, {} if has_category[index] else None))
            self._index_column(self.table.columns[-1])
        self._extend_traits()

    def _encode_categories(
        self, column: Codes, category: Codes, samples: Samples, outcomes: Counter[str] | None
    ) -> Floats:
        caps = self._settings.caps
        keys = column.astype(np.int64) * len(samples.categories) + category
        _, first_indices, inverse, counts = np.unique(
            keys, return_index=True, return_inverse=True, return_counts=True
        )
        codes = np.full(len(first_indices), np.nan)
        for pair in np.argsort(first_indices):
            column_index = int(column[first_indices[pair]])
            categories = self.table.columns[column_index].categories
            text = samples.categories[category[first_indices[pair]]]
            assert categories is not None
            is_too_long = len(text) > caps.name_length
            if text not in categories and (is_too_long or len(categories) >= caps.words):
                if (substitute := self._find_substitute_category(column_index, text)) is None:
                    if outcomes is not None:
                        reason = "name_length" if is_too_long else "over_word_cap"
                        outcomes[reason] += int(counts[pair])
                    continue
                text = substitute
            if outcomes is not None and text not in categories:
                categories[text] = len(categories)
                self.category_count += 1
            codes[pair] = categories.get(text, np.nan)
        if outcomes is not None:
            for pair in np.flatnonzero(~np.isnan(codes)):
                column_index = int(column[first_indices[pair]])
                if self._numeric_columns.get(self.names[column_index], column_index) < column_index:
                    outcomes["word_for_number"] += int(counts[pair])
        sample_codes: Floats = codes[inverse]
        return sample_codes

    def _record_units(self, samples: Samples) -> None:
        if samples.units.items() <= self.table.units.items():
            return
        for name, unit in samples.units.items():
            if name in self._numeric_columns and len(unit) <= self._settings.caps.name_length:
                self.table.units[name] = unit

    def _index_column(self, column: Column) -> None:
        lookup = self._numeric_columns if column.categories is None else self._categorical_columns
        configured = self.resolve_settings(column.name)
        if self._is_over_cap(column.name) and configured.has_checks:
            configured = configured.model_copy(update={"role": "excluded"})
        lookup[column.name] = len(self)
        self.category_count += len(column.categories or ())
        self.names.append(column.name)
        self._last_names = []
        self.configured.append(configured)

    def _extend_traits(self) -> None:
        known_count = len(self.traits)
        added = map(
            _compute_traits,
            self.table.columns[known_count:],
            self.configured[known_count:],
            strict=True,
        )
        self.traits = np.concatenate([self.traits, np.array(list(added), _TRAITS_DTYPE)])


def _compute_traits(column: Column, configured: ChannelSettings) -> _Traits:
    kind = ChannelKind[(configured.kind or "number").upper()]
    categorical = column.categories is not None
    unexpected_categories = categorical and configured.kind in ("number", "counter")
    if categorical and kind != ChannelKind.COMMAND:
        kind = ChannelKind.STATE
    excluded = configured.role == "excluded" or unexpected_categories
    monitored = configured.role == "monitored" and kind != ChannelKind.COMMAND and not excluded
    on_change = -1 if configured.on_change is None else int(configured.on_change)
    return _Traits(
        kind=kind,
        categorical=categorical,
        monitored=monitored,
        excluded=excluded,
        on_change=on_change,
        stale_after=0 if unexpected_categories else configured.stale_after or 0,
    )
