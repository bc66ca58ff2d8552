"""The report as Markdown, with the tables of GitHub Flavored Markdown."""

import re
from collections.abc import Iterable, Iterator
from statistics import fmean

from midwatch.daemon.handover.document import Figure, Report, Table, escape_control_characters
from midwatch.daemon.handover.plot import format_day

# What could start inline markup, HTML, a link, a mention, a formula or a list. An underscore
# between two letters or digits cannot, and is left readable.
_MARKUP = re.compile(
    r"[\\`*\[\]<>&|~#$@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.|^[-+=](?=.)",
    re.IGNORECASE,
)
_BARS = "▁▂▃▄▅▆▇█"
_MAX_BARS = 48


def render_markdown(report: Report) -> str:
    blocks = [f"# {_escape_text(report.title)}", _escape_text(report.subtitle)]
    blocks.append("\n".join(f"- {_escape_text(line)}" for line in report.overview))
    for section in report.sections:
        blocks += [f"## {section.title}", *map(_escape_text, section.paragraphs)]
        if section.table:
            blocks += _render_table(section.table)
        for figure in section.figures:
            blocks.append(f"### {_escape_text(figure.title)}")
            blocks += [*map(_escape_text, (figure.text, figure.status)), *_render_plot(figure)]
    return "\n\n".join(blocks) + "\n"


def _escape_text(text: str) -> str:
    lines = [line.strip() for line in escape_control_characters(text).split("\n")]
    escaped = _MARKUP.sub(r"\\\g<0>", " · ".join(filter(None, lines)))
    return re.sub(r"^(\d+)([.)](\s|$))", r"\1\\\2", escaped)  # It would start a numbered list.


def _render_table(table: Table) -> Iterator[str]:
    def render_row(cells: Iterable[str]) -> str:
        return f"| {' | '.join(map(_escape_text, cells))} |"

    separator = "|---" * len(table.headers) + "|"
    yield "\n".join([render_row(table.headers), separator, *map(render_row, table.rows)])
    if table.omitted_count:
        yield f"{table.omitted_count:,} more are not listed."


def _render_plot(figure: Figure) -> Iterator[str]:
    """Yield the daily values as a line of bars, in which a space is a period with no data."""
    points = [(x, y) for x, y in zip(figure.days, figure.values, strict=True) if y is not None]
    if not points:
        return
    first_day, last_day = points[0][0], points[-1][0]
    days_per_bar = (last_day - first_day) // _MAX_BARS + 1
    periods: list[list[float]] = [[] for _ in range(int((last_day - first_day) / days_per_bar) + 1)]
    for day, value in points:
        periods[int((day - first_day) / days_per_bar)].append(value)
    low, high = min(value for _, value in points), max(value for _, value in points)
    scale = (len(_BARS) - 1) / (high - low) if high > low else 0
    bars = "".join(_BARS[round((fmean(item) - low) * scale)] if item else " " for item in periods)
    extent = _escape_text(f"between {low:.4g} and {high:.4g} {figure.unit or ''}")
    yield f"`{bars}` {format_day(first_day)} to {format_day(last_day)}, {extent}"
