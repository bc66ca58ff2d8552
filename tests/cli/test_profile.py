from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

from midwatch.backtest import profile
from midwatch.backtest.archives import open_archive
from midwatch.cli.main import main
from midwatch.daemon.settings.schema import load_settings
from midwatch.engine.times import HOUR, MONTH


def write_archive(path, sources, channels="abc"):
    """Write hourly rows. `sources` maps each source name to its values."""
    tables = [
        pd.DataFrame(values, columns=list(channels))
        .assign(source=name, time=pd.date_range("2030-01-01", periods=len(values), freq="h"))
        .melt(["source", "time"], var_name="channel")
        for name, values in sources.items()
    ]
    pd.concat(tables).to_parquet(path)
    return path


def make_gaussian_rows(count=200):
    return np.random.default_rng(0).normal(size=(count, 3))


def make_two_regime_rows():
    return make_gaussian_rows() + 20 * (np.arange(200) // 10 % 2)[:, None]


def run_profile(*arguments):
    return CliRunner().invoke(main, ["profile", *map(str, arguments)])


def test_each_source_gets_statistics_a_detector_and_plots(tmp_path):
    sources = {
        r"$\oops$": make_two_regime_rows(),
        "smooth": make_gaussian_rows(),
        "tiny": make_gaussian_rows(5),
    }
    result = run_profile(
        write_archive(tmp_path / "a.parquet", sources), "--plots", tmp_path / "plots.svg"
    )
    assert result.exit_code == 0, result.output
    clustered, smooth = result.stdout.strip().split("\n\n")
    assert "cluster-lof" in clustered
    assert "separate clusters: silhouette 0.9" in clustered
    assert "200 at a step of 1h" in smooth
    assert "lstm-autoencoder" in smooth
    assert "tiny cannot be profiled" in result.stderr
    assert r"$\oops$: cluster-lof" in (tmp_path / "plots.svg").read_text()


@pytest.mark.parametrize(
    ("values", "channels", "expected"),
    [
        (make_gaussian_rows(), "abc", ["3 in common", "(p = 1,"]),
        (make_gaussian_rows() + 1, "cbz", ["2 in common", "(p < 0.005,"]),
        (make_two_regime_rows(), "xyz", ["none in common", "(p < 0.005,"]),
    ],
)
def test_two_missions_are_compared(tmp_path, values, channels, expected):
    first = write_archive(tmp_path / "a.parquet", {"one": make_gaussian_rows()})
    result = run_profile(
        first, write_archive(tmp_path / "b.parquet", {"two": values}, channels), "--no-plots"
    )
    comparison = result.stdout.split("one in a.parquet against two in b.parquet")[1]
    assert all(text in comparison for text in expected), comparison


def test_two_sources_of_one_archive_are_compared_and_drawn(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = write_archive(
        tmp_path / "a.parquet", {"one": make_gaussian_rows(), "two": make_two_regime_rows()}
    )
    result = run_profile(path, path, "--source", "two", "--second-source", "one")
    assert "two in a.parquet against one in a.parquet" in result.stdout
    assert Path("midwatch-profile.png").read_bytes().startswith(b"\x89PNG")


def test_long_archive_is_subsampled_and_its_month_of_change_is_found(tmp_path, monkeypatch):
    values = make_gaussian_rows(4 * 720)
    values[2 * 720 :] += 3
    archive = open_archive(write_archive(tmp_path / "a.parquet", {"one": values}))
    monkeypatch.setattr(profile, "MAX_SAMPLES", values.size // 4)
    source_profile = profile.profile_source(archive, "one", load_settings(None), "one")
    assert source_profile.gridded.layout.step == HOUR
    assert source_profile.gridded.rows.fresh.sum() == pytest.approx(values.size / 4, rel=0.2)
    assert (
        "gap-free runs" not in source_profile.profile.select_detector().reason
    )  # Subsampling made the gaps.
    worst = max(source_profile.drift, key=lambda drift: drift.energy.distance)
    assert (worst.start - archive.get_time_range("one")[0]) // MONTH == 2


def test_sparse_first_timestamps_do_not_set_the_step(tmp_path):
    table = pd.read_parquet(write_archive(tmp_path / "a.parquet", {"one": make_gaussian_rows()}))
    early = {"time": pd.date_range("2020-01-01", periods=100, freq="30D"), "value": 1.0}
    early = pd.DataFrame(early).assign(source="one", channel="frames")
    pd.concat([early, table]).to_parquet(tmp_path / "a.parquet")
    assert "at a step of 1h" in run_profile(tmp_path / "a.parquet", "--no-plots").stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--no-plots"], "too little data to profile"),
        (["--plots", "plots.docx"], "must end in"),
        (["--plots", "nowhere/plots.png"], "there is no directory"),
        (["--second-source", "one"], "needs ARCHIVE2"),
    ],
)
def test_invalid_arguments_name_the_cause(tmp_path, arguments, message):
    result = run_profile(
        write_archive(tmp_path / "a.parquet", {"one": make_gaussian_rows(20)}), *arguments
    )
    assert result.exit_code != 0
    assert message in result.stderr


def test_paper_preset_loads_with_the_papers_parameters():
    settings = load_settings(Path(__file__).parents[2] / "config" / "paper.yaml")
    assert (settings.auto_novelty, settings.threshold.method) == (False, "evt")
    assert settings.training.first_after == MONTH
    assert settings.threshold.calibration == "out-of-sample"
    assert (settings.training.refit_on_change, settings.training.reselect) == (False, False)
    options = settings.get_detector_options("lstm-autoencoder")
    assert (options.optimiser, options.score) == ("adam", "raw-mean-square")
    assert not settings.get_detector_options("cluster-lof").relations


def test_a_sources_entry_applies_to_its_profile(tmp_path):
    archive = open_archive(write_archive(tmp_path / "a.parquet", {"K7": make_gaussian_rows()}))
    (config := tmp_path / "a.yaml").write_text("sources: {K7: {channels: {a: {role: excluded}}}}")
    assert (
        profile.profile_source(archive, "K7", load_settings(config), "").profiled_channel_count == 2
    )
