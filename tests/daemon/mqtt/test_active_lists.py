from types import SimpleNamespace

import pytest

from midwatch.daemon.mqtt import active_lists
from midwatch.daemon.mqtt.active_lists import ActiveListSchedule

ENTRY_BYTES = 600


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(seconds=0.0)
    monkeypatch.setattr(active_lists, "time", SimpleNamespace(monotonic=lambda: clock.seconds))
    return clock


@pytest.mark.parametrize("episode_count", [100, 10_000])
def test_traffic_is_linear_when_episodes_are_opened_and_acknowledged_singly(clock, episode_count):
    schedule, published_entry_count = ActiveListSchedule(), 0
    for entry_count in [*range(1, episode_count + 1), *[episode_count] * episode_count]:
        clock.seconds += 0.001
        schedule.record_change("K7")
        for name in schedule.list_due_names():
            schedule.record_publication(name, entry_count, entry_count * ENTRY_BYTES)
            published_entry_count += entry_count
    assert episode_count < published_entry_count <= 10 * episode_count


def test_a_long_list_is_deferred_for_a_bounded_time_and_delays_no_other_list(clock):
    schedule = ActiveListSchedule()
    for name, entry_count in (("long", 1000), ("short", 4)):
        schedule.invalidate_list(name)
        schedule.record_publication(name, entry_count, entry_count * ENTRY_BYTES)
        schedule.record_change(name)
    assert schedule.list_due_names() == ["short"]
    clock.seconds = 1.2
    assert schedule.list_due_names() == ["long", "short"]


def test_a_long_list_waits_for_the_end_of_a_run_of_changes(clock):
    schedule = ActiveListSchedule()
    schedule.invalidate_list("K7")
    schedule.record_publication("K7", 1000, 1000 * ENTRY_BYTES)
    for _ in range(1000):
        schedule.record_change("K7")
    assert schedule.list_due_names(is_changing=True) == []
    assert schedule.list_due_names() == ["K7"]
    clock.seconds = 1.2
    assert schedule.list_due_names(is_changing=True) == ["K7"]
