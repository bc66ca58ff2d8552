"""How a file of each payload format is recognized and split into messages."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from midwatch.backtest.archives import delimited
from midwatch.backtest.archives.diagnostics import quote_text
from midwatch.backtest.archives.files import InputPath
from midwatch.backtest.archives.options import ReadOptions
from midwatch.engine.errors import InputError
lazy from midwatch.daemon.payloads.ccsds.reader import iterate_packets

_LINE_PROTOCOL = re.compile(
    r'(?:[^\\ ,;\t"]|\\.)+(?:,(?:[^\\ ,=]|\\.)+=(?:[^\\ ,]|\\.)+)* (?:[^\\ ,=]|\\.)+=[^ ,].*'
)
_JSON_LINE = re.compile(r'\[?\s*\{\s*".*\}\s*\]?')
# A point that ends inside a string value, which continues on the next line.
_OPEN_STRING = re.compile(r'(?s)(?:="(?:[^\\"]|\\.)*+"|(?!=").)*+="(?:[^\\"]|\\.)*+')
_MAX_STRING_LINES = 100
_SNIFFED_PACKET_BYTES = 256
_DDL_PREFIXES = ("CREATE DATABASE ", "CREATE RETENTION POLICY ")


class Message(NamedTuple):
    number: int  # The one-based position in the file, for error messages.
    payload: bytes


class MessageFormat(NamedTuple):
    split_file: Callable[[InputPath, ReadOptions], Iterator[Message]]
    suffixes: tuple[str, ...] = ()  # Files with these suffixes have this format.
    has_time_setting: bool = False  # The subscription's `time` applies.
    has_tags: bool = False  # The subscription's `source` may name a tag.
    is_binary: bool = False

    def quote_payload(self, payload: bytes) -> str:
        text = payload.hex(" ") if self.is_binary else payload.decode(errors="replace")
        return quote_text(text)


def split_lines(file: InputPath, options: ReadOptions) -> Iterator[Message]:
    """Yield each line that is not blank or a comment."""
    with delimited.open_text(file, options) as stream:
        for number, line in enumerate(iter(lambda: delimited.read_line(stream, file), ""), 1):
            if (text := line.strip().lstrip("\ufeff")) and not text.startswith("#"):
                yield Message(number, text.encode())


def _split_line_protocol(file: InputPath, options: ReadOptions) -> Iterator[Message]:
    """Also read the output of `influx_inspect export`, which has DDL and context lines."""
    context: dict[str, str] = {}
    first_context = None
    with delimited.open_text(file, options) as stream:
        lines = enumerate(iter(lambda: delimited.read_line(stream, file), ""), 1)
        for number, line in lines:
            if line.startswith("# CONTEXT-"):
                key, _, name = line.partition(":")
                context = context | {key: name.strip()}
            if line.isspace() or line.lstrip().startswith(("#", *_DDL_PREFIXES)):
                continue
            first_context = context if first_context is None else first_context
            if context != first_context:
                raise InputError(
                    f"{file.location}, row {number}: {quote_text('.'.join(context.values()))} is a "
                    "second database or retention policy. Export one at a time, with "
                    "influx_inspect's -database and -retention"
                )
            for _ in range(_MAX_STRING_LINES):
                if '="' not in line or not _OPEN_STRING.fullmatch(line):
                    break
                line += next(lines, (0, ""))[1]
            yield Message(number, line.strip().encode())


def _split_packets(file: InputPath, options: ReadOptions) -> Iterator[Message]:
    with file.open() as stream:
        for number, payload in enumerate(iterate_packets(stream), 1):
            yield Message(number, payload)


# By the name of the subscription's `format`.
MESSAGE_FORMATS = {
    "json": MessageFormat(split_lines, (".jsonl", ".ndjson"), has_time_setting=True),
    "telegraf": MessageFormat(split_lines, has_time_setting=True, has_tags=True),
    "senml": MessageFormat(split_lines),
    "yamcs": MessageFormat(split_lines),
    "ccsds": MessageFormat(_split_packets, (".ccsds", ".pkts", ".pkt"), is_binary=True),
    "influx": MessageFormat(
        _split_line_protocol, (".lp", ".line", ".influx"), has_time_setting=True, has_tags=True
    ),
}
FORMATS_BY_SUFFIX = {
    suffix: name for name, entry in MESSAGE_FORMATS.items() for suffix in entry.suffixes
}


def has_packets(file: InputPath, options: ReadOptions) -> bool:
    """Return True if `file` is binary, and starts with a chain of space packet headers."""
    with file.open() as stream:
        data = stream.read(_SNIFFED_PACKET_BYTES)
    if not re.search(rb"[\x00-\x08]", data) or options.encoding != ReadOptions.encoding:
        return False
    offset = 0
    while offset + 6 <= len(data) and not data[offset] >> 5:  # The version is 0.
        offset += 7 + int.from_bytes(data[offset + 4 : offset + 6])
    return offset + 6 > len(data) and offset > 0 and any(data[:6])


def detect_text_format(lines: list[str]) -> str | None:
    """Return `influx` or `json` if the leading `lines` of a text file are messages."""
    texts = [text for line in lines if (text := line.strip()) and not text.startswith("#")]
    texts = [text for text in texts if not text.startswith(_DDL_PREFIXES)][:3]
    for name, pattern in (("json", _JSON_LINE), ("influx", _LINE_PROTOCOL)):
        if texts and all(map(pattern.fullmatch, texts)):
            return name
    return None


def parse_json(payload: bytes) -> Any:
    """Return the document in `payload`, or None if it is not JSON."""
    try:
        return json.loads(payload)
    except ValueError, RecursionError:
        return None


def detect_json_format(document: Any) -> str | None:
    """Return the format whose keys `document` has, or None for a record of any other shape."""
    record = document[0] if isinstance(document, list) and document else document
    if not isinstance(record, dict):
        return None
    if isinstance(record.get("fields"), dict) or isinstance(record.get("metrics"), list):
        return "telegraf"
    if "bn" in record or {"n", "v"} <= record.keys():
        return "senml"
    if "generationTime" in json.dumps(record) and "engValue" in json.dumps(record):
        return "yamcs"
    return "json" if any(isinstance(record.get(key), dict) for key in ("values", "words")) else None
