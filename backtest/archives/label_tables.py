"""Reads label tables, and the other small tables that accompany a data set."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa

from midwatch.backtest.archives import limits
from midwatch.backtest.archives.columns import CHANNEL_HEADERS, SOURCE_HEADERS
from midwatch.backtest.archives.dates import is_date
from midwatch.backtest.archives.diagnostics import Diagnostics, quote_text
from midwatch.backtest.archives.events import Category, Event, LabelInterval, TimeRange
from midwatch.backtest.archives.files import InputPath, translate_read_errors
from midwatch.backtest.archives.formats import read_tables
from midwatch.backtest.archives.headers import find_column_by_header
from midwatch.backtest.archives.name_normalization import clean_text, normalize_header
from midwatch.backtest.archives.options import ReadOptions
from midwatch.backtest.archives.raw_table import Header, RawTable, Row, cast_to_text
from midwatch.backtest.archives.timestamps import INVALID_TIME, TimestampReader, is_timestamp
from midwatch.engine.errors import InputError
from midwatch.engine.times import DAY, parse_duration

# Normalized headers by role. The first role is required.
_EVENT_HEADERS = {
    "start": "start starttime startutc from begin onset startdate time timestamp datetime date",
    "end": "end endtime endutc to until stop stoptime finish enddate",
    "start_date": "startdate date",
    "end_date": "enddate",
    "duration": "duration",
    "source": SOURCE_HEADERS,
    "id": "id eventid anomalyid",
    "channel": f"{CHANNEL_HEADERS} channels parameters",
    "category": "category type kind",
}
_CATEGORIES: dict[str, Category] = {
    **dict.fromkeys(("", "anomaly", "fault", "failure"), "anomaly"),
    **dict.fromkeys(("rareevent", "rare", "planned", "nominal"), "rare_event"),
    **dict.fromkeys(("communicationgap", "gap", "invalidsegment"), "gap"),
}
# A row that records a reviewed episode as no event, as in the labels that the report saves.
_NON_EVENT_CATEGORIES = ("falsealarm", "falsepositive", "notreal")
_TIME_OF_DAY = re.compile(r"\d\d?:\d\d(:\d\d(\.\d+)?)?( ?[APap][Mm])?")


@dataclass(frozen=True)
class Record:
    location: str
    cells: dict[str, str]  # By role. Roles without a column are absent.
    headers: dict[str, str]  # By role.

    def __getitem__(self, role: str) -> str:
        return self.cells.get(role, "")


def read_records(
    file: InputPath, headers: Mapping[str, str], options: ReadOptions, diagnostics: Diagnostics
) -> list[Record]:
    """Read every row of a small table. `headers` maps roles to headers; the first is required."""
    required = next(iter(headers.values()))
    records: list[Record] = []
    has_required_column = False
    for table in read_tables(file, options, partial(_find_header, required), diagnostics):
        has_required_column = find_column_by_header(table.header.names, required) is not None
        with translate_read_errors(table.location):
            for record in (
                _iterate_records(table, headers, diagnostics) if has_required_column else ()
            ):
                records.append(record)
                if len(records) > limits.MAX_LABEL_ROWS:
                    raise InputError(
                        f"{file.location} has more than {limits.MAX_LABEL_ROWS:,} rows"
                    )
    if not has_required_column:
        raise InputError(f"{file.location} has no column named {quote_text(required.split()[0])}")
    return records


def _find_header(required: str, leading_rows: list[Row]) -> Header | None:
    """Select the row with the highest-precedence header: `Date` may also start a metadata row."""
    candidates = []
    for row_index, row in enumerate(leading_rows[:100]):
        column = find_column_by_header(row, required)
        if column is not None and not any(is_timestamp(clean_text(cell)) for cell in row):
            candidates.append((required.split().index(normalize_header(row[column])), row_index))
    if not candidates:
        return None
    row_index = min(candidates)[1]
    return Header(
        [clean_text(cell) for cell in leading_rows[row_index]],
        [],
        row_index + 1,
        optional=len(leading_rows[row_index]),
    )


def _iterate_records(
    table: RawTable, headers: Mapping[str, str], diagnostics: Diagnostics
) -> Iterator[Record]:
    unassigned, columns = list(table.header.names), {}
    for role, known_headers in headers.items():
        if (column_index := find_column_by_header(unassigned, known_headers)) is not None:
            columns[role], unassigned[column_index] = column_index, ""
    if (
        "start" in columns
        and "end" not in columns
        and (unread_headers := [*filter(None, unassigned)])
    ):
        names = ", ".join(map(quote_text, unread_headers))
        note = f"{table.location} has no column named 'end'; not read: {names}"
        diagnostics.add_note("labels", note)
    headers_by_role = {role: table.header.names[index] for role, index in columns.items()}
    for chunk in table.read_chunks(diagnostics):
        texts = [cast_to_text(column).fill_null("").to_pylist() for column in chunk.columns]
        for number, *row in zip(chunk.rows.tolist(), *texts, strict=True):
            cells = {
                role: row[column_index] if table.typed else clean_text(row[column_index])
                for role, column_index in columns.items()
            }
            comment = row[0].startswith(("# ", "```")) and not any(map(is_timestamp, row))
            if any(map(str.strip, row)) and not comment and row != table.header.names:
                yield Record(f"{table.location}, row {number}", cells, headers_by_role)


def read_events(
    file: InputPath,
    options: ReadOptions,
    diagnostics: Diagnostics,
    categories: Mapping[str, str] | None = None,
) -> list[Event]:
    """Read events, merging rows with the same source and id. `categories` is keyed by id."""
    records = read_records(file, _EVENT_HEADERS, options, diagnostics)
    grouped: dict[tuple[str, str | int], tuple[Category, list[LabelInterval]]] = {}
    time_ranges = _parse_time_ranges(file, records, options, diagnostics)
    for index, (record, time_range) in enumerate(zip(records, time_ranges, strict=True), 1):
        if "source" in record.cells and not record["source"]:
            diagnostics.add_note(
                "sourceless", f"{record.location} names no source, so it applies to all"
            )
        category_text = record["category"] or (categories or {}).get(record["id"], "")
        if normalize_header(category_text) in _NON_EVENT_CATEGORIES:
            continue
        if (category := _CATEGORIES.get(normalize_header(category_text))) is None:
            diagnostics.add_note(
                "category", f"{file.location}: {quote_text(category_text)} is counted as an anomaly"
            )
        key = record["source"], record["id"] or index
        _, intervals = grouped.setdefault(key, (category or "anomaly", []))
        intervals.append(LabelInterval(record["channel"] or None, *time_range))
    return [
        Event(source or None, name if isinstance(name, str) else f"#{name}", category, tuple(rows))
        for (source, name), (category, rows) in grouped.items()
    ]


def _parse_time_ranges(
    file: InputPath, records: list[Record], options: ReadOptions, diagnostics: Diagnostics
) -> Iterator[TimeRange]:
    starts = [_prepend_date(record["start"], record["start_date"]) for record in records]
    ends = [
        _prepend_date(record["end"], record["end_date"] or record["start_date"])
        for record in records
    ]
    texts = pa.array(starts + ends, pa.string())
    header = records[0].headers["start"] if records else ""
    # --date is the date of the archive's first row, so it does not apply to labels.
    options = replace(options, date=None, time_format=None) if options.date else options
    reader = TimestampReader(file.location, header, options, diagnostics, lambda: [texts])
    times = reader.read(texts)
    for record, start_text, end_text, start, end in zip(
        records, starts, ends, *np.reshape(times, (2, -1)).tolist(), strict=True
    ):
        if start == INVALID_TIME or (end_text and end == INVALID_TIME):
            text = start_text if start == INVALID_TIME else end_text
            problem = f"{quote_text(text)} is not a time" if text else "the start is missing"
            raise InputError(f"{record.location}: {problem}")
        if record["duration"] and not end_text:
            try:
                end = start + parse_duration(record["duration"])
            except ValueError as error:
                raise InputError(f"{record.location}: {error}") from None
        else:
            if "end" in record.cells and not end_text:
                diagnostics.add_note(
                    "missing_end", f"{record.location} has no end, so it ends where it starts"
                )
            end = end if end_text else start
            # If the start has a time of day, a date-only end may be Excel's format for midnight.
            if _is_date_only(end_text or start_text) and (_is_date_only(start_text) or end < start):
                diagnostics.add_note(
                    "days", f"{file.location}: a date-only end includes that entire day"
                )
                end += DAY - 1
        if end < start:
            raise InputError(
                f"{record.location}: the end, {quote_text(end_text)}, is before the start"
            )
        yield TimeRange(start, end)


def _is_date_only(text: str) -> bool:
    """Return True if `text` is a date without a time of day."""
    return is_date(text) and ":" not in text and sum(map(str.isdigit, text)) <= 8


def _prepend_date(cell: str, date: str) -> str:
    return f"{date} {cell}" if date and _TIME_OF_DAY.fullmatch(cell) else cell
