"""Edits of decoded MessagePack, in which arrays are still bytes."""

from typing import Any

from midwatch.engine.storage.arrays import decode_array, encode_array

type Document = dict[str, Any]


def rename_fields(document: Document, /, **new_names: str) -> Document:
    """Rename fields in place, each given as `old="new"`, and return `document`."""
    document.update({new: document.pop(old) for old, new in new_names.items()})
    return document


def rename_present_keys(arrays: Document, /, **new_names: str) -> None:
    """Like `rename_fields`, for arrays that exist only under some options or after some rows."""
    rename_fields(arrays, **{old: new for old, new in new_names.items() if old in arrays})


def rename_record_fields(document: Document, key: str, /, **new_names: str) -> None:
    """Rename dtype fields of the record array `document[key]`."""
    records = decode_array(document[key])
    records.dtype.names = tuple(new_names.get(name, name) for name in records.dtype.names or ())
    document[key] = encode_array(records)
