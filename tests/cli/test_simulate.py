import numpy as np
import pytest
from click.testing import CliRunner

from midwatch.backtest.archives import open_archive
from midwatch.backtest.labels import read_labels
from midwatch.backtest.simulator import Mission, Simulation
from midwatch.cli.main import main
from midwatch.engine.telemetry.samples import Samples


def run_simulate(directory, options=""):
    return CliRunner().invoke(main, ["simulate", str(directory), *options.split()])


def test_the_written_set_reads_back_as_what_was_simulated(tmp_path):
    result = run_simulate(
        tmp_path, "--days 20 --sources 2 --faults-per-month 9 --manoeuvres-per-month 2"
    )
    assert result.exit_code == 0, result.output
    second = Simulation(Mission(seed=1, days=20, faults_per_month=9, manoeuvres_per_month=2))
    archive = open_archive(tmp_path)
    actual, expected = (
        Samples.from_blocks(list(blocks))
        for blocks in (archive.read_blocks("sim-2"), second.generate_blocks())
    )
    for name in ("bus_volts", "frame_count"):
        values = [
            samples.value[samples.channel == list(samples.names).index(name)]
            for samples in (actual, expected)
        ]
        assert np.array_equal(*values)
    events = read_labels(tmp_path, archive=archive).events
    intervals = {
        category: [
            (event.start, event.end)
            for event in events
            if (event.source, event.category) == ("sim-2", category)
        ]
        for category in ("anomaly", "rare_event")
    }
    assert intervals["anomaly"] == [(fault.start, fault.end) for fault in second.faults] != []
    assert intervals["rare_event"] == second.manoeuvres != []


def test_existing_data_set_is_not_overwritten_without_force(tmp_path):
    (tmp_path / "labels.csv").write_text("mine")
    assert "--force" in run_simulate(tmp_path, "--days 1").output
    assert (tmp_path / "labels.csv").read_text() == "mine"
    assert run_simulate(tmp_path, "--days 1 --force").exit_code == 0


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--step 60", "not a duration"),
        ("--fault glitch", "spike, step"),
        ("--days inf", "days must"),
        ("--channels 5", "from 10"),
    ],
)
def test_a_wrong_option_is_named_and_nothing_is_written(tmp_path, options, cause):
    result = run_simulate(tmp_path / "set", options)
    assert result.exit_code != 0
    assert cause in result.output
    assert not (tmp_path / "set").exists()
