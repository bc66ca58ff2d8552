"""Labelled events: the ground truth for evaluating detectors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

# A rare event is unusual but planned. A gap is a loss of communication.
Category = Literal["anomaly", "rare_event", "gap"]


class TimeRange(NamedTuple):
    start: int
    end: int  # Inclusive.


class LabelInterval(NamedTuple):
    channel: str | None  # None where the label names no channel.
    start: int
    end: int  # Inclusive.


@dataclass(frozen=True)
class Event:
    source: str | None  # None where the labels name no source.
    id: str
    category: Category
    intervals: tuple[LabelInterval, ...]

    @property
    def start(self) -> int:
        return min(interval.start for interval in self.intervals)

    @property
    def end(self) -> int:
        return max(interval.end for interval in self.intervals)

    @property
    def channels(self) -> list[str]:
        return list(
            dict.fromkeys(interval.channel for interval in self.intervals if interval.channel)
        )


@dataclass(frozen=True)
class Labels:
    events: Sequence[Event] = ()
    # The evaluated time range of each source that defines one.
    scored: Mapping[str, TimeRange] = field(default_factory=dict)
    notes: Sequence[str] = ()

    def get_events(self, source: str) -> list[Event]:
        """Return the events that apply to `source`, including those without a source."""
        return [event for event in self.events if event.source in (source, None)]
