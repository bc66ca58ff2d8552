"""Simulates operators who review closed episodes periodically and mark them from the labels."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from midwatch.backtest.episodes import get_alarm_interval
from midwatch.backtest.metrics.ground_truth import LabelledEvent
from midwatch.backtest.metrics.intervals import overlaps_window
from midwatch.engine.actions import Mark
from midwatch.engine.errors import InputError
from midwatch.engine.message import EpisodeMessage
from midwatch.engine.source import Source
from midwatch.engine.telemetry.samples import Samples
from midwatch.engine.times import NEVER


@dataclass(frozen=True)
class ReviewSchedule:
    period: int
    events: Sequence[LabelledEvent]
    start_time: int  # Episodes that end before this have no labels and are not marked.


class SimulatedReviewer:
    """Marks each episode at the first review after it closes, so that marks are causal."""

    def __init__(self, source: Source, schedule: ReviewSchedule) -> None:
        self._source = source
        self._schedule = schedule
        self._unreviewed: list[EpisodeMessage] = []
        self._closed_ids: set[str] = set()
        self.marks: list[Mark] = []

    def record_messages(self, messages: Iterable[EpisodeMessage]) -> None:
        for message in messages:
            # A closed episode is published again when its mark acknowledges it.
            if message.state == "closed" and message.episode_id not in self._closed_ids:
                self._closed_ids.add(message.episode_id)
                self._unreviewed.append(message)

    def interleave_reviews(self, blocks: Iterable[Samples]) -> Iterator[Samples]:
        """Yield `blocks`, split at the review times, and run each review between two parts."""
        period_index = NEVER // self._schedule.period
        for block in filter(len, blocks):
            timestamps = block.time if block.received is None else block.received
            period_indices = np.maximum.accumulate(
                np.maximum(timestamps // self._schedule.period, period_index)
            )
            boundaries = np.flatnonzero(np.diff(period_indices)) + 1
            for start, end in pairwise([0, *boundaries.tolist(), len(block)]):
                if period_indices[start] > period_index:
                    period_index = int(period_indices[start])
                    self._run_review(period_index * self._schedule.period)
                yield block[start:end]

    def _run_review(self, now: int) -> None:
        unreviewed, self._unreviewed = self._unreviewed, []
        for message in unreviewed:
            if get_alarm_interval(message).end >= self._schedule.start_time:
                mark = self._build_mark(message, now)
                # The engine rejects episodes that cannot be marked, such as limit violations.
                with suppress(InputError):
                    self._source.apply_action(mark)
                    self.marks.append(mark)

    def _build_mark(self, message: EpisodeMessage, now: int) -> Mark:
        alarm = get_alarm_interval(message)
        anomalies = (event for event in self._schedule.events if event.category == "anomaly")
        event = next(
            (event for event in anomalies if overlaps_window(event.intervals, alarm).any()), None
        )
        return Mark(
            who="labels",
            at=now,
            episode_id=message.episode_id,
            verdict="anomaly" if event else "nominal",
            name=event.id if event else "",
        )
