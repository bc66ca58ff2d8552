"""The state of an episode, from onset to close, and its conversion to a message."""

import math
from collections.abc import Iterable
from typing import Literal

import msgspec

from midwatch.engine.episodes.state_machine import (
    IN_ALARM_CONDITIONS,
    Condition,
    compute_escalation_threshold,
)
from midwatch.engine.message import CloseReason, EpisodeMessage, EpisodeState, Severity
from midwatch.engine.times import format_time

EpisodeKind = Literal["learned", "limit", "stale", "silent"]
_MAX_CHANNELS_IN_MESSAGE = 100
_MAX_CHANNELS_IN_SUMMARY = 3
_MIN_DIGITS = 4
_ROUNDING_ERROR = 1e-9  # Relative. An expected bound this close to zero is shown as 0.
_SUMMARY_SUFFIXES = {
    None: "",
    "recovered": "; it has recovered",
    "new_level": "; it has settled at a new level",
    "no_data": "; no data shows how it ended",
}


class Reading(msgspec.Struct, kw_only=True):
    """The part of an episode that describes one channel."""

    channel: str | None
    detector: str
    change: str
    sentence: str
    value: float | None = None
    text: str | None = None
    unit: str | None = None
    low: float | None = None
    high: float | None = None
    model: str | None = None
    score: float | None = None
    threshold: float | None = None
    weight: float = 0.0  # Ranks the channels.
    time: int | None = None  # Of the sample. The registry defaults it to the time of the report.
    subsystem: str | None = None
    violation_type: str = ""  # Such as "high" or "low". Each type notifies separately.
    magnitude: float = 0.0  # The distance outside the limit or expected range, in `unit`.
    scale: float = 0.0  # The size of the channel's normal range, in `unit`.


class Episode(msgspec.Struct, kw_only=True):
    id: str
    kind: EpisodeKind
    epoch: int
    playback: bool
    onset: int  # The value of `start` at opening. Late samples can move `start`.
    start: int
    detected_at: int
    end: int
    severity: Severity
    readings: dict[str, Reading]  # By channel.
    close_reason: CloseReason | None = None
    known_as: str | None = None
    revision: int = 0
    notification: int = 1
    acknowledged: bool = False
    shelved: bool = False
    condition: Condition = Condition.VIOLATING
    return_count: int = 0  # Returns to normal since the channels were last stable.
    notified_magnitudes: dict[str, dict[str, float]] = {}  # By channel, then violation type.
    latency: int = 0  # Wall-clock arrival time minus timestamp, of the latest violation.
    clock_offset: int = 0  # How far the source's clock has stepped back while it was open.
    incident_id: str = ""  # Assigned before the first message leaves the registry.
    starts_incident: bool = False
    occurrence_count: int = 0

    @property
    def is_open(self) -> bool:
        return self.close_reason is None

    @property
    def is_active(self) -> bool:
        return self.is_open or (self.close_reason == "new_level" and not self.acknowledged)

    @property
    def in_alarm(self) -> bool:
        return self.condition in IN_ALARM_CONDITIONS

    @property
    def problem_key(self) -> str:
        """Equal for the episodes that are occurrences of one problem."""
        leading = self._rank_readings()[0]
        return f"{self.kind}/{leading.violation_type}/{leading.channel or ''}"

    def estimate_telemetry_time(self, now: int) -> int:
        """Return the timestamp of a sample of this episode that would arrive at `now`."""
        return self.end if self.playback else now - self.latency

    def extend_end(self, timestamp: int) -> bool:
        """Move `end` to an abnormal sample's `timestamp`. Return False if that is older.

        After a clock reset, `end` continues on the clock of `start`, until the timestamps pass it.
        """
        if timestamp > self.end:
            self.clock_offset = 0
        elif timestamp < self.end:
            timestamp += self.clock_offset
        is_newest, self.end = timestamp >= self.end, max(self.end, timestamp)
        return is_newest

    def get_escalation_threshold(self, reading: Reading) -> float:
        """Return the magnitude above which `reading` notifies; -inf for a new channel or type."""
        magnitudes = self.notified_magnitudes.get(reading.channel or "", {})
        if reading.violation_type not in magnitudes:
            return -math.inf
        return compute_escalation_threshold(magnitudes[reading.violation_type], reading.scale)

    def record_notified(self, readings: Iterable[Reading], time: int) -> None:
        for reading in readings:
            reading.time = time if reading.time is None else reading.time
            channel = reading.channel or ""
            self.readings[channel] = reading
            magnitudes = self.notified_magnitudes.setdefault(channel, {})
            magnitudes[reading.violation_type] = reading.magnitude

    def to_message(self, source: str) -> EpisodeMessage:
        ranked = self._rank_readings()
        leading = ranked[0]
        channels = [reading.channel for reading in ranked if reading.channel is not None]
        has_value = self.kind in ("learned", "limit")
        state: EpisodeState = (
            "closed" if self.close_reason else "updated" if self.revision else "opened"
        )
        return EpisodeMessage(
            episode_id=self.id,
            message_id=f"{self.id}-{self.revision}",
            source=source,
            state=state,
            severity=self.severity,
            close_reason=self.close_reason,
            start=format_time(self.start),
            detected_at=format_time(self.detected_at),
            end=format_time(self.end),
            channel=leading.channel,
            channels=channels[:_MAX_CHANNELS_IN_MESSAGE],
            value=leading.value if math.isfinite(leading.value or 0) else None,
            text=leading.text,
            unit=leading.unit,
            expected_low=leading.low,
            expected_high=leading.high,
            change=leading.change,
            detector=leading.detector,
            model=leading.model,
            score=leading.score,
            threshold=leading.threshold,
            summary=self._format_summary(leading.sentence, channels[1:]),
            known_as=self.known_as,
            notification=self.notification,
            acknowledged=self.acknowledged,
            shelved=self.shelved,
            playback=self.playback,
            in_alarm=self.in_alarm,
            incident_id=self.incident_id,
            occurrence_count=self.occurrence_count,
            subsystem=leading.subsystem,
            value_at=format_time(leading.time) if has_value and leading.time is not None else None,
        )

    def _rank_readings(self) -> list[Reading]:
        if len(self.readings) == 1:
            return list(self.readings.values())
        # Weights are rounded so that rounding errors cannot reorder channels of equal weight.
        return sorted(self.readings.values(), key=lambda reading: -float(f"{reading.weight:.5g}"))

    def _format_summary(self, sentence: str, other_channels: list[str]) -> str:
        if other_channels:
            omitted_count = len(other_channels) - _MAX_CHANNELS_IN_SUMMARY
            names = ", ".join(other_channels[:_MAX_CHANNELS_IN_SUMMARY])
            sentence += f"; also {names}" + (
                f" and {omitted_count} more" if omitted_count > 0 else ""
            )
        if self.known_as:
            sentence += f"; it resembles {self.known_as}"
        if not self.in_alarm and self.condition is not Condition.CLOSED:
            return f"{sentence}; it is back to normal."
        return f"{sentence}{_SUMMARY_SUFFIXES[self.close_reason]}."


def format_quantity(
    value: float, unit: str | None = None, distinct_from: float | None = None
) -> str:
    """Format `value` with four significant digits, or as many as tell it from `distinct_from`."""
    others = [] if distinct_from is None else [distinct_from]
    return _format_number(value, _count_digits(value, *others), unit)


def format_deviation(value: float, low: float, high: float, unit: str | None) -> str:
    """Format `value` and its expected range, with enough digits to tell all three apart."""
    tolerance = _ROUNDING_ERROR * min(abs(value), 1)
    low, high = (0.0 if abs(bound) < tolerance else bound for bound in (low, high))
    if math.isclose(low, high, rel_tol=_ROUNDING_ERROR):
        low = high = high if value > high else low
    digits = _count_digits(value, low, high)
    value_text, range_text = _format_number(value, digits, unit), _format_number(high, digits, unit)
    if low != high:
        range_text = f"{_format_number(low, digits, None)} to {range_text}"
    return f"{value_text}, where {range_text} was expected"


def _count_digits(*values: float) -> int:
    """Return the number of significant digits at which unequal `values` are formatted unequally."""
    distinct_values, digits = {value for value in values if math.isfinite(value)}, _MIN_DIGITS
    while len({f"{value:.{digits}g}" for value in distinct_values}) < len(distinct_values):
        digits += 1
    return digits


def _format_number(value: float, digits: int, unit: str | None) -> str:
    rounded = float(f"{value:.{digits}g}")
    return f"{rounded:.{max(digits, 15)}g}" + (f" {unit}" if unit else "")
