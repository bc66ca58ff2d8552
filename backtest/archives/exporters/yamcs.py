"""Yamcs's parameter export: `Time`, then each parameter with optional _RAW and _MONITORING."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from midwatch.backtest.archives.exporters.structured_cells import expand_structured_cells
from midwatch.backtest.archives.raw_table import Header, RawTable, Roles, Row


def matches_headers(headers: Row) -> bool:
    has_qualified_names = len(headers) > 1 and all(name.startswith("/") for name in headers[1:])
    return headers[0] == "Time" and (has_qualified_names or bool(_find_monitoring(headers)))


def adapt_header(header: Header) -> Header:
    """Yamcs omits the _MONITORING cell of an absent parameter, which shifts the later cells."""
    return header._replace(realign=partial(_realign_row, _find_monitoring(header.names)))


def convert_table(table: RawTable) -> Iterator[RawTable]:
    # _MONITORING is the result of Yamcs's own limit check, not telemetry.
    roles = Roles(time=0, skipped=list(_find_monitoring(table.header.names)))
    yield replace(expand_structured_cells(table), roles=roles)


def _find_monitoring(headers: Row) -> dict[int, int]:
    """Return the index of each _MONITORING column, with the index of its parameter's column."""
    return {
        index: index - distance
        for index, header in enumerate(headers)
        for distance in (1, 2)
        if index > distance and header == f"{headers[index - distance]}_MONITORING"
    }


def _realign_row(monitoring_columns: dict[int, int], row: Row) -> Row:
    row = list(row)
    for index, parameter_index in monitoring_columns.items():
        if index <= len(row) and not row[parameter_index]:
            row.insert(index, "")
    return row
