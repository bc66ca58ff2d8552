"""The labelled events of one source, clipped to the scored window."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from midwatch.backtest.archives.events import Category, TimeRange
from midwatch.backtest.metrics.intervals import (
    Intervals,
    clip_intervals,
    concatenate_intervals,
    merge_intervals,
)
from midwatch.detectors.protocol import Bools, Ints

# An alarm on an event of any category is not false. Only events of the selected categories count
# as caught or missed.
ANOMALIES: tuple[Category, ...] = ("anomaly",)
RARE_EVENTS: tuple[Category, ...] = ("rare_event",)
ANY_CHANNEL = ""


@dataclass(frozen=True)
class LabelledEvent:
    id: str
    category: Category
    # Disjoint for each channel. Labels without a channel are under ANY_CHANNEL.
    channels: Mapping[str, Intervals]

    @cached_property
    def intervals(self) -> Intervals:
        return merge_intervals(concatenate_intervals(self.channels.values()))

    @property
    def time_range(self) -> TimeRange:
        return TimeRange(int(self.intervals[0, 0]), int(self.intervals[-1, 1]))


class GroundTruth:
    def __init__(self, events: Iterable[LabelledEvent], window: TimeRange) -> None:
        self.window = window
        clipped = (_clip_event(event, window) for event in events)
        self.events = [event for event in clipped if event.channels]
        self.events.sort(key=lambda event: event.time_range)
        # The intervals of all events in one array, and the index in `events` for each row.
        parts = [event.intervals for event in self.events]
        self.event_intervals = concatenate_intervals(parts)
        self.event_index: Ints = np.repeat(np.arange(len(parts)), [len(part) for part in parts])
        self.labelled_intervals = merge_intervals(self.event_intervals)

    def mask_events(self, categories: Iterable[Category]) -> Bools:
        """Return True for each of `events` whose category is in `categories`."""
        selected = set(categories)
        return np.array([event.category in selected for event in self.events], bool)


def _clip_event(event: LabelledEvent, window: TimeRange) -> LabelledEvent:
    start, end = event.time_range
    if window.start <= start and end <= window.end:
        return event
    clipped = {name: clip_intervals(part, window) for name, part in event.channels.items()}
    return replace(event, channels={name: part for name, part in clipped.items() if len(part)})
