"""A report's content, independent of its output format. Every string is plain text."""

import re

import msgspec


class Table(msgspec.Struct, frozen=True):
    headers: list[str]
    rows: list[list[str]]
    omitted_count: int = 0  # Rows beyond the limit.


class Figure(msgspec.Struct, frozen=True, kw_only=True):
    """An advisory, with a plot of its daily statistic."""

    title: str
    text: str
    status: str
    unit: str | None
    days: list[float]  # Days since 1970.
    values: list[float | None]
    expected: list[float | None]
    limit: float | None
    detection_day: float


class Section(msgspec.Struct, frozen=True):
    title: str
    paragraphs: list[str] = []
    table: Table | None = None
    figures: list[Figure] = []


class Report(msgspec.Struct, frozen=True):
    title: str
    subtitle: str
    overview: list[str]
    sections: list[Section]


def escape_control_characters(text: str) -> str:
    """Make visible what could reorder or hide text, or control a terminal. Line breaks remain."""
    return "".join(
        character if character.isprintable() or character == "\n" else ascii(character)[1:-1]
        for character in re.sub(r"[^\S\n]", " ", text)
    )
