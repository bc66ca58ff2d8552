"""A channel's value and behaviour before an episode, as bounds that a recovery must satisfy."""

import numpy as np
from numba.extending import register_jitable

from midwatch.detectors.common.jit import compile_kernel
from midwatch.detectors.protocol import Floats
from midwatch.engine.alarms.history import (
    DEVIATION,
    FEATURE_COUNT,
    MEAN,
    NOISE,
    RATE,
    ChannelHistory,
)
from midwatch.engine.telemetry.encoded_batch import Record, Records

WINDOW_PERIOD_COUNT = 4  # Behaviour is compared over this many periods: more than two low orbits.
PERIOD_BOUNDS, WINDOW_BOUNDS = range(2)  # The first index of a baseline's `feature_bounds`.
# A fault may precede its detection, so the latest window is left out if this many periods remain.
_MIN_BASELINE_PERIODS = 8
_RANGE_MARGIN = 0.25  # As a fraction of the range, on each side.
_MEAN_MARGIN = 0.25  # As a fraction of the standard deviation; at least the spread of the means.
# The factor by which deviation, noise and rate may exceed their extremes. It rises from the
# minimum to the maximum with the spread of the feature.
_MIN_WINDOW_FACTOR, _MAX_FACTOR = 1.3, 2.0
_RELATIVE_TOLERANCE = 1e-9  # Smaller differences are rounding errors.
_MIN_COUNTER_RISES = 16
_MAX_COUNTER_FALL_FRACTION = 0.02  # Of the rises: a counter wraps and restarts.
_MIN_TREND_AGREEMENT = 0.8  # The mean sign of the changes between periods.

BASELINE_DTYPE = np.dtype(
    [
        ("low", np.float64),  # NaN if the channel has no history.
        ("high", np.float64),
        ("min_value", np.float64),  # The range with its margin. Infinite for a counter.
        ("max_value", np.float64),
        ("min_familiar", np.float64),  # The range, extended to every level that was ever normal.
        ("max_familiar", np.float64),
        ("typical_amplitude", np.float64),  # Within a period.
        ("drift", np.float64),  # Per period, if the channel has a steady trend.
        ("counter_rate", np.float64),  # Per nanosecond. NaN unless the channel is a counter.
        ("max_run_length", np.float64),  # More rows with one value mean that it is stuck.
        (
            "stuck_value",
            np.float64,
        ),  # NaN unless it was stuck between the baseline and the episode.
        ("feature_bounds", np.float64, (2, FEATURE_COUNT, 2)),
    ],
    align=True,
)


def compute_baseline(history: ChannelHistory, column: int, level: int, is_state: bool) -> Record:
    """Return a `BASELINE_DTYPE` record for a channel that is abnormal in `level` episodes."""
    periods, record = history.get_periods(column), history.columns[column]
    baseline: Record = np.full(1, np.nan, BASELINE_DTYPE)[0]
    if record["periods_since_stuck"] < _MIN_BASELINE_PERIODS:
        baseline["stuck_value"] = record["stuck_value"]
    elif not np.isnan(record["stuck_value"]):
        periods = periods[-record["periods_since_stuck"] :]
    if (is_same_level := periods["level"] == level).any():
        periods = periods[is_same_level]
    periods = periods[: max(len(periods) - WINDOW_PERIOD_COUNT, _MIN_BASELINE_PERIODS)]
    if not len(periods):
        return baseline
    with np.errstate(all="ignore"):
        _set_value_bounds(baseline, periods, 0 if is_state else _RANGE_MARGIN)
        _set_feature_bounds(baseline, periods)
    baseline["min_familiar"] = min(baseline["low"], record["min_normal_mean"])
    baseline["max_familiar"] = max(baseline["high"], record["max_normal_mean"])
    if not is_state and _is_counter(periods):
        rates = periods["features"][:, RATE]
        baseline["counter_rate"] = np.nanmean(rates) if np.isfinite(rates).any() else 0
        baseline["min_value"], baseline["max_value"] = -np.inf, np.inf
        baseline["feature_bounds"][:, [MEAN, DEVIATION, NOISE]] = np.nan
    else:
        baseline["feature_bounds"][:, RATE] = np.nan
    return baseline


def compute_known_bounds(baseline: Record, settled_features: Floats) -> Floats:
    """Return period bounds that include `baseline` and each row of `settled_features`."""
    bounds = baseline["feature_bounds"][PERIOD_BOUNDS]
    tolerance = _RELATIVE_TOLERANCE * max(abs(baseline["low"]), abs(baseline["high"]))
    with np.errstate(all="ignore"):
        settled = _compute_bounds(settled_features, _MAX_FACTOR, tolerance)
    return np.column_stack(
        [np.minimum(bounds[:, 0], settled[:, 0]), np.maximum(bounds[:, 1], settled[:, 1])]
    )


@register_jitable
def add_range_margin(low: float, high: float) -> tuple[float, float]:
    margin = _RANGE_MARGIN * (high - low)
    return low - margin, high + margin


@register_jitable
def is_outside_range(baseline: Record, value: float) -> bool:
    return bool(value < baseline["min_value"] or value > baseline["max_value"])


@register_jitable
def is_counter(baseline: Record) -> bool:
    return not np.isnan(baseline["counter_rate"])


@register_jitable
def combine_features(features: Floats, start: int) -> tuple[float, float, float, float]:
    """Return the features of the window from `start`, given a row of `features` for each period."""
    square_sum = offset_sum = offset_square_sum = 0.0
    rows, origin = range(start, start + WINDOW_PERIOD_COUNT), features[start, MEAN]
    for row in rows:
        square_sum += features[row, DEVIATION] ** 2
        offset_sum += features[row, MEAN] - origin
    for row in rows:
        offset_square_sum += (features[row, MEAN] - origin - offset_sum / WINDOW_PERIOD_COUNT) ** 2
    return (
        _average_feature(features, start, MEAN),
        np.sqrt(square_sum / WINDOW_PERIOD_COUNT + offset_square_sum / WINDOW_PERIOD_COUNT),
        _average_feature(features, start, NOISE),
        _average_feature(features, start, RATE),
    )


@register_jitable
def _average_feature(features: Floats, start: int, index: int) -> float:
    total, count = 0.0, 0
    for row in range(start, start + WINDOW_PERIOD_COUNT):
        if not np.isnan(features[row, index]):
            total, count = total + features[row, index], count + 1
    return total / count if count else np.nan


@compile_kernel(cache=True)
def _combine_windows(features: Floats, windows: Floats) -> None:
    for start in range(len(windows)):
        for index, feature in enumerate(combine_features(features, start)):
            windows[start, index] = feature


def _set_value_bounds(baseline: Record, periods: Records, margin_fraction: float) -> None:
    low, high = periods["low"].min(), periods["high"].max()
    margin = margin_fraction * (high - low) + _RELATIVE_TOLERANCE * max(abs(low), abs(high))
    baseline["low"], baseline["high"] = low, high
    baseline["min_value"], baseline["max_value"] = low - margin, high + margin
    baseline["typical_amplitude"] = np.median(periods["high"] - periods["low"])
    changes = np.diff(periods["features"][:, MEAN])
    has_trend = len(changes) > 1 and abs(np.sign(changes).mean()) >= _MIN_TREND_AGREEMENT
    baseline["drift"] = np.median(changes) if has_trend else 0
    if baseline["typical_amplitude"] > 0:
        baseline["max_run_length"] = 2 * np.median(periods["max_run_length"]) + 2


def _set_feature_bounds(baseline: Record, periods: Records) -> None:
    features = np.ascontiguousarray(periods["features"])
    bounds = baseline["feature_bounds"]
    tolerance = _RELATIVE_TOLERANCE * max(abs(baseline["low"]), abs(baseline["high"]))
    bounds[:] = _compute_bounds(features, _MAX_FACTOR, tolerance)
    if len(periods) < _MIN_BASELINE_PERIODS:
        return
    windows = np.empty((len(features) - WINDOW_PERIOD_COUNT + 1, FEATURE_COUNT))
    _combine_windows(features, windows)
    # A channel that usually varies has not recovered while it is constant.
    if baseline["typical_amplitude"] > 0 and (is_varying := windows[:, DEVIATION] > 0).any():
        windows = windows[is_varying]
    bounds[WINDOW_BOUNDS] = _compute_bounds(windows, _MIN_WINDOW_FACTOR, tolerance)


def _compute_bounds(features: Floats, min_factor: float, tolerance: float) -> Floats:
    low, high = np.fmin.reduce(features), np.fmax.reduce(features)
    factor = np.fmin(np.maximum(np.sqrt(high / low), min_factor), _MAX_FACTOR)
    bounds = np.column_stack([low / factor, high * factor])
    margin = max(high[MEAN] - low[MEAN], _MEAN_MARGIN * high[DEVIATION])
    bounds[MEAN] = low[MEAN] - margin, high[MEAN] + margin
    bounds[[MEAN, DEVIATION, NOISE]] += -tolerance, tolerance
    return bounds


def _is_counter(periods: Records) -> bool:
    rise_count = periods["rise_count"].sum()
    max_fall_count = 0 if periods["fractional"].any() else _MAX_COUNTER_FALL_FRACTION * rise_count
    return bool(rise_count >= _MIN_COUNTER_RISES and periods["fall_count"].sum() <= max_fall_count)
