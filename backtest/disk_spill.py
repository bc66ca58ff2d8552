"""Moves a replay's history into memory-mapped temporary files once it exceeds a memory limit."""

import weakref
from dataclasses import replace
from tempfile import TemporaryFile

import numpy as np
from numpy.typing import NDArray

from midwatch.engine.telemetry.samples import Samples

MAX_MEMORY_BYTES = 512 * 2**20
_FILE_BYTES = 128 * 2**20  # Many blocks use one file, since each mapping holds a descriptor.
_ALIGNMENT = 8


class DiskSpill:
    """The files are unnamed, and each is deleted when the last block in it is released."""

    def __init__(self, max_memory_bytes: int = MAX_MEMORY_BYTES) -> None:
        self._available_bytes = max_memory_bytes
        self._unused_mapping: NDArray[np.uint8] = np.empty(0, np.uint8)

    def spill_block(self, block: Samples) -> Samples:
        """Return `block` if it fits within the memory limit, or else a file-backed copy."""
        columns = (block.channel, block.time, block.value, block.flags, block.category)
        byte_count = sum(column.nbytes for column in columns if column is not None)
        if byte_count > self._available_bytes:
            return replace(
                block,
                channel=self._copy_to_file(block.channel),
                time=self._copy_to_file(block.time),
                value=self._copy_to_file(block.value),
                flags=self._copy_to_file(block.flags),
                category=None if block.category is None else self._copy_to_file(block.category),
            )
        self._available_bytes -= byte_count
        weakref.finalize(block, self._release_bytes, byte_count)
        return block

    def _release_bytes(self, byte_count: int) -> None:
        self._available_bytes += byte_count

    def _copy_to_file[ScalarT: np.generic](self, column: NDArray[ScalarT]) -> NDArray[ScalarT]:
        aligned_bytes = column.nbytes + -column.nbytes % _ALIGNMENT
        if aligned_bytes > len(self._unused_mapping):
            with TemporaryFile(prefix="midwatch-") as file:
                # Not a sparse file, so that a full disk raises OSError here and not SIGBUS later.
                file.write(bytes(max(aligned_bytes, _FILE_BYTES)))
                file.flush()
                self._unused_mapping = np.asarray(np.memmap(file, np.uint8, "r+"))
        copy = self._unused_mapping[: column.nbytes].view(column.dtype)
        self._unused_mapping = self._unused_mapping[aligned_bytes:]
        copy[:] = column
        return copy
