"""Converts the alarms of a parameter type to the limits and contexts of a channel."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import chain, product
from typing import Any, NamedTuple

from midwatch.daemon.mission_database.model import (
    OPERATORS,
    Comparison,
    Condition,
    Reference,
    ScalarType,
)
from midwatch.daemon.mission_database.xtce.references import ReferenceReader, parse_operand
from midwatch.daemon.mission_database.xtce.xml_tree import Element, UnsupportedError

SEVERITY_BY_LEVEL = {
    "watch": "WATCH",
    "warning": "WARNING",
    "distress": "WARNING",
    "critical": "CRITICAL",
    "severe": "CRITICAL",
}
_RANGE_TAGS = {f"{level.title()}Range": level for level in SEVERITY_BY_LEVEL}
_CONDITION_TAGS = {f"{level.title()}Alarm": level for level in SEVERITY_BY_LEVEL}
_NEGATED_OPERATORS = {"==": "!=", "!=": "==", "<": ">=", "<=": ">", ">": "<=", ">=": "<"}
_MAX_ALTERNATIVES = 64  # Of a condition in disjunctive normal form. Each becomes a context.
_LITERAL_ALTERNATIVES = re.compile(r"\^?\(?([\w -]+(?:\|[\w -]+)*)\)?\$?")

type Level = dict[str, Any]  # The keys of `Limits`.
type Checks = dict[str, list[Level]]  # By `limits`, `delta_limits` or `rate_limits`.


class Test(NamedTuple):
    """A comparison in a context."""

    reference: Reference
    operator: str
    value: Any


@dataclass
class _Alarm:
    checks: Checks = field(default_factory=dict)
    bands: list[Level] = field(default_factory=list)  # Ranges whose inside is the violation.


@dataclass
class ChannelAlarms:
    checks: Checks
    contexts: list[tuple[list[Test], Checks]]

    def build_keys(self, name_index: int) -> dict[str, Any]:
        """Return the keys of `ChannelSettings`. `name_index` is into `Reference.list_names`."""
        contexts = [
            {
                "when": [
                    {
                        "channel": reference.list_names()[name_index],
                        "operator": operator,
                        "value": value,
                    }
                    for reference, operator, value in tests
                ],
                **checks,
            }
            for tests, checks in self.contexts
        ]
        return self.checks | {"contexts": contexts} if contexts else self.checks


class AlarmReader:
    """Reads the alarms of one channel. Passes what it cannot convert to `report_error`."""

    def __init__(
        self,
        channel: Reference,
        references: ReferenceReader,
        report_error: Callable[[UnsupportedError], None],
    ) -> None:
        self._channel, self._references, self._report_error = channel, references, report_error

    def read_alarms(
        self, default: Element | None, context_list: Element | None, validity: Element | None
    ) -> ChannelAlarms:
        cases: list[tuple[list[Test], _Alarm]] = []
        if validity:
            cases += [(tests, _Alarm()) for tests in self._read_context(validity, negate=True)]
        for element in context_list.find_all("*") if context_list else ():
            if match := element.find_child("ContextMatch"):
                alarm = self._read_alarm(element)
                cases += [(tests, alarm) for tests in self._read_context(match, negate=False)]
            else:
                self._report_error(UnsupportedError(element, "has no ContextMatch"))
        default_alarm = self._read_alarm(default) if default else _Alarm()
        if not cases and not default_alarm.bands:
            return ChannelAlarms(default_alarm.checks, [])
        cases.append(([], default_alarm))
        variants = [variant for case in cases for variant in self._expand_bands(*case)]
        last_index = next(index for index, (tests, _) in enumerate(variants) if not tests)
        checks = variants[last_index][1]
        if not any(variant_checks for _, variant_checks in variants):
            return ChannelAlarms({}, [])
        # An XTCE context replaces the whole alarm, and ours only the keys that it sets.
        disabled: Checks = {key: [] for key in ("limits", *checks)}
        return ChannelAlarms(
            checks, [(tests, disabled | levels) for tests, levels in variants[:last_index]]
        )

    def _expand_bands(self, tests: list[Test], alarm: _Alarm) -> list[tuple[list[Test], Checks]]:
        """Express each band as an upper limit at its start, which applies only up to its end."""
        variants = []
        bands = sorted(alarm.bands, key=lambda band: (band["high"], band["high_inclusive"]))
        for index, band in enumerate(bands):
            end = Test(self._channel, "<=" if band["high_inclusive"] else "<", band["high"])
            levels = [_invert_bound(remaining, "low") for remaining in bands[index:]]
            limits = alarm.checks.get("limits", []) + levels
            variants.append(([*tests, end], alarm.checks | {"limits": limits}))
        return [*variants, (tests, alarm.checks)]

    def _read_context(self, element: Element, negate: bool) -> list[list[Test]]:
        try:
            condition = self._references.read_criteria(element)
            alternatives = [
                [_convert_comparison(element, term) for term in terms]
                for terms in _normalize_condition(element, condition, negate)
            ]
            if (label := _find_ambiguous_label(alternatives)) is not None:
                problem = f"depends on which code of {label[:40]!r} was sent, which is not known"
                raise UnsupportedError(element, problem)
            return alternatives
        except UnsupportedError as error:
            element.mark_subtree_read()
            error.reason += f"; the default alarm applies regardless of this {element.tag}"
            self._report_error(error)
            return []

    def _read_alarm(self, element: Element) -> _Alarm:
        alarm = _Alarm()
        for parent in element.find_all("*"):
            if parent.tag in ("ContextMatch", "AncillaryDataSet"):
                continue
            if not parent.tag.endswith(("Ranges", "AlarmList", "AlarmConditions")):
                self._report_error(UnsupportedError(parent, "is not supported"))
                continue
            for child in parent.find_all("*"):
                try:
                    self._read_level(parent, child, alarm)
                except UnsupportedError as error:
                    child.mark_subtree_read()
                    self._report_error(error)
        try:
            if severity := _get_severity(element, "defaultAlarmLevel", "normal"):
                listed = [
                    state
                    for parent in element.children
                    if parent.tag.endswith("AlarmList")
                    for child in parent.children
                    for state in self._read_states(child)
                ]
                level: Level = {"expected_states": listed, "severity": severity}
                alarm.checks.setdefault("limits", []).append(level)
            if (count := min(element.get_integer("minViolations", "1"), 10**9)) > 1:
                for levels in (alarm.bands, *alarm.checks.values()):
                    for level in levels:
                        level["min_violations"] = count
            if element.get_integer("minConformance", "1") > 1:
                raise UnsupportedError(element, "minConformance is ignored")
        except UnsupportedError as error:
            self._report_error(error)
        return alarm

    def _read_level(self, parent: Element, element: Element, alarm: _Alarm) -> None:
        if element.tag in ("EnumerationAlarm", "StringAlarm"):
            if severity := _get_severity(element, "alarmLevel"):
                _add_states(alarm, self._read_states(element), severity)
        elif element.tag in _CONDITION_TAGS:
            self._read_condition_level(element, alarm)
        elif element.tag in _RANGE_TAGS or element.tag == "Range":
            severity = _get_severity(element, "level", _RANGE_TAGS.get(element.tag))
            if not severity or self._channel.type.is_categorical:
                problem = "applies only to numbers" if severity else "level normal has no effect"
                raise UnsupportedError(element, problem)
            level = _read_bounds(element) | {"severity": severity}
            form = element.attributes.get("rangeForm") or parent.attributes.get("rangeForm")
            if parent.tag.startswith("Change"):
                self._add_change_level(parent, element, level, alarm)
            elif "low" in level or "high" in level:
                _add_range(alarm, level, is_inside=form == "inside")
        elif element.tag != "AncillaryDataSet":
            raise UnsupportedError(element, "is not supported")

    def _add_change_level(
        self, parent: Element, element: Element, level: Level, alarm: _Alarm
    ) -> None:
        for attribute, value in (("changeBasis", "percentageChange"), ("rangeForm", "inside")):
            if parent.attributes.get(attribute) == value:
                raise UnsupportedError(parent, f"{attribute} {value} is not supported")
        is_delta = parent.attributes.get("changeType") == "changePerSample"
        span = "spanOfInterestInSamples" if is_delta else "spanOfInterestInSeconds"
        if parent.get_number(span, "1") > 1:
            problem = f"{span} is ignored; the change is from the previous sample"
            self._report_error(UnsupportedError(parent, problem))
        # XTCE limits the magnitude of the change. Only a negative minimum implies a signed one.
        if level.get("low", 0) >= 0:
            if level.pop("low", 0) > 0 or not level.pop("low_inclusive", True):
                self._report_error(UnsupportedError(element, "a minimum change is not supported"))
            level.pop("low_inclusive", None)
            if "high" not in level:
                return
            level["high"] = abs(level["high"])
            level |= {"low": -level["high"], "low_inclusive": level["high_inclusive"]}
        alarm.checks.setdefault("delta_limits" if is_delta else "rate_limits", []).append(level)

    def _read_states(self, element: Element) -> list[str]:
        if element.tag == "StringAlarm":
            if match := _LITERAL_ALTERNATIVES.fullmatch(element.get_text("matchPattern")):
                return match[1].split("|")
            raise UnsupportedError(element, "matchPattern is not a list of literal values")
        text = element.get_text("enumerationLabel", element.attributes.get("enumerationValue"))
        if (state := parse_operand(text, self._channel.type, is_calibrated=True)) is None:
            raise UnsupportedError(element, f"the enumeration has no label {text[:40]!r}")
        return [self._get_label(element, state)]

    def _get_label(self, element: Element, state: Any) -> str:
        """Return the label of `state`. Report a code that shares its label with other codes."""
        if isinstance(state, str):
            return state
        scalar = self._channel.type
        label = scalar.find_label(state)
        if label in _group_shared_codes(scalar):
            self._report_error(UnsupportedError(element, f"applies to every code of {label!r}"))
        return label

    def _read_condition_level(self, element: Element, alarm: _Alarm) -> None:
        severity = SEVERITY_BY_LEVEL[_CONDITION_TAGS[element.tag]]
        condition = self._references.read_criteria(element)
        for terms in _normalize_condition(element, condition, negate=False):
            tests = [_convert_comparison(element, term) for term in terms]
            if {test.reference.path for test in tests} != {self._channel.path}:
                raise UnsupportedError(element, "a condition on another parameter is not supported")
            operators, level = [test.operator for test in tests], dict[str, Any](severity=severity)
            if self._channel.type.is_categorical:
                states = [self._get_label(element, test.value) for test in tests]
                if operators == ["=="]:
                    _add_states(alarm, states, severity)
                elif set(operators) == {"!="}:
                    level["expected_states"] = states
                    alarm.checks.setdefault("limits", []).append(level)
                else:
                    raise UnsupportedError(element, "states can be compared only by == or !=")
                continue
            for key, is_inclusive, value in _iterate_bounds(tests):
                if key in level:
                    raise UnsupportedError(element, "the condition is not one range")
                level |= {key: value, f"{key}_inclusive": is_inclusive}
            _add_range(alarm, level, is_inside=operators != ["!="])


def _iterate_bounds(tests: list[Test]) -> Iterator[tuple[str, bool, object]]:
    for _, operator, value in tests:
        for key in {"<": ["high"], ">": ["low"]}.get(operator[0], ["low", "high"]):
            yield key, operator.endswith("="), value


def _get_severity(element: Element, attribute: str, default: str | None = None) -> str | None:
    """Return None for the level `normal`."""
    level = element.get_text(attribute, default).lower()
    if level != "normal" and level not in SEVERITY_BY_LEVEL:
        raise UnsupportedError(element, f"{attribute} {level[:40]!r} is not an alarm level")
    return SEVERITY_BY_LEVEL.get(level)


def _read_bounds(element: Element) -> Level:
    level: Level = {}
    for attribute in element.attributes:
        if attribute in ("minInclusive", "minExclusive", "maxInclusive", "maxExclusive"):
            key = "low" if attribute.startswith("min") else "high"
            if math.isfinite(bound := element.get_number(attribute)):
                level |= {key: bound, f"{key}_inclusive": attribute.endswith("Inclusive")}
        elif attribute not in ("rangeForm", "level"):
            raise UnsupportedError(element, f"the attribute {attribute[:40]} is unknown")
    if level.get("low", -math.inf) > level.get("high", math.inf):
        raise UnsupportedError(element, f"the minimum {level['low']} is above the maximum")
    return level


def _add_range(alarm: _Alarm, level: Level, is_inside: bool) -> None:
    if is_inside and "low" in level and "high" in level:
        alarm.bands.append(level)
        return
    if is_inside:
        level = _invert_bound(level, "low" if "low" in level else "high")
    alarm.checks.setdefault("limits", []).append(level)


def _invert_bound(level: Level, key: str) -> Level:
    """Return a level that is violated on the inner side of the bound `key` of `level`."""
    opposite = "high" if key == "low" else "low"
    others = {name: level[name] for name in ("severity", "min_violations") if name in level}
    return others | {opposite: level[key], f"{opposite}_inclusive": not level[f"{key}_inclusive"]}


def _add_states(alarm: _Alarm, states: list[str], severity: str) -> None:
    levels = alarm.checks.setdefault("limits", [])
    for level in levels:
        if level["severity"] == severity and "alarm_states" in level:
            level["alarm_states"] += states
            return
    levels.append({"alarm_states": states, "severity": severity})


def _group_shared_codes(scalar: ScalarType) -> dict[str, list[float]]:
    """Return the codes of each label that has several.

    A wide range is represented by its ends, and by NaN, since the limit check has no code for it.
    """
    codes_by_label: dict[str, list[float]] = defaultdict(list)
    for code, label in scalar.labels.items():
        codes_by_label[label].append(code)
    for first, last, label in scalar.label_ranges:
        codes_by_label[label] += [first, last, math.nan]
    return {label: codes for label, codes in codes_by_label.items() if len(codes) > 1}


def _find_ambiguous_label(alternatives: list[list[Test]]) -> str | None:
    """Return a label whose codes give different results, since packets supply only the label."""
    numeric_tests: dict[Reference, set[Test]] = defaultdict(set)
    for test in chain.from_iterable(alternatives):
        if not isinstance(test.value, str):
            numeric_tests[test.reference].add(test)
    for reference, tests in numeric_tests.items():
        for label, codes in _group_shared_codes(reference.type).items():
            codes += [
                test.value for test in tests if reference.type.find_label(test.value) == label
            ]
            # For each code, what is left to be tested of the alternatives that it satisfies.
            remainders = {
                frozenset(
                    frozenset(terms) - tests
                    for terms in alternatives
                    if all(OPERATORS[test.operator](code, test.value) for test in tests & {*terms})
                )
                for code in codes
            }
            if len(remainders) > 1:
                return label
    return None


def _normalize_condition(
    element: Element, condition: Condition, negate: bool
) -> list[list[Comparison]]:
    """Return `condition`, or its negation, as alternatives that each are a conjunction."""
    if isinstance(condition, Comparison):
        operator = _NEGATED_OPERATORS[condition.operator] if negate else condition.operator
        return [[Comparison(condition.left, operator, condition.right)]]
    parts = [_normalize_condition(element, term, negate) for term in condition.terms]
    is_conjunction = condition.is_conjunction != negate
    if (math.prod if is_conjunction else sum)(map(len, parts)) > _MAX_ALTERNATIVES:
        raise UnsupportedError(element, f"has more than {_MAX_ALTERNATIVES} alternatives")
    if is_conjunction:
        return [[term for terms in choice for term in terms] for choice in product(*parts)]
    return [terms for part in parts for terms in part]


def _convert_comparison(element: Element, comparison: Comparison) -> Test:
    reference, operator, value = comparison.left, comparison.operator, comparison.right
    if isinstance(value, Reference):
        raise UnsupportedError(element, "a comparison of two parameters is not supported")
    if reference.type.calibrator and not reference.is_calibrated:
        raise UnsupportedError(element, "the raw value of a calibrated parameter is not available")
    if isinstance(value, str):
        if operator not in ("==", "!="):
            raise UnsupportedError(element, f"text cannot be compared by {operator}")
    elif not math.isfinite(value):
        raise UnsupportedError(element, f"{value} is not a finite number")
    return Test(reference, operator, value)
