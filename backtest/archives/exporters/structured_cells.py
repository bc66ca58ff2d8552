"""Splits cells such as `[1, 2]` and `x : 1, y : 2` into columns, named as live channels are."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache

import pyarrow as pa
import pyarrow.compute as pc

from midwatch.backtest.archives import limits
from midwatch.backtest.archives.diagnostics import Diagnostics
from midwatch.backtest.archives.raw_table import RawTable, cast_to_text
from midwatch.engine.errors import InputError

# An array, or a Yamcs aggregate, which has no enclosing braces.
_STRUCTURED_CELL = r"^(\[.*\]|\w+ : (.*, \w+ : .*|[-\d.E]+))$"
_MEMBER = re.compile(r"((?:\w+ : )*)(\w+) : (.*)")
_MAX_DEPTH = 8


def expand_structured_cells(table: RawTable) -> RawTable:
    """Return `table` with a column appended for each member of its arrays and aggregates."""
    if not any(_has_structured_cells(column) for column in table.read_first_chunk()):
        return table
    members: dict[tuple[int, str], None] = {}  # Column index and name suffix.
    for chunk in table.read_chunks(Diagnostics(skip_bad_rows=True)):
        for index, column in enumerate(chunk.columns):
            for cell in column.unique().to_pylist() if _has_structured_cells(column) else ():
                members |= {(index, suffix): None for suffix in _parse_members(cell) if suffix}
        if len(members) > limits.MAX_COLUMNS:
            raise InputError(f"{table.location} has over {limits.MAX_COLUMNS:,} array elements")
    structured_indices = {index for index, _ in members}

    def expand_columns(columns: Sequence[pa.Array]) -> list[pa.Array]:
        parsed = {
            index: list(map(_parse_members, cast_to_text(columns[index]).to_pylist()))
            for index in structured_indices
        }

        def get_member(index: int, suffix: str) -> pa.Array:
            return pa.array([cell.get(suffix) for cell in parsed[index]], pa.string())

        return [
            *(get_member(i, "") if i in parsed else column for i, column in enumerate(columns)),
            *(get_member(*member) for member in members),
        ]

    names = table.header.names
    return table.map_columns(names + [names[i] + suffix for i, suffix in members], expand_columns)


def _has_structured_cells(column: pa.Array) -> bool:
    return pa.types.is_string(column.type) and bool(
        pc.any(pc.match_substring_regex(column.drop_null()[:100], _STRUCTURED_CELL)).as_py()
    )


@lru_cache(maxsize=1024)
def _parse_members(cell: str | None) -> dict[str, str]:
    """Return the leaves of `cell` by name suffix. A plain cell has the suffix ""."""
    return dict(_iterate_leaves("", cell, _MAX_DEPTH)) if cell else {}


def _iterate_leaves(suffix: str, text: str, max_depth: int) -> Iterator[tuple[str, str]]:
    if not max_depth or not re.match(_STRUCTURED_CELL, text):
        yield suffix, text
        return
    is_array = text.startswith("[")
    index, parents, element_keys = -1, "", set[str]()
    for part in map(str.strip, _split_top_level(text[1:-1] if is_array else text)):
        key = ""
        if member := _MEMBER.fullmatch(part):
            # The text does not mark where a nested aggregate ends, so it extends to the next one.
            parents = member[1].replace(" : ", "/") or parents
            key, part = f"/{parents}{member[2]}", member[3]
        # In an array of aggregates, a repeated member starts the next element.
        if index < 0 or not key or key in element_keys:
            index, element_keys = index + 1, set()
        element_keys.add(key)
        element = f"[{index}]" if is_array or index else ""
        yield from _iterate_leaves(suffix + element + key, part, max_depth - 1)


def _split_top_level(text: str) -> Iterator[str]:
    depth = start = 0
    for mark in re.finditer(r"[\[\],]", text):
        depth += (mark[0] == "[") - (mark[0] == "]")
        if mark[0] == "," and not depth:
            yield text[start : mark.start()]
            start = mark.end()
    yield text[start:]
