"""Locates a telemetry table's header row and its time column."""

import re
from collections.abc import Callable

from midwatch.backtest.archives.name_normalization import clean_text, fold_name, normalize_header
from midwatch.backtest.archives.options import ReadOptions
from midwatch.backtest.archives.raw_table import Header, Row
from midwatch.backtest.archives.time_units import UNIT_PATTERNS
from midwatch.backtest.archives.timestamps import is_timestamp

# Normalized headers, space-separated, in order of precedence.
_TIME_HEADERS = (
    "time timestamp datetime utc scet generationtime sampletime date epoch unixtime ts t"
)
_TIME_QUALIFIER = re.compile(
    r"^(utc|unix|elapsed)(?=time|date)"
    rf"|(?<=.{{4}})(utc|gmt|local|iso|unix|{'|'.join(UNIT_PATTERNS.values())})$"
)
_NUMBER = re.compile(r"[-+]?[\d.,]*\d([eE][-+]?\d+)?")
_TIME_OF_DAY = re.compile(r"\d\d?:\d\d.*")
_NO_UNIT = ("-", "[-]", "(-)", "N/A", "n/a")


def find_column_by_header(headers: Row, known_headers: str) -> int | None:
    """Return the index of the header that matches the earliest name in `known_headers`, or None."""
    keys = [normalize_header(header) for header in headers]
    return next((keys.index(key) for key in known_headers.split() if key in keys), None)


def find_configured_column(headers: Row, argument: str) -> int | None:
    """Return the index of the column that an option names by header or by one-based number."""
    for normalize in (str, lambda text: fold_name(text).lstrip("#% ")):
        if normalize(argument) in (normalized := list(map(normalize, headers))):
            return normalized.index(normalize(argument))
    return int(argument) - 1 if argument.isdecimal() and 0 < int(argument) <= len(headers) else None


def find_time_column(headers: Row, options: ReadOptions) -> int | None:
    if options.time_column:
        return find_configured_column(headers, options.time_column)
    index = find_column_by_header(headers, _TIME_HEADERS)
    if index is None or normalize_header(headers[index]) == "t":
        unqualified = [_TIME_QUALIFIER.sub("", normalize_header(header)) for header in headers]
        qualified = find_column_by_header(unqualified, "time timestamp datetime date epoch")
        # Outside the first column, `T` is more likely a temperature.
        return 0 if qualified is None and index == 0 else qualified
    return index


def find_header(leading_rows: list[Row], options: ReadOptions) -> Header | None:
    """Prefer a table whose times are recognizable; the reader diagnoses those of any other."""
    return (
        _find_header_row(leading_rows, options, _could_be_time)
        or _find_header_row(leading_rows, options, _has_digit)
        or _find_headerless_table(leading_rows, options)
    )


def _find_header_row(
    leading_rows: list[Row], options: ReadOptions, is_time: Callable[[str], bool]
) -> Header | None:
    """Use the first row with a time header, or else the row above the first timestamp."""
    nonblank_rows = [index for index, row in enumerate(leading_rows) if any(map(str.strip, row))]
    for position, row_index in enumerate(nonblank_rows):
        if len(leading_rows[row_index]) < 2:
            continue
        row = [clean_text(cell) for cell in leading_rows[row_index]]
        if is_timestamp(row[0]) and any(row[1:]) and not options.time_column:
            return _find_header_above_timestamps(leading_rows, nonblank_rows[:position], row_index)
        time = find_time_column(row, options)
        if time is None or sum(map(bool, row)) < 2 or any(map(is_timestamp, row)):
            continue
        if (options.time_column or "").isdecimal() and row[time][:1].isdigit():
            continue
        below = nonblank_rows[position + 1 : position + 4]
        rows_below = [leading_rows[index] for index in below]
        # A metadata row such as `Time zone,UTC` is not the header if a better one follows.
        if any(
            other != leading_rows[row_index]
            and not is_timestamp(other[0])
            and find_column_by_header(other, "time timestamp") is not None
            for other in rows_below
        ):
            continue
        times = [clean_text(other[time]) for other in rows_below if len(other) > time]
        if not below or any(map(is_time, times)):
            return _build_header(leading_rows, row_index, below, time)
    return None


def _could_be_time(cell: str) -> bool:
    return is_timestamp(cell) or bool(_NUMBER.fullmatch(cell) or _TIME_OF_DAY.fullmatch(cell))


def _has_digit(cell: str) -> bool:
    return any(map(str.isdigit, cell))


def _find_headerless_table(leading_rows: list[Row], options: ReadOptions) -> Header | None:
    """Accept a table that starts with data, whose time column has a number in every row."""
    rows = [row for row in leading_rows if any(map(str.strip, row)) and not row[0].startswith("#")]
    if not rows or len(rows[0]) < 2:
        return None
    time = find_configured_column([""] * len(rows[0]), options.time_column or "1")
    if time is None or not all(re.match(r"\s*-?\d", "".join(row[time:][:1])) for row in rows[:4]):
        return None
    return _build_blank_header(leading_rows, leading_rows.index(rows[0]), time)


def _find_header_above_timestamps(
    leading_rows: list[Row], above: list[int], first_data_row: int
) -> Header:
    """Return the header of a table whose first column has timestamps and no known header."""
    width = len(leading_rows[first_data_row])
    candidates = [index for index in above if any(map(str.strip, leading_rows[index][1:]))]
    # A row with numbers is data with an invalid timestamp, which must be reported.
    while candidates and len(row := leading_rows[candidates[-1]]) == width and _is_data_row(row):
        first_data_row = candidates.pop()
    if candidates and abs(len(leading_rows[candidates[-1]]) - width) <= 1:
        return _build_header(leading_rows, candidates[-1], [first_data_row], 0)
    return _build_blank_header(leading_rows, first_data_row, 0)


def _build_blank_header(leading_rows: list[Row], first_row: int, time: int) -> Header:
    width = len(leading_rows[first_row])
    has_last_cell = any("".join(row[width - 1 :]).strip() for row in leading_rows[first_row:])
    return Header([""] * width, [], first_row, optional=int(not has_last_cell), time=time)


def _is_data_row(row: Row) -> bool:
    return bool(row[0].strip()) and any(_NUMBER.fullmatch(cell.strip()) for cell in row[1:])


def _build_header(leading_rows: list[Row], row_index: int, below: list[int], time: int) -> Header:
    """Build the header from row `row_index`, with units from the next row if that is a unit row."""
    headers = [clean_text(cell) for cell in leading_rows[row_index]]
    while not headers[-1]:
        headers.pop()
    named_count, units = len(headers), []
    if (
        len(below) > 1
        and len(next_row := [clean_text(cell) for cell in leading_rows[below[0]]]) >= named_count
    ):
        others = next_row[:time] + next_row[time + 1 :]
        numeric = any(_NUMBER.fullmatch(cell) and cell != "1" for cell in others)
        if not numeric and not re.search(r"\d", next_row[time]) and not next_row[0].startswith("#"):
            units = ["" if cell in _NO_UNIT else cell.strip("[]()") for cell in next_row]
            row_index, below = below[0], below[1:]
    # A trailing separator on each row adds a column without a header.
    width = max(named_count, len(leading_rows[below[0]])) if below else named_count
    return Header(
        headers + [""] * (width - named_count), units, row_index + 1, width - named_count, time
    )
