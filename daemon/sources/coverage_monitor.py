"""Reports, as problems, the sources and configured checks that are not being monitored."""

import time
from collections.abc import Collection, Iterator, Mapping
from itertools import islice

from midwatch.daemon.runtime.problems import ProblemRegistry
from midwatch.daemon.settings.database_gaps import describe_database_gaps
from midwatch.daemon.sources.manager import SourceManager
from midwatch.engine.settings.patterns import PatternIndex, matches_pattern
from midwatch.engine.settings.resolver import find_nearest_name
from midwatch.engine.settings.schema import EngineSettings

_MAX_LISTED_NAMES = 10  # In one problem's text, which every heartbeat carries.
_MAX_SOURCE_PROBLEMS = 50
_MAX_POLLED_SOURCES = 64  # For each update, so that a large fleet does not delay the main loop.
# While channels are being added, the settings are matched against them at no more than this rate.
_MATCHED_CHANNELS_PER_SECOND = 2000


class CoverageMonitor:
    def __init__(self, sources: SourceManager, problems: ProblemRegistry) -> None:
        self._sources, self._problems = sources, problems
        self._reported_keys: set[str] = set()
        self._settings: EngineSettings | None = None
        self._channel_count, self._next_match_at = 0, 0.0
        self._unmatched_texts: dict[str, str] = {}
        self._gaps: dict[str, dict[str, str]] = {}  # By source, least recently polled first.

    def update_problems(self) -> None:
        current = dict(self._find_problems())
        for key in self._reported_keys - current.keys():
            self._problems.clear("coverage", key)
        for key, text in current.items():
            self._problems.report_problem("coverage", text, key)
        self._reported_keys = set(current)

    def _find_problems(self) -> Iterator[tuple[str, str]]:
        sources, cap = self._sources, self._sources.settings.caps.sources
        if len(sources) > cap:
            text = f"{len(sources)} sources exceed caps.sources ({cap})"
            yield "excess", f"{text}; a new one is accepted only if it has configured limits"
        if rejected := [name for name in sources.names_over_cap if name not in sources]:
            names = ", ".join(map(repr, rejected[:_MAX_LISTED_NAMES]))
            yield "caps.sources", f"sources over caps.sources ({cap}) are not monitored: {names}"
        yield from self._describe_unmatched_entries().items()
        self._poll_sources()
        source_problems = [
            (f"source/{managed.name}/{cause}", f"{managed.name!r}: {text}")
            for managed in sources.values()
            for cause, text in self._gaps[managed.name].items()
        ]
        yield from source_problems[:_MAX_SOURCE_PROBLEMS]
        if (omitted_count := len(source_problems) - _MAX_SOURCE_PROBLEMS) > 0:
            yield "omitted", f"{omitted_count} more problems of sources are not listed"

    def _poll_sources(self) -> None:
        """Refresh the gaps of new sources, and of those that were polled longest ago."""
        new_names = [item.name for item in self._sources.values() if item.name not in self._gaps]
        for name in [*islice(self._gaps, _MAX_POLLED_SOURCES), *new_names]:
            self._gaps.pop(name, None)
            if name in self._sources:
                self._gaps[name] = self._sources[name].source.find_monitoring_gaps()

    def _describe_unmatched_entries(self) -> dict[str, str]:
        """The result is cached until the settings or the number of channels change."""
        settings = self._sources.settings
        name_lists = [managed.source.channel_names for managed in self._sources.values()]
        channel_count = sum(map(len, name_lists))
        is_due = channel_count != self._channel_count and time.monotonic() >= self._next_match_at
        if settings is not self._settings or is_due:
            self._next_match_at = time.monotonic() + channel_count // _MATCHED_CHANNELS_PER_SECOND
            self._settings, self._channel_count = settings, channel_count
            names = set[str]().union(*name_lists)
            texts = {"channels": describe_unmatched_entries(settings, names)} if names else {}
            if settings.database.has_files:
                texts["database"] = describe_database_gaps(settings, names)
            if names and settings.sources:
                names_by_source = {
                    item.name: item.source.channel_names for item in self._sources.values()
                }
                texts["sources"] = describe_unmatched_overrides(settings, names_by_source)
            self._unmatched_texts = {key: text for key, text in texts.items() if text}
        return self._unmatched_texts


def describe_unmatched_overrides(
    settings: EngineSettings, names_by_source: Mapping[str, Collection[str]]
) -> str | None:
    """Describe the `sources` entries that match no source, or no channel of their sources."""
    descriptions = []
    for key, entry in settings.sources.items():
        matching = [
            names for source, names in names_by_source.items() if matches_pattern(source, key)
        ]
        overrides = EngineSettings.model_construct(channels=entry.channels, groups=entry.groups)
        if not matching:
            descriptions.append(f"sources.{key} matches no source received so far")
        elif text := describe_unmatched_entries(overrides, set[str]().union(*matching)):
            descriptions.append(f"sources.{key}: {text}")
    return "; ".join(descriptions[:_MAX_LISTED_NAMES]) or None


def describe_unmatched_entries(settings: EngineSettings, names: Collection[str]) -> str | None:
    """Describe the settings that configure a check and match none of the channel `names`."""
    group_keys = dict.fromkeys(key for group in settings.groups.values() for key in group.channels)
    group_index = PatternIndex(group_keys)
    matched = {key for name in names for key in group_index.find_matches(name)}
    unmatched = settings.build_channel_resolver().find_unmatched_names(names)
    unmatched = list(
        dict.fromkeys([*unmatched, *(key for key in group_keys if key not in matched)])
    )
    if not unmatched:
        return None
    descriptions = []
    for pattern in unmatched[:_MAX_LISTED_NAMES]:
        nearest = find_nearest_name(pattern, sorted(names))
        hint = f" (nearest: {nearest!r})" if nearest else ""
        descriptions.append(f"{pattern!r}{hint}")
    if len(unmatched) > _MAX_LISTED_NAMES:
        descriptions.append(f"and {len(unmatched) - _MAX_LISTED_NAMES} more")
    return f"settings match no channel received so far: {', '.join(descriptions)}"
