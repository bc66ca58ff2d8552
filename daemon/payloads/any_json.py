"""JSON of any shape, read through the subscription's `paths`."""

from collections.abc import Callable
from typing import Any

from midwatch.daemon.payloads.aliases import AliasRegistry
from midwatch.daemon.payloads.collector import RunHeader, SampleCollector
from midwatch.daemon.payloads.json_path import compile_path, split_simple_path
from midwatch.daemon.payloads.json_text import JsonParser
from midwatch.daemon.payloads.rejects import PayloadError
from midwatch.daemon.payloads.route import ChannelNamer, Route
from midwatch.daemon.payloads.timestamps import TimestampParser
from midwatch.daemon.settings.subscriptions import ROOT_PREFIX, JsonPaths, Subscription
from midwatch.engine.telemetry.samples import INVALID, PLAYBACK, STALE

_ColumnGetter = Callable[[list[Any], Any], list[Any]]


def _compile_column(path: str) -> _ColumnGetter:
    """Return a function that evaluates `path` in each record, or once if it starts at the root."""
    search = compile_path(path)
    if path.startswith(ROOT_PREFIX):
        return lambda records, document: [search(document)] * len(records)
    if len(keys := split_simple_path(path) or []) == 1:
        key = keys[0]
        return lambda records, _: [
            record.get(key) if type(record) is dict else None for record in records
        ]
    return lambda records, _: list(map(search, records))


class Reader:
    def __init__(self, subscription: Subscription, aliases: AliasRegistry) -> None:
        assert subscription.paths
        self._paths = paths = subscription.paths
        self._parse_payload = JsonParser[Any](Any).parse_payload
        self._parse_timestamp = TimestampParser(subscription.time).parse_value
        self._get_records = compile_path(paths.records or "@")
        self._get_values = _compile_column(paths.value or paths.values or "@")
        self._get_channels = paths.channel and _compile_column(paths.channel)
        self._get_units = paths.unit and _compile_column(paths.unit)
        flags = [
            (paths.valid, paths.valid_when, INVALID),
            (paths.stale, paths.stale_when, STALE),
            (paths.playback, paths.playback_when, PLAYBACK),
        ]
        self._flag_rules = [
            ({text.lower() for text in true_values}, bit)
            for path, true_values, bit in flags
            if path
        ]
        header_paths = (paths.time, paths.source, paths.valid, paths.stale, paths.playback)
        self._header_getters = [_compile_column(path) for path in header_paths if path]
        self._reserved_keys = _find_reserved_keys(paths)

    def read(self, route: Route, payload: bytes, collector: SampleCollector) -> None:
        document = self._parse_payload(payload)
        records = self._get_records(document)
        if records is None or records == []:
            raise PayloadError("no_values", f"nothing at {self._paths.records or '@'!r}")
        if type(records) is not list:
            records = [records]
        values = self._get_values(records, document)
        units = self._get_units(records, document) if self._get_units else None
        header_columns = [get_column(records, document) for get_column in self._header_getters]
        keys = list(zip(*header_columns, strict=True)) if header_columns else [()] * len(records)
        names = [route.single_value_channel] * len(records)
        if self._get_channels:
            names = _format_channel_names(self._get_channels(records, document), route, collector)
        if self._paths.value:
            collector.add_runs(
                keys, lambda key: self._parse_header(route, key), names, values, units
            )
            return

        def add_object(row: int) -> None:
            fields = values[row]
            if type(fields) is dict and self._reserved_keys:
                fields = {
                    key: value for key, value in fields.items() if key not in self._reserved_keys
                }
            if type(fields) is not dict or not fields:
                raise PayloadError("no_values", f"no object of values at {self._paths.values!r}")
            if self._get_channels and not names[row]:
                raise PayloadError("bad_name", f"no name at {self._paths.channel!r}")
            header = self._parse_header(route, keys[row])
            namer = ChannelNamer(f"{names[row]}/") if self._get_channels else route.namer
            collector.add_samples(
                header.source,
                header.timestamp,
                header.flags,
                namer.format_names(fields),
                fields.values(),
            )
            if units and type(units[row]) is dict:
                for key in fields:
                    collector.add_unit(header.source, namer.format_name(key), units[row].get(key))

        collector.read_records(range(len(records)), add_object)

    def _parse_header(self, route: Route, key: tuple[Any, ...]) -> RunHeader:
        header_values = iter(key)
        source, timestamp, flags = route.source, None, 0
        if self._paths.time:
            if (raw_timestamp := next(header_values)) is None:
                raise PayloadError("bad_time", f"no time at {self._paths.time!r}")
            timestamp = self._parse_timestamp(raw_timestamp)
        if self._paths.source:
            if type(name := next(header_values)) not in (str, int):
                raise PayloadError("bad_name", f"no name at {self._paths.source!r}")
            source = str(name)
        for true_values, bit in self._flag_rules:
            flag = next(header_values)
            # `valid_when` lists the values that clear INVALID; the other lists set their bits.
            if flag is not None and (_normalize_flag(flag) in true_values) != (bit == INVALID):
                flags |= bit
        return RunHeader(source, timestamp, flags)


def _format_channel_names(
    raw_names: list[Any], route: Route, collector: SampleCollector
) -> list[str]:
    """Return each record's channel name. A missing name becomes empty, and is rejected later."""
    if not route.namer.prefix and not route.namer.suffix and set(map(type, raw_names)) == {str}:
        if max(map(len, raw_names)) <= collector.max_name_length:
            return raw_names
        return _truncate_names(raw_names, collector)
    texts = [str(name) if type(name) in (str, int) else "" for name in raw_names]
    return [name and route.namer.format_name(name) for name in _truncate_names(texts, collector)]


def _truncate_names(names: list[str], collector: SampleCollector) -> list[str]:
    return [name[: collector.max_name_length + 1] for name in names]


def _find_reserved_keys(paths: JsonPaths) -> set[str]:
    """Return the keys under `paths.values` that other paths use, such as a flat record's time."""
    if (values_keys := split_simple_path(paths.values or "")) is None:
        return set()
    other_paths = (paths.time, paths.source, paths.channel, paths.unit)
    reserved_keys = set()
    for path in filter(None, (*other_paths, paths.valid, paths.stale, paths.playback)):
        keys = split_simple_path(path if paths.records else path.removeprefix(ROOT_PREFIX))
        keys = keys or [path.strip('"')]
        if keys[: len(values_keys)] == values_keys:
            reserved_keys.update(keys[len(values_keys) : len(values_keys) + 1])
    return reserved_keys


def _normalize_flag(flag: object) -> str:
    if isinstance(flag, dict | list):
        return ""
    return str(int(flag) if type(flag) is float and flag.is_integer() else flag).lower()
