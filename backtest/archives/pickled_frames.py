"""Loads a zipped, pickled, single-column pandas frame, allowing only a fixed set of globals."""

import io
import pickle
import pickletools
import warnings
import zipfile
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
lazy import pandas as pd

from midwatch.backtest.archives import limits
from midwatch.backtest.archives.diagnostics import quote_text
from midwatch.backtest.archives.files import InputPath, check_expansion, translate_read_errors
from midwatch.engine.errors import InputError

# The globals that pandas 1.5 to 3 need for numeric, text or categorical frames with a time index.
_ALLOWED_GLOBALS = {
    "builtins": "slice",
    "datetime": "timezone timedelta",
    "numpy": "dtype",
    "numpy._core.numeric": "_frombuffer",
    "pandas": "DataFrame Index DatetimeIndex RangeIndex StringDtype Categorical CategoricalDtype "
    "DatetimeTZDtype NA",
    "pandas.arrays": "DatetimeArray ArrowStringArray StringArray",
    "pandas.core.frame": "DataFrame",
    "pandas.core.internals.managers": "BlockManager",
    "pandas.core.indexes.base": "Index _new_Index",
    "pandas.core.indexes.range": "RangeIndex",
    "pandas.core.indexes.datetimes": "DatetimeIndex _new_DatetimeIndex",
    "pandas.core.arrays.datetimes": "DatetimeArray",
    "pandas.core.arrays.categorical": "Categorical",
    "pandas.core.dtypes.dtypes": "CategoricalDtype DatetimeTZDtype",
    "pandas._libs.internals": "_unpickle_block",
    "pandas._libs.arrays": "__pyx_unpickle_NDArrayBacked",
    "pandas._libs.tslibs.offsets": "Day Hour Minute Second Milli Micro Nano",
    "pyarrow.lib": "_restore_array type_for_alias py_buffer",
}
# NumPy pickles an empty array and then its state. The real functions would allocate any size.
_SUBSTITUTES = {
    ("numpy", "ndarray"): None,
    ("numpy._core.multiarray", "_reconstruct"): lambda *arguments: np.empty(0, np.int8),
}


class _FrameUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        module = module.replace("numpy.core.", "numpy._core.")  # Its name before NumPy 2.
        if (module, name) in _SUBSTITUTES:
            return _SUBSTITUTES[module, name]
        if name not in _ALLOWED_GLOBALS.get(module, "").split():
            raise pickle.UnpicklingError(
                f"it references {quote_text(f'{module}.{name}')}, which is not an allowed global"
            )
        loaded = super().find_class(module, name)
        return partial(_restore_valid_array, loaded) if name == "_restore_array" else loaded


def _restore_valid_array(restore_array: Callable[..., Any], *arguments: Any) -> Any:
    """Validate an Arrow array, since reading one with corrupt offsets aborts the process."""
    array = restore_array(*arguments)
    array.validate(full=True)
    return array


def _check_sizes(content: bytes) -> None:
    """Validate lengths and memo indices, for which the unpickler allocates before it checks."""
    for count, (opcode, argument, _) in enumerate(pickletools.genops(content)):
        if opcode.name.endswith("PUT") and argument is not None and argument > count:
            raise pickle.UnpicklingError("invalid memo index; the pickle is corrupt")


def read_series(file: InputPath) -> pd.Series:
    # A corrupt pickle can raise any exception.
    with translate_read_errors(file.location, Exception), zipfile.ZipFile(file.path) as zip_file:
        (entry,) = zip_file.infolist()
        check_expansion("it", file.path.stat().st_size, entry.file_size)
        if entry.file_size > limits.MAX_PICKLE_BYTES:
            raise ValueError(f"it unpacks to more than {limits.MAX_PICKLE_BYTES:,} bytes")
        content = zip_file.read(entry)
        with warnings.catch_warnings(action="ignore"):
            _check_sizes(content)
            frame = _FrameUnpickler(io.BytesIO(content)).load()
        has_time_index = isinstance(frame, pd.DataFrame) and isinstance(
            frame.index, pd.DatetimeIndex
        )
        if has_time_index and frame.shape[1] == 1:
            series: pd.Series = frame.iloc[:, 0]
            return series
    raise InputError(f"{file.location} is not a single-column frame with a time index")
