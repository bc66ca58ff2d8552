import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from sklearn.ensemble import IsolationForest

from midwatch.detectors.protocol import DegenerateFitError
from midwatch.detectors.univariate.isolation_forest import LEAF_COUNT, Forests
from support.detector_streams import fit_detector, generate_orbit, make_rows


def build_forest(digits, tree_count):
    series = generate_orbit(1500, 1).round(digits).astype(np.float32)
    series[1200:1210] += 3
    forests = Forests.create_empty(1, tree_count)
    forests.grow_trees(0, series[:, 0].copy(), np.arange(1000), 5)
    return (
        forests,
        forests.compute_mean_depth(series, 5)[:, 0],
        sliding_window_view(series[:, 0], 5),
    )


def test_traversal_matches_a_naive_implementation():
    forests, actual, windows = build_forest(1, 5)

    def traverse_tree(tree, window):
        node = 1
        while node < LEAF_COUNT:
            node = 2 * node + int(
                window[forests.split_offset[0, tree, node]] > forests.split_value[0, tree, node]
            )
        return forests.leaf_depth[0, tree, node - LEAF_COUNT]

    expected = [np.mean([traverse_tree(tree, window) for tree in range(5)]) for window in windows]
    np.testing.assert_allclose(actual, expected, 1e-6, equal_nan=False)


def test_scalar_and_vectorized_traversal_are_identical():
    forests, series = build_forest(1, 5)[0], generate_orbit(5000, 1).astype(np.float32)
    series[4090] = np.nan
    blocks = [
        forests.compute_mean_depth(series[start : start + 104], 5) for start in range(0, 5000, 100)
    ]
    np.testing.assert_array_equal(forests.compute_mean_depth(series, 5), np.concatenate(blocks))


@pytest.mark.parametrize("digits", [0, 6], ids=["few values and early leaves", "continuous"])
def test_scores_match_scikit_learn_within_sampling_error(digits):
    _, depth, windows = build_forest(digits, 300)
    reference = IsolationForest(n_estimators=300, random_state=0).fit(windows[:1000])
    mean_depth_of_256 = 2 * (np.log(255) + np.euler_gamma) - 2 * 255 / 256
    error = 2 ** -(depth / mean_depth_of_256) + reference.score_samples(windows)
    assert np.abs(error).mean() < 0.01
    assert np.abs(error).max() < 0.04


def test_passes_shorter_than_the_window_are_refused_with_the_reason():
    with pytest.raises(DegenerateFitError, match="gap-free telemetry for a window of 16"):
        fit_detector("isolation-forest", make_rows(generate_orbit(500), gaps=range(0, 500, 10)))
