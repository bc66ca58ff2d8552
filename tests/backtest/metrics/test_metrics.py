"""Compares the vectorised metrics with naive implementations that enumerate every time point."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from midwatch.backtest.archives.events import TimeRange
from midwatch.backtest.metrics.affiliation import compute_zone_scores
from midwatch.backtest.metrics.detection_counts import count_detections
from midwatch.backtest.metrics.ground_truth import ANY_CHANNEL, GroundTruth, LabelledEvent
from midwatch.backtest.metrics.intervals import merge_intervals

INTERVAL = st.tuples(st.integers(0, 90), st.integers(0, 10)).map(lambda s: (s[0], s[0] + s[1]))


def enumerate_half_steps(intervals, window):
    """Return twice each integer and half-integer time covered. An odd value is a unit of time."""
    low, high = window
    return {t for a, b in intervals for t in range(2 * max(a, low), 2 * min(b, high) + 1)}


def split_into_runs(times):
    ordered = np.array(sorted(times))
    return [
        set(run) for run in np.split(ordered, np.flatnonzero(np.diff(ordered) > 1) + 1) if run.size
    ]


@given(
    st.lists(st.lists(INTERVAL, min_size=1, max_size=3), max_size=5), st.lists(INTERVAL, max_size=8)
)
def test_detection_counts_match_naive_reference(labels, alarms):
    window = TimeRange(10, 85)
    events = [
        LabelledEvent(str(i), "anomaly", {ANY_CHANNEL: merge_intervals(rows)})
        for i, rows in enumerate(labels)
    ]
    counts = count_detections(GroundTruth(events, window), merge_intervals(alarms))

    event_times = [times for rows in labels if (times := enumerate_half_steps(rows, window))]
    labelled, alarmed = set().union(*event_times), enumerate_half_steps(alarms, window)
    assert counts.event_count == len(event_times)
    delays = [(min(event & alarmed) - min(event)) // 2 for event in event_times if event & alarmed]
    assert sorted(counts.delays) == sorted(delays)
    assert counts.false_count == sum(not run & labelled for run in split_into_runs(alarmed))
    assert counts.false_alarm_time == sum(t % 2 for t in alarmed - labelled)
    assert counts.nominal_time == 75 - sum(t % 2 for t in labelled)


@given(INTERVAL, st.lists(INTERVAL, min_size=1, max_size=4))
def test_affiliation_matches_its_definition(event, alarms):
    event, alarms = (
        merge_intervals([(event[0], event[1] + 1)]),
        merge_intervals((a, b + 1) for a, b in alarms),
    )
    zone = np.arange(0.05, 101, 0.1)

    def compute_distance(times, intervals):
        gaps = np.maximum(intervals[:, :1] - times, times - intervals[:, 1:])
        return np.maximum(gaps, 0).min(axis=0)

    from_event, from_alarm = compute_distance(zone, event), compute_distance(zone, alarms)
    precision = (from_event >= from_event[from_alarm == 0, None]).mean()
    during = from_event == 0
    recall = (abs(zone - zone[during, None]) >= from_alarm[during, None]).mean()
    scores = compute_zone_scores(event * 10**9, alarms * 10**9, TimeRange(0, 101 * 10**9))
    assert scores[0] == pytest.approx([precision, recall], abs=0.003)


def test_permanent_alarm_scores_zero():
    truth = GroundTruth(
        [LabelledEvent("1", "anomaly", {ANY_CHANNEL: merge_intervals([(40, 50)])})],
        TimeRange(0, 100),
    )
    counts = count_detections(truth, merge_intervals([(0, 100)]))
    assert (counts.caught_count, counts.false_count, counts.f05) == (1, 0, 0)
