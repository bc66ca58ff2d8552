"""Options shared by several commands. Heavy imports are lazy."""

from collections.abc import Callable, Collection, Iterable
from functools import wraps
from pathlib import Path
from typing import Any

import click

from midwatch.cli.progress import show_activity
from midwatch.cli.terminal import escape_unprintable
lazy from midwatch.backtest.archives import Archive, ReadOptions, open_archive
lazy from midwatch.backtest.archives.events import Labels
lazy from midwatch.backtest.labels import read_labels
lazy from midwatch.daemon.settings.database_gaps import describe_database_gaps
lazy from midwatch.daemon.settings.schema import load_settings

Command = Callable[..., Any]

config_option = click.option(
    "--config",
    "-c",
    type=click.Path(dir_okay=False, path_type=Path),
    envvar="MIDWATCH_CONFIG",
    help="The settings file. Without it, every setting has its default.",
)


def _make_choice(*choices: str) -> dict[str, Any]:
    return {"type": click.Choice(choices, case_sensitive=False)}


_PATTERNS = {"multiple": True, "metavar": "PATTERN"}
_HEADER = {"metavar": "HEADER"}
_HEADERS = {"multiple": True, "metavar": "HEADER"}
# The help text and Click arguments for each field of `ReadOptions`.
_READ_OPTIONS: dict[str, tuple[str, dict[str, Any]]] = {
    "source": ("Read only these sources. May be repeated.", _PATTERNS),
    "channel": ("Read only these channels. May be repeated.", _PATTERNS),
    "skip_channel": ("Leave these channels out. May be repeated.", _PATTERNS),
    "name": ("The source's name, where the archive has none.", {"metavar": "SOURCE"}),
    "files_are": (
        "What a directory's files represent.",
        _make_choice("parts", "channels", "sources"),
    ),
    "time_column": ("The column of times.", _HEADER),
    "source_column": ("The column that names each row's source.", _HEADER),
    "channel_column": ("The column that names each row's channel.", _HEADER),
    "value_column": ("The column of values in a long table.", _HEADER),
    "tag_column": ("A column that distinguishes series. May be repeated.", _HEADERS),
    "skip_column": ("Leave this column out. May be repeated.", _HEADERS),
    "wide": ("Each column is a channel.", {"is_flag": True}),
    "date_order": ("How to read a date like 01/02/2030.", _make_choice("dmy", "mdy", "ymd")),
    "timezone": ("The zone of times without an offset. [default: UTC]", {"metavar": "ZONE"}),
    "time_format": ("A strptime pattern for the times.", {"metavar": "PATTERN"}),
    "date": ("The first row's date, where times have none.", {"metavar": "YYYY-MM-DD"}),
    "time_unit": (
        "What numeric times count.",
        _make_choice("s", "ms", "us", "ns", "min", "h", "days", "excel"),
    ),
    "epoch": ("What numeric times count from. [default: 1970]", {"metavar": "TIME"}),
    "decimal": ("The decimal mark.", _make_choice("point", "comma")),
    "encoding": ("The encoding of text files. [default: UTF-8]", {"metavar": "NAME"}),
    "skip_bad_rows": ("Count rows that cannot be read, and continue.", {"is_flag": True}),
    "format": ("The payload format of a file of messages, such as influx.", {"metavar": "NAME"}),
    "topic": ("Decode a file of messages as if it arrived on this topic.", {"metavar": "TOPIC"}),
}


def archive_options(command: Command, omitted: Collection[str] = ()) -> Command:
    """Add the options for reading an archive, and pass them as `read_options: ReadOptions`.

    The command must also have `config_option`. It may use the `omitted` names for its own options.
    """
    fields = [field for field in _READ_OPTIONS if field not in omitted]

    @wraps(command)
    def run_with_read_options(*arguments: Any, **options: Any) -> Any:
        configured = {field: value for field in fields if (value := options.pop(field))}
        read_options = ReadOptions(**configured, config=options["config"])
        return command(*arguments, read_options=read_options, **options)

    for field in reversed(fields):
        text, details = _READ_OPTIONS[field]
        click.option(f"--{field.replace('_', '-')}", help=text, **details)(run_with_read_options)
    return run_with_read_options


def load_archive(path: Path, read_options: ReadOptions) -> Archive:
    """Open an archive with a progress bar, and print what was assumed or skipped."""
    with show_activity("Reading") as set_description:
        archive = open_archive(
            path, read_options, lambda count: set_description(f"Read {count:,} samples")
        )
    print_notes(archive.notes)
    if read_options.config and (settings := load_settings(read_options.config)).database.has_files:
        names = {name for source in archive.sources for name in archive.get_channels(source)}
        print_notes(filter(None, [describe_database_gaps(settings, names)]))
    return archive


def load_labels(path: Path, read_options: ReadOptions, archive: Archive) -> Labels:
    labels = read_labels(path, read_options, archive)
    print_notes(labels.notes)
    return labels


def print_notes(notes: Iterable[str]) -> None:
    for note in notes:
        click.echo(f"Note: {escape_unprintable(note)}", err=True)
