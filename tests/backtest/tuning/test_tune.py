import json
import time

import pytest

from midwatch.backtest.archives import ReadOptions, open_archive
from midwatch.backtest.labels import read_labels
from midwatch.backtest.plan import EvaluationPlan, PlanOptions
from midwatch.backtest.pool import DeadlineExceededError, WorkerPool
from midwatch.backtest.tuning.search import SearchBudget, SettingsSearch
from midwatch.backtest.tuning.space import SearchSpace
from midwatch.backtest.tuning.trials import TrialRunner
from midwatch.backtest.variants import format_settings_yaml
from midwatch.daemon.settings.schema import load_settings
from midwatch.engine.settings.schema import EngineSettings
from support.labelled_archive import EXCURSIONS, run_command, run_evaluate, write_labelled_archive


def run_tune(directory, *arguments):
    result = run_command(
        "tune", *arguments, "-o", directory / "tuned.yaml", "--json", directory / "tuned.json"
    )
    return json.loads((directory / "tuned.json").read_text()), result.stderr


@pytest.fixture
def config_arguments(tmp_path):
    (path := tmp_path / "site.yaml").write_text("detector: limits\nmqtt: {port: 2883}\n")
    return "--config", path, "--detector", "limits"


def test_tuning_resumes_ignores_later_part_and_writes_reported_settings(
    archive_arguments, config_arguments, tmp_path
):
    first, _ = run_tune(tmp_path, *archive_arguments, *config_arguments, "--trials", "2")
    assert first["trials"] == 2
    assert (first["later"]["present"]["caught"], first["later"]["present"]["false"]) == (2, 1)
    assert (first["later"]["tuned"]["caught"], first["later"]["tuned"]["false"]) == (2, 0)
    assert load_settings(tmp_path / "tuned.yaml").mqtt.port == 2883
    summary = run_evaluate(
        tmp_path, *archive_arguments, "-c", tmp_path / "tuned.yaml", "--from", "60%"
    )
    assert summary["rows"]["limits"]["figures"] == first["later"]["tuned"]

    # The search space has five margins, of which two have been tried.
    resumed, log = run_tune(tmp_path, *archive_arguments, *config_arguments)
    assert (resumed["trials"], log.count("F0.5")) == (5, 3)

    # If the search used these later labels, it would keep the threshold low.
    relabelled = [(*row[:4], "anomaly") if row[1] == 17 else row for row in EXCURSIONS]
    other = write_labelled_archive(tmp_path / "other", relabelled)
    result, _ = run_tune(tmp_path / "other", *other, *config_arguments, "--trials", "2")
    assert result["changes"] == first["changes"]
    assert result["later"]["tuned"]["f05"] < result["later"]["present"]["f05"]

    output = ("-o", tmp_path / "tuned.yaml")
    rejected = run_command(
        "tune", *archive_arguments, *config_arguments, *output, "--report-from", "70%", exit_code=1
    )
    assert "--study" in rejected.output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--budget", "1ms"], "raise --budget"), (["--report-from", "5%"], "no anomaly to tune on")],
)
def test_search_that_cannot_start_reports_cause(
    archive_arguments, config_arguments, tmp_path, arguments, message
):
    output = tmp_path / "tuned.yaml"
    assert (
        message
        in run_command(
            "tune", *archive_arguments, *config_arguments, "-o", output, *arguments, exit_code=1
        ).output
    )
    assert not output.exists()


def test_file_that_is_not_a_study_is_not_modified(archive_arguments, config_arguments, tmp_path):
    (notes := tmp_path / "notes.txt").write_text("Shift notes\n" * 100)
    result = run_command(
        "tune",
        *archive_arguments,
        *config_arguments,
        "-o",
        tmp_path / "out",
        "--study",
        notes,
        exit_code=1,
    )
    assert "cannot store the study" in result.output
    assert notes.read_text() == "Shift notes\n" * 100


def test_written_settings_round_trip(tmp_path):
    (tmp_path / "site.yaml").write_text(
        "state_dir: state\ngroup_within: 90m\ntime: {step: 1234s, reorder_within: 1500ms}\n"
        "subscriptions: [{topic: 'tm/#'}]\n"
        "channels: {'*_t': {unit: °C}, v: {limits: {mode_channel: m, modes: {OFF: {low: 1e-9}}}}}",
        "utf-8",
    )
    settings = load_settings(tmp_path / "site.yaml")
    (tmp_path / "elsewhere").mkdir()
    (copy := tmp_path / "elsewhere" / "tuned.yaml").write_text(
        format_settings_yaml(settings), "utf-8"
    )
    assert load_settings(copy).model_dump() == settings.model_dump()
    assert "group_within: 1.5h" in copy.read_text("utf-8")


class ZscoreTimeoutRunner(TrialRunner):
    """Replays in this process, and reports an immediate timeout for `zscore`."""

    def run(self, candidates, *, full_replay, deadline=None):
        if any(settings.detector == "zscore" for settings in candidates):
            raise DeadlineExceededError
        return super().run(candidates, full_replay=full_replay)


def test_timed_out_detector_is_retried_only_with_larger_budget(archive_arguments, tmp_path):
    archive = open_archive(archive_arguments[0], ReadOptions(source=("K7",)))
    plan = EvaluationPlan(
        archive, read_labels(archive_arguments[2], archive.options, archive), PlanOptions()
    )
    base = EngineSettings(detector="limits")
    space = SearchSpace(base, ["zscore", "limits"])

    def run_search(budget):
        search = SettingsSearch(
            ZscoreTimeoutRunner(plan, "60%", WorkerPool(1)), base, space, budget, tmp_path / "study"
        )
        outcomes = []
        search.on_trial = lambda outcome: outcomes.append(
            (outcome.overrides["detector"], outcome.failure_reason)
        )
        search.run(time.time())
        return outcomes

    outcomes = run_search(SearchBudget(1000, max_trials=4, parallel_trials=1))
    limits = ("limits", None)
    assert outcomes == [limits, ("zscore", "too slow for this budget"), limits, limits]
    assert run_search(SearchBudget(1000, max_trials=5, parallel_trials=1)) == [limits]
    assert run_search(SearchBudget(2000, max_trials=5, parallel_trials=1)) == [
        ("zscore", "too slow for this budget")
    ]
