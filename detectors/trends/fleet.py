"""Finds the sources whose series drift apart from the same series of their peers.

Units of one design differ by constant offsets, so changes are compared, and not values. This finds
what a source's own history cannot: a drift that was there from the start.
"""

from typing import NamedTuple

import numpy as np

from midwatch.detectors.protocol import Bools, Floats
from midwatch.detectors.trends.table import compute_quantile

MIN_FLEET_SIZE = 3  # With two, either may be the one that diverges.
SPANS = (28, 112)  # Days.
INTERVAL_COUNT = 4  # A divergence must grow in each of these parts of a span.
_PEER_QUANTILE = 0.75
_PEER_SPREAD_FACTOR = 6.0
_MIN_INTERVAL_FRACTION = 0.1  # Of the whole divergence. A steady one has 0.25 in each interval.


class FleetComparison(NamedTuple):
    """Arrays of source by series. NaN where too few sources have values."""

    change: Floats
    divergence: Floats  # `change` less the median change of the fleet.
    threshold: Floats
    is_divergent: Bools


def compare_sources(values: Floats, noise_floor: Floats) -> FleetComparison:
    """Compare `values`, an array of source by series by the days that bound the intervals."""
    changes = values[..., 1:] - values[..., :1]
    changes[np.isnan(changes).any(axis=-1)] = np.nan
    counts = np.count_nonzero(~np.isnan(changes[..., -1]), axis=0)
    changes[:, counts < MIN_FLEET_SIZE] = np.nan
    divergences = changes - compute_quantile(np.moveaxis(changes, 0, -1), 0.5)
    divergence = divergences[..., -1]
    # The spread leaves out the most distant source, which would otherwise hide itself.
    distances = np.sort(np.abs(divergence.T), axis=1)
    distances[np.arange(len(counts)), counts - 1] = np.nan
    spread = compute_quantile(distances, _PEER_QUANTILE)
    threshold = np.maximum(_PEER_SPREAD_FACTOR * spread, noise_floor)
    growth = np.diff(divergences, prepend=0) * np.sign(divergence)[..., None]
    is_steady = growth.min(axis=-1) > _MIN_INTERVAL_FRACTION * np.abs(divergence)
    is_divergent = is_steady & (np.abs(divergence) > threshold)
    return FleetComparison(changes[..., -1], divergence, threshold, is_divergent)
