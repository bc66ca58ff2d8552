import numpy as np
import pytest

from midwatch.engine.telemetry.samples import INVALID, NO_TIMESTAMP, PLAYBACK, QUEUED
from support.source_driver import DAY, HOUR, SourceDriver, make_table, to_iso_time

VOLTS = {"volts": {"unit": "V", "limits": {"low": 24, "high": 32}}}
BY_MODE = {"mode_channel": "mode", "modes": {"SAFE": {"high": 1}, "SCIENCE": {"high": 6}}}


def test_the_very_first_sample_can_alarm():
    (opened,) = SourceDriver(channels=VOLTS).send((0, "volts", 19.0))
    assert (opened.state, opened.severity, opened.detected_at) == (
        "opened",
        "CRITICAL",
        to_iso_time(0),
    )
    assert (opened.value, opened.expected_low, opened.expected_high) == (19, 24, 32)
    assert opened.summary == "volts read 19 V, below its limit of 24 V."


def test_a_value_equal_to_a_limit_is_inside_and_a_tiny_violation_gets_enough_digits():
    driver = SourceDriver(channels=VOLTS)
    assert not driver.send((0, "volts", 24.0), (1, "volts", 32.0))
    (opened,) = driver.send((2, "volts", 32.00001))
    assert "32.00001 V, above its limit of 32 V" in opened.summary


def test_violations_under_six_hours_apart_are_one_episode():
    seconds = np.arange(0, DAY, 60)
    volts = np.where(np.isin(seconds, [600, 600 + 5 * HOUR, 600 + 11 * HOUR]), 19, 28)
    driver = SourceDriver(channels=VOLTS, detector="limits")
    driver.feed_samples(make_table(seconds, volts=volts))
    assert [(episode.start, episode.end, episode.close_reason) for episode in driver.episodes] == [
        (to_iso_time(600), to_iso_time(600 + 5 * HOUR), "recovered"),
        (to_iso_time(600 + 11 * HOUR), to_iso_time(600 + 11 * HOUR), "recovered"),
    ]
    assert [message.state for message in driver.messages if message.state != "updated"] == [
        "opened",
        "closed",
    ] * 2
    assert {message.notification for message in driver.messages} == {1}


def test_a_violation_that_lasts_stays_open_even_between_passes():
    seconds = np.concatenate([np.arange(0, 600, 10) + day * DAY for day in range(4)])
    driver = SourceDriver(channels=VOLTS)
    driver.feed_samples(make_table(seconds, volts=19))
    assert [(message.state, message.end) for message in driver.episodes] == [
        ("opened", to_iso_time(seconds[-1]))
    ]


def test_a_channel_that_stops_during_a_violation_does_not_recover():
    driver = SourceDriver(channels=VOLTS)
    driver.send((-60, "volts", 19.0), (0, "volts", 19.0))
    driver.feed_samples(make_table(np.arange(0, 7 * HOUR, 60), temp=20))
    assert [message.close_reason for message in driver.episodes] == ["no_data"]


def test_the_opposite_limit_notifies_again_even_after_an_acknowledgement():
    driver = SourceDriver(channels=VOLTS)
    driver.acknowledge(*driver.send((0, "volts", 19.0)))
    (update,) = driver.send((1, "volts", 40.0))
    assert (update.value, update.acknowledged, update.notification) == (40, False, 2)


def test_each_channel_has_its_own_episode():
    driver = SourceDriver(channels={"*": {"limits": {"high": 5}}})
    assert len({message.episode_id for message in driver.send((0, "a", 9), (0, "b", 9))}) == 2


def test_invalid_samples_are_stored_but_not_checked_and_queued_ones_are_checked():
    driver = SourceDriver(channels=VOLTS)
    assert not driver.send((0, "volts", 0.0, INVALID))
    assert (driver.accepted_count, driver.outcomes["invalid"]) == (1, 1)
    assert driver.send((1, "volts", 0.0, NO_TIMESTAMP | QUEUED))


def test_persistence_ignores_a_short_violation_and_dates_the_episode_from_its_onset():
    driver = SourceDriver(channels={"amps": {"limits": {"high": 5, "persistence": "10s"}}})
    seconds = np.arange(60)
    (opened,) = driver.feed_samples(
        make_table(seconds, amps=np.where((seconds < 9) | (seconds >= 30), 9, 1))
    )
    assert (opened.start, opened.detected_at) == (to_iso_time(30), to_iso_time(40))


def test_persistence_elapses_for_a_channel_sent_only_on_change():
    limits = {"high": 5, "persistence": "10s"}
    driver = SourceDriver(channels={"amps": {"limits": limits, "on_change": True}})
    driver.send((0, "amps", 9.0))
    (opened,) = driver.feed_samples(make_table(np.arange(30), temp=1))
    assert opened.detected_at == to_iso_time(10)


def test_a_rule_disabled_during_its_delay_does_not_fire():
    limits = {"mode_channel": "mode", "modes": {"SAFE": {"high": 1}}, "persistence": "10s"}
    driver = SourceDriver(channels={"amps": {"limits": limits}})
    rows = [
        (0, "mode", "SAFE"),
        (4, "mode", "SCIENCE"),
        *((second, "amps", 4.0) for second in range(20)),
    ]
    assert not driver.send(*sorted(rows, key=lambda row: row[0]))
    assert driver.send((20, "mode", "safe"), *((second, "amps", 4.0) for second in range(20, 31)))


@pytest.mark.parametrize("together", [True, False])
def test_a_mode_applies_from_its_own_timestamp_whichever_is_sent_first(together):
    driver = SourceDriver(channels={"amps": {"limits": BY_MODE}})
    rows = [(0, "amps", 0.5), (0, "mode", "SAFE"), (1, "amps", 4.0), (1, "mode", "SCIENCE")]
    for block in [rows] if together else [[row] for row in rows]:
        assert not driver.send(*block)
    assert driver.send((2, "amps", 7.0)) + driver.advance_wall_clock(1)


def test_modes_may_be_numbers_or_booleans():
    limits = {"mode_channel": "heater", "modes": {"true": {"high": 6}, "0": {"high": 1}}}
    driver = SourceDriver(channels={"amps": {"limits": limits}})
    assert not driver.send((0, "heater", 1.0), (0, "amps", 4.0))
    assert driver.send((1, "heater", 0.0), (1, "amps", 4.0))


@pytest.mark.parametrize("flags", [PLAYBACK, 0])
def test_a_dump_is_checked_against_the_mode_of_its_own_time(flags):
    driver = SourceDriver(channels={"amps": {"limits": BY_MODE}})
    driver.send((5000, "mode", "SAFE"), (5000, "amps", 0.5))
    driver.send((101, "amps", 4.0, flags))
    driver.send((100, "mode", "SCIENCE", flags))
    assert not driver.advance_wall_clock(3)
    assert (driver.get_channel_status("mode").text, driver.get_channel_status("amps").value) == (
        "SAFE",
        0.5,
    )
    driver.send((102, "amps", 7.0, flags))
    (opened,) = driver.advance_wall_clock(3)
    assert (opened.playback, opened.detected_at, opened.expected_high) == (
        True,
        to_iso_time(102),
        6,
    )


def test_removing_a_limit_closes_its_episode():
    driver = SourceDriver(channels=VOLTS)
    driver.send((0, "volts", 19.0))
    assert [message.close_reason for message in driver.restart_source(channels={})] == ["no_data"]
