"""`midwatch evaluate`: compares detectors on an archive."""

from pathlib import Path
from typing import Any

import click
lazy import msgspec

from midwatch.cli.backtesting import (
    INPUT,
    OUTPUT,
    check_outputs,
    load_plan,
    plan_options,
    pool_options,
    print_note,
    print_table,
)
from midwatch.cli.options import archive_options, config_option
from midwatch.cli.progress import progress_bar
from midwatch.cli.terminal import escape_unprintable
lazy from midwatch.backtest.archives import ReadOptions
lazy from midwatch.backtest.evaluation import evaluate_variants, replay_next_thresholds
lazy from midwatch.backtest.plan import PlanOptions
lazy from midwatch.backtest.pool import WorkerPool
lazy from midwatch.backtest.report.page import render_report
lazy from midwatch.backtest.summary import build_summary
lazy from midwatch.backtest.summary_schema import Summary
lazy from midwatch.backtest.tables import (
    build_advisory_tables,
    build_esa_tables,
    build_overview_table,
    build_review_table,
    build_threshold_tables,
    format_verdict,
)
lazy from midwatch.backtest.variants import build_variants
lazy from midwatch.daemon.settings.schema import load_settings


@click.command()
@click.argument("path", metavar="ARCHIVE", type=INPUT)
@click.option("--report", type=OUTPUT, help="Write an HTML report here.")
@click.option("--json", "json_path", type=OUTPUT, help="Write every figure and episode here.")
@config_option
@click.option(
    "--detector",
    "detectors",
    multiple=True,
    metavar="NAME[:KEY=VALUE,...]",
    help="A row of the comparison, such as limits:margin=1. May be repeated.",
)
@click.option(
    "--variant",
    "variant_paths",
    multiple=True,
    type=INPUT,
    help="A row from a settings file, overriding --config. May be repeated.",
)
@click.option("--no-baseline", is_flag=True, help="Do not add `limits` as a row.")
@click.option(
    "--threshold-replays",
    type=click.IntRange(0, 10),
    default=2,
    show_default=True,
    help="The most extra replays of each row, at thresholds that look better.",
)
@plan_options
@pool_options
@archive_options
def command(
    path: Path,
    report: Path | None,
    json_path: Path | None,
    config: Path | None,
    detectors: tuple[str, ...],
    variant_paths: tuple[Path, ...],
    no_baseline: bool,
    threshold_replays: int,
    labels: Path | None,
    jobs: int | None,
    cluster: str | None,
    read_options: ReadOptions,
    **plan_arguments: Any,
) -> None:
    """Compare detectors on an archive: what each catches, and at what cost in false alarms."""
    check_outputs([report, json_path], [path, labels, config, *variant_paths])
    layers = {str(file): load_settings(file) for file in variant_paths}
    variants = build_variants(load_settings(config), detectors, layers, baseline=not no_baseline)
    plan = load_plan(path, read_options, labels, PlanOptions(**plan_arguments))
    replay_count = threshold_replays if plan.labelled else 0
    needs_sweep = bool(report or json_path or replay_count)
    with WorkerPool(jobs, cluster) as pool:
        with progress_bar("Replaying") as pool.on_progress:
            rows = evaluate_variants(plan, variants, pool, plots=bool(report), sweep=needs_sweep)
        for _ in range(replay_count):
            with progress_bar("Replaying other thresholds") as pool.on_progress:
                rows = replay_next_thresholds(plan, rows, pool)
        summary = build_summary(plan, rows, path.resolve().name)
        if json_path:
            json_path.write_bytes(msgspec.json.format(msgspec.json.encode(summary)) + b"\n")
        if report:
            with progress_bar("Plotting") as pool.on_progress:
                report.write_text(render_report(plan, rows, summary, pool, labels), "utf-8")
    _print_summary(summary)


def _print_summary(summary: Summary) -> None:
    other_tables = (
        [*build_threshold_tables(summary), *build_esa_tables(summary)]
        if summary["labelled"]
        else [build_review_table(summary)]
    )
    for table in (build_overview_table(summary), *other_tables, *build_advisory_tables(summary)):
        print_table(table)
    click.echo(f"\n{escape_unprintable(format_verdict(summary))}")
    for row in summary["rows"]:
        if problems := row["fit_problems"]:
            print_note(
                f"Note: {row['name']}: fits not activated: {len(problems):,}. First, {problems[0]}"
            )
