"""Reads how a parameter type is encoded in a packet."""

import codecs

from midwatch.daemon.mission_database.model import Encoding
from midwatch.daemon.mission_database.xtce.references import ReferenceReader
from midwatch.daemon.mission_database.xtce.xml_tree import Element, UnsupportedError

ENCODING_TAGS = (
    "IntegerDataEncoding",
    "FloatDataEncoding",
    "StringDataEncoding",
    "BinaryDataEncoding",
)
# The sizes in bits that each numeric encoding supports.
_NUMERIC_SIZES = {
    **dict.fromkeys(
        ("unsigned", "twosComplement", "onesComplement", "signMagnitude"), range(1, 65)
    ),
    "BCD": range(8, 129, 8),
    "packedBCD": range(4, 65, 4),
    "IEEE754": (16, 32, 64),
    "MILSTD_1750A": (32, 48),
}
# The spellings of XTCE 1.1, and one that real files have.
_ENCODING_ALIASES = {
    "twosCompliment": "twosComplement",
    "onesCompliment": "onesComplement",
    "signed": "twosComplement",
    "IEEE754_1985": "IEEE754",
    "IEEE-754": "IEEE754",
}
_CHARSETS = ("utf-8", "ascii", "iso8859-1", "cp1252", "utf-16", "utf-32")
_YAMCS_PLACEHOLDER = "_yamcs_ignore"  # Satisfies the schema where a string has no size parameter.


def read_size(element: Element, references: ReferenceReader) -> Encoding:
    """Return an encoding that only occupies the bits of the data encoding `element`."""
    if element.tag in ("IntegerDataEncoding", "FloatDataEncoding"):
        size = element.get_integer("sizeInBits", "8" if element.tag[0] == "I" else "32")
        return Encoding("unsupported", size)
    if element.tag == "BinaryDataEncoding":
        bits = references.read_integer(element.require_child("SizeInBits"))
        if isinstance(bits, int) and bits < 0:
            raise UnsupportedError(element, "its size is left to a custom algorithm")
        return Encoding("unsupported", bits)
    extent, encoding = (
        element.require_child("SizeInBits", "Variable"),
        Encoding("unsupported", None),
    )
    if fixed := extent.find_child("Fixed"):
        encoding.size = references.read_integer(fixed)
    elif source := extent.find_child("FixedValue", "DynamicValue", "DiscreteLookupList"):
        names = [child.attributes.get("parameterRef") for child in source.find_all("*")]
        encoding.size = None if _YAMCS_PLACEHOLDER in names else references.read_integer(extent)
    if size_tag := extent.find_child("LeadingSize"):
        encoding.size_tag_bits = size_tag.get_integer("sizeInBitsOfSizeTag", "16")
    if terminator := extent.find_child("TerminationChar"):
        try:
            encoding.terminator = bytes.fromhex(terminator.get_text().zfill(2))
        except ValueError:
            raise UnsupportedError(terminator, "is not hexadecimal") from None
    if encoding.size_tag_bits not in range(0, 65, 8):
        raise UnsupportedError(extent, "sizeInBitsOfSizeTag is not 8 to 64 in whole bytes")
    if encoding.size is None and not (encoding.size_tag_bits or encoding.terminator):
        raise UnsupportedError(extent, "gives no size")
    return encoding


def complete_encoding(element: Element, encoding: Encoding) -> None:
    """Set the keys of `encoding` that `read_size` does not, or raise UnsupportedError."""
    if transform := element.find_child("FromBinaryTransformAlgorithm"):
        raise UnsupportedError(transform, "custom algorithms are not run")
    _read_byte_order(element, encoding)
    if element.tag == "StringDataEncoding":
        encoding.charset, encoding.kind = _read_charset(element, encoding), "text"
        encoding.is_little_endian, encoding.byte_order = False, ()
    elif element.tag == "BinaryDataEncoding":
        encoding.kind = "binary"
    else:
        name = element.get_text("encoding", "unsigned" if element.tag[0] == "I" else "IEEE754")
        kind = _ENCODING_ALIASES.get(name, name)
        if encoding.size not in _NUMERIC_SIZES.get(kind, ()):
            raise UnsupportedError(element, f"{name[:40]} of {encoding.size} bits is not supported")
        encoding.kind = kind


def _read_byte_order(element: Element, encoding: Encoding) -> None:
    encoding.reverses_bits = element.attributes.get("bitOrder") == "leastSignificantBitFirst"
    text = element.get_text("byteOrder", "mostSignificantByteFirst")
    if byte_list := element.find_all("ByteOrderList", "Byte"):
        text = ",".join(byte.get_text("byteSignificance") for byte in byte_list)
    if text.endswith("SignificantByteFirst"):
        encoding.is_little_endian = text.startswith("least")
        return
    order = tuple(int(part) if part.strip().isdecimal() else -1 for part in text[:99].split(","))
    if sorted(order) != list(range(len(order))) or encoding.size != 8 * len(order):
        raise UnsupportedError(element, f"the byte order {text[:40]!r} does not match its size")
    encoding.byte_order = order


def _read_charset(element: Element, encoding: Encoding) -> str:
    name = element.get_text("encoding", "UTF-8")
    try:
        charset = codecs.lookup(name).name
    except LookupError:
        charset = ""
    if not charset.startswith(_CHARSETS):
        raise UnsupportedError(element, f"the encoding {name[:40]!r} is not supported")
    if charset in ("utf-16", "utf-32"):
        return f"{charset}-{'le' if encoding.is_little_endian else 'be'}"
    return charset
