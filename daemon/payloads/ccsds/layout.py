"""Compiles a trace to a layout, which decodes packets without consulting the containers."""

import math
import struct
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import groupby
from typing import Any

from midwatch.daemon.mission_database.model import Lookup, RawValue, ScalarType
from midwatch.daemon.payloads.ccsds.fields import get_struct_code, is_plain_unsigned, read_field
from midwatch.daemon.payloads.ccsds.packet_time import TimeField, compile_time_reader
from midwatch.daemon.payloads.ccsds.tracer import Field, Trace
from midwatch.daemon.payloads.collector import CategoryText

# The cache is cleared at these limits, so that packets of ever new shapes cannot fill memory.
_MAX_CACHED_SIZE = 1_000_000  # Fields, plus the bytes of the masks.
_MAX_MASKS_PER_KEY = 64
_WORD_BITS = 256  # Bit fields that start within this many bits share one conversion to an integer.
_LAYOUT_OVERHEAD = 20  # The memory of an empty layout, in fields.


class Layout:
    def __init__(
        self,
        trace: Trace,
        packet_size: int,
        is_required: Callable[[str], bool],
        input_paths: Collection[str],
        time_fields: Sequence[TimeField],
    ) -> None:
        """`is_required` selects, by name, the fields to decode besides those that are monitored."""
        self.error, self.tested_values = trace.error, trace.tested_values
        time_paths = {time_field.path for time_field in time_fields}
        outputs = [
            field
            for field in trace.fields
            if (field.is_monitored and field.path not in time_paths and field.type.kind != "binary")
            or is_required(_get_channel_name(field))
        ]
        inputs = [field for field in trace.fields if field.path in input_paths]
        times = [field for field in trace.fields if field.path in time_paths]
        indices = self._compile_readers([*outputs, *inputs, *times])
        self.size = len(indices) + _LAYOUT_OVERHEAD
        self.names = list(map(_get_channel_name, outputs))
        self.units = {
            _get_channel_name(field): field.type.unit for field in outputs if field.type.unit
        }
        self.has_text = any(field.type.kind == "text" for field in outputs)
        self.read_elapsed_time = compile_time_reader(time_fields, times, indices, packet_size)
        self._output_indices = [indices[id(field)] for field in outputs]
        # Reversed, so that the first of a parameter's repeats is stored last.
        self._inputs = [(field.path, indices[id(field)]) for field in reversed(inputs)]
        # In packet order. A repeat of an input takes effect for the fields that follow it.
        self._steps: list[tuple[int, Callable[[Any, Lookup], Any] | str, int]] = []
        output_positions = {id(field): position for position, field in enumerate(outputs)}
        seen_paths = set()
        for field in trace.fields:
            if field.path in seen_paths and field.path in input_paths:
                self._steps.append((indices[id(field)], field.path, 0))
            if id(field) in output_positions and (convert := _compile_converter(field)):
                self._steps.append((indices[id(field)], convert, output_positions[id(field)]))
            seen_paths.add(field.path)

    def _compile_readers(self, fields: list[Field]) -> dict[int, int]:
        """Return each field's index in the result of `read_raw_values`, by the field's id."""
        formats, ends = [">", "<"], [0, 0]  # By `is_little_endian`.
        # Read by `struct` in each byte order, by a shift and a mask, and by `read_field`.
        groups: tuple[list[Field], ...] = ([], [], [], [])
        unique_fields = {id(field): field for field in fields}.values()
        for field in sorted(unique_fields, key=lambda field: field.position):
            order = field.encoding.is_little_endian
            code = get_struct_code(field.encoding, field.position, field.size)
            if code and field.position >= ends[order]:
                formats[order] += f"{(field.position - ends[order]) >> 3}x{code}"
                ends[order] = field.position + field.size
                groups[order].append(field)
            else:
                groups[2 if is_plain_unsigned(field.encoding) else 3].append(field)
        self._unpack_big, self._unpack_little = (
            struct.Struct(text).unpack_from for text in formats
        )
        self._words = []
        for _, run in groupby(groups[2], lambda field: field.position // _WORD_BITS):
            members = list(run)
            end = (max(field.position + field.size for field in members) + 7) >> 3
            shifts = [
                (8 * end - field.position - field.size, (1 << field.size) - 1) for field in members
            ]
            self._words.append((slice(members[0].position >> 3, end), shifts))
        self._other_fields = [(field.encoding, field.position, field.size) for field in groups[3]]
        ordered = [field for group in groups for field in group]
        return {id(field): index for index, field in enumerate(ordered)}

    def read_raw_values(self, packet: bytes) -> list[Any]:
        raw = [*self._unpack_big(packet), *self._unpack_little(packet)]
        for span, shifts in self._words:
            word = int.from_bytes(packet[span])
            raw += [word >> shift & mask for shift, mask in shifts]
        for encoding, position, size in self._other_fields:
            raw.append(read_field(packet, encoding, position, size))
        return raw

    def convert_values(self, raw: list[Any], latest_values: dict[str, RawValue]) -> list[Any]:
        """Return the engineering value for each of `names`, and update `latest_values`."""
        for path, index in self._inputs:
            latest_values[path] = raw[index]
        values, lookup = [raw[index] for index in self._output_indices], latest_values.get
        for index, step, position in self._steps:
            if isinstance(step, str):
                latest_values[step] = raw[index]
            else:
                values[position] = step(raw[index], lookup)
        return values


def _get_channel_name(field: Field) -> str:
    return field.parameter.name + field.suffix


def _compile_converter(field: Field) -> Callable[[Any, Lookup], Any] | None:
    scalar: ScalarType = field.type
    if scalar.is_categorical:
        return lambda raw, lookup: (
            CategoryText(scalar.convert_raw(raw, lookup)) if raw == raw else math.nan
        )
    return scalar.convert_raw if scalar.calibrator or field.encoding.kind == "text" else None


class LayoutCache:
    """Finds the layout of a packet by its length and the bits on which a trace depended."""

    def __init__(self) -> None:
        # By packet ID and length; then by the masked prefix's length and mask; then by its value.
        self._tables: dict[tuple[bytes, int], dict[tuple[int, int], dict[int, Layout]]] = {}
        self._size = 0

    def find_layout(self, packet: bytes, latest_values: Mapping[str, RawValue]) -> Layout | None:
        for (length, mask), layouts in self._tables.get((packet[:2], len(packet)), {}).items():
            layout = layouts.get(int.from_bytes(packet[:length]) & mask)
            if layout and (
                not layout.tested_values
                or all(
                    latest_values.get(path) == value for path, value in layout.tested_values.items()
                )
            ):
                return layout
        return None

    def add_layout(self, packet: bytes, trace: Trace, layout: Layout) -> None:
        length = (max(map(sum, trace.tested_bits), default=0) + 7) >> 3
        mask = 0
        for position, size in trace.tested_bits:
            mask |= ((1 << size) - 1) << (8 * length - position - size)
        self._size += layout.size + length
        if self._size > _MAX_CACHED_SIZE:
            self._tables, self._size = {}, 0
        table = self._tables.setdefault((packet[:2], len(packet)), {})
        if len(table) >= _MAX_MASKS_PER_KEY:
            table.clear()
        table.setdefault((length, mask), {})[int.from_bytes(packet[:length]) & mask] = layout
