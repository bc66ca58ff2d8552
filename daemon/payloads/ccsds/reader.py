"""Splits a message into space packets, and decodes each."""

from collections.abc import Iterator
from typing import IO

from space_packet_parser.generators.ccsds import CCSDSPacketBytes

from midwatch.daemon.mission_database.model import RawValue
from midwatch.daemon.mission_database.roots import find_root_containers
from midwatch.daemon.payloads.aliases import AliasRegistry
from midwatch.daemon.payloads.ccsds.layout import Layout, LayoutCache
from midwatch.daemon.payloads.ccsds.packet_time import TimeField
from midwatch.daemon.payloads.ccsds.tracer import Trace
from midwatch.daemon.payloads.collector import MAX_VALUES, SampleCollector
from midwatch.daemon.payloads.rejects import PayloadError
from midwatch.daemon.payloads.route import Route
from midwatch.daemon.payloads.timestamps import TimestampParser
from midwatch.daemon.settings.packet_time import parse_bit_range, parse_time_unit
from midwatch.daemon.settings.schema import Settings
from midwatch.daemon.settings.subscriptions import Subscription
from midwatch.engine.settings.expressions import parse_expression
from midwatch.engine.settings.patterns import PatternIndex, is_pattern

HEADER_SIZE = CCSDSPacketBytes.HEADER_LENGTH_BYTES
# Of one message. A packed message has many more values than a textual one of the same size.
MAX_MESSAGE_VALUES = 1_000_000
_IDLE_APID = 2047
_SEQUENCE_MODULUS = 2**14


def get_packet_size(header: CCSDSPacketBytes) -> int:
    """Return the size of the packet that starts with `header`, or raise PayloadError."""
    if len(header) < HEADER_SIZE:
        raise PayloadError("short_packet", f"{len(header)} bytes are too few for a packet header")
    if header.version_number:
        detail = f"not a space packet: the version is {header.version_number}, not 0"
        raise PayloadError("malformed", detail)
    return int(HEADER_SIZE + header.data_length + 1)


def iterate_packets(stream: IO[bytes]) -> Iterator[bytes]:
    """Yield the packets in a file. The last item may be truncated, or an invalid header."""
    while header := CCSDSPacketBytes(stream.read(HEADER_SIZE)):
        try:
            size = get_packet_size(header)
        except PayloadError:
            yield bytes(header)
            return
        yield header + stream.read(size - HEADER_SIZE)


class Reader:
    def __init__(self, subscription: Subscription, aliases: AliasRegistry, settings: Settings):
        database = settings.database.load_database()
        self._aliases, self._packets = aliases, database.packets
        self._roots = find_root_containers(database.packets, subscription.container)
        self._required_keys = PatternIndex(_list_required_keys(settings, database.names))
        self._time_fields = [
            TimeField("" if bits else database.scalars[name].path, bits, parse_time_unit(unit))
            for name, unit in subscription.time.fields.items()
            for bits in [parse_bit_range(name)]
        ]
        self._parse_timestamp = TimestampParser(subscription.time, "ns").convert_elapsed_time
        self._layouts = LayoutCache()
        self._remaining_count = 0  # Values, and steps of traces, left for the current message.

    def read(self, route: Route, payload: bytes, collector: SampleCollector) -> None:
        # A recorder dump must not supply the context of live packets.
        sender = self._aliases.get_or_create_sender(f"ccsds {route.flags} {route.source[:1000]}")
        if not sender.packet_values:
            sender.packet_values.update(self._packets.initial_values)
        self._remaining_count, offset = MAX_MESSAGE_VALUES, 0
        while offset < len(payload) or not payload:
            header = CCSDSPacketBytes(payload[offset : offset + HEADER_SIZE])
            size, apid = get_packet_size(header), header.apid
            packet = payload[offset : offset + size]
            offset += size
            if apid == _IDLE_APID:
                continue
            try:
                _check_sequence(sender.sequence_counts, apid, header.sequence_count, collector)
                if len(packet) < size:
                    raise PayloadError("short_packet", f"has {len(packet)} of its {size} bytes")
                self._read_packet(route.source, packet, sender.packet_values, collector)
            except PayloadError as error:
                collector.add_reject(error.reason, f"a packet of APID {apid} {error.detail}")
            if self._remaining_count < 0:
                detail = f"more than {MAX_MESSAGE_VALUES:,} values in one message"
                raise PayloadError("too_large", detail)

    def _read_packet(
        self,
        source: str,
        packet: bytes,
        latest_values: dict[str, RawValue],
        collector: SampleCollector,
    ) -> None:
        layout = self._layouts.find_layout(packet, latest_values) or self._create_layout(
            packet, latest_values
        )
        raw = layout.read_raw_values(packet)
        names, values = layout.names, layout.convert_values(raw, latest_values)
        if layout.has_text:  # Empty text is no sample.
            names = [name for name, value in zip(names, values, strict=True) if value != ""]
            values = [value for value in values if value != ""]
        if names:
            read_time = layout.read_elapsed_time
            timestamp = self._parse_timestamp(read_time(packet, raw)) if read_time else None
            self._remaining_count -= len(names)
            collector.remaining_value_count = max(MAX_VALUES, len(names))
            collector.add_samples(source, timestamp, 0, names, values)
            collector.columns_by_source[source].units.update(layout.units)
        if layout.error:
            raise PayloadError(layout.error.reason, layout.error.detail)

    def _create_layout(self, packet: bytes, latest_values: dict[str, RawValue]) -> Layout:
        max_step_count, self._remaining_count = self._remaining_count, -1  # In case it raises.
        trace = Trace(packet, self._roots, latest_values, max_step_count)
        layout = Layout(
            trace,
            len(packet),
            lambda name: bool(self._required_keys.find_matches(name)),
            self._packets.input_paths,
            self._time_fields,
        )
        self._layouts.add_layout(packet, trace, layout)
        self._remaining_count = max_step_count - trace.step_count - layout.size
        return layout


def _check_sequence(
    counts: dict[int, int], apid: int, count: int, collector: SampleCollector
) -> None:
    """Count a step forward as a gap. A step back is a redelivery or a restart."""
    previous, counts[apid] = counts.get(apid, count), count
    if 1 < (step := (count - previous) % _SEQUENCE_MODULUS) < _SEQUENCE_MODULUS // 2:
        detail = f"APID {apid} skips from count {previous} to {count}: {step - 1} missing"
        collector.add_reject("sequence_gap", detail)


def _list_required_keys(settings: Settings, database_names: list[str]) -> set[str]:
    """Return the names in the settings, names and patterns with checks, and the checks' inputs."""
    layers = [settings, *settings.sources.values()]
    names = {name for layer in layers for name in layer.channels if not is_pattern(name)}
    entries = [(name, settings.imported_channels[name]) for name in database_names]
    entries += [item for layer in layers for item in layer.channels.items()]
    for name, entry in entries:
        if entry.has_checks:
            names.update([name, *entry.list_context_channels()])
        if entry.derived:
            names.update(parse_expression(entry.derived).inputs)
    return names
