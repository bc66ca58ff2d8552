"""Chooses threshold scales from a sweep's estimates, and recommends only from replays."""

from collections.abc import Mapping, Sequence
from math import log

import numpy as np

from midwatch.backtest.metrics.detection_counts import DetectionCounts, sum_counts

type CountsByScale = Mapping[float, DetectionCounts]  # In ascending order, for a sweep.

# A smaller difference in F0.5 is not worth a replay, or a change of settings.
MIN_F05_GAIN = 0.01
# F0.5 can rise while a detector goes nearly blind, so a scale must keep this fraction of catches.
MIN_CAUGHT_FRACTION = 0.5


def sum_sweeps(sweeps: Sequence[CountsByScale]) -> CountsByScale:
    """Sum the sources' counts at each scale that all of them have."""
    scales = sorted(set(sweeps[0]).intersection(*sweeps))
    return {scale: sum_counts(sweep[scale] for sweep in sweeps) for scale in scales}


def rank_scales(sweep: CountsByScale) -> list[float]:
    """Sort by F0.5 smoothed over adjacent scales, since a narrow peak is usually noise.

    Among equals, the scale nearest to 1 comes first.
    """
    scores = np.array([counts.f05 for counts in sweep.values()])
    smoothed = np.convolve(np.pad(scores, 1, "edge"), [1, 2, 1], "valid").round(9)
    smoothed_by_scale = dict(zip(sweep, smoothed, strict=True))
    return sorted(sweep, key=lambda scale: (-smoothed_by_scale[scale], abs(log(scale))))


def choose_next_scale(sweep: CountsByScale, replayed: CountsByScale) -> float | None:
    """Return the best scale that is estimated to beat the recommended one of `replayed`, if any.

    The estimate's error grows with the distance from 1. After a replay that fell short of its
    estimate, a scale on that side must be at most half as far on a logarithmic axis.
    """
    min_f05 = replayed[recommend_scale(replayed)].f05 + MIN_F05_GAIN
    overestimated = [
        scale
        for scale, counts in replayed.items()
        if counts.f05 < sweep[scale].f05 - MIN_F05_GAIN or not _keeps_catches(counts, replayed[1])
    ]
    return next(
        (
            scale
            for scale in rank_scales(sweep)
            if scale not in replayed
            and sweep[scale].f05 >= min_f05
            and _keeps_catches(sweep[scale], replayed[1])
            # The margin above a half allows for the rounding of scales.
            and all(log(scale) / log(other) < 0.51 for other in overestimated)
        ),
        None,
    )


def recommend_scale(replayed: CountsByScale) -> float:
    """Return the best of `replayed`, or 1 unless that is better by `MIN_F05_GAIN`."""
    eligible = [scale for scale in replayed if _keeps_catches(replayed[scale], replayed[1])]
    best = max(eligible, key=lambda scale: replayed[scale].f05)
    return best if replayed[best].f05 >= replayed[1].f05 + MIN_F05_GAIN else 1.0


def _keeps_catches(counts: DetectionCounts, current: DetectionCounts) -> bool:
    return counts.caught_count >= MIN_CAUGHT_FRACTION * current.caught_count


def multiply_scale(configured_scale: float, factor: float) -> float:
    """Return the value of `threshold.scale` that applies `factor` to `configured_scale`."""
    return configured_scale if factor == 1 else float(f"{configured_scale * factor:.4g}")
