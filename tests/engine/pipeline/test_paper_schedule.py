"""The settings with which `config/paper.yaml` follows the paper's schedule and threshold."""

import pickle

import numpy as np
import pytest

from midwatch.detectors.multivariate import profile
from midwatch.detectors.thresholds.evt import estimate_tail_level
from support.source_driver import DAY, SourceDriver, make_orbit_signal, make_table

TRAINING = {
    "first_after": "5d",
    "every": "5d",
    "window": "5d",
    "swap_delay": "1s",
    "leave_out_alarms": False,
    "compare": False,
    "refit_on_change": False,
}
OUT_OF_SAMPLE = {"method": "evt", "calibration": "out-of-sample"}


def make_telemetry(start_day, end_day, step_day=7):
    """Return a channel that drifts for ten days, and steps at `step_day`."""
    seconds = np.arange(start_day * DAY, end_day * DAY, 120)
    offset = np.minimum(seconds / DAY, 10) / 5 + 10 * (seconds > step_day * DAY)
    noise = np.random.default_rng(1).exponential(0.3, len(seconds))
    return make_table(seconds, volts=make_orbit_signal(seconds) + offset + noise)


def get_thresholds(driver, name="limits"):
    return [driver.load_bundle(key).manifest.thresholds[name] for key in driver.stored_bundles]


def estimate_live_level(driver, request):
    time, score = (
        np.concatenate([getattr(trace, key) for trace in driver.traces])
        for key in ("time", "score")
    )
    return estimate_tail_level(
        score[(time >= request.start) & (time < request.end)], 0.01, 0.98, 30
    )


def test_out_of_sample_threshold_comes_from_the_outgoing_models_scores():
    settings = {"detector": "limits", "training": TRAINING, "threshold": OUT_OF_SAMPLE}
    driver = SourceDriver(trace_scores=True, **settings)
    driver.feed_samples(make_telemetry(0, 16))
    first, second, third = get_thresholds(driver)
    assert first.value < 1  # In sample, the training range scores under 1.
    assert (first.reliable, second.reliable) == (False, True)
    assert second.value == pytest.approx(estimate_live_level(driver, driver.fit_requests[1]), 1e-3)
    assert second.value > 5
    expected = 0.95 * second.value + 0.05 * estimate_live_level(driver, driver.fit_requests[2])
    assert third.value == pytest.approx(expected, 1e-3)


def test_out_of_sample_threshold_survives_a_restart_and_the_transfer_to_the_worker():
    settings = {"detector": "limits", "training": TRAINING, "threshold": OUT_OF_SAMPLE}
    expected, actual = SourceDriver(**settings), SourceDriver(**settings)
    for driver in (expected, actual):
        driver.feed_samples(make_telemetry(0, 9))
    actual.auto_fit = False
    for driver in (expected, actual):
        driver.feed_samples(make_telemetry(9, 11))
    actual.restart_source()
    request = pickle.loads(pickle.dumps(actual.source.pending_fit))
    assert request.outgoing_bundle.manifest.model_id == actual.activated_model_ids[0]
    actual.fit()
    assert get_thresholds(actual) == get_thresholds(expected)


def test_scores_under_earlier_settings_are_not_used_for_calibration():
    settings = {"detector": "limits", "training": TRAINING, "threshold": OUT_OF_SAMPLE}
    driver = SourceDriver(**settings)
    driver.feed_samples(make_telemetry(0, 9))
    driver.restart_source(**settings, detectors={"limits": {"margin": 1}})
    driver.feed_samples(make_telemetry(9, 9.5))
    threshold = get_thresholds(driver)[1]
    assert threshold.value < 0.5
    assert not threshold.reliable


@pytest.mark.parametrize(("refit_on_change", "expected_count"), [(True, 3), (False, 2)])
def test_lasting_change_brings_a_fit_forward_unless_disabled(refit_on_change, expected_count):
    driver = SourceDriver(
        detector="limits", training=TRAINING | {"refit_on_change": refit_on_change}
    )
    driver.feed_samples(make_telemetry(0, 14.5, step_day=12))
    assert len(driver.fit_requests) == expected_count


@pytest.mark.parametrize(("reselect", "expected_count"), [(True, 2), (False, 1)])
def test_auto_keeps_its_first_model_without_reselect(monkeypatch, reselect, expected_count):
    selections = []

    def select_detector(*arguments):
        selections.append(profile.DetectorSelection("cluster-lof", "separate clusters"))
        return selections[-1]

    monkeypatch.setattr(profile, "select_detector", select_detector)
    driver = SourceDriver(
        auto_novelty=False,
        training=TRAINING | {"reselect": reselect, "window": "6h"},
        threshold={"method": "fixed", "value": 1e9},
    )
    driver.feed_samples(make_telemetry(0, 10.5))
    assert len(get_thresholds(driver, "cluster-lof")) == 2
    assert len(selections) == expected_count
