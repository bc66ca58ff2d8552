"""Validates the collected names and values, and converts them to arrays.

This is shared by all formats and handles a whole source at a time, so that numeric values never
pass through a Python loop.
"""

import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from midwatch.daemon.payloads.collector import MAX_DEPTH, MAX_VALUES, SampleCollector, SourceColumns
from midwatch.daemon.payloads.rejects import PayloadError, format_excerpt
from midwatch.detectors.protocol import Floats, Ints
from midwatch.engine.telemetry.samples import (
    INVALID,
    NO_CATEGORY,
    NO_TIMESTAMP,
    STALE,
    Codes,
    Samples,
)
from midwatch.engine.times import format_duration

NUMBER_PATTERN = re.compile(
    r"[+-]?((\d+(\.\d*)?|\.\d+)([eE][+-]?\d+)?|NaN|nan|Infinity|Inf|inf)", re.ASCII
)
_FLOAT_SAFE_TYPES = frozenset((float, bool))  # Unlike int, these cannot overflow a float64.
_NUMERIC_TYPES = _FLOAT_SAFE_TYPES | {int}


class _ConvertedValues(NamedTuple):
    numbers: Floats  # NaN for an invalid value.
    categories: list[str]
    category_codes: Codes | None


class _FlattenedValues(NamedTuple):
    names: list[str]
    values: list[object]
    original_rows: list[int]


def build_samples(collector: SampleCollector, max_retained_age: int) -> dict[str, Samples]:
    """Return each source's valid samples, and add rejects to `collector` for the rest."""
    builder = _SampleBuilder(collector, max_retained_age)
    samples_by_source = {}
    for source, columns in collector.columns_by_source.items():
        if not 0 < len(source) <= collector.max_name_length:
            detail = _describe_bad_name("source", source, collector.max_name_length)
            for message_index in set(columns.run_message_indices):
                collector.add_reject("bad_name", detail, message_index)
        elif len(samples := builder.build_source_samples(source, columns)):
            samples_by_source[source] = samples
    return samples_by_source


class _SampleBuilder:
    def __init__(self, collector: SampleCollector, max_retained_age: int) -> None:
        self._collector = collector
        self._max_name_length = collector.max_name_length
        self._max_retained_age = max_retained_age
        messages = collector.messages
        self._receipt_times = np.array([message.received_at for message in messages], np.int64)
        self._retained_indices = [
            index for index, message in enumerate(messages) if message.retained
        ]
        self._nested_value_counts: Counter[int] = Counter()  # By message index.

    def build_source_samples(self, source: str, columns: SourceColumns) -> Samples:
        runs = np.array(
            [columns.run_timestamps, columns.run_flags, columns.run_message_indices], np.int64
        )
        timestamps, flags, message_indices = runs.repeat(columns.run_lengths, axis=1)
        names, values = columns.names, columns.values
        value_types = set(map(type, values))
        if dict in value_types or list in value_types:
            names, values, rows = self._flatten_values(names, values, message_indices.tolist())
            timestamps, flags = timestamps[rows], flags[rows]
            message_indices = message_indices[rows]
        distinct_names, channel_codes = _encode_names(names, columns.run_lengths[0])
        converted = self._convert_values(source, names, values, value_types)
        receipt_times = self._receipt_times[message_indices]
        samples = Samples(
            distinct_names,
            channel_codes,
            timestamps,
            converted.numbers,
            flags.astype(np.uint8),
            converted.categories,
            converted.category_codes,
            receipt_times,
            columns.units,
        )
        if (
            not self._retained_indices
            and np.isfinite(converted.numbers).all()
            and all(distinct_names)
            and max(map(len, distinct_names), default=0) <= self._max_name_length
        ):
            return samples
        return self._remove_rejected(samples, values, message_indices, receipt_times)

    def _remove_rejected(
        self, samples: Samples, values: list[object], message_indices: Ints, receipt_times: Ints
    ) -> Samples:
        is_expired = (samples.flags & NO_TIMESTAMP != 0) | (
            receipt_times - samples.time > self._max_retained_age
        )
        is_expired &= np.isin(message_indices, self._retained_indices)
        is_bad_name = np.array(
            [not 0 < len(name) <= self._max_name_length for name in samples.names], np.bool_
        )
        # A sample that flags its channel as invalid or stale needs no value.
        lacks_value = ~np.isfinite(samples.value) & (samples.flags & (INVALID | STALE) == 0)
        is_rejected = is_expired | is_bad_name[samples.channel] | lacks_value
        for row in np.flatnonzero(is_rejected).tolist():
            name = samples.names[samples.channel[row]]
            error = self._diagnose_sample(name, values[row], is_expired[row])
            self._collector.add_reject(error.reason, error.detail, int(message_indices[row]))
            # NaN and infinity are listed as rejects, but the limit check must still see them.
            is_rejected[row] = error.reason != "not_finite"
        # Drop the names and units of channels that have no accepted sample.
        samples = samples[~is_rejected]
        used_codes, channel_codes = np.unique(samples.channel, return_inverse=True)
        names = [samples.names[code] for code in used_codes.tolist()]
        units = {name: samples.units[name] for name in names if name in samples.units}
        return replace(samples, names=names, channel=channel_codes.astype(np.int32), units=units)

    def _diagnose_sample(self, name: str, value: object, is_expired: bool) -> PayloadError:
        if is_expired:
            max_age = format_duration(self._max_retained_age)
            detail = f"retained, with no timestamp within the last {max_age}"
            return PayloadError("stale_retained", detail)
        if not 0 < len(name) <= self._max_name_length:
            detail = _describe_bad_name("channel", name, self._max_name_length)
            return PayloadError("bad_name", detail)
        name = format_excerpt(name)
        if value is None or value == "":
            return PayloadError("null", f"{name} has no value")
        if isinstance(value, str) and len(value) > self._max_name_length:
            return PayloadError("bad_value", f"{name} is text longer than caps.name_length")
        if isinstance(value, str | int | float):
            return PayloadError("not_finite", f"{name} is {format_excerpt(value)}")
        return PayloadError("bad_value", f"{name} is neither a number nor text")

    def _convert_values(
        self, source: str, names: list[str], values: list[object], value_types: set[type]
    ) -> _ConvertedValues:
        if value_types <= _NUMERIC_TYPES:
            try:
                return _ConvertedValues(np.fromiter(values, np.float64, len(values)), [], None)
            except OverflowError:
                pass
        numbers, get_settings = values.copy(), self._collector.get_channel_settings
        codes_by_category: dict[str, int] = {}
        category_codes = np.full(len(values), NO_CATEGORY, np.int32)
        rows = [row for row, value in enumerate(values) if type(value) not in _FLOAT_SAFE_TYPES]
        for row in rows:
            value = values[row]
            if type(value) is int:
                infinity = math.inf if value > 0 else -math.inf
                numbers[row] = value if value.bit_length() < 1024 else infinity
            elif not isinstance(value, str) or not 0 < len(value) <= self._max_name_length:
                numbers[row] = math.nan
            elif (
                type(value) is str
                and NUMBER_PATTERN.fullmatch(value)
                and get_settings(source, names[row]).kind != "state"
            ):
                # As a category, a quoted number would never be checked against its limits.
                numbers[row] = float(value)
            else:
                numbers[row] = 0.0
                code = codes_by_category.setdefault(str(value), len(codes_by_category))
                category_codes[row] = code
        return _ConvertedValues(
            np.fromiter(numbers, np.float64, len(numbers)),
            list(codes_by_category),
            category_codes if codes_by_category else None,
        )

    def _flatten_values(
        self, names: list[str], values: list[object], message_indices: list[int]
    ) -> _FlattenedValues:
        """Replace each object or list in `values` with its leaves."""
        leaf_names: list[str] = []
        leaf_values: list[object] = []
        original_rows: list[int] = []
        for row, (name, value) in enumerate(zip(names, values, strict=True)):
            leaves = [(name, value)]
            if type(value) is dict or type(value) is list:
                leaves = list(self._iterate_leaves(name, value, message_indices[row], MAX_DEPTH))
            for leaf_name, leaf_value in leaves:
                leaf_names.append(leaf_name)
                leaf_values.append(leaf_value)
                original_rows.append(row)
        return _FlattenedValues(leaf_names, leaf_values, original_rows)

    def _iterate_leaves(
        self, name: str, container: dict[str, Any] | list[Any], message_index: int, max_depth: int
    ) -> Iterator[tuple[str, object]]:
        self._nested_value_counts[message_index] += len(container)
        if len(name) > self._max_name_length or not container:
            yield name, None
        elif self._nested_value_counts[message_index] > MAX_VALUES:
            detail = f"more than {MAX_VALUES:,} nested values"
            self._collector.add_reject("too_large", detail, message_index)
        elif not max_depth:
            detail = f"{format_excerpt(name)} is over {MAX_DEPTH} levels deep"
            self._collector.add_reject("too_deep", detail, message_index)
        else:
            for key, child in (
                container.items() if type(container) is dict else enumerate(container)
            ):
                child_name = f"{name}[{key}]" if type(key) is int else f"{name}/{key}"
                if type(child) is dict or type(child) is list:
                    yield from self._iterate_leaves(child_name, child, message_index, max_depth - 1)
                else:
                    yield child_name, child


def _encode_names(names: list[str], period: int) -> tuple[list[str], Codes]:
    """Return the distinct `names` in order of appearance, and the index of each name in those."""
    first_names = names[:period]
    repeat_count = len(names) // max(period, 1)
    # Packets of one layout repeat their names, which is cheaper to verify than to look up.
    if len(set(first_names)) == period and names == first_names * repeat_count:
        return first_names, np.tile(np.arange(period, dtype=np.int32), repeat_count)
    codes_by_name = {name: code for code, name in enumerate(dict.fromkeys(names))}
    codes = np.fromiter(map(codes_by_name.__getitem__, names), np.int32, len(names))
    return list(codes_by_name), codes


def _describe_bad_name(kind: str, name: str, max_length: int) -> str:
    if name:
        return f"the {kind} {format_excerpt(name)} is longer than caps.name_length ({max_length})"
    return f"neither topic nor payload names the {kind}; see `{kind}` in the subscription"
