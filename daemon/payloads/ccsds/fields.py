"""Reads the raw value of one field from a packet."""

import math
import struct

from space_packet_parser import SpacePacket
from space_packet_parser.xtce.encodings import FloatDataEncoding

from midwatch.daemon.mission_database.model import Encoding, RawValue

_STRUCT_CODES = {
    **{("unsigned", 8 << index): code for index, code in enumerate("BHIQ")},
    **{("twosComplement", 8 << index): code for index, code in enumerate("bhiq")},
    **{("IEEE754", 16 << index): code for index, code in enumerate("efd")},
}
_MAX_INTEGER_BITS = 64
_MIL_STD_1750A = FloatDataEncoding(32, encoding="MILSTD_1750A")


def get_struct_code(encoding: Encoding, position: int, size: int) -> str | None:
    """Return the `struct` format character of a field, or None if it has none."""
    if position % 8 or encoding.byte_order or encoding.reverses_bits:
        return None
    return _STRUCT_CODES.get((encoding.kind, size))


def read_bits(packet: bytes, position: int, size: int, is_little_endian: bool = False) -> int:
    """As in Yamcs, little-endian positions count from each byte's least significant bit."""
    end = position + size
    data = packet[position >> 3 : (end + 7) >> 3]
    if is_little_endian:
        return int.from_bytes(data, "little") >> (position & 7) & ((1 << size) - 1)
    return int.from_bytes(data) >> (-end & 7) & ((1 << size) - 1)


def read_bytes(packet: bytes, position: int, size: int) -> bytes:
    return read_bits(packet, position, size & ~7).to_bytes(size >> 3)


def find_terminator(data: bytes, terminator: bytes, charset: str) -> int:
    """Return the offset of `terminator` at a character boundary, or -1."""
    width = len("\0".encode(charset))
    terminator = terminator.ljust(width, b"\0") if not any(terminator) else terminator
    offset = data.find(terminator)
    while offset > 0 and offset % width:
        offset = data.find(terminator, offset + 1)
    return offset


def is_plain_unsigned(encoding: Encoding) -> bool:
    """Return True if the value is the field's bits, most significant first."""
    return encoding.kind == "unsigned" and not (
        encoding.is_little_endian or encoding.byte_order or encoding.reverses_bits
    )


def read_field(packet: bytes, encoding: Encoding, position: int, size: int) -> RawValue:
    kind = encoding.kind
    if kind == "text":
        return _decode_text(read_bytes(packet, position, size), encoding)
    bits = read_bits(packet, position, size, encoding.is_little_endian)
    if encoding.byte_order:
        pairs = zip(bits.to_bytes(size >> 3), encoding.byte_order, strict=True)
        bits = sum(byte << 8 * significance for byte, significance in pairs)
    if encoding.reverses_bits:
        bits = int(f"{bits:0{size}b}"[::-1], 2)
    if kind in ("unsigned", "binary"):
        return bits if size <= _MAX_INTEGER_BITS else f"{bits:x}"
    if kind == "IEEE754":
        return float(struct.unpack(f">{_STRUCT_CODES[kind, size]}", bits.to_bytes(size >> 3))[0])
    if kind == "MILSTD_1750A":
        return _decode_1750a(bits.to_bytes(size >> 3))
    if kind in ("BCD", "packedBCD"):
        digits = f"{bits:0{size >> 2}x}"[slice(1, None, 2) if kind == "BCD" else slice(None)]
        return int(digits) if digits.isdecimal() else math.nan
    if not (sign_bit := bits & 1 << size - 1):
        return bits
    if kind == "signMagnitude":
        return sign_bit - bits
    return bits - (1 << size) + (kind == "onesComplement")


def _decode_1750a(data: bytes) -> float:
    """The extended format appends 16 low bits of the mantissa to the 32-bit one."""
    value = float(_MIL_STD_1750A.parse_value(SpacePacket(binary_data=data[:4])))
    return value + math.ldexp(int.from_bytes(data[4:]), int.from_bytes(data[3:4], signed=True) - 39)


def _decode_text(data: bytes, encoding: Encoding) -> str:
    if tag_size := encoding.size_tag_bits >> 3:
        data = data[tag_size : tag_size + int.from_bytes(data[:tag_size])]
    elif (end := find_terminator(data, encoding.terminator or b"\0", encoding.charset)) >= 0:
        data = data[:end]
    return data.decode(encoding.charset, "replace").strip("\ufeff\0 ")
