"""Learned episodes, and the operator actions on them."""

import numpy as np
import pytest

from midwatch.engine.actions import Acknowledge, Shelve, Unmark, Unshelve
from midwatch.engine.errors import InputError
from midwatch.engine.times import SECOND
from support.source_driver import (
    DAY,
    HOUR,
    SourceDriver,
    make_orbit_signal,
    make_table,
    mask_interval,
    to_iso_time,
)

SECONDS = np.arange(0, 8 * DAY, 60)
VOLTS, TEMP = make_orbit_signal(SECONDS), make_orbit_signal(SECONDS + 900, seed=1, level=10)
FAULT = 3 * DAY


def make_mission(volts=0, temp=0):
    return make_table(SECONDS, volts=VOLTS + volts, temp=TEMP + temp)


def find_index(block, seconds):
    return int(np.searchsorted(block.time, block.time[0] + seconds * SECOND))


@pytest.fixture(params=["novelty", "limits"])
def driver(request):
    return SourceDriver(detector=request.param, channels={"volts": {"unit": "V"}})


def test_a_transient_fault_opens_at_onset_with_its_values_and_recovers(driver):
    block = make_mission(volts=-5 * mask_interval(SECONDS, FAULT, 1800))
    (opened,) = driver.feed_samples(block[: find_index(block, FAULT + 120)])
    assert (opened.detected_at, opened.channels, opened.unit) == (
        to_iso_time(FAULT),
        ["volts"],
        "V",
    )
    assert opened.value == VOLTS[FAULT // 60] - 5 < opened.expected_low
    assert opened.score > opened.threshold
    assert "V was expected" in opened.summary
    driver.feed_samples(block[find_index(block, FAULT + 120) :])
    assert [message.close_reason for message in driver.episodes] == ["recovered"]
    assert not driver.source.list_active_episodes()


def test_a_transient_fault_does_not_become_normal(driver):
    driver.feed_samples(
        make_mission(
            volts=-5 * (mask_interval(SECONDS, FAULT, 1800) | mask_interval(SECONDS, 6 * DAY, 1800))
        )
    )
    assert [message.detected_at for message in driver.episodes] == [
        to_iso_time(FAULT),
        to_iso_time(6 * DAY),
    ]


def test_a_lasting_change_is_one_episode_that_stays_active_until_acknowledged(driver):
    driver.feed_samples(make_mission(volts=4.0 * (SECONDS >= FAULT)))
    (episode,) = driver.episodes
    assert (episode.close_reason, driver.source.list_active_episodes()) == ("new_level", [episode])
    driver.restart_source()
    (update,) = driver.acknowledge(episode)
    assert (update.state, update.acknowledged, driver.source.list_active_episodes()) == (
        "closed",
        True,
        [],
    )


def test_an_open_episode_does_not_hide_a_smaller_fault_elsewhere(driver):
    block = make_mission(
        -50 * mask_interval(SECONDS, FAULT, 3 * HOUR), 4 * mask_interval(SECONDS, FAULT + HOUR, 600)
    )
    first = driver.feed_samples(block[: find_index(block, FAULT + HOUR)])[-1]
    driver.acknowledge(first)
    second, *_ = driver.feed_samples(
        block[find_index(block, FAULT + HOUR) : find_index(block, FAULT + 2 * HOUR)]
    )
    assert (second.state, second.channels, second.acknowledged) == ("opened", ["temp"], False)
    assert second.value > second.expected_high


def test_severity_depends_on_magnitude_and_duration():
    def get_severity(size, length):
        driver = SourceDriver(detector="limits")
        driver.feed_samples(
            make_mission(volts=(28 + size - VOLTS) * mask_interval(SECONDS, FAULT, length))
        )
        return driver.episodes[0].severity

    severities = [
        get_severity(*fault) for fault in [(0.9, 60), (0.9, 2 * HOUR), (50, 60), (50, 600)]
    ]
    assert severities == ["WATCH", "WARNING", "WARNING", "CRITICAL"]


def test_a_loss_of_signal_does_not_count_as_quiet_time(driver):
    block = make_mission(volts=-5 * mask_interval(SECONDS, FAULT, 1800))
    driver.feed_samples(block[: find_index(block, FAULT + 300)])
    resumed = block[find_index(block, FAULT + DAY) :]
    driver.feed_samples(resumed[: find_index(resumed, 5 * HOUR)])
    assert [(message.close_reason, message.in_alarm) for message in driver.episodes] == [
        (None, False)
    ]
    driver.feed_samples(resumed[find_index(resumed, 5 * HOUR) :])
    assert [message.close_reason for message in driver.episodes] == ["recovered"]


def test_a_learned_alarm_on_a_channel_with_an_open_limit_episode_opens_no_other():
    driver = SourceDriver(channels={"volts": {"limits": {"low": 25}}})
    driver.feed_samples(make_mission(volts=-5 * mask_interval(SECONDS, FAULT, 1800)))
    assert [message.detector for message in driver.episodes] == ["stated-limits"]


def test_an_input_never_alarms():
    driver = SourceDriver(channels={"temp": {"role": "input"}})
    driver.feed_samples(make_mission(temp=50 * mask_interval(SECONDS, FAULT, 1800)))
    assert not driver.messages


def mark_first_fault(driver, verdict, later_fault, name=""):
    block = make_mission(volts=3 * mask_interval(SECONDS, FAULT, 1800) + later_fault)
    driver.feed_samples(block[: find_index(block, 4 * DAY)])
    driver.mark_episode(driver.episodes[0], verdict, name)
    driver.restart_source()
    return block[find_index(block, 4 * DAY) :]


RECURRENCE = mask_interval(SECONDS, 5 * DAY + 2000, 1800)


def test_a_pattern_marked_nominal_stops_alarming_until_the_mark_is_undone(driver):
    remainder = mark_first_fault(
        driver, "nominal", 3 * RECURRENCE + 3 * mask_interval(SECONDS, 7 * DAY, 1800)
    )
    assert not driver.feed_samples(remainder[: find_index(remainder, 2 * DAY)])
    driver.apply_action(Unmark, episode_id=driver.episodes[0].episode_id)
    if driver.settings.detector == "limits":
        assert driver.feed_samples(remainder[find_index(remainder, 2 * DAY) :])


@pytest.mark.parametrize(
    "other",
    [-3 * RECURRENCE, 9 * RECURRENCE, 3 * mask_interval(SECONDS, 5 * DAY, 12 * HOUR)],
    ids=["opposite", "larger", "longer"],
)
def test_a_different_fault_on_a_marked_channel_still_alarms(driver, other):
    assert driver.feed_samples(mark_first_fault(driver, "nominal", other))


def test_a_marked_step_does_not_suppress_a_drift_to_the_same_value():
    driver = SourceDriver(detector="novelty")
    assert driver.feed_samples(
        mark_first_fault(driver, "nominal", 3 * RECURRENCE * np.cumsum(RECURRENCE) / 30)
    )


@pytest.mark.parametrize(
    ("later_fault", "known_as"), [(3 * RECURRENCE, "latch-up"), (-3 * RECURRENCE, None)]
)
def test_a_marked_anomaly_is_recognised_by_name(driver, later_fault, known_as):
    opened, *_ = driver.feed_samples(mark_first_fault(driver, "anomaly", later_fault, "latch-up"))
    assert (opened.known_as, "latch-up" in opened.summary) == (known_as, bool(known_as))


@pytest.fixture
def open_violation():
    driver = SourceDriver(channels={"*": {"limits": {"high": 5}}})
    return driver, driver.send((0, "amps", 9.0))[0]


def test_an_acknowledgement_survives_a_restart(open_violation):
    driver, opened = open_violation
    driver.acknowledge(opened)
    assert not driver.restart_source() + driver.send((1, "amps", 9.0))
    assert [
        (episode.episode_id, episode.acknowledged)
        for episode in driver.source.list_active_episodes()
    ] == [(opened.episode_id, True)]


def test_an_expired_shelf_notifies_again(open_violation):
    driver, opened = open_violation
    interval = {"start": driver.now, "until": driver.now + 60 * SECOND}
    assert driver.apply_action(Shelve, shelf_id="s", episode_id=opened.episode_id, **interval)[
        0
    ].shelved
    assert not driver.restart_source() + driver.advance_wall_clock(59)
    assert [
        (message.shelved, message.notification) for message in driver.advance_wall_clock(2)
    ] == [(False, 2)]
    assert not driver.source.get_status().shelves


def test_a_planned_window_covers_its_channels_and_they_are_still_recorded(open_violation):
    driver, _ = open_violation
    interval = {"start": driver.now + 60 * SECOND, "until": driver.now + 600 * SECOND}
    driver.apply_action(Shelve, shelf_id="burn", channels=("thr*",), **interval)
    assert not driver.send((1, "thr1", 9.0))[0].shelved
    assert [message.shelved for message in driver.advance_wall_clock(61)] == [True]
    assert [message.shelved for message in driver.send((2, "thr2", 9.0), (2, "temp", 9.0))] == [
        True,
        False,
    ]
    assert [message.shelved for message in driver.apply_action(Unshelve, shelf_id="burn")] == [
        False,
        False,
    ]


def test_invalid_actions_raise_errors_that_name_the_cause(open_violation):
    driver, opened = open_violation
    with pytest.raises(InputError, match="no recent episode abc"):
        driver.apply_action(Acknowledge, episode_id="abc")
    with pytest.raises(InputError, match="not raised by a learned detector"):
        driver.mark_episode(opened, "nominal")
    with pytest.raises(InputError, match="must end in the future"):
        driver.apply_action(Shelve, shelf_id="s", start=0, until=1)


@pytest.mark.parametrize(("length", "change"), [(60, "spike"), (4 * HOUR, "step")])
def test_an_episode_ends_with_the_correct_change_type_and_an_anomalous_value(length, change):
    driver, seconds = SourceDriver(detector="novelty"), np.arange(0, 2 * DAY, 60)
    driver.feed_samples(
        make_table(
            seconds,
            volts=make_orbit_signal(seconds) + 6 * mask_interval(seconds, 1.5 * DAY, length),
        )
    )
    (episode,) = driver.episodes
    assert (episode.change, episode.value) == (change, pytest.approx(34, abs=0.6))


def test_on_slow_telemetry_novelty_groups_the_alarms_of_one_change():
    driver, seconds = SourceDriver(detector="novelty"), np.arange(0, 200 * DAY, 3 * HOUR)
    volts = np.random.default_rng(0).normal(28, 0.05, len(seconds))
    volts[[1500, 1510]] += [3, 9]
    driver.feed_samples(make_table(seconds, volts=volts))
    assert [message.severity for message in driver.episodes] in (["WARNING"], ["CRITICAL"])


@pytest.mark.parametrize("detector", ["limits", "matrix-profile"])
def test_an_alarm_that_persists_across_passes_is_one_episode(detector):
    driver, seconds = SourceDriver(detector=detector), np.arange(0, 6 * DAY, 10)
    seconds = seconds[seconds % (8 * HOUR) < HOUR]
    fault = mask_interval(seconds, 5 * DAY, 20 * HOUR)
    driver.feed_samples(
        make_table(seconds, volts=make_orbit_signal(seconds) + 50 * fault * (-1) ** (seconds // 10))
    )
    (episode,) = driver.episodes
    assert episode.end == to_iso_time(5 * DAY + 17 * HOUR - 20)  # The last cell is still open.
