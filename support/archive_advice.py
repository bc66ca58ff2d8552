"""Reads archives with command-line arguments, and follows the advice in a refusal."""

import re
import shlex

import click
import pytest

from midwatch.backtest.archives import open_archive
from midwatch.cli.options import archive_options, config_option
from midwatch.engine.errors import InputError
from support.archive_rows import T0, read_all_samples, to_rows


@click.command()
@config_option
@archive_options
def _parse_options(config, read_options):
    return read_options


def read_series(path, arguments=""):
    """Return {(source, channel): [(seconds after T0, value), ...]}."""
    options = _parse_options.main(shlex.split(arguments), standalone_mode=False)
    archive, series = open_archive(path, options), {}
    for source in archive.sources:
        for time, name, value, _, _ in to_rows(read_all_samples(archive, source)):
            series.setdefault((source, name), []).append(((time - T0) / 1e9, value))
    return series


def get_refusal(path, arguments=""):
    with pytest.raises(InputError) as error:
        read_series(path, arguments)
    return str(error.value)


def get_advised_option(message, option):
    """Return `option` and its argument, exactly as `message` gives them."""
    return re.search(rf"{option} ('[^']*'|[^\s,]+)", message)[0]


def write_file(directory, text, name="K7.csv"):
    (directory / name).write_text(text)
    return directory / name
