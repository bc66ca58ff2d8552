"""Scales a companion model's scores by their own recent peaks.

A fitted model's error grows as the telemetry drifts away from its training month, and a source's
routine glitches raise it too. `novelty` already judges both. What the companion adds is a sudden
loss of the relations between channels, so only a rise above its recent peaks should alarm.
"""

import numpy as np

from midwatch.detectors.protocol import Arrays, Floats, Ints
from midwatch.engine.times import HOUR

_BLOCK_DURATION = 6 * HOUR
_NOMINAL_PEAK = 1.5  # The block peak of a model that fits. Scores are never scaled up.
_DECAY_PER_BLOCK = 0.975  # A half-life of a week of observed blocks.
_MAX_GROWTH_PER_BLOCK = 3.0  # So that one large fault does not hide the next.


def compute_score_divisors(time: Ints, total: Floats, state: Arrays) -> Floats:
    """Return each row's divisor, from the peaks of `total` in earlier blocks. Updates `state`."""
    block_indices = time // _BLOCK_DURATION
    starts = np.flatnonzero(np.append(True, block_indices[1:] != block_indices[:-1]))
    current_block = state.setdefault("block_index", block_indices[:1].copy())
    peaks = state.setdefault("peaks", np.array([_NOMINAL_PEAK, 0.0]))  # Recent, and in this block.
    divisors = np.empty(len(starts))
    for index, peak in enumerate(np.fmax.reduceat(total, starts)):
        if block_indices[starts[index]] != current_block[0]:
            capped_peak = min(peaks[1], _MAX_GROWTH_PER_BLOCK * peaks[0])
            peaks[:] = max(peaks[0] * _DECAY_PER_BLOCK, capped_peak, _NOMINAL_PEAK), 0.0
            current_block[0] = block_indices[starts[index]]
        divisors[index], peaks[1] = peaks[0] / _NOMINAL_PEAK, np.fmax(peaks[1], peak)
    return np.repeat(divisors, np.diff(starts, append=len(time)))
