"""Describes a limit violation as a `Reading`."""

import math
from typing import Any

from midwatch.engine.checks.limit_kernel import HIGH, NO_VALUE
from midwatch.engine.checks.limit_rules import (
    ALARM_STATES,
    DELTA,
    EXPECTED_STATES,
    RATE,
    VALUE,
    LimitRules,
    Rule,
)
from midwatch.engine.episodes.episode import Reading, format_quantity
from midwatch.engine.message import CONFIGURED_LIMITS
from midwatch.engine.settings.values import normalize_state

_MAX_LISTED_STATES = 5
_TYPE_PREFIXES = {VALUE: "", DELTA: "delta_", RATE: "rate_"}


def build_reading(rules: LimitRules, event: Any) -> Reading:
    """Describe `event`, a violation record of the limit kernel."""
    channels, column, rule = rules.channels, int(event["column"]), rules.rule_list[event["rule"]]
    entry, name, value = channels.configured[column], channels.names[column], float(event["value"])
    text = channels.get_category(column, value)
    if text is None and value.is_integer():
        text = entry.enumeration.get(int(value))
    reading = Reading(
        channel=name,
        detector=CONFIGURED_LIMITS,
        change="limit",
        sentence="",
        value=value if text is None and math.isfinite(value) else None,
        text=text,
        unit=channels.get_unit(column),
        subsystem=entry.subsystem,
    )
    if rule.quantity == VALUE:
        reading.low = rule.low if math.isfinite(rule.low) else None
        reading.high = rule.high if math.isfinite(rule.high) else None
    if text is None and math.isinf(value):
        reading.text = "Infinity" if value > 0 else "-Infinity"
    if event["kind"] == NO_VALUE:
        reading.violation_type = "no_value"
        received = f"read {reading.text}" if reading.text else "has no valid value"
        reading.sentence = f"{name} {received}, so its limits cannot be checked"
    elif rule.quantity in (ALARM_STATES, EXPECTED_STATES):
        state = reading.text or f"{value:.15g}"
        # Each state is a problem of its own, unless a numeric channel has no names for them.
        reading.violation_type = f"state/{normalize_state(text)}" if text else "state"
        reading.sentence = f"{name} read {state}, {_describe_state_rule(rules, rule)}"
    else:
        _describe_range_violation(reading, rule, event)
    return reading


def _describe_state_rule(rules: LimitRules, rule: Rule) -> str:
    if rule.quantity == ALARM_STATES:
        return "which is an alarm state"
    names = list(
        dict.fromkeys(rules.state_names[rule.first_state : rule.first_state + rule.expected_count])
    )
    if not 0 < len(names) <= _MAX_LISTED_STATES:
        return "which is not an expected state"
    return f"where {' or '.join(names)} was expected"


def _describe_range_violation(reading: Reading, rule: Rule, event: Any) -> None:
    is_high, quantity = event["kind"] == HIGH, float(event["quantity"])
    limit, unit = rule.high if is_high else rule.low, reading.unit
    if rule.quantity == RATE:
        unit = f"{unit}/s" if unit else "per second"
    amount = format_quantity(quantity, unit, limit) if math.isfinite(quantity) else reading.text
    if rule.quantity == DELTA:
        observation = f"changed by {amount}"
    elif rule.quantity == RATE:
        observation = f"changed at {amount}"
    elif reading.text and math.isfinite(quantity):
        observation = f"read {reading.text} ({amount})"
    else:
        observation = f"read {amount}"
    if quantity > limit if is_high else quantity < limit:
        relation = "above" if is_high else "below"
    else:
        relation = "at" if quantity == limit else "within the hysteresis of"
    limit_text = format_quantity(limit, unit, quantity)
    reading.sentence = f"{reading.channel} {observation}, {relation} its limit of {limit_text}"
    reading.violation_type = _TYPE_PREFIXES[rule.quantity] + ("high" if is_high else "low")
    reading.magnitude = float(event["magnitude"])
    width = rule.inner_high - rule.inner_low
    reading.scale = max(width, 0.0) if math.isfinite(width) else abs(limit)
