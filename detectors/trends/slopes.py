"""A robust line through daily values, and the time at which it reaches a limit."""

import math
from functools import cache
from typing import NamedTuple

import numpy as np

from midwatch.detectors.protocol import Floats, Ints

_MIN_POINTS = 3
# Two standard errors, times the square root of 2 because adjacent rows share a day's samples.
_UNCERTAINTY_FACTOR = 2 * math.sqrt(2)
_MAX_FORECAST_DAYS = 5 * 365


class Line(NamedTuple):
    intercept: float
    slope: float
    slope_uncertainty: float


class Crossing(NamedTuple):
    """Days after day 0. `latest` is None if the slope's uncertainty allows no crossing."""

    expected: float
    earliest: float
    latest: float | None


_list_pairs = cache(np.triu_indices)


def fit_line(days: Ints, values: Floats) -> Line:
    """Fit the Theil-Sen line, whose slope is the median of the slopes between all points."""
    days, values = days[~np.isnan(values)], values[~np.isnan(values)]
    if len(days) < _MIN_POINTS:
        return Line(math.nan, 0.0, 0.0)
    first, second = _list_pairs(len(days), 1)
    slope = float(np.median((values[second] - values[first]) / (days[second] - days[first])))
    intercept = float(np.median(offsets := values - slope * days))
    deviation = math.sqrt(np.sum((offsets - intercept) ** 2) / (len(days) - 2))
    standard_error = deviation / (float(days.std()) * math.sqrt(len(days)))
    return Line(intercept, slope, _UNCERTAINTY_FACTOR * standard_error)


def forecast_crossing(line: Line, limit: float) -> Crossing | None:
    """Return None unless `line` moves towards `limit`, and reaches it within five years."""
    distance, speed = abs(limit - line.intercept), abs(line.slope)
    if not (limit - line.intercept) * line.slope > 0 or distance > _MAX_FORECAST_DAYS * speed:
        return None
    min_speed = speed - line.slope_uncertainty
    latest = distance / min_speed if distance < _MAX_FORECAST_DAYS * min_speed else None
    return Crossing(distance / speed, distance / (speed + line.slope_uncertainty), latest)
