"""The episode message, as `episode.schema.json` describes it."""

from typing import Literal

import msgspec

SCHEMA_VERSION = 1

EpisodeState = Literal["opened", "updated", "closed"]
Severity = Literal["WATCH", "WARNING", "CRITICAL"]
CloseReason = Literal["recovered", "new_level", "no_data"]
SEVERITIES: tuple[Severity, ...] = ("WATCH", "WARNING", "CRITICAL")

# Values of `detector` for episodes that a configured check raised.
CONFIGURED_LIMITS = "stated-limits"
STALENESS = "staleness"
SILENCE = "silence"


class EpisodeMessage(msgspec.Struct, frozen=True, kw_only=True):
    """A snapshot of an episode at one state change. Times are RFC 3339."""

    schema: int = SCHEMA_VERSION
    episode_id: str
    message_id: str
    source: str
    state: EpisodeState
    severity: Severity
    close_reason: CloseReason | None
    start: str
    detected_at: str
    end: str
    channel: str | None  # Null only for a silent source.
    channels: list[str]
    value: float | None
    text: str | None  # The category of a categorical channel; `value` is then null.
    unit: str | None
    expected_low: float | None
    expected_high: float | None
    change: str  # The change type: spike, step, limit, stale and so on.
    detector: str
    model: str | None
    score: float | None
    threshold: float | None
    summary: str
    known_as: str | None  # The name of the marked anomaly that this one resembles.
    # Incremented whenever operators must be notified again.
    notification: int
    acknowledged: bool
    shelved: bool
    playback: bool
    in_alarm: bool  # False once the channels are back to normal, or the outcome is unknown.
    incident_id: str
    occurrence_count: int
    subsystem: str | None
    value_at: str | None  # The timestamp of the sample that `value` or `text` is from.

    @property
    def is_active(self) -> bool:
        """True if the episode is open, or is a new level that nobody has acknowledged."""
        return self.state != "closed" or (
            self.close_reason == "new_level" and not self.acknowledged
        )

    @property
    def is_unanswered(self) -> bool:
        return not (self.acknowledged or self.shelved)
