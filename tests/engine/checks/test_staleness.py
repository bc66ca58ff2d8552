from dataclasses import replace

import numpy as np
import pytest

from midwatch.engine.actions import Shelve
from midwatch.engine.telemetry.samples import INVALID, ON_CHANGE, STALE
from midwatch.engine.times import SECOND
from support.source_driver import (
    DAY,
    HOUR,
    SourceDriver,
    make_orbit_signal,
    make_table,
    mask_interval,
    to_iso_time,
    to_timestamp,
)


def test_status_and_messages_agree_on_staleness():
    driver = SourceDriver(channels={"temp": {"stale_after": "5s"}})
    driver.feed_samples(make_table(np.arange(10), temp=20, volts=28))
    assert not driver.feed_samples(make_table(np.arange(10, 14), volts=28))
    (opened,) = driver.feed_samples(make_table(np.arange(14, 18), volts=28))
    assert (opened.change, opened.channel, opened.detected_at) == ("stale", "temp", to_iso_time(15))
    assert driver.get_channel_status("temp").coverage == "stale"
    returned, closed = driver.feed_samples(make_table(np.arange(18, 30), temp=20, volts=28))
    assert (returned.in_alarm, closed.close_reason) == (False, "recovered")


@pytest.mark.parametrize("dropout", [20, 600, DAY])
def test_a_loss_of_signal_is_not_staleness(dropout):
    driver = SourceDriver(channels={"temp": {"stale_after": "5s"}})
    for start in (0, 200 + dropout):
        for second in range(start, start + 200, 2):
            driver.advance_wall_clock(2)
            driver.send(
                (second, "volts", 28.0), (second + 0.5, "amps", 1.0), (second + 1, "temp", 20.0)
            )
        driver.advance_wall_clock(dropout)
    assert not driver.messages


def make_driver_with_stopped_channel(**channels):
    driver = SourceDriver(channels=channels)
    driver.feed_samples(make_table(np.arange(10), temp=20, volts=28))
    driver.feed_samples(make_table(np.arange(10, 60), volts=28))
    return driver


@pytest.mark.parametrize("entry", [{}, {"stale_after": "1h"}])
def test_removing_or_raising_stale_after_closes_the_episode_without_claiming_recovery(entry):
    driver = make_driver_with_stopped_channel(temp={"stale_after": "5s"})
    assert not driver.restart_source()
    (closed,) = driver.restart_source(channels={"temp": entry})
    assert closed.close_reason == "no_data"
    assert driver.get_channel_status("temp").coverage != "stale"


def test_adding_stale_after_reports_a_channel_that_has_already_stopped():
    driver = make_driver_with_stopped_channel()
    (opened,) = driver.restart_source(channels={"temp": {"stale_after": "5s"}})
    assert (opened.change, opened.channel) == ("stale", "temp")


def feed_in_real_time(driver, seconds):
    """Feed one channel at `seconds`, with a wall-clock tick before each contact."""
    origin = driver.now - to_timestamp(seconds[0])
    for contact in np.split(seconds, np.flatnonzero(np.diff(seconds) > 600) + 1):
        samples = make_table(contact, volts=28)
        samples = replace(samples, received=samples.time + origin)
        driver.advance_wall_clock((samples.received[0] - driver.now) / SECOND)
        driver.now = int(samples.received[-1])
        driver.feed_samples(samples)


def test_a_regular_source_that_stops_is_reported_by_default():
    driver = SourceDriver(detector="limits")
    feed_in_real_time(driver, np.arange(0, 13 * HOUR, 10))
    driver.restart_source()
    assert not driver.advance_wall_clock(1700)
    (opened,) = driver.advance_wall_clock(200)
    assert (opened.change, list(driver.source.find_monitoring_gaps())) == ("silent", ["silent"])
    driver.send((13 * HOUR + 1890, "volts", 28.0))
    assert driver.messages[-1].close_reason == "recovered"
    assert not driver.source.find_monitoring_gaps()


@pytest.mark.parametrize(("pass_hours", "cycle_hours"), [(1.5, 6), (2, 24), (8, 24), (12, 24)])
def test_long_passes_raise_nothing_until_the_source_stops(pass_hours, cycle_hours):
    seconds = np.arange(0, 4 * DAY, 60)
    driver = SourceDriver(detector="limits")
    feed_in_real_time(driver, seconds[seconds % (cycle_hours * HOUR) < pass_hours * HOUR])
    assert not driver.messages
    assert [message.change for message in driver.advance_wall_clock(5 * DAY)] == ["silent"]


def test_raising_silent_after_closes_the_episode_until_the_new_timeout():
    driver = SourceDriver(time={"silent_after": "1h"})
    driver.send((0, "volts", 28.0))
    driver.advance_wall_clock(2 * HOUR)
    driver.restart_source(time={"silent_after": "3h"})
    assert [message.close_reason for message in driver.advance_wall_clock(1)] == ["no_data"]
    assert [message.state for message in driver.advance_wall_clock(HOUR)] == ["opened"]


def test_irregular_passes_raise_nothing_until_the_source_stops():
    gaps = np.random.default_rng(0).choice([1.5, 1.5, 3, 11, 23], 60) * HOUR
    seconds = (np.cumsum(gaps)[:, None] + np.arange(0, 600, 30)).ravel()
    driver = SourceDriver(detector="limits")
    feed_in_real_time(driver, seconds)
    assert not driver.messages + driver.advance_wall_clock(2 * DAY)
    assert [message.change for message in driver.advance_wall_clock(3 * DAY)] == ["silent"]


def test_channels_that_stop_while_their_source_is_in_contact_share_one_episode():
    seconds = np.arange(0, DAY, 60)
    interrupted = np.where(mask_interval(seconds, 10 * HOUR, 2 * HOUR), np.nan, 1)
    driver = SourceDriver(detector="limits")
    driver.feed_samples(
        make_table(seconds, volts=make_orbit_signal(seconds), a=interrupted, b=interrupted)
    )
    assert [
        (episode.channels, episode.start, episode.close_reason) for episode in driver.episodes
    ] == [(["a", "b"], to_iso_time(10 * HOUR - 60), "recovered")]
    assert driver.episodes[0].detected_at == to_iso_time(10 * HOUR + 600)


def test_a_loss_of_signal_is_not_an_anomaly():
    seconds = np.arange(0, 6 * DAY, 10)
    seconds = seconds[seconds % (7 * HOUR) < 600]
    slow = np.where(seconds % 60 == 0, 5, np.nan)
    driver = SourceDriver()
    driver.feed_samples(make_table(seconds, volts=make_orbit_signal(seconds), slow=slow))
    assert not driver.messages + driver.advance_wall_clock(DAY)


def test_an_irregular_channel_is_never_reported_stale():
    seconds = np.arange(0, 2 * DAY, 10)
    sent = (np.random.default_rng(1).random(len(seconds)) < 0.05) & (seconds < DAY)
    driver = SourceDriver(detector="limits")
    driver.feed_samples(make_table(seconds, volts=28, event=np.where(sent, 1, np.nan)))
    assert not driver.messages


def test_silence_has_the_same_id_live_and_in_replay():
    live, replayed = (SourceDriver(time={"silent_after": "1h"}) for _ in range(2))
    before, after = (
        make_table(np.arange(10), volts=28),
        make_table(2 * HOUR + np.arange(10), volts=28),
    )
    live.feed_samples(before)
    (opened,) = live.advance_wall_clock(HOUR + 1)
    assert (opened.channel, opened.detected_at) == (None, to_iso_time(HOUR + 9))
    live.feed_samples(after)
    replayed.feed_samples(before)
    replayed.feed_samples(after)
    assert live.messages == replayed.messages
    assert live.messages[-1].close_reason == "recovered"


def test_shelving_a_silent_source_episode_suppresses_no_violation():
    driver = SourceDriver(time={"silent_after": "1h"}, channels={"temp": {"limits": {"high": 60}}})
    driver.send((0, "temp", 20.0))
    (silent,) = driver.advance_wall_clock(2 * HOUR)
    until = driver.now + DAY * SECOND
    driver.apply_action(
        Shelve, shelf_id="s", start=driver.now, until=until, episode_id=silent.episode_id
    )
    opened = [
        message for message in driver.send((2 * HOUR, "temp", 95.0)) if message.state == "opened"
    ]
    assert [(message.value, message.shelved) for message in opened] == [(95, False)]


def test_status_reports_the_coverage_of_each_channel():
    channels = {
        "volts": {"limits": {"low": 0}},
        "sun": {"role": "input"},
        "x": {"role": "excluded"},
    }
    seconds = np.arange(0, 12 * HOUR, 10)
    sent_masks = {"gone": seconds < HOUR / 2, "new": seconds > seconds[-5]}
    driver = SourceDriver(channels=channels)
    partial = {name: np.where(sent, 1, np.nan) for name, sent in sent_masks.items()}
    driver.feed_samples(
        make_table(seconds, volts=make_orbit_signal(seconds), sun=1, x=1, **partial)
    )
    driver.restart_source()
    status = driver.source.get_status(include_channels=True)
    assert {channel.name: channel.coverage for channel in status.channels} == {
        "volts": "watched",
        "sun": "input",
        "x": "excluded",
        "gone": "stale",
        "new": "warming_up",
    }
    assert driver.get_channel_status("volts").watched_by == ["novelty", "stated-limits"]


@pytest.mark.parametrize(
    ("first", "second", "rest", "entry"),
    [
        (28.0, "ERR", 28.0, {}),
        ("INIT", 28.0, 28.0, {}),
        ("SAFE", 7.0, "SAFE", {}),
        (0.0, "SAFE", "SAFE", {"kind": "state"}),
        (0.0, "SAFE", "SAFE", {"enumeration": {0: "SAFE"}}),
    ],
)
def test_a_channel_with_numbers_and_text_is_stale_only_when_it_stops(first, second, rest, entry):
    driver = SourceDriver(detector="limits", channels={"x": {"stale_after": "5s", **entry}})
    values = [first, second, *[rest] * 18]
    assert not driver.send(*((time, "x", value) for time, value in enumerate(values)))
    (opened,) = driver.send(*((time, "volts", 28.0) for time in range(20, 30)))
    assert (opened.channels, opened.detected_at) == (["x"], to_iso_time(25))
    messages = driver.send(*((time, "x", rest) for time in range(30, 40)))
    assert messages[-1].close_reason == "recovered"


def test_text_on_a_numeric_channel_is_stale_until_numbers_resume():
    driver = SourceDriver(detector="limits", channels={"x": {"stale_after": "5s"}})
    driver.send(*((time, "x", "ERR" if 10 <= time < 30 else 28.0) for time in range(60)))
    (episode,) = driver.episodes
    assert (episode.detected_at, episode.close_reason) == (to_iso_time(15), "recovered")


def test_a_stale_notice_without_text_applies_to_a_text_channel():
    driver = SourceDriver(detector="limits")
    driver.send((0, "mode", "SAFE"), (1, "mode", np.nan, STALE))
    assert driver.get_channel_status("mode").coverage == "stale"


def test_a_channel_sent_on_change_is_stale_only_after_a_stale_notice():
    driver = SourceDriver(detector="limits", training={"first_after": "30d"})
    changing = make_table(np.arange(0, 2 * HOUR, 30), rpm=np.arange(240), volts=28)
    driver.feed_samples(replace(changing, flags=changing.flags | ON_CHANGE))
    assert not driver.feed_samples(make_table(np.arange(2 * HOUR, 3 * HOUR, 30), volts=28))
    assert driver.get_channel_status("rpm").coverage != "stale"
    driver.send((3 * HOUR, "rpm", np.nan, STALE))
    (opened,) = driver.send((3 * HOUR + 30, "volts", 28.0), (3 * HOUR + 60, "volts", 28.0))
    assert (opened.change, opened.channels) == ("stale", ["rpm"])


def test_a_second_outage_notifies_while_another_channel_of_the_episode_is_missing():
    driver = SourceDriver(detector="limits", channels={"temp_*": {"stale_after": "5s"}})
    driver.feed_samples(make_table(np.arange(10), temp_a=20, temp_b=20, volts=28))
    (opened,) = driver.feed_samples(make_table(np.arange(10, 20), volts=28))
    driver.acknowledge(opened)
    assert not driver.feed_samples(make_table(np.arange(20, 100), temp_b=20, volts=28))
    (updated,) = driver.feed_samples(make_table(np.arange(100, 110), volts=28))
    assert (updated.episode_id, updated.notification) == (opened.episode_id, 2)


@pytest.mark.parametrize("flag", [INVALID, STALE])
@pytest.mark.parametrize("value", [20.0, "SAFE"])
def test_stale_after_counts_from_a_first_sample_that_is_not_valid(flag, value):
    driver = SourceDriver(detector="limits", channels={"x": {"stale_after": "5s"}})
    driver.send(*((time, "volts", 28.0) for time in range(10)))
    (opened,) = driver.send(*((time, "x", np.nan, flag) for time in range(10, 20)))
    assert (opened.detected_at, opened.value, opened.text) == (to_iso_time(16), None, None)
    driver.send(*((time, "x", value) for time in range(20, 60)))
    assert [episode.close_reason for episode in driver.episodes] == ["recovered"]


def test_a_text_channel_that_resumes_after_a_stale_notice_is_not_stale():
    driver = SourceDriver(detector="limits", channels={"mode": {"stale_after": "5s"}})
    rows = [(time, "mode", *((np.nan, STALE) if time == 10 else ("SAFE",))) for time in range(40)]
    assert not driver.send(*rows)
