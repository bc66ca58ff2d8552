import numpy as np
import pytest

from midwatch.detectors.protocol import ChangeType, ChannelKind, DegenerateFitError
from support.detector_streams import fit_detector, make_layout, make_rows


def make_column_rows(*values):
    return make_rows(np.array(values, float)[:, None])


@pytest.mark.parametrize(("margin", "low", "high"), [(0, 24, 32), (0.25, 23, 33), (1, 20, 36)])
def test_the_margin_widens_the_range_half_on_each_side(margin, low, high):
    model = fit_detector("limits", make_column_rows(24, 25, 32), margin=margin).model
    scores = model.score(make_column_rows(low - 0.01, low, high, high + 0.01), {})
    assert (scores.total > 1).tolist() == [True, False, False, True]
    assert (scores.expected_low[0, 0], scores.expected_high[0, 0]) == (low, high)


def test_rounding_never_puts_a_training_value_outside():
    values = np.random.default_rng(0).normal(1e3, 0.1, (5, 500))
    assert fit_detector("limits", make_rows(values), margin=0).calibration.max() == 1


def test_constant_channel_tolerates_a_change_of_one_percent():
    model = fit_detector("limits", make_column_rows(200, 200), margin=0).model
    assert (model.score(make_column_rows(201.9, 202.1), {}).total > 1).tolist() == [False, True]


def test_a_state_scores_only_when_it_is_new():
    model = fit_detector(
        "limits", make_column_rows(0, 5, np.nan), make_layout(1, {0: ChannelKind.STATE})
    ).model
    scores = model.score(make_column_rows(5, 3, np.nan), {})
    np.testing.assert_array_equal(scores.total, [0, 10, np.nan])
    assert scores.change[1, 0] == ChangeType.NEW_STATE


def test_all_missing_values_raise_degenerate_fit_error():
    with pytest.raises(DegenerateFitError, match="no monitored channel"):
        fit_detector("limits", make_column_rows(np.nan, np.nan))
