"""Relates a source's series to its channels' names and settings."""

import numpy as np

from midwatch.detectors.protocol import Floats, Ints
from midwatch.detectors.trends.accumulator import STATISTIC_COUNT, Statistic
from midwatch.detectors.trends.series import ColumnTraits, Quantity
from midwatch.detectors.trends.slopes import fit_line, forecast_crossing
from midwatch.detectors.trends.table import DailyTable
from midwatch.engine.advisories.advisory import LimitForecast, Subject, get_scale
from midwatch.engine.advisories.message import AdvisorySeries
from midwatch.engine.telemetry.channels import Channels
from midwatch.engine.times import DAY


def get_column_traits(channels: Channels) -> ColumnTraits:
    traits = channels.traits
    return ColumnTraits(
        traits["kind"], traits["categorical"], traits["monitored"], traits["excluded"]
    )


def describe_series(channels: Channels, series: int, quantity: int) -> Subject:
    column, statistic = divmod(series, STATISTIC_COUNT)
    return Subject(
        channel=channels.names[column],
        category=channels.get_category(column, statistic),
        quantity=Quantity(quantity),
        unit="%" if quantity == Quantity.DUTY_CYCLE else channels.get_unit(column),
        subsystem=channels.configured[column].subsystem,
    )


def list_bounds(channels: Channels, series: int, quantity: int, direction: int) -> list[float]:
    """Return the channel's low (`direction` -1) or high bounds that apply in every mode."""
    configured = channels.configured[series // STATISTIC_COUNT]
    if quantity > Quantity.NOISE or configured.contexts:
        return []
    bounds = (
        level.high if direction > 0 else level.low
        for level in configured.get_levels()
        if not level.modes
    )
    return [bound for bound in bounds if bound is not None]


def forecast_limit(
    channels: Channels,
    table: DailyTable,
    series: int,
    quantity: int,
    direction: int,
    days: Ints,
    drift_per_day: float = 0.0,
) -> LimitForecast | None:
    """Return the next limit that the daily minimum or maximum will reach, by its trend on `days`.

    `drift_per_day` is how much the slope varied before, and adds to its uncertainty.
    """
    forecasts = []
    # A growing amplitude moves both extremes outwards.
    for side in (direction,) if quantity == Quantity.LEVEL else (-1, 1):
        if not (bounds := list_bounds(channels, series, quantity, side)) or not len(days):
            continue
        extreme = series - series % STATISTIC_COUNT + (Statistic.MAX if side > 0 else Statistic.MIN)
        # Day 0 is the middle of the last day, which is when an extreme occurs on average.
        origin = float(days[-1]) + 0.5
        line = fit_line(days - days[-1], table.read_raw(days, np.array([extreme]))[:, 0])
        if line.slope * side <= line.slope_uncertainty:
            continue
        line = line._replace(slope_uncertainty=line.slope_uncertainty + drift_per_day)
        for bound in bounds:
            if crossing := forecast_crossing(line, bound):
                latest_day = None if crossing.latest is None else origin + crossing.latest
                forecasts.append(
                    LimitForecast(
                        bound, origin + crossing.expected, origin + crossing.earliest, latest_day
                    )
                )
    return min(forecasts, key=lambda forecast: forecast.expected_day, default=None)


def build_series(days: Ints, value: Floats, expected: Floats, quantity: int) -> AdvisorySeries:
    values, expected_values = (
        [None if np.isnan(number) else number for number in (array * get_scale(quantity)).tolist()]
        for array in (value, expected)
    )
    return AdvisorySeries((days * DAY).tolist(), values, expected_values)
