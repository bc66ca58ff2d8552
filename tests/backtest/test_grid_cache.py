"""The rows of an evaluation share one gridding of the archive."""

import shutil
from collections import Counter

import numpy as np
import pytest

from midwatch.backtest.grid_cache import GridCache
from midwatch.engine.settings.schema import EngineSettings
from midwatch.engine.telemetry import cached_grid
from midwatch.engine.telemetry import grid as grid_module
from midwatch.engine.telemetry.channels import Channels, ChannelTable
from midwatch.engine.telemetry.grid import Grid, GridState
from midwatch.engine.times import SECOND
from support.labelled_archive import run_evaluate
from support.source_driver import make_samples

SETTINGS = EngineSettings(channels={"count": {"kind": "counter"}, "command": {"kind": "command"}})


@pytest.fixture
def gridded_counts(monkeypatch):
    """The number of samples that each call of the grid's kernel added."""
    counts, fill_cells = [], grid_module._fill_cells

    def count_samples(*arguments):
        result = fill_cells(*arguments)
        counts.append(result[0] - arguments[3])
        return result

    monkeypatch.setattr(grid_module, "_fill_cells", count_samples)
    return counts


def make_irregular_samples(seed):
    """Return samples with gaps, late arrivals, and a channel that starts late."""
    random = np.random.default_rng(seed)
    seconds = np.cumsum(random.choice([0, 3, 25, 2000], 600, p=[0.3, 0.4, 0.28, 0.02]))
    seconds -= 40 * (random.random(600) < 0.05)
    names = np.append(
        random.choice(["volts", "count", "command"], 300), random.choice(["volts", "amps"], 300)
    )
    values = random.integers(0, 9, 600).tolist()
    return make_samples(*zip(seconds.tolist(), names.tolist(), values, strict=True))


def trace_grid(create_grid, samples, seed):
    """Return the rows, and what the pipeline can read, at each of some random deadlines."""
    random, channels = np.random.default_rng(seed), Channels(SETTINGS, ChannelTable())
    grid, rows, stops = create_grid(channels, state := GridState()), [], []
    grid.reset(10 * SECOND)
    for block in (samples[:250], samples[250:]):
        batch = channels.encode(block, outcomes=Counter())
        while len(batch):
            until = int(batch.time[0]) + int(random.integers(-30, 900)) * SECOND
            is_due = False
            while len(batch) and not is_due:
                index, part, is_due = grid.add_samples(batch, 0, until)
                rows.append(part)
                batch = batch[index:]
            gaps = state.columns[list(grid_module.GAP_FIELDS)][: grid.width].tolist()
            position = (len(batch), sum(map(len, rows)), grid.open_cell_start, grid.origin)
            stops.append((position, grid.newest_timestamp, grid.width, gaps))
            if (choice := random.random()) < 0.2:
                grid.reset_gap_counts()
            elif choice < 0.25:
                rows.append(grid.close())
                grid.reset(int(random.choice([10, 30])) * SECOND)
    fields = ("time", "values", "fresh", "after_gap")
    parts = [*rows, grid.close()]
    return stops, [[row for part in parts for row in getattr(part, name)] for name in fields]


@pytest.mark.parametrize("seed", range(4))
def test_cached_grid_equals_the_grid_at_any_deadlines(seed, monkeypatch):
    monkeypatch.setattr(grid_module, "_MAX_VALUES_PER_CALL", 200)
    samples, cache = make_irregular_samples(seed), GridCache()
    for deadline_seed in range(3):
        np.testing.assert_equal(
            trace_grid(cache.get_grid_factory(), samples, deadline_seed),
            trace_grid(Grid, samples, deadline_seed),
        )


def test_a_batch_with_one_other_value_misses_the_cache():
    cache = GridCache()
    for value in (1, 2):
        channels = Channels(SETTINGS, ChannelTable())
        grid = cache.get_grid_factory()(channels, GridState())
        grid.reset(10 * SECOND)
        batch = channels.encode(
            make_samples((0, "volts", value), (10, "volts", 0)), outcomes=Counter()
        )
        assert grid.add_samples(batch, 0).rows.values.tolist() == [[value]]


def test_nothing_is_stored_on_a_full_disk_and_the_files_are_deleted(monkeypatch):
    cache = GridCache()
    directory, usage = cache._directory, shutil.disk_usage(cache._directory)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=usage.free // 2))
    trace_grid(cache.get_grid_factory(), make_irregular_samples(0), 0)
    assert {path.suffix for path in directory.iterdir()} == {".lock"}
    del cache
    assert not directory.exists()


def test_five_detectors_grid_no_more_samples_than_one(
    archive_arguments, tmp_path, gridded_counts, monkeypatch
):
    monkeypatch.setattr(cached_grid, "_MIN_CACHED_SAMPLES", 0)  # The archive is small.

    def count_gridded_samples(*specs):
        gridded_counts.clear()
        options = ("--source=K7", "--split=30%", "--threshold-replays=0", "--jobs=1")
        detectors = [f"--detector={spec}" for spec in specs]
        run_evaluate(tmp_path, archive_arguments[0], *options, *detectors)
        return sum(gridded_counts)

    others = ("novelty", "zscore", "limits:margin=1", "limits:threshold.scale=2")
    assert count_gridded_samples("limits", *others) == count_gridded_samples("limits") > 0
