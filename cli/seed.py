"""`midwatch seed`."""

from collections.abc import Callable, Iterator
from pathlib import Path

import click

from midwatch.cli.options import (
    archive_options,
    config_option,
    load_archive,
    load_labels,
)
from midwatch.cli.progress import progress_bar
from midwatch.engine.times import NEVER, format_time, parse_duration
lazy from midwatch.backtest.archives import Archive, ReadOptions
lazy from midwatch.daemon.runtime import logs
lazy from midwatch.daemon.settings.schema import load_settings
lazy from midwatch.daemon.sources.state_editor import SeedResult, open_state_editor
lazy from midwatch.engine.telemetry.samples import Samples


@click.command("seed")
@click.argument("path", metavar="ARCHIVE", type=click.Path(exists=True, path_type=Path))
@config_option
@click.option(
    "--leave-out",
    "--labels",
    "labels",
    type=click.Path(exists=True, path_type=Path),
    help="A table of known events. They are stored, but not learned from.",
)
@click.option(
    "--last",
    type=parse_duration,
    metavar="DURATION",
    help="Take only the end of each source, such as 90d.",
)
@click.option("--replace", is_flag=True, help="Discard what the state holds of these sources.")
@archive_options
def command(
    path: Path,
    config: Path | None,
    labels: Path | None,
    last: int | None,
    replace: bool,
    read_options: ReadOptions,
) -> None:
    """Load an archive into the daemon's state, so that it starts trained.

    Stop the daemon first. Episodes in the archive are recorded, and only those still open at
    its end are published.
    """
    logs.configure_logging("warning", as_json=False)
    settings = load_settings(config)
    with open_state_editor(settings.state_dir, settings if config else None) as editor:
        archive = load_archive(path, read_options)
        events = load_labels(labels, read_options, archive).events if labels else []
        if not replace:
            for name in archive.sources:
                editor.prepare_new_source(name, replace=False)
        for name in archive.sources:
            editor.prepare_new_source(name, replace)
            excluded_intervals = [
                (interval.start, interval.end)
                for event in events
                if event.source in (None, name)
                for interval in event.intervals
            ]
            start = archive.get_time_range(name)[1] - last if last else NEVER
            with progress_bar(f"Seeding {name!r}") as set_progress:
                blocks = _read_blocks_from(archive, name, start, set_progress)
                click.echo(_format_result(editor.seed_source(name, blocks, excluded_intervals)))
    click.echo(f"The state is in {settings.state_dir}.")


def _read_blocks_from(
    archive: Archive, name: str, start: int, set_progress: Callable[[float], None]
) -> Iterator[Samples]:
    read_count = 0
    for block in archive.read_blocks(name):
        if len(selected := block[block.time >= start]):
            yield selected
        read_count += len(block)
        set_progress(read_count / archive.get_sample_count(name))


def _format_result(result: SeedResult) -> str:
    status = result.status
    if status.model_data_end is not None:
        model = f"trained on data up to {format_time(status.model_data_end)}"
    else:
        model = f"no model yet ({status.fit_problem or 'less data than the first fit needs'})"
    return f"{status.name!r}: {result.sample_count:,} samples, {model}"
