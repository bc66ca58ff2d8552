"""Runs a search over a daemon's history or an archive, and describes each match."""

from collections.abc import Iterable, Mapping, Sequence
from operator import attrgetter
from typing import NamedTuple, Protocol

import numpy as np

from midwatch.engine.actions import Mark
from midwatch.engine.errors import InputError
from midwatch.engine.message import EpisodeMessage
from midwatch.engine.settings.channel_schema import ChannelSettings
from midwatch.engine.settings.resolver import find_nearest_name
from midwatch.engine.similarity.changes import ChangeFinder
from midwatch.engine.similarity.matching import Match, Pattern
from midwatch.engine.similarity.result import (
    EpisodeSummary,
    Excerpt,
    Interval,
    MarkSummary,
    Query,
    SearchedRange,
    SearchResult,
    get_episode_interval,
)
from midwatch.engine.similarity.series import (
    Series,
    select_channel,
    to_numeric_series,
    to_state_series,
)
from midwatch.engine.telemetry.downsampling import find_bucket_extremes
from midwatch.engine.telemetry.samples import NO_CATEGORY, Samples
from midwatch.engine.times import SECOND, format_time

_MAX_CHANGED_CHANNELS = 10
_MAX_LISTED_NAMES = 10
_MAX_EPISODES = 10  # For each interval.
_EXCERPT_BUCKETS = 150  # Each gives its minimum, its maximum and possibly a gap.
_EXCERPT_GAP_RATIO = 10
_ROUTINE_FRACTION = 0.1  # Of the history, with a close match.


class Label(NamedTuple):
    name: str
    start: int
    end: int


class Annotations(NamedTuple):
    episodes: Sequence[EpisodeMessage]
    marks: Mapping[str, Mark]  # By episode id.
    labels: Sequence[Label]


class Corpus(Protocol):
    """The telemetry to search for one query."""

    def list_notes(self) -> list[str]:
        """Return sentences on whatever could not be read."""

    def get_channels(self) -> Sequence[str]:
        """Return the channel names of the query's source."""

    def get_settings(self) -> ChannelSettings:
        """Return the settings of the query's channel."""

    def read_channel(self, source: str) -> Iterable[Samples]:
        """Return the query's channel, in blocks of any order that may include other channels."""

    def read_ranges(self, source: str, ranges: Sequence[tuple[int, int]]) -> Iterable[Samples]:
        """Return each sample in the inclusive `ranges` once. May raise TimeoutError."""

    def get_annotations(self, source: str) -> Annotations: ...


class _Occurrence(NamedTuple):
    match: Match
    interval: Interval
    change_finder: ChangeFinder


def find_similar(
    corpus: Corpus, query: Query, sources: Sequence[str], count: int, include_later: bool = False
) -> SearchResult:
    """Return the best `count` matches of `query` in its own source and the other `sources`."""
    samples = _read_query_channel(corpus, query)
    in_query = (samples.time >= query.start) & (samples.time <= query.end)
    has_states = samples.category is not None and (samples.category[in_query] != NO_CATEGORY).any()
    settings = corpus.get_settings()
    code_names = _get_code_names(settings)

    def to_series(samples: Samples) -> Series:
        if has_states or code_names is not None:
            return to_state_series(samples, code_names)
        return to_numeric_series(samples, settings.unit or samples.units.get(query.channel))

    own_series = to_series(samples)
    try:
        pattern = Pattern(own_series, query.start, query.end)
    except InputError as error:
        first, last = (format_time(int(samples.time[index])) for index in (0, -1))
        raise InputError(
            f"from {format_time(query.start)} to {format_time(query.end)}, {query.channel!r} "
            f"{error} (its history is from {first} to {last})"
        ) from None
    extent = float(np.ptp(own_series.value[pattern.interval.samples]))
    original = _describe_match(query.source, query.channel, own_series, pattern.interval, extent)
    notes = ["Gaps between passes were left out of the comparison."] * pattern.joins_passes
    occurrences, searched, slow_sources = [], [], []
    for source in dict.fromkeys([query.source, *sources]):
        series = own_series
        if source != query.source:
            other = select_channel(corpus.read_channel(source), query.channel)
            if other is None or not len((series := to_series(other)).time):
                continue
            if not pattern.is_resolved_by(series):
                slow_sources.append(source)
                continue
        before = None if include_later else query.start if series is own_series else query.end + 1
        first_time, last_time = int(series.time[0]), int(series.time[-1])
        last_time = last_time if before is None else min(last_time, before)
        if first_time < last_time:
            searched.append(SearchedRange(source, format_time(first_time), format_time(last_time)))
        scan = pattern.find_matches(series, count, before)
        occurrences += [
            _describe_match(source, query.channel, series, match, extent) for match in scan.matches
        ]
        if series is own_series and scan.close_fraction >= _ROUTINE_FRACTION:
            percentage = f"{scan.close_fraction:.0%}"
            notes.append(f"This pattern is routine: {percentage} of the history matches closely.")
    if slow_sources:
        names = format_names(slow_sources)
        notes.append(f"Not searched, being sampled too slowly for this pattern: {names}.")
    occurrences = sorted(occurrences, key=attrgetter("match.similarity"), reverse=True)[:count]
    notes += _add_details(corpus, [original, *occurrences])
    matches = [occurrence.interval for occurrence in occurrences]
    return SearchResult(original.interval, matches, searched, notes + corpus.list_notes())


def format_names(names: Sequence[str]) -> str:
    omitted_count = len(names) - _MAX_LISTED_NAMES
    return ", ".join(names[:_MAX_LISTED_NAMES]) + f" and {omitted_count} more" * (omitted_count > 0)


def _add_details(corpus: Corpus, occurrences: Sequence[_Occurrence]) -> list[str]:
    """Add annotations and changed channels, and return notes. The query is the first occurrence."""
    notes = []
    for source in dict.fromkeys(occurrence.interval.source for occurrence in occurrences):
        of_source = [item for item in occurrences if item.interval.source == source]
        _add_annotations(corpus.get_annotations(source), of_source)
        try:
            _add_changed_channels(corpus, source, of_source)
        except TimeoutError as error:
            notes.append(f"The other channels of {source} were not compared: {error}.")
    query_channels = {change.channel for change in occurrences[0].interval.changed_channels}
    for _, interval, _ in occurrences:
        for change in interval.changed_channels:
            change.in_query = change.channel in query_channels
        interval.changed_channels.sort(key=attrgetter("in_query"), reverse=True)
        del interval.changed_channels[_MAX_CHANGED_CHANNELS:]
    return notes


def _read_query_channel(corpus: Corpus, query: Query) -> Samples:
    if query.channel not in (names := corpus.get_channels()):
        nearest = find_nearest_name(query.channel, names)
        hint = f" (nearest: {nearest!r})" if nearest else ""
        raise InputError(f"{query.source!r} has no channel {query.channel!r}{hint}")
    samples = select_channel(corpus.read_channel(query.source), query.channel)
    if samples is None:
        raise InputError(f"the history of {query.source!r} has no samples of {query.channel!r}")
    return samples


def _get_code_names(settings: ChannelSettings) -> dict[float, str] | None:
    """Return the names of the channel's codes, or None if its numbers are quantities."""
    if settings.enumeration or settings.kind == "state":
        return {float(code): str(name) for code, name in settings.enumeration.items()}
    return None


def _describe_match(
    source: str, channel: str, series: Series, match: Match, query_extent: float
) -> _Occurrence:
    time, value = series.time[match.samples], series.value[match.samples]
    interval = Interval(
        source=source,
        channel=channel,
        start=format_time(match.start),
        end=format_time(match.end),
        unit=series.unit,
        similarity=round(match.similarity, 3),
        size_ratio=None if series.states else round(float(np.ptp(value)) / query_extent, 3),
        series=_build_excerpt(Series(time - match.start, value, series.states)),
    )
    # Channels are sampled at different instants, so a sampling interval is added on each side.
    margin = int(np.median(np.diff(time))) if len(time) > 1 else 0
    finder = ChangeFinder(match.start - margin, match.end + margin, int(np.ptp(time)))
    return _Occurrence(match, interval, finder)


def _build_excerpt(series: Series) -> Excerpt:
    offset, value, states = series.time, series.value, []
    if series.states:
        codes, indices = np.unique(value, return_inverse=True)
        value, states = indices.astype(np.float64), [series.states[int(code)] for code in codes]
    bucket_duration = int(np.ptp(offset)) // _EXCERPT_BUCKETS + 1
    step = int(np.median(np.diff(offset))) if len(offset) > 1 else 0
    rows = find_bucket_extremes((offset - offset[0]) // bucket_duration, value)
    offset, value = offset[rows], value[rows]
    gaps = np.flatnonzero(np.diff(offset) > max(_EXCERPT_GAP_RATIO * step, 3 * bucket_duration)) + 1
    return Excerpt(
        (np.insert(offset, gaps, offset[gaps - 1]) / SECOND).tolist(),
        [None if np.isnan(item) else item for item in np.insert(value, gaps, np.nan).tolist()],
        states,
    )


def _add_annotations(annotations: Annotations, occurrences: Sequence[_Occurrence]) -> None:
    episodes = [(get_episode_interval(episode), episode) for episode in annotations.episodes]
    for match, interval, finder in occurrences:
        margin = finder.time_range[1] - match.end
        start, end = match.start - margin, match.end + margin
        overlapping = [item for (first, last), item in episodes if first <= end and start <= last]
        overlapping.sort(key=lambda item: (interval.channel not in item.channels, item.detected_at))
        for episode in overlapping[:_MAX_EPISODES]:
            mark = annotations.marks.get(episode.episode_id)
            interval.episodes.append(
                EpisodeSummary(
                    episode.episode_id,
                    episode.severity,
                    episode.summary,
                    episode.detected_at,
                    MarkSummary(mark.verdict, mark.name, mark.who, mark.why) if mark else None,
                )
            )
        labels = [item for item in annotations.labels if item.start <= end and start <= item.end]
        interval.labels = list(dict.fromkeys(label.name for label in labels))


def _add_changed_channels(corpus: Corpus, source: str, occurrences: Sequence[_Occurrence]) -> None:
    finders = [occurrence.change_finder for occurrence in occurrences]
    for block in corpus.read_ranges(source, [finder.time_range for finder in finders]):
        for finder in finders:
            finder.add_samples(block)
    for _, interval, finder in occurrences:
        interval.changed_channels = [
            change for change in finder.list_changes() if change.channel != interval.channel
        ]
