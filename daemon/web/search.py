"""The filters that select episodes and audit records."""

from collections.abc import Sequence
from dataclasses import dataclass

from midwatch.daemon.runtime.status import AuditRecord
from midwatch.daemon.topics import NO_SUBSYSTEM
from midwatch.engine.message import EpisodeMessage
from midwatch.engine.settings.patterns import matches_pattern
from midwatch.engine.times import format_time

EPISODE_STATUSES = ("unanswered", "acknowledged", "shelved", "in_alarm", "normal")


def get_time_key(text: str) -> str:
    """Return a key that orders the results of `format_time`, whose decimals vary in number."""
    return text.removesuffix("Z")


@dataclass(frozen=True, kw_only=True)
class SearchFilter:
    """A record must satisfy every field that is set."""

    source: str | None = None
    subsystem: str | None = None
    channel: str | None = None  # A name or a pattern.
    severities: frozenset[str] = frozenset()
    start: str | None = None  # A result of `get_time_key`, as `end` is. Both are inclusive.
    end: str | None = None
    words: tuple[str, ...] = ()  # Case-folded.
    incident: str | None = None
    status: str | None = None  # One of EPISODE_STATUSES.

    def matches_episode(self, episode: EpisodeMessage) -> bool:
        return (
            self.source in (None, episode.source)
            and self.incident in (None, episode.incident_id)
            and self._matches_subject(episode.subsystem, episode.severity, episode.channels)
            and self._matches_status(episode)
            and self._overlaps_interval(episode.start, max(episode.end, episode.detected_at))
            and self._contains_words(
                episode.summary,
                episode.source,
                episode.subsystem,
                episode.known_as,
                episode.episode_id,
                *episode.channels,
            )
        )

    def matches_record(self, record: AuditRecord) -> bool:
        details = record.details
        channels = details.episode_channels or []
        patterns = () if details.episode_id else details.channels or ()
        if self.channel and any(matches_pattern(self.channel, pattern) for pattern in patterns):
            channels = [self.channel]  # A planned window that covers the channel.
        subsystem = (details.subsystem or None) if details.episode_id else ""
        time = format_time(record.at) if self.start or self.end else ""
        return (
            self.source in (None, record.source)
            and self._matches_subject(subsystem, details.severity or "", channels)
            and self._overlaps_interval(time, time)
            and self._contains_words(
                record.who,
                record.why,
                record.action,
                record.source,
                subsystem,
                *(details.summary, details.verdict, details.name),
                *(details.episode_id, details.model_id),
                *channels,
                *patterns,
            )
        )

    def _matches_subject(
        self, subsystem: str | None, severity: str, channels: Sequence[str]
    ) -> bool:
        return (
            self.subsystem in (None, NO_SUBSYSTEM if subsystem is None else subsystem)
            and (not self.severities or severity in self.severities)
            and (not self.channel or any(matches_pattern(name, self.channel) for name in channels))
        )

    def _matches_status(self, episode: EpisodeMessage) -> bool:
        match self.status:
            case None:
                return True
            case "unanswered":
                return episode.is_unanswered
            case "normal":
                return not episode.in_alarm and episode.close_reason != "no_data"
        return bool(getattr(episode, self.status))

    def _overlaps_interval(self, start: str, end: str) -> bool:
        return (not self.start or self.start <= get_time_key(end)) and (
            not self.end or get_time_key(start) <= self.end
        )

    def _contains_words(self, *fields: object) -> bool:
        if not self.words:
            return True
        text = "\n".join(field for field in fields if isinstance(field, str)).casefold()
        return all(word in text for word in self.words)
