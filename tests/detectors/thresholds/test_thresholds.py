import numpy as np
import pytest
from scipy.stats import genpareto

from midwatch.detectors.options import ThresholdRule
from midwatch.detectors.thresholds import evt
from midwatch.detectors.thresholds.estimation import (
    HOUR,
    ScoreSeries,
    Threshold,
    estimate_threshold,
)

MONTH = 720
EMPTY_SERIES = ScoreSeries(np.zeros(0, np.int64), np.zeros(0))


def make_hourly_series(scores):
    return ScoreSeries(np.arange(len(scores)) * HOUR, np.asarray(scores, float))


def generate_nominal_maxima(months, seed=0):
    return np.random.default_rng(seed).gumbel(3, 0.5, months * MONTH)


def run_estimator(
    method,
    calibration=EMPTY_SERIES,
    live_maxima=EMPTY_SERIES,
    previous=None,
    floor=0.1,
    budget=1,
    self_scaling=False,
    **rule,
):
    return estimate_threshold(
        ThresholdRule(**rule),
        method,
        floor=floor,
        calibration=calibration,
        live_maxima=live_maxima,
        alarms_per_month=budget,
        group_within=6 * HOUR,
        previous=previous,
        self_scaling=self_scaling,
    )


def count_episodes(scores, level):
    return np.count_nonzero(np.diff(np.flatnonzero(scores > level), prepend=-99) >= 6)


@pytest.mark.parametrize("shape", [-0.3, 0.0, 0.4])
@pytest.mark.parametrize("unit", [1e-9, 1.0, 1e9])
def test_the_pareto_fit_agrees_with_scipy(shape, unit):
    excesses = genpareto.rvs(shape, scale=2, size=500, random_state=1)
    expected_shape, _, expected_scale = genpareto.fit(excesses, floc=0)
    actual_shape, actual_scale = evt.fit_pareto(excesses * unit)
    assert actual_shape == pytest.approx(expected_shape, abs=1e-3)
    assert actual_scale == pytest.approx(expected_scale * unit, rel=1e-3)


def test_the_tail_reaches_beyond_the_scores_it_was_fitted_to():
    scores = np.random.default_rng(0).exponential(size=50_000)
    assert run_estimator("evt", make_hourly_series(scores)).value == pytest.approx(
        np.log(100), rel=0.03
    )
    assert run_estimator("evt", make_hourly_series(scores), alpha=1e-6).value == pytest.approx(
        np.log(1e6), rel=0.2
    )


@pytest.mark.parametrize(
    "scores", [np.linspace(1, 2, 1000), np.repeat([1.0, 2.0], [4920, 80])], ids=["few", "no tail"]
)
def test_without_a_tail_the_quantile_is_used(scores):
    actual = run_estimator("evt", make_hourly_series(scores))
    assert actual.value == np.quantile(scores, 0.99)
    assert "could not be fitted" in actual.basis


@pytest.mark.parametrize(("level", "expected"), [(12, 10.1), (8, 9.9), (1000, 10.5)])
def test_a_threshold_moves_a_twentieth_of_the_way_and_at_most_five_percent(level, expected):
    actual = run_estimator(
        "evt", make_hourly_series([level] * 99), previous=Threshold(10, True, "")
    )
    assert actual.value == pytest.approx(expected)


def test_threshold_is_not_smoothed_towards_zero():
    first = run_estimator("evt", make_hourly_series([0] * 99))
    assert run_estimator("evt", make_hourly_series([4] * 99), previous=first).value == 4


def test_find_peaks_matches_a_naive_search():
    generator = np.random.default_rng(2)
    time, score = np.cumsum(generator.integers(1, 5, 400)), generator.random(400)
    expected = [s for t, s in zip(time, score, strict=True) if s == score[abs(time - t) < 9].max()]
    assert evt.find_peaks(time, score, 9).tolist() == expected


def test_find_peaks_keeps_only_the_first_of_equal_scores():
    time, score = np.array([0, 1, 2, 3, 20]), np.array([1.0, 5, 2, 5, 5])
    assert evt.find_peaks(time, score, 9).tolist() == [5, 5]


@pytest.mark.parametrize("budget", [0.25, 1, 4])
def test_false_alarm_rate_is_close_to_the_budget(budget):
    level = run_estimator(
        "budget", live_maxima=make_hourly_series(generate_nominal_maxima(12)), budget=budget
    ).value
    assert (
        0.3 * budget
        < count_episodes(generate_nominal_maxima(600, seed=1), level) / 600
        < 1.1 * budget
    )


def test_real_faults_among_the_peaks_hardly_raise_the_threshold():
    clean, faulty = generate_nominal_maxima(6), generate_nominal_maxima(6)
    faulty[:: MONTH // 4] = 1e6
    before, after = (
        run_estimator("budget", live_maxima=make_hourly_series(variant)).value
        for variant in (clean, faulty)
    )
    assert after < 1.15 * before


def test_the_budget_holds_when_harmless_events_stand_far_above_the_bulk():
    def generate_maxima(months, seed):
        maxima, generator = generate_nominal_maxima(months, seed), np.random.default_rng(seed)
        maxima[:: MONTH // 6] = generator.uniform(6, 14, len(maxima[:: MONTH // 6]))
        return maxima

    level = run_estimator("budget", live_maxima=make_hourly_series(generate_maxima(12, 0))).value
    assert 0.5 < count_episodes(generate_maxima(200, 1), level) / 200 < 1.4


def test_low_scores_give_the_floor():
    actual = [
        run_estimator(
            "budget", live_maxima=make_hourly_series(generate_nominal_maxima(3)), floor=20, budget=b
        )
        for b in (1, 4)
    ]
    assert actual[0].value == 20 > actual[1].value > 10
    assert actual[0].basis.startswith("the floor")


def test_smoothing_starts_only_from_a_reliable_estimate():
    early = run_estimator("budget", live_maxima=make_hourly_series(generate_nominal_maxima(1)[:24]))
    assert not early.reliable
    later = run_estimator(
        "budget", live_maxima=make_hourly_series(generate_nominal_maxima(3)), previous=early
    )
    assert later == run_estimator(
        "budget", live_maxima=make_hourly_series(generate_nominal_maxima(3))
    )
    assert later.reliable


def test_few_peaks_move_a_self_scaling_threshold_partially():
    def estimate_levels(months):
        arguments = {"live_maxima": make_hourly_series(generate_nominal_maxima(months)), "floor": 3}
        return [
            run_estimator("budget", **arguments, self_scaling=variant).value
            for variant in (True, False)
        ]

    (early, unscaled), (later, settled) = estimate_levels(1), estimate_levels(5)
    assert 3 < early < 0.8 * unscaled
    assert later == settled


def test_live_maxima_take_precedence_over_calibration():
    live, calibration = (
        make_hourly_series(generate_nominal_maxima(3)),
        make_hourly_series(generate_nominal_maxima(3) / 10),
    )
    assert run_estimator("budget", calibration, live) == run_estimator("budget", live_maxima=live)


def test_highest_percentile_and_fixed_methods():
    scores = make_hourly_series(np.arange(101.0))
    assert run_estimator("highest", scores).value == 100
    assert run_estimator("percentile", scores, percentile=90).value == 90
    assert (run_estimator("fixed").value, run_estimator("fixed", value=7).value) == (0.1, 7)
    assert run_estimator("highest").value == run_estimator("budget").value == 0.1
