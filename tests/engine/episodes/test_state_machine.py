"""Condition, acknowledgement and shelving, driven through a source and through the registry."""

import math

import numpy as np
import pytest

from midwatch.engine.actions import Acknowledge, Shelve, Unshelve
from midwatch.engine.episodes.episode import Episode, Reading, format_deviation
from midwatch.engine.episodes.registry import EpisodeRegistry, EpisodeRegistryState
from midwatch.engine.settings.schema import EngineSettings
from midwatch.engine.telemetry.samples import PLAYBACK
from midwatch.engine.times import SECOND
from support.source_driver import DAY, HOUR, SourceDriver, make_table, to_iso_time, to_timestamp


@pytest.fixture
def driver():
    """A source whose wall clock agrees with its timestamps."""
    driver = SourceDriver(detector="limits", channels={"v*": {"limits": {"low": 24, "high": 32}}})
    driver.now = to_timestamp(0)
    return driver


def send_values(driver, start, values, step=60, latency=0):
    """Send `volts` one sample at a time, each `latency` seconds after its timestamp."""
    first_index = len(driver.messages)
    for index, value in enumerate(values):
        seconds = start + index * step
        driver.advance_wall_clock((to_timestamp(seconds + latency) - driver.now) / SECOND)
        driver.send((seconds, "volts", float(value)))
    return driver.messages[first_index:]


def get_notifications(driver):
    """Return the messages on which a consumer alerts a person."""
    first_messages = {}
    for message in driver.messages:
        if not message.shelved:
            first_messages.setdefault((message.episode_id, message.notification), message)
    return list(first_messages.values())


def plan_window(driver, start, until):
    driver.apply_action(
        Shelve, shelf_id="burn", start=to_timestamp(start), until=to_timestamp(until)
    )


@pytest.mark.parametrize("value", [5.0, 23.9])
def test_a_violation_after_an_acknowledged_return_notifies_with_its_reading(driver, value):
    (opened,) = send_values(driver, 0, [23.9])
    driver.acknowledge(opened)
    (returned,) = send_values(driver, 60, [28] * 300)
    assert (returned.state, returned.in_alarm, returned.notification) == ("updated", False, 1)
    assert returned.summary.endswith("it is back to normal.")
    driver.restart_source()
    (update,) = send_values(driver, 301 * 60, [value] * 30)
    assert (update.episode_id, update.notification) == (opened.episode_id, 2)
    assert (update.value, update.value_at) == (value, to_iso_time(301 * 60))
    assert (update.in_alarm, update.acknowledged, update.occurrence_count) == (True, False, 2)


def test_only_a_materially_worse_reading_notifies_again(driver):
    driver.acknowledge(send_values(driver, 0, [23.9])[0])
    (update,) = send_values(driver, 60, [23.8, 23.5, 5.0, 4.0, 23.0])
    assert (update.value, update.notification, update.acknowledged) == (5.0, 2, False)


def test_a_ramp_notifies_a_logarithmic_number_of_times(driver):
    driver.feed_samples(make_table(np.arange(10_000), volts=np.linspace(32.01, 1032, 10_000)))
    assert 5 < len(get_notifications(driver)) <= 1 + math.log2(1 + 1000 / 0.8)


def test_chatter_is_bounded_even_if_every_notification_is_acknowledged(driver):
    for index in range(300):
        for message in send_values(driver, 30 * index, [[23.9, 24.1, 24.1][index % 3]]):
            driver.acknowledge(message)
    assert 1 < len(get_notifications(driver)) <= 4
    assert len(driver.messages) <= 16


def test_an_unacknowledged_recurrence_is_published_without_a_notification(driver):
    messages = send_values(driver, 0, [23.9, 28, 28, 23.9])
    assert [(message.in_alarm, message.notification) for message in messages] == [
        (True, 1),
        (False, 1),
        (True, 1),
    ]


def test_occurrences_are_counted_across_episodes_and_restarts(driver):
    for day in range(3):
        seconds = day * DAY + np.arange(0, DAY, 600)
        driver.feed_samples(make_table(seconds, volts=np.where(seconds == day * DAY, 20, 28)))
        driver.restart_source()
    assert [episode.occurrence_count for episode in driver.episodes] == [1, 2, 3]


def test_episodes_that_begin_together_share_an_incident(driver):
    seconds = np.arange(0, HOUR, 10)
    onsets = {"v1": 290, "v2": 310, "v3": 1800}
    channels = {name: np.where(seconds >= onset, 20, 28) for name, onset in onsets.items()}
    driver.feed_samples(make_table(seconds, **channels))
    first, second, third = (episode.incident_id for episode in driver.episodes)
    assert first == second != third


@pytest.mark.parametrize("latency", [0, 420])
@pytest.mark.parametrize("is_removed_early", [False, True])
def test_a_violation_that_ends_inside_a_window_notifies_nobody(driver, latency, is_removed_early):
    plan_window(driver, 600, 1800)
    send_values(driver, 0, [28] * 12 + [5] * 16 + [28], latency=latency)
    if is_removed_early and driver.source.get_status().shelves:
        driver.apply_action(Unshelve, shelf_id="burn")
    send_values(driver, 29 * 60, [28] * 30, latency=latency)
    assert driver.messages
    assert not get_notifications(driver)
    send_values(driver, 59 * 60, [23], latency=latency)
    assert [message.value for message in get_notifications(driver)] == [23]


def test_a_violation_that_outlasts_its_window_notifies_without_another_sample(driver):
    plan_window(driver, 0, 600)
    send_values(driver, 0, [5] * 3)
    driver.restart_source()
    assert not driver.advance_wall_clock(479)
    (update,) = driver.advance_wall_clock(2)
    assert (update.shelved, update.in_alarm, update.notification) == (False, True, 2)


def test_a_reading_that_was_replaced_while_shelved_does_not_count_as_notified(driver):
    plan_window(driver, 0, 150)
    send_values(driver, 0, [40, 5, 5])
    driver.advance_wall_clock(31)
    send_values(driver, 180, [40])
    assert [message.value for message in get_notifications(driver)] == [5, 40]


def test_a_recorded_sample_inside_a_past_window_is_shelved(driver):
    plan_window(driver, 600, 1200)
    send_values(driver, 0, [28] * 12, step=HOUR // 2)
    driver.restart_source()
    driver.send((700, "volts", 5.0, PLAYBACK))
    driver.advance_wall_clock(HOUR)
    assert [(episode.playback, episode.shelved) for episode in driver.episodes] == [(True, True)]
    assert not get_notifications(driver)


def test_a_stale_episode_stays_listed_until_it_is_acknowledged():
    driver = SourceDriver(detector="limits", channels={"temp": {"stale_after": "10m"}})
    seconds = np.arange(0, 30 * HOUR, 60)
    driver.feed_samples(make_table(seconds, volts=28, temp=np.where(seconds < HOUR, 20, np.nan)))
    (stale,) = driver.source.list_active_episodes()
    assert (stale.change, stale.in_alarm) == ("stale", True)
    driver.acknowledge(stale)
    driver.send((30 * HOUR, "volts", 28.0))
    assert not driver.source.list_active_episodes()


def make_registry():
    return EpisodeRegistry("craft", EngineSettings(), EpisodeRegistryState())


def open_episode(registry, kind, channel):
    reading = Reading(channel=channel, detector="zscore", change="step", sentence="It stepped")
    return registry.open_episode(kind, [reading], "WATCH", epoch=0, start=0, detected_at=0)


def test_a_new_level_is_corrected_when_the_channel_returns():
    registry = make_registry()
    episode = open_episode(registry, "learned", "temp")
    registry.close_episode(episode, "new_level")
    registry.report_normal(episode, 0)
    registry.close_episode(episode, "recovered")
    assert [(message.close_reason, message.in_alarm) for message in registry.drain_messages()] == [
        (None, True),
        ("new_level", True),
        ("new_level", False),
        ("recovered", False),
    ]
    assert not registry.list_messages(active=True)
    with pytest.raises(ValueError, match="VIOLATION is invalid in closed"):
        registry.report_violation(episode, 1)


def test_an_action_on_one_episode_visits_no_other(monkeypatch):
    registry, visited_ids = make_registry(), set()
    episode, *_ = [open_episode(registry, "limit", f"v{index}") for index in range(1000)]
    registry.drain_messages()
    monkeypatch.setattr(Episode, "is_active", property(lambda self: not visited_ids.add(self.id)))
    registry.apply_action(Acknowledge(who="console", at=1, episode_id=episode.id))
    registry.apply_action(
        Shelve(who="console", at=2, shelf_id="s", episode_id=episode.id, start=2, until=9)
    )
    registry.prune_episodes(0)
    assert visited_ids == {episode.id}


@pytest.mark.parametrize(
    ("numbers", "expected"),
    [
        ((1090400, 1089200, 1089900), "1090400 V, where 1089200 to 1089900 V was expected"),
        ((5, 0, 1.137e-12), "5 V, where 0 V was expected"),
        ((5e-12, 0, 1.137e-12), "5e-12 V, where 0 to 1.137e-12 V was expected"),
        ((1e30, 24, 32), "1e+30 V, where 24 to 32 V was expected"),
    ],
)
def test_a_deviation_has_enough_digits_to_show_the_difference(numbers, expected):
    assert format_deviation(*numbers, "V") == expected
