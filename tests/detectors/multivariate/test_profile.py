from dataclasses import replace

import numpy as np
import pytest
from scipy import stats
from sklearn.datasets import make_blobs

from midwatch.detectors.multivariate.profile import (
    CLUSTER_LOF,
    LSTM_AUTOENCODER,
    Clustering,
    Profile,
    compute_energy_distance,
    select_detector,
)
from support.detector_streams import make_layout, make_rows


def generate_noise(row_count, column_count, seed=0):
    return np.random.default_rng(seed).normal(size=(row_count, column_count))


def generate_outliers():
    values = generate_noise(400, 5)
    values[::50] += 40
    return values


@pytest.mark.parametrize(
    ("values", "detector", "reason"),
    [
        (make_blobs(400, 12, centers=4, random_state=0)[0], CLUSTER_LOF, "at k = 4"),
        (generate_noise(400, 1) + 9 * (np.arange(400) % 2)[:, None], CLUSTER_LOF, "at k = 2"),
        (generate_noise(400, 12), LSTM_AUTOENCODER, "weak clusters"),
        # Any line splits into halves with a silhouette above 0.5.
        (
            np.sin(np.arange(400.0))[:, None] + 0.2 * generate_noise(400, 3),
            LSTM_AUTOENCODER,
            "weak clusters",
        ),
        (generate_outliers(), LSTM_AUTOENCODER, "clusters"),
        (np.ones((400, 3)), LSTM_AUTOENCODER, "no clusters"),
        (generate_noise(5, 3), CLUSTER_LOF, "too little data to tell: only 5 rows"),
    ],
    ids=["regimes", "two levels", "cloud", "one wave", "outliers", "constant", "tiny"],
)
def test_selection_rule(values, detector, reason):
    selection = select_detector(make_rows(values), make_layout(values.shape[1]))
    assert selection.detector == detector
    assert reason in selection.reason


def test_passes_shorter_than_the_window_select_cluster_lof():
    selection = select_detector(
        make_rows(generate_noise(400, 12), range(0, 400, 40)), make_layout(12)
    )
    assert selection.detector == CLUSTER_LOF
    assert "about 40 rows" in selection.reason


def test_active_model_is_kept_only_within_the_hysteresis():
    marginal = Clustering(3, 0.39, 0.2, 0.5, np.empty(0))
    profile = Profile(np.empty(0), np.empty(0), [marginal], None)
    assert profile.select_detector().detector == LSTM_AUTOENCODER
    assert profile.select_detector(CLUSTER_LOF).detector == CLUSTER_LOF
    clear = replace(profile, clusterings=[replace(marginal, silhouette=0.35)])
    assert clear.select_detector(CLUSTER_LOF).detector == LSTM_AUTOENCODER


def test_energy_distance_matches_scipy_and_p_value_is_calibrated():
    first, second = generate_noise(150, 1), generate_noise(90, 1, seed=1) + 1
    shifted = compute_energy_distance(first, second)
    assert shifted.distance == pytest.approx(stats.energy_distance(first[:, 0], second[:, 0]) ** 2)
    assert shifted.p_value == 1 / 201
    null_p_values = [
        compute_energy_distance(generate_noise(40, 3, n), generate_noise(30, 3, n + 99)).p_value
        for n in range(60)
    ]
    assert stats.kstest(null_p_values, "uniform").pvalue > 0.01
    assert compute_energy_distance(np.ones((9, 2)), np.ones((5, 2))).p_value == 1
