"""Stored arrays keep their Numba type, so a restart compiles nothing. Fields match exactly."""

import importlib
import pkgutil
import re
from dataclasses import dataclass

import msgspec
import numba
import numpy as np
import pytest

from midwatch import engine
from midwatch.detectors import novelty, trends
from midwatch.engine.storage.envelope import UnsupportedFormatError, pack, unpack
from midwatch.engine.telemetry.encoded_batch import Records

PADDED_FIELDS = [("flag", np.bool_), ("recent", np.float32, 3), ("time", np.int64)]
UNPADDED_FIELDS = [("time", np.int64), ("value", np.float64)]


class Holder(msgspec.Struct):
    array: Records


@pytest.mark.parametrize("align", [True, False])
@pytest.mark.parametrize(
    "fields", [PADDED_FIELDS, UNPADDED_FIELDS, [("flag", np.bool_), ("inner", PADDED_FIELDS)]]
)
def test_records_keep_their_compiled_type(fields, align):
    array = np.ones((3, 2), np.dtype(fields, align=align))
    restored = unpack("holder", pack("holder", Holder(array)), Holder).array
    assert numba.typeof(restored) == numba.typeof(array)
    assert (restored == array).all()


def find_record_dtypes(*packages):
    """Return the module-level structured dtypes of `packages`, by qualified name."""
    return {
        f"{module.name}.{name}": value
        for package in packages
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
        for name, value in vars(importlib.import_module(module.name)).items()
        if issubclass(type(value), np.dtype) and value.names
    }


def test_every_record_dtype_keeps_its_compiled_type():
    """Alignment is stored once for an array, so a nested dtype must have that of its parent."""
    dtypes = find_record_dtypes(engine, novelty, trends)
    assert "midwatch.detectors.novelty.source.SOURCE" in dtypes
    for name, dtype in dtypes.items():
        restored = unpack("holder", pack("holder", Holder(np.zeros(1, dtype))), Holder).array
        assert numba.from_dtype(restored.dtype) == numba.from_dtype(dtype), name


@pytest.mark.parametrize(
    "array",
    [np.zeros((0, 3)), np.array(7), np.arange(12).reshape(3, 4).T, np.arange(9)[::2] > 3],
    ids=["empty", "no axes", "transposed", "strided"],
)
def test_any_array_comes_back_equal_and_writeable(array):
    restored = unpack("holder", pack("holder", Holder(array)), Holder).array
    np.testing.assert_array_equal(restored, array, strict=True)
    assert restored.flags.writeable


@dataclass
class Limit:
    value: float = 0.0


class Item(msgspec.Struct):
    count: int = 0
    limit: Limit | None = None
    records: Records = msgspec.field(default_factory=lambda: np.zeros(0, UNPADDED_FIELDS))


class Container(msgspec.Struct):
    items: dict[str, list[Item]]


@pytest.mark.parametrize(
    ("changes", "expected_error"),
    [
        ({"total": 1}, "unknown field `total` at `$.items['a'][0]`"),
        ({"count": None}, "missing field `count` at `$.items['a'][0]`"),
        ({"limit": {}}, "missing field `value` at `$.items['a'][0].limit`"),
        (
            {"records": np.zeros(1, [("time", np.int64), ("reading", np.float64)])},
            "unknown field `reading`, missing field `value` at `$.items['a'][0].records`",
        ),
    ],
)
def test_an_unknown_or_missing_field_is_an_error(changes, expected_error):
    fields = msgspec.structs.asdict(Item(1, Limit())) | changes
    item = {name: value for name, value in fields.items() if value is not None}
    with pytest.raises(UnsupportedFormatError, match=re.escape(expected_error)):
        unpack("container", pack("container", Container({"a": [item]})), Container)
