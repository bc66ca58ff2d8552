"""Estimates the threshold that applies to a detector's scores until the next retraining."""

from dataclasses import dataclass

import numpy as np

from midwatch.detectors.options import ThresholdMethod, ThresholdRule
from midwatch.detectors.protocol import Floats, Ints
from midwatch.detectors.thresholds import evt

HOUR = 3600 * 10**9
HOURS_IN_MONTH = 30 * 24
MAX_COUNTED_GAP = 7 * 24 * HOUR
# An estimate from fewer peaks is used, but the next estimate is not smoothed towards it.
MIN_RELIABLE_PEAKS = 100
# A self-scaling detector's floor is already a good threshold, so it can wait for more peaks.
MIN_RELIABLE_PEAKS_SELF_SCALING = 200
# A budget is an upper bound, so on quiet telemetry the floor sets the threshold. The floor falls
# by about a fifth when the budget is quadrupled, so that a larger budget is still more sensitive.
FLOOR_BUDGET_EXPONENT = 0.15
# A peak this far above the bulk's level is presumed to be a real fault. It spends the budget, since
# nobody knows, but only down to a fraction: many real faults must not hide the smaller ones.
PRESUMED_FAULT_RATIO = 3.0
MIN_BUDGET_FRACTION = 0.5
# Smoothing remembers its first value for years, so it waits for most of a year of peaks.
MIN_ANCHOR_PEAKS_SELF_SCALING = 500


@dataclass(frozen=True)
class ScoreSeries:
    """Scores in time order."""

    time: Ints
    score: Floats


@dataclass(frozen=True)
class Threshold:
    value: float
    reliable: bool  # Based on enough data for the next estimate to be smoothed towards it.
    basis: str  # How it was estimated; shown to operators.


def estimate_threshold(
    rule: ThresholdRule,
    method: ThresholdMethod,
    *,
    floor: float,
    calibration: ScoreSeries,
    live_maxima: ScoreSeries,
    alarms_per_month: float,
    group_within: int,
    previous: Threshold | None,
    self_scaling: bool = False,
) -> Threshold:
    """Estimate a threshold from a new fit's `calibration` scores and the hourly `live_maxima`.

    A `self_scaling` detector normalises its own scores to its floor. With few peaks, where real
    faults dominate, its threshold moves only part of the way from the floor to the estimate.
    """
    if method == "fixed":
        return Threshold(floor if rule.value is None else rule.value, True, "fixed")
    if method == "budget":
        min_threshold = floor * alarms_per_month**-FLOOR_BUDGET_EXPONENT
        hourly = _merge_hourly_maxima(calibration, live_maxima)
        estimate = _estimate_from_budget(
            hourly, min_threshold, alarms_per_month, group_within, self_scaling
        )
        return _smooth_threshold(estimate, previous, rule)
    scores = calibration.score if len(calibration.score) else live_maxima.score
    if not len(scores):
        return previous or Threshold(floor, False, "the floor: no scores yet")
    if method == "highest":
        return Threshold(float(scores.max()), True, "the highest training score")
    if method == "percentile":
        level = float(np.percentile(scores, rule.percentile))
        return Threshold(level, True, f"percentile {rule.percentile:g} of training scores")
    return _smooth_threshold(_estimate_from_tail(scores, rule), previous, rule)


def _estimate_from_tail(scores: Floats, rule: ThresholdRule) -> Threshold:
    level = evt.estimate_tail_level(scores, rule.alpha, rule.tail_quantile, rule.min_excesses)
    if level is not None:
        return Threshold(level, True, f"a fitted tail, at alpha {rule.alpha:g}")
    level = float(np.quantile(scores, 1 - rule.alpha))
    # The clamp is proportional to the previous value, so smoothing could never leave zero.
    return Threshold(level, level > 0, f"quantile {1 - rule.alpha:g}: the tail could not be fitted")


def _merge_hourly_maxima(calibration: ScoreSeries, live_maxima: ScoreSeries) -> ScoreSeries:
    """Return `live_maxima`, plus the hourly maxima of `calibration` for the other hours."""
    hours, starts = np.unique(calibration.time // HOUR, return_index=True)
    maxima = np.maximum.reduceat(calibration.score, starts) if len(hours) else calibration.score
    score = np.concatenate([live_maxima.score, maxima])
    finite = np.isfinite(score)
    hours = np.concatenate([live_maxima.time // HOUR, hours])[finite]
    hours, first_indices = np.unique(hours, return_index=True)
    return ScoreSeries(hours * HOUR, score[finite][first_indices])


def _estimate_from_budget(
    hourly: ScoreSeries,
    floor: float,
    alarms_per_month: float,
    group_within: int,
    self_scaling: bool,
) -> Threshold:
    peaks = evt.find_peaks(hourly.time, hourly.score, max(group_within, HOUR))
    # An online detector scores 0 while it warms up. That time and long outages earn no budget.
    hours = (
        int(np.minimum(np.diff(hourly.time[hourly.score > 0]), MAX_COUNTED_GAP).sum()) // HOUR + 1
    )
    allowed_count = alarms_per_month * hours / HOURS_IN_MONTH
    level = evt.estimate_return_level(peaks, allowed_count)
    if level is None:
        return Threshold(floor, False, f"the floor: only {len(peaks)} peaks so far")
    is_fault = peaks > PRESUMED_FAULT_RATIO * max(level, floor)
    allowed_count = max(allowed_count - int(is_fault.sum()), MIN_BUDGET_FRACTION * allowed_count)
    level = max(level, evt.estimate_far_return_level(peaks[~is_fault], allowed_count) or 0.0)
    basis = f"{alarms_per_month:.3g} a month from {len(peaks)} peaks"
    min_peaks = MIN_RELIABLE_PEAKS_SELF_SCALING if self_scaling else MIN_RELIABLE_PEAKS
    if level < floor:
        basis = f"the floor: {basis} would allow {level:.3g}"
    elif self_scaling and len(peaks) < min_peaks:
        basis = f"part of the way from the floor: {basis} would need {level:.3g}"
        level = floor * (level / floor) ** ((len(peaks) / min_peaks) ** 2)
    anchor_peaks = MIN_ANCHOR_PEAKS_SELF_SCALING if self_scaling else min_peaks
    return Threshold(max(level, floor), len(peaks) >= anchor_peaks, basis)


def _smooth_threshold(
    estimate: Threshold, previous: Threshold | None, rule: ThresholdRule
) -> Threshold:
    if previous is None or not previous.reliable:
        return estimate
    change = rule.smoothing * (estimate.value - previous.value)
    max_change = rule.clamp * previous.value
    return Threshold(
        previous.value + min(max(change, -max_change), max_change), True, estimate.basis
    )
