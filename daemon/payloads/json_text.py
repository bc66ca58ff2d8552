"""JSON parsing for the JSON-based formats."""

from codecs import BOM_UTF8
from typing import Any

import msgspec
from pydantic_core import from_json

from midwatch.daemon.payloads.rejects import PayloadError


def decode_utf8(payload: bytes) -> str:
    try:
        return payload.decode()
    except UnicodeDecodeError as error:
        raise PayloadError("not_utf8", f"byte {error.start} is not UTF-8") from None


class JsonParser[Schema]:
    def __init__(self, schema: Any, fallback_schema: Any = None) -> None:
        """`fallback_schema` is tried if `schema` fails, to validate records one by one."""
        self._fallback_schema = fallback_schema or schema
        self._decode = msgspec.json.Decoder(schema).decode

    def parse_payload(self, payload: bytes) -> Schema:
        try:
            return self._decode(payload)  # type: ignore[no-any-return]
        except msgspec.DecodeError, UnicodeDecodeError, RecursionError:
            # Python's json module writes NaN and Infinity, which JSON lacks. A lenient parser
            # reads them, so that the message is not lost.
            text = decode_utf8(payload.removeprefix(BOM_UTF8))
        try:
            parsed = from_json(text, allow_inf_nan=True, cache_strings=False)
        except ValueError as error:
            if not text.strip():
                raise PayloadError("no_values", "the payload is empty") from None
            if str(error).startswith("recursion limit"):
                raise PayloadError("too_deep", "the JSON is nested too deeply to parse") from None
            raise PayloadError("malformed", f"not JSON: {error}") from None
        return convert_record(parsed, self._fallback_schema)  # type: ignore[no-any-return]


def convert_record[Schema](parsed: object, schema: type[Schema]) -> Schema:
    if type(parsed) is schema:
        return parsed
    try:
        return msgspec.convert(parsed, schema)
    except msgspec.ValidationError as error:
        raise PayloadError("malformed", str(error)) from None
