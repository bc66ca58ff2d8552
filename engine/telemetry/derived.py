"""Computes derived channels from the samples of their inputs, before admission.

A derived channel has a *row* at each timestamp of any of its inputs. The row is evaluated once
every input has a sample there, or else before the source's next later sample, so block size does
not matter. An input without a sample there gives its previous value until its next sample is due.

Each derived channel has two *streams* of input values, so that a recorder dump or a late sample
does not replace the live values.
"""

from collections import defaultdict
from dataclasses import replace
from graphlib import TopologicalSorter
from typing import NamedTuple

import msgspec
import numpy as np
from numba.extending import register_jitable
from numpy.typing import NDArray

from midwatch.detectors.common.jit import compile_kernel
from midwatch.detectors.protocol import Floats, Ints
from midwatch.engine.settings.expressions import parse_expression
from midwatch.engine.settings.resolver import ChannelResolver
from midwatch.engine.telemetry.encoded_batch import Records, extend_records
from midwatch.engine.telemetry.samples import (
    INVALID,
    NO_CATEGORY,
    NO_TIMESTAMP,
    ON_CHANGE,
    PLAYBACK,
    QUEUED,
    STALE,
    Samples,
)
from midwatch.engine.times import FOREVER, MINUTE, NEVER

_STREAM_COUNT = 2
_OTHER_CHANNEL, _DERIVED_CHANNEL = -1, -2  # In place of an input's index.
_INHERITED_FLAGS = PLAYBACK | NO_TIMESTAMP | QUEUED
# How long a value is used until its channel's sampling interval is known. A larger jump in the
# second stream starts another dump.
_DEFAULT_MAX_AGE = 5 * MINUTE
# After this many consecutive old but unflagged samples the streams swap: the newest timestamp was
# an outlier, or the clock was reset.
_SWAP_SAMPLE_COUNT = 1000

_INPUT_DTYPE = np.dtype(
    [
        ("time", np.int64),
        ("value", np.float64),  # NaN if the sample was not a finite number.
        ("last_gap", np.int64),
        ("max_age", np.int64),  # The shorter of the last two gaps, so not a loss of signal.
        ("is_fresh", np.bool_),  # Whether it arrived for the open row.
        ("on_change", np.bool_),
    ],
    align=True,
)
_STREAM_DTYPE = np.dtype(
    [
        ("time", np.int64),  # Of the newest row.
        ("flags", np.int64),
        ("fresh_count", np.int64),
        ("old_sample_count", np.int64),
        ("is_pending", np.bool_),  # Whether that row has yet to be evaluated.
    ],
    align=True,
)
_ROW_DTYPE = np.dtype(
    [(name, np.int64) for name in ("position", "channel", "time", "flags", "first_value")]
)


class DerivedState(msgspec.Struct):
    """The arrays have an entry for each stream of each derived channel, or of each operand."""

    operands: list[tuple[str, str]] = []  # Derived channel and input, grouped by the former.
    streams: Records = msgspec.field(default_factory=lambda: np.zeros(0, _STREAM_DTYPE))
    inputs: Records = msgspec.field(default_factory=lambda: np.zeros(0, _INPUT_DTYPE))


class _Layout(NamedTuple):
    operand_bounds: Ints  # Derived channel `i` has the operands from entry `i` to entry `i + 1`.
    operand_channel: Ints
    operand_on_change: NDArray[np.bool_]
    reader_bounds: Ints  # Likewise, the entries of `readers` for each input.
    readers: Ints  # Operand indices.


class DerivedChannels:
    def __init__(self, resolve_settings: ChannelResolver, state: DerivedState) -> None:
        self._state = state
        texts = resolve_settings.get_derived_expressions()
        self._expressions = {name: parse_expression(text) for name, text in texts.items()}
        self._names = list(texts)
        # A derived input is replaced with its own inputs.
        self._inputs: dict[str, list[str]] = {}
        graph = {name: expression.inputs for name, expression in self._expressions.items()}
        for name in filter(graph.__contains__, TopologicalSorter(graph).static_order()):
            leaves = (leaf for item in graph[name] for leaf in self._inputs.get(item, [item]))
            self._inputs[name] = list(dict.fromkeys(leaves))
        self._representatives = self._find_representatives()
        operands = [(name, item) for name in self._names for item in self._inputs[name]]
        readers: dict[str, list[int]] = defaultdict(list)
        for index, (_, item) in enumerate(operands):
            readers[item].append(index)
        self._indices = {name: index for index, name in enumerate(readers)}
        self._indices |= dict.fromkeys(self._names, _DERIVED_CHANNEL)
        counts = np.array([len(self._inputs[name]) for name in self._names], np.int64)
        self._layout = _Layout(
            np.append(0, counts.cumsum()),
            np.arange(len(counts)).repeat(counts),
            np.array([bool(resolve_settings(item).on_change) for _, item in operands], bool),
            np.cumsum([0, *map(len, readers.values())]),
            np.array([index for indices in readers.values() for index in indices], np.int64),
        )
        if operands != state.operands or not len(state.streams):
            self._rebuild_state(operands)

    @property
    def has_pending_rows(self) -> bool:
        return bool(self._names and self._state.streams["is_pending"].any())

    def add_derived_samples(self, samples: Samples) -> Samples:
        """Return `samples` with the derived ones inserted, and without any of a derived name."""
        if not self._names:
            return samples
        lookup = [self._indices.get(name, _OTHER_CHANNEL) for name in samples.names]
        input_index = np.array(lookup, np.int64)[samples.channel]
        if not (kept := input_index != _DERIVED_CHANNEL).all():
            samples, input_index = samples[kept], input_index[kept]
        is_missing = ~np.isfinite(samples.value) | (samples.flags & (INVALID | STALE) != 0)
        if samples.category is not None:
            is_missing |= samples.category != NO_CATEGORY
        value = np.where(is_missing, np.nan, samples.value)
        derived, positions = self._compute_samples(input_index, samples.time, value, samples.flags)
        if not len(derived):
            return samples
        if samples.received is not None:
            derived = replace(derived, received=samples.received[np.maximum(positions - 1, 0)])
        order = np.insert(
            np.arange(len(samples)), positions, len(samples) + np.arange(len(derived))
        )
        return Samples.from_blocks([samples, derived])[order]

    def flush_rows(self) -> Samples:
        """Evaluate the pending rows, without waiting for further inputs."""
        no_input, flags = np.array([_OTHER_CHANNEL]), np.zeros(1, np.uint8)
        return self._compute_samples(no_input, np.array([FOREVER]), np.zeros(1), flags)[0]

    def _find_representatives(self) -> Ints:
        """Return, for each channel, the first with the same form. One call evaluates them all."""
        first_indices: dict[str | int, int] = {}
        representatives = []
        for index, (name, expression) in enumerate(self._expressions.items()):
            is_nested = tuple(self._inputs[name]) != expression.inputs
            key = index if is_nested else expression.form
            representatives.append(first_indices.setdefault(key, index))
        return np.array(representatives, np.int64)

    def _rebuild_state(self, operands: list[tuple[str, str]]) -> None:
        """Keep the values of the inputs that an expression read under the previous settings."""
        state, empty = self._state, DerivedState()
        inputs = extend_records(empty.inputs, _STREAM_COUNT * len(operands), time=NEVER)
        stored = {item: index for index, (_, item) in enumerate(state.operands)}
        for index, (_, item) in enumerate(operands):
            if item in stored:
                inputs[_STREAM_COUNT * index] = state.inputs[_STREAM_COUNT * stored[item]]
        inputs["is_fresh"] = False
        state.operands, state.inputs = operands, inputs
        state.streams = extend_records(empty.streams, _STREAM_COUNT * len(self._names), time=NEVER)

    def _compute_samples(
        self, input_index: Ints, time: Ints, value: Floats, flags: NDArray[np.uint8]
    ) -> tuple[Samples, Ints]:
        """Return the derived samples, and for each the index of the sample that it precedes."""
        state, layout = self._state, self._layout
        # Every row was pending, or is caused by a sample of one of its operands.
        input_count, operand_counts = len(layout.reader_bounds) - 1, np.diff(layout.operand_bounds)
        sample_counts = np.bincount(input_index[input_index >= 0], minlength=input_count)
        row_counts = sample_counts.repeat(np.diff(layout.reader_bounds)) + _STREAM_COUNT
        rows = np.empty(row_counts.sum(), _ROW_DTYPE)
        values = np.empty(row_counts @ operand_counts[layout.operand_channel[layout.readers]])
        sizes = np.zeros(2, np.int64)
        _collect_rows(
            input_index,
            time,
            value,
            flags,
            layout,
            state.streams,
            state.inputs,
            rows,
            values,
            sizes,
        )
        rows, results = rows[: sizes[0]], np.empty(sizes[0])
        representative = self._representatives[rows["channel"]]
        order = np.argsort(representative, kind="stable")
        channels, starts = np.unique(representative[order], return_index=True)
        for channel, group in zip(channels.tolist(), np.split(order, starts)[1:], strict=True):
            operands = values[
                np.arange(operand_counts[channel])[:, None] + rows["first_value"][group]
            ]
            name = self._names[channel]
            inputs = dict(zip(self._inputs[name], operands, strict=True))
            results[group] = self._evaluate_channel(name, inputs)
        flags = rows["flags"].astype(np.uint8)
        results[flags & STALE != 0] = np.nan
        channel_codes = rows["channel"].astype(np.int32)
        derived = Samples(self._names, channel_codes, rows["time"].copy(), results, flags)
        return derived, rows["position"]

    def _evaluate_channel(self, name: str, values: dict[str, Floats]) -> Floats:
        """Add `name` and its derived inputs to `values`, which has its other inputs by name."""
        if name not in values:
            expression = self._expressions[name]
            inputs = {key: self._evaluate_channel(key, values) for key in expression.inputs}
            values[name] = np.asarray(expression.evaluate_arrays(inputs))
        return values[name]


@compile_kernel(cache=True)
def _collect_rows(
    input_index: Ints,
    time: Ints,
    value: Floats,
    flags: NDArray[np.uint8],
    layout: _Layout,
    streams: Records,
    inputs: Records,
    rows: Records,
    values: Floats,
    sizes: Ints,
) -> None:
    """Append the rows that close, and their operands. `sizes` has the two lengths."""
    earliest_pending = NEVER
    for index in range(len(time)):
        if time[index] > earliest_pending:
            earliest_pending = FOREVER
            for stream_index in range(len(streams)):
                stream = streams[stream_index]
                if stream.is_pending and stream.time < time[index]:
                    _close_row(index, stream_index, layout, streams, inputs, rows, values, sizes)
                elif stream.is_pending:
                    earliest_pending = min(earliest_pending, stream.time)
        if input_index[index] < 0:
            continue
        bounds = layout.reader_bounds
        for reader in range(bounds[input_index[index]], bounds[input_index[index] + 1]):
            operand = layout.readers[reader]
            channel = layout.operand_channel[operand]
            first, stop = layout.operand_bounds[channel], layout.operand_bounds[channel + 1]
            live = streams[_STREAM_COUNT * channel]
            is_playback = flags[index] & PLAYBACK != 0
            offset = int(is_playback or time[index] < live.time)
            if not is_playback:
                live.old_sample_count = live.old_sample_count + 1 if offset else 0
            stream_index = _STREAM_COUNT * channel + offset
            stream, record = streams[stream_index], inputs[_STREAM_COUNT * operand + offset]
            # An input that repeats a timestamp starts another row, as when the clock is frozen.
            if time[index] != stream.time or record.is_fresh:
                if stream.is_pending:
                    _close_row(index, stream_index, layout, streams, inputs, rows, values, sizes)
                is_other_dump = offset and abs(time[index] - stream.time) > _DEFAULT_MAX_AGE
                for other in range(first, stop):
                    inputs[_STREAM_COUNT * other + offset].is_fresh = False
                    if is_other_dump:
                        inputs[_STREAM_COUNT * other + offset].time = NEVER
                stream.time, stream.fresh_count = time[index], 0
            if record.time == NEVER:
                record.last_gap, record.max_age = FOREVER, _DEFAULT_MAX_AGE
            elif time[index] > record.time:
                gap = time[index] - record.time
                record.last_gap, record.max_age = gap, min(gap, record.last_gap)
            record.time, record.value, record.is_fresh = time[index], value[index], True
            record.on_change = flags[index] & ON_CHANGE != 0
            stream.flags, stream.is_pending = flags[index] & _INHERITED_FLAGS, True
            stream.fresh_count += 1
            if stream.fresh_count == stop - first:
                _close_row(index + 1, stream_index, layout, streams, inputs, rows, values, sizes)
            earliest_pending = min(earliest_pending, stream.time if stream.is_pending else FOREVER)
            if live.old_sample_count >= _SWAP_SAMPLE_COUNT:
                _swap_streams(streams, channel, channel + 1)
                _swap_streams(inputs, first, stop)
                streams[_STREAM_COUNT * channel].old_sample_count = 0


@register_jitable
def _swap_streams(records: Records, first: int, stop: int) -> None:
    for index in range(_STREAM_COUNT * first, _STREAM_COUNT * stop, _STREAM_COUNT):
        pair = records[index : index + _STREAM_COUNT].copy()
        records[index], records[index + 1] = pair[1], pair[0]


@register_jitable(_nrt=False)
def _close_row(
    position: int,
    stream_index: int,
    layout: _Layout,
    streams: Records,
    inputs: Records,
    rows: Records,
    values: Floats,
    sizes: Ints,
) -> None:
    stream, channel = streams[stream_index], stream_index // _STREAM_COUNT
    offset, first = stream_index % _STREAM_COUNT, layout.operand_bounds[channel]
    count, is_missing, all_on_change = layout.operand_bounds[channel + 1] - first, False, True
    for operand in range(first, first + count):
        record = inputs[_STREAM_COUNT * operand + offset]
        other = inputs[_STREAM_COUNT * operand + 1 - offset]
        if other.time <= stream.time and not other.time <= record.time <= stream.time:
            record = other
        on_change = record.on_change or layout.operand_on_change[operand]
        is_current = NEVER < record.time <= stream.time and (
            on_change or stream.time - record.time < record.max_age
        )
        is_missing |= not is_current or np.isnan(record.value)
        all_on_change &= on_change
        values[sizes[1] + operand - first] = record.value
    stream.is_pending = False
    # The last value of a channel sent on change remains valid until a stale notice.
    if all_on_change or not is_missing:
        row = rows[sizes[0]]
        row.position, row.channel, row.time = position, channel, stream.time
        row.flags = stream.flags | ON_CHANGE * all_on_change | STALE * is_missing
        row.first_value = sizes[1]
        sizes[0] += 1
        sizes[1] += count
