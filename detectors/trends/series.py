"""Selects the statistics that apply to each column, and the smallest change that matters."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from midwatch.detectors.protocol import Bools, ChannelKind, Floats, Ints
from midwatch.detectors.trends.accumulator import (
    DUTY_CYCLE_COUNT,
    STATISTIC_COUNT,
    DailyAccumulator,
    Statistic,
)
from midwatch.detectors.trends.table import DailyTable, compute_quantile


class Quantity(IntEnum):
    """What a series measures. The first four equal their `Statistic`."""

    LEVEL = 0
    AMPLITUDE = 1
    NOISE = 2
    COUNTER_RATE = 3
    DUTY_CYCLE = 4


# A day averages so many samples that a change of no practical size can be significant. The
# minimum is a fraction of the typical value; for a level, of the channel's standard deviation.
_MIN_RELATIVE_CHANGE = np.array([0.03, 0.03, 0.3, 0.05, 0.0])
_MIN_LEVEL_CHANGE_IN_NOISE = 0.5
_MIN_DUTY_CYCLE_CHANGE = 0.02
_FLOAT32_TOLERANCE = 1e-6
_MIN_QUANTIZATION_STEPS = 4  # With fewer, the smallest step is a switching load, not resolution.


class ColumnTraits(NamedTuple):
    kind: Ints  # A `ChannelKind`, as configured.
    is_categorical: Bools
    is_monitored: Bools
    is_excluded: Bools


class SeriesSelection(NamedTuple):
    series: Ints
    quantity: Ints
    is_monitored: Bools  # The others only predict.
    resolution: Floats


def select_series(
    accumulator: DailyAccumulator, traits: ColumnTraits, columns: Ints
) -> SeriesSelection:
    records, kind = accumulator.columns[columns], traits.kind[columns]
    is_categorical = traits.is_categorical[columns]
    is_counter = (kind == ChannelKind.COUNTER) | (
        (kind == ChannelKind.NUMBER) & accumulator.mark_counters()[columns]
    )
    is_binary = accumulator.mark_binary_columns()[columns] & ~is_categorical & ~is_counter
    quantity = np.full((len(columns), DUTY_CYCLE_COUNT), -1)
    quantity[(kind == ChannelKind.NUMBER) & ~is_binary & ~is_counter, :3] = range(3)
    quantity[is_counter, Statistic.RATE] = Quantity.COUNTER_RATE
    quantity[is_binary, Statistic.LEVEL] = Quantity.DUTY_CYCLE
    is_code = np.arange(DUTY_CYCLE_COUNT) <= records["max"][:, None]
    quantity[is_categorical[:, None] & is_code] = Quantity.DUTY_CYCLE
    quantity[traits.is_excluded[columns] | (kind == ChannelKind.COMMAND)] = -1
    rows, statistics = np.nonzero((quantity >= 0) & (records["count"] > 0)[:, None])
    resolution, steps = records["resolution"], _MIN_QUANTIZATION_STEPS
    # Divided first, since the range of two finite values may overflow.
    is_quantized = records["max"] / steps - records["min"] / steps > resolution
    is_quantized &= ~is_categorical
    return SeriesSelection(
        series=columns[rows] * STATISTIC_COUNT + statistics,
        quantity=quantity[rows, statistics],
        is_monitored=traits.is_monitored[columns[rows]],
        resolution=np.where(is_quantized, resolution, 0)[rows],
    )


def compute_min_changes(table: DailyTable, days: Ints, selection: SeriesSelection) -> Floats:
    """Return the smallest change to report for each series, from its typical values on `days`."""
    quantity = selection.quantity
    first_series, rows = np.unique(
        selection.series // STATISTIC_COUNT * STATISTIC_COUNT, return_inverse=True
    )
    values = table.read_raw(days, (first_series[:, None] + np.arange(4)).ravel())
    typical = np.nan_to_num(compute_quantile(np.abs(values.T), 0.5)).reshape(-1, 4)[rows]
    level, amplitude, noise, rate = typical.T
    scale = np.choose(quantity, [amplitude, amplitude, noise, rate, 0])
    min_change = np.maximum(_MIN_RELATIVE_CHANGE[quantity] * scale, selection.resolution / 2)
    noise = np.minimum(noise, amplitude)
    # The amplitude includes the noise, and must not be a more sensitive test of it.
    noise_in_amplitude = noise**2 / np.maximum(amplitude, np.finfo(float).tiny)
    level_floor = _MIN_LEVEL_CHANGE_IN_NOISE * noise
    amplitude_floor = _MIN_RELATIVE_CHANGE[Quantity.NOISE] * noise_in_amplitude
    floor = np.choose(quantity, [level_floor, amplitude_floor, 0, 0, _MIN_DUTY_CYCLE_CHANGE])
    min_change = np.maximum(
        min_change, np.maximum(floor, _FLOAT32_TOLERANCE * level * (quantity < 3))
    )
    positive: Floats = np.maximum(min_change, np.finfo(np.float32).tiny)
    return positive
