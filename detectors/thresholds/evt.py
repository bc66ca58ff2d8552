"""Thresholds from extreme value theory, by peaks over threshold (Coles, 2001, chapters 4 and 5).

`estimate_tail_level` bounds the fraction of rows flagged, as Alcarria et al. do
(arXiv:2609.10017). `estimate_return_level` bounds the number of episodes.
"""

import math

import numpy as np
lazy from scipy.optimize import minimize_scalar
lazy from scipy.special import boxcox

from midwatch.detectors.protocol import Floats, Ints

# At or below this shape the likelihood has no maximum.
MIN_SHAPE = -1.0
MIN_PEAKS = 8
# The highest peaks may be real faults, so this fraction of the excesses is right-censored.
CENSORED_FRACTION = 0.3
# The far tail is fitted to this many peaks for each one allowed, and to at least `MIN_TAIL_PEAKS`.
TAIL_PEAKS_PER_ALLOWED = 4
MIN_TAIL_PEAKS = 30


def fit_pareto(excesses: Floats) -> tuple[float, float] | None:
    """Return the maximum-likelihood generalised Pareto (shape, scale), or None if there is none."""
    max_excess = float(excesses.max())
    relative = excesses / max_excess

    # Given shape / scale, the best shape has a closed form (Grimshaw, 1993): a 1-D search.
    def solve_parameters(log_ratio: float) -> tuple[float, float]:
        ratio = math.expm1(log_ratio)
        shape = float(np.log1p(ratio * relative).mean())
        return shape, shape / ratio if ratio else float(relative.mean())

    def compute_cost(log_ratio: float) -> float:
        shape, scale = solve_parameters(log_ratio)
        return math.log(scale) + shape if shape > MIN_SHAPE else math.inf

    log_ratios = np.linspace(-12.0, 30.0, 85)
    costs = np.array([compute_cost(log_ratio) for log_ratio in log_ratios])
    best_index = int(costs.argmin())
    if best_index in (0, len(log_ratios) - 1) or math.isinf(costs[best_index - 1]):
        return None
    shape, scale = solve_parameters(
        minimize_scalar(compute_cost, bounds=log_ratios[[best_index - 1, best_index + 1]]).x
    )
    return shape, scale * max_excess


def estimate_tail_level(
    scores: Floats, alpha: float, quantile: float, min_excesses: int
) -> float | None:
    """Return the score exceeded by the fraction `alpha` of rows, or None if the fit fails."""
    tail_start = float(np.quantile(scores, quantile))
    excesses = scores[scores > tail_start] - tail_start
    if len(excesses) < min_excesses or (fitted := fit_pareto(excesses)) is None:
        return None
    shape, scale = fitted
    level = tail_start + scale * float(boxcox(len(excesses) / len(scores) / alpha, shape))
    return level if 0 < level < math.inf else None


def find_peaks(time: Ints, score: Floats, radius: int) -> Floats:
    """Decluster: return the scores that are the maximum within `radius` ns on either side."""
    first = np.searchsorted(time, time - radius, side="right")
    last = np.searchsorted(time, time + radius, side="left")
    padded = np.concatenate([[-np.inf], score, [-np.inf]])
    indices = np.flatnonzero((score >= padded[:-2]) & (score >= padded[2:]))
    bounds = np.column_stack([first[indices], indices, last[indices]]).ravel()
    maxima = np.maximum.reduceat(padded[1:], bounds)
    # Of equal scores, the earliest is the peak.
    is_first = (first[indices] == indices) | (maxima[0::3] < score[indices])
    peaks: Floats = score[indices[is_first & (maxima[1::3] == score[indices])]]
    return peaks


def estimate_return_level(peaks: Floats, allowed_count: float) -> float | None:
    """Return the level that `allowed_count` of `peaks` would exceed if none were a fault.

    The upper half of the peaks is fitted with a censored exponential tail. The shape is fixed
    because a few real faults among a few dozen peaks would determine it and inflate the level.
    """
    if len(peaks) < MIN_PEAKS:
        return None
    tail_start = float(np.median(peaks))
    excesses = peaks[peaks > tail_start] - tail_start
    if len(excesses) <= allowed_count:
        return float(np.quantile(peaks, max(0.0, 1 - allowed_count / len(peaks))))
    censoring_level = np.quantile(excesses, 1 - CENSORED_FRACTION, method="lower")
    scale = np.minimum(excesses, censoring_level).sum() / np.count_nonzero(
        excesses <= censoring_level
    )
    return tail_start + float(scale) * math.log(len(excesses) / allowed_count)


def estimate_far_return_level(peaks: Floats, allowed_count: float) -> float | None:
    """Return the level that `allowed_count` of `peaks` exceed, from the highest peaks only.

    Real telemetry has harmless events far above the bulk, which a tail fitted from the median
    misses. This fits a generalised Pareto with a free shape, so remove presumed faults first.
    """
    tail_count = max(math.ceil(TAIL_PEAKS_PER_ALLOWED * allowed_count), MIN_TAIL_PEAKS)
    if len(peaks) < 2 * tail_count:
        return None
    alpha = allowed_count / len(peaks)
    level = estimate_tail_level(peaks, alpha, 1 - tail_count / len(peaks), MIN_PEAKS)
    return float(np.quantile(peaks, 1 - alpha)) if level is None else level
