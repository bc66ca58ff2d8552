"""Yamcs ParameterValue as JSON: alone, in a list, or as the WebSocket API batches them."""

from typing import Any

import msgspec

from midwatch.daemon.payloads.aliases import AliasRegistry, AliasTable, MetricDefinition
from midwatch.daemon.payloads.collector import MAX_DEPTH, CategoryText, RunHeader, SampleCollector
from midwatch.daemon.payloads.json_text import JsonParser, convert_record
from midwatch.daemon.payloads.rejects import PayloadError, format_excerpt
from midwatch.daemon.payloads.route import Route
from midwatch.daemon.payloads.timestamps import TimestampParser
from midwatch.daemon.payloads.yamcs_mapping import AMBIGUOUS, NumericIdResolver
from midwatch.daemon.settings.subscriptions import Subscription, TimestampSettings
from midwatch.engine.telemetry.samples import INVALID, STALE

_FLAGS_BY_STATUS = {"ACQUIRED": 0, "INVALID": INVALID, "EXPIRED": STALE, "NOT_RECEIVED": STALE}
_VALUE_KEYS = {
    value_type: f"{value_type.lower()}Value"
    for value_type in ("FLOAT", "DOUBLE", "SINT32", "UINT32", "BOOLEAN", "STRING")
}
_INT64_VALUE_KEYS = {
    value_type: f"{value_type.lower()}Value" for value_type in ("SINT64", "UINT64", "TIMESTAMP")
}


class ObjectId(msgspec.Struct, gc=False):
    name: str = ""
    namespace: str = ""

    def get_qualified_name(self) -> str:
        """Prefix `namespace` if it is a path. With no leading slash it names a set of aliases."""
        if self.namespace[:1] == "/":
            return f"{self.namespace}/{self.name}".lstrip("/")
        return self.name.lstrip("/")


class ParameterValue(msgspec.Struct, rename="camel", gc=False):
    id: ObjectId | None = None
    numeric_id: int | None = None
    eng_value: Any = None
    generation_time: Any = None
    acquisition_status: str = "ACQUIRED"


class Envelope[Record](ParameterValue, rename="camel", gc=False):
    values: list[Record] | None = None
    parameter: list[Record] | None = None
    value: list[Record] | None = None
    mapping: dict[str, ObjectId] | None = None
    call: int | None = None  # The WebSocket subscription, which scopes `seq` and `numericId`.
    seq: int | None = None
    data: Envelope[Record] | None = None


class Reader:
    def __init__(self, subscription: Subscription, aliases: AliasRegistry) -> None:
        self._id_resolver = NumericIdResolver(aliases)
        self._parse_payload = JsonParser[Envelope[Any] | list[Any]](
            Envelope[ParameterValue] | list[ParameterValue], Envelope[Any] | list[Any]
        ).parse_payload
        self._parse_timestamp = TimestampParser(
            TimestampSettings.model_construct(), "ms"
        ).parse_value

    def read(self, route: Route, payload: bytes, collector: SampleCollector) -> None:
        document = self._parse_payload(payload)
        if isinstance(document, list):
            records = document or [{}]
            table = self._id_resolver.read_frame(route.source, None, None, {}, collector)
        else:
            call, sequence_number = document.call, document.seq
            document = document.data or document
            records = document.values or document.parameter or document.value or []
            max_length = collector.max_name_length + 1
            mapping: AliasTable = {
                numeric_id[:20]: MetricDefinition(object_id.get_qualified_name()[:max_length])
                for numeric_id, object_id in (document.mapping or {}).items()
            }
            table = self._id_resolver.read_frame(
                route.source, call, sequence_number, mapping, collector
            )
            if not (mapping or records):
                records = [document]
        keys: list[tuple[Any, str]] = []
        names: list[str] = []
        values: list[Any] = []
        for record in records:
            try:
                if not isinstance(record, ParameterValue):
                    record = convert_record(record, ParameterValue)
                name = self._resolve_channel_name(route, record, table)
                value = _convert_value(record.eng_value, MAX_DEPTH)
            except PayloadError as error:
                collector.add_reject(error.reason, error.detail)
            else:
                keys.append((record.generation_time, record.acquisition_status))
                names.append(name)
                values.append(value)

        def parse_key(key: tuple[Any, str]) -> RunHeader:
            raw_timestamp, status = key
            timestamp = None if raw_timestamp is None else self._parse_timestamp(raw_timestamp)
            return RunHeader(route.source, timestamp, _FLAGS_BY_STATUS.get(status, INVALID))

        collector.add_runs(keys, parse_key, names, values)

    def _resolve_channel_name(self, route: Route, record: ParameterValue, table: AliasTable) -> str:
        if record.id:
            name = record.id.get_qualified_name()
        elif record.numeric_id is None:
            if record.eng_value is None:
                raise PayloadError("no_values", "the payload has no ParameterValue")
            return route.levels["channel"]
        elif (definition := table.get(str(record.numeric_id))) and definition != AMBIGUOUS:
            name = definition.name
        else:
            numeric_id = format_excerpt(record.numeric_id)
            detail = (
                f"two forwarders define numericId {numeric_id}; give each its own topic"
                if definition
                else f"no `mapping` on this topic has defined numericId {numeric_id}"
            )
            raise PayloadError("unknown_alias", detail)
        return route.namer.format_name(name) if name and route.subscription.channel else name


def _convert_value(value: Any, max_depth: int) -> object:
    """Convert a Yamcs Value to a number, text, list or dict."""
    if value is None:
        return None
    try:
        value_type = value["type"]
        if value_key := _VALUE_KEYS.get(value_type):
            return value.get(value_key)
        if value_key := _INT64_VALUE_KEYS.get(value_type):
            return int(value[value_key])
        if value_type == "ENUMERATED":
            return CategoryText(value.get("stringValue") or int(value["sint64Value"]))
        if value_type not in ("ARRAY", "AGGREGATE"):
            return None if value_type == "NONE" else b""
        if not max_depth:
            raise PayloadError("too_deep", f"a value is nested more than {MAX_DEPTH} deep")
        if value_type == "ARRAY":
            return [_convert_value(item, max_depth - 1) for item in value.get("arrayValue", ())]
        members = zip(
            value["aggregateValue"]["name"], value["aggregateValue"]["value"], strict=True
        )
        return {str(name): _convert_value(item, max_depth - 1) for name, item in members}
    except TypeError, LookupError, ValueError, OverflowError:
        raise PayloadError("bad_value", "engValue is not a Yamcs Value") from None
