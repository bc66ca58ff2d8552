"""`midwatch tune`: searches settings on the earlier part, and reports on the later part."""

import json
import time
from pathlib import Path
from typing import Any

import click

from midwatch.cli.backtesting import (
    INPUT,
    OUTPUT,
    check_outputs,
    load_plan,
    parse_duration_option,
    plan_options,
    pool_options,
    print_note,
    print_table,
)
from midwatch.cli.options import archive_options, config_option
from midwatch.cli.progress import progress_bar
from midwatch.detectors.registry import DETECTOR_NAMES
from midwatch.engine.errors import InputError
from midwatch.engine.times import SECOND
lazy from midwatch.backtest.archives import ReadOptions
lazy from midwatch.backtest.plan import PlanOptions
lazy from midwatch.backtest.pool import WorkerPool
lazy from midwatch.backtest.summary import FORMAT_VERSION, compute_metrics
lazy from midwatch.backtest.tables import build_metrics_table
lazy from midwatch.backtest.tuning.search import (
    SearchBudget,
    SettingsSearch,
    TrialOutcome,
    TuningResult,
)
lazy from midwatch.backtest.tuning.space import SearchSpace
lazy from midwatch.backtest.tuning.trials import TrialRunner
lazy from midwatch.backtest.variants import apply_overrides, format_settings_yaml
lazy from midwatch.daemon.settings.schema import load_settings


@click.command()
@click.argument("path", metavar="ARCHIVE", type=INPUT)
@click.option(
    "--output",
    "-o",
    type=OUTPUT,
    default="tuned.yaml",
    show_default=True,
    help="The settings file to write.",
)
@click.option("--json", "json_path", type=OUTPUT, help="Write the figures here.")
@config_option
@click.option(
    "--detector",
    "detectors",
    multiple=True,
    type=click.Choice(DETECTOR_NAMES, case_sensitive=False),
    help="Search only this one. May be repeated. [default: all]",
)
@click.option(
    "--budget",
    default="10m",
    show_default=True,
    metavar="DURATION",
    callback=parse_duration_option,
    help="The time to spend.",
)
@click.option("--trials", type=click.IntRange(1), help="Stop at this many, earlier runs included.")
@click.option(
    "--at-once",
    "parallel_trials",
    type=click.IntRange(1, 1024),
    default=2,
    show_default=True,
    help="Trials to run in parallel.",
)
@click.option(
    "--report-from",
    default="60%",
    show_default=True,
    metavar="WHEN",
    help="Where the later part starts: a time, or a percentage of the scored interval.",
)
@click.option("--study", type=OUTPUT, help="Where progress is kept. [default: OUTPUT.study]")
@plan_options
@pool_options
@archive_options
def command(
    path: Path,
    output: Path,
    json_path: Path | None,
    config: Path | None,
    detectors: tuple[str, ...],
    budget: int,
    trials: int | None,
    parallel_trials: int,
    report_from: str,
    study: Path | None,
    labels: Path | None,
    jobs: int | None,
    cluster: str | None,
    read_options: ReadOptions,
    **plan_arguments: Any,
) -> None:
    """Search detectors, their options and the threshold for the best event-wise F0.5.

    Run it again to resume the search.
    """
    start_time = time.time()
    study = study or output.with_name(f"{output.name}.study")
    check_outputs([output, json_path, study], [path, labels, config])
    base = load_settings(config)
    plan = load_plan(path, read_options, labels, PlanOptions(**plan_arguments))
    if not plan.labelled:
        raise InputError("tuning needs known events: give --labels")
    space = SearchSpace(base, detectors or DETECTOR_NAMES)
    with WorkerPool(jobs, cluster) as pool, progress_bar("Trying") as pool.on_progress:
        search_budget = SearchBudget(budget / SECOND, trials, parallel_trials)
        search = SettingsSearch(
            TrialRunner(plan, report_from, pool), base, space, search_budget, study
        )
        search.on_trial = _print_trial
        if search.finished_trials:
            print_note(f"Resuming from {study}. Trials so far: {len(search.finished_trials)}")
        result = search.run(start_time)
    output.write_text(
        format_settings_yaml(apply_overrides(base, result.overrides, "the result")), "utf-8"
    )
    _report_result(result, json_path)
    click.echo(f"Wrote {output}.")


def _print_trial(trial: TrialOutcome) -> None:
    parts = trial.overrides.get("detectors", {}).values()
    options = "".join(f" {key}={value}" for part in parts for key, value in part.items())
    outcome = trial.failure_reason or (
        f"estimated F0.5 {trial.f05:.3f} at {trial.scale:g} times the threshold"
    )
    print_note(f"{trial.overrides['detector']}{options}: {outcome}")


def _report_result(result: TuningResult, json_path: Path | None) -> None:
    earlier = {
        "present": compute_metrics(result.current.earlier),
        "tuned": compute_metrics(result.best.earlier),
    }
    later = {
        "present": compute_metrics(result.current.later),
        "tuned": compute_metrics(result.best.later),
    }
    if json_path:
        data = {
            "version": FORMAT_VERSION,
            "trials": result.trial_count,
            "changes": result.overrides,
            "earlier": earlier,
            "later": later,
        }
        json_path.write_text(json.dumps(data, indent=2) + "\n", "utf-8")
    print_table(build_metrics_table("The earlier part, tuned on", earlier))
    print_table(build_metrics_table("The later part, never seen", later))
    description = (
        json.dumps(result.overrides) if result.overrides else "nothing beat the present settings"
    )
    click.echo(f"\nTrials: {result.trial_count}. Result: {description}.")
    if not result.best.later.event_count:
        click.echo("The later part has no anomalies to confirm this by: try another --report-from.")
    elif result.best.later.f05 < result.current.later.f05:
        click.echo("The gain did not hold on the later part, so the present settings are safer.")
