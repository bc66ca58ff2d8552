"""Follows the database's containers through one packet, to locate its fields.

The trace records the bits on which it depended. Any packet of the same length that has the same
values in those bits has the same layout, so a trace is needed only once for each.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product

from midwatch.daemon.mission_database.model import (
    MAX_MONITORED_ARRAY_LENGTH,
    AggregateType,
    ArrayType,
    Container,
    Dimension,
    Encoding,
    Entry,
    IntegerValue,
    Parameter,
    ParameterType,
    RawValue,
    ScalarType,
)
from midwatch.daemon.payloads.ccsds.fields import find_terminator, read_bits, read_bytes, read_field
from midwatch.daemon.payloads.rejects import PayloadError

MAX_CONTAINER_DEPTH = 32
_PRIMARY_HEADER_BITS = 48
_APID_END = 16  # In bits.
_HEADER_NAME = re.compile("header|hdr", re.IGNORECASE)


@dataclass(slots=True)
class Field:
    parameter: Parameter
    suffix: str
    type: ScalarType
    encoding: Encoding
    position: int  # In bits, as is `size`.
    size: int
    is_monitored: bool  # By default. Header fields and long arrays are not.

    @property
    def path(self) -> str:
        return self.parameter.path + self.suffix


class _UndecodableError(Exception):
    """The position of the remaining fields is unknown."""


class Trace:
    """The constructor does the work. It raises PayloadError only beyond `max_step_count`."""

    def __init__(
        self,
        packet: bytes,
        roots: list[Container],
        previous_values: Mapping[str, RawValue],
        max_step_count: int,
    ) -> None:
        self.fields: list[Field] = []
        self.error: PayloadError | None = None  # The fields that remain are still valid.
        self.tested_bits: set[tuple[int, int]] = set()  # Positions and sizes.
        self.tested_values: dict[str, RawValue | None] = {}  # Of `previous_values`.
        self.step_count = 0
        self._packet, self._previous_values = packet, previous_values
        self._max_step_count, self._size = max_step_count, 8 * len(packet)
        self._fields_by_path: dict[str, Field] = {}
        self._aggregate_path = self._container_name = ""
        self._position = self._depth = 0
        try:
            if not any(self._follow_root(root) for root in roots):
                self.fields, self.error = [], PayloadError("unknown_packet", "matches no container")
        except _UndecodableError as error:
            detail = f"was decoded only up to {error}; see `midwatch check`"
            self.error = PayloadError("bad_value", detail)
        except PayloadError as error:
            if self.step_count > max_step_count:
                raise
            self.fields, self.error = [], error

    def _follow_root(self, root: Container) -> bool:
        self.fields, self._fields_by_path, self._position = [], {}, 0
        return self._follow_container(root, 0, is_shared=True, is_monitored=True)

    def _count_steps(self, count: int) -> None:
        self.step_count += count
        if self.step_count > self._max_step_count:
            raise PayloadError("too_large", "exceeds the limit on fields in one message")

    def _get_raw(self, path: str) -> RawValue | None:
        if not path.startswith("/"):
            path = f"{self._aggregate_path}/{path}"
        if field := self._fields_by_path.get(path):
            self._mark_tested(field.position, field.size, field.encoding.is_little_endian)
            return read_field(self._packet, field.encoding, field.position, field.size)
        self.tested_values[path] = self._previous_values.get(path)
        return self.tested_values[path]

    def _mark_tested(self, position: int, size: int, in_whole_bytes: bool = False) -> None:
        if in_whole_bytes:
            position, size = position & ~7, (position % 8 + size + 7) & ~7
        self.tested_bits.add((position, size))

    def _resolve_integer(self, value: int | IntegerValue) -> int:
        if (result := value if isinstance(value, int) else value(self._get_raw)) is None:
            raise _UndecodableError(f"a size in {self._container_name} whose value is unknown")
        return result

    def _follow_container(
        self, container: Container, start: int, is_shared: bool, is_monitored: bool
    ) -> bool:
        """Return False if the packet's type is not identified.

        `is_shared` is true until the APID has been tested: such a container is a header.
        """
        self._depth += 1
        if self._depth > MAX_CONTAINER_DEPTH:
            raise _UndecodableError(f"{container.name}, at a depth of {MAX_CONTAINER_DEPTH}")
        is_base = bool(container.children) and (container.is_abstract or not container.has_base)
        is_header = (is_shared and is_base) or _HEADER_NAME.search(container.name)
        size = None if container.size is None else self._resolve_integer(container.size)
        first_index, end = len(self.fields), self._position
        for entry in container.entries:
            self._container_name = container.name
            self._follow_entry(entry, start, size, is_monitored and not is_header)
            end = max(end, self._position)
        self._position = end = end if size is None else max(end, start + size)
        has_data = any(field.is_monitored for field in self.fields[first_index:])
        self._count_steps(1 + len(container.children))
        children = [
            child for child in container.children if child.criteria.is_satisfied(self._get_raw)
        ]
        is_identified = not container.children or (has_data and not container.is_abstract)
        for child in children:
            tests_apid = False
            for comparison in child.criteria.list_comparisons():
                if field := self._fields_by_path.get(comparison.left.path):
                    field.is_monitored = False
                    is_apid = field.position < _APID_END <= field.position + field.size
                    tests_apid |= is_apid and comparison.operator == "=="
            self._position = end
            is_identified |= self._follow_container(
                child, start, is_shared and not tests_apid, is_monitored
            )
        self._depth -= 1
        return is_identified

    def _follow_entry(
        self, entry: Entry, start: int, container_size: int | None, is_monitored: bool
    ) -> None:
        self._count_steps(1)
        if entry.target is None:
            raise _UndecodableError(f"an unsupported entry of {self._container_name}")
        if not entry.condition.is_satisfied(self._get_raw):
            return
        offset = self._resolve_integer(entry.offset)
        if entry.anchor == "containerEnd":
            # The offset locates the entry's end, so it is first measured where it would fit.
            first_index, self._position = len(self.fields), start
            self._follow_repeats(entry, is_monitored)
            del self.fields[first_index:]
            end = self._size if container_size is None else start + container_size
            self._position = end - offset - (self._position - start)
        else:
            self._position = offset + (
                start if entry.anchor == "containerStart" else self._position
            )
        self._follow_repeats(entry, is_monitored)

    def _follow_repeats(self, entry: Entry, is_monitored: bool) -> None:
        target = entry.target
        for index in range(self._check_count(self._resolve_integer(entry.repeat_count))):
            self._position += self._resolve_integer(entry.repeat_gap) if index else 0
            if isinstance(target, Parameter):
                is_header = isinstance(target.type, AggregateType) and _HEADER_NAME.search(
                    target.name
                )
                self._add_value(
                    target, "", target.type, is_monitored and not is_header, entry.dimensions
                )
            elif isinstance(target, Container):
                self._follow_container(target, self._position, False, is_monitored)
            else:
                self._position += target or 0

    def _check_count(self, count: int) -> int:
        """A corrupt count must not use up the steps of the message's other packets."""
        if count > self._size:
            raise self._make_short_error(f"{count:,} items in {self._container_name}")
        self._count_steps(max(count, 0))
        return count

    def _make_short_error(self, content: str) -> PayloadError:
        return PayloadError("short_packet", f"has {len(self._packet)} bytes, too few for {content}")

    def _add_value(
        self,
        parameter: Parameter,
        suffix: str,
        value_type: ParameterType,
        is_monitored: bool,
        dimensions: list[Dimension] | None = None,
    ) -> None:
        if isinstance(value_type, AggregateType):
            self._count_steps(len(value_type.members))
            for name, member in value_type.members.items():
                self._aggregate_path = parameter.path + suffix
                self._add_value(parameter, f"{suffix}/{name}", member, is_monitored)
        elif isinstance(value_type, ArrayType):
            if not (dimensions := dimensions or value_type.dimensions):
                raise _UndecodableError(f"{parameter.name}, which has no dimensions")
            bounds = [
                (self._resolve_integer(first), self._resolve_integer(last) + 1)
                for first, last in dimensions
            ]
            length = self._check_count(math.prod(max(stop - first, 0) for first, stop in bounds))
            is_monitored &= length <= MAX_MONITORED_ARRAY_LENGTH
            for indices in product(*(range(*bound) for bound in bounds)) if length else ():
                subscript = "".join(f"[{index}]" for index in indices)
                self._add_value(parameter, suffix + subscript, value_type.element, is_monitored)
        elif (encoding := value_type.encoding) is None:
            raise _UndecodableError(f"{parameter.name}, which has no usable encoding")
        else:
            if self._position < 0:
                raise self._make_short_error(self._container_name)
            position, size = self._position, self._measure_field(encoding)
            self._position += size
            if size < 0 or self._position > self._size:
                raise self._make_short_error(f"{parameter.name} in {self._container_name}")
            if encoding.kind != "unsupported":
                is_monitored &= position >= _PRIMARY_HEADER_BITS and value_type.kind != "time"
                field = Field(parameter, suffix, value_type, encoding, position, size, is_monitored)
                self.fields.append(field)
                self._fields_by_path[field.path] = field

    def _measure_field(self, encoding: Encoding) -> int:
        """Return the size in bits of the field at the current position."""
        if encoding.size is not None:
            return self._resolve_integer(encoding.size)
        packet, position = self._packet, self._position
        if position + encoding.size_tag_bits > self._size:
            return -1
        if tag_size := encoding.size_tag_bits:
            self._mark_tested(position, tag_size)
            return tag_size + 8 * read_bits(packet, position, tag_size)
        remainder = read_bytes(packet, position, self._size - position)
        self._count_steps(len(remainder) >> 6)
        length = find_terminator(remainder, encoding.terminator, encoding.charset)
        width = max(len(encoding.terminator), len("\0".encode(encoding.charset)))
        size = 8 * (len(remainder) if length < 0 else length + width)
        self._mark_tested(position, size)
        return size
