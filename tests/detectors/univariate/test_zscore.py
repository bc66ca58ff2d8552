import numpy as np
import pytest

from midwatch.detectors.univariate.zscore import FLOOR, MIN_VALUES
from support.detector_streams import fit_detector, generate_orbit, make_rows


def compute_naive_scores(rows, window, min_deviation):
    scores, start = np.full(rows.values.shape, np.nan), 0
    for row, values in enumerate(rows.values):
        start = row if rows.after_gap[row] else start
        for column, before in enumerate(rows.values[max(start, row - window) : row].T):
            present = before[~np.isnan(before)]
            if len(present) >= MIN_VALUES:
                deviation = max(present.std(), min_deviation[column])
                scores[row, column] = abs(values[column] - present.mean()) / deviation
    return scores


@pytest.mark.parametrize("offset", [0, 1e9])
def test_running_sums_match_a_naive_window_with_outliers_nan_and_gaps(offset):
    values = generate_orbit(900, 3) + offset
    model = fit_detector("zscore", make_rows(values), window=40).model
    values[np.random.default_rng(0).random(values.shape) < 0.05] = np.nan
    values[200, 0], values[300:360, 1], values[400:500, 2] = 1e30, np.nan, offset + 7
    values[600:, 0] += 1e7
    rows = make_rows(values, gaps=[150, 700])
    expected = np.nan_to_num(compute_naive_scores(rows, 40, model.min_deviation)) / model.tail_ratio
    np.testing.assert_allclose(model.score(rows, {}).channels, expected, 1e-5, 1e-5)


def test_jump_alarms_only_in_a_channel_without_such_jumps_in_training():
    values = np.random.default_rng(0).normal(0, 0.1, (4000, 2))
    values[150::300, 0] += 10
    model = fit_detector("zscore", make_rows(values[:3000])).model
    values[3450, 1] += 10
    heavy_tailed, quiet = model.score(make_rows(values), {}).channels[3450]
    assert heavy_tailed < FLOOR < quiet
