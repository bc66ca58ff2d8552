from dataclasses import replace
from datetime import datetime
from itertools import pairwise

import numpy as np
import pytest

from midwatch.engine.actions import AcceptAdvisory, AcknowledgeAdvisory
from midwatch.engine.advisories.fleet import compare_finished_sources, compare_fleet, find_ready_day
from midwatch.engine.errors import InputError
from midwatch.engine.source import Source, SourceState
from midwatch.engine.storage.envelope import pack, unpack
from midwatch.engine.telemetry.samples import Samples
from midwatch.engine.times import DAY, to_nanoseconds
from support.advisory_driver import AdvisoryDriver
from support.slow_faults import FAULT_CHANNELS, START, Background, generate_mission
from support.source_driver import SourceDriver

BACKGROUND = Background(98.6, 36, 300, 1, 0.05, 1, 60, 1)
TANK = {"tank": {"unit": "bar", "subsystem": "PROP", "limits": {"low": 15}}}


def to_day(text):
    return (to_nanoseconds(datetime.fromisoformat(text)) - START) / DAY


def make_days(day_count, samples_per_day=48):
    return np.arange(day_count * samples_per_day) / samples_per_day


def make_samples(days, seed=0, noise=0.01, **channels):
    values = np.column_stack([np.broadcast_to(value, len(days)) for value in channels.values()])
    values = values + np.random.default_rng(seed).normal(0, noise, values.shape)
    return Samples.from_table(list(channels), START + np.rint(days * DAY).astype(np.int64), values)


def make_leak(day_count=80):
    days = make_days(day_count)
    return make_samples(days, tank=20 + 0.2 * np.sin(40 * days) - 0.05 * np.maximum(days - 40, 0))


def select_days(samples, first_day, end_day):
    return samples[
        (samples.time >= START + first_day * DAY) & (samples.time < START + end_day * DAY)
    ]


def list_states(messages):
    return [(message.state, message.close_reason) for message in messages]


@pytest.mark.parametrize("fault", FAULT_CHANNELS)
def test_fault_gets_one_advisory_on_its_channel(fault):
    driver = AdvisoryDriver()
    driver.feed_samples(generate_mission(fault, BACKGROUND, 0, 20))
    (advisory,) = driver.tracker.list_messages()
    assert advisory.channel == FAULT_CHANNELS[fault]
    assert 60 < to_day(advisory.detected_at) <= 74
    if fault in ("duty_cycle", "noise", "counter_rate", "amplitude"):
        assert advisory.kind == fault


def test_seasons_and_ageing_raise_none():
    assert not AdvisoryDriver().feed_samples(generate_mission(None, BACKGROUND, 0, 60))


def test_redundant_sensor_is_the_reference():
    messages = AdvisoryDriver().feed_samples(generate_mission("sensor_drift", BACKGROUND, 0, 20))
    assert (messages[-1].reference, messages[-1].compared_with) == ("relation", ["plate_temp_1"])
    assert messages[-1].rate_per_day == pytest.approx(-0.08, 0.05)


def test_last_years_season_raises_none():
    days = make_days(1150, 1)
    season = 3 * np.exp(-(((days % 365.25 - 200) / 4) ** 2))
    messages = AdvisoryDriver().feed_samples(make_samples(days, temperature=season))
    assert {to_day(message.detected_at) // 365 for message in messages} == {0}


def test_drift_smaller_than_a_known_cycle_is_found():
    days = make_days(330, 4)
    value = 5 * np.sin(2 * np.pi * days / 60) + 0.05 * np.maximum(days - 300, 0)
    messages = AdvisoryDriver().feed_samples(make_samples(days, temperature=value))
    assert 300 < to_day(messages[0].detected_at) <= 314
    assert messages[-1].rate_per_day == pytest.approx(0.05, 0.1)


def test_event_of_a_day_raises_none():
    days = make_days(80)
    assert not AdvisoryDriver().feed_samples(make_samples(days, volts=9.0 * (abs(days - 50) < 0.5)))


def test_rate_limit_date_and_updates():
    driver = AdvisoryDriver(channels=TANK)
    messages = driver.feed_samples(make_leak())
    assert [message.notification for message in messages] == [1, 2, 3, 4]
    (advisory,) = driver.tracker.list_messages()
    assert (advisory.unit, advisory.subsystem, advisory.limit) == ("bar", "PROP", 15)
    assert to_day(advisory.start) == pytest.approx(40, abs=2)
    assert advisory.rate_per_day == pytest.approx(-0.05, 0.02)
    # The daily minimum, 0.2 below the mean, reaches the limit on day 136.
    assert to_day(advisory.limit_reached_at) == pytest.approx(136, abs=1.5)
    assert to_day(advisory.limit_reached_earliest) < 136 < to_day(advisory.limit_reached_latest)
    assert "falling 0.05 bar a day" in advisory.summary
    series = driver.tracker.read_series(advisory.advisory_id)
    assert series.value[-1] == pytest.approx(18.1, abs=0.02)
    assert series.expected[-1] == pytest.approx(20, abs=0.05)


def test_acknowledgement_lasts_until_it_is_worse():
    driver, samples = AdvisoryDriver(), make_leak()
    opened = driver.feed_samples(select_days(samples, 0, 48))[-1]
    (acknowledged,) = driver.apply_action(AcknowledgeAdvisory, opened)
    assert (acknowledged.acknowledged, acknowledged.notification) == (True, 1)
    assert not driver.apply_action(AcknowledgeAdvisory, opened)
    worse = driver.feed_samples(select_days(samples, 48, 80))[0]
    assert (worse.acknowledged, worse.notification) == (False, 2)


def test_accepted_state_is_the_baseline():
    days = make_days(120)
    samples = make_samples(days, volts=np.clip(days - 40, 0, 15) / 10 + 0.5 * (days > 90))
    driver = AdvisoryDriver()
    first = driver.feed_samples(select_days(samples, 0, 55))[-1]
    assert list_states(driver.apply_action(AcceptAdvisory, first)) == [("closed", "accepted")]
    with pytest.raises(InputError, match="already closed"):
        driver.apply_action(AcknowledgeAdvisory, first)
    (second,) = driver.feed_samples(select_days(samples, 55, 120))
    assert 90 < to_day(second.detected_at) < 97
    assert (second.value, second.expected) == pytest.approx((2, 1.5), abs=0.01)
    assert "no clear trend" in second.summary


@pytest.mark.parametrize(
    ("later_value", "expected_states"),
    [
        (0, [("opened", None), ("closed", "recovered")]),
        (1, [("opened", None), ("closed", "new_level")]),
        (-1, [("opened", None), ("updated", None), ("updated", None), ("closed", "new_level")]),
        (np.nan, [("opened", None), ("closed", "no_data")]),
    ],
)
def test_endings(later_value, expected_states):
    days = make_days(180, 4)
    value = np.select([days < 40, days < 60], [0, 1], later_value)
    messages = AdvisoryDriver().feed_samples(make_samples(days, volts=value, other=0))
    assert list_states(messages) == expected_states
    assert ("up to 1 higher than expected" in messages[-1].summary) == (later_value == 0)


def test_category_duty_cycle():
    days = make_days(60, 100)
    is_safe = np.arange(len(days)) % 10 < np.where(days < 45, 1, 3)
    samples = replace(
        make_samples(days, mode=0), categories=["RUN", "SAFE"], category=is_safe.astype(np.int32)
    )
    message = AdvisoryDriver().feed_samples(samples)[0]
    assert "duty cycle in SAFE is 30 %, against 10 %" in message.summary


@pytest.mark.filterwarnings("error")
def test_extreme_values_in_other_channels_hide_no_change():
    days, generator = make_days(60, 12), np.random.default_rng(0)
    extremes = [0, 5e-324, 1e-30, 3e38, -3e38, 1.7e308, -1.7e308, np.nan]
    channels = {
        f"junk{index}": generator.choice(extremes[: index + 1], len(days)) for index in range(8)
    }
    samples = make_samples(days, noise=0, tank=20 - 0.05 * np.maximum(days - 40, 0), **channels)
    assert "tank" in AdvisoryDriver().feed_samples(samples)[-1].channels


def test_only_monitored_channels_are_reported():
    assert not AdvisoryDriver(channels={"tank": {"role": "input"}}).feed_samples(make_leak())


def test_blocks_and_restarts_change_nothing():
    samples = generate_mission("friction", BACKGROUND, 0, 30)
    whole, parts = AdvisoryDriver(), AdvisoryDriver()
    assert whole.feed_samples(samples)
    bounds = np.sort(np.random.default_rng(0).integers(0, len(samples), 60))
    for start, end in pairwise([0, 1, *bounds, len(samples)]):
        parts.feed_samples(samples[start:end])
        parts.restart_tracker()
    assert parts.messages == whole.messages
    assert pack("test", parts.state) == pack("test", whole.state)


def test_wrong_clock_displaces_no_statistics():
    samples, driver = make_leak(60), AdvisoryDriver()
    driver.feed_samples(select_days(samples, 0, 35))
    for offset in (-9000 * DAY, 9000 * DAY):
        excursion = select_days(samples, 35, 36)
        driver.feed_samples(replace(excursion, time=excursion.time + offset))
    assert to_day(driver.feed_samples(select_days(samples, 36, 60))[0].detected_at) < 47


def test_source_without_statistics_builds_them_from_history():
    samples, driver = make_leak(50), SourceDriver(training={"first_after": "90d"})
    driver.feed_samples(select_days(samples, 0, 40))
    state = unpack("source snapshot", driver.source.to_snapshot(), SourceState)
    state.advisories = None
    migrated = Source("craft", driver.settings, driver.history, state=state)
    migrated.feed_samples(select_days(samples, 40, 50))
    (advisory,) = migrated.drain().advisories
    assert to_day(advisory.detected_at) < 47


def make_fleet(ageing_rates, day_count=70):
    days = make_days(day_count, 12)
    season = np.sin(2 * np.pi * days / 50)
    return {
        f"sat{index}": make_samples(days, index, volts=index + season - rate * days, other=1)
        for index, rate in enumerate(ageing_rates)
    }


def replay_fleet(fleet, **settings):
    drivers = {name: AdvisoryDriver(name, **settings) for name in fleet}
    for name, driver in drivers.items():
        driver.feed_samples(fleet[name])
    compare_finished_sources([driver.tracker for driver in drivers.values()])
    return drivers, [
        message for driver in drivers.values() for message in driver.collect_messages()
    ]


def test_source_that_always_aged_faster_diverges_from_its_fleet():
    drivers, (message,) = replay_fleet(make_fleet([0.002, 0.0022, 0.02, 0.0018]))
    assert (message.source, message.channels, message.reference) == ("sat2", ["volts"], "fleet")
    assert message.compared_with == ["sat0", "sat1", "sat3"]
    assert message.value - message.expected == pytest.approx(-0.018 * 28, 0.05)
    closed = drivers["sat2"].apply_action(AcceptAdvisory, message)
    assert list_states(closed) == [("closed", "accepted")]


def test_fleet_needs_three_sources_of_one_design():
    assert not replay_fleet(make_fleet([0.002, 0.02]))[1]
    fleet = make_fleet([0.002, 0.002, 0.02])
    fleet["sat2"] = replace(fleet["sat2"], names=["volts", "another"])
    assert not replay_fleet(fleet)[1]
    assert replay_fleet(fleet, design="mk2")[1]


def test_fleet_comparison_is_the_same_with_sources_that_lag():
    fleet = make_fleet([0.002, 0.0022, 0.02, 0.0018])
    drivers = {name: AdvisoryDriver(name) for name in fleet}
    trackers = [driver.tracker for driver in drivers.values()]
    for day in range(75):
        for lag, (name, driver) in enumerate(drivers.items()):
            driver.feed_samples(select_days(fleet[name], day - lag, day - lag + 1))
            if (ready_day := find_ready_day(trackers)) is not None:
                for source, result in compare_fleet(trackers, ready_day).items():
                    drivers[source].tracker.apply_fleet_result(result)
    assert drivers["sat2"].messages == replay_fleet(fleet)[1]
