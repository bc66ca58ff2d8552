"""Temporary files with the gridded rows of an archive, shared by the jobs of one command."""

import fcntl
import shutil
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import mkdtemp
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import DTypeLike, NDArray

from midwatch.detectors.protocol import Rows
from midwatch.engine.telemetry.cached_grid import CachedGrid, Segment
from midwatch.engine.telemetry.grid import Grid, GridFactory, GridState

# Of the disk space that was free at the start. A sparse source has many more cells than samples.
_MAX_DISK_FRACTION = 0.25


class GridCache:
    """A small, picklable handle. The files are deleted with the original object."""

    def __init__(self) -> None:
        self._directory = Path(mkdtemp(prefix="midwatch-", suffix=".grid"))
        self._min_free_bytes = (1 - _MAX_DISK_FRACTION) * shutil.disk_usage(self._directory).free
        weakref.finalize(self, shutil.rmtree, self._directory, ignore_errors=True)

    def get_grid_factory(self) -> GridFactory:
        """A worker on another host cannot access the files, so it builds its own grid."""
        return partial(CachedGrid, self._get_segment) if self._directory.exists() else Grid

    def _get_segment(self, key: str, compute_segment: Callable[[], Segment]) -> Segment:
        # The lock makes a concurrent job wait for the segment, instead of computing it too.
        with (self._directory / f"{key}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if (path := self._directory / key).exists():
                with path.open("rb") as file:
                    return _read_segment(file)
            segment = compute_segment()
            if shutil.disk_usage(self._directory).free > self._min_free_bytes:
                # A worker can be killed, or the disk fill up, so only a complete file is renamed.
                with suppress(OSError):
                    with (partial_path := path.with_suffix(".partial")).open("wb") as file:
                        _write_segment(file, segment)
                    partial_path.rename(path)
            return segment


def _write_segment(file: BinaryIO, segment: Segment) -> None:
    rows, state = segment.rows, segment.state
    header = np.array([segment.stop, *rows.values.shape, len(state.columns)], np.int64)
    cells = (rows.time, rows.values, rows.fresh, rows.after_gap)
    for array in (header, *cells, state.grid_record, state.columns):
        file.write(array.ravel().view(np.uint8))


def _read_segment(file: BinaryIO) -> Segment:
    def read_array(dtype: DTypeLike, *shape: int) -> NDArray[Any]:
        return np.fromfile(file, dtype, int(np.prod(shape))).reshape(shape)

    stop, row_count, width, column_count = read_array(np.int64, 4).tolist()
    rows = Rows(
        read_array(np.int64, row_count),
        read_array(np.float64, row_count, width),
        read_array(bool, row_count, width),
        read_array(bool, row_count),
    )
    empty = GridState()
    grid_record = read_array(empty.grid_record.dtype, 1)
    return Segment(
        stop, rows, GridState(grid_record, read_array(empty.columns.dtype, column_count))
    )
