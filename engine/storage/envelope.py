"""The envelope of snapshots and bundles: a kind, a format version, a checksum, then MessagePack."""

import struct
import zlib

import msgspec

from midwatch.engine.storage.arrays import encode_array
from midwatch.engine.storage.exact_fields import convert_exactly
lazy from midwatch.engine.storage.migrations import upgrade_document

FORMAT_VERSION = 2  # Of everything in a state directory.
_HEADER = struct.Struct("<16sII")


class StoredStateError(Exception):
    """Stored bytes cannot be loaded."""


class UnsupportedFormatError(StoredStateError):
    """The bytes are intact, but have another version or other fields. Do not overwrite them."""


def pack(kind: str, content: msgspec.Struct, version: int = FORMAT_VERSION) -> bytes:
    body = msgspec.msgpack.encode(content, enc_hook=encode_array)
    return _HEADER.pack(kind.encode(), version, zlib.crc32(body)) + body


def unpack[Content](kind: str, data: bytes, content_type: type[Content]) -> Content:
    """Decode `data`. An earlier format is upgraded in memory, so a crash cannot damage it."""
    if len(data) < _HEADER.size or data[:16].rstrip(b"\0") != kind.encode():
        raise StoredStateError(f"this is not a {kind}")
    _, version, checksum = _HEADER.unpack_from(data)
    body = memoryview(data)[_HEADER.size :]
    if zlib.crc32(body) != checksum:
        raise StoredStateError(f"the {kind} is damaged: its checksum does not match")
    if version > FORMAT_VERSION:
        raise UnsupportedFormatError(
            f"the {kind} has format {version}, from a newer Midwatch; "
            f"this one reads {FORMAT_VERSION}"
        )
    try:
        document = msgspec.msgpack.decode(body)
        if version < FORMAT_VERSION:
            upgrade_document(kind, document)
        return convert_exactly(document, content_type)
    except msgspec.DecodeError as error:
        raise UnsupportedFormatError(f"the {kind} is not in format {version}: {error}") from None
    except KeyError as error:
        raise UnsupportedFormatError(
            f"the {kind} is not in format {version}: missing field {error}"
        ) from None
