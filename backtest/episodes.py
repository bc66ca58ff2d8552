"""Converts episodes to the alarm intervals that the metrics compare with labels."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from midwatch.backtest.archives.events import TimeRange
from midwatch.backtest.metrics.ground_truth import ANY_CHANNEL
from midwatch.backtest.metrics.intervals import Intervals, merge_intervals
from midwatch.engine.message import EpisodeMessage


def get_alarm_interval(episode: EpisodeMessage) -> TimeRange:
    """Return `detected_at` to `end`. The episode's `start` is a retrospective estimate."""
    detected_at, end = (
        int(np.datetime64(text.removesuffix("Z"), "ns").astype(np.int64))
        for text in (episode.detected_at, episode.end)
    )
    return TimeRange(detected_at, max(detected_at, end))


def merge_alarms(episodes: Iterable[EpisodeMessage]) -> Intervals:
    return merge_intervals(map(get_alarm_interval, episodes))


def group_alarms_by_channel(episodes: Iterable[EpisodeMessage]) -> dict[str, Intervals]:
    """Return merged alarm intervals. An episode counts for its channels and for ANY_CHANNEL."""
    alarms: dict[str, list[TimeRange]] = defaultdict(list, {ANY_CHANNEL: []})
    for episode in episodes:
        interval = get_alarm_interval(episode)
        for channel in (ANY_CHANNEL, *episode.channels):
            alarms[channel].append(interval)
    return {channel: merge_intervals(intervals) for channel, intervals in alarms.items()}
