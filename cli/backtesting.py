"""Options, checks and output shared by `replay`, `evaluate` and `tune`."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import click

from midwatch.cli.options import load_archive, load_labels
from midwatch.cli.terminal import escape_unprintable
from midwatch.engine.errors import InputError
from midwatch.engine.times import parse_duration
lazy from midwatch.backtest.archives import ReadOptions
lazy from midwatch.backtest.plan import EvaluationPlan, PlanOptions
lazy from midwatch.backtest.tables import TextTable

Command = Callable[..., Any]
INPUT = click.Path(exists=True, path_type=Path)
OUTPUT = click.Path(dir_okay=False, writable=True, path_type=Path)


def parse_duration_option(
    context: click.Context, option: click.Parameter, text: str | None
) -> int | None:
    try:
        parsed = None if text is None else parse_duration(text)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None
    if parsed == 0:
        raise click.BadParameter("must be longer than zero")
    return parsed


def _combine_options(*options: Callable[[Command], Command]) -> Callable[[Command], Command]:
    def apply_options(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return apply_options


pool_options = _combine_options(
    click.option("--jobs", "-j", type=click.IntRange(1, 1024), help="Cores to use. [default: all]"),
    click.option("--cluster", metavar="ADDRESS", help="Run on this Dask scheduler's workers."),
)
plan_options = _combine_options(
    click.option("--labels", type=INPUT, help="Known events. [default: the archive's own, if any]"),
    click.option(
        "--split",
        metavar="WHEN",
        help="Train once on all before a time, a percentage like 50%, or `published`, and score "
        "the rest. Without it, models are retrained as in service.",
    ),
    click.option(
        "--from", "score_from", metavar="WHEN", help="Score from this time or percentage."
    ),
    click.option("--leave-out-events", is_flag=True, help="Keep labelled events out of training."),
    click.option(
        "--marks-every",
        metavar="DURATION",
        callback=parse_duration_option,
        help="At this interval, mark the closed episodes according to the labels.",
    ),
)


def check_outputs(outputs: Iterable[Path | None], inputs: Iterable[Path | None]) -> None:
    """Reject unwritable `outputs` and any that would overwrite `inputs`, before a long run."""
    used_paths = {path.resolve() for path in inputs if path}
    for path in filter(None, outputs):
        if path.resolve() in used_paths:
            raise InputError(f"{path} is already an input or an output; name another file")
        if not path.parent.is_dir():
            raise InputError(f"cannot write {path}: there is no directory {path.parent}")
        if not path.exists() and not os.access(path.parent, os.W_OK):
            raise InputError(f"cannot write {path}: its directory is not writable")
        used_paths.add(path.resolve())


def load_plan(
    path: Path, read_options: ReadOptions, labels: Path | None, options: PlanOptions
) -> EvaluationPlan:
    archive = load_archive(path, read_options)
    plan = EvaluationPlan(
        archive, load_labels(labels, read_options, archive) if labels else archive.labels, options
    )
    for text in plan.notes:
        print_note(f"Note: {text}")
    return plan


def print_note(text: str) -> None:
    click.echo(escape_unprintable(text), err=True)


def print_table(table: TextTable) -> None:
    """Print untruncated plain columns, so that the output can be pasted or searched."""
    lines = [[escape_unprintable(cell) for cell in cells] for cells in (table.headers, *table.rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    click.secho(f"\n{table.caption}", bold=True)
    for cells in lines:
        padded = (
            cell.ljust(width) if index in table.text_columns else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(cells, widths, strict=True))
        )
        click.echo("  ".join(padded).rstrip())
    if table.note:
        click.secho(table.note, dim=True)
