"""Converts samples to rows: one row per cell of a regular time grid.

A cell keeps each channel's sample that deviates most from the channel's previous value, so that a
short excursion is not lost. If that would repeat the previous row, it keeps the opposite extreme,
so that a channel that oscillates within a cell does not appear constant. A value is forward-filled
for a few of its channel's sampling intervals, and never across a loss of signal. A sample that
arrives after its cell has closed is assigned to the open cell.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from midwatch.detectors.common.jit import compile_kernel
from midwatch.detectors.protocol import Bools, ChannelKind, Floats, Ints, Rows
from midwatch.engine.telemetry.channels import Channels
from midwatch.engine.telemetry.encoded_batch import EncodedBatch, Records, extend_records
from midwatch.engine.telemetry.samples import QUEUED, Codes
from midwatch.engine.times import DAY, FOREVER, HOUR, MINUTE, NEVER, SECOND

MIN_STEP = 10 * SECOND
_STEP_INFERENCE_SAMPLES = 17
_FORWARD_FILL_INTERVALS = 4
_MAX_EMPTY_CELLS = 64  # A longer run is a loss of signal, whatever the source's sampling interval.
_MAX_VALUES_PER_CALL = 2**19  # Rows times columns; bounds the size of the output buffers.
_REPEAT_FRACTION = 0.25  # Of a cell's range. An extreme this close to the previous row repeats it.
_MISMATCH_FRACTION = 0.8  # Of a channel's gaps. Above it, the step no longer fits that channel.
# A change of step discards each channel's learned state, and a grid that is too fine only has empty
# cells. So a slowdown must last this long, or this fraction of the grid's age if that is shorter.
_MIN_SLOWDOWN_DURATION, _MIN_SLOWDOWN_AGE_FRACTION = 14 * DAY, 0.25
_MAX_DEFERRED_SLOWDOWN_FACTOR = 16  # A larger one approaches `_MAX_EMPTY_CELLS`, and cannot wait.
_IRREGULAR = -1  # As `typical_sample_count`: no sample count shows that a cell is complete.

_GRID_DTYPE = np.dtype(
    [
        ("step", np.int64),
        ("origin", np.int64),  # The start of cell 0.
        ("open_cell", np.int64),
        ("sample_count", np.int64),  # In the open cell.
        ("typical_sample_count", np.int64),  # In the last non-empty cell, or _IRREGULAR.
        ("last_nonempty_cell", np.int64),
        ("cell_interval", np.int64),  # Running median of the distance between non-empty cells.
        ("newest_timestamp", np.int64),
        ("width", np.int64),
        ("after_gap", np.int64),  # Whether the open cell follows a loss of signal.
    ]
)
_COLUMN_DTYPE = np.dtype(
    [
        ("last_value", np.float64),
        ("previous_cell_value", np.float64),  # `last_value` when the previous cell closed.
        ("extreme_value", np.float64),  # In the open cell, the value that deviates most from it.
        ("min_value", np.float64),  # In the open cell.
        ("max_value", np.float64),
        ("row_value", np.float64),  # In the previous row.
        ("counter_value", np.float64),  # A counter's last value before differencing.
        ("interval", np.float64),  # Decaying maximum of the gaps between samples.
        ("typical_gap", np.float64),
        ("time", np.int64),
        ("gap_count", np.int64),
        ("short_gap_count", np.int64),
        ("long_gap_count", np.int64),
        ("fresh", np.bool_),  # Whether the open cell has a sample of this column.
        ("has_repeated", np.bool_),  # Whether two consecutive samples have had the same value.
        ("continuous", np.bool_),  # Whether there has been a sample since the last loss of signal.
    ],
    align=True,
)
GAP_FIELDS = ("typical_gap", "gap_count", "short_gap_count", "long_gap_count")  # See `count_gap`.


class GridProgress(NamedTuple):
    next_index: int  # The first sample that has not been added.
    rows: Rows  # The cells that closed.
    reached_until: bool  # Whether the sample at `next_index` has a timestamp of `until` or later.


class GridState(msgspec.Struct):
    grid_record: Records = msgspec.field(default_factory=lambda: np.zeros(1, _GRID_DTYPE))
    columns: Records = msgspec.field(default_factory=lambda: np.zeros(0, _COLUMN_DTYPE))
    pending: EncodedBatch | None = None  # Samples buffered until the step is known.


class Grid:
    def __init__(self, channels: Channels, state: GridState) -> None:
        self._channels = channels
        self._state = state
        self._record = state.grid_record[0]

    @property
    def step(self) -> int:
        """The cell duration, or 0 until it is known."""
        return int(self._record["step"])

    @property
    def origin(self) -> int:
        return int(self._record["origin"])

    @property
    def newest_timestamp(self) -> int | None:
        timestamp = int(self._record["newest_timestamp"])
        return timestamp if self.step and timestamp > NEVER else None

    @property
    def width(self) -> int:
        return int(self._record["width"])

    @property
    def open_cell_start(self) -> int:
        return self.origin + int(self._record["open_cell"]) * self.step

    def reset(self, step: int, origin: int | None = None, width: int = 0) -> None:
        """Discard all values. If `origin` is None, the next timestamp is the middle of a cell."""
        width, self._state.pending = max(width, self.width), None
        self._state.grid_record[:] = 0
        self._state.columns = self._state.columns[:0]
        record = self._record
        record["step"], record["origin"] = step, NEVER if origin is None else origin
        record["newest_timestamp"], record["open_cell"], record["width"] = NEVER, NEVER, width

    def extend_width(self, width: int) -> None:
        self._record["width"] = max(width, self.width)

    def prepare_batch(self, batch: EncodedBatch, configured_step: int | None) -> EncodedBatch:
        """Return the samples to add, without excluded and queued ones.

        Until the step is known, samples are buffered and the result is empty.
        """
        excluded = self._channels.traits["excluded"]
        if excluded.any() or batch.flags.any():
            batch = batch.select_samples(~excluded[batch.column] & (batch.flags & QUEUED == 0))
        if self.step or not len(batch):
            return batch
        if self._state.pending is not None:
            batch = EncodedBatch.from_batches([self._state.pending, batch])
        step = configured_step or _infer_step(batch, self._channels.traits["kind"])
        self._state.pending = None if step else batch
        if step:
            self.reset(step)
        return batch if step else batch[:0]

    def add_samples(self, batch: EncodedBatch, start: int, until: int = FOREVER) -> GridProgress:
        """Add samples from index `start` on.

        Stops at the end of `batch`, when the output buffer is full, when the width changes, or
        before a sample whose timestamp is `until` or later.
        """
        max_rows = min(
            len(batch) - start + _MAX_EMPTY_CELLS, _MAX_VALUES_PER_CALL // len(self._channels) + 16
        )
        return self._run_kernel(
            batch.column, batch.time, batch.value, start, until, max_rows, close=False
        )

    def iterate_rows(self, batch: EncodedBatch) -> Iterator[Rows]:
        """Add all of `batch`, and yield the cells that close."""
        start = 0
        while start < len(batch):
            progress = self.add_samples(batch, start)
            start = progress.next_index
            # Copied, because callers retain the rows and a view would retain the entire buffer.
            if len(progress.rows):
                yield progress.rows.copy()

    def close(self) -> Rows:
        """Close the open cell and return it as one row, or return no rows if it is empty."""
        column, time, value = np.zeros(0, np.int32), np.zeros(0, np.int64), np.zeros(0)
        return self._run_kernel(column, time, value, 0, FOREVER, 1, close=True).rows

    def is_cell_overdue(self, idle_time: int, grace_period: int) -> bool:
        """Return True if the open cell should close after `idle_time` without a sample."""
        record = self._record
        if not record["sample_count"]:
            return False
        remaining = self.open_cell_start + self.step - int(record["newest_timestamp"])
        complete = 0 < record["typical_sample_count"] <= record["sample_count"]
        return idle_time >= (min(remaining, grace_period) if complete else remaining + grace_period)

    def suggest_step(self) -> int:
        """Return the current step, or a new one if the sampling interval has changed.

        It has changed if over 80% of the most frequent channel's gaps since `reset_gap_counts`
        are under half the step, or over twice the step. A temporary slowdown is ignored.
        """
        columns, step = self._state.columns, self.step
        if not len(columns):
            return step
        most_frequent = columns[columns["gap_count"].argmax()]
        min_count = max(
            _MISMATCH_FRACTION * int(most_frequent["gap_count"]), _STEP_INFERENCE_SAMPLES
        )
        if max(most_frequent["short_gap_count"], most_frequent["long_gap_count"]) <= min_count:
            return step
        observed_step = _round_step(float(most_frequent["typical_gap"]))
        # The counts and the latest interval must agree: a burst of short gaps may have ended.
        if observed_step < step / 2 and most_frequent["short_gap_count"] > min_count:
            return observed_step
        if observed_step > step * 2 and most_frequent["long_gap_count"] > min_count:
            age = int(self._record["newest_timestamp"]) - self.origin
            min_duration = min(_MIN_SLOWDOWN_DURATION, _MIN_SLOWDOWN_AGE_FRACTION * age)
            is_lasting = int(most_frequent["long_gap_count"]) * observed_step >= min_duration
            if is_lasting or observed_step > step * _MAX_DEFERRED_SLOWDOWN_FACTOR:
                return observed_step
        return step

    def reset_gap_counts(self) -> None:
        """Restart the counts, unless a slowdown is in progress: its duration must accumulate."""
        columns = self._state.columns
        if len(columns):
            most_frequent = columns[columns["gap_count"].argmax()]
            if most_frequent["long_gap_count"] > _MISMATCH_FRACTION * most_frequent["gap_count"]:
                return
        for field in ("gap_count", "short_gap_count", "long_gap_count"):
            columns[field] = 0

    def _extend_columns(self) -> None:
        self._state.columns = extend_records(
            self._state.columns,
            len(self._channels),
            last_value=np.nan,
            previous_cell_value=np.nan,
            row_value=np.nan,
            time=NEVER,
        )

    def _run_kernel(
        self,
        column: Codes,
        time: Ints,
        value: Floats,
        start: int,
        until: int,
        max_rows: int,
        close: bool,
    ) -> GridProgress:
        state, width = self._state, len(self._channels)
        self._extend_columns()
        timestamps, after_gap = np.empty(max_rows, np.int64), np.empty(max_rows, bool)
        values, fresh = np.empty((max_rows, width)), np.empty((max_rows, width), bool)
        next_index, row_count, row_width, reached_until = _fill_cells(
            column,
            time,
            value,
            start,
            until,
            close,
            state.grid_record,
            state.columns,
            self._channels.traits,
            timestamps,
            values,
            fresh,
            after_gap,
        )
        rows = Rows(timestamps, values, fresh, after_gap)[:row_count]
        if row_width != width:
            rows = rows.select_columns(np.arange(row_width))
        return GridProgress(next_index, rows, reached_until)


type GridFactory = Callable[[Channels, GridState], Grid]


def _infer_step(batch: EncodedBatch, kinds: NDArray[np.int8]) -> int:
    """Return the median gap of the first channel with _STEP_INFERENCE_SAMPLES, or 0 if none."""
    batch = batch.select_samples(kinds[batch.column] != ChannelKind.COMMAND)
    batch = batch[: _STEP_INFERENCE_SAMPLES * len(kinds)]
    order = np.argsort(batch.column, kind="stable")
    lag = _STEP_INFERENCE_SAMPLES - 1
    # The indices of the samples that have at least `lag` predecessors in their column.
    eligible = order[lag:][batch.column[order[lag:]] == batch.column[order[:-lag]]]
    if not len(eligible):
        return 0
    times = batch.time[batch.column == batch.column[eligible.min()]][:_STEP_INFERENCE_SAMPLES]
    gaps = np.diff(np.unique(times))
    return _round_step(float(np.median(gaps)) if len(gaps) else 0)


def _round_step(gap: float) -> int:
    for unit in (HOUR, MINUTE, 10 * SECOND):
        if abs(round(gap / unit) * unit - gap) <= 0.04 * gap:
            return max(round(gap / unit) * unit, MIN_STEP)
    return max(round(gap / SECOND) * SECOND, MIN_STEP)


@compile_kernel(cache=True)
def _fill_cells(
    column: Codes,
    time: Ints,
    value: Floats,
    start: int,
    until: int,
    close: bool,
    grid_record: Records,
    columns: Records,
    traits: Records,
    out_time: Ints,
    out_values: Floats,
    out_fresh: Bools,
    out_after_gap: Bools,
) -> tuple[int, int, int, bool]:
    """Return the next sample's index, the count and width of the rows, and `reached_until`."""
    grid = grid_record[0]
    row_count, width = 0, grid.width
    if close and grid.sample_count:
        out_time[0], out_after_gap[0] = grid.newest_timestamp, grid.after_gap
        _close_cell(grid, columns, traits, out_values[0], out_fresh[0])
        row_count = 1
    cell_end = NEVER
    for index in range(start, len(time)):
        timestamp = time[index]
        if timestamp >= cell_end:
            if grid.origin == NEVER:
                grid.origin = timestamp - grid.step // 2
            cell = (timestamp - grid.origin) // grid.step
            if cell == grid.last_nonempty_cell < grid.open_cell and not grid.sample_count:
                # This sample's cell was closed prematurely by a wall-clock timeout.
                grid.typical_sample_count = _IRREGULAR
            while grid.open_cell < cell:
                signal_lost = cell - grid.last_nonempty_cell > min(
                    _FORWARD_FILL_INTERVALS * max(grid.cell_interval, 1) + 1, _MAX_EMPTY_CELLS
                )
                if not grid.sample_count and (signal_lost or grid.open_cell == NEVER):
                    for record in columns:
                        record.last_value = record.previous_cell_value = record.row_value = np.nan
                        record.continuous = False
                    grid.open_cell, grid.after_gap = cell, True
                    break
                # A row has the columns known when it closed, whatever the batch boundaries.
                if row_count == len(out_time) or (row_count and width != grid.width):
                    return index, row_count, width, False
                out_time[row_count] = grid.newest_timestamp
                out_after_gap[row_count] = grid.after_gap
                _close_cell(grid, columns, traits, out_values[row_count], out_fresh[row_count])
                row_count, width = row_count + 1, grid.width
            cell_end = grid.origin + (grid.open_cell + 1) * grid.step
        if timestamp >= until:
            return index, row_count, width, True
        column_index = column[index]
        _add_sample(columns[column_index], traits[column_index], timestamp, value[index], grid.step)
        grid.sample_count += 1
        grid.newest_timestamp = max(grid.newest_timestamp, timestamp)
        grid.width = max(grid.width, column_index + 1)
    return len(time), row_count, width, False


@compile_kernel(cache=True, inline="always")
def _add_sample(column: Any, trait: Any, timestamp: int, value: float, step: int) -> None:
    if trait.kind == ChannelKind.COMMAND:
        column.fresh |= value == value and (value != 0 or trait.categorical)
        return
    gap = timestamp - column.time
    if gap > 0:
        count_gap(column, timestamp, step)
        if column.continuous:
            column.interval = max(gap, 0.9 * column.interval)
            column.has_repeated |= value == column.last_value
    if trait.kind == ChannelKind.COUNTER:
        if gap <= 0:
            return
        increment, column.counter_value = value - column.counter_value, value
        # A decrease is a wraparound or a restart, from which no rate can be computed.
        value = increment * (step / gap) if column.continuous and increment >= 0 else np.nan
        if increment < 0 and column.continuous:
            column.time = timestamp
            return
    if gap >= 0:
        column.last_value, column.time, column.continuous = value, timestamp, True
    if value != value:
        return
    if column.previous_cell_value != column.previous_cell_value:
        column.previous_cell_value = value
    column.min_value = min(column.min_value, value) if column.fresh else value
    column.max_value = max(column.max_value, value) if column.fresh else value
    reference = column.previous_cell_value
    if not column.fresh or abs(value - reference) >= abs(column.extreme_value - reference):
        column.extreme_value, column.fresh = value, True


@compile_kernel(cache=True, inline="always")
def count_gap(column: Any, timestamp: int, step: int) -> None:
    """Update the statistics that `suggest_step` reads, for a sample later than `column.time`."""
    if column.time != NEVER:
        gap = timestamp - column.time
        column.gap_count += 1
        column.short_gap_count += gap < step // 2
        column.long_gap_count += gap // 2 > step
        # A streaming estimate of the median gap, in multiplicative steps of 2%.
        factor = 1.02 if gap > column.typical_gap else 1 / 1.02
        column.typical_gap = column.typical_gap * factor if column.typical_gap else gap


@compile_kernel(cache=True, inline="always")
def _select_cell_value(column: Any) -> float:
    extreme, low, high = column.extreme_value, column.min_value, column.max_value
    if abs(extreme - column.row_value) < _REPEAT_FRACTION * (high - low):
        return float(low if extreme == high else high)
    return float(extreme)


@compile_kernel(cache=True)
def _close_cell(grid: Any, columns: Records, traits: Records, values: Floats, fresh: Bools) -> None:
    """Write the open cell to the row `values` and `fresh`, and open the next cell."""
    cell_middle = grid.origin + grid.open_cell * grid.step + grid.step // 2
    for index in range(grid.width):
        column, trait = columns[index], traits[index]
        fresh[index] = column.fresh
        if trait.kind == ChannelKind.COMMAND:
            values[index], fresh[index] = column.fresh, True
        elif column.fresh:
            values[index] = _select_cell_value(column)
        else:
            never_repeats = trait.kind == ChannelKind.STATE and not column.has_repeated
            on_change = never_repeats if trait.on_change < 0 else trait.on_change > 0
            max_age = _FORWARD_FILL_INTERVALS * max(column.interval, grid.step)
            if not on_change and cell_middle - column.time > max_age:
                column.last_value = np.nan
            values[index] = column.last_value
        column.previous_cell_value, column.fresh = column.last_value, False
        column.row_value = values[index]
    if grid.sample_count:
        grid.cell_interval += np.sign(grid.open_cell - grid.last_nonempty_cell - grid.cell_interval)
        grid.last_nonempty_cell = grid.open_cell
        if grid.typical_sample_count != _IRREGULAR:
            grid.typical_sample_count = grid.sample_count
    grid.open_cell += 1
    grid.sample_count = grid.after_gap = 0
