"""Feature encoding and linear relations, which both multivariate detectors use."""

import subprocess
import sys

import numpy as np
import pytest

from midwatch.detectors.common.windows import sample_indices
from midwatch.detectors.multivariate import cluster_lof
from midwatch.detectors.multivariate.component_scores import estimate_error_scale
from midwatch.detectors.multivariate.features import INCREMENT, NUMBER, FeatureEncoder
from midwatch.detectors.multivariate.relations import PERSISTENCE_ROWS, Relations
from midwatch.detectors.protocol import ChangeType, ChannelKind, DegenerateFitError
from support.detector_streams import (
    fit_detector,
    generate_orbit,
    make_layout,
    make_rows,
    score_in_blocks,
)

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
TRAINING = 1500
BROKEN = slice(1800, 1840)


def generate_wheel_telemetry(noise_column_count=20):
    """Columns: wheel speed, a current that depends on speed and mode, the mode, and noise."""
    generator = np.random.default_rng(0)
    speed, mode = generator.uniform(1000, 3000, 2000), generator.integers(0, 2, 2000)
    current = 1e-4 * speed + 0.1 * mode + generator.normal(0, 0.001, 2000)
    values = np.column_stack(
        [speed, current, mode, generator.normal(size=(2000, noise_column_count))]
    )
    return values, make_layout(3 + noise_column_count, {2: ChannelKind.STATE})


def fit_relations(values, layout):
    encoded = FeatureEncoder.fit(make_rows(values[:TRAINING]), layout)
    fit = Relations.fit(encoded.encoder, encoded.matrix)
    return fit and fit.component


@pytest.mark.parametrize("name", ["cluster-lof", "lstm-autoencoder"])
def test_broken_relation_is_detected_with_every_value_in_range(name):
    values, layout = generate_wheel_telemetry()
    healthy = values[:, 1].copy()
    values[BROKEN, 1] = healthy[:40]
    rows, options = make_rows(values), {"epochs": 2} if name == "lstm-autoencoder" else {}
    scores = fit_detector(name, rows[:TRAINING], layout, **options).model.score(rows, {})
    assert np.nanmax(scores.total[TRAINING : BROKEN.start]) < 2
    row = np.nanargmax(scores.total)
    assert BROKEN.start <= row < BROKEN.stop
    assert scores.total[row] > 6
    assert set(scores.channels[row].argsort()[-2:]) == {0, 1}
    assert scores.change[row, 1] == ChangeType.RELATION
    assert scores.expected_low[row, 1] < healthy[row] < scores.expected_high[row, 1]
    assert scores.expected_high[row, 1] - scores.expected_low[row, 1] < 0.03
    core_only = fit_detector(name, rows[:TRAINING], layout, relations=False, **options).model.score(
        rows, {}
    )
    assert np.nanmax(core_only.total) < 2


def test_weights_match_least_squares_on_the_true_predictors():
    values, layout = generate_wheel_telemetry()
    encoded = FeatureEncoder.fit(make_rows(values), layout)
    encoder, matrix = encoded.encoder, encoded.matrix
    relations = Relations.fit(encoder, matrix).component
    assert encoder.column[relations.target].tolist() == [0, 1]
    used = relations.weights[1] != 0
    predictors = relations.predictors[1, used]
    assert sorted(encoder.column[predictors]) == [0, 2]
    design = np.column_stack([matrix.values[:, predictors], np.ones(len(matrix))])
    expected = np.linalg.lstsq(design, matrix.values[:, 1])[0]
    actual = [*relations.weights[1, used], relations.offset[1]]
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_spuriously_correlated_random_walks_have_no_relation():
    walks = np.random.default_rng(0).normal(size=(TRAINING, 12)).cumsum(axis=0)
    assert np.abs(np.corrcoef(walks.T) - np.eye(12)).max() > 0.8
    assert fit_relations(walks, make_layout(12)) is None


def test_fault_in_training_keeps_the_relation_and_its_sensitivity():
    values, layout = generate_wheel_telemetry()
    clean = fit_relations(values, layout)
    values[700:706, 1] += 2
    contaminated = fit_relations(values, layout)
    assert 1 in contaminated.target
    assert contaminated.error_scale[-1] < 3 < 20 * clean.error_scale[-1] + 1


def test_error_must_persist_and_out_of_range_predictor_is_ignored():
    values, layout = generate_wheel_telemetry()
    relations = fit_relations(values, layout)
    values[1600 : 1600 + PERSISTENCE_ROWS - 1, 1] += 0.1
    values[BROKEN, 0] = 9000
    scores = relations.score(relations.encoder.encode(make_rows(values), {}), {})
    assert scores.total[1590:1620].max() < 1
    assert scores.contributions[1820, 0] > 10
    assert scores.contributions[1820, 1] == 0


def test_counter_is_scored_by_increments_ignoring_wraparound():
    values = generate_orbit(3000)
    values[:, 0] = np.random.default_rng(0).integers(9, 12, 3000).cumsum() % 20_000
    values[2500:, 0] += np.minimum(np.arange(500), 20) * 30
    rows = make_rows(values)
    model = fit_detector("cluster-lof", rows[:1200]).model
    assert model.encoder.form.tolist() == [INCREMENT, NUMBER, NUMBER, NUMBER]
    scores = score_in_blocks(model, rows, [1300, 2505])
    assert np.nanmax(scores.total[:2500]) < cluster_lof.FLOOR < scores.total[2501:2520].min()
    assert scores.channels[2510].argmax() == 0


def test_missing_value_is_imputed_from_the_nearest_exemplar():
    level = np.repeat([0.0, 10.0] * 10, 20)
    values = np.column_stack([level, level])
    encoded = FeatureEncoder.fit(make_rows(values), make_layout(2))
    encoder, matrix = encoded.encoder, encoded.matrix
    values[:, 1] = np.nan
    imputed = encoder.encode(make_rows(values), {})
    assert not imputed.known[:, 1].any()
    np.testing.assert_array_equal(imputed.values, matrix.values)


def test_infrequent_states_share_an_indicator_and_do_not_alarm():
    values = generate_orbit(2000)
    values[:, :2] = np.arange(2000)[:, None] % 24 // [2, 12]
    rows, layout = make_rows(values), make_layout(4, {0: ChannelKind.STATE, 1: ChannelKind.STATE})
    scores = fit_detector("cluster-lof", rows[:TRAINING], layout).model.score(rows, {})
    assert scores.total.max() < cluster_lof.FLOOR
    assert np.isnan(scores.expected_low[:, :2]).all()


def test_inputs_alone_cannot_be_fitted():
    with pytest.raises(DegenerateFitError, match="no monitored channel"):
        FeatureEncoder.fit(make_rows(generate_orbit(100, 2)), make_layout(2, inputs=[0, 1]))


def test_error_scale_ignores_nan_and_is_capped_against_faults():
    errors = np.tile(np.linspace(0, 1, 1001)[:, None], 3)
    errors[::2, 0], errors[:, 1], errors[-30:, 2] = np.nan, np.nan, 1e6
    np.testing.assert_allclose(estimate_error_scale(errors), [0.99, 0, 10], atol=0.01)


def test_sample_indices_do_not_alias_with_a_period():
    indices = sample_indices(24_000, 1000)
    assert (indices // 24 == np.arange(1000)).all()
    assert len(set(indices % 24)) == 24


def test_scoring_imports_neither_torch_nor_scikit_learn(tmp_path):
    rows = make_rows(generate_orbit(300))
    np.savez(tmp_path / "cluster-lof", **fit_detector("cluster-lof", rows).model.save())
    model = fit_detector("lstm-autoencoder", rows, epochs=1).model
    np.savez(tmp_path / "lstm-autoencoder", **model.save())
    script = (
        "import sys, numpy as np\n"
        "from midwatch.detectors.protocol import Layout, Rows\n"
        "from midwatch.detectors.registry import get_detector\n"
        "layout, yes = Layout(1, np.zeros(4, np.int8), np.ones(4, bool)), np.ones((70, 4), bool)\n"
        "rows = Rows(np.arange(70), np.ones((70, 4)), yes, ~yes[:, 0])\n"
        "for name in 'cluster-lof', 'lstm-autoencoder':\n"
        "    module = get_detector(name)\n"
        "    model = module.load(dict(np.load(name + '.npz')), layout, module.OPTIONS())\n"
        "    assert model.score(rows, {}).total[-1] > 0\n"
        "assert not {'torch', 'sklearn'} & set(sys.modules)\n"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
