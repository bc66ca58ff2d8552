import numpy as np
import pytest
import torch

from midwatch.detectors.common.adam import Adam
from midwatch.detectors.multivariate.autoencoder import FLOOR, get_validation_mask, split_windows
from midwatch.detectors.multivariate.autoencoder.inference import reconstruct_windows
from midwatch.detectors.multivariate.autoencoder.training import Autoencoder
from midwatch.detectors.protocol import DegenerateFitError, Layout
from support.detector_streams import (
    fit_detector,
    generate_orbit,
    make_layout,
    make_rows,
    score_in_blocks,
)

NAME = "lstm-autoencoder"
SMALL = {"window": 24, "hidden": 16, "latent": 4, "relations": False}


@pytest.fixture(scope="module")
def strided_fit():
    """At a step of 10 s, a window is reconstructed every eighth row."""
    layout, options = make_layout(4), SMALL | {"epoch_share": 0.1}
    return fit_detector(
        NAME,
        make_rows(generate_orbit(1500)),
        Layout(10**10, layout.kinds, layout.monitored),
        **options,
    )


@pytest.mark.parametrize(("feature_count", "hidden", "latent"), [(1, 64, 16), (7, 5, 3)])
def test_compiled_inference_matches_torch(feature_count, hidden, latent):
    torch.manual_seed(0)
    network = Autoencoder(feature_count, hidden, latent)
    network.initialize_gate_biases(64)
    # Large enough to saturate some gates.
    values = 8 * np.random.default_rng(0).normal(size=(100, feature_count)).astype(np.float32)
    targets = np.where(np.arange(100)[:, None] % 5, values, np.nan)
    starts = np.array([0, 17, 36])
    errors, last_rows = reconstruct_windows(network.export_weights(), values, targets, starts, 64)
    rows = starts[:, None] + np.arange(64)
    expected = network(torch.from_numpy(values[rows])).detach().numpy()
    np.testing.assert_allclose(last_rows, expected[:, -1], atol=1e-4)
    np.testing.assert_allclose(errors, np.nanmean((expected - targets[rows]) ** 2, axis=1), 1e-4)


def test_period_change_within_the_training_range_is_detected(strided_fit):
    values = generate_orbit(400, seed=1)
    values[200:300, 1] = generate_orbit(300, seed=2)[::3, 1]
    scores = strided_fit.model.score(make_rows(values), {})
    assert np.nanmax(scores.total[:200]) < 1.5 < FLOOR < scores.total[240:300].min()
    assert scores.channels[280].argmax() == 1


def test_spike_between_strided_windows_is_scored_immediately(strided_fit):
    for row in range(100, 108):
        values = generate_orbit(200, seed=1)
        values[row, 2] += 50
        assert np.argmax(strided_fit.model.score(make_rows(values), {}).total > FLOOR) == row


def test_forward_filled_scores_are_block_invariant_and_stop_at_gaps(strided_fit):
    values = generate_orbit(300, seed=1)
    values[90, 0] = 40
    rows = make_rows(values, [101])
    expected = strided_fit.model.score(rows, {}).total
    np.testing.assert_array_equal(
        score_in_blocks(strided_fit.model, rows, range(1, 300)).total, expected
    )
    assert np.isnan(expected[101:124]).all()
    assert len(np.unique(expected[124:204])) == 10


def test_missing_channel_does_not_raise_other_scores(strided_fit):
    values = generate_orbit(300, seed=1)
    values[100:, :2] = np.nan
    assert np.nanmax(strided_fit.model.score(make_rows(values), {}).total) < 2


def test_training_windows_contain_no_validation_row_or_gap():
    after_gap = np.isin(np.arange(5000), [0, 700, 1530, 4000])
    validation_mask = get_validation_mask(5000, 64)
    split = split_windows(after_gap, 64)
    training, validation = split.training_starts, split.validation_starts
    assert validation_mask.mean() == pytest.approx(0.2, abs=0.01)
    assert not validation_mask[training[:, None] + np.arange(64)].any()
    assert validation_mask[validation[:, None] + np.arange(64)].all()
    assert not after_gap[np.concatenate([training, validation])[:, None] + np.arange(1, 64)].any()


def test_calibration_corrects_for_overfitting():
    noise = np.random.default_rng(0).normal(size=(700, 2))
    options = SMALL | {"window": 8, "hidden": 48, "latent": 8, "epoch_share": 1, "patience": 30}
    fit = fit_detector(NAME, make_rows(noise[:200]), score="mean-square", **options)
    in_sample, out_of_sample = np.split(fit.model.score(make_rows(noise), {}).total, [160])
    assert np.nanmedian(in_sample) < 0.85 * np.median(out_of_sample)
    assert np.nanmedian(fit.calibration) == pytest.approx(np.median(out_of_sample), rel=0.3)


def test_raw_mean_square_is_the_error_in_the_channels_own_units():
    values = generate_orbit(400, 2) * [1, 50]
    options = SMALL | {"epochs": 1, "score": "raw-mean-square"}
    fit = fit_detector(NAME, make_rows(values), **options)
    model, scaling = fit.model, fit.model.encoder.scaling
    scaled = model.encoder.encode(make_rows(values), {}).values
    errors = reconstruct_windows(model.core.weights, scaled, scaled, np.array([376]), 24)[0]
    total = model.score(make_rows(values), {}).total
    assert total[-1] == pytest.approx((errors * scaling.spread**2).mean())
    # One epoch learns almost nothing, which leaves the variance.
    assert total[-1] == pytest.approx(values.var(axis=0).mean(), rel=0.3)
    assert np.nanmedian(fit.calibration) == pytest.approx(total[-1], rel=0.3)


def test_raw_mean_square_trains_on_the_channel_with_the_larger_unit():
    time = np.arange(600)
    waves = np.column_stack([np.sin(time / 4), np.sin(time / 5)])
    for large, units in enumerate([[1000, 1], [1, 1000]]):
        options = SMALL | {"score": "raw-mean-square", "epoch_share": 0.2}
        errors = fit_detector(NAME, make_rows(waves * units), **options).model.core.error_scale
        assert errors[large] < 0.8 * errors[1 - large]


def test_the_window_shrinks_to_fit_short_passes():
    rows = make_rows(generate_orbit(1000), range(0, 1000, 20))
    fit = fit_detector(NAME, rows, hidden=8, relations=False)
    assert np.isfinite(fit.calibration).mean() > 0.5
    with pytest.raises(DegenerateFitError, match="too few gap-free windows"):
        fit_detector(NAME, make_rows(generate_orbit(1000), range(0, 1000, 2)))


def test_adam_training_converges_and_stops_early(monkeypatch):
    steps, step = [], Adam.step
    monkeypatch.setattr(Adam, "step", lambda self: steps.append(step(self)))
    noise = make_rows(np.random.default_rng(0).normal(size=(300, 4)))
    fit_detector(NAME, noise, optimiser="adam", epochs=1000, patience=2, **SMALL)
    assert 0 < len(steps) < 1000
    model = fit_detector(
        NAME, make_rows(generate_orbit(600)), optimiser="adam", epoch_share=0.5, **SMALL
    ).model
    assert model.core.error_scale.max() < 0.9  # Predicting the mean would give 1.


def test_fit_restores_torch_generator_state_and_thread_count():
    before = torch.get_rng_state(), torch.get_num_threads()
    fit_detector(NAME, make_rows(generate_orbit(200)), epochs=1, **SMALL)
    assert torch.equal(torch.get_rng_state(), before[0])
    assert torch.get_num_threads() == before[1]


def test_adam_wrapper_matches_torch_optim_adam():
    actual, expected = (torch.linspace(-1, 2, 6).requires_grad_() for _ in range(2))
    for weights, optimiser in [
        (actual, Adam([actual], 0.1)),
        (expected, torch.optim.Adam([expected], 0.1)),
    ]:
        for _ in range(20):
            weights.grad = None
            weights.pow(4).sum().backward()
            optimiser.step()
    torch.testing.assert_close(actual, expected)
