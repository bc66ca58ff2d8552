"""A search's request and result. The result's field names are those of the HTTP API."""

from dataclasses import dataclass

import msgspec

from midwatch.engine.errors import InputError
from midwatch.engine.message import SILENCE, STALENESS, EpisodeMessage
from midwatch.engine.times import format_time, parse_time

DEFAULT_MATCH_COUNT = 5
MAX_MATCH_COUNT = 50


@dataclass(frozen=True)
class Query:
    source: str
    channel: str
    start: int
    end: int  # Inclusive.

    def __post_init__(self) -> None:
        if self.end < self.start:
            start, end = format_time(self.start), format_time(self.end)
            raise InputError(f"the interval ends at {end}, before it starts at {start}")

    @staticmethod
    def from_episode(episode: EpisodeMessage) -> Query:
        if episode.channel is None or episode.detector in (SILENCE, STALENESS):
            raise InputError(
                f"episode {episode.episode_id} is about missing telemetry, so it has no values "
                "to compare; give a channel and an interval"
            )
        return Query(episode.source, episode.channel, *get_episode_interval(episode))


def get_episode_interval(episode: EpisodeMessage) -> tuple[int, int]:
    return parse_time(episode.start), max(parse_time(episode.end), parse_time(episode.detected_at))


class MarkSummary(msgspec.Struct, frozen=True):
    verdict: str
    name: str
    who: str
    why: str


class EpisodeSummary(msgspec.Struct, frozen=True):
    episode_id: str
    severity: str
    summary: str
    detected_at: str
    mark: MarkSummary | None


class ChangedChannel(msgspec.Struct):
    channel: str
    summary: str
    strength: float  # The excess over the preceding values, relative to their spread.
    in_query: bool = False  # Whether it also changed in the query's interval.


class Excerpt(msgspec.Struct, frozen=True):
    offset: list[float]  # Seconds from the interval's start.
    value: list[float | None]  # None marks a gap.
    categories: list[str]  # If not empty, each value is an index into it.


class Interval(msgspec.Struct, kw_only=True):
    source: str
    channel: str
    start: str
    end: str
    unit: str | None
    similarity: float
    size_ratio: float | None  # Peak to peak, relative to the query's. None for states.
    episodes: list[EpisodeSummary] = []
    labels: list[str] = []
    changed_channels: list[ChangedChannel] = []
    series: Excerpt


class SearchedRange(msgspec.Struct, frozen=True):
    source: str
    start: str
    end: str


class SearchResult(msgspec.Struct, frozen=True):
    query: Interval
    matches: list[Interval]  # Best first.
    searched: list[SearchedRange]
    notes: list[str]
