"""The settings of one channel, and how an entry overrides the entries below it."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    TypeAdapter,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from midwatch.detectors.options import Options
from midwatch.engine.message import SEVERITIES, Severity
from midwatch.engine.settings.expressions import parse_expression
from midwatch.engine.settings.values import (
    Duration,
    get_configured_keys,
    merge_values,
    normalize_state,
    parse_state_number,
)

# The keys that hold levels. They apply to the value, to its change since the previous sample, and
# to that change per second.
LEVEL_KEYS = ("limits", "delta_limits", "rate_limits")
Operator = Literal["==", "!=", "<", "<=", ">", ">="]
# Python's `True` is the state `true`, as it is in a settings file.
State = Annotated[
    str, BeforeValidator(lambda state: str(state).lower() if isinstance(state, bool) else state)
]


class Range(Options):
    low: float | None = None
    high: float | None = None
    # Whether a value equal to the bound is inside the range.
    low_inclusive: bool = True
    high_inclusive: bool = True

    @property
    def is_reversed(self) -> bool:
        return self.low is not None and self.high is not None and self.low > self.high

    @property
    def has_bounds(self) -> bool:
        return self.low is not None or self.high is not None

    @model_validator(mode="after")
    def _validate_order(self) -> Self:
        if self.is_reversed:
            raise ValueError(f"low ({self.low:g}) is above high ({self.high:g})")
        return self


class Limits(Range):
    """One level. `low` and `high` apply in any mode that `modes` does not list, or if unknown."""

    mode_channel: str | None = None
    modes: dict[str, Range] = Field(default_factory=dict)  # Faster than copying a default.
    alarm_states: list[State] | None = None  # These states violate the level.
    expected_states: list[State] | None = None  # Every other state violates the level.
    persistence: Duration | None = None
    min_violations: int = Field(1, ge=1, le=10**9)  # Consecutive samples.
    hysteresis: float = Field(0.0, ge=0)
    severity: Severity = "CRITICAL"

    @property
    def has_range(self) -> bool:
        return self.has_bounds or bool(self.modes)

    @property
    def has_states(self) -> bool:
        return bool(self.alarm_states) or self.expected_states is not None


_LEVEL_LIST = TypeAdapter(list[Limits], config={"defer_build": True})


def _validate_levels(value: object, _handler: ValidatorFunctionWrapHandler) -> object:
    """Validate only the form that `value` has, so that an error names one key path."""
    if value is None:
        return None
    if isinstance(value, list | tuple):
        return _LEVEL_LIST.validate_python(value)
    return Limits.model_validate(value)


Levels = Annotated[Limits | list[Limits] | None, WrapValidator(_validate_levels)]


class Comparison(Options):
    channel: str
    operator: Operator = "=="
    value: State  # A state name or a number.

    @model_validator(mode="after")
    def _validate_value(self) -> Self:
        if self.operator not in ("==", "!=") and parse_state_number(self.value) is None:
            raise ValueError(f"operator {self.operator} needs a number, not {self.value!r}")
        return self


class CheckSettings(Options):
    """The checks that a context can replace."""

    limits: Levels = None
    delta_limits: Levels = None
    rate_limits: Levels = None
    expected_states: list[State] | None = None

    def get_levels(self, key: str = "limits") -> list[Limits]:
        """Return the levels under `key`, one of LEVEL_KEYS, whichever form they were written in."""
        levels: Limits | list[Limits] | None = getattr(self, key)
        return [levels] if isinstance(levels, Limits) else levels or []

    @property
    def has_checks(self) -> bool:
        return self.expected_states is not None or any(
            level.has_range or level.has_states
            for key in LEVEL_KEYS
            for level in self.get_levels(key)
        )

    @model_validator(mode="after")
    def _validate_state_levels(self) -> Self:
        for key in LEVEL_KEYS[1:]:
            if any(level.has_states for level in self.get_levels(key)):
                raise ValueError(f"alarm_states and expected_states do not apply to {key}")
        return self


class Context(CheckSettings):
    """While every comparison in `when` holds, each key set here replaces the channel's."""

    when: list[Comparison] = Field(min_length=1)


def _validate_expression(text: str) -> str:
    parse_expression(text)
    return text


class ChannelSettings(CheckSettings):
    unit: str | None = None
    subsystem: str | None = Field(None, min_length=1)
    description: str | None = None
    contexts: list[Context] = Field(default_factory=list)  # The first that matches applies.
    enumeration: dict[int, State] = Field(default_factory=dict)  # State name by code.
    derived: Annotated[str, AfterValidator(_validate_expression)] | None = None
    kind: Literal["number", "state", "counter", "command"] | None = None
    # An input is used to score other channels. Configured limits apply to every role.
    role: Literal["monitored", "input", "excluded"] = "monitored"
    on_change: bool | None = None
    stale_after: Duration | None = None
    min_learned_severity: Severity | None = None
    max_learned_severity: Severity | None = None

    @property
    def has_checks(self) -> bool:
        """True if any limit or expected state is configured, in any context."""
        if not self.model_fields_set:  # Most channels, at every start.
            return False
        return super().has_checks or any(context.has_checks for context in self.contexts)

    def list_all_levels(self) -> list[Limits]:
        return [
            level
            for checks in (self, *self.contexts)
            for key in LEVEL_KEYS
            for level in checks.get_levels(key)
        ]

    def list_context_channels(self) -> list[str]:
        """Return the channels whose values select this channel's limits."""
        names = [comparison.channel for context in self.contexts for comparison in context.when]
        names += [level.mode_channel for level in self.list_all_levels() if level.mode_channel]
        return list(dict.fromkeys(names))

    def list_checked_states(self) -> list[str]:
        """Return the states that this channel's checks name."""
        lists = [checks.expected_states for checks in (self, *self.contexts)]
        for level in self.list_all_levels():
            lists += [level.alarm_states, level.expected_states]
        return [state for states in lists for state in states or ()]

    def list_context_states(self) -> list[tuple[str, str]]:
        """Return each channel and state that selects this channel's limits."""
        return [
            *((item.channel, item.value) for context in self.contexts for item in context.when),
            *(
                (level.mode_channel, mode)
                for level in self.list_all_levels()
                if level.mode_channel
                for mode in level.modes
            ),
        ]

    def clamp_learned_severity(self, severity: Severity) -> Severity:
        """Apply `min_learned_severity`, then `max_learned_severity`."""
        severity = max(severity, self.min_learned_severity or severity, key=SEVERITIES.index)
        return min(severity, self.max_learned_severity or severity, key=SEVERITIES.index)

    @model_validator(mode="after")
    def _validate_severity_order(self) -> Self:
        floor, cap = self.min_learned_severity, self.max_learned_severity
        if floor and cap and SEVERITIES.index(floor) > SEVERITIES.index(cap):
            raise ValueError(f"min_learned_severity ({floor}) is above the maximum ({cap})")
        return self


def merge_channel_settings(base: ChannelSettings, override: ChannelSettings) -> ChannelSettings:
    """Return `base` with the keys that `override` sets."""
    keys = get_configured_keys(override)
    for key in LEVEL_KEYS:
        if isinstance(keys.get(key), Limits) and (levels := base.get_levels(key)):
            merged = _merge_levels(levels, keys[key])
            keys[key] = merged[0] if len(merged) == 1 else merged
    if "enumeration" in keys:
        keys["enumeration"] = base.enumeration | override.enumeration
    return base.model_copy(update=keys)


def _merge_levels(levels: list[Limits], override: Limits) -> list[Limits]:
    """Merge `override` into the only level, the level with its severity, or the most severe."""
    indices = range(len(levels))
    if len(levels) > 1 and "severity" in override.model_fields_set:
        matching = [index for index in indices if levels[index].severity == override.severity]
        if not matching:
            return [*levels, override]
        target = matching[0]
    else:
        target = max(indices, key=lambda index: SEVERITIES.index(levels[index].severity))
    base = levels[target]
    modes = base.modes
    if "mode_channel" in override.model_fields_set and override.mode_channel != base.mode_channel:
        modes = {}
    inherited = {normalize_state(mode): mode for mode in modes}
    for mode, mode_range in override.modes.items():
        mode = inherited.get(normalize_state(mode), mode)
        modes = modes | {mode: _merge_ranges(modes.get(mode, mode_range), mode_range)}
    level = _merge_ranges(base, override)
    if modes or level.modes:
        level = level.model_copy(update={"modes": modes})
    return [*levels[:target], level, *levels[target + 1 :]]


def _merge_ranges[RangeT: Range](base: RangeT, override: RangeT) -> RangeT:
    merged: RangeT = merge_values(base, override)
    if not merged.is_reversed:
        return merged
    # An inherited bound on the wrong side of the new one would put every value in violation.
    bounds: dict[str, Any] = {"low": override.low, "high": override.high}
    return merged.model_copy(update=bounds)
