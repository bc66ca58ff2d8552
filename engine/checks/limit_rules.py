"""Compiles each channel's limit settings to the arrays that the limit kernel reads.

A *rule* is one level of one quantity. A channel has one row of rules for each variant of its
selector (see `modes`). Rules of equal quantity and severity occupy the same *slot* in every row, so
that persistence continues across a change of mode. Slots are ordered from most to least severe.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from hashlib import blake2b
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from midwatch.detectors.protocol import Ints
from midwatch.engine.checks.categories import STATE_DTYPE, list_shared_codes
from midwatch.engine.checks.modes import ModeTracker
from midwatch.engine.message import SEVERITIES
from midwatch.engine.settings.channel_schema import (
    LEVEL_KEYS,
    ChannelSettings,
    CheckSettings,
    Comparison,
    Limits,
    Range,
)
from midwatch.engine.settings.schema import EngineSettings
from midwatch.engine.settings.values import normalize_state
from midwatch.engine.telemetry.channels import Channels
from midwatch.engine.telemetry.encoded_batch import Records

# Quantities. The first three correspond to LEVEL_KEYS.
VALUE, DELTA, RATE, ALARM_STATES, EXPECTED_STATES = range(5)
DISABLED = -1  # The variant has no rule in this slot.
NO_SELECTOR = -1


class Rule(NamedTuple):
    quantity: int = DISABLED
    severity: int = 0  # Index into SEVERITIES.
    low: float = -math.inf
    high: float = math.inf
    low_inclusive: bool = True
    high_inclusive: bool = True
    persistence: int = 0
    min_violations: int = 1
    hysteresis: float = 0.0
    # The tightest bounds of this quantity in the variant. Magnitudes are measured from these, so
    # that they are comparable between levels.
    inner_low: float = -math.inf
    inner_high: float = math.inf
    first_state: int = 0  # Index into `LimitRules.states`.
    state_count: int = 0
    expected_count: int = 0  # The leading states that are expected; other levels cover the rest.


class _ColumnRules(NamedTuple):
    # The first column with this name. It holds the state, so that a channel's numeric and
    # categorical samples share one episode.
    owner: int
    first_slot: int = 0
    slot_count: int = 0
    first_rule: int = 0
    selector: int = NO_SELECTOR
    digest: int = 0  # Of the settings that the rules were compiled from; 0 if there are none.
    on_change: int = -1  # 1 or 0 if configured.
    is_state: bool = False
    expects_number: bool = False
    has_only_value_rules: bool = False
    # Whether any rule can be applied to a number, and to a name that has no code.
    accepts_numbers: bool = False
    accepts_names: bool = False


def _create_dtype(record_type: type) -> np.dtype[Any]:
    return np.dtype(list(record_type.__annotations__.items()), align=True)


_RULE_DTYPE, _COLUMN_DTYPE = _create_dtype(Rule), _create_dtype(_ColumnRules)

type _RuleStates = tuple[Rule, tuple[str, ...]]


class LimitRules:
    """The rules of a source's columns. Live and playback checks share one instance."""

    def __init__(self, settings: EngineSettings, channels: Channels, modes: ModeTracker) -> None:
        self.channels, self.modes = channels, modes
        self.is_configured = settings.has_any_checks()
        self.columns: Records = np.zeros(0, _COLUMN_DTYPE)
        self.rules: Records = np.zeros(0, _RULE_DTYPE)
        self.states: Records = np.zeros(0, STATE_DTYPE)
        self.rule_list: list[Rule] = []
        self.state_names: list[str] = []  # Parallel to `states`.
        # By slot: its owner column, and a key that identifies it under other settings.
        self.slot_keys: list[tuple[int, int]] = []
        self.owners_by_selector: dict[int, list[int]] = defaultdict(list)
        # By selector, its inputs. Shorter rows repeat their first input.
        self.selector_inputs: Ints = np.zeros((0, 0), np.int64)
        self._column_list: list[_ColumnRules] = []
        self._state_parts = [self.states]

    def update_rules(self) -> None:
        """Compile the columns that were registered since the previous call."""
        self.modes.categories.update_table()
        if (known_count := len(self.columns)) == len(self.channels):
            return
        for column in range(known_count, len(self.channels)):
            owner = min(self.channels.get_columns(self.channels.names[column]))
            self._column_list.append(
                self._compile_column(column) if owner == column else self._column_list[owner]
            )
        added_columns = np.array(self._column_list[known_count:], _COLUMN_DTYPE)
        added_rules = np.array(self.rule_list[len(self.rules) :], _RULE_DTYPE)
        self.columns = np.concatenate([self.columns, added_columns], dtype=_COLUMN_DTYPE)
        self.rules = np.concatenate([self.rules, added_rules], dtype=_RULE_DTYPE)
        self.states = np.concatenate(self._state_parts)
        self._state_parts = [self.states]
        if len(self.selector_inputs) < len(self.owners_by_selector):
            rows = list(map(self.modes.list_inputs, range(len(self.owners_by_selector))))
            width = max(map(len, rows))
            self.selector_inputs = np.array([row + row[:1] * (width - len(row)) for row in rows])

    def _compile_column(self, column: int) -> _ColumnRules:
        entry = self.channels.configured[column]
        traits = _ColumnRules(
            owner=column,
            on_change=-1 if entry.on_change is None else int(entry.on_change),
            is_state=entry.kind == "state",
        )
        if not entry.has_checks:
            return traits
        variants = list(_expand_variants(entry))
        rows = [_assign_slots(rules) for _, rules in variants]
        keys = sorted({key for row in rows for key in row})
        first_slot, first_rule = len(self.slot_keys), len(self.rule_list)
        first_part = len(self._state_parts)
        self.slot_keys += [(column, key) for key in keys]
        for row in rows:
            for key in keys:
                self._add_rule(*row.get(key, (Rule(), ())), entry)
        selector = NO_SELECTOR
        if len(variants) > 1:
            selector = self.modes.register_selector(tuple(items for items, _ in variants))
            self.owners_by_selector[selector].append(column)
        inputs = (variants, entry.enumeration, entry.on_change, entry.kind)
        quantities = {rule.quantity for rule in self.rule_list[first_rule:]}
        has_codes = any(
            not np.isnan(states["number"]).all() for states in self._state_parts[first_part:]
        )
        return traits._replace(
            first_slot=first_slot,
            slot_count=len(keys),
            first_rule=first_rule,
            selector=selector,
            digest=int.from_bytes(blake2b(repr(inputs).encode(), digest_size=7).digest()) or 1,
            expects_number=entry.kind in ("number", "counter") or bool(entry.unit),
            has_only_value_rules=quantities == {VALUE},
            accepts_numbers=has_codes or not quantities <= {DISABLED, ALARM_STATES},
            accepts_names=not quantities.isdisjoint({ALARM_STATES, EXPECTED_STATES}),
        )

    def _add_rule(self, rule: Rule, states: tuple[str, ...], entry: ChannelSettings) -> None:
        if states:
            states += tuple(list_shared_codes(states, entry.enumeration))
            rule = rule._replace(first_state=len(self.state_names), state_count=len(states))
            self.state_names += states
            self._state_parts.append(self.modes.categories.encode_states(states, entry.enumeration))
        self.rule_list.append(rule)


def _expand_variants(
    entry: ChannelSettings,
) -> Iterator[tuple[tuple[Comparison, ...], list[_RuleStates]]]:
    """Yield each condition with its rules, in order of precedence. The last condition is empty."""
    for context in (*entry.contexts, None):
        overridden = context.model_fields_set - {"when"} if context else set()
        checks: CheckSettings = (
            entry.model_copy(update={key: getattr(context, key) for key in overridden})
            if overridden
            else entry
        )
        modes_by_channel: dict[str, dict[str, None]] = defaultdict(dict)
        for level in (level for key in LEVEL_KEYS for level in checks.get_levels(key)):
            if level.mode_channel:
                modes = map(normalize_state, level.modes)
                modes_by_channel[level.mode_channel] |= dict.fromkeys(modes)
        # None stands for any other mode. It is last, so a listed mode takes precedence.
        for combination in product(*([*modes, None] for modes in modes_by_channel.values())):
            active_modes = dict(zip(modes_by_channel, combination, strict=True))
            comparisons = tuple(
                Comparison(channel=channel, value=mode)
                for channel, mode in active_modes.items()
                if mode is not None
            )
            when = tuple(context.when) if context else ()
            yield when + comparisons, list(_create_rules(checks, active_modes))


def _create_rules(checks: CheckSettings, modes: dict[str, str | None]) -> Iterator[_RuleStates]:
    for quantity, key in enumerate(LEVEL_KEYS):
        rules = [
            _create_rule(quantity, level, bounds)
            for level in checks.get_levels(key)
            if (bounds := _get_mode_range(level, modes)).has_bounds
        ]
        if rules:
            low, high = max(rule.low for rule in rules), min(rule.high for rule in rules)
            yield from ((rule._replace(inner_low=low, inner_high=high), ()) for rule in rules)
    # `expected_states` of the channel overrides its levels, which can then give the severity of
    # the remaining states.
    expected = checks.expected_states or []
    exempt = set(map(normalize_state, expected))
    listed: list[str] = []
    for level in checks.get_levels():
        states = [name for name in level.alarm_states or () if normalize_state(name) not in exempt]
        if states:
            listed += states
            yield _create_rule(ALARM_STATES, level), tuple(states)
        if level.expected_states is not None:
            names = (*level.expected_states, *expected)
            yield _create_rule(EXPECTED_STATES, level)._replace(expected_count=len(names)), names
    if checks.expected_states is not None:
        rule = _create_rule(EXPECTED_STATES, Limits())._replace(expected_count=len(expected))
        yield rule, (*expected, *listed)


def _get_mode_range(level: Limits, modes: dict[str, str | None]) -> Range:
    active_mode = modes.get(level.mode_channel or "")
    ranges = (item for mode, item in level.modes.items() if normalize_state(mode) == active_mode)
    return next(ranges, level)


def _create_rule(quantity: int, level: Limits, bounds: Range | None = None) -> Rule:
    return Rule(
        quantity=quantity,
        severity=SEVERITIES.index(level.severity),
        low=bounds.low if bounds and bounds.low is not None else -math.inf,
        high=bounds.high if bounds and bounds.high is not None else math.inf,
        low_inclusive=not bounds or bounds.low is None or bounds.low_inclusive,
        high_inclusive=not bounds or bounds.high is None or bounds.high_inclusive,
        persistence=level.persistence or 0,
        min_violations=level.min_violations,
        hysteresis=level.hysteresis,
    )


def _assign_slots(rules: list[_RuleStates]) -> dict[int, _RuleStates]:
    """Key `rules` by descending severity, then quantity, then order. The keys are stored."""
    counts: Counter[int] = Counter()
    slots = {}
    for rule, states in rules:
        group = (len(SEVERITIES) - rule.severity) << 40 | rule.quantity << 32
        slots[group + counts[group]] = (rule, states)
        counts[group] += 1
    return slots
