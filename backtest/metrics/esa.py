"""The ESA-ADB metrics that are means over events: channels, subsystems, timing and affiliation.

Kotowski et al., "European Space Agency Benchmark for Anomaly Detection in Satellite Telemetry",
arXiv:2406.17826. Scores are returned per event, so that several sources can be pooled.
"""

import math
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from itertools import compress
from typing import NamedTuple

import numpy as np

from midwatch.backtest.archives.events import Category
from midwatch.backtest.metrics.affiliation import compute_zone_scores
from midwatch.backtest.metrics.detection_counts import compute_f05, divide_or_zero
from midwatch.backtest.metrics.ground_truth import ANY_CHANNEL, GroundTruth, LabelledEvent
from midwatch.backtest.metrics.intervals import (
    Intervals,
    clip_intervals,
    concatenate_intervals,
    find_first_overlap,
    intersect_intervals,
    merge_intervals,
    overlaps_any,
)


class AttributionScore(NamedTuple):
    precision: float
    recall: float
    f05: float


class TimingScore(NamedTuple):
    quality: float
    after_onset: bool


class AffiliationScore(NamedTuple):
    precision: float
    recall: float


@dataclass(frozen=True)
class EventScores:
    channel: tuple[AttributionScore, ...] = ()  # Only for events whose labels name channels.
    subsystem: tuple[AttributionScore, ...] = ()
    timing: tuple[TimingScore, ...] = ()
    affiliation: tuple[AffiliationScore, ...] = ()

    def __add__(self, other: EventScores) -> EventScores:
        sums = (getattr(self, field.name) + getattr(other, field.name) for field in fields(self))
        return EventScores(*sums)


def compute_event_scores(
    truth: GroundTruth,
    alarms: Mapping[str, Intervals],
    subsystems: Mapping[str, str],
    categories: Iterable[Category],
) -> EventScores:
    """Score the events of `categories`. `alarms` is by channel; ANY_CHANNEL has their union."""
    alarms = {name: clip_intervals(intervals, truth.window) for name, intervals in alarms.items()}
    selected = truth.mask_events(categories).tolist()
    events = list(compress(truth.events, selected))
    channel_sets = _find_channel_sets(events, alarms)
    return EventScores(
        channel=tuple(
            _score_attribution(sets, {name: name for name in sets.affected | sets.alarmed})
            for sets in channel_sets
        ),
        subsystem=tuple(
            _score_attribution(sets, subsystems)
            for sets in channel_sets
            if not sets.affected.isdisjoint(subsystems)
        ),
        timing=_score_timing(events, alarms),
        affiliation=_score_affiliation(truth, selected, alarms[ANY_CHANNEL]),
    )


class _ChannelSets(NamedTuple):
    affected: set[str]
    alarmed: set[str]
    explained: set[str]  # Alarmed where a label on that channel, of any event, also applies.


def _find_channel_sets(
    events: Sequence[LabelledEvent], alarms: Mapping[str, Intervals]
) -> list[_ChannelSets]:
    """Return the sets of each event whose labels name channels."""
    events = [event for event in events if event.channels.keys() - {ANY_CHANNEL}]
    sets = [_ChannelSets(event.channels.keys() - {ANY_CHANNEL}, set(), set()) for event in events]
    if not events:
        return sets
    intervals = concatenate_intervals(event.intervals for event in events)
    event_index = np.repeat(np.arange(len(events)), [len(event.intervals) for event in events])
    for channel in alarms.keys() - {ANY_CHANNEL}:
        parts = [event.channels[channel] for event in events if channel in event.channels]
        labelled = merge_intervals(concatenate_intervals(parts))
        for index in np.unique(event_index[overlaps_any(intervals, alarms[channel])]):
            sets[index].alarmed.add(channel)
            overlap = intersect_intervals(events[index].intervals, alarms[channel])
            if overlaps_any(overlap, labelled).any():
                sets[index].explained.add(channel)
    return sets


def _score_attribution(sets: _ChannelSets, groups: Mapping[str, str]) -> AttributionScore:
    """Score the groups that `groups` maps the channels to. Channels without one are ignored."""
    affected, alarmed, unexplained = (
        {groups[name] for name in channels if name in groups}
        for channels in (sets.affected, sets.alarmed, sets.alarmed - sets.explained)
    )
    # An alarm that a concurrent event explains is not a false positive, but can be a true one.
    alarmed = (alarmed & affected) | unexplained
    true_positives = len(affected & alarmed)
    precision = divide_or_zero(true_positives, len(alarmed))
    recall = divide_or_zero(true_positives, len(affected))
    return AttributionScore(precision, recall, compute_f05(precision, recall))


def _score_timing(
    events: Sequence[LabelledEvent], alarms: Mapping[str, Intervals]
) -> tuple[TimingScore, ...]:
    """Return the ADTQC of each event that was caught on one of its labelled channels."""
    onsets = sorted(event.time_range.start for event in events)
    scores = []
    for event in events:
        detection_times = [
            int(overlapping[0, 0])
            for channel, intervals in event.channels.items()
            if channel in alarms
            and len(overlapping := alarms[channel][overlaps_any(alarms[channel], intervals)])
        ]
        if detection_times:
            start, end = event.time_range
            delay, duration = min(detection_times) - start, end - start
            index = bisect_left(onsets, start)
            max_lead = min(duration, start - onsets[index - 1]) if index else duration
            quality = _compute_timing_quality(delay, max_lead, duration)
            scores.append(TimingScore(quality, after_onset=delay >= 0))
    return tuple(scores)


def _compute_timing_quality(delay: int, max_lead: int, duration: int) -> float:
    """Return 1 for a `delay` of 0, falling to 0 at `duration` and at `-max_lead`."""
    if delay == 0:
        return 1.0
    if not -max_lead < delay < duration:
        return 0.0
    if delay < 0:
        return math.pow(1 + delay / max_lead, math.e)
    return 1 / (1 + math.pow(delay / (duration - delay), math.e))


def _score_affiliation(
    truth: GroundTruth, selected: Sequence[bool], alarms: Intervals
) -> tuple[AffiliationScore, ...]:
    scores = compute_zone_scores(truth.labelled_intervals, alarms, truth.window)
    # A zone counts once for each of an event's label rows in it, as in the reference scorer.
    zones_by_event = [
        find_first_overlap(concatenate_intervals(event.channels.values()), truth.labelled_intervals)
        for event in truth.events
    ]
    is_counted = np.ones(len(scores), bool)
    for zones, is_selected in zip(zones_by_event, selected, strict=True):
        is_counted[zones] &= is_selected
    counted_zones = (zones[is_counted[zones]] for zones in zones_by_event)
    means = (scores[zones].mean(axis=0) for zones in counted_zones if len(zones))
    return tuple(AffiliationScore(float(precision), float(recall)) for precision, recall in means)
