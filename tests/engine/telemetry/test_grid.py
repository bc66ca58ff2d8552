import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from midwatch.engine.settings.schema import EngineSettings
from midwatch.engine.telemetry.regrid import exclude_intervals, regrid_samples
from midwatch.engine.times import SECOND
from support.source_driver import (
    HOUR,
    SourceDriver,
    make_samples,
    make_table,
    to_iso_time,
    to_timestamp,
)


def regrid_block(block, **settings):
    return regrid_samples([block], EngineSettings.model_validate(settings))


def compute_naive_cells(seconds, values, step):
    """Return each cell's sample that deviates most without repeating a row. No cell is empty."""
    cells = {}
    for second, value in zip(seconds, values, strict=True):
        cells.setdefault((second - seconds[0] + step // 2) // step, []).append(value)
    previous, extremes = values[0], []
    for cell in cells.values():
        extreme = max(reversed(cell), key=lambda value: abs(value - previous))
        if extremes and abs(extreme - extremes[-1]) < (max(cell) - min(cell)) / 4:
            extreme = min(cell) if extreme == max(cell) else max(cell)
        extremes.append(extreme)
        previous = cell[-1]
    return extremes


@given(st.lists(st.tuples(st.integers(1, 10), st.integers(-9, 9)), min_size=1, max_size=80))
def test_cells_match_a_naive_grid(steps):
    seconds, values = np.cumsum([gap for gap, _ in steps]), [value for _, value in steps]
    rows = regrid_block(make_table(seconds, a=values), time={"step": "10s"}).rows
    assert rows.values[:, 0].tolist() == compute_naive_cells(seconds.tolist(), values, 10)


def test_a_one_second_excursion_survives_its_cell():
    seconds = np.arange(100)
    rows = regrid_block(make_table(seconds, volts=np.where(seconds == 47, 3, 28))).rows
    assert rows.values[:, 0].tolist().count(3) == 1


@pytest.mark.parametrize("stuck_value", [0, 1])
@pytest.mark.parametrize("kind", ["number", "state"])
def test_a_toggle_faster_than_the_grid_alarms_when_it_sticks(kind, stuck_value):
    seconds = np.arange(13 * HOUR)
    driver = SourceDriver(detector="novelty", channels={"toggle": {"kind": kind}})
    toggle = np.where(seconds < 12 * HOUR, seconds % 2, stuck_value)
    messages = driver.feed_samples(make_table(seconds, toggle=toggle))
    assert len({message.episode_id for message in messages}) == 1
    assert to_iso_time(12 * HOUR) <= messages[0].detected_at < to_iso_time(12 * HOUR + 600)


@pytest.mark.parametrize(("gap", "step"), [(0.1, 10), (18, 18), (59.4, 60), (3 * HOUR, 3 * HOUR)])
def test_the_step_is_that_of_the_fastest_channel(gap, step):
    index = np.arange(200)
    block = make_table(index * gap, slow=np.where(index % 7, np.nan, 1), fast=1)
    assert regrid_block(block).layout.step == step * SECOND


def test_jitter_leaves_one_sample_per_cell():
    seconds = np.arange(500) * 60 + np.random.default_rng(0).uniform(-1, 1, 500)
    assert regrid_block(make_table(seconds, a=np.arange(500))).rows.values[:, 0].tolist() == list(
        range(500)
    )


def test_a_value_is_forward_filled_for_a_few_sampling_intervals():
    index = np.arange(200)
    slow = np.where((index % 10 == 0) & (index <= 100), index, np.nan)
    rows = regrid_block(make_table(index * 10, fast=1, slow=slow)).rows
    assert rows.values[[19, 140], 1].tolist() == [10, 100]
    assert (rows.fresh[20, 1], rows.fresh[21, 1]) == (True, False)
    assert np.isnan(rows.values[141:, 1]).all()


def test_an_on_change_state_is_forward_filled_in_contact_but_not_across_a_loss_of_signal():
    seconds = [*range(0, 5000, 10), *range(9000, 9100, 10)]
    rows = regrid_block(
        make_samples((0, "mode", "SAFE"), *((second, "volts", 28.0) for second in seconds))
    ).rows
    assert np.flatnonzero(rows.after_gap).tolist() == [0, 500]
    assert np.isnan(rows.values[:, 0]).tolist() == [False] * 500 + [True] * 10


def test_a_configured_counter_becomes_its_rate_and_wraparound_is_ignored():
    index = np.arange(100)
    block = make_table(index * 10, frames=index * 7 % 256)
    rows = regrid_block(block, channels={"frames": {"kind": "counter"}}).rows
    assert set(rows.values[1:, 0]) == {7}


def test_a_command_marks_only_its_own_cell():
    index = np.arange(50)
    block = make_table(index * 10, volts=28, fire=np.where(index % 20 == 5, 1, np.nan))
    gridded = regrid_block(block, channels={"fire": {"kind": "command"}})
    assert np.flatnonzero(gridded.rows.values[:, 1] == 1).tolist() == [5, 25, 45]
    assert gridded.layout.monitored.tolist() == [True, False]


def test_the_row_after_an_excluded_interval_is_flagged_after_gap():
    rows = regrid_block(make_table(np.arange(30) * 10, a=np.arange(30))).rows
    remaining = exclude_intervals(rows, [(to_timestamp(100), to_timestamp(120))], 10 * SECOND)
    assert remaining.values[remaining.after_gap, 0].tolist() == [0, 13]


def test_the_last_cell_closes_by_the_wall_clock():
    seconds = np.arange(0, 30 * HOUR, 60)
    driver = SourceDriver(detector="limits")
    driver.feed_samples(make_table(seconds, volts=np.sin(seconds)))
    assert not driver.send((30 * HOUR, "volts", 50.0)) + driver.advance_wall_clock(1)
    assert [message.detected_at for message in driver.advance_wall_clock(1.5)] == [
        to_iso_time(30 * HOUR)
    ]


def test_regridding_memory_scales_with_cells_and_not_with_samples():
    names = dict.fromkeys(map(str, range(100)), 1.0)
    blocks = [make_table(np.arange(start, start + 200), **names) for start in range(0, 20_000, 200)]
    regrid_samples(blocks[:1], EngineSettings())
    tracemalloc.start()
    rows = regrid_samples(blocks, EngineSettings()).rows
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 10 * rows.values.nbytes
