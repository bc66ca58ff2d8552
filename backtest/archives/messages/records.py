"""Reads JSON Lines of plain records, such as `{"time": ..., "volts": 27.9}`, as tables."""

from collections.abc import Iterator
from itertools import batched
from typing import Any

import numpy as np
import pyarrow as pa

from midwatch.backtest.archives import limits
from midwatch.backtest.archives.diagnostics import Diagnostics, quote_text
from midwatch.backtest.archives.files import InputPath
from midwatch.backtest.archives.headers import find_time_column
from midwatch.backtest.archives.messages.formats import parse_json, split_lines
from midwatch.backtest.archives.options import ReadOptions
from midwatch.backtest.archives.raw_table import Chunk, Header, RawTable
from midwatch.engine.errors import InputError

_BATCH_LINES = 10_000
_MAX_DEPTH = 8


def read_tables(
    file: InputPath, options: ReadOptions, diagnostics: Diagnostics
) -> Iterator[RawTable]:
    """Yield a table for each batch of lines, with a column for each key."""
    names: dict[str, None] = {}
    for batch in batched(split_lines(file, options), _BATCH_LINES, strict=False):
        rows, numbers = [], []
        for number, payload in batch:
            if payload in (b"[", b"{", b"[{"):
                raise InputError(
                    f"{file.location}, row {number}: {quote_text(payload.decode())} starts JSON "
                    "that spans several lines. Save it with one record on each line"
                )
            document = parse_json(payload)
            for record in document if isinstance(document, list) else [document]:
                if isinstance(record, dict):
                    rows.append(dict(_iterate_leaves("", record, _MAX_DEPTH)))
                    numbers.append(number)
                else:
                    problem = f"{quote_text(payload.decode())} is not a JSON object on one line"
                    diagnostics.report_bad_rows(file.location, number, problem)
        names |= {name: None for row in rows for name in row}
        if len(names) > limits.MAX_COLUMNS or len(names) * len(rows) > limits.MAX_SHEET_CELLS:
            raise InputError(f"{file.location} has too many distinct keys ({len(names):,})")
        if (time := find_time_column(list(names), options)) is None:
            return
        columns = [pa.array([row.get(name) for row in rows], pa.string()) for name in names]
        header = Header(list(names), [], 0, time=time)
        yield RawTable.from_chunk(file.location, header, Chunk(columns, np.array(numbers)))


def _iterate_leaves(name: str, value: Any, max_depth: int) -> Iterator[tuple[str, str]]:
    if max_depth and isinstance(value, dict | list):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            child_name = (
                f"{name}[{key}]" if isinstance(key, int) else f"{name}/{key}" if name else key
            )
            yield from _iterate_leaves(child_name, child, max_depth - 1)
    elif value is not None:
        yield name.encode(errors="replace").decode(), str(value).encode(errors="replace").decode()
