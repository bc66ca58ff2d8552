"""The API's JSON.

Nanoseconds exceed the precision of JavaScript numbers, so struct fields annotated as `Timestamp`
are sent as RFC 3339, and those annotated as `Interval` as seconds.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import msgspec
from flask import Response
from msgspec import inspect

from midwatch.engine.times import INTERVAL_META, SECOND, TIMESTAMP_META, format_time

Document = dict[str, object]
_IntegerFormatter = Callable[[int], object]


class _Field(NamedTuple):
    attribute: str
    key: str
    format_integer: _IntegerFormatter | None


def make_json_response(document: object, status: int = 200) -> Response:
    """Encode `document` as it is. Structs that have times must go through `to_document` first."""
    return Response(msgspec.json.encode(document), status, mimetype="application/json")


def to_document(record: msgspec.Struct) -> Document:
    """Convert `record` and the structs inside it to dicts, with their times formatted."""
    config = record.__struct_config__
    document: Document = {config.tag_field: config.tag} if config.tag_field else {}
    for attribute, key, format_integer in _inspect_fields(type(record)):
        if (value := getattr(record, attribute)) is not msgspec.UNSET:
            document[key] = _convert_value(value, format_integer)
    return document


def _convert_value(value: object, format_integer: _IntegerFormatter | None) -> object:
    if isinstance(value, msgspec.Struct):
        return to_document(value)
    if isinstance(value, list | tuple):
        return [_convert_value(item, format_integer) for item in value]
    if isinstance(value, dict):
        return {key: _convert_value(item, format_integer) for key, item in value.items()}
    return format_integer(value) if format_integer and isinstance(value, int) else value


@cache
def _inspect_fields(struct_type: type) -> list[_Field]:
    type_info = inspect.type_info(struct_type)
    assert isinstance(type_info, inspect.StructType)
    return [
        _Field(field.name, field.encode_name, _find_formatter(field.type))
        for field in type_info.fields
    ]


def _find_formatter(type_info: inspect.Type) -> _IntegerFormatter | None:
    match type_info:
        case inspect.Metadata(extra=extra) if extra == TIMESTAMP_META:
            return format_time
        case inspect.Metadata(extra=extra) if extra == INTERVAL_META:
            return lambda nanoseconds: nanoseconds / SECOND
        case inspect.UnionType(types=member_types):
            return next(filter(None, map(_find_formatter, member_types)), None)
        case inspect.CollectionType(item_type=item_type) | inspect.DictType(value_type=item_type):
            return _find_formatter(item_type)
    return None
