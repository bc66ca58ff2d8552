"""Learns how high a signal peaks per block, so that signals of any kind can be compared."""

from typing import Any

import numpy as np

from midwatch.detectors.common.jit import compile_kernel
from midwatch.detectors.novelty.blocks import get_update_rate
from midwatch.detectors.novelty.exemplars import RECURRENCE_BLOCKS
from midwatch.detectors.novelty.parameters import Parameters

MIN_BLOCKS = 4  # Before a signal scores.
UNCAPPED_BLOCKS = 8  # Before the mean is reliable enough to cap a peak.

SCALE = np.dtype(
    [
        ("mean_peak", np.float32),
        ("max_excess", np.float32),  # Of a peak over `mean_peak`; it decays.
        ("recent_peaks", np.float32, (RECURRENCE_BLOCKS,)),  # Uncapped; a ring buffer.
        ("block_count", np.int32),
    ],
    align=True,
)


@compile_kernel(cache=True, error_model="numpy")
def learn_peak(
    scale: Any, peak: float, length: float, floor: float, cap: float, parameters: Parameters
) -> None:
    """Add the `peak` of a block of `length` full blocks, capped at `cap` times the mean."""
    scale.recent_peaks[scale.block_count % RECURRENCE_BLOCKS] = peak
    scale.block_count += 1
    if scale.block_count > UNCAPPED_BLOCKS:
        peak = min(peak, cap * (scale.mean_peak + floor))
    mean_rate = get_update_rate(parameters.mean_decay, length, scale.block_count)
    scale.mean_peak += (peak - scale.mean_peak) * mean_rate
    excess_rate = get_update_rate(parameters.excess_decay, length, scale.block_count)
    scale.max_excess = max(scale.max_excess * (1 - excess_rate), peak - scale.mean_peak)


@compile_kernel(cache=True)
def mark_repeated(scale: Any, peak: float) -> None:
    """Record `peak` as if the last two blocks had reached it."""
    for age in range(2):
        index = (scale.block_count - 1 - age) % RECURRENCE_BLOCKS
        scale.recent_peaks[index] = max(scale.recent_peaks[index], peak)


@compile_kernel(cache=True, error_model="numpy")
def get_offset_and_gain(
    scale: Any, length: float, floor: float, parameters: Parameters
) -> tuple[float, float]:
    """Return the terms of the normalised signal, `(signal - offset) * gain`."""
    if scale.block_count < MIN_BLOCKS:
        return 0.0, 0.0
    # A peak that two recent blocks have reached is lasting or daily, and counts without a cap.
    highest = repeated = 0.0
    for age in range(max(round(RECURRENCE_BLOCKS / max(length, 1.0)), 2)):
        peak = scale.recent_peaks[(scale.block_count - 1 - age) % RECURRENCE_BLOCKS]
        highest, repeated = max(highest, peak), max(repeated, min(highest, peak))
    excess = max(scale.max_excess, repeated - scale.mean_peak)
    unit = parameters.excess_factor * excess + parameters.mean_factor * scale.mean_peak + floor
    return max(parameters.offset_factor * scale.mean_peak, repeated), 1 / unit
