"""OpenC3 COSMOS's Data Extractor. Targets are sources, and channels are named PACKET/ITEM."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from midwatch.backtest.archives.diagnostics import Diagnostics, quote_text
from midwatch.backtest.archives.exporters.structured_cells import expand_structured_cells
from midwatch.backtest.archives.name_normalization import clean_text
from midwatch.backtest.archives.raw_table import Chunk, Header, RawTable, Roles, Row, cast_to_text
from midwatch.engine.errors import InputError

# In order of precedence. Older versions write no TIME column, only the items that were selected.
_TIME_ITEMS = (
    "TIME",
    "PACKET_TIMESECONDS",
    "PACKET_TIMEFORMATTED",
    "RECEIVED_TIMESECONDS",
    "RECEIVED_TIMEFORMATTED",
)
_FULL_NAME = re.compile(r"([A-Z0-9_-]+) ([A-Z0-9_-]+) ([A-Z0-9_][^a-z]*)")


def matches_headers(headers: Row) -> bool:
    names = _clean_headers(headers)
    is_normal = names[:2] == ["TARGET", "PACKET"] or names[:3] == ["TIME", "TARGET", "PACKET"]
    return is_normal or (
        len(names) > 1
        and all(map(_FULL_NAME.fullmatch, names))
        and any(name.endswith(_TIME_ITEMS[1:]) for name in names)
    )


def adapt_header(header: Header) -> Header:
    """A row ends at the last item of its packet."""
    return header._replace(optional=len(header.names) - 1)


def convert_table(table: RawTable) -> Iterator[RawTable]:
    table = replace(table, header=table.header._replace(names=_clean_headers(table.header.names)))
    if "TARGET" in table.header.names[:2]:
        yield _assign_roles(_merge_item_columns(_undo_fill_down(table)))
        return
    # Full Column Names: each packet has its own columns, among them its own time item.
    items_by_packet: dict[tuple[str, str], dict[int, str]] = {}
    for index, header in enumerate(table.header.names):
        target, packet, item = header.split(" ", 2)
        items_by_packet.setdefault((target, packet), {})[index] = item
    for (target, packet), items in items_by_packet.items():
        part = table.select_columns(list(items))
        part = replace(part, header=part.header._replace(names=list(items.values())))
        yield _assign_roles(part.append_constants({"TARGET": target, "PACKET": packet}), True)


def _clean_headers(headers: Row) -> Row:
    """Remove the `% ` of the Matlab Header option."""
    return [clean_text(header).removeprefix("% ") for header in headers]


def _assign_roles(table: RawTable, has_other_packets: bool = False) -> RawTable:
    names = table.header.names
    times = [names.index(name) for name in _TIME_ITEMS if name in names]
    if not times:
        raise InputError(
            f"{table.location} has no time for {quote_text(', '.join(names))}. Export it again "
            "with Normal Columns, or with the PACKET_TIMESECONDS item of each packet"
        )
    target, packet = names.index("TARGET"), names.index("PACKET")

    def clear_other_rows(columns: Sequence[pa.Array]) -> list[pa.Array]:
        is_own_row = columns[times[0]].is_valid()
        return [
            pc.if_else(is_own_row, column, None) if index in (target, packet) else column
            for index, column in enumerate(columns)
        ]

    table = table.map_columns(names, clear_other_rows) if has_other_packets else table
    roles = Roles(times[0], target, groups=[packet], skipped=times[1:])
    return replace(expand_structured_cells(table), roles=roles)


def _merge_item_columns(table: RawTable) -> RawTable:
    """Merge the columns of equally named items, which belong to different packets."""
    indices_by_name: dict[str, list[int]] = {}
    for index, name in enumerate(table.header.names):
        indices_by_name.setdefault(name, []).append(index)
    if len(indices_by_name) == len(table.header.names):
        return table

    def merge_columns(columns: Sequence[pa.Array]) -> list[pa.Array]:
        merged = []
        for name, indices in indices_by_name.items():
            merged.append(pc.coalesce(*(cast_to_text(columns[index]) for index in indices)))
            if sum(pc.count(columns[i]).as_py() for i in indices) > pc.count(merged[-1]).as_py():
                raise InputError(
                    f"{table.location}: a row has two values of {quote_text(name)}. Export it "
                    "again without Fill Down"
                )
        return merged

    return table.map_columns(list(indices_by_name), merge_columns)


def _undo_fill_down(table: RawTable) -> RawTable:
    """Clear the cells that Fill Down copied into the rows of other packets."""
    first_item = table.header.names.index("PACKET") + 1
    if not _is_filled_down(table.read_first_chunk(), first_item):
        return table

    def read_chunks(diagnostics: Diagnostics) -> Iterator[Chunk]:
        owners: dict[int, pa.Scalar] = {}  # An item belongs to the packet of its first value.
        for chunk in table.read_chunks(diagnostics):
            columns, packets = list(chunk.columns), _get_packets(chunk.columns, first_item)
            for index, column in enumerate(columns[first_item:], first_item):
                if column.null_count < len(column):
                    owner = owners.setdefault(index, packets.filter(column.is_valid())[0])
                    columns[index] = pc.if_else(pc.equal(packets, owner), column, None)
            yield Chunk(columns, chunk.rows)

    return replace(table, read_chunks=read_chunks)


def _get_packets(columns: Sequence[pa.Array], first_item: int) -> pa.Array:
    names = (cast_to_text(column).fill_null("") for column in columns[first_item - 2 : first_item])
    return pc.binary_join_element_wise(*names, " ")


def _is_filled_down(columns: Sequence[pa.Array], first_item: int) -> bool:
    """Return True if each packet has items, and every other packet's row repeats their values."""
    if not columns:
        return False
    packets = np.asarray(_get_packets(columns, first_item).dictionary_encode().indices)
    owners = set()
    for column in columns[first_item:]:
        if column.null_count == len(column):
            continue
        owners.add(owner := packets[np.asarray(column.is_valid()).argmax()])
        texts = cast_to_text(column).fill_null("")
        if (np.asarray(pc.not_equal(texts[1:], texts[:-1])) & (packets[1:] != owner)).any():
            return False
    return len(owners) == int(packets.max()) + 1 > 1
