"""Reads a CSV table of channels and their limits."""

import csv
import io
import math
import re
from itertools import islice
from typing import Any

from pydantic import ValidationError

from midwatch.daemon.mission_database.omissions import OmissionLog
from midwatch.engine.errors import InputError
from midwatch.engine.settings.channel_schema import ChannelSettings
from midwatch.engine.settings.patterns import is_pattern

MAX_ROWS = 200_000
_MAX_PREAMBLE_ROWS = 50
_DELIMITERS = ",;\t|"
# By word in a header or in the `severity` column. SCOS-2000 says soft and hard.
_SEVERITIES = {
    "watch": "WATCH",
    **dict.fromkeys(("warning", "warn", "yellow", "soft", "s"), "WARNING"),
    **dict.fromkeys(("critical", "crit", "red", "hard", "h"), "CRITICAL"),
}
_SIDES = {
    **dict.fromkeys(("low", "lo", "lower", "min", "minimum"), "low"),
    **dict.fromkeys(("high", "hi", "upper", "max", "maximum"), "high"),
}
_CHANNEL_COLUMNS = ("unit", "subsystem", "description", "kind", "role", "derived", "enumeration")
_LEVEL_COLUMNS = ("min_violations", "persistence", "hysteresis")
_COLUMNS = {
    *_CHANNEL_COLUMNS,
    *_LEVEL_COLUMNS,
    *("channel", "severity", "expected_states", "alarm_states", "mode_channel", "mode"),
}
_SYNONYMS = {
    **dict.fromkeys(("name", "parameter", "mnemonic", "channel_name", "parameter_name"), "channel"),
    "units": "unit",
    "level": "severity",
}
# An unknown column with one of these words probably has limits.
_LIMIT_WORDS = {*_SIDES, *_SEVERITIES, "limit", "limits", "alarm", "threshold", "expected"}
_BLANKS = ("-", "\u2013", "\u2014", "n/a", "na", "null")
_NANOAMPERES = "nA"  # Not a blank, unlike its other spellings.
_FORMULA_ERROR = re.compile(r"#(N/A|NAME\?|[A-Z/0]+!)")
_TOTALS_NAME = re.compile(r"((grand|sub)[ -]?)?totals?:?|sum:?", re.IGNORECASE)
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?", re.IGNORECASE | re.ASCII)
_GROUPED_NUMBER = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")  # 1,234 may be a thousand or one.

# A column's key, or for a bound: the key of its levels, its severity if any, and its side.
type _Column = str | tuple[str, str, str]
type _Row = dict[_Column, str]


def read_table(content: bytes, file: str, omissions: OmissionLog) -> dict[str, ChannelSettings]:
    """Return the settings by channel. Several rows of a channel add levels or modes."""
    rows, delimiter = _read_rows(content, file, omissions)
    decimal_marks = {
        mark
        for row in rows.values()
        for column, cell in row.items()
        if isinstance(column, tuple) and not _GROUPED_NUMBER.fullmatch(cell)
        for mark in ".,"
        if mark in cell
    } or ({".", ","} if delimiter == ";" else {"."})  # Semicolons suggest decimal commas.
    keys_by_channel: dict[str, dict[str, Any]] = {}
    channels = {}
    for line, row in rows.items():
        name = row.get("channel", "")
        try:
            if not name or is_pattern(name):
                raise ValueError("expected the exact name of a channel")
            if _is_totals_row(line, rows, decimal_marks):
                reason = "a row of totals is skipped; if it is a channel, give it a description"
                omissions.add_omission(file, line, reason, name, affects_limits=True)
                continue
            keys = keys_by_channel.setdefault(name, {})
            _add_row(keys, row, decimal_marks)
            if "mode" in row and not _read_levels(row, decimal_marks):
                reason = "a mode without limits is skipped, so the channel's own apply in that mode"
                omissions.add_omission(file, line, reason, name, affects_limits=True)
            channels[name] = ChannelSettings.model_validate(keys)
        except ValueError as error:
            raise InputError(f"{file}, line {line}: {_describe_error(name, error)}") from None
    return channels


def _is_totals_row(line: int, rows: dict[int, _Row], decimal_marks: set[str]) -> bool:
    """Return True if the row is named like `Total`, has no other text, and sums those above it."""
    row = rows[line]
    if not _TOTALS_NAME.fullmatch(row["channel"]) or not row.keys().isdisjoint(_CHANNEL_COLUMNS):
        return False
    earlier_rows = [other for other_line, other in rows.items() if other_line < line]
    bounds = [column for column in row if isinstance(column, tuple)]
    return bool(bounds) and all(
        math.isclose(
            _parse_number(row[column], decimal_marks),
            math.fsum(
                _parse_number(other.get(column, "0"), decimal_marks) for other in earlier_rows
            ),
            rel_tol=1e-3,  # A spreadsheet exports the sum as displayed.
            abs_tol=1e-9,
        )
        for column in bounds
    )


def _describe_error(name: str, error: ValueError) -> str:
    problem = str(error)
    if isinstance(error, ValidationError):
        details = error.errors()[0]
        key = [part for part in details["loc"] if isinstance(part, str)][-1]
        problem = f"{key}: {details['msg'].removeprefix('Value error, ').removeprefix('Input ')}"
    return f"{name[:60]!r}: {problem}" if name else problem


def _read_rows(content: bytes, file: str, omissions: OmissionLog) -> tuple[dict[int, _Row], str]:
    """Return the cells that are not blank, by line and column, and the delimiter."""
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"{file}, line {line}: not UTF-8; save it as CSV UTF-8") from None
    delimiter, header_index = _find_header(text, file)
    reader = csv.reader(
        io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    rows: dict[int, _Row] = {}
    try:
        headers = next(islice(reader, header_index, None))
        columns = _parse_headers(headers, file, reader.line_num, omissions)
        for raw_cells in reader:
            cells = [" ".join(cell.replace("\u200b", "").split()) for cell in raw_cells]
            if cells and _FORMULA_ERROR.fullmatch(cells[0]):
                raise csv.Error(f"a cell has the formula error {cells[0]}")
            if not any(cells) or cells[0].startswith(("#", "```")) or raw_cells == headers:
                continue
            if any(cells[len(columns) :]):
                raise csv.Error("more cells than headers; quote a cell that has the delimiter")
            if len(rows) >= MAX_ROWS:
                raise csv.Error(f"more than {MAX_ROWS:,} rows")
            row: _Row = {}
            for column, cell in zip(columns, cells, strict=False):
                is_literal = column == "channel" or (column, cell) == ("unit", _NANOAMPERES)
                if column and cell and (is_literal or cell.lower() not in _BLANKS):
                    row[column] = cell
            rows[reader.line_num] = row
    except csv.Error as error:
        raise InputError(f"{file}, line {reader.line_num}: {error}") from None
    return rows, delimiter


def _find_header(text: str, file: str) -> tuple[str, int]:
    """Return the delimiter and the index of the first row that has the known headers."""
    for delimiter in _DELIMITERS:
        reader = csv.reader(
            io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True
        )
        try:
            for index, cells in enumerate(islice(reader, _MAX_PREAMBLE_ROWS)):
                columns = set(filter(None, map(_parse_header, cells)))
                if "channel" in columns and len(columns) > 1:
                    return delimiter, index
        except csv.Error:
            continue
    raise InputError(
        f"{file} has no header row with `channel` and another known column, such as `unit` or "
        "`warning_low`"
    )


def _split_words(header: str) -> list[str]:
    text = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", re.sub(r"\(.*\)|\[.*\]", "", header[:200]))
    return re.findall(r"[^\W_]+", text.lower())


def _parse_header(header: str) -> _Column | None:
    words = _split_words(header)
    if (key := _SYNONYMS.get("_".join(words), "_".join(words))) in _COLUMNS:
        return key
    sides = [_SIDES[word] for word in words if word in _SIDES]
    severities = [_SEVERITIES[word] for word in words if word in _SEVERITIES and len(word) > 1]
    quantities = [f"{word}_limits" for word in words if word in ("delta", "rate")]
    word_count = len(sides + severities + quantities) + ("limit" in words) + ("alarm" in words)
    if len(sides) != 1 or len(severities) > 1 or len(quantities) > 1 or word_count != len(words):
        return None
    return "".join(quantities) or "limits", "".join(severities), sides[0]


def _parse_headers(
    headers: list[str], file: str, line: int, omissions: OmissionLog
) -> list[_Column | None]:
    columns = list(map(_parse_header, headers))
    for header, column in zip(headers, columns, strict=True):
        if column and (first := headers[columns.index(column)]) is not header:
            raise csv.Error(f"the columns {first[:60]!r} and {header[:60]!r} mean the same")
        if not column and (words := _split_words(header)):
            affects_limits = not _LIMIT_WORDS.isdisjoint(words)
            reason = f"the column {header[:60]!r} is unknown"
            omissions.add_omission(file, line, reason, affects_limits=affects_limits)
    return columns


def _add_row(keys: dict[str, Any], row: _Row, decimal_marks: set[str]) -> None:
    for key in _CHANNEL_COLUMNS:
        if text := row.get(key):
            value: object = _parse_enumeration(text) if key == "enumeration" else text
            value = text.lower() if key in ("kind", "role") else value
            if keys.setdefault(key, value) != value:
                raise ValueError(f"{key} differs from the channel's earlier row")
    if "enumeration" in keys:
        keys.setdefault("kind", "state")
    if ("mode" in row) != ("mode_channel" in row):
        raise ValueError("mode and mode_channel go together")
    levels = _read_levels(row, decimal_marks)
    targets = [] if "mode" in row else [keys]
    for mode in _split_list(row.get("mode", "")) if levels else ():
        when = [{"channel": row["mode_channel"], "value": mode}]
        contexts = keys.setdefault("contexts", [])
        if not any(context["when"] == when for context in contexts):
            contexts.append({"when": when})
        targets += [context for context in contexts if context["when"] == when]
    for target in targets:
        for key, level in levels:
            if level not in target.setdefault(key, []):
                target[key].append(level)


def _read_levels(row: _Row, decimal_marks: set[str]) -> list[tuple[str, dict[str, Any]]]:
    """Return each level of `row`, with the key that it belongs under."""
    if not (row_severity := _SEVERITIES.get(row.get("severity", "critical").lower())):
        raise ValueError(f"severity {row['severity'][:40]!r} is not WATCH, WARNING or CRITICAL")
    common: dict[str, Any] = {key: row[key] for key in _LEVEL_COLUMNS if key in row}
    if "hysteresis" in common:
        common["hysteresis"] = _parse_number(common["hysteresis"], decimal_marks)
    ranges: dict[tuple[str, str], dict[str, Any]] = {}
    for column, cell in row.items():
        if isinstance(column, tuple):
            key, severity, side = column
            bounds = ranges.setdefault((key, severity or row_severity), {})
            if side in bounds:
                raise ValueError(f"two columns give the {side} {severity or row_severity} limit")
            bounds[side] = _parse_number(cell, decimal_marks)
    levels = [
        (key, common | bounds | {"severity": severity})
        for (key, severity), bounds in ranges.items()
    ]
    return levels + [
        ("limits", common | {key: _split_list(row[key]), "severity": row_severity})
        for key in ("expected_states", "alarm_states")
        if key in row
    ]


def _parse_number(cell: str, decimal_marks: set[str]) -> float:
    """`decimal_marks` are those that the table may be using."""
    text = cell.replace("\u2212", "-")
    if not _NUMBER.fullmatch(text):
        raise ValueError(f"{cell[:40]!r} is not a number; write it like -1234.5, with no unit")
    if _GROUPED_NUMBER.fullmatch(text) and decimal_marks != {text[-4]}:
        raise ValueError(
            f"{cell!r} is ambiguous; remove a thousands separator, or append a 0 to decimals"
        )
    return float(text.replace(",", "."))


def _split_list(cell: str) -> list[str]:
    return [item.strip() for item in re.split(r"[|;,]", cell) if item.strip()]


def _parse_enumeration(cell: str) -> dict[int, str]:
    matches = [re.fullmatch(r"(-?\d{1,20}) ?[=:] ?(.+)", item) for item in _split_list(cell)]
    if not all(matches):
        raise ValueError(f"enumeration {cell[:40]!r} is not like 0=OFF|1=ON")
    return {int(match[1]): match[2] for match in matches if match}
