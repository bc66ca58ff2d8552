import numpy as np
import pandas as pd
import pytest
import torch

from midwatch.detectors.protocol import ChannelKind
from midwatch.detectors.univariate.telemanom import FLOOR, OPTIONS
from midwatch.detectors.univariate.telemanom.forecast import Networks
from midwatch.detectors.univariate.telemanom.threshold import (
    compute_pruned_threshold,
    select_threshold,
    smooth_errors,
)
from midwatch.detectors.univariate.telemanom.training import export_weights
from support.detector_streams import (
    FAST_OPTIONS,
    fit_detector,
    generate_orbit,
    make_layout,
    make_rows,
)


def test_stepwise_forecasts_match_torch():
    torch.manual_seed(0)
    lstm, head = torch.nn.LSTM(4, 12, num_layers=2), torch.nn.Linear(12, 1)
    inputs = 3 * torch.randn(200, 4) * (torch.rand(200, 4) < 0.6)
    networks = Networks.create_zeroed(1, 3, 12)
    networks.set_weights(0, export_weights(lstm, head))
    actual = networks.predict(inputs[:, :1].numpy().copy(), inputs[:, 1:].numpy().copy(), {})
    np.testing.assert_allclose(actual, head(lstm(inputs)[0]).detach().numpy(), atol=1e-5)


def test_smoothing_matches_pandas():
    errors = np.random.default_rng(0).random((300, 2))
    actual = smooth_errors(errors, np.zeros(300, bool), errors[0], 105, {})
    np.testing.assert_allclose(actual, pd.DataFrame(errors).ewm(span=105, adjust=False).mean())


def select_threshold_naively(errors, buffer):
    mean, deviation, gains = errors.mean(), errors.std(), {}
    for threshold in mean + np.arange(2.5, 12, 0.5) * deviation:
        nominal = errors[errors <= threshold]
        covered = np.convolve(errors > threshold, np.ones(2 * buffer + 1), "same") > 0
        sequences = np.count_nonzero(np.diff(covered, prepend=False) & covered)
        if 0 < sequences <= 5 and covered.mean() < 0.5:
            reduction = (mean - nominal.mean()) / mean + (deviation - nominal.std()) / deviation
            gains[threshold] = round(reduction / (covered.sum() + sequences**2), 12)
    return max(gains, key=lambda threshold: (gains[threshold], threshold), default=np.inf)


def test_the_threshold_matches_a_naive_search():
    random, thresholds = np.random.default_rng(0), []
    for _ in range(100):
        errors = random.random(600)
        peaks = random.integers(600, size=random.integers(12))
        errors[peaks] += random.exponential(3, len(peaks))
        thresholds.append(select_threshold(errors, 20))
        assert thresholds[-1] == pytest.approx(select_threshold_naively(errors, 20))
    assert 50 < np.isfinite(thresholds).sum() < 100


def make_errors(**peaks):
    errors = np.full(2100, 0.1)
    errors[::2] = 0.11
    for index, height in peaks.items():
        errors[int(index.removeprefix("at"))] = height
    return errors


def test_recurring_peaks_raise_the_pruned_threshold():
    errors = make_errors(**{f"at{index}": 1.0 for index in range(100, 2000, 250)})
    assert compute_pruned_threshold(errors, OPTIONS()) == pytest.approx(1 / (1 - 0.13))


def test_earlier_anomaly_does_not_set_the_threshold():
    assert compute_pruned_threshold(make_errors(at500=1.0), OPTIONS()) < 0.5


def test_rise_in_progress_does_not_raise_the_threshold():
    errors = make_errors()
    errors[-60:] = np.linspace(0.11, 0.2, 60)
    assert compute_pruned_threshold(errors, OPTIONS()) < errors[-1]


def test_threshold_is_at_least_min_error():
    assert compute_pruned_threshold(make_errors() / 1000, OPTIONS()) == 0.05


def test_a_commanded_change_is_expected_and_the_same_change_uncommanded_is_not():
    random = np.random.default_rng(0)
    sent = (random.random(3000) < 0.1).astype(float)
    values = np.column_stack([5 * sent + random.normal(0, 0.05, 3000), sent])
    layout = make_layout(2, {1: ChannelKind.COMMAND}, inputs=[1])
    model = fit_detector(
        "telemanom", make_rows(values[:2000]), layout, hidden=16, updates=120, span=2
    ).model
    values[2600] = 5, 1
    values[2800] = 5, 0
    total = model.score(make_rows(values[2000:]), {}).total
    assert total[100:800].max() < FLOOR < total[800]


def test_threshold_adapts_to_a_lasting_change_across_short_passes():
    values = generate_orbit(3000, 1)
    values[1000:] += 3
    rows = make_rows(values, gaps=range(0, 3000, 50))
    model = fit_detector("telemanom", rows[:1000], **FAST_OPTIONS["telemanom"]).model
    total = model.score(rows[1000:], {}).total
    assert np.nanmax(total[1000:]) < FLOOR < np.nanmax(total[:50])
