"""The invariants that every detector in the registry must satisfy."""

import io
import subprocess
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytest

from midwatch.detectors.options import Search
from midwatch.detectors.protocol import ChannelKind, DegenerateFitError
from midwatch.detectors.registry import DETECTORS, get_detector, get_online_detector
from support.detector_streams import (
    FAST_OPTIONS,
    fit_detector,
    generate_orbit,
    make_layout,
    make_rows,
    score_in_blocks,
)

TRAINING, LENGTH = 1200, 1900
FAULT, FAULTY = slice(1600, 1680), 2

# An invalid operation or overflow that is not explicitly suppressed is an error.
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def generate_telemetry(columns=4):
    values = generate_orbit(LENGTH, columns)
    values[FAULT, FAULTY] += 30
    return values


@dataclass
class Case:
    name: str
    rows: Any
    fit: Any
    scores: Any

    @staticmethod
    def from_values(name, values, layout=None, gaps=()):
        """Train on the start of a stream, then score all of it."""
        rows = make_rows(values, gaps)
        fit = fit_detector(name, rows[:TRAINING], layout, **FAST_OPTIONS.get(name, {}))
        return Case(name, rows, fit, fit.model.score(rows, {}))

    @property
    def floor(self):
        return get_detector(self.name).FLOOR

    def assert_detects_only_the_fault(self):
        total = self.scores.total
        assert not np.isinf(total).any()
        assert not (total < 0).any()
        assert np.isfinite(self.scores.channels).all()
        assert np.nanmax(total[TRAINING : FAULT.start]) < self.floor < np.nanmax(total[FAULT])
        assert self.scores.channels[FAULT][np.nanargmax(total[FAULT])].argmax() == FAULTY


def assert_scores_match(scores, expected, floor, tolerance=1e-4):
    np.testing.assert_allclose(scores.total, expected.total, tolerance, tolerance * floor)
    significant = expected.total > floor / 5
    np.testing.assert_allclose(
        scores.channels[significant], expected.channels[significant], 1e-3, 1e-3 * floor
    )


def round_trip_arrays(arrays):
    file = io.BytesIO()
    np.savez(file, allow_pickle=False, **arrays)
    file.seek(0)
    return dict(np.load(file, allow_pickle=False))


@pytest.fixture(scope="module", params=DETECTORS)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def clean(name):
    return Case.from_values(name, generate_telemetry())


@pytest.fixture(scope="module")
def incomplete(name):
    """A case with gaps, isolated missing values, a channel dropout and all-NaN rows."""
    values = generate_telemetry()
    values[np.random.default_rng(1).random(values.shape) < 0.002] = np.nan
    values[300:400, 0] = values[1300:1400, 1] = values[1750:1755] = np.nan
    return Case.from_values(name, values, gaps=(500, 1250, 1800, 1803))


def test_fault_is_detected_and_its_channel_ranks_first(clean):
    clean.assert_detects_only_the_fault()


def test_a_faulty_value_is_outside_its_expected_band(clean):
    if clean.scores.expected_low is None:
        pytest.skip("this detector gives no band")
    row = FAULT.start + np.argmax(clean.scores.total[FAULT] > clean.floor)
    low, high = clean.scores.expected_low[row, FAULTY], clean.scores.expected_high[row, FAULTY]
    assert low <= high < clean.rows.values[row, FAULTY]
    assert (low + high) / 2 == pytest.approx(generate_orbit(LENGTH)[row, FAULTY], abs=10)


def test_calibration_is_on_the_scale_of_later_scores(clean):
    assert clean.fit.calibration.shape == (TRAINING,)
    later = np.nanmax(clean.scores.total[TRAINING : FAULT.start])
    assert later / 3 <= np.nanmax(clean.fit.calibration) < 1.5 * clean.floor


def test_later_rows_do_not_change_a_score(incomplete):
    for cut in (TRAINING + 1, FAULT.start + 3):
        values = incomplete.rows.values.copy()
        values[cut:] = -50 * values[cut:]
        other = make_rows(values, np.flatnonzero(incomplete.rows.after_gap))
        total = incomplete.fit.model.score(other, {}).total
        np.testing.assert_allclose(total[:cut], incomplete.scores.total[:cut], 1e-6)
        assert not np.allclose(total[cut:], incomplete.scores.total[cut:], equal_nan=True)


@pytest.mark.parametrize("size", [1, 7, 500])
def test_block_size_does_not_change_scores(incomplete, size):
    scores = score_in_blocks(incomplete.fit.model, incomplete.rows, range(size, LENGTH, size))
    assert_scores_match(scores, incomplete.scores, incomplete.floor)


def test_empty_blocks_change_nothing(incomplete):
    scores = score_in_blocks(incomplete.fit.model, incomplete.rows, [0, 900, 900, LENGTH])
    assert_scores_match(scores, incomplete.scores, incomplete.floor)


def test_model_and_state_survive_storage_without_pickle(incomplete):
    module = get_detector(incomplete.name)
    options = module.OPTIONS(**FAST_OPTIONS.get(incomplete.name, {}))
    model = module.load(round_trip_arrays(incomplete.fit.model.save()), make_layout(4), options)
    scores = score_in_blocks(model, incomplete.rows, [5, 1301, FAULT.start + 2], round_trip_arrays)
    assert_scores_match(scores, incomplete.scores, incomplete.floor)


def test_scoring_changes_neither_the_model_nor_the_rows(clean):
    before, rows = round_trip_arrays(clean.fit.model.save()), make_rows(generate_telemetry())
    clean.fit.model.score(rows, {})
    np.testing.assert_equal(clean.fit.model.save(), before)
    np.testing.assert_array_equal(rows.values, generate_telemetry())


def test_fitting_again_gives_the_same_model(clean):
    np.testing.assert_array_equal(
        Case.from_values(clean.name, generate_telemetry()).scores.total, clean.scores.total
    )


def test_no_window_spans_a_gap(clean):
    """A fault that ends just before a gap does not affect the scores after it."""
    total = clean.fit.model.score(make_rows(generate_telemetry(), [FAULT.stop]), {}).total
    assert np.nanmax(total[FAULT.stop :]) < clean.floor


def test_missing_values_neither_alarm_nor_hide_a_fault(incomplete):
    incomplete.assert_detects_only_the_fault()
    assert not incomplete.scores.channels[1320:1400, 1].any()
    assert not (incomplete.scores.total[1750:1755] > 0).any()


def test_constant_and_absent_channels_neither_alarm_nor_hide_a_fault(name):
    values = generate_telemetry(7)
    values[:, 4:] = 0, 0.1, np.nan
    Case.from_values(name, values).assert_detects_only_the_fault()


def test_change_in_a_constant_channel_is_detected(name):
    values = generate_orbit(LENGTH)
    values[:, FAULTY] = 5
    values[FAULT, FAULTY] = 9
    Case.from_values(name, values).assert_detects_only_the_fault()


def test_offsets_and_units_do_not_matter(clean):
    values = generate_telemetry() * [1, 1e-9, 1, 1e12] + [1e9, 0, -1e10, 0]
    transformed = Case.from_values(clean.name, values)
    transformed.assert_detects_only_the_fault()
    peaks = [np.nanmax(case.scores.total[FAULT]) for case in (transformed, clean)]
    assert peaks[0] == pytest.approx(peaks[1], rel=0.1)


def test_extreme_value_scores_finitely_and_the_detector_recovers(clean):
    values = generate_orbit(3000)
    values[TRAINING + 50 : TRAINING + 54, FAULTY] = 1.7e308, -1.7e308, 1e30, 1e30
    values[2900:, FAULTY] += 30
    total = clean.fit.model.score(make_rows(values), {}).total
    assert not np.isinf(total).any()
    assert total[2500:2900].max() < clean.floor < total[2900:].max()


def test_inputs_are_never_scored(name):
    values = generate_telemetry(6)
    values[:, 5] = np.arange(LENGTH) % 97 == 0
    values[1800:, 4] += 100
    case = Case.from_values(name, values, make_layout(6, {5: ChannelKind.COMMAND}, inputs=[4, 5]))
    case.assert_detects_only_the_fault()
    assert not case.scores.channels[:, 4:].any()


def test_unseen_state_code_between_known_codes_is_detected(name):
    values = generate_orbit(LENGTH)
    values[:, FAULTY] = 2 * (np.arange(LENGTH) % 24 < 12)
    values[FAULT, FAULTY] = 1
    Case.from_values(
        name, values, make_layout(4, {FAULTY: ChannelKind.STATE})
    ).assert_detects_only_the_fault()


@pytest.mark.parametrize(
    "values",
    [
        generate_orbit(0),
        generate_orbit(1),
        generate_orbit(20),
        np.full((300, 4), np.nan),
        np.ones((300, 4)),
    ],
    ids=["no rows", "one row", "a few rows", "all missing", "all constant"],
)
def test_degenerate_training_data_gives_an_error_or_a_working_model(name, values):
    try:
        model = fit_detector(name, make_rows(values), **FAST_OPTIONS.get(name, {})).model
    except DegenerateFitError as error:
        reason = str(error)
    else:
        assert not np.isinf(model.score(make_rows(generate_orbit(300)), {}).total).any()
        return
    assert len(reason.split()) > 3


def test_online_interface_is_available_only_for_online_detectors(clean):
    if not DETECTORS[clean.name].online:
        with pytest.raises(ValueError, match="not an online detector"):
            get_online_detector(clean.name)
        return
    module, state = get_online_detector(clean.name), {}
    assert not len(module.get_warm_columns(state))
    module.load({}, make_layout(4), module.OPTIONS()).score(clean.rows, state)
    assert module.get_warm_columns(state).tolist() == [True] * 4


def test_every_value_that_tuning_may_try_is_valid(name):
    options = get_detector(name).OPTIONS
    for key, field in options.model_fields.items():
        for search in (mark for mark in field.metadata if isinstance(mark, Search)):
            for choice in search.choices:
                assert getattr(options(**{key: choice}), key) == choice


def test_reading_options_imports_nothing_heavy():
    script = (
        "import sys\n"
        "from midwatch.detectors.registry import DETECTORS, get_detector\n"
        "for name in DETECTORS:\n"
        "    get_detector(name).OPTIONS()\n"
        "    heavy = {'torch', 'sklearn', 'numba', 'scipy', 'pandas'} & set(sys.modules)\n"
        "    assert not heavy, f'{name} imports {heavy}'\n"
    )
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
