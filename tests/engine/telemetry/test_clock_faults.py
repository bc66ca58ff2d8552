"""Clocks that freeze, restart, step back, or differ between publishers, received in real time."""

from dataclasses import replace

import numpy as np
import pytest

from midwatch.engine.times import SECOND
from support.source_driver import (
    DAY,
    HOUR,
    WALL_CLOCK_START,
    SourceDriver,
    make_samples,
    to_iso_time,
    to_timestamp,
)

LIMITS = {"volts": {"limits": {"low": 24}}, "temp": {"stale_after": "2m"}}
PERSISTENT_LIMITS = LIMITS | {"volts": {"limits": {"low": 24, "persistence": "5m"}}}
GPS_ROLLOVER = 1024 * 7 * DAY


def run_scenario(build_rows, duration, interval=10, channels=LIMITS):
    """Send `build_rows(elapsed_seconds)` at each `interval`, with a tick between the packets."""
    driver = SourceDriver(detector="limits", channels=channels)
    for elapsed in range(0, duration, interval):
        if rows := build_rows(elapsed):
            driver.send(*rows)
        driver.advance_wall_clock(interval / 2)
        driver.advance_wall_clock(interval / 2)
    return driver


def summarize_episodes(driver):
    return [(episode.channel, episode.change, episode.playback) for episode in driver.episodes]


def build_packet(timestamp, volts=28.0):
    return [(timestamp, "volts", volts), (timestamp, "temp", 20.0)]


@pytest.mark.parametrize("violation_start", [300, 900])
@pytest.mark.parametrize("noise", [0, 1e-4])
def test_a_persistent_violation_alarms_while_the_clock_is_frozen(violation_start, noise):
    def build_rows(elapsed):
        volts = 19.0 if elapsed >= violation_start else 28.0
        return build_packet(min(elapsed, 300), volts + noise * elapsed)

    driver = run_scenario(build_rows, 1500, channels=PERSISTENT_LIMITS)
    assert summarize_episodes(driver) == [("volts", "limit", False)]
    assert list(driver.source.find_monitoring_gaps()) == ["frozen_clock"]
    driver.restart_source()
    driver.send(*build_packet(1500))
    assert not driver.source.find_monitoring_gaps()


def test_a_frozen_clock_does_not_read_the_history_for_each_packet(monkeypatch):
    driver = run_scenario(lambda elapsed: build_packet(0, 28.0 + elapsed), 100)
    monkeypatch.setattr(driver.history, "read", None)
    driver.send(*build_packet(0, 27.0))
    assert driver.get_channel_status("volts").value == 27


def test_a_cached_packet_that_is_polled_again_is_not_new_telemetry():
    driver = run_scenario(lambda elapsed: build_packet(min(elapsed, 100)), 600)
    assert (driver.accepted_count, driver.messages) == (22, [])


def test_an_unchanged_value_polled_with_its_old_timestamp_is_not_a_frozen_clock():
    driver = run_scenario(lambda elapsed: [*build_packet(elapsed), (0, "mode", 1.0)], 600)
    assert not driver.source.find_monitoring_gaps()


@pytest.mark.parametrize("interval", [1, 10, 60])
@pytest.mark.parametrize("step", [HOUR, GPS_ROLLOVER])
def test_a_violation_at_a_clock_reset_is_one_prompt_live_alarm(interval, step):
    def build_rows(elapsed):
        is_reset = elapsed >= 80 * interval
        return build_packet(elapsed - step * is_reset, 19.0 if is_reset else 28.0)

    driver = run_scenario(build_rows, 83 * interval + 5 * (interval == 1), interval)
    assert summarize_episodes(driver) == [("volts", "limit", False)]
    assert driver.get_channel_status("volts").value == 19


@pytest.mark.parametrize("step", [200, 600, HOUR])
@pytest.mark.parametrize("noise", [0, 1e-4])
def test_a_clock_that_steps_back_over_equal_values_raises_nothing(step, noise):
    def build_rows(elapsed):
        return build_packet(elapsed - step * (elapsed >= 4200), 28.0 + noise * elapsed)

    driver = run_scenario(build_rows, 6000, 20)
    assert not driver.messages
    assert driver.get_channel_status("temp").time == to_timestamp(5980 - step)


@pytest.mark.parametrize("skew", [-420, 420, -DAY, 3 * HOUR])
@pytest.mark.parametrize("start", [0, 300])
def test_two_publishers_with_different_clocks_are_both_live(skew, start):
    def build_rows(elapsed):
        second = build_packet(elapsed + skew, 19.0 if elapsed >= 600 else 28.0)
        return [(elapsed, "amps", 1.0), *(second if start <= elapsed < 900 else [])]

    assert summarize_episodes(run_scenario(build_rows, 1200)) == [
        ("volts", "limit", False),
        ("temp", "stale", False),
    ]


@pytest.mark.parametrize("skew", [-425, 425])
def test_a_second_publisher_of_one_channel_alarms_and_is_scored_or_reported(skew):
    def build_rows(elapsed):
        second = [(elapsed + skew, "volts", 19.0 if elapsed >= 200 else 28.0)]
        return [(elapsed, "volts", 28.0), *(second if elapsed >= 100 else [])]

    driver = run_scenario(build_rows, 300)
    assert summarize_episodes(driver) == [("volts", "limit", skew < 0)]
    assert list(driver.source.find_monitoring_gaps()) == (["strays"] if skew > 0 else [])


def test_a_lagging_publisher_that_starts_in_violation_raises_one_live_alarm():
    driver = run_scenario(
        lambda elapsed: [(elapsed, "amps", 1.0), *build_packet(elapsed - 420, 19.0)], 300
    )
    assert summarize_episodes(driver) == [("volts", "limit", False)]


@pytest.mark.parametrize("step", [-HOUR, HOUR])
def test_one_of_two_publishers_steps_and_is_later_corrected(step):
    def build_rows(elapsed):
        timestamp = elapsed + step * (600 <= elapsed < 1800)
        return [(elapsed, "amps", 1.0), *build_packet(timestamp, 28.0 + elapsed * 1e-4)]

    driver = run_scenario(build_rows, 2400)
    assert not driver.messages
    assert driver.get_channel_status("temp").time == to_timestamp(2390)


@pytest.mark.parametrize("error", [-420, 420, -GPS_ROLLOVER])
def test_the_source_follows_the_publisher_that_agrees_with_the_wall_clock(error):
    origin = (WALL_CLOCK_START - to_timestamp(0)) // SECOND

    def build_rows(elapsed):
        accurate = [(origin + elapsed, "amps", 1.0)] if elapsed >= 300 else []
        return [*build_packet(origin + elapsed + error), *accurate]

    driver = run_scenario(build_rows, 900)
    assert not driver.messages
    times = {driver.get_channel_status(name).time for name in ("amps", "volts")}
    assert times == {to_timestamp(origin + 890)}


def test_a_long_unflagged_dump_does_not_split_a_violation():
    def build_rows(elapsed):
        if 300 <= elapsed < 1200:
            return build_packet(20 * elapsed - DAY)
        return build_packet(elapsed, 19.0)

    assert summarize_episodes(run_scenario(build_rows, 1500)) == [("volts", "limit", False)]


def test_faulty_clocks_give_the_same_episodes_for_any_block_size():
    rows, received = [], []
    for elapsed in range(0, 3000, 10):
        timestamp = min(elapsed, 600) if elapsed < 1200 else elapsed - HOUR * (elapsed >= 1800)
        volts = 19.0 if 700 <= elapsed < 1150 or elapsed >= 2400 else 28.0
        rows += [(timestamp, "volts", volts), (timestamp - 420, "temp", 20.0)]
        received += [WALL_CLOCK_START + elapsed * SECOND] * 2
    samples = replace(make_samples(*rows), received=np.array(received))
    results = []
    for block_size in (1, 7, len(samples)):
        driver = SourceDriver(detector="limits", channels=PERSISTENT_LIMITS)
        for start in range(0, len(samples), block_size):
            driver.feed_samples(samples[start : start + block_size])
            driver.restart_source()
        results.append(driver.episodes)
    assert {(episode.channel, episode.playback) for episode in results[0]} == {("volts", False)}
    assert results[0] == results[1] == results[2]


@pytest.mark.parametrize(
    "build_rows",
    [
        lambda elapsed: build_packet(
            elapsed - GPS_ROLLOVER * (elapsed >= 600), 19.0 if elapsed > 300 else 28.0
        ),
        lambda elapsed: (
            build_packet(elapsed - DAY) if 300 <= elapsed < 1200 else build_packet(elapsed, 19.0)
        ),
    ],
    ids=["rollover", "unflagged dump"],
)
def test_one_violation_across_a_clock_reset_is_one_episode(build_rows):
    assert summarize_episodes(run_scenario(build_rows, 1500)) == [("volts", "limit", False)]


def run_fast_scenario(build_rows, duration, speed):
    """Send a packet for each 10 s of telemetry, at `speed` times real time."""
    driver = SourceDriver(detector="limits", channels=PERSISTENT_LIMITS)
    for elapsed in range(0, duration, 10):
        driver.send(*build_rows(elapsed))
        driver.advance_wall_clock(10 / speed)
    return driver


@pytest.mark.parametrize("noise", [0, 1e-4])
@pytest.mark.parametrize("received", [0, WALL_CLOCK_START], ids=["archive", "burst"])
def test_a_frozen_clock_is_measured_by_its_repeats_without_real_time(received, noise, monkeypatch):
    rows = [
        row
        for elapsed in range(0, 3000, 10)
        for row in build_packet(
            min(elapsed, 600), (19.0 if elapsed > 900 else 28.0) + noise * elapsed
        )
    ]
    driver = SourceDriver(detector="limits", channels=PERSISTENT_LIMITS)
    driver.now = received
    driver.send(*rows[:200])
    monkeypatch.setattr(driver.history, "read", None)
    driver.send(*rows[200:])
    assert summarize_episodes(driver) == [("volts", "limit", False)]
    assert driver.episodes[0].end == to_iso_time(2990)
    assert list(driver.source.find_monitoring_gaps()) == ["frozen_clock"]
    assert driver.outcomes["frozen_clock"] > 400


def test_a_coarse_clock_in_an_archive_is_not_frozen():
    driver = SourceDriver(detector="limits", channels=PERSISTENT_LIMITS)
    driver.now = 0
    driver.send(*((second // 60 * 60, "volts", 28 + second * 1e-4) for second in range(55, 900)))
    assert not driver.outcomes["frozen_clock"]


@pytest.mark.parametrize("speed", [5, 60])
@pytest.mark.parametrize("step", [HOUR, GPS_ROLLOVER])
def test_a_simulator_that_restarts_its_clock_raises_one_live_alarm(speed, step):
    def build_rows(elapsed):
        is_reset = elapsed >= 900
        return build_packet(elapsed - step * is_reset, 19.0 if is_reset else 28.0)

    driver = run_fast_scenario(build_rows, 1500, speed)
    assert summarize_episodes(driver) == [("volts", "limit", False)]


@pytest.mark.parametrize("skew", [-420, 420])
def test_two_publishers_that_are_faster_than_real_time_are_both_live(skew):
    def build_rows(elapsed):
        second = build_packet(elapsed + skew, 19.0 if elapsed >= 300 else 28.0)
        return [(elapsed, "amps", 1.0), *(second if elapsed < 900 else [])]

    assert summarize_episodes(run_fast_scenario(build_rows, 1200, 1000)) == [
        ("volts", "limit", False),
        ("temp", "stale", False),
    ]


def test_a_backlog_keeps_the_correction_of_a_publisher_that_is_ahead():
    origin = (WALL_CLOCK_START - to_timestamp(0)) // SECOND

    def build_rows(elapsed):
        return [(origin + elapsed, "amps", 1.0), *build_packet(origin + elapsed + 420)]

    driver = run_scenario(build_rows, 600)
    driver.advance_wall_clock(60)
    for elapsed in range(600, 660, 10):
        driver.send(*build_rows(elapsed))
    times = {driver.get_channel_status(name).time for name in ("amps", "volts")}
    assert times == {to_timestamp(origin + 650)}


@pytest.mark.parametrize("step", [600, HOUR, GPS_ROLLOVER])
def test_the_end_of_an_episode_continues_across_a_clock_reset(step):
    def build_rows(elapsed):
        timestamp = elapsed - step * (elapsed >= 600)
        return build_packet(timestamp, 19.0 + elapsed * 1e-6 if 300 <= elapsed <= 1400 else 28.0)

    (episode,) = run_scenario(build_rows, 1500).episodes
    assert (episode.start, episode.end) == (to_iso_time(300), to_iso_time(1400))
