"""Converts decoded MessagePack to typed state, requiring exactly the declared fields.

msgspec alone ignores an unknown field and gives a missing one its default, so a field that was
renamed without a migration would silently lose its value.
"""

from collections.abc import Collection
from dataclasses import fields, is_dataclass
from functools import cache
from typing import Any, TypeForm

import msgspec
import numpy as np

from midwatch.engine.storage.arrays import decode_array

_SCALAR_TYPES = frozenset((str, int, float, bool, bytes, type(None)))


def convert_exactly[Content](document: object, content_type: TypeForm[Content]) -> Content:
    """Raise `msgspec.ValidationError`, naming the path, for an unknown or missing field."""
    content: Content = msgspec.convert(
        document, content_type, dec_hook=lambda _, data: decode_array(data)
    )
    _check_value(content, document, "$")
    return content


def _check_value(value: object, document: Any, path: str) -> None:
    if isinstance(value, msgspec.Struct):
        if not value.__struct_config__.array_like:
            _check_struct(value, document, path)
    elif is_dataclass(value):
        _check_names([field.name for field in fields(value)], document, path)
    elif isinstance(value, dict):
        for (key, item), stored_item in zip(value.items(), document.values(), strict=True):
            if type(item) not in _SCALAR_TYPES:
                _check_value(item, stored_item, f"{path}[{key!r}]")
    elif isinstance(value, list | tuple) and not _SCALAR_TYPES.issuperset(map(type, value)):
        for index, (item, stored_item) in enumerate(zip(value, document, strict=True)):
            _check_value(item, stored_item, f"{path}[{index}]")


def _check_struct(struct: msgspec.Struct, document: Any, path: str) -> None:
    names = struct.__struct_fields__
    if document.keys() != _get_stored_keys(type(struct)):
        _check_names(names, document.keys() - {struct.__struct_config__.tag_field}, path)
    for name, value in zip(names, msgspec.structs.astuple(struct), strict=True):
        if type(value) in _SCALAR_TYPES:
            continue
        if isinstance(value, np.ndarray) and value.dtype.names:
            if (declared_names := _get_record_names(type(struct), name)) is not None:
                _check_names(declared_names, value.dtype.names, f"{path}.{name}")
        else:
            _check_value(value, document[name], f"{path}.{name}")


@cache
def _get_stored_keys(struct_type: type[msgspec.Struct]) -> set[str]:
    tag_field = struct_type.__struct_config__.tag_field
    return set(filter(None, (*struct_type.__struct_fields__, tag_field)))


@cache
def _get_record_names(struct_type: type[msgspec.Struct], name: str) -> Collection[str] | None:
    """Return the dtype fields of the record array `name`, or None if no default declares them."""
    factory = next(f.default_factory for f in msgspec.structs.fields(struct_type) if f.name == name)
    return None if factory is msgspec.NODEFAULT else factory().dtype.names or ()


def _check_names(declared: Collection[str], stored: Collection[str], path: str) -> None:
    faults = [f"unknown field `{name}`" for name in stored if name not in declared]
    faults += [f"missing field `{name}`" for name in declared if name not in stored]
    if faults:
        raise msgspec.ValidationError(f"{', '.join(faults)} at `{path}`")
