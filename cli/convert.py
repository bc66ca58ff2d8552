"""`midwatch convert`."""

from pathlib import Path

import click

from midwatch.cli.options import archive_options, config_option, load_archive
from midwatch.cli.progress import progress_bar
from midwatch.engine.errors import InputError
from midwatch.engine.times import format_time
lazy from midwatch.backtest.archives import ReadOptions
lazy from midwatch.backtest.archives.conversion import write_parquet
lazy from midwatch.backtest.archives.diagnostics import quote_text
lazy from midwatch.backtest.archives.formats import FORMATS

_MAX_LISTED_SOURCES = 20


@click.command()
@click.argument("path", metavar="ARCHIVE", type=click.Path(path_type=Path))
@click.argument("output", metavar="OUT.parquet", type=click.Path(dir_okay=False, path_type=Path))
@config_option
@archive_options
def command(path: Path, output: Path, config: Path | None, read_options: ReadOptions) -> None:
    """Rewrite any readable archive as one long Parquet table."""
    if FORMATS.get(output.suffix.lower()) != "parquet":
        raise InputError(f"{output} would hold Parquet, so its name must end in .parquet")
    if output.exists() and output.resolve().is_relative_to(path.resolve()):
        raise InputError(f"{output} is part of the archive; name another file, or remove it first")
    if not output.parent.is_dir():
        raise InputError(f"there is no directory {output.parent}")
    archive = load_archive(path, read_options)
    with progress_bar("Writing") as set_progress:
        write_parquet(archive, output, set_progress)
    for source in archive.sources[:_MAX_LISTED_SOURCES]:
        first, last = map(format_time, archive.get_time_range(source))
        channel_count, sample_count = (
            len(archive.get_channels(source)),
            archive.get_sample_count(source),
        )
        click.echo(
            f"{quote_text(source)}: {sample_count:,} samples, {channel_count:,} channels, "
            f"{first} to {last}"
        )
    if len(archive.sources) > _MAX_LISTED_SOURCES:
        click.echo(f"and {len(archive.sources) - _MAX_LISTED_SOURCES:,} more sources")
    if archive.labels:
        click.echo("Labels, roles and the test split are not copied from the original.", err=True)
    click.echo(f"Wrote {sum(map(archive.get_sample_count, archive.sources)):,} samples to {output}")
