"""Lossless conversion between `Samples` and an Arrow table in the archive layout."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from midwatch.engine.telemetry.samples import (
    INVALID,
    NO_CATEGORY,
    NO_TIMESTAMP,
    PLAYBACK,
    QUEUED,
    STALE,
    Codes,
    Samples,
)


class FlagColumn(NamedTuple):
    bit: int  # A bit of `Samples.flags`.
    value_when_set: bool  # The column's value when the bit is set.


NAME_TYPE = pa.dictionary(pa.int32(), pa.string())
TIMESTAMP_TYPE = pa.timestamp("ns", "UTC")
FLAG_COLUMNS = {
    "valid": FlagColumn(INVALID, False),
    "playback": FlagColumn(PLAYBACK, True),
    "stale": FlagColumn(STALE, True),
    "unstamped": FlagColumn(NO_TIMESTAMP, True),
    "queued": FlagColumn(QUEUED, True),
}
SCHEMA = pa.schema(
    [
        ("source", NAME_TYPE),
        ("time", TIMESTAMP_TYPE),
        ("channel", NAME_TYPE),
        ("value", pa.float64()),
        ("text", NAME_TYPE),
        ("unit", NAME_TYPE),
        *((name, pa.bool_()) for name in FLAG_COLUMNS),
        ("received", TIMESTAMP_TYPE),
    ],
    metadata={"midwatch.layout": "1"},
)
# Keyword arguments for pyarrow's Parquet writers, chosen for SCHEMA.
PARQUET_OPTIONS = {
    "compression": "zstd",
    "use_dictionary": ["source", "channel", "value", "text", "unit"],
    "column_encoding": {"time": "DELTA_BINARY_PACKED", "received": "DELTA_BINARY_PACKED"},
}


def to_arrow(source: str, samples: Samples) -> pa.Table:
    row_count = len(samples)
    columns = {
        "source": _to_dictionary_array(np.zeros(row_count, np.int32), [source]),
        "time": pa.array(samples.time, TIMESTAMP_TYPE),
        "channel": _to_dictionary_array(samples.channel, samples.names),
        "value": pa.array(samples.value, pa.float64()),
    }
    for name, flag in FLAG_COLUMNS.items():
        columns[name] = pa.array((samples.flags & flag.bit != 0) == flag.value_when_set)
    if samples.category is not None:
        columns["text"] = _to_dictionary_array(samples.category, samples.categories)
    if samples.units:
        units = {unit: code for code, unit in enumerate(dict.fromkeys(samples.units.values()))}
        codes = [units.get(samples.units.get(name, ""), NO_CATEGORY) for name in samples.names]
        columns["unit"] = _to_dictionary_array(
            np.array(codes, np.int32)[samples.channel], list(units)
        )
    if samples.received is not None:
        columns["received"] = pa.array(samples.received, TIMESTAMP_TYPE)
    arrays = [
        columns[field.name] if field.name in columns else pa.nulls(row_count, field.type)
        for field in SCHEMA
    ]
    return pa.Table.from_arrays(arrays, schema=SCHEMA)


def from_arrow(table: pa.Table) -> Samples:
    """Convert one source's rows, keeping their order. Columns after `value` are optional.

    The result's `names` and `categories` may have entries that no row uses.
    """

    def has_values(name: str) -> bool:
        return name in table.column_names and table[name].null_count < len(table)

    names, channel = decode_names(table["channel"])
    timestamps = table["time"].cast(TIMESTAMP_TYPE)
    time = timestamps.cast(pa.int64()).to_numpy()
    flags = np.zeros(len(table), np.uint8)
    for name, flag in FLAG_COLUMNS.items():
        if has_values(name):
            column = table[name]
            column = column.fill_null(not flag.value_when_set) if column.null_count else column
            flags |= (column.to_numpy() == flag.value_when_set) * np.uint8(flag.bit)
    categories, category = decode_names(table["text"]) if has_values("text") else ([], None)
    received = None
    if has_values("received"):
        received = (
            pc.coalesce(table["received"].cast(TIMESTAMP_TYPE), timestamps)
            .cast(pa.int64())
            .to_numpy()
        )
    units = {}
    if has_values("unit"):
        unit_names, unit = decode_names(table["unit"])
        last_unit = np.full(len(names), NO_CATEGORY, np.int32)
        last_unit[channel[unit != NO_CATEGORY]] = unit[unit != NO_CATEGORY]
        units = {
            names[i]: unit_names[last_unit[i]] for i in np.flatnonzero(last_unit != NO_CATEGORY)
        }
    value = table["value"].cast(pa.float64()).to_numpy()
    return Samples(names, channel, time, value, flags, categories, category, received, units)


def decode_names(column: pa.Array | pa.ChunkedArray) -> tuple[list[str], Codes]:
    """Return a text column's distinct values and each row's index into them (-1 for null)."""
    if not pa.types.is_dictionary(column.type):
        column = column.dictionary_encode()
    if isinstance(column, pa.ChunkedArray):
        column = column.combine_chunks()
    return column.dictionary.to_pylist(), to_numpy(column.indices.cast(pa.int32()), NO_CATEGORY)


def to_numpy(column: pa.Array, null_value: float) -> NDArray[Any]:
    """Return a read-only view of a numeric column. Arrow's own conversion imports pandas."""
    return np.from_dlpack(column.fill_null(null_value) if column.null_count else column)


def _to_dictionary_array(codes: Codes, dictionary: Sequence[str]) -> pa.Array:
    indices = pa.array(codes, pa.int32(), mask=codes == NO_CATEGORY)
    return pa.DictionaryArray.from_arrays(indices, pa.array(dictionary, pa.string()))
