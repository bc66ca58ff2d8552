"""Influx's data model, shared by line protocol and Telegraf: measurement, tags, fields, time."""

from midwatch.daemon.payloads.collector import SampleCollector
from midwatch.daemon.payloads.rejects import PayloadError
from midwatch.daemon.payloads.route import ResolvedNames, Route
from midwatch.daemon.payloads.timestamps import TimestampParser
from midwatch.daemon.settings.subscriptions import Subscription, TimeUnit
from midwatch.daemon.topics import find_placeholders

# Bounds on the cache of resolved names, so that a flood of distinct tags cannot fill memory.
_MAX_CACHED_SERIES = 20_000
_MAX_CACHED_TAG_COUNT = 16
_MAX_CACHED_KEY_LENGTH = 500


class PointReader:
    def __init__(self, subscription: Subscription, default_unit: TimeUnit) -> None:
        self._parse_timestamp = TimestampParser(subscription.time, default_unit).parse_value
        self._source_placeholders = set(find_placeholders(subscription.source or ""))
        self._names_by_series: dict[tuple[object, ...], ResolvedNames] = {}

    def add_point(
        self,
        route: Route,
        collector: SampleCollector,
        measurement: str,
        tags: dict[str, str],
        fields: dict[str, object],
        raw_timestamp: object,
    ) -> None:
        if not fields:
            raise PayloadError("no_values", "a point has no fields")
        key = (route, measurement, *tags.items())
        source, namer = self._names_by_series.get(key) or self._resolve_names(
            key, route, measurement, tags
        )
        timestamp = None if raw_timestamp is None else self._parse_timestamp(raw_timestamp)
        collector.add_samples(source, timestamp, 0, namer.format_names(fields), fields.values())

    def _resolve_names(
        self, key: tuple[object, ...], route: Route, measurement: str, tags: dict[str, str]
    ) -> ResolvedNames:
        # Series that differ only in a tag, such as four wheels, must not become one channel.
        path = [] if "measurement" in self._source_placeholders else [measurement]
        path += [
            f"{tag}={tags[tag]}" for tag in sorted(tags) if tag not in self._source_placeholders
        ]
        names = route.resolve_names(tags | {"measurement": measurement}, path)
        if len(self._names_by_series) >= _MAX_CACHED_SERIES:
            self._names_by_series.clear()
        if len(tags) <= _MAX_CACHED_TAG_COUNT and len(repr(key)) <= _MAX_CACHED_KEY_LENGTH:
            self._names_by_series[key] = names
        return names
