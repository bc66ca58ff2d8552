"""Formatting that the report's sections share."""

from collections.abc import Sequence

from midwatch.daemon.handover.document import Section, Table
from midwatch.engine.times import format_time

MAX_TABLE_ROWS = 200  # A flood must still give a report that can be read and printed.


def format_minute(timestamp: int | str) -> str:
    text = timestamp if isinstance(timestamp, str) else format_time(timestamp)
    return text[:16].replace("T", " ")


def format_count(count: int, noun: str, plural: str | None = None) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {plural or noun + 's'}"


def build_section(
    title: str,
    headers: list[str],
    rows: Sequence[list[str]],
    empty_text: str,
    note: str = "",
    total_count: int | None = None,
) -> Section:
    """Return a section with `note` and a table, or with only `empty_text` if `rows` is empty.

    A caller that builds only the first MAX_TABLE_ROWS rows gives the `total_count`.
    """
    if not rows:
        return Section(title, [empty_text])
    omitted_count = max((total_count or len(rows)) - MAX_TABLE_ROWS, 0)
    table = Table(headers, list(rows[:MAX_TABLE_ROWS]), omitted_count)
    return Section(title, [note] if note else [], table)
