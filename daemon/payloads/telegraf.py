"""Telegraf's JSON: one metric, or a batch under `metrics`."""

from typing import Any

import msgspec

from midwatch.daemon.payloads.aliases import AliasRegistry
from midwatch.daemon.payloads.collector import SampleCollector
from midwatch.daemon.payloads.json_text import JsonParser, convert_record
from midwatch.daemon.payloads.points import PointReader
from midwatch.daemon.payloads.route import Route
from midwatch.daemon.settings.subscriptions import Subscription


class Metric(msgspec.Struct, gc=False):
    name: str = ""
    tags: dict[str, str] = {}
    fields: dict[str, Any] = {}
    timestamp: Any = None
    metrics: list[Any] | None = None


class Reader:
    def __init__(self, subscription: Subscription, aliases: AliasRegistry) -> None:
        self._point_reader = PointReader(subscription, "s")
        self._parse_payload = JsonParser[Metric](Metric).parse_payload

    def read(self, route: Route, payload: bytes, collector: SampleCollector) -> None:
        def add_metric(metric: Metric) -> None:
            self._point_reader.add_point(
                route, collector, metric.name, metric.tags, metric.fields, metric.timestamp
            )

        document = self._parse_payload(payload)
        if document.metrics is None:
            add_metric(document)
        else:
            collector.read_records(
                document.metrics, lambda record: add_metric(convert_record(record, Metric))
            )
