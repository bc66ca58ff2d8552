import numpy as np
import pytest

from midwatch.detectors.univariate.matrix_profile import (
    FLOOR,
    MAX_WINDOW,
    MIN_DISTANCE,
    QUANTIZATION,
)
from support.detector_streams import fit_detector, generate_orbit, make_rows

WINDOW = 6


def extract_windows(rows, scaling, column):
    scaled = scaling.scale_values(rows.values)[:, column].clip(-QUANTIZATION, QUANTIZATION)
    windows = np.full((len(rows), WINDOW), np.nan)
    for end in range(WINDOW, len(rows) + 1):
        if not rows.after_gap[end - WINDOW + 1 : end].any():
            windows[end - 1] = scaled[end - WINDOW : end]
    return windows


def compute_naive_distances(queries, references, overlap_allowed=True):
    distances = np.sqrt(np.square(queries[:, None] - references).mean(axis=2))
    if not overlap_allowed:
        separation = np.abs(np.subtract.outer(np.arange(len(queries)), np.arange(len(references))))
        distances[np.minimum(separation, len(references) - separation) < WINDOW] = np.nan
    return np.fmin.reduce(distances, axis=1)


def make_incomplete_rows(row_count, seed):
    values = generate_orbit(row_count, 2, seed)
    values[np.random.default_rng(seed).random(values.shape) < 0.02] = np.nan
    return make_rows(values, gaps=[40, 43, 120])


def test_running_sums_match_a_naive_search_after_an_outlier_and_several_rotations():
    training, later = make_incomplete_rows(200, 0), make_incomplete_rows(700, 1)
    later.values[60] = 1e30
    model = fit_detector("matrix-profile", training, window=WINDOW).model
    actual = model.score(later, {}).channels * model.scale
    for column in range(2):
        queries, references = (
            extract_windows(rows, model.scaling, column) for rows in (later, training)
        )
        np.testing.assert_allclose(
            actual[:, column],
            np.nan_to_num(compute_naive_distances(queries, references)),
            atol=1 / QUANTIZATION,
        )


def test_calibration_excludes_overlapping_windows():
    rows = make_incomplete_rows(200, 0).select_columns(np.array([0]))
    fit = fit_detector("matrix-profile", rows, window=WINDOW)
    windows = extract_windows(rows, fit.model.scaling, 0)
    expected = compute_naive_distances(windows, windows, overlap_allowed=False)
    np.testing.assert_allclose(fit.calibration * fit.model.scale, expected, atol=1 / QUANTIZATION)


def test_the_largest_window_at_the_largest_distance_does_not_overflow():
    values = generate_orbit(3000, 1)
    values[::1000] = -1e30
    model = fit_detector("matrix-profile", make_rows(values), window=MAX_WINDOW).model
    total = model.score(make_rows(np.full((MAX_WINDOW, 1), 1e30)), {}).total
    assert total[-1] * model.scale[0] == pytest.approx(QUANTIZATION, rel=0.01)


def test_new_shape_within_the_training_range_keeps_alarming():
    values = generate_orbit(1500, 1)
    values[1100:] = 0
    model = fit_detector("matrix-profile", make_rows(values[:1000])).model
    total = model.score(make_rows(values), {}).total
    assert total[1000:1100].max() < FLOOR < total[1140:].min()


def test_only_the_newest_rows_are_searched():
    values = generate_orbit(3000, 1)
    values[:500] += 5
    fit = fit_detector("matrix-profile", make_rows(values), memory=2048)
    assert np.isnan(fit.calibration[:952]).all()
    assert fit.model.score(make_rows(values[:500]), {}).total[-1] > FLOOR
    assert fit.model.scale[0] < 2 * MIN_DISTANCE
