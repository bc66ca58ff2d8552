import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn import neighbors
from sklearn.datasets import make_blobs
from sklearn.decomposition import PCA
from sklearn.metrics import silhouette_score
from threadpoolctl import threadpool_limits

from midwatch.detectors.multivariate.cluster_lof import FLOOR, compute_neighbour_count
from midwatch.detectors.multivariate.cluster_lof.lof import LocalOutlierFactor
from midwatch.detectors.multivariate.cluster_lof.neighbours import TileIndex
from midwatch.detectors.multivariate.clusters import (
    compute_principal_axes,
    compute_silhouette,
    compute_silhouettes,
    fit_centroids,
    select_cluster_count,
)
from support.detector_streams import fit_detector, generate_orbit, make_layout, make_rows


def sample_gaussian(count, dimensions, seed):
    return np.random.default_rng(seed).normal(size=(count, dimensions)).astype(np.float32)


@pytest.mark.parametrize(("count", "dimensions", "k"), [(50, 2, 1), (128, 4, 10), (700, 11, 35)])
def test_outlier_factors_match_scikit_learn(count, dimensions, k):
    references, points = (
        sample_gaussian(count, dimensions, 0),
        2 * sample_gaussian(100, dimensions, 1),
    )
    expected = neighbors.LocalOutlierFactor(k, novelty=True).fit(references)
    actual = LocalOutlierFactor.fit(references, k, 0).score(points)
    np.testing.assert_allclose(actual.factor, -expected.score_samples(points), 1e-4)
    expected_means = references[expected.kneighbors(points)[1]].mean(1)
    np.testing.assert_allclose(actual.neighbour_means, expected_means, atol=1e-5)


def test_approximate_search_is_within_one_percent_of_scikit_learn():
    references, points = sample_gaussian(20_000, 3, 0), 1.5 * sample_gaussian(200, 3, 1)
    expected = neighbors.LocalOutlierFactor(110, novelty=True).fit(references)
    factor = LocalOutlierFactor.fit(references, 110, 0).score(points).factor
    np.testing.assert_allclose(factor, -expected.score_samples(points), 0.01)


@pytest.mark.parametrize("count", [300, 30_000], ids=["all tiles", "nearest tiles all excluded"])
def test_excluded_references_are_never_neighbours(count):
    references, excluded = sample_gaussian(count, 3, 0), slice(count // 3, 2 * count // 3)
    references[excluded] += 20
    index, points = TileIndex.fit(references), references[excluded][:50]
    slots = index.find_nearest(points, 5, np.tile([excluded.start, excluded.stop], (50, 1))).slots
    distances = cdist(points, references)
    distances[:, excluded] = np.inf
    expected = distances.argsort()[:, :5]
    np.testing.assert_array_equal(np.sort(index.reference[slots]), np.sort(expected))


def test_tied_references_are_returned_without_duplicates():
    references, points = sample_gaussian(500, 2, 0).round(), sample_gaussian(50, 2, 1).round()
    neighbours = TileIndex.fit(references).find_nearest(points, 40)
    slots, distance = neighbours.slots, neighbours.distances
    assert (np.diff(np.sort(slots)) > 0).all()
    np.testing.assert_allclose(np.sort(distance), np.sort(cdist(points, references))[:, :40], 1e-6)


@pytest.mark.parametrize("shape", [(5000, 6), (20, 30)], ids=["long", "wide"])
def test_principal_axes_match_scikit_learn(shape):
    values = sample_gaussian(*shape, 0) * np.arange(1, shape[1] + 1) + 5
    actual, expected = compute_principal_axes(values), PCA().fit(values)
    np.testing.assert_allclose(actual.mean, expected.mean_)
    np.testing.assert_allclose(actual.axes[:6], expected.components_[:6], atol=1e-6)
    np.testing.assert_allclose(
        actual.variance_fractions, expected.explained_variance_ratio_, atol=1e-9
    )


def test_centroids_are_reproducible_at_any_thread_count():
    points, _, centres = make_blobs(3000, 5, centers=4, random_state=0, return_centers=True)
    results = []
    for thread_count in (1, 2):
        with threadpool_limits(thread_count):
            results.append(fit_centroids(points, 10))
    np.testing.assert_array_equal(*results)
    assert cdist(centres, results[0]).min(axis=1).max() < 0.2


def test_silhouette_matches_scikit_learn():
    points = sample_gaussian(60, 3, seed=0)
    labels = np.array([7, *[0] * 20, *[2] * 39])  # The first cluster has one point.
    distances = cdist(points, points)
    expected = silhouette_score(distances, labels, metric="precomputed")
    assert compute_silhouette(distances, labels) == pytest.approx(expected)


@pytest.mark.filterwarnings("error")
def test_k_above_the_number_of_distinct_points_gives_no_warning():
    (result,) = compute_silhouettes(np.repeat([[0.0], [1.0]], 20, axis=0), [4])
    assert len(set(result.labels)) == 2
    assert result.silhouette == 1


@pytest.mark.parametrize("k", [1, 3, 5])
def test_the_gap_statistic_counts_separate_blobs(k):
    points, _ = make_blobs(300, centers=30 * np.diag([4, 3, 2, 1.5, 1])[:k], random_state=0)
    assert select_cluster_count(PCA().fit_transform(points), 10) == k


def test_the_score_is_the_papers_sum_of_two_terms():
    values, _ = make_blobs(1200, 6, centers=3, random_state=0)
    rows = make_rows(values)
    model = fit_detector("cluster-lof", rows[:1000], relations=False).model
    scaled = model.encoder.encode(rows, {}).values
    points = PCA(0.95).fit(scaled[:1000]).transform(scaled)
    lof = neighbors.LocalOutlierFactor(compute_neighbour_count(1000, points.shape[1]), novelty=True)
    factor = -lof.fit(points[:1000]).score_samples(points[1000:])
    assert model.core.centroids.shape == (3, points.shape[1] + 1)
    distance = cdist(points[1000:], model.core.centroids[:, :-1]).min(axis=1)
    total = model.score(rows[1000:], {}).total
    term_scales = [0.7, 0.3] / model.core.weights
    np.testing.assert_allclose(
        total, 0.7 * factor / term_scales[0] + 0.3 * distance / term_scales[1], 0.02
    )
    np.testing.assert_allclose(term_scales, [factor.max(), distance.max()], 0.5)


def test_calibration_excludes_references_near_in_time():
    values = generate_orbit(4000)
    values[2000:2150, 0] += 8
    fit = fit_detector("cluster-lof", make_rows(values), relations=False)
    in_sample = fit.model.score(make_rows(values), {}).total
    assert np.median(fit.calibration[2000:2150]) > 2 * np.median(in_sample[2000:2150])


def test_small_change_in_a_discrete_channel_does_not_alarm():
    values = np.random.default_rng(0).choice([0.0, 50, 100], (1000, 1))
    model = fit_detector("cluster-lof", make_rows(values)).model
    total = model.score(make_rows(np.array([[50], [51], [75.0]])), {}).total
    assert total[:2].max() < 1 < FLOOR < total[2]


def test_out_of_range_input_does_not_raise_the_score():
    values, layout = generate_orbit(1000), make_layout(4, inputs=[3])
    model = fit_detector("cluster-lof", make_rows(values), layout).model
    values[500:, 3] = 1e9
    assert model.score(make_rows(values), {}).total.max() < 1.5


def test_models_of_different_sizes_and_times_share_a_scale():
    later_rows = make_rows(generate_orbit(1000, seed=9))
    models = [
        fit_detector("cluster-lof", make_rows(generate_orbit(n, seed=n))).model
        for n in (1000, 12_000)
    ]
    small, large = (np.quantile(model.score(later_rows, {}).total, 0.99) for model in models)
    assert small == pytest.approx(large, rel=0.3)
