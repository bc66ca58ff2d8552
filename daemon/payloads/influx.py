"""Influx line protocol."""

import re
from codecs import BOM_UTF8
from typing import Any

from line_protocol_parser import LineFormatError, parse_line

from midwatch.daemon.payloads.aliases import AliasRegistry
from midwatch.daemon.payloads.collector import SampleCollector
from midwatch.daemon.payloads.json_text import decode_utf8
from midwatch.daemon.payloads.points import PointReader
from midwatch.daemon.payloads.rejects import PayloadError, format_excerpt
from midwatch.daemon.payloads.route import Route
from midwatch.daemon.settings.subscriptions import Subscription

_FIELD_REGEX = r'(?:[^\\ ,=]|\\.)++=(?:"(?:[^\\"]|\\.)*+"|[^ ,"]*+)'
_LINE_PATTERN = re.compile(
    rf"\s*+((?:[^\\ ]|\\.)++) ++({_FIELD_REGEX}(?:,{_FIELD_REGEX})*+)( .*)?", re.DOTALL
)
_FIELD_PATTERN = re.compile(_FIELD_REGEX, re.DOTALL)
_POINT_PATTERN = re.compile(
    rb"""
    \#[^\n]*+                                   # A comment, or:
    | (?=\S) (?:[^\\\ \n]++ | \\[^\n]?)*+       # the series, where quotes are literal,
      (?: ="(?:[^\\"]++ | \\.)*+"(?![^,\s])     # then complete strings, which may span lines,
        | [^\\=\n]++ | \\[^\n]? | =             # and anything else on the line.
      )*+
    """,
    re.DOTALL | re.VERBOSE,
)


def split_points(payload: bytes) -> list[bytes]:
    """Split `payload` at the newlines outside string values. Omit comments and blank lines."""
    payload = payload.removeprefix(BOM_UTF8)
    lines = _POINT_PATTERN.findall(payload) if b'="' in payload else payload.split(b"\n")
    return [line for line in map(bytes.strip, lines) if line and not line.startswith(b"#")]


class Reader:
    def __init__(self, subscription: Subscription, aliases: AliasRegistry) -> None:
        self._point_reader = PointReader(subscription, "ns")

    def read(self, route: Route, payload: bytes, collector: SampleCollector) -> None:
        def add_line(encoded_line: bytes) -> None:
            line = decode_utf8(encoded_line)
            try:
                point = parse_line(line)
            except LineFormatError as error:
                point = _parse_valid_fields(line, error, collector)
            measurement, tags, fields = point["measurement"], point["tags"], point["fields"]
            self._point_reader.add_point(route, collector, measurement, tags, fields, point["time"])

        collector.read_records(split_points(payload), add_line)


def _parse_valid_fields(line: str, error: Exception, collector: SampleCollector) -> Any:
    """Parse each field alone, since one such as `v=NaN` makes the parser refuse all of `line`."""
    try:
        if not (match := _LINE_PATTERN.fullmatch(line)):
            raise LineFormatError
        point = parse_line(f"{match[1]} v=0{match[3] or ''}") | {"fields": {}}
    except LineFormatError:
        raise PayloadError("malformed", f"{format_excerpt(line)}: {error}") from None
    for field in _FIELD_PATTERN.findall(match[2]):
        try:
            point["fields"] |= parse_line(f"m {field}")["fields"]
        except LineFormatError:
            key, _, text = field.rpartition("=")
            if re.fullmatch("[+-]?(nan|inf|infinity)", text.lower()):
                point["fields"] |= dict.fromkeys(parse_line(f"m {key}=0")["fields"], float(text))
            else:
                collector.add_reject("bad_value", f"cannot read {format_excerpt(field)}")
    return point
