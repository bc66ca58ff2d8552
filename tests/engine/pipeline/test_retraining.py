import numpy as np
import pytest

from midwatch.detectors.thresholds.estimation import Threshold
from midwatch.engine.errors import InputError
from midwatch.engine.models import training
from midwatch.engine.models.bundle import Bundle, FitFailure, read_manifest
from midwatch.engine.pipeline.model_activation import compute_settings_digest
from midwatch.engine.settings.schema import EngineSettings
from midwatch.engine.source import Source
from midwatch.engine.storage.envelope import StoredStateError, UnsupportedFormatError, pack
from midwatch.engine.telemetry.samples import PLAYBACK
from midwatch.engine.times import SECOND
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


def make_telemetry(end_day, step=300, start=0, **offsets):
    seconds = np.arange(start * DAY, end_day * DAY, step)
    channels = {
        "volts": make_orbit_signal(seconds),
        "temp": make_orbit_signal(seconds + 900, seed=1),
    }
    for name, offset in offsets.items():
        channels[name] = channels.get(name, 0) + offset(seconds)
    return make_table(seconds, **channels)


def get_fit_days(driver):
    return [round((request.end - START) / SECOND / DAY) for request in driver.fit_requests]


def test_fit_interval_doubles_until_it_is_monthly():
    driver = SourceDriver(detector="limits")
    driver.feed_samples(make_telemetry(100))
    assert get_fit_days(driver) == [1, 2, 4, 8, 16, 32, 62, 92]
    assert driver.activated_model_ids == [request.model_id for request in driver.fit_requests]
    assert driver.fit_requests[-1].end - driver.fit_requests[-1].start == 30 * DAY * SECOND


@pytest.mark.parametrize("detector", ["zscore", "lstm-autoencoder", "cluster-lof"])
def test_model_activation_leaves_no_gap_in_scoring(detector):
    driver = SourceDriver(detector=detector, trace_scores=True)
    driver.feed_samples(make_telemetry(4.5, step=60))
    time, score = (
        np.concatenate([getattr(trace, key) for trace in driver.traces])
        for key in ("time", "score")
    )
    assert len(driver.activated_model_ids) == 3
    assert time.tolist() == [to_timestamp(s) for s in range(DAY + HOUR, int(4.5 * DAY) - 60, 60)]
    assert np.isfinite(score).all()


def test_a_backlog_waits_for_the_model_but_limits_do_not():
    driver = SourceDriver(
        auto_fit=False, detector="limits", channels={"temp": {"limits": {"high": 50}}}
    )
    block = make_telemetry(
        1.9, volts=lambda s: 9 * (s == 1.5 * DAY), temp=lambda s: 90 * (s == 1.75 * DAY)
    )
    messages = driver.feed_samples(block)
    assert [(item.channel, item.in_alarm) for item in messages] == [("temp", True), ("temp", False)]
    driver.restart_source()
    assert (driver.source.is_waiting, driver.source.backlog > 0) == (True, True)
    driver.fit()
    assert (driver.collect_messages()[0].channel, driver.episodes[0].detected_at) == (
        "volts",
        to_iso_time(1.5 * DAY),
    )
    assert (driver.source.is_waiting, driver.source.backlog) == (False, 0)


def test_active_model_keeps_scoring_while_a_fit_is_overdue():
    driver = SourceDriver(detector="limits")
    driver.feed_samples(make_telemetry(1.5))
    driver.auto_fit = False
    driver.feed_samples(make_telemetry(3, start=1.5, volts=lambda s: 9 * (s == 2.5 * DAY)))
    driver.source.stop_waiting_for_model()
    assert driver.collect_messages()[0].model == driver.activated_model_ids[0]
    driver.fit()
    driver.collect_messages()
    assert driver.source.get_status().model == driver.activated_model_ids[1]


def test_failed_fit_keeps_the_active_model_and_is_reported_and_retried():
    driver = SourceDriver(detector="limits")
    driver.feed_samples(make_telemetry(15))
    driver.auto_fit = False
    driver.feed_samples(make_telemetry(16.5, start=15))
    driver.source.deliver_fit_result(
        FitFailure(driver.source.pending_fit.model_id, "out of memory")
    )
    driver.collect_messages()
    status = driver.source.get_status()
    assert (status.model, driver.fit_problems) == (
        driver.activated_model_ids[-1],
        [status.fit_problem],
    )
    assert "out of memory" in status.fit_problem
    driver.auto_fit = True
    driver.feed_samples(make_telemetry(18, start=16.5))
    assert (get_fit_days(driver)[-1], driver.source.get_status().fit_problem) == (17, None)


def test_a_model_that_alarms_far_more_than_the_current_one_is_not_promoted(monkeypatch):
    driver = SourceDriver(detector="zscore")
    driver.feed_samples(make_telemetry(7))
    monkeypatch.setattr(
        training, "compute_threshold", lambda *arguments: Threshold(1e-3, True, "broken")
    )
    driver.feed_samples(make_telemetry(8.5, start=7))
    manifest = read_manifest(driver.stored_bundles[driver.fit_requests[-1].model_id])
    assert (manifest.promoted, len(driver.activated_model_ids), driver.messages) == (False, 3, [])
    assert "recent hours" in driver.fit_problems[0]


def test_a_pinned_model_stays_through_retraining_and_restarts():
    driver = SourceDriver(detector="limits")
    driver.feed_samples(make_telemetry(3))
    driver.source.pin_model(driver.load_bundle(driver.activated_model_ids[0]))
    driver.collect_messages()
    driver.restart_source()
    driver.feed_samples(make_telemetry(5, start=3))
    assert driver.source.get_status().model == driver.activated_model_ids[0]
    driver.source.unpin_model()
    driver.feed_samples(make_telemetry(9, start=5))
    assert driver.source.get_status().model == driver.fit_requests[-1].model_id


def test_model_can_be_pinned_on_an_empty_source_but_not_on_other_channels():
    trained, blank, other = (SourceDriver(detector="limits") for _ in range(3))
    trained.feed_samples(make_telemetry(2))
    other.send((0, "amps", 1.0))
    with pytest.raises(InputError, match="other channels"):
        other.source.pin_model(trained.load_bundle(trained.activated_model_ids[0]))
    blank.source.pin_model(trained.load_bundle(trained.activated_model_ids[0]))
    assert (
        blank.feed_samples(make_telemetry(0.1, temp=lambda s: 9 * (s == 600)))[0].channel == "temp"
    )


def test_a_new_channel_is_learned_within_a_day_or_two():
    driver = SourceDriver(detector="limits")
    driver.feed_samples(make_telemetry(20))
    driver.feed_samples(make_telemetry(22.5, start=20, amps=lambda s: make_orbit_signal(s, seed=2)))
    assert driver.get_channel_status("amps").watched_by == ["limits"]


def test_step_follows_a_lasting_rate_change_at_model_activation():
    driver = SourceDriver()
    driver.feed_samples(make_telemetry(1.5, step=600))
    driver.feed_samples(
        make_telemetry(4.5, start=1.5, step=60, volts=lambda s: 9 * mask_interval(s, 4.3 * DAY, 60))
    )
    assert driver.source.get_status().step == 60 * SECOND
    assert [episode.detected_at for episode in driver.episodes] == [to_iso_time(4.3 * DAY)]


@pytest.mark.parametrize(
    ("slow_interval", "slow_days", "expected_step"),
    [(180, 3.3, 60), (180, 9, 180), (1200, 3.3, 1200)],
    ids=["temporary", "lasting", "extreme"],
)
def test_step_follows_only_a_lasting_or_extreme_slowdown(slow_interval, slow_days, expected_step):
    driver = SourceDriver(detector="novelty", training={"every": "36h"})
    driver.feed_samples(make_telemetry(14, step=60))
    driver.feed_samples(make_telemetry(14 + slow_days, start=14, step=slow_interval))
    assert driver.source.get_status().step == expected_step * SECOND


def test_a_past_burst_on_a_slow_channel_does_not_coarsen_the_grid():
    seconds = np.arange(0, 4.2 * DAY, 5)
    is_burst = mask_interval(seconds, 2.1 * DAY, 0.5 * DAY)
    fast = np.where(seconds % 60 == 0, make_orbit_signal(seconds), np.nan)
    slow = np.where(is_burst | (seconds % 180 == 0), make_orbit_signal(seconds, seed=1), np.nan)
    driver = SourceDriver(detector="novelty")
    driver.feed_samples(make_table(seconds, fast=fast, slow=slow))
    assert [request.job.step for request in driver.fit_requests] == [60 * SECOND] * 3


def test_a_change_of_step_keeps_the_routine_levels():
    driver = SourceDriver(detector="novelty")
    driver.feed_samples(make_telemetry(1.5, step=600))
    scoring_state = driver.source._state.pipeline.live.scoring
    scoring_state.online["novelty"]["source"]["routine_levels"] = 5
    driver.feed_samples(make_telemetry(4.5, start=1.5, step=60))
    assert driver.source.get_status().step == 60 * SECOND
    assert scoring_state.online["novelty"]["source"]["routine_levels"] == pytest.approx(5, rel=0.01)


@pytest.mark.parametrize("detector", ["auto", "novelty"])
def test_a_companion_does_not_change_the_fit_schedule(detector):
    driver = SourceDriver(detector=detector)
    driver.feed_samples(make_telemetry(9, volts=lambda seconds: 9.0 * (seconds > 4.5 * DAY)))
    assert [episode.close_reason for episode in driver.episodes] == ["new_level"]
    assert get_fit_days(driver) == [1, 2, 4, 8]


def test_groups_are_split_by_settings_rate_and_size():
    seconds = np.arange(0, 1.1 * DAY, 10)
    channels = {f"a{n}": make_orbit_signal(seconds + 1350 * (n % 2), seed=n) for n in range(6)}
    channels |= {
        f"slow{n}": np.where(seconds % 100, np.nan, make_orbit_signal(seconds, n)) for n in range(2)
    }
    groups = {"power": {"channels": ["volts"], "detector": "zscore"}}
    driver = SourceDriver(detector="cluster-lof", caps={"group_size": 4}, groups=groups)
    driver.feed_samples(make_table(seconds, volts=make_orbit_signal(seconds), **channels))
    fitted_groups = driver.load_bundle(driver.activated_model_ids[0]).manifest.groups
    assert sorted(
        (group.detector, group.stride, sorted(group.channels)) for group in fitted_groups
    ) == [
        ("cluster-lof", 1, ["a0", "a2", "a4"]),
        ("cluster-lof", 1, ["a1", "a3", "a5"]),
        ("cluster-lof", 8, ["slow0", "slow1"]),
        ("zscore", 1, ["volts"]),
    ]


def test_changing_the_detector_setting_triggers_an_immediate_fit():
    driver = SourceDriver(detector="limits")
    driver.feed_samples(make_telemetry(10))
    driver.restart_source(detector="zscore")
    driver.feed_samples(make_telemetry(10.1, start=10))
    assert [detector.name for detector in driver.source.get_status().detectors] == ["zscore"]


def test_a_damaged_model_is_reported_and_fitted_again():
    driver = SourceDriver(detector="limits")
    driver.feed_samples(make_telemetry(10))
    driver.stored_bundles[driver.activated_model_ids[-1]] = driver.stored_bundles[
        driver.activated_model_ids[-1]
    ][:-1]
    driver.restart_source()
    assert "checksum" in driver.fit_problems[0]
    driver.feed_samples(make_telemetry(10.1, start=10))
    assert driver.get_channel_status("volts").watched_by == ["limits"]


def test_damaged_model_does_not_break_a_dump_in_progress():
    driver = SourceDriver(detector="zscore")
    driver.feed_samples(make_telemetry(3))
    dump = make_telemetry(-1, start=-2)
    dump.flags[:] = PLAYBACK
    driver.feed_samples(dump[:200])
    driver.advance_wall_clock(5)  # Flushes the buffered samples without ending the dump.
    driver.stored_bundles[driver.activated_model_ids[-1]] = b"damaged"
    driver.restart_source()
    driver.feed_samples(dump[200:])
    driver.advance_wall_clock(5)
    assert (driver.outcomes["playback"], driver.source.backlog) == (len(dump), 0)


def test_settings_digest_equals_the_value_in_released_snapshots():
    settings = EngineSettings.model_validate(
        {
            "detector": "zscore",
            "threshold": {"scale": 2},
            "groups": {"power": {"channels": ["volts"], "detector": "limits"}},
            "channels": {"frames": {"kind": "counter"}},
            "time": {"step": "1m"},
        }
    )
    assert compute_settings_digest(settings) == "04d43e0742e0487a"


def test_stored_bytes_of_another_kind_or_a_later_release_are_refused():
    driver = SourceDriver()
    with pytest.raises(StoredStateError, match="not a model bundle"):
        Bundle.from_bytes(driver.source.to_snapshot())
    newer_snapshot = pack("source snapshot", FitFailure("", ""), version=99)
    with pytest.raises(UnsupportedFormatError, match="format 99"):
        Source.from_snapshot(newer_snapshot, driver.settings, driver.history, driver.load_bundle)


def test_a_sparse_beginning_does_not_leave_the_grid_coarse_for_a_month():
    driver = SourceDriver()
    driver.feed_samples(make_table(np.arange(-40, 0) * 30 * DAY, sunspots=1))
    driver.feed_samples(make_telemetry(3, step=60))
    assert driver.source.get_status().step == 60 * SECOND
