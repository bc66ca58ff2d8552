"""Reduces samples to one row of statistics per day.

The mean, the standard deviation and duty cycles weight the samples of a day and of the previous
one by a triangle that peaks at the midnight between them. A day is not a whole number of orbits,
so a plain daily mean would retain up to 2% of a low orbit's cycle. The triangle retains 0.04%.
"""

import math
from enum import IntEnum
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from midwatch.detectors.common.jit import lazy_jit
from midwatch.detectors.protocol import Bools, Floats, Ints


class Statistic(IntEnum):
    """For a categorical column, the first four are the duty cycles of its first categories."""

    LEVEL = 0  # The mean, or the duty cycle of a column that has only been 0 or 1.
    AMPLITUDE = 1  # The standard deviation.
    NOISE = 2  # The standard deviation of white noise with the same mean second difference.
    RATE = 3  # The increase per day, excluding decreases: a counter's wraps and resets.
    MIN = 4
    MAX = 5


STATISTIC_COUNT = len(Statistic)
DUTY_CYCLE_COUNT = 4
DAY_NANOSECONDS = 86_400 * 10**9
# A state is held until its next sample. A longer pause of the whole source is a loss of signal.
_MAX_CONTACT_GAP = 600 * 10**9
_MIN_SPREAD_SAMPLES = 8  # Per day, for the amplitude and the noise.
_NOISE_FACTOR = math.sqrt(math.pi / 12)  # 1 / E|second difference| of unit white noise.
# A counter has this many increases per decrease. A fractional value needs more evidence, since it
# may be a temperature that is rising.
_INCREASES_PER_DECREASE = 20
_MIN_FRACTIONAL_INCREASES = 1000

_SUMS_DTYPE = np.dtype(
    [
        *((name, np.float64) for name in ("weight", "offset", "sum", "squares", "held_time")),
        ("state_time", np.float64, DUTY_CYCLE_COUNT),
    ],
    align=True,
)
_COLUMN_DTYPE = np.dtype(
    [
        *((name, np.int64) for name in ("count", "time", "contact_time", "is_fractional")),
        *((name, np.int64) for name in ("increase_count", "decrease_count")),
        *((name, np.float64) for name in ("value", "step", "min", "max")),
        ("resolution", np.float64),  # The smallest non-zero step, or infinity if there was none.
        # Of the current day alone.
        *((name, np.int64) for name in ("day_count", "increase_time")),
        *((name, np.float64) for name in ("day_min", "day_max", "roughness", "increase")),
    ],
    align=True,
)
_CLOCK_DTYPE = np.dtype(
    [(name, np.int64) for name in ("is_set", "day", "time", "contact_time", "width")], align=True
)


class DailyAccumulator(msgspec.Struct):
    clock: NDArray[Any] = msgspec.field(default_factory=lambda: np.zeros(1, _CLOCK_DTYPE))
    columns: NDArray[Any] = msgspec.field(default_factory=lambda: np.zeros(0, _COLUMN_DTYPE))
    # Two records per column: for the row of the current day, and for that of the next.
    sums: NDArray[Any] = msgspec.field(default_factory=lambda: np.zeros((0, 2), _SUMS_DTYPE))

    @property
    def day(self) -> int | None:
        """The day being accumulated."""
        return int(self.clock["day"][0]) if self.clock["is_set"][0] else None

    def add_samples(self, column: NDArray[np.int32], time: Ints, value: Floats, width: int) -> int:
        """Add the samples before the first one of another day, and return their number.

        `width` exceeds every `column`. A sample that is late for its day counts for the next.
        """
        if (added_count := width - len(self.columns)) > 0:
            self.columns = np.pad(self.columns, (0, added_count))
            self.sums = np.pad(self.sums, ((0, added_count), (0, 0)))
        return _accumulate_samples(column, time, value, self.clock, self.columns, self.sums)

    def finish_day(self, next_time: int, is_categorical: Bools) -> NDArray[np.float32]:
        """Return the current day's row, by series, and start the day of `next_time`."""
        clock, next_day = self.clock[0], next_time // DAY_NANOSECONDS
        row = np.full((clock["width"], STATISTIC_COUNT), np.nan, np.float32)
        is_adjacent = bool(next_day == clock["day"] + 1)
        _compute_row(self.columns, self.sums, is_categorical.copy(), is_adjacent, row)
        clock["day"], clock["time"] = next_day, min(clock["time"], next_time)
        return row.ravel()

    def mark_binary_columns(self) -> Bools:
        columns = self.columns
        is_binary: Bools = (
            (columns["is_fractional"] == 0) & (columns["min"] >= 0) & (columns["max"] <= 1)
        )
        return is_binary

    def mark_counters(self) -> Bools:
        columns = self.columns
        min_count = np.maximum(
            _INCREASES_PER_DECREASE * (columns["decrease_count"] + 1),
            _MIN_FRACTIONAL_INCREASES * columns["is_fractional"],
        )
        is_counter: Bools = columns["increase_count"] >= min_count
        return is_counter


@lazy_jit
def _accumulate_samples(
    column: NDArray[np.int32], time: Ints, value: Floats, clocks: Any, columns: Any, sums: Any
) -> int:
    clock = clocks[0]
    if len(time) and not clock.is_set:
        clock.is_set, clock.day, clock.time = 1, time[0] // DAY_NANOSECONDS, time[0]
    midnight, latest, contact_time = clock.day * DAY_NANOSECONDS, clock.time, clock.contact_time
    added_count = 0
    for index in range(len(time)):
        timestamp, current, column_index = time[index], value[index], np.uint32(column[index])
        if not -3 * DAY_NANOSECONDS < timestamp - midnight < DAY_NANOSECONDS:
            break
        added_count += 1
        if timestamp > latest:
            contact_time += min(timestamp - latest, _MAX_CONTACT_GAP)
            latest = timestamp
        if not math.isfinite(current):
            continue
        record = columns[column_index]
        falling, rising = sums[column_index, 0], sums[column_index, 1]
        if not record.day_count:
            clock.width = max(clock.width, column[index] + 1)
            record.day_min = record.day_max = rising.offset = current
            if not falling.weight:
                falling.offset = current
            if not record.count:
                record.time, record.resolution = timestamp, np.inf
                record.value = record.min = record.max = current
        weight = max(timestamp - midnight, 0) * (1 / DAY_NANOSECONDS)
        rising.weight += weight
        rising.sum += weight * (current - rising.offset)
        rising.squares += weight * (current - rising.offset) ** 2
        falling.weight += 1 - weight
        falling.sum += (1 - weight) * (current - falling.offset)
        falling.squares += (1 - weight) * (current - falling.offset) ** 2
        elapsed, step = max(timestamp - record.time, 0), current - record.value
        if not record.is_fractional:
            record.is_fractional = current != np.floor(current)
            held_time = min(contact_time - record.contact_time, elapsed, DAY_NANOSECONDS)
            rising.held_time += weight * held_time
            falling.held_time += (1 - weight) * held_time
            if 0 <= record.value < DUTY_CYCLE_COUNT:
                rising.state_time[int(record.value)] += weight * held_time
                falling.state_time[int(record.value)] += (1 - weight) * held_time
        # Arithmetic, since the sign of a noisy step would defeat branch prediction.
        record.increase += (step + abs(step)) / 2
        record.increase_time += elapsed * (step >= 0)
        record.increase_count += step > 0
        record.decrease_count += step < 0
        record.roughness += abs(step - record.step)
        if (abs(step) < record.resolution) & (step != 0):
            record.resolution = abs(step)
        record.day_min, record.day_max = min(record.day_min, current), max(record.day_max, current)
        record.value, record.step = current, step
        record.time, record.contact_time = timestamp, contact_time
        record.day_count += 1
    clock.time, clock.contact_time = latest, contact_time
    return added_count


@lazy_jit
def _compute_row(
    columns: Any, sums: Any, is_categorical: Bools, is_adjacent: bool, row: NDArray[np.float32]
) -> None:
    """Fill `row`, and move the sums on by a day. They are cleared unless `is_adjacent`."""
    empty = np.zeros(1, sums.dtype)[0]
    for column in range(len(row)):
        record, total, output = columns[column], sums[column, 0], row[column]
        if record.day_count:
            record.count += record.day_count
            record.min, record.max = (
                min(record.min, record.day_min),
                max(record.max, record.day_max),
            )
        if record.day_count and is_categorical[column]:
            for code in range(DUTY_CYCLE_COUNT):
                output[code] = total.state_time[code] / total.held_time
        elif record.day_count:
            mean = total.sum / total.weight
            output[Statistic.LEVEL.value] = total.offset + mean
            if not record.is_fractional and record.min >= 0 and record.max <= 1:
                output[Statistic.LEVEL.value] = total.state_time[1] / total.held_time
            if record.day_count >= _MIN_SPREAD_SAMPLES:
                variance = max(total.squares / total.weight - mean**2, 0.0)
                output[Statistic.AMPLITUDE.value] = math.sqrt(variance)
                roughness = record.roughness / record.day_count
                output[Statistic.NOISE.value] = _NOISE_FACTOR * roughness
            output[Statistic.RATE.value] = record.increase / record.increase_time * DAY_NANOSECONDS
            output[Statistic.MIN.value] = record.day_min
            output[Statistic.MAX.value] = record.day_max
        for statistic in range(STATISTIC_COUNT):
            if not math.isfinite(output[statistic]):
                output[statistic] = np.nan
        record.day_count = record.increase_time = 0
        record.roughness = record.increase = 0.0
        sums[column, 0] = sums[column, 1] if is_adjacent else empty
        sums[column, 1] = empty
