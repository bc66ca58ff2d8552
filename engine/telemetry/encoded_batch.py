"""The engine's internal form of samples: channels are column indices and categories are codes."""

from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from midwatch.detectors.protocol import Bools, Floats, Ints
from midwatch.engine.telemetry.samples import Codes

# A NumPy structured array, the form of state that both Numba kernels and snapshots support.
Records = NDArray[Any]
Record = np.void  # One element of `Records`. Assigning to its fields writes to the array.
# A flag that admission sets on a sample which is already in the history. It is never stored there.
DUPLICATE = 128
# Set on an infinite sample, for the limit check. Its value is a NaN with the infinity's sign.
INFINITE = 64


class EncodedBatch(msgspec.Struct, frozen=True):
    column: Codes
    time: Ints
    value: Floats  # NaN where the sender flagged the sample invalid or stale.
    flags: NDArray[np.uint8]
    received: Ints  # Wall-clock time of receipt, or 0 if unknown.

    def __len__(self) -> int:
        return len(self.time)

    def __getitem__(self, index: slice | Ints | Bools) -> EncodedBatch:
        return EncodedBatch(*(array[index] for array in msgspec.structs.astuple(self)))

    def select_samples(self, mask: Bools) -> EncodedBatch:
        """Return `self[mask]`, without copying if `mask` selects every sample."""
        return self if mask.all() else self[mask]

    def sort_by_time(self) -> EncodedBatch:
        return self[np.argsort(self.time, kind="stable")]

    @staticmethod
    def from_batches(batches: Sequence[EncodedBatch]) -> EncodedBatch:
        if len(batches) == 1:
            return batches[0]
        return EncodedBatch(
            *map(np.concatenate, zip(*map(msgspec.structs.astuple, batches), strict=True))
        )


def extend_records(records: Records, width: int, **initial: float) -> Records:
    """Extend `records` to at least `width` entries. Fields not in `initial` start at zero."""
    if len(records) >= width:
        return records
    added = np.zeros(width - len(records), records.dtype)
    for name, value in initial.items():
        added[name] = value
    return np.concatenate([records, added])
