"""The default payloads: a bare value, a reading, a packet of values, or a list of those."""

from typing import Any

import msgspec

from midwatch.daemon.payloads.aliases import AliasRegistry
from midwatch.daemon.payloads.collector import CategoryText, SampleCollector
from midwatch.daemon.payloads.columns import NUMBER_PATTERN
from midwatch.daemon.payloads.json_text import JsonParser, convert_record, decode_utf8
from midwatch.daemon.payloads.rejects import PayloadError
from midwatch.daemon.payloads.route import Route
from midwatch.daemon.payloads.timestamps import TimestampParser
from midwatch.daemon.settings.subscriptions import Subscription
from midwatch.engine.telemetry.samples import INVALID, PLAYBACK, STALE


class Packet(msgspec.Struct, gc=False):
    time: Any = None
    value: Any = msgspec.UNSET
    values: dict[str, Any] | None = None
    words: dict[str, Any] | None = None
    unit: Any = None
    units: Any = None
    valid: bool | int | None = None
    stale: bool | int | None = None
    playback: bool | int | None = None


class Reader:
    def __init__(self, subscription: Subscription, aliases: AliasRegistry) -> None:
        self._parse_timestamp = TimestampParser(subscription.time).parse_value
        single_value = Packet | float | bool | str | None
        self._parse_payload = JsonParser[Any](
            single_value | list[Packet], single_value | list[Any]
        ).parse_payload

    def read(self, route: Route, payload: bytes, collector: SampleCollector) -> None:
        try:
            document = self._parse_payload(payload)
        except PayloadError as error:
            document = _parse_bare_text(route, payload, collector, error)
        if type(document) is Packet:
            self._add_packet(route, document, collector)
        elif type(document) is list and (
            not document or type(document[0]) in (Packet, dict) or not route.single_value_channel
        ):
            collector.read_records(
                document,
                lambda record: self._add_packet(route, convert_record(record, Packet), collector),
            )
        else:
            collector.add_samples(route.source, None, 0, (route.single_value_channel,), (document,))

    def _add_packet(self, route: Route, packet: Packet, collector: SampleCollector) -> None:
        timestamp = None if packet.time is None else self._parse_timestamp(packet.time)
        flags = INVALID if packet.valid == 0 else 0
        if packet.stale:
            flags |= STALE
        if packet.playback:
            flags |= PLAYBACK
        source = route.source
        if packet.value is not msgspec.UNSET:
            collector.add_samples(
                source, timestamp, flags, (route.single_value_channel,), (packet.value,)
            )
            if packet.unit:
                collector.add_unit(source, route.single_value_channel, packet.unit)
        elif not packet.values and not packet.words:
            detail = "has neither `value` nor `values`; set `paths` for JSON of another shape"
            raise PayloadError("no_values", detail)
        if packet.values:
            collector.add_samples(
                source,
                timestamp,
                flags,
                route.namer.format_names(packet.values),
                packet.values.values(),
            )
        if packet.words:
            categories = [
                CategoryText(value) if type(value) is str else value
                for value in packet.words.values()
            ]
            collector.add_samples(
                source, timestamp, flags, route.namer.format_names(packet.words), categories
            )
        if type(packet.units) is dict:
            for name, unit in packet.units.items():
                if name in (packet.values or ()) or name in (packet.words or ()):
                    collector.add_unit(source, route.namer.format_name(name), unit)


def _parse_bare_text(
    route: Route, payload: bytes, collector: SampleCollector, error: PayloadError
) -> str | bool:
    """Parse a non-JSON value such as `+5`, `True` or a state's `SAFE`, or raise `error`."""
    text = decode_utf8(payload).strip()
    if (
        not route.single_value_channel
        or not 0 < len(text) <= collector.max_name_length
        or text[0] in '{["'
    ):
        raise error
    settings = collector.get_channel_settings(route.source, route.single_value_channel)
    if NUMBER_PATTERN.fullmatch(text) or settings.kind == "state":
        return text
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if settings.has_checks:  # The check must see an `OVERRANGE`.
        return text
    detail = "not a number or JSON; quote the text, or set `kind: state` for its channel"
    raise PayloadError("malformed", detail)
