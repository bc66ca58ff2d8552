"""The settings that control detection. The daemon's `Settings` adds its own sections."""

from collections.abc import Callable, Iterable, Iterator
from difflib import get_close_matches
from graphlib import CycleError, TopologicalSorter
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    Field,
    PrivateAttr,
    ValidationError,
    field_validator,
    model_validator,
)

from midwatch.detectors.options import Options, ThresholdRule
from midwatch.detectors.registry import AUTO, DETECTOR_NAMES, DETECTORS, get_detector
from midwatch.engine.settings.channel_schema import LEVEL_KEYS, ChannelSettings, Limits
from midwatch.engine.settings.expressions import parse_expression
from midwatch.engine.settings.patterns import PatternIndex, is_pattern
from midwatch.engine.settings.resolver import ChannelEntries, ChannelResolver
from midwatch.engine.settings.values import Duration, get_configured_keys, merge_values
from midwatch.engine.times import DAY, HOUR, MINUTE, MONTH

type _Problem = tuple[tuple[str | int, ...], str]  # A key path and a message.


def _normalize_detector_name(name: str) -> str:
    normalized = name.strip().lower().replace("_", "-")
    if normalized not in DETECTOR_NAMES:
        nearest = get_close_matches(normalized, DETECTOR_NAMES, n=1)
        hint = f"did you mean {nearest[0]}?" if nearest else f"use {', '.join(DETECTOR_NAMES)}"
        raise ValueError(f"there is no detector {name!r}; {hint}")
    return normalized


DetectorName = Annotated[str, AfterValidator(_normalize_detector_name)]


class GroupSettings(Options):
    channels: list[str] = Field(min_length=1)
    detector: DetectorName = AUTO


class TrainingSettings(Options):
    first_after: Duration = DAY
    every: Duration = MONTH
    window: Duration = MONTH
    swap_delay: Duration = HOUR
    leave_out_alarms: bool = True
    new_level_after: Duration = DAY
    compare: bool = True  # Before promotion, compare with the current model on recent data.
    refit_on_change: bool = True  # Bring a fit forward after a lasting change.
    reselect: bool = True  # Whether `auto` selects its model at every fit, or only at the first.


class TimeSettings(Options):
    step: Duration | None = None
    reorder_within: Duration = 5 * MINUTE
    reset_after: Duration = 10 * MINUTE
    silent_after: Duration | None = None


class Caps(Options):
    sources: int = Field(256, ge=1)
    channels: int = Field(10_000, ge=1)  # Per source.
    words: int = Field(256, ge=2)  # Categories per channel.
    name_length: int = Field(256, ge=1)  # Of a source, channel, category or unit.
    group_size: int = Field(128, ge=2)


class SourceSettings(Options):
    """The keys that an entry of `sources` can override."""

    detector: DetectorName = AUTO
    # Whether `auto` runs `novelty` beside the model that the mission profile selects.
    auto_novelty: bool = True
    false_alarms_per_month: float = Field(1.0, gt=0)
    group_within: Duration = 6 * HOUR
    # Advisories compare the sources of one design. By default, those with the same channel names.
    design: str | None = Field(None, min_length=1)
    channels: dict[str, ChannelSettings] = {}
    groups: dict[str, GroupSettings] = {}
    detectors: dict[DetectorName, dict[str, Any]] = {}
    threshold: ThresholdRule = ThresholdRule.model_construct()
    time: TimeSettings = TimeSettings.model_construct()

    @field_validator("detectors")
    @classmethod
    def _validate_detector_options(
        cls, configured: dict[str, dict[str, Any]]
    ) -> dict[str, dict[str, Any]]:
        problems: list[Any] = []
        for name, options in configured.items():
            if name not in DETECTORS:
                raise ValueError(f"{name} has no options of its own")
            try:
                get_detector(name).OPTIONS.model_validate(options)
            except ValidationError as error:
                problems += [
                    problem | {"loc": (name, *problem["loc"])} for problem in error.errors()
                ]
        if problems:
            raise ValidationError.from_exception_data("detectors", problems)
        return configured


class EngineSettings(SourceSettings):
    training: TrainingSettings = TrainingSettings.model_construct()
    caps: Caps = Caps.model_construct()
    # The layer below `channels`, by exact name, which a mission database supplies.
    imported_channels: dict[str, ChannelSettings] = {}
    sources: dict[str, SourceSettings] = {}
    # The `channels` of the `sources` entries that `select_source` applied.
    _source_layers: tuple[ChannelEntries, ...] = PrivateAttr(())

    @model_validator(mode="after")
    def _validate_channel_entries(self) -> Self:
        """Validate what depends on several entries: an override may be incomplete by itself."""
        problems = list(_find_entry_problems(self, self.channels, ("channels",)))
        for key, source in self.sources.items():
            if source.channels:
                location = ("sources", key, "channels")
                problems += _find_entry_problems(self.select_source(key), source.channels, location)
        raise_problems(problems)
        return self

    def select_source(self, name: str) -> Self:
        """Return the settings of the source `name`, with the matching `sources` entries applied."""
        if not (keys := PatternIndex(self.sources).find_matches(name)):
            return self
        selected = self.model_copy(update={"sources": {}})
        for key in keys:
            overrides = get_configured_keys(self.sources[key])
            selected._source_layers += (overrides.pop("channels", {}),)
            selected = selected.model_copy(
                update={
                    field: merge_values(getattr(selected, field), value)
                    for field, value in overrides.items()
                }
            )
        return selected

    def get_detector_options(self, name: str) -> Options:
        return get_detector(name).OPTIONS.model_validate(self.detectors.get(name, {}))

    def get_channel_settings(self, name: str) -> ChannelSettings:
        """Resolve one channel. For many channels, call `build_channel_resolver` once."""
        return self.build_channel_resolver()(name)

    def build_channel_resolver(self) -> ChannelResolver:
        return ChannelResolver(self.imported_channels, [self.channels, *self._source_layers])

    def list_channel_entries(self) -> list[tuple[str, ChannelSettings]]:
        """Return every unmerged entry with its key, including those of unselected `sources`."""
        layers = [self.imported_channels, self.channels, *self._source_layers]
        layers += [source.channels for source in self.sources.values()]
        return [item for layer in layers for item in layer.items()]

    def has_any_checks(self) -> bool:
        """Return True if any of `list_channel_entries` has checks."""
        layers = [self.channels, *self._source_layers]
        layers += [source.channels for source in self.sources.values()]
        return self.build_channel_resolver().imported_layer.has_checks or any(
            entry.has_checks for layer in layers for entry in layer.values()
        )

    def build_group_resolver(self) -> Callable[[str], str | None]:
        """Return a function from a channel name to the first configured group that matches it."""
        indexes = {name: PatternIndex(group.channels) for name, group in self.groups.items()}
        return lambda channel: next(
            (name for name, index in indexes.items() if index.find_matches(channel)), None
        )


def raise_problems(problems: Iterable[_Problem]) -> None:
    """Raise a ValidationError with each message at its key path, if there is any."""
    errors: list[Any] = [
        {"type": "value_error", "loc": location, "input": None, "ctx": {"error": text}}
        for location, text in problems
    ]
    if errors:
        raise ValidationError.from_exception_data("settings", errors)


def _find_entry_problems(
    settings: EngineSettings, entries: ChannelEntries, location: tuple[str, ...]
) -> Iterator[_Problem]:
    if not entries:
        return
    resolver = settings.build_channel_resolver()
    # A pattern may complete any other entry, so it is incomplete only if no entry could do that.
    all_levels = [
        level for _, entry in settings.list_channel_entries() for level in entry.list_all_levels()
    ]
    has_any_check = any(level.has_range or level.has_states for level in all_levels)
    for key, entry in entries.items():
        if entry.derived and is_pattern(key):
            yield (*location, key, "derived"), "a derived channel needs a name, not a pattern"
        merged = resolver(key)
        for level_key in entry.model_fields_set.intersection(LEVEL_KEYS):
            if is_pattern(key) and has_any_check and _is_partial(entry.get_levels(level_key)):
                continue
            for problem in filter(None, map(_describe_level, merged.get_levels(level_key))):
                yield (*location, key, level_key), problem
        for index, context in enumerate(entry.contexts):
            for level_key in LEVEL_KEYS:
                for problem in filter(None, map(_describe_level, context.get_levels(level_key))):
                    yield (*location, key, "contexts", index, level_key), problem
    expressions = resolver.get_derived_expressions()
    graph = {name: parse_expression(text).inputs for name, text in expressions.items()}
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        cycle = error.args[1]
        yield (*location, cycle[0], "derived"), f"depends on itself: {' -> '.join(cycle)}"


def _is_partial(levels: list[Limits]) -> bool:
    """Return True for an override that sets no check of its own, such as only a severity."""
    return len(levels) == 1 and not (levels[0].has_range or levels[0].mode_channel)


def _describe_level(level: Limits) -> str | None:
    """Return why the merged `level` is invalid, or None."""
    if bool(level.modes) != bool(level.mode_channel):
        return "modes and mode_channel go together"
    # `low: null` explicitly removes an inherited bound.
    if not (level.has_range or level.has_states or level.model_fields_set & {"low", "high"}):
        return "give low, high or both"
    if (
        level.low is not None
        and level.high is not None
        and level.hysteresis > level.high - level.low
    ):
        return f"hysteresis ({level.hysteresis:g}) exceeds the distance from low to high"
    return None
