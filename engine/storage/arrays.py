"""NumPy arrays as bytes, in the NPY format and without pickle."""

import io
import math
import struct
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

# Appended to an array with an aligned dtype. NPY does not record alignment, and Numba would
# recompile every kernel for the unaligned type.
_ALIGNED_SUFFIX = b"A"
_HEADER_PREFIX = struct.Struct("<8xI")  # NPY 2.0: the magic string, then the header's length.
# Sources repeat the same headers, and parsing one takes longer than copying most arrays.
_MAX_CACHED_HEADERS = 4096


def encode_array(array: NDArray[Any]) -> bytes:
    """Like `np.save`, with fewer copies: alarms are delayed while a checkpoint is encoded."""
    array = np.require(array, None, "C")
    header = _format_header(array.dtype, array.shape)
    suffix = _ALIGNED_SUFFIX if array.dtype.isalignedstruct else b""
    return b"".join([header, array.reshape(-1).view(np.uint8).data, suffix])


def decode_array(data: bytes) -> NDArray[Any]:
    """Return a writable array. `view` refuses a dtype that holds Python objects."""
    start = _HEADER_PREFIX.size + _HEADER_PREFIX.unpack_from(data)[0]
    shape, dtype, aligned_dtype = _parse_header(data[:start])
    end = start + math.prod(shape) * dtype.itemsize
    is_aligned = data[end:] == _ALIGNED_SUFFIX
    # Copied as bytes, because NumPy copies records one field at a time.
    content = np.frombuffer(data, np.uint8, end - start, start).copy()
    return content.view(aligned_dtype if is_aligned else dtype).reshape(shape)


@lru_cache(_MAX_CACHED_HEADERS)
def _format_header(dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes:
    header = io.BytesIO()
    fields = {"descr": npy.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
    npy.write_array_header_2_0(header, fields)
    return header.getvalue()


@lru_cache(_MAX_CACHED_HEADERS)
def _parse_header(header: bytes) -> tuple[tuple[int, ...], np.dtype[Any], np.dtype[Any]]:
    """Return the shape, the dtype, and the dtype with aligned fields."""
    npy.read_magic(buffer := io.BytesIO(header))
    shape, _, dtype = npy.read_array_header_2_0(buffer)
    return shape, dtype, _align_dtype(dtype)


def _align_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    if dtype.names is None:
        return dtype
    fields = [(name, _align_dtype(dtype[name].base), dtype[name].shape) for name in dtype.names]
    return np.dtype(fields, align=True)
