"""The source clock: reordering, duplicates, stray timestamps, gaps, resets and recorder dumps."""

import numpy as np

from midwatch.engine.telemetry.samples import NO_TIMESTAMP, PLAYBACK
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

LIMITS = {"volts": {"limits": {"low": 24}}, "amps": {"limits": {"high": 5}}}


def test_a_slightly_late_violation_is_evaluated_at_its_own_timestamp():
    driver = SourceDriver(channels=LIMITS)
    driver.send((100, "volts", 28.0))
    opened, returned = driver.send((97, "volts", 19.0))
    assert (opened.in_alarm, returned.in_alarm) == (True, False)
    assert (opened.detected_at, opened.playback) == (to_iso_time(97), False)
    assert (driver.get_channel_status("volts").value, driver.outcomes["late"]) == (28, 1)


def test_samples_sent_out_of_order_and_then_again_count_once():
    driver = SourceDriver(channels=LIMITS)
    rows = [(10, "volts", 28.0), (30, "volts", 28.0), (20, "volts", 19.0)]
    driver.send(*rows, *rows)
    driver.restart_source()
    driver.send(*rows)
    assert (driver.accepted_count, driver.outcomes["repeat"], len(driver.episodes)) == (3, 6, 1)


def test_samples_without_timestamps_are_never_duplicates():
    driver = SourceDriver()
    driver.send(*[(5, "volts", 28.0, NO_TIMESTAMP)] * 3)
    assert driver.accepted_count == 3


def test_samples_within_one_millisecond_keep_their_order():
    driver = SourceDriver(channels=LIMITS)
    opened, _ = driver.send((5.0001, "amps", 9.0), (5.0004, "amps", 1.0))
    assert (driver.accepted_count, driver.get_channel_status("amps").value, opened.end) == (
        2,
        1,
        to_iso_time(5.0001),
    )


def test_a_stray_timestamp_does_not_advance_the_clock():
    driver = SourceDriver(channels=LIMITS)
    driver.send((100, "volts", 28.0), (900_000, "volts", 28.0))
    opened, _ = driver.send(
        *((second, "volts", 19.0 if second == 105 else 28.0) for second in range(101, 111))
    )
    assert (opened.detected_at, opened.playback) == (to_iso_time(105), False)
    assert (driver.outcomes["stray"], driver.source.get_status().time) == (1, to_timestamp(110))


def test_a_stray_violation_alarms_immediately_and_suppresses_no_other():
    driver = SourceDriver(channels=LIMITS)
    driver.send((100, "volts", 28.0))
    assert [message.detected_at for message in driver.send((900_000, "volts", 1.0))] == [
        to_iso_time(900_000)
    ]
    assert [message.detected_at for message in driver.send((101, "volts", 19.0))] == [
        to_iso_time(101)
    ]


def test_the_clock_recovers_from_a_stray_first_timestamp():
    driver = SourceDriver()
    driver.send((900 * DAY, "volts", 28.0))
    driver.feed_samples(make_table(np.arange(10), volts=28))
    assert driver.source.get_status().time == to_timestamp(9)


def test_a_gap_of_weeks_advances_the_clock_and_its_first_violation_notifies_once():
    driver = SourceDriver(channels=LIMITS)
    driver.feed_samples(make_table(np.arange(100), volts=28))
    (opened,) = driver.send((40 * DAY, "volts", 19.0))
    assert not driver.feed_samples(make_table(40 * DAY + np.arange(1, 5), volts=19))
    assert (driver.source.get_status().time, driver.outcomes["stray"]) == (
        to_timestamp(40 * DAY + 4),
        0,
    )
    assert [(episode.episode_id, episode.end) for episode in driver.episodes] == [
        (opened.episode_id, to_iso_time(40 * DAY + 4))
    ]


def test_a_jump_that_matches_the_wall_clock_needs_no_confirmation():
    driver = SourceDriver()
    driver.feed_samples(make_table(np.arange(100), volts=28))
    driver.advance_wall_clock(DAY)
    driver.send((DAY + 99, "volts", 28.0))
    assert driver.source.get_status().time == to_timestamp(DAY + 99)


def test_a_clock_reset_starts_a_new_epoch_with_new_ids():
    driver = SourceDriver(channels=LIMITS)
    (before,) = driver.send((700, "volts", 19.0))
    driver.feed_samples(make_table(np.arange(701, DAY, 60), volts=28))
    for second in range(0, 700, 50):
        driver.advance_wall_clock(50)
        driver.send((second, "volts", 27.0))
    (after,) = driver.send((700, "volts", 18.0))
    assert (after.playback, after.detected_at) == (False, before.detected_at)
    assert after.episode_id != before.episode_id


def test_old_timestamps_between_live_ones_never_reset_the_clock():
    driver = SourceDriver()
    for second in range(0, 1800, 10):
        driver.advance_wall_clock(10)
        driver.send((5000 + second, "volts", 28.0), (100 + second, "volts", 27.0))
    driver.advance_wall_clock(3)
    assert (driver.source.get_status().time, driver.outcomes["playback"]) == (
        to_timestamp(6790),
        180,
    )


def make_mission_with_gap(fault_start, fault_length):
    """Return three days of live samples with a four-hour gap, and the dump that fills the gap."""
    seconds = np.arange(0, 3 * DAY, 60)
    volts = make_orbit_signal(seconds) - 5 * mask_interval(seconds, fault_start, fault_length)
    missed = mask_interval(seconds, 2 * DAY + 4 * HOUR, 4 * HOUR)
    dump = make_table(seconds[missed], volts=volts[missed])
    return make_table(seconds[~missed], volts=volts[~missed]), dump


def test_a_shuffled_dump_alarms_as_playback_and_does_not_affect_the_live_stream():
    live, dump = make_mission_with_gap(2 * DAY + 6 * HOUR, 600)
    driver, undisturbed = SourceDriver(trace_scores=True), SourceDriver(trace_scores=True)
    undisturbed.feed_samples(live)
    driver.feed_samples(live[:-300])
    for indices in np.array_split(np.random.default_rng(0).permutation(len(dump)), 5):
        driver.feed_samples(dump[indices])
    driver.feed_samples(live[-300:])
    assert [
        (episode.playback, episode.detected_at, episode.state) for episode in driver.episodes
    ] == [(True, to_iso_time(2 * DAY + 6 * HOUR), "closed")]
    scores = [
        np.concatenate([trace.score for trace in run.traces]) for run in (driver, undisturbed)
    ]
    np.testing.assert_allclose(*scores)
    assert sum(map(len, driver.history.read(to_timestamp(0), to_timestamp(3 * DAY)))) == len(
        live
    ) + len(dump)


def test_a_dump_does_not_repeat_a_live_episode():
    for channels in ({}, {"volts": {"limits": {"low": 25}}}):
        live, dump = make_mission_with_gap(2 * DAY + 7 * HOUR, 2 * HOUR)
        driver = SourceDriver(channels=channels)
        driver.feed_samples(live)
        dump.flags[:] = PLAYBACK
        driver.feed_samples(dump)
        driver.finish_input()
        assert [message.playback for message in driver.episodes] == [False]


def test_a_violation_without_a_timestamp_is_live_even_when_the_clock_is_years_ahead():
    driver = SourceDriver(channels=LIMITS)
    driver.feed_samples(make_table(np.arange(10), volts=28))
    (opened,) = driver.send((-900 * DAY, "volts", 19.0, NO_TIMESTAMP))
    assert (opened.playback, driver.advance_wall_clock(3)) == (False, [])
