"""How learned alarms are grouped, how severe they are, and how they end."""

import numpy as np
import pandas as pd
import pytest

from midwatch.backtest.archives import open_archive
from midwatch.engine.settings.schema import EngineSettings
from support.recovery_check import (
    Announcement,
    find_false_recoveries,
    read_samples,
    replay_announcements,
)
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

SECONDS = np.arange(0, 5 * DAY, 120)
VOLTS, TEMP = make_orbit_signal(SECONDS), make_orbit_signal(SECONDS + 900, seed=1, level=10)
ONSET = 2 * DAY
NOISE = np.random.default_rng(2).normal(0, 1, len(SECONDS))
HEATER = (SECONDS % 1740 < 0.3 * 1740).astype(float)
# For each fault, the channel's normal and faulty values.
FAULTS = {
    "level": (VOLTS, VOLTS + 4),
    "stuck": (VOLTS, np.full(len(SECONDS), 28.1)),
    "duty cycle": (HEATER, (SECONDS % 1740 < 0.9 * 1740).astype(float)),
    "amplitude": (VOLTS, 28 + 0.45 * (VOLTS - 28)),
    "noise": (VOLTS, VOLTS + 0.15 * NOISE),
}


def run_driver(seconds=SECONDS, settings=None, **channels):
    driver = SourceDriver(**{"detector": "novelty"} | (settings or {}))
    driver.feed_samples(make_table(seconds, **channels))
    return driver


def make_fault(name, duration):
    """Return a fault that begins with a spike, so that every detector alarms and then adapts."""
    normal, faulty = FAULTS[name]
    return np.where(mask_interval(SECONDS, ONSET, duration), faulty, normal) + 9 * (
        SECONDS == ONSET
    )


def list_close_reasons(driver):
    return list(dict.fromkeys(m.close_reason for m in driver.messages if m.close_reason))


@pytest.mark.parametrize("name", FAULTS)
def test_a_lasting_change_of_value_or_behaviour_is_not_a_recovery(name):
    driver = run_driver(channel=make_fault(name, 9 * DAY))
    assert list_close_reasons(driver) == ["new_level"]
    assert [episode.in_alarm for episode in driver.episodes] == [True]


@pytest.mark.parametrize("name", FAULTS)
def test_a_return_corrects_the_new_level_and_notifies_nobody(name):
    block, driver = (
        make_table(SECONDS, channel=make_fault(name, 1.5 * DAY)),
        SourceDriver(detector="novelty"),
    )
    cut = int(np.searchsorted(SECONDS, ONSET + 1.4 * DAY))
    settled = driver.feed_samples(block[:cut])[-1]
    driver.acknowledge(settled)
    driver.restart_source()
    driver.feed_samples(block[cut:])
    (episode,) = driver.episodes
    assert (settled.close_reason, episode.close_reason) == ("new_level", "recovered")
    assert (episode.notification, episode.severity) == (settled.notification, settled.severity)


@pytest.mark.parametrize("name", FAULTS)
def test_the_independent_check_rejects_a_false_recovery_and_accepts_a_true_one(name):
    true_samples = make_table(SECONDS, channel=make_fault(name, HOUR))
    recovered = run_driver(channel=make_fault(name, HOUR)).messages[-1]
    announcements = [Announcement(pd.Timestamp(to_iso_time(ONSET + 9 * HOUR)), recovered)]
    assert recovered.close_reason == "recovered"
    assert not find_false_recoveries(true_samples, announcements)
    assert find_false_recoveries(make_table(SECONDS, channel=make_fault(name, DAY)), announcements)


def test_two_steps_both_recover_when_the_original_level_returns():
    steps = 4 * mask_interval(SECONDS, ONSET, 2 * DAY) + 30 * mask_interval(SECONDS, 3 * DAY, DAY)
    driver = run_driver(volts=VOLTS + steps)
    assert [episode.close_reason for episode in driver.episodes] == ["recovered", "recovered"]


def test_a_fault_at_a_new_level_is_its_own_episode():
    driver = run_driver(
        volts=VOLTS + 4 * (SECONDS >= ONSET) + 20 * mask_interval(SECONDS, 4 * DAY, 600)
    )
    assert [episode.close_reason for episode in driver.episodes] == ["new_level", "recovered"]


@pytest.mark.parametrize("duration", [600, 5 * HOUR, 20 * HOUR])
def test_in_alarm_follows_the_value_and_not_the_detector(duration):
    block = make_table(SECONDS, volts=VOLTS + 5 * mask_interval(SECONDS, ONSET, duration))
    driver, cut = SourceDriver(detector="novelty"), (ONSET + duration) // 120
    assert all(message.in_alarm for message in driver.feed_samples(block[:cut]))
    (update,) = driver.feed_samples(block[cut : cut + 4])
    assert not update.in_alarm
    driver.feed_samples(block[cut + 4 :])
    assert [episode.end for episode in driver.episodes] == [to_iso_time(ONSET + duration - 120)]


@pytest.mark.parametrize("worse_offset", [-100, 100])
def test_a_worse_reading_notifies_again_with_that_reading(worse_offset):
    later = ONSET + 5 * HOUR
    volts = VOLTS + 5 * mask_interval(SECONDS, ONSET, 1200)
    block = make_table(SECONDS, volts=volts + worse_offset * mask_interval(SECONDS, later, 1200))
    driver = SourceDriver(detector="novelty")
    first = driver.feed_samples(block[: later // 120])[-1]
    driver.feed_samples(block[later // 120 :])
    (episode,) = driver.episodes
    assert (first.severity, episode.notification) == ("CRITICAL", first.notification + 1)
    assert (episode.value, episode.value_at) == (
        volts[later // 120] + worse_offset,
        to_iso_time(later),
    )
    assert f"{episode.value:.4g}" in episode.summary


def test_unrelated_faults_are_separate_episodes_with_their_own_readings():
    driver = run_driver(
        wheel=VOLTS + 5 * mask_interval(SECONDS, ONSET, 12 * HOUR),
        tank=TEMP - 3 * (SECONDS >= ONSET + 3 * HOUR),
    )
    wheel, tank = driver.episodes
    assert (wheel.channels, wheel.close_reason) == (["wheel"], "recovered")
    assert (tank.channels, tank.close_reason) == (["tank"], "new_level")
    assert tank.value < tank.expected_low
    assert tank.incident_id != wheel.incident_id


@pytest.mark.parametrize(
    ("subsystem", "expected"), [("EPS", [["volts", "temp"]]), ("TCS", [["volts"], ["temp"]])]
)
def test_channels_that_go_wrong_together_share_an_episode_within_a_subsystem(subsystem, expected):
    driver = run_driver(
        settings={"channels": {"volts": {"subsystem": "EPS"}, "temp": {"subsystem": subsystem}}},
        volts=VOLTS + 9 * mask_interval(SECONDS, ONSET, HOUR),
        temp=TEMP + 3 * mask_interval(SECONDS, ONSET + 240, HOUR),
    )
    assert [episode.channels for episode in driver.episodes] == expected
    assert driver.episodes[-1].subsystem == subsystem
    assert len({episode.incident_id for episode in driver.episodes}) == 1


def test_each_recurrence_gives_its_occurrence_count():
    pulses = (SECONDS >= ONSET) & (SECONDS % (12 * HOUR) < 1200)
    driver = run_driver(settings={"detector": "limits"}, volts=VOLTS + 3 * pulses)
    assert [episode.occurrence_count for episode in driver.episodes] == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize(
    ("offset", "entry", "expected"),
    [
        (2.5, {}, "WARNING"),
        (9, {}, "CRITICAL"),
        (9, {"max_learned_severity": "WATCH"}, "WATCH"),
        (2.5, {"min_learned_severity": "CRITICAL"}, "CRITICAL"),
    ],
)
def test_severity_follows_the_deviation_within_the_channels_cap_and_floor(offset, entry, expected):
    volts = VOLTS + offset * mask_interval(SECONDS, ONSET, 1200)
    driver = run_driver(settings={"channels": {"volts": entry}}, volts=volts)
    assert [episode.severity for episode in driver.episodes] == [expected]


@pytest.mark.parametrize("detector", ["novelty", "zscore"])
def test_a_sensor_that_starts_reading_is_not_critical(detector):
    driver = run_driver(settings={"detector": detector}, volts=VOLTS * (SECONDS >= ONSET))
    assert {message.severity for message in driver.messages} <= {"WATCH", "WARNING"}


def test_an_episode_continues_across_a_clock_reset():
    volts, cut = VOLTS + 5 * mask_interval(SECONDS, ONSET, 3 * HOUR), (ONSET + HOUR) // 120
    driver = run_driver(SECONDS[:cut], volts=volts[:cut])
    for start in range(cut, cut + 300, 5):
        driver.advance_wall_clock(600)
        part = slice(start, start + 5)
        driver.feed_samples(make_table(SECONDS[part] - 1000 * DAY, volts=volts[part]))
    assert driver.source.get_status().time < to_timestamp(0)
    (episode,) = [episode for episode in driver.episodes if episode.score]
    assert episode.close_reason == "recovered"
    assert to_iso_time(ONSET + 2 * HOUR) < episode.end <= to_iso_time(ONSET + 3 * HOUR)


def test_resuming_after_being_stuck_is_a_new_level_and_being_stuck_again_is_no_recovery():
    is_stuck = mask_interval(SECONDS, 3 * HOUR, 2 * DAY) | (SECONDS >= 4 * DAY)
    driver = run_driver(volts=np.where(is_stuck, 0, VOLTS) + 900 * (SECONDS == 51 * HOUR))
    assert list_close_reasons(driver) == ["new_level"]


def test_a_channel_that_stops_during_its_fault_does_not_recover():
    volts = np.where(SECONDS < ONSET + 600, VOLTS + 5 * (SECONDS >= ONSET), np.nan)
    episodes = run_driver(volts=volts, temp=TEMP).episodes
    assert [episode.close_reason for episode in episodes if episode.score] == ["no_data"]


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ({}, "increasing by 5 a second, against an average of 1 a second"),
        ({"kind": "counter"}, " 5 counts a second, where "),
    ],
)
def test_a_counter_is_described_and_recovers_by_its_rate(entry, expected):
    count = 1_000_000 + np.cumsum(120 + 480 * mask_interval(SECONDS, ONSET, HOUR))
    (episode,) = run_driver(settings={"channels": {"count": entry}}, count=count).episodes
    assert expected in episode.summary
    assert f"{episode.value:.0f}" in episode.summary
    assert episode.close_reason == "recovered"


def replay_real_channel(public_data, title, start, end):
    (path,) = (public_data / "exports" / "grbalpha").glob(f"{title}*")
    samples = read_samples(open_archive(path))
    samples = samples[
        (samples.time >= pd.Timestamp(start).value) & (samples.time < pd.Timestamp(end).value)
    ]
    announcements = replay_announcements(samples, EngineSettings(detector="limits"))
    assert not find_false_recoveries(samples, announcements)
    episodes = {message.episode_id: message for _, message in announcements if message.score}
    return list(episodes.values())


def test_a_real_sensor_that_reads_zero_for_weeks_is_one_episode(public_data):
    episodes = replay_real_channel(public_data, "OBC 9DOF", "2023-10-15", "2024-01-20")
    (episode,) = [episode for episode in episodes if episode.end > "2023-12-04"]
    assert (episode.value, episode.close_reason) == (0, "recovered")
    assert (episode.detected_at[:10], episode.end[:10]) == ("2023-12-04", "2024-01-13")
    assert episode.severity != "CRITICAL"


@pytest.mark.parametrize(
    ("start", "day", "end"),
    [("2021-06-10", "2021-07-25", "2021-08-01"), ("2022-04-01", "2022-05-09", "2022-05-16")],
)
def test_a_real_temperature_excursion_recovers(public_data, start, day, end):
    episodes = replay_real_channel(public_data, "OBC MCU", start, end)
    assert [
        episode.close_reason for episode in episodes if episode.detected_at.startswith(day)
    ] == ["recovered"]


def test_blocks_and_restarts_change_no_message():
    block = make_table(SECONDS, **{name: make_fault(name, 1.2 * DAY) for name in FAULTS})
    single, split = SourceDriver(detector="novelty"), SourceDriver(detector="novelty")
    single.feed_samples(block)
    for index, start in enumerate(range(0, len(block), 173)):
        split.feed_samples(block[start : start + 173])
        if index % 5 == 0:
            split.restart_source()
    assert list_close_reasons(single) == ["new_level", "recovered"]
    assert split.messages == single.messages


def test_a_counters_summary_shows_no_rounding_error():
    driver = run_driver(np.arange(40) * HOUR, {"detector": "limits"}, count=np.arange(1, 41))
    assert "by 1 an hour, against an average of 1 an hour" in driver.messages[0].summary


def test_a_glitch_on_a_resting_quantised_channel_recovers():
    temp = np.where(SECONDS < DAY, 23 + 0.2 * (NOISE > 0), 23) + 9 * (SECONDS == 3 * DAY)
    driver = run_driver(settings={"detector": "limits"}, temp=temp)
    assert list_close_reasons(driver) == ["recovered"]


@pytest.mark.parametrize(
    ("name", "second_fault", "max_delay"),
    [
        ("level", VOLTS + 4 + np.clip(0.15 * NOISE, -0.2, 0.2) * (abs(VOLTS - 28) < 0.3), HOUR),
        ("level", np.clip(VOLTS + 0.15 * NOISE, 27.5, 28.5), 3 * HOUR),
        ("duty cycle", 1.0, 6 * HOUR),
        ("duty cycle", 0.0, 6 * HOUR),
    ],
    ids=["noise at the new level", "noise at the old level", "stuck on", "stuck off"],
)
def test_a_second_fault_inside_the_old_or_new_range_opens_an_episode(name, second_fault, max_delay):
    driver = run_driver(
        channel=np.where(SECONDS >= 4 * DAY, second_fault, make_fault(name, 9 * DAY))
    )
    first, second = driver.episodes
    assert first.close_reason == "new_level"
    assert to_iso_time(4 * DAY) <= second.detected_at <= to_iso_time(4 * DAY + max_delay)


def test_a_quantised_channel_that_fades_at_a_new_level_is_not_stuck():
    amplitude = np.clip((4.2 * DAY - SECONDS) / DAY, 0, 1)
    volts = np.round((28 + amplitude * (VOLTS - 28)) * 10) / 10 + 4 * (SECONDS >= ONSET)
    flicker = 0.1 * (SECONDS % (6 * HOUR) < 600)
    episodes = run_driver(volts=volts + flicker).episodes
    assert episodes[0].close_reason == "new_level"
    assert [episode.summary for episode in episodes if episode.change == "stuck"] == []


def test_a_step_back_to_the_new_level_is_not_a_second_fault():
    is_shifted = (SECONDS >= ONSET) & ~mask_interval(SECONDS, 4 * DAY, 2 * HOUR)
    (episode,) = run_driver(volts=VOLTS + 4 * is_shifted).episodes
    assert (episode.close_reason, episode.in_alarm) == ("new_level", True)


@pytest.mark.parametrize("offset", [120, 240, 360, 600])
def test_the_incident_id_does_not_depend_on_the_block_size(offset):
    onset = ONSET + offset
    block = make_table(
        SECONDS,
        amps=5.0 * (onset - 240 <= SECONDS),
        temp=5.0 * (onset <= SECONDS),
        volts=VOLTS + 9 * (onset <= SECONDS),
    )
    limits = {"amps": {"high": 1, "persistence": "4m"}, "temp": {"high": 1}}
    channels = {name: {"limits": level, "role": "excluded"} for name, level in limits.items()}
    cut, results = 3 * (onset // 120 - 3), []
    for block_size in (1, 30):
        driver = SourceDriver(detector="novelty", channels=channels)
        driver.feed_samples(block[:cut])
        for start in range(cut, cut + 30, block_size):
            driver.feed_samples(block[start : start + block_size])
        results.append({episode.channel: episode.incident_id for episode in driver.episodes})
    assert results[0].keys() == {"amps", "temp", "volts"}
    assert results[0] == results[1]


def test_a_new_level_that_then_sticks_for_over_a_month_is_corrected_at_its_return():
    seconds = np.arange(0, 42 * DAY, 600)
    volts = make_orbit_signal(seconds) + 4 * mask_interval(seconds, 4 * DAY, DAY)
    driver = run_driver(seconds, volts=volts * ~mask_interval(seconds, 5 * DAY, 35 * DAY))
    assert {episode.close_reason for episode in driver.episodes} == {"recovered"}
