"""Reads Excel workbooks. A column that is not all numeric becomes text and is parsed as CSV is."""

import re
import zipfile
from collections.abc import Iterator, Sequence
from datetime import date, time
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook

from midwatch.backtest.archives import limits
from midwatch.backtest.archives.diagnostics import Diagnostics, quote_text
from midwatch.backtest.archives.files import InputPath, check_expansion, translate_read_errors
from midwatch.backtest.archives.options import ReadOptions
from midwatch.backtest.archives.raw_table import Chunk, FindHeader, Header, RawTable
from midwatch.engine.errors import InputError

_CHUNK_CELLS = 2**18
# Matches a cell with content, but not one that only has a style.
_FILLED_CELL = re.compile(rb"""\br=["']([A-Za-z]{1,7})(\d{1,10})["'][^<>/]*>""")


def read_tables(
    file: InputPath, options: ReadOptions, find_header: FindHeader, diagnostics: Diagnostics
) -> Iterator[RawTable]:
    with file.open_seekable() as path, translate_read_errors(file.location, CalamineError):
        if zipfile.is_zipfile(path):
            _check_size(file, path)
        with (
            path.open("rb") as stream,
            CalamineWorkbook.from_filelike(stream) as workbook,
        ):
            for name in workbook.sheet_names:
                sheet = workbook.get_sheet_by_name(name, load_merged_cells=False)
                preamble = islice(_iterate_rows(sheet), limits.MAX_SHEET_PREAMBLE_ROWS)
                leading_rows = [list(map(_format_cell, row)) for row in preamble]
                if header := find_header(leading_rows):
                    has_multiple_sheets = len(workbook.sheet_names) > 1
                    location = (
                        f"{file.location}, sheet {quote_text(name)}"
                        if has_multiple_sheets
                        else file.location
                    )
                    chunks = partial(_read_chunks, sheet, header)
                    yield RawTable(
                        location, header, chunks, sheet=name if has_multiple_sheets else None
                    )
                elif leading_rows:
                    diagnostics.add_note(
                        "sheets", f"{file.location}: sheet {quote_text(name)} is not read"
                    )


def _check_size(file: InputPath, path: Path) -> None:
    """Reject oversized sheets: Calamine allocates the bounding rectangle of the filled cells."""
    with zipfile.ZipFile(path) as workbook:
        entries = workbook.infolist()
        check_expansion(
            file.location, path.stat().st_size, sum(entry.file_size for entry in entries)
        )
        if not any(entry.filename.lower() == "xl/workbook.xml" for entry in entries):
            raise InputError(f"{file.location} is not an .xlsx workbook; save it as one")
        for entry in entries:
            width = height = 0
            with workbook.open(entry) as stream:
                previous_tail = b""
                while block := stream.read(2**22):
                    if cells := _FILLED_CELL.findall(previous_tail + block):
                        letters, rows = map(set, zip(*cells, strict=True))
                        width = max(width, *map(_parse_column_letters, letters))
                        height = max(height, *map(int, rows))
                    previous_tail = block[-200:]
            if width * height > limits.MAX_SHEET_CELLS:
                raise InputError(
                    f"{file.location} has a sheet of {height:,} rows by {width:,} columns; "
                    f"the limit is {limits.MAX_SHEET_CELLS:,} cells. Save it as CSV"
                )


def _parse_column_letters(letters: bytes) -> int:
    return sum((letter - 64) * 26**power for power, letter in enumerate(letters.upper()[::-1]))


def _iterate_rows(sheet: CalamineSheet) -> Iterator[Sequence[object]]:
    return iter(()) if sheet.start is None else sheet.iter_rows()


def _format_cell(cell: object) -> str:
    if isinstance(cell, float):
        return repr(cell).removesuffix(".0")
    return cell.isoformat() if isinstance(cell, (date, time)) else str(cell)


def _to_arrow_column(cells: Sequence[object]) -> pa.Array:
    filled = [None if cell == "" else cell for cell in cells] if "" in cells else cells
    if set(map(type, filled)) <= {float, type(None)}:
        return pa.array(filled, pa.float64())
    return pa.array([_format_cell(cell) or None for cell in cells], pa.string())


def _read_chunks(sheet: CalamineSheet, header: Header, diagnostics: Diagnostics) -> Iterator[Chunk]:
    rows_read = header.first_row
    rows = islice(_iterate_rows(sheet), rows_read, None)
    while chunk := list(islice(rows, max(_CHUNK_CELLS // len(header.names), 64))):
        columns = list(map(_to_arrow_column, zip(*chunk, strict=True)))
        yield Chunk(columns, np.arange(len(chunk)) + rows_read + 1)
        rows_read += len(chunk)
