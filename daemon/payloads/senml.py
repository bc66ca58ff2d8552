"""SenML in JSON, as RFC 8428 describes it."""

from itertools import pairwise
from typing import Any

from midwatch.daemon.payloads.aliases import AliasRegistry
from midwatch.daemon.payloads.collector import RunHeader, SampleCollector
from midwatch.daemon.payloads.json_text import JsonParser
from midwatch.daemon.payloads.rejects import PayloadError, format_excerpt
from midwatch.daemon.payloads.route import Route
from midwatch.daemon.payloads.timestamps import TimestampParser
from midwatch.daemon.settings.subscriptions import Subscription, TimestampSettings

Record = dict[str, Any]

_MAX_VERSION = 10
_MIN_ABSOLUTE_TIME = 2**28
_NUMERIC_TYPES = (int, float)
_DEFAULT_BASE_FIELDS: Record = {"bn": "", "bt": 0, "bu": None, "bv": 0, "bs": 0}
_REGULAR_LABELS = frozenset(("n", "u", "t", "v", "vs", "vb", "vd", "s", "ut"))


class Reader:
    def __init__(self, subscription: Subscription, aliases: AliasRegistry) -> None:
        self._parse_payload = JsonParser[list[Record]](list[Record]).parse_payload
        self._parse_timestamp = TimestampParser(TimestampSettings.model_construct()).parse_value

    def read(self, route: Route, payload: bytes, collector: SampleCollector) -> None:
        records = self._parse_payload(payload)
        base = _DEFAULT_BASE_FIELDS.copy()
        base_rows = [
            row for row, record in enumerate(records) if not _REGULAR_LABELS.issuperset(record)
        ]
        _check_supported([records[row] for row in base_rows])
        if not records:
            raise PayloadError("no_values", "the pack is empty")
        for start, end in pairwise([0, *base_rows, len(records)]):
            if start < end:
                first_record = records[start]
                base |= {label: value for label, value in first_record.items() if label in base}
                # A record may contain only base fields.
                first_row = start + _REGULAR_LABELS.isdisjoint(first_record)
                self._add_records(route, records[first_row:end], base, collector)

    def _add_records(
        self, route: Route, records: list[Record], base: Record, collector: SampleCollector
    ) -> None:
        """Add `records`, which share the base fields in `base`."""
        try:
            base_name, base_value = base["bn"][: collector.max_name_length + 1] + "", base["bv"]
            names = route.namer.format_names(
                [base_name + record.get("n", "") for record in records]
            )
            times = [record.get("t", 0) for record in records]
            values = [
                base_value + value
                if type(value := record.get("v")) in _NUMERIC_TYPES
                else _get_other_value(record, base)
                for record in records
            ]
        except TypeError, KeyError, OverflowError:
            collector.add_reject("malformed", "a label has a value of the wrong type")
            for record in records if len(records) > 1 else ():
                self._add_records(route, [record], base, collector)
            return
        units = [record.get("u", base["bu"]) for record in records]

        def parse_time(seconds: Any) -> RunHeader:
            try:
                seconds += base["bt"]
                is_absolute = not seconds < _MIN_ABSOLUTE_TIME
            except TypeError, OverflowError:
                raise PayloadError("bad_time", "t and bt must be numbers") from None
            if is_absolute:
                return RunHeader(route.source, self._parse_timestamp(seconds))
            if seconds < -_MIN_ABSOLUTE_TIME:
                raise PayloadError(
                    "bad_time", f"{format_excerpt(seconds)} s from now is too long ago"
                )
            return RunHeader(route.source, self._parse_timestamp(seconds), relative=True)

        collector.add_runs(times, parse_time, names, values, units if any(units) else None)


def _get_other_value(record: Record, base: Record) -> object:
    if "vd" in record:
        return b""  # Opaque data, which is rejected as neither a number nor text.
    for label in ("v", "vb", "vs"):
        if label in record:
            return record[label]
    return base["bs"] + record["s"] if "s" in record else None


def _check_supported(records: list[Record]) -> None:
    """Reject the whole pack if it needs an unsupported label or version, as the RFC requires."""
    for record in records:
        for label in record:
            if label.endswith("_"):
                raise PayloadError(
                    "malformed", f"the label {format_excerpt(label)} must be understood"
                )
        if type(version := record.get("bver", _MAX_VERSION)) is not int or version > _MAX_VERSION:
            raise PayloadError(
                "malformed", f"SenML version {format_excerpt(version)} is not supported"
            )
