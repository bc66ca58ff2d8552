"""The geometry of an advisory's plot. It is static SVG, so that a report needs no script."""

from collections.abc import Sequence
from datetime import date, timedelta
from typing import NamedTuple

import numpy as np
lazy from matplotlib.ticker import MaxNLocator

from midwatch.daemon.handover.document import Figure

WIDTH, HEIGHT = 680, 170
LEFT, RIGHT, TOP, BOTTOM = 70, 645, 10, 146
# A limit is drawn only this near, in ranges of the values, because it would otherwise flatten them.
_MAX_LIMIT_DISTANCE = 3
_MAX_JOINED_DAYS = 1.5
# Expected values in these tails are shown only within this margin, in ranges of all the others.
_BASELINE_TAIL_FRACTION, _BASELINE_MARGIN = 0.1, 0.5


class Plot(NamedTuple):
    values: str  # SVG path data, as is `expected`.
    expected: str
    limit_y: float | None
    detection_x: float
    x_ticks: list[tuple[float, str]]  # A coordinate and its label.
    y_ticks: list[tuple[float, str]]


def format_day(day: float) -> str:
    return (date(1970, 1, 1) + timedelta(days=day // 1)).isoformat()


def find_value_range(
    values: Sequence[float | None], expected: Sequence[float | None]
) -> tuple[float, float] | None:
    """Return the range that a plot must show, or None if there is no number.

    A fault of a related channel puts outliers in `expected`, which would flatten the `values`.
    """
    shown = [number for number in values if number is not None]
    if baseline := [number for number in expected if number is not None]:
        quantiles = (_BASELINE_TAIL_FRACTION, 1 - _BASELINE_TAIL_FRACTION)
        shown += np.quantile(baseline, quantiles).tolist()
        low, high = min(shown), max(shown)
        margin = _BASELINE_MARGIN * (high - low)
        shown += [number for number in baseline if low - margin <= number <= high + margin]
    return (min(shown), max(shown)) if shown else None


def compute_plot(figure: Figure) -> Plot | None:
    """Return None if the figure has no values."""
    if (value_range := find_value_range(figure.values, figure.expected)) is None:
        return None
    (low, high), limit = value_range, figure.limit
    if limit is not None and max(low - limit, limit - high) <= _MAX_LIMIT_DISTANCE * (high - low):
        low, high = min(low, limit), max(high, limit)
    else:
        limit = None
    y_values = [float(tick) for tick in MaxNLocator(5, steps=[1, 2, 5, 10]).tick_values(low, high)]
    first_day, last_day = figure.days[0] // 1, figure.days[-1] // 1 + 1

    def to_x(day: float) -> float:
        return round(float(np.interp(day, (first_day, last_day), (LEFT, RIGHT))), 1)

    def to_y(value: float) -> float:
        return round(float(np.interp(value, (y_values[0], y_values[-1]), (BOTTOM, TOP))), 1)

    def build_path(values: Sequence[float | None]) -> str:
        """A segment of zero length draws an isolated value as a dot."""
        commands, previous_day = [], -np.inf
        for day, value in zip(figure.days, values, strict=True):
            if value is not None:
                is_joined = day - previous_day <= _MAX_JOINED_DAYS
                point = f"{to_x(day)},{to_y(value)}"
                commands.append(f"L{point}" if is_joined else f"M{point}h0")
                previous_day = day
        return "".join(commands)

    tick_days = np.unique(np.linspace(first_day, last_day, 6).round()).tolist()
    return Plot(
        build_path(figure.values),
        build_path(figure.expected),
        None if limit is None else to_y(limit),
        to_x(figure.detection_day),
        [(to_x(day), format_day(day)) for day in tick_days],
        [(to_y(value), f"{value:.8g}") for value in y_values],
    )
