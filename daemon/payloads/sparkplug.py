"""Sparkplug B: births define aliases, data messages use them, and deaths make channels stale."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError

from midwatch.daemon.payloads import sparkplug_session as session
from midwatch.daemon.payloads.aliases import (
    AliasRegistry,
    AliasTable,
    MetricDefinition,
    SenderState,
)
from midwatch.daemon.payloads.collector import MAX_DEPTH, RunHeader, SampleCollector
from midwatch.daemon.payloads.rejects import PayloadError, format_excerpt
from midwatch.daemon.payloads.route import ChannelNamer, ResolvedNames, Route
from midwatch.daemon.payloads.sparkplug_schema import Payload
from midwatch.daemon.payloads.timestamps import TimestampParser
from midwatch.daemon.settings.subscriptions import Subscription, TimestampSettings
from midwatch.daemon.topics import find_placeholders
from midwatch.engine.telemetry.samples import INVALID, ON_CHANGE, PLAYBACK, STALE

_BIRTH_TYPES, _DEATH_TYPES = ("NBIRTH", "DBIRTH"), ("NDEATH", "DDEATH")
_IGNORED_TYPES = ("NCMD", "DCMD", "STATE")
_MESSAGE_TYPES = ("NDATA", "DDATA", *_BIRTH_TYPES, *_DEATH_TYPES, *_IGNORED_TYPES)
_SIGNED_BIT_WIDTHS = {1: 8, 2: 16, 3: 32, 4: 64}  # By data type. The protobuf fields are unsigned.
_FLAGS_BY_QUALITY = {192: 0, 500: STALE}
_CONTROL_METRIC_PREFIXES = ("Node Control/", "Device Control/")


class _Topic(NamedTuple):
    message_type: str
    group: str
    node: str
    device: str
    command_topic: str  # The node's NCMD topic, which also identifies it as a sender.
    source: str
    namer: ChannelNamer


class _MetricColumns:
    """One message's metrics."""

    __slots__ = ("_collector", "_table", "names", "run_keys", "units", "values")

    def __init__(self, table: AliasTable, collector: SampleCollector) -> None:
        self._table, self._collector = table, collector
        self.run_keys: list[tuple[int, int]] = []  # Timestamp in milliseconds, and flags.
        self.names: list[str] = []
        self.values: list[object] = []
        self.units: dict[str, str] = {}

    def add_metric(self, name: str, metric: Any, timestamp_ms: int, flags: int) -> None:
        """Add `metric`, which inherits `timestamp_ms` and `flags` unless it has its own."""
        timestamp_ms = metric.timestamp or timestamp_ms
        if metric.is_historical:
            flags = PLAYBACK
        value_field = metric.WhichOneof("value")
        if value_field == "template_value":
            try:
                for leaf_name, leaf in _iterate_leaves(
                    name, metric, self._collector.max_name_length
                ):
                    self.add_metric(leaf_name, leaf, timestamp_ms, flags)
            except PayloadError as error:
                self._collector.add_reject(error.reason, error.detail)
            return
        value = None if metric.is_null else getattr(metric, value_field) if value_field else b""
        if type(value) is int:
            data_type = metric.datatype
            if not data_type and (definition := self._table.get(name)):
                data_type = definition.data_type
            if not data_type and value >> 7:
                detail = f"no birth has defined whether {format_excerpt(name)} is signed"
                self._collector.add_reject("unknown_alias", detail)
                return
            if bits := _SIGNED_BIT_WIDTHS.get(data_type):
                value = (value + (1 << bits - 1)) % (1 << bits) - (1 << bits - 1)
        if metric.HasField("properties"):
            properties = dict(zip(metric.properties.keys, metric.properties.values, strict=False))
            if "Quality" in properties:
                flags |= _FLAGS_BY_QUALITY.get(properties["Quality"].int_value, INVALID)
            if "engUnit" in properties:
                self.units[name] = properties["engUnit"].string_value
        self.run_keys.append((timestamp_ms, flags))
        self.names.append(name)
        self.values.append(value)


class Reader:
    def __init__(self, subscription: Subscription, aliases: AliasRegistry) -> None:
        self._aliases = aliases
        self._rebirth_enabled = subscription.rebirth
        self._source_placeholders = set(find_placeholders(subscription.source or ""))
        self._parse_timestamp = TimestampParser(
            TimestampSettings.model_construct(), "ms"
        ).parse_value

    def read(self, route: Route, payload: bytes, collector: SampleCollector) -> None:
        if not isinstance(topic := route.reader_cache, _Topic):
            topic = route.reader_cache = self._parse_topic(route, collector)
        message_type, device = topic.message_type, topic.device
        if message_type in _IGNORED_TYPES:
            return
        try:
            message = Payload.FromString(payload)
        except DecodeError, UnicodeDecodeError:
            raise PayloadError("malformed", "not a Sparkplug B payload") from None
        sender = self._aliases.get_or_create_sender(topic.command_topic)
        if message_type == "NDEATH":
            self._handle_node_death(sender, route, topic, message, collector)
            return
        if message_type in _BIRTH_TYPES:
            self._register_birth(sender, device, message, collector)
        session.record_sequence(sender, message, collector.current_message.queued)
        if sender.has_sequence_gap:
            self._request_rebirth(sender, topic, collector)
        if message_type == "DDEATH":
            self._mark_offline(sender, route, topic, [device], collector)
        elif not self._add_metrics(sender, topic, message, collector):
            self._request_rebirth(sender, topic, collector)

    def _parse_topic(self, route: Route, collector: SampleCollector) -> _Topic:
        levels = collector.current_message.topic.split("/")
        namespace, group, message_type, node, device = (*levels, "", "", "", "")[:5]
        if "STATE" in levels[:2] and len(levels) < 4:
            message_type = "STATE"
        elif message_type not in _MESSAGE_TYPES or len(levels) != 4 + (message_type[0] == "D"):
            raise PayloadError("malformed", "the topic is not spBv1.0/group/type/node[/device]")
        if max(map(len, levels)) > collector.max_name_length:
            raise PayloadError("bad_name", "a topic level is longer than caps.name_length")
        command_topic = f"{namespace}/{group}/NCMD/{node}"
        source, namer = self._resolve_names(route, group, node, device)
        return _Topic(message_type, group, node, device, command_topic, source, namer)

    def _resolve_names(self, route: Route, group: str, node: str, device: str) -> ResolvedNames:
        tags = {"group": group, "node": node, "device": device}
        path = [tags[key] for key in ("node", "device") if key not in self._source_placeholders]
        return route.resolve_names(tags, path)

    def _register_birth(
        self, sender: SenderState, device: str, birth: Any, collector: SampleCollector
    ) -> None:
        if not device:
            for previous_device in list(sender.tables):
                self._aliases.remove_table(sender, previous_device)
            session.start_session(sender, birth)
        max_name_length = collector.max_name_length
        table: AliasTable = {}
        ambiguous_aliases = set()
        for metric in birth.metrics:
            if metric.HasField("alias") and type(metric.name) is str:
                definition = MetricDefinition(metric.name[: max_name_length + 1])
                if table.setdefault(metric.alias, definition) != definition:
                    ambiguous_aliases.add(metric.alias)
            with suppress(PayloadError):  # Reported when the birth's values are read.
                for name, leaf in _iterate_leaves(metric.name, metric, max_name_length):
                    table[name] = MetricDefinition(name, leaf.datatype)
        for alias in ambiguous_aliases:
            del table[alias]
            collector.add_reject("unknown_alias", f"the birth gives alias {alias} to two metrics")
        sender.online_devices.discard(device)
        self._aliases.replace_table(sender, device, table)
        sender.online_devices.add(device)

    def _add_metrics(
        self, sender: SenderState, topic: _Topic, message: Any, collector: SampleCollector
    ) -> bool:
        """Add the metrics in `message`. Return False if its birth or any metric is unknown."""
        device, received_at = topic.device, collector.current_message.received_at
        is_online = device in sender.online_devices
        table = sender.tables[device] if is_online else {}
        is_suspended = session.are_aliases_suspended(sender, received_at)
        aliases = {} if is_suspended else table
        all_known = is_online and "" in sender.online_devices
        columns = _MetricColumns(table, collector)
        message_timestamp_ms = message.timestamp
        if not message.metrics and topic.message_type not in _BIRTH_TYPES:
            collector.add_reject("no_values", "no metrics; compressed payloads are not read")
        for metric in message.metrics:
            if not (name := metric.name):
                alias = metric.alias
                definition = aliases.get(alias)
                if not definition or not (alias or metric.HasField("alias")):
                    all_known = False
                    cause = "a gap in seq has suspended" if is_suspended else "no birth defines"
                    collector.add_reject("unknown_alias", f"{cause} alias {alias}")
                    continue
                name = definition.name
            if type(name) is not str:
                collector.add_reject("not_utf8", "a metric's name is not UTF-8")
            elif not _is_control_metric(name):
                columns.add_metric(name, metric, message_timestamp_ms, 0)
        live_timestamps: list[int] = []

        def parse_key(key: tuple[int, int]) -> RunHeader:
            timestamp_ms, flags = key
            timestamp = self._parse_timestamp(timestamp_ms) if timestamp_ms else None
            if timestamp is not None and not flags & PLAYBACK:
                live_timestamps.append(timestamp)
            return RunHeader(topic.source, timestamp, flags | ON_CHANGE)

        names = topic.namer.format_names(columns.names)
        collector.add_runs(columns.run_keys, parse_key, names, columns.values)
        for name, unit in columns.units.items():
            collector.add_unit(topic.source, topic.namer.format_name(name), unit)
        # A metric that no birth listed must also become stale at a death.
        listed = sender.tables.get(device, {})
        unlisted: AliasTable = {
            name: MetricDefinition(name)
            for name in columns.names
            if name not in listed and len(name) <= collector.max_name_length
        }
        if unlisted:
            all_known = False
            self._aliases.extend_table(sender, device, unlisted)
        if live_timestamps and device in sender.tables:
            session.record_timestamp(sender, device, max(live_timestamps), received_at)
        return all_known

    def _handle_node_death(
        self,
        sender: SenderState,
        route: Route,
        topic: _Topic,
        death: Any,
        collector: SampleCollector,
    ) -> None:
        session_id = session.find_session_id(sender, death)
        if session.is_current_death(sender, session_id):
            self._mark_offline(sender, route, topic, list(sender.tables), collector)
            # The next connection may lose its birth, and must be asked for it at once.
            sender.session_id = sender.sequence_number = sender.rebirth_requested_at = None
        else:
            detail = f"NDEATH has bdSeq {session_id}, but the last birth had {sender.session_id}"
            collector.add_reject("unmatched_death", detail)
            self._request_rebirth(sender, topic, collector)

    def _mark_offline(
        self,
        sender: SenderState,
        route: Route,
        topic: _Topic,
        devices: list[str],
        collector: SampleCollector,
    ) -> None:
        """Void the aliases of `devices`, and flag all their channels as stale."""
        sender.online_devices.difference_update(devices)
        for device in devices:
            source, namer = self._resolve_names(route, topic.group, topic.node, device)
            values = dict.fromkeys(
                name
                for name in sender.tables.get(device, ())
                if isinstance(name, str) and not _is_control_metric(name)
            )
            timestamp = session.estimate_death_time(sender, device, collector.current_message)
            collector.add_samples(
                source, timestamp, STALE, namer.format_names(values), values.values()
            )

    def _request_rebirth(
        self, sender: SenderState, topic: _Topic, collector: SampleCollector
    ) -> None:
        now = collector.current_message.received_at
        if self._rebirth_enabled and session.try_rebirth(sender, now):
            request = session.create_rebirth_request(topic.command_topic, now)
            collector.rebirth_requests.append(request)


def _iterate_leaves(
    name: str | bytes, metric: Any, max_name_length: int, max_depth: int = MAX_DEPTH
) -> Iterator[tuple[str, Any]]:
    """Yield `metric` or, if it is a template instance, its members, each with its name."""
    if not isinstance(name, str):  # protobuf returns bytes for a string that is not UTF-8.
        return
    name = name[: max_name_length + 1]
    if not metric.HasField("template_value"):
        yield name, metric
    elif not max_depth:
        raise PayloadError("too_deep", f"templates are nested more than {MAX_DEPTH} deep")
    elif not metric.template_value.is_definition:
        for member in metric.template_value.metrics:
            member_name = f"{name}/{member.name}"
            yield from _iterate_leaves(member_name, member, max_name_length, max_depth - 1)


def _is_control_metric(name: str) -> bool:
    return name == session.SESSION_METRIC or name.startswith(_CONTROL_METRIC_PREFIXES)
