"""Realistic downlinks: a timestamp per channel, in passes, with recorder dumps in between."""

import numpy as np
import pytest

from midwatch.engine.telemetry.samples import PLAYBACK, Samples
from support.source_driver import (
    DAY,
    HOUR,
    START,
    SourceDriver,
    make_orbit_signal,
    make_table,
    mask_interval,
    to_iso_time,
    to_timestamp,
)


def flag_as_playback(block):
    block.flags[:] = PLAYBACK
    return block


def test_closing_cells_by_wall_clock_gives_the_same_rows_as_replay():
    rows = [(minute * 60, "volts", 28.0) for minute in range(60)]
    rows += [(minute * 60 + 10, "temp", 9.0) for minute in range(60) if minute != 30]
    rows.sort()
    live, replay = (SourceDriver(detector="novelty", trace_scores=True) for _ in range(2))
    for row, next_row in zip(rows, [*rows[1:], (HOUR,)], strict=True):
        live.send(row)
        live.advance_wall_clock(3)
        live.advance_wall_clock(next_row[0] - row[0] - 3)
    replay.send(*rows)
    replay.finish_input()
    actual, expected = (
        np.concatenate([trace.time for trace in driver.traces]) for driver in (live, replay)
    )
    assert len(actual) == len(expected) == 60
    # One cell was closed by the wall clock before the next `temp` sample arrived.
    assert np.count_nonzero(actual != expected) == 1


@pytest.mark.parametrize("other_channel_count", [2, 6])
def test_channel_goes_stale_among_slow_channels_with_separate_timestamps(other_channel_count):
    driver = SourceDriver(detector="limits", channels={"temp": {"stale_after": "15m"}})
    rows = [(second, "temp", 9.0) for second in range(0, HOUR + 1, 120)]
    for number in range(1, other_channel_count + 1):
        rows += [(s + number / 10, f"volts{number}", 28.0) for s in range(0, 2 * HOUR, 120)]
    driver.send(*sorted(rows))
    assert [(episode.channel, episode.detected_at) for episode in driver.episodes] == [
        ("temp", to_iso_time(HOUR + 960.1))
    ]


def test_silent_subsystem_does_not_notify_once_per_channel():
    driver, seconds = SourceDriver(detector="limits", auto_fit=False), np.arange(0, 3 * HOUR, 30)
    blocks = [make_table(np.arange(0, 3 * HOUR, 0.1), volts=28.0)]
    sample_times = seconds[~mask_interval(seconds, 2 * HOUR, 1800)]
    blocks += [
        make_table(sample_times + number / 10, **{f"cell{number}": 4.0}) for number in range(1, 51)
    ]
    block = Samples.from_blocks(blocks)
    driver.feed_samples(block[np.argsort(block.time, kind="stable")])
    (episode,) = driver.episodes
    assert (len(episode.channels), episode.close_reason) == (50, "recovered")
    assert episode.notification <= 2


def test_dumps_that_end_one_pass_and_begin_the_next_are_not_a_clock_reset():
    driver = SourceDriver(detector="limits", channels={"volts": {"limits": {"low": 24}}})
    driver.feed_samples(make_table(DAY + np.arange(60), volts=19.0))
    driver.feed_samples(make_table(np.arange(60), volts=28.0))
    driver.advance_wall_clock(HOUR)
    driver.feed_samples(make_table(np.arange(60, 120), volts=28.0))
    driver.feed_samples(make_table(DAY + HOUR + np.arange(60), volts=19.0))
    assert [message.state for message in driver.messages] == ["opened"]


def test_clock_reset_is_confirmed_across_several_short_passes():
    driver = SourceDriver(detector="limits")
    driver.feed_samples(make_table(DAY + np.arange(60), volts=28.0))
    for second in [*range(0, 400, 20), *range(HOUR, HOUR + 400, 20)]:
        driver.send((second, "volts", 28.0))
        driver.advance_wall_clock(HOUR - 380 if second == 380 else 20)
    assert driver.source.get_status().time == to_timestamp(HOUR + 380)


def test_playback_only_source_keeps_detector_state_between_dumps():
    driver, seconds = SourceDriver(detector="novelty"), np.arange(0, DAY, 60)
    volts = make_orbit_signal(seconds) - 4 * mask_interval(seconds, 20.5 * HOUR, 600)
    block = flag_as_playback(make_table(seconds, volts=volts))
    for first in range(0, len(block), 120):
        driver.feed_samples(block[first : first + 120])
        driver.advance_wall_clock(5)
        driver.advance_wall_clock(2 * HOUR)
        driver.restart_source()
    assert [(episode.detected_at, episode.playback) for episode in driver.episodes] == [
        (to_iso_time(20.5 * HOUR), True)
    ]


def test_model_with_new_channels_can_be_activated_during_a_dump():
    driver = SourceDriver(
        detector="cluster-lof", training={"first_after": "8h", "swap_delay": "1m"}
    )
    for first in range(0, 9 * HOUR, 300):
        seconds = first + np.arange(0, 300, 60)
        amps = make_orbit_signal(seconds, first + 1, 5) if first > HOUR else np.nan
        driver.feed_samples(make_table(seconds, volts=make_orbit_signal(seconds, first), amps=amps))
        driver.feed_samples(
            flag_as_playback(make_table(seconds - DAY, volts=make_orbit_signal(seconds, first)))
        )
    assert (len(driver.activated_model_ids), driver.source.backlog) == (1, 0)


def test_timestamps_from_an_unset_clock_do_not_delay_the_first_fits():
    driver, seconds = SourceDriver(detector="novelty"), np.arange(0, 2.5 * DAY, 300)
    driver.feed_samples(make_table(seconds[:20] - 22_000 * DAY, volts=28.0))
    driver.feed_samples(make_table(seconds, volts=make_orbit_signal(seconds)))
    assert len([request for request in driver.fit_requests if request.end > START]) == 2


def test_a_long_episode_does_not_hide_a_second_fault_in_one_of_its_channels():
    driver, seconds = SourceDriver(detector="limits"), np.arange(0, 3 * DAY, 60)
    spikes = np.where((seconds >= 1.2 * DAY) & (seconds % (2 * HOUR) == 0), seconds, 0)
    faults = mask_interval(seconds, 1.3 * DAY, 300) + 3 * mask_interval(seconds, 1.9 * DAY, 300)
    block = make_table(
        seconds,
        volts=make_orbit_signal(seconds) + spikes,
        temp=make_orbit_signal(seconds, 1) + 9 * faults,
    )
    cut = 2 * int(1.89 * DAY / 60)
    driver.feed_samples(block[:cut])
    long_episode, first_fault = driver.episodes
    assert (long_episode.close_reason, first_fault.close_reason) == (None, "recovered")
    driver.acknowledge(long_episode)
    opened, *_ = driver.feed_samples(block[cut : cut + 100])
    assert (opened.state, opened.channels, opened.acknowledged) == ("opened", ["temp"], False)


def test_the_mode_survives_a_clock_reset():
    limits = {"mode_channel": "mode", "modes": {"SCIENCE": {"high": 6}}, "high": 1}
    driver = SourceDriver(detector="limits", channels={"amps": {"limits": limits}})
    driver.send((0, "mode", "SAFE"), (30, "mode", "SCIENCE"))
    driver.feed_samples(make_table(np.arange(60, 900, 60), amps=4.0))
    for second in range(-DAY, -DAY + 900, 60):
        driver.send((second, "amps", 0.5))
        driver.advance_wall_clock(60)
    assert driver.send((-DAY + 900, "amps", 4.0)) == []
    assert [message.expected_high for message in driver.send((-DAY + 960, "amps", 7.0))] == [6]
