"""Writing text and tables to a terminal."""

from typing import Any

import click


def escape_unprintable(text: str) -> str:
    """Escape control characters, so that names from telemetry cannot control the terminal."""
    if text.isprintable():
        return text
    return "".join(
        character if character.isprintable() else ascii(character)[1:-1] for character in text
    )


def print_table(headers: list[str], rows: list[list[Any]]) -> None:
    """Print plain columns that suit a pipe, without the import time of a table library."""
    lines = [
        ["-" if cell in (None, "") else escape_unprintable(str(cell)) for cell in row]
        for row in [headers, *rows]
    ]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    header, *body = (
        "  ".join(map(str.ljust, line, widths, strict=True)).rstrip() for line in lines
    )
    click.echo("\n".join([click.style(header, bold=True), *body]))


def truncate_to_seconds(timestamp: str | None) -> str | None:
    return timestamp and f"{timestamp[:19]}Z"
