"""Sums a packet's time fields, which covers the CUC and CDS codes of CCSDS 301.0-B."""

from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from math import isfinite, lcm
from typing import Any, NamedTuple

from midwatch.daemon.payloads.ccsds.fields import read_bits
from midwatch.daemon.payloads.ccsds.tracer import Field
from midwatch.daemon.payloads.rejects import PayloadError
from midwatch.engine.times import SECOND

type TimeReader = Callable[[bytes, list[Any]], int]  # Takes a packet and its raw values.


class TimeField(NamedTuple):
    path: str  # Empty if the field is given by `bits`.
    bits: tuple[int, int] | None  # Its position and size.
    unit_seconds: Fraction | None  # None for a binary fraction of a second.


def compile_time_reader(
    time_fields: Sequence[TimeField],
    fields: Sequence[Field],
    indices: Mapping[int, int],
    packet_size: int,
) -> TimeReader | None:
    """Return a function for the nanoseconds since the epoch, or None if a field is absent."""
    fields_by_path = {field.path: field for field in reversed(fields)}
    locations: list[int | tuple[int, int]] = []
    units = []
    for path, bits, unit_seconds in time_fields:
        if bits and sum(bits) <= 8 * packet_size:
            locations.append(bits)
            size = bits[1]
        elif field := fields_by_path.get(path):
            locations.append(indices[id(field)])
            size = field.size
        else:
            return None
        units.append((unit_seconds or Fraction(1, 1 << size)) * SECOND)
    denominator = lcm(*(unit.denominator for unit in units))
    terms = [
        (location, int(unit * denominator)) for location, unit in zip(locations, units, strict=True)
    ]

    def read_elapsed_time(packet: bytes, raw: list[Any]) -> int:
        total = 0
        for location, factor in terms:
            count = raw[location] if isinstance(location, int) else read_bits(packet, *location)
            if type(count) is int:
                total += count * factor
            elif type(count) is float and isfinite(count):
                total += round(Fraction(count) * factor)
            else:
                raise PayloadError("bad_time", "has a time field that is not a finite number")
        return total // denominator

    return read_elapsed_time if terms else None
