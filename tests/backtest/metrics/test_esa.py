"""The worked examples of the ESA-ADB scorer, with the values that its own tests expect.

They come from tests/metrics/test_metrics.py in kplabs-pl/ESA-ADB at 489cb61 (MIT licence).
Its alarm intervals are half-open, so here they end one nanosecond earlier.
"""

import numpy as np
import pytest

from midwatch.backtest.archives.events import TimeRange
from midwatch.backtest.metrics.detection_counts import count_detections
from midwatch.backtest.metrics.esa import compute_event_scores
from midwatch.backtest.metrics.ground_truth import (
    ANOMALIES,
    ANY_CHANNEL,
    RARE_EVENTS,
    GroundTruth,
    LabelledEvent,
)
from midwatch.backtest.metrics.intervals import merge_intervals
from midwatch.engine.times import DAY

ANOMALIES_AND_RARE_EVENTS = ANOMALIES + RARE_EVENTS
ORIGIN = 1_420_070_400 * 10**9
WINDOW = TimeRange(ORIGIN + DAY, ORIGIN + 15 * DAY)


def to_timestamp(day):
    return ORIGIN + round(day * 24) * (DAY // 24)


def make_label_intervals(*intervals):
    return merge_intervals((to_timestamp(start), to_timestamp(end)) for start, end in intervals)


def make_alarm_intervals(*intervals):
    return merge_intervals(
        (to_timestamp(start), max(to_timestamp(start), to_timestamp(end) - 1))
        for start, end in intervals
    )


def make_events(*rows):
    return [
        LabelledEvent(str(number), category, {ANY_CHANNEL: make_label_intervals(*intervals)})
        for number, (category, *intervals) in enumerate(rows)
    ]


def make_channel_events(*rows):
    return [
        LabelledEvent(
            str(number),
            "anomaly",
            {name: make_label_intervals(*intervals) for name, intervals in row.items()},
        )
        for number, row in enumerate(rows)
    ]


def score_channel_alarms(truth, alarms, subsystems):
    intervals = {name: make_alarm_intervals(*days) for name, days in alarms.items()}
    intervals[ANY_CHANNEL] = merge_intervals(np.concatenate(list(intervals.values())))
    return compute_event_scores(truth, intervals, subsystems, ANOMALIES)


def make_anomaly_among_gaps(anomaly_index):
    intervals = [(1, 2), (4, 5), (7, 8)]
    return make_events(
        *(("anomaly" if i == anomaly_index else "gap", s) for i, s in enumerate(intervals))
    )


MIXED = make_events(
    ("rare_event", (1, 2)), ("anomaly", (4, 5), (6, 7)), ("gap", (9, 10)), ("rare_event", (12, 14))
)
NESTED = make_events(("anomaly", (1, 7)), ("anomaly", (2, 5)), ("anomaly", (2, 3)))
PARTIAL = [(1, 2), (4, 5), (9, 10)]
COMPLETE = [*PARTIAL, (6, 7)]
WITH_FALSE = [*COMPLETE, (11, 12)]
REDUNDANT = [(4, 6.5), (6 + 14 / 24, 8)]


@pytest.mark.parametrize(
    ("labels", "alarms", "categories", "event_wise", "alarming", "affiliation"),
    [
        (MIXED, PARTIAL, ANOMALIES_AND_RARE_EVENTS, (1, 2 / 3, 0.9090909), 1, (0.75, 0.5)),
        (MIXED, PARTIAL, ANOMALIES, (1, 1, 1), 1, (0.75, 0.5)),
        (MIXED, COMPLETE, ANOMALIES_AND_RARE_EVENTS, (1, 2 / 3, 0.9090909), 1, (0.8333333, 2 / 3)),
        (MIXED, COMPLETE, ANOMALIES, (1, 1, 1), 1, (1, 1)),
        (
            MIXED,
            WITH_FALSE,
            ANOMALIES_AND_RARE_EVENTS,
            (0.5833333, 2 / 3, 0.5982906),
            1,
            (0.75, 0.84375),
        ),
        (MIXED, WITH_FALSE, ANOMALIES, (0.4375, 1, 0.4929577), 1, (1, 1)),
        (
            MIXED,
            REDUNDANT,
            ANOMALIES_AND_RARE_EVENTS,
            (0.75, 1 / 3, 0.6),
            0.5,
            (0.5609195, 0.3331019),
        ),
        (MIXED, REDUNDANT, ANOMALIES, (0.75, 1, 0.7894737), 0.5, (0.6827586, 0.9993056)),
        (NESTED, [(2, 3)], ANOMALIES_AND_RARE_EVENTS, (1, 1, 1), 1, (1, 0.8005952)),
        (
            NESTED,
            [(1, 2), (4, 5)],
            ANOMALIES_AND_RARE_EVENTS,
            (1, 2 / 3, 0.9090909),
            2 / 3,
            (1, 0.9285714),
        ),
        (make_anomaly_among_gaps(1), [(4, 9)], ANOMALIES, (0.7272727, 1, 0.7692308), 1, (2 / 3, 1)),
        (
            make_anomaly_among_gaps(2),
            [(4, 9)],
            ANOMALIES,
            (0.7272727, 1, 0.7692308),
            1,
            (0.8518519, 1),
        ),
        (make_anomaly_among_gaps(0), [(4, 9)], ANOMALIES, (0, 0, 0), 0, (0.5, 0)),
        (make_events(("anomaly", (15, 15))), [(15, 15)], ANOMALIES, (1, 1, 1), 1, (1, 1)),
    ],
)
def test_event_wise_and_affiliation(labels, alarms, categories, event_wise, alarming, affiliation):
    truth, intervals = GroundTruth(labels, WINDOW), make_alarm_intervals(*alarms)
    counts = count_detections(truth, intervals, categories)
    assert (counts.precision, counts.recall, counts.f05) == pytest.approx(event_wise)
    assert counts.alarming_precision == pytest.approx(alarming)
    scores = compute_event_scores(truth, {ANY_CHANNEL: intervals}, {}, categories).affiliation
    assert np.mean(scores, axis=0) == pytest.approx(affiliation)


SPLIT = {"a": [(1, 4), (5, 8)], "b": [(2, 4)]}
OVERLAPPING = make_channel_events(
    {"a": [(1, 6)], "b": [(1, 3)]}, {"a": [(5, 9)], "c": [(4, 9)], "d": [(7, 9)]}
)


@pytest.mark.parametrize(
    ("labels", "alarms", "subsystems", "channel", "subsystem"),
    [
        (
            make_channel_events(SPLIT | {"c": [(2, 3), (6, 7)]}),
            {"a": [(1, 4)], "b": [(3, 4)], "c": [(2, 5), (6, 8)]},
            "122",
            (1, 1, 1),
            (1, 1, 1),
        ),
        (
            make_channel_events(SPLIT | {"c": [(5.5, 5 + 14 / 24)]}),
            {"a": [(1, 4)], "c": [(2, 5), (6, 8)]},
            "122",
            (1, 2 / 3, 0.9090909),
            (1, 1, 1),
        ),
        (
            OVERLAPPING,
            {"a": [(1, 5.5)], "c": [(4, 8)], "d": [(8, 9)]},
            "1122",
            (1, 0.75, 0.9166667),
            (1, 1, 1),
        ),
        (
            OVERLAPPING,
            {"a": [(1, 5.5)], "c": [(4, 8)], "d": [(1, 9)]},
            "1122",
            (0.75, 0.75, 0.75),
            (0.75, 1, 0.7777778),
        ),
    ],
)
def test_channels_and_subsystems(labels, alarms, subsystems, channel, subsystem):
    subsystem_by_channel = dict(zip("abcd", subsystems, strict=False))
    scores = score_channel_alarms(GroundTruth(labels, WINDOW), alarms, subsystem_by_channel)
    assert np.mean(scores.channel, axis=0) == pytest.approx(channel)
    assert np.mean(scores.subsystem, axis=0) == pytest.approx(subsystem)


@pytest.mark.parametrize(
    ("alarms", "early_count", "late_count", "quality"),
    [
        ({"a": [(14, 31), (41, 84)], "b": [(16, 22)], "c": [(25, 41)]}, 2, 1, 0.4404149),
        ({name: [(10, 84)] for name in "abc"}, 3, 1, 0.25),
        ({"a": [(10, 84)]}, 1, 1, 0.5),
        ({"a": [(39, 41)], "b": [(39, 58)], "c": [(39, 41)]}, 1, 1, 0.1246669),
    ],
)
def test_timing(alarms, early_count, late_count, quality):
    labels = make_channel_events(
        {"a": [(16, 35)], "b": [(10, 24)]},
        {"c": [(30, 34), (40, 45)]},
        {"b": [(54, 66)], "c": [(54, 66)]},
        {"a": [(68, 84)]},
    )
    truth = GroundTruth(labels, TimeRange(to_timestamp(10), to_timestamp(84)))
    scores = score_channel_alarms(truth, alarms, {}).timing
    assert (
        sorted(score.after_onset for score in scores) == [False] * early_count + [True] * late_count
    )
    assert np.mean([score.quality for score in scores]) == pytest.approx(quality)


def score_naively(events, alarms, groups):
    """Return each event's precision and recall. Events and alarms are sets of days by channel."""
    scores = []
    for event in events:
        event_days, outcomes = set().union(*event.values()), []
        for group in set(groups.values()):
            overlaps = {name: alarms[name] & event_days for name in groups if groups[name] == group}
            if any(name in event for name in overlaps):
                outcomes.append("true" if any(overlaps.values()) else "missed")
            elif any(
                days and not any(days & other.get(name, set()) for other in events)
                for name, days in overlaps.items()
            ):
                outcomes.append("false")
        true, missed, false = map(outcomes.count, ("true", "missed", "false"))
        scores.append((true / max(true + false, 1), true / (true + missed)))
    return scores


def test_channels_and_subsystems_match_naive_scorer_on_concurrent_events():
    random, subsystems = np.random.default_rng(0), dict(zip("abcde", "11223", strict=True))

    def draw_days():
        start = int(random.integers(1, 11))
        return set(range(start, start + int(random.integers(1, 5))))

    for _ in range(150):
        events = [
            {str(name): draw_days() for name in random.choice(list(subsystems), 2)} for _ in "123"
        ]
        alarms = {name: draw_days() for name in subsystems}
        labels = make_channel_events(
            *({name: [(min(d), max(d))] for name, d in event.items()} for event in events)
        )
        intervals = {name: [(min(days), max(days) + 0.5)] for name, days in alarms.items()}
        scores = score_channel_alarms(GroundTruth(labels, WINDOW), intervals, subsystems)
        for actual, groups in (
            (scores.channel, {name: name for name in subsystems}),
            (scores.subsystem, subsystems),
        ):
            expected = score_naively(events, alarms, groups)
            assert sorted(score[:2] for score in actual) == sorted(expected)


def test_affiliation_recall_ignores_an_alarm_that_is_nearest_to_no_part_of_the_event():
    truth = GroundTruth(make_events(("anomaly", (8, 9))), WINDOW)
    alarms = {ANY_CHANNEL: make_alarm_intervals((2, 3), (8, 9))}
    [score] = compute_event_scores(truth, alarms, {}, ANOMALIES).affiliation
    assert score.recall == pytest.approx(1)
