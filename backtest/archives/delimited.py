"""Reads CSV and other delimited text, in chunks of a few megabytes."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import TextIO

import numpy as np
import pyarrow as pa
import pyarrow.csv as arrow_csv

from midwatch.backtest.archives import limits
from midwatch.backtest.archives.diagnostics import Diagnostics, quote_text
from midwatch.backtest.archives.files import InputPath, translate_read_errors
from midwatch.backtest.archives.options import ReadOptions
from midwatch.backtest.archives.raw_table import Chunk, FindHeader, Header, RawTable, Row
from midwatch.backtest.archives.timestamps import is_timestamp
from midwatch.engine.errors import InputError

CHUNK_CHARACTERS = 2**22
CHUNK_CHARACTERS_PER_COLUMN = 1000  # Enough rows per chunk to amortize the per-column overhead.
_TYPICAL_PREAMBLE_ROWS = 100
_SEPARATORS = "\t;|,"  # In order of precedence: a comma is the most likely to be cell content.
_NO_DATA = re.compile(r"[\s,;|\x1a]*|\s*(#|```).*", re.DOTALL)
_OPEN_CELL = re.compile(r'(?:^|[\t;|,]) ?"(?:[^"]|"")*+$')


def read_tables(
    file: InputPath, options: ReadOptions, find_header: FindHeader, diagnostics: Diagnostics
) -> Iterator[RawTable]:
    for max_lines in (_TYPICAL_PREAMBLE_ROWS, limits.MAX_PREAMBLE_ROWS):
        lines = read_leading_lines(file, options, max_lines)
        if any("\0\0" in line or line.count("\0") > len(line) / 3 for line in lines[:1]):
            raise InputError(
                f"{file.location} is not UTF-8 text; specify its encoding with --encoding"
            )
        rows_by_separator = {
            separator: [split_line(line, separator) for line in lines] for separator in _SEPARATORS
        }
        for separator in sorted(
            rows_by_separator,
            key=lambda separator: -_count_consistent_rows(rows_by_separator[separator]),
        ):
            header = find_header(rows_by_separator[separator])
            # A header near the end of `lines` has too few data rows below it to be validated.
            if header and (
                header.first_row < max_lines - 10 or max_lines == limits.MAX_PREAMBLE_ROWS
            ):
                chunks = partial(_read_chunks, file, options, separator, header)
                yield RawTable(file.location, header, chunks, semicolons=separator == ";")
                return


@contextmanager
def open_text(file: InputPath, options: ReadOptions) -> Iterator[TextIO]:
    with translate_read_errors(file.location, LookupError), file.open() as stream:
        try:
            yield io.TextIOWrapper(stream, options.encoding)
        except UnicodeError:
            raise InputError(
                f"{file.location} is not {options.encoding.removesuffix('-sig').upper()} text; "
                "specify its encoding with --encoding, such as utf-16 or cp1252"
            ) from None


def read_line(stream: TextIO, file: InputPath) -> str:
    line = stream.readline(limits.MAX_LINE_LENGTH + 1)
    if len(line) > limits.MAX_LINE_LENGTH:
        raise InputError(
            f"{file.location} has a line of over {limits.MAX_LINE_LENGTH:,} characters"
        )
    return line


def iterate_records(stream: TextIO, file: InputPath) -> Iterator[str]:
    """Yield the lines of `stream`, joining those that a quoted cell spans."""
    while line := read_line(stream, file):
        if line.count('"') % 2 and _OPEN_CELL.search(line):
            line += _read_to_closing_quote(stream, file)
        yield line


def read_leading_lines(file: InputPath, options: ReadOptions, max_lines: int) -> list[str]:
    lines: list[str] = []
    size = 0
    with open_text(file, options) as stream:
        for line in islice(iterate_records(stream, file), max_lines):
            lines.append(line.rstrip("\n"))
            size += len(line)
            if size >= 2**20 and len(lines) >= 8:
                break
    return lines


def split_line(line: str, separator: str) -> Row:
    if '"' not in line:
        return line.split(separator)
    try:
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    except csv.Error:
        return [line]


def _count_consistent_rows(rows: list[Row]) -> int:
    """Return the number of rows that have the most common width above one."""
    return max(Counter(len(row) for row in rows if len(row) > 1).values(), default=0)


def _read_chunks(
    file: InputPath, options: ReadOptions, separator: str, header: Header, diagnostics: Diagnostics
) -> Iterator[Chunk]:
    width, rows_read = len(header.names), header.first_row
    with open_text(file, options) as stream:
        for _ in islice(iterate_records(stream, file), rows_read):
            pass
        while text := stream.read(max(CHUNK_CHARACTERS, width * CHUNK_CHARACTERS_PER_COLUMN)):
            text += read_line(stream, file)
            if '"' in text:
                text += _read_to_closing_quote(stream, file) if text.count('"') % 2 else ""
                text = text.replace(f'{separator} "', f'{separator}"')
            yield (
                chunk := parse_rows(text, separator, header, file.location, rows_read, diagnostics)
            )
            rows_read += len(chunk.rows)


def parse_rows(
    text: str,
    separator: str,
    header: Header,
    location: str,
    rows_read: int,
    diagnostics: Diagnostics,
) -> Chunk:
    """Parse whole rows, which follow `rows_read` others in their file."""
    columns = _parse_regular_rows(text, separator, len(header.names)) or _parse_irregular_rows(
        text, separator, header, location, rows_read, diagnostics
    )
    return Chunk(columns, np.arange(len(columns[0])) + rows_read + 1)


def _read_to_closing_quote(stream: TextIO, file: InputPath) -> str:
    """Read to the end of a multi-line quoted cell. Bounded, since an inch mark never closes."""
    rest = ""
    while rest.count('"') % 2 == 0 and len(rest) < 10**4 and (line := read_line(stream, file)):
        rest += line
    return rest


def _parse_regular_rows(text: str, separator: str, width: int) -> list[pa.Array] | None:
    """Fast path: parse with Arrow. Return None unless every row has `width` cells."""
    names = list(map(str, range(width)))
    content = text.encode()
    try:
        table = arrow_csv.read_csv(
            pa.BufferReader(content),
            arrow_csv.ReadOptions(
                column_names=names, use_threads=False, block_size=len(content) + 1
            ),
            arrow_csv.ParseOptions(
                delimiter=separator, newlines_in_values=True, ignore_empty_lines=False
            ),
            arrow_csv.ConvertOptions(
                check_utf8=False,
                column_types=dict.fromkeys(names, pa.string()),
                null_values=["", " "],
                strings_can_be_null=True,
            ),
        )
    except pa.ArrowInvalid:
        return None
    # With an unclosed quote, Arrow silently reads the following rows as part of one cell.
    if '"' in text and len(table) < text.count("\n") + (not text.endswith("\n")):
        return None
    return [column.combine_chunks() for column in table.columns]


def _check_multiline_cells(row: Row, separator: str) -> None:
    """Reject a cell that contains data rows, which two stray quotes have joined."""
    for line in (line for cell in row for line in cell.split("\n")[1:]):
        if separator in line and any(map(is_timestamp, line.split(separator)[:3])):
            raise csv.Error(f"the row {quote_text(line)} is inside a quoted cell")


def _parse_irregular_rows(
    text: str,
    separator: str,
    header: Header,
    location: str,
    rows_read: int,
    diagnostics: Diagnostics,
) -> list[pa.Array]:
    """Slow path. Blank, comment and rejected rows become empty rows, to preserve row numbers."""
    width = len(header.names)
    min_width = width - header.optional
    rows: list[Row] = []
    line_count = 0
    reader = csv.reader(io.StringIO(text), delimiter=separator, strict=True)
    try:
        for row in reader:
            if reader.line_num > line_count + 1:
                _check_multiline_cells(row, separator)
            line_count = reader.line_num
            if header.realign and 1 < len(row) < width:
                row = header.realign(row)
            if len(row) != width:
                line = separator.join(row)
                if _NO_DATA.fullmatch(line):
                    row = []
                elif any(map(str.strip, row[width:])) or len(row) < min_width:
                    problem = f"{quote_text(line)} has {len(row)} cells where {width} are expected"
                    diagnostics.report_bad_rows(location, rows_read + len(rows) + 1, problem)
                    row = []
                row = row[:width] + [""] * (width - len(row))
            rows.append(row)
    except csv.Error as error:
        raise InputError(
            f"{location}, row {rows_read + len(rows) + 1}: unclosed or misplaced quote ({error})"
        ) from None
    columns = zip(*rows, strict=True)
    return [pa.array([cell or None for cell in cells], pa.string()) for cells in columns]
