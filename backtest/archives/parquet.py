"""Reads Parquet files in batches."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from midwatch.backtest.archives import limits
from midwatch.backtest.archives.diagnostics import Diagnostics, quote_text
from midwatch.backtest.archives.files import InputPath, check_expansion, translate_read_errors
from midwatch.backtest.archives.options import ReadOptions
from midwatch.backtest.archives.raw_table import Chunk, FindHeader, Header, RawTable
from midwatch.engine.errors import InputError
from midwatch.engine.storage.arrow import SCHEMA

CHUNK_CELLS = 2**20
_LAYOUT_KEY = b"midwatch.layout"


def read_tables(
    file: InputPath, options: ReadOptions, find_header: FindHeader, diagnostics: Diagnostics
) -> Iterator[RawTable]:
    with file.open_seekable() as path:
        with translate_read_errors(file.location), path.open("rb") as stream:
            metadata = pq.read_metadata(stream)
            schema = metadata.schema.to_arrow_schema()
            _validate_metadata(file, metadata, schema)
            time_columns = [
                index for index, field in enumerate(schema) if _is_time_type(field.type)
            ]
        header = Header(
            list(schema.names), [], 0, time=time_columns[0] if len(time_columns) == 1 else None
        )
        chunks = partial(_read_chunks, file.location, path, schema)
        yield RawTable(file.location, header, chunks, typed=True)


def _is_time_type(data_type: pa.DataType) -> bool:
    return bool(pa.types.is_timestamp(data_type) or pa.types.is_date(data_type))


def _validate_metadata(file: InputPath, metadata: pq.FileMetaData, schema: pa.Schema) -> None:
    if (schema.metadata or {}).get(_LAYOUT_KEY, b"1") != SCHEMA.metadata[_LAYOUT_KEY]:
        raise InputError(f"{file.location} was written by a newer Midwatch")
    for field in schema:
        if pa.types.is_nested(field.type):
            raise InputError(
                f"{file.location}: column {quote_text(field.name)} contains lists or records"
            )
    size = file.path.stat().st_size
    groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    check_expansion(
        file.location, size, max((group.total_byte_size for group in groups), default=0)
    )
    cells = sum(group.num_rows for group in groups) * len(schema)
    if cells > max(limits.MAX_PARQUET_CELLS, limits.MAX_PARQUET_CELLS_PER_BYTE * size):
        raise InputError(
            f"{file.location} claims {cells:,} cells in {size:,} bytes; "
            f"the limit is {limits.MAX_PARQUET_CELLS_PER_BYTE:,} per byte"
        )


def _read_chunks(
    location: str, path: Path, schema: pa.Schema, diagnostics: Diagnostics
) -> Iterator[Chunk]:
    text_types = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
    text_columns = [field.name for field in schema if field.type in text_types]
    batch_rows, rows_read = max(CHUNK_CELLS // len(schema), 256), 0
    with translate_read_errors(location), path.open("rb") as stream:
        file = pq.ParquetFile(
            stream, read_dictionary=text_columns, buffer_size=2**16, pre_buffer=False
        )
        for batch in file.iter_batches(batch_rows, use_threads=False):
            batch.validate(full=True)
            yield Chunk(batch.columns, np.arange(rows_read + 1, rows_read + len(batch) + 1))
            rows_read += len(batch)
