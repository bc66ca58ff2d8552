"""Writes an archive as one long Parquet table."""

import os
from collections.abc import Callable
from pathlib import Path

import pyarrow.parquet as pq

from midwatch.backtest.archives.archive import Archive
from midwatch.engine.errors import InputError
from midwatch.engine.storage.arrow import PARQUET_OPTIONS, SCHEMA, to_arrow


def write_parquet(archive: Archive, path: Path, on_progress: Callable[[float], None]) -> None:
    """Write `archive` to `path` atomically. `on_progress` receives the fraction written."""
    total_count, written_count = sum(map(archive.get_sample_count, archive.sources)), 0
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with (
            temporary_path.open("wb") as file,
            pq.ParquetWriter(file, SCHEMA, **PARQUET_OPTIONS) as writer,
        ):
            for source in archive.sources:
                for block in archive.read_blocks(source):
                    writer.write_table(to_arrow(source, block))
                    written_count += len(block)
                    on_progress(written_count / total_count)
        temporary_path.replace(path)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from None
    finally:
        temporary_path.unlink(missing_ok=True)
