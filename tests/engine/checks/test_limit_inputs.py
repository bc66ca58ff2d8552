"""A limit check is a function of value, mode, time and settings."""

from dataclasses import replace

import numpy as np
import pytest

from midwatch.engine.telemetry.samples import INVALID, ON_CHANGE, PLAYBACK, STALE
from support.source_driver import (
    DAY,
    HOUR,
    SourceDriver,
    make_samples,
    make_table,
    to_iso_time,
)

VOLTS = {"low": 24, "high": 32}
BY_MODE = {"high": 6, "mode_channel": "mode", "modes": {"SAFE": {"high": 1}}}


def create_driver(**entry):
    return SourceDriver(detector="limits", channels={"x": entry})


def send_values(driver, values, start=0, interval=1):
    rows = [(start + index * interval, "x", value) for index, value in enumerate(values)]
    return driver.send(*rows)


def test_a_collapse_after_an_acknowledged_return_to_normal_notifies_with_its_reading():
    driver = create_driver(limits=VOLTS)
    driver.acknowledge(*driver.send((0, "x", 23.9)))
    (normal,) = send_values(driver, [28] * 300, 60, 60)
    assert (normal.in_alarm, normal.notification) == (False, 1)
    (collapse,) = send_values(driver, [5] * 900, 5 * HOUR + 60, 60)
    assert (collapse.value, collapse.notification, collapse.acknowledged) == (5, 2, False)
    assert len(driver.episodes) == 1


@pytest.mark.parametrize(("recorded", "expected"), [(45, [45]), (5, [5]), (23.9, [])])
def test_a_dump_is_reported_unless_the_live_episode_covers_it(recorded, expected):
    driver = create_driver(limits=VOLTS)
    send_values(driver, [23.9] + [28] * 360, interval=60)
    driver.send(*((3 * HOUR + 60 * index + 1, "x", recorded, PLAYBACK) for index in range(120)))
    driver.advance_wall_clock(3)
    assert [episode.value for episode in driver.episodes if episode.playback] == expected


def test_nested_keys_merge_and_an_index_is_literal():
    channels = {
        "bus_*": {"limits": VOLTS},
        "bus_a": {"limits": {"high": 34}},
        "temp[1]": {"limits": VOLTS},
        "wheel[*]": {"limits": VOLTS},
    }
    names = ["bus_a", "temp1", "temp[1]", "wheel[0]"]
    messages = SourceDriver(channels=channels).send(*((0, name, 3) for name in names))
    assert [message.channel for message in messages] == ["bus_a", "temp[1]", "wheel[0]"]


@pytest.mark.parametrize(("value", "text"), [(np.inf, "Infinity"), (-np.inf, "-Infinity")])
def test_an_infinity_violates_at_once_and_its_duplicate_is_dropped(value, text):
    driver = create_driver(limits=VOLTS)
    (opened,) = driver.send((0, "x", value))
    assert (opened.severity, opened.value, opened.text) == ("CRITICAL", None, text)
    assert not driver.send((0, "x", value))
    assert driver.outcomes["repeat"] == 1


@pytest.mark.parametrize("sample", [(np.nan,), ("OVERRANGE",), (0, INVALID), (-np.inf,)])
def test_a_channel_without_a_usable_value_alarms_at_the_severity_of_its_limit(sample):
    driver = create_driver(limits={"high": 32, "severity": "WARNING"})
    rows = [
        (10 * index, "x", *(sample if index == 3 or index >= 9 else [28])) for index in range(99)
    ]
    (opened,) = driver.send(*rows)
    assert (opened.severity, opened.start, opened.detected_at) == (
        "WARNING",
        to_iso_time(90),
        to_iso_time(150),
    )
    assert [message.in_alarm for message in driver.send((990, "x", 28))] == [False]


def test_a_limit_on_an_enumeration_uses_its_codes_or_is_reported_as_not_applicable():
    driver = create_driver(limits={"high": 1})
    assert not send_values(driver, ["FAULT"] * 20, interval=10)
    assert driver.get_channel_status("x").watched_by.count("stated-limits") == 0
    assert "not applicable to the values of 'x'" in driver.source.find_monitoring_gaps()["limits"]
    entry = {"limits": {"high": 1}, "enumeration": {0: "OFF", 2: "FAULT"}}
    (opened,) = driver.restart_source(detector="limits", channels={"x": entry})
    assert opened.summary == "x read FAULT (2), above its limit of 1."
    assert "stated-limits" in driver.get_channel_status("x").watched_by
    assert not driver.source.find_monitoring_gaps()


@pytest.mark.parametrize(("violating_seconds", "episode_count"), [(9, 1), (6, 1), (4, 0), (1, 0)])
def test_persistence_survives_noise_and_ignores_isolated_violations(
    violating_seconds, episode_count
):
    driver = create_driver(limits={"high": 5, "persistence": "10s"})
    send_values(driver, [9 if second % 10 < violating_seconds else 1 for second in range(600)])
    assert len(driver.episodes) == episode_count


@pytest.mark.parametrize("source_continues", [False, True])
def test_persistence_counts_only_observed_time(source_continues):
    driver = create_driver(limits={"high": 5, "persistence": "10s"})
    send_values(driver, [1] * 99 + [9] * 4)
    if source_continues:
        driver.feed_samples(make_table(np.arange(103, 1000), temp=1))
    driver.advance_wall_clock(900)
    assert not send_values(driver, [9] * 7, 1000)
    assert driver.send((1007, "x", 9))


def test_quiet_time_counts_only_while_the_channel_is_observed():
    driver = create_driver(limits=VOLTS)
    for day in range(5):
        send_values(driver, [28, 28, 28, 19, 28, 28], day * DAY, 10)
    assert [episode.close_reason for episode in driver.episodes] == [None]


def test_a_value_sent_on_change_alarms_without_further_messages_and_stays_open():
    driver = create_driver(limits={"high": 30, "persistence": "10s"})
    assert not driver.send((0, "x", 40, ON_CHANGE)) + driver.advance_wall_clock(9)
    (opened,) = driver.advance_wall_clock(2)
    assert (opened.value, opened.detected_at) == (40, to_iso_time(10))
    driver.send(*((hour * HOUR, "temp", hour, ON_CHANGE) for hour in range(1, 30)))
    driver.advance_wall_clock(DAY)
    assert [item.in_alarm for item in driver.episodes if item.change == "limit"] == [True]


def test_a_stale_notice_ends_the_persistence_of_a_value_sent_on_change():
    driver = create_driver(limits={"high": 30, "persistence": "10s"})
    driver.send((0, "x", 40, ON_CHANGE), (3, "x", np.nan, ON_CHANGE | STALE))
    assert not driver.advance_wall_clock(60)


@pytest.mark.parametrize(
    ("changes", "delay"), [([], 300), ([(0, 20), (50, 22), (60, 21), (700, 25)], 10)]
)
def test_a_channel_is_found_to_be_sent_on_change(changes, delay):
    driver = create_driver(limits={"high": 30, "persistence": "10s"})
    rows = [(second, "temp", 1) for second in range(0, 8 * HOUR, 10)]
    rows += [(second, "x", value) for second, value in [*changes, (1000, 40)]]
    driver.send(*sorted(rows))
    (episode,) = driver.episodes
    assert (episode.detected_at, episode.close_reason) == (to_iso_time(1000 + delay), None)


def test_a_mode_change_reevaluates_the_newest_value():
    driver = create_driver(limits=BY_MODE)
    assert not driver.send((0, "mode", "SCIENCE"), (0, "x", 4), (50, "mode", "SAFE"))
    (opened,) = driver.advance_wall_clock(1)
    assert (opened.value, opened.expected_high, opened.detected_at) == (4, 1, to_iso_time(50))
    driver.send((60, "mode", "SCIENCE"))
    assert [message.in_alarm for message in driver.advance_wall_clock(1)] == [False]


def test_a_mode_change_waits_for_the_next_sample_of_a_periodic_channel():
    driver = create_driver(limits=BY_MODE)
    send_values(driver, [4, 4, 4], interval=10)
    assert not driver.send((25, "mode", "SAFE")) + driver.advance_wall_clock(4)
    assert not driver.send((30, "x", 0.5)) + driver.advance_wall_clock(60)


@pytest.mark.parametrize("persistence", [{}, {"persistence": "3s"}])
def test_a_reload_reevaluates_the_newest_value_and_a_restart_does_not(persistence):
    def reload_limits(**limits):
        return driver.restart_source(detector="limits", channels={"x": {"limits": limits}})

    driver = create_driver()
    send_values(driver, [31] * 5)
    assert not reload_limits(high=32)
    (opened,) = reload_limits(high=30, severity="WATCH")
    assert (opened.value, opened.severity) == (31, "WATCH")
    assert not driver.restart_source()
    (raised,) = reload_limits(high=30, **persistence)
    assert (raised.severity, raised.notification) == ("CRITICAL", 2)
    assert [message.in_alarm for message in reload_limits(high=35)] == [False]


def test_a_reload_that_adds_a_mode_channel_uses_its_last_report():
    driver = create_driver()
    driver.send((0, "mode", "SAFE"), (1, "x", 4))
    assert driver.restart_source(detector="limits", channels={"x": {"limits": BY_MODE}})


def test_a_channel_past_the_cap_is_checked_against_a_limit_from_a_pattern():
    driver = SourceDriver(caps={"channels": 2}, channels={"x*": {"limits": BY_MODE}})
    rows = [(0, name, 4) for name in ("a", "b", "c", "x1")]
    assert [message.channel for message in driver.send(*rows, (0, "mode", "SAFE"))] == ["x1"]
    gaps = driver.source.find_monitoring_gaps()
    assert gaps["channel_cap"].endswith("not monitored: 'c'")
    assert gaps["channel_cap_limits"].endswith("only against limits: 'x1'")


def test_more_events_than_the_kernel_buffer_holds_are_all_reported():
    limits = {"high": 5, "persistence": "10s"}
    driver = SourceDriver(detector="limits", channels={"*": {"limits": limits}})
    samples = make_table([0], **{f"c{index}": 9 for index in range(4200)})
    driver.feed_samples(replace(samples, flags=samples.flags | ON_CHANGE))
    assert len(driver.advance_wall_clock(11)) == 4200


@pytest.mark.parametrize("seed", range(3))
def test_block_size_and_restarts_do_not_change_the_messages(seed):
    random = np.random.default_rng(seed)
    levels = [BY_MODE | {"persistence": "30s"}, {"high": 3, "severity": "WATCH", "hysteresis": 1}]
    channels = {
        "periodic": {"limits": levels},
        "sparse": {"limits": levels, "on_change": True, "delta_limits": {"high": 6}},
    }
    rows, second = [], 0
    for step in range(300):
        second += 10 if random.random() < 0.98 else 3 * HOUR
        level = [0.5, 2.5, 4, 9, np.nan][step // 11 * 7 % 5] if step % 100 < 60 else 0.5
        rows.append((second, "periodic", level if random.random() < 0.9 else 0.5))
        if random.random() < 0.05:
            rows.append((second, "sparse", random.choice([0.5, 4, 9])))
        if random.random() < 0.05:
            rows.append((second + 5, "mode", str(random.choice(["SAFE", "SCIENCE"]))))
    samples = make_samples(*rows)

    def collect_messages(block_size):
        driver = SourceDriver(detector="limits", group_within="5m", channels=channels)
        for start in range(0, len(samples), block_size):
            driver.feed_samples(samples[start : start + block_size])
            if start % 50 == 49:
                driver.restart_source()
        driver.finish_input()
        return sorted(
            (message.message_id, message.state, message.summary, message.in_alarm, message.end)
            for message in driver.messages
        )

    expected = collect_messages(len(samples))
    assert len(expected) > 10
    assert collect_messages(1) == collect_messages(17) == expected


@pytest.mark.parametrize(
    ("entry", "state", "expected_text"),
    [
        ({"expected_states": ["A", "B", "C"]}, "FAULT", "(text over the caps)"),
        ({"expected_states": ["A", "B", "C"]}, "F" * 300, "(text over the caps)"),
        ({"limits": {"alarm_states": ["FAULT"]}}, "fault", "FAULT"),
        ({"limits": {"alarm_states": [3]}, "enumeration": {3: "FAULT"}}, "FAULT", "FAULT"),
    ],
)
def test_a_state_over_the_word_cap_is_still_checked(entry, state, expected_text):
    driver = SourceDriver(detector="limits", caps={"words": 2}, channels={"x": entry})
    assert not send_values(driver, ["A", "B", "C"])
    driver.restart_source()
    (opened,) = send_values(driver, [state], start=3)
    assert opened.text == expected_text
    assert not send_values(driver, [state], start=3)
    assert (driver.accepted_count, driver.outcomes["repeat"]) == (4, 1)


def test_a_mode_over_the_word_cap_selects_limits():
    channels = {"x": {"limits": BY_MODE}}
    driver = SourceDriver(detector="limits", caps={"words": 2}, channels=channels)
    driver.send((0, "mode", "A"), (1, "mode", "B"), (2, "mode", "SAFE"))
    (opened,) = driver.send((3, "x", 3.0))
    assert opened.expected_high == 1
    driver.send(*((4 + index, "mode", f"M{index}") for index in range(100)))
    driver.send((105, "x", 3.0))
    assert not driver.episodes[0].in_alarm
