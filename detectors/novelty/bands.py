"""Tracks a channel's expected range, its typical amplitude and its quantisation step."""

from typing import Any

import numpy as np

from midwatch.detectors.common.jit import compile_kernel
from midwatch.detectors.novelty.exemplars import RECURRENCE_BLOCKS
from midwatch.detectors.novelty.scales import UNCAPPED_BLOCKS

_NARROWING_RATE = 0.1  # Per block. The range widens at once.
_MAX_GROWTH = 4.0  # Limits the effect of a fault on the amplitude and the quantisation step.
MIN_EXCURSION_SAMPLES = 3  # The median filter removes shorter ones.
_LONG_EXCURSION_SAMPLES = 16
_RAW_SIGNAL_SAMPLES = 6  # The span of the raw signals.
_QUANTA_IN_EXTENT = 4.0  # So that one step of a coarse converter scores little.

BAND = np.dtype(
    [
        ("low", np.float64),
        ("high", np.float64),
        ("amplitude", np.float64),  # Mean range of a block.
        ("burst_amplitude", np.float64),  # The range that several recent blocks have reached.
        ("recent_amplitudes", np.float64, (RECURRENCE_BLOCKS,)),
        ("quantum", np.float64),  # Mean over blocks of the smallest nonzero difference.
        ("quantum_blocks", np.int64),
        ("block_low", np.float64),
        ("block_high", np.float64),
        ("block_quantum", np.float64),
        ("home_low", np.float64),  # The range when the current excursion began.
        ("home_high", np.float64),
        ("excursion_samples", np.int64),  # Negative below the home range.
        ("excursion_alarmed", np.bool_),
        ("muted_samples", np.int64),  # Remaining samples for which the raw signals do not score.
        ("outside_samples", np.int64),  # Consecutive samples outside `low` to `high`.
        ("has_jumped", np.bool_),  # Whether they include a sudden change.
    ],
    align=True,
)


@compile_kernel(cache=True, forceinline=True)
def get_distance_outside(band: Any, level: float) -> float:
    """Return how far `level` is outside the expected range; negative inside it."""
    return float(max(level - band.high, band.low - level))


@compile_kernel(cache=True, forceinline=True)
def get_extent(band: Any) -> float:
    return float(max(band.amplitude, band.burst_amplitude) + _QUANTA_IN_EXTENT * band.quantum)


@compile_kernel(cache=True, forceinline=True)
def add_sample(band: Any, level: float, difference: float, is_first_in_block: bool) -> None:
    """`difference` is the absolute change from the previous sample."""
    if is_first_in_block:
        band.block_low, band.block_high, band.block_quantum = level, level, np.inf
    band.block_low, band.block_high = min(band.block_low, level), max(band.block_high, level)
    if difference > 0:
        band.block_quantum = min(band.block_quantum, difference)
    outside = get_distance_outside(band, level)
    band.outside_samples = band.outside_samples + 1 if outside > 0 else 0
    is_gradual = difference <= max(outside, band.amplitude) / 2
    band.has_jumped = outside > 0 and (band.has_jumped or not is_gradual)


@compile_kernel(cache=True, forceinline=True)
def track_excursion(band: Any, level: float, previous_level: float, in_alarm: bool) -> bool:
    """Return True if `level` ends a sustained excursion that alarmed.

    The jump back is no second fault. After a spike, only the raw signals need to be muted.
    """
    if not band.excursion_samples:
        band.home_low, band.home_high, band.excursion_alarmed = band.low, band.high, False
    margin = band.amplitude / 2
    if band.excursion_samples:
        previous_distance = max(previous_level - band.home_high, band.home_low - previous_level)
        margin = max(margin, previous_distance / 4)
    side = int(level > band.home_high + margin) - int(level < band.home_low - margin)
    band.excursion_alarmed |= in_alarm
    count = band.excursion_samples
    band.excursion_samples = count + side if count * side > 0 else side
    band.muted_samples = 0 if side else max(band.muted_samples - 1, 0)
    if side or not ((count and band.excursion_alarmed) or abs(count) >= _LONG_EXCURSION_SAMPLES):
        return False
    if abs(count) < MIN_EXCURSION_SAMPLES:
        band.muted_samples = _RAW_SIGNAL_SAMPLES
        return False
    band.low, band.high = band.home_low, band.home_high
    return True


@compile_kernel(cache=True, error_model="numpy")
def learn_block(band: Any, block_count: int, rate: float, update_range: bool) -> None:
    """Learn from the finished block, which has weight `rate` in the running means."""
    amplitude = band.block_high - band.block_low
    band.recent_amplitudes[block_count % RECURRENCE_BLOCKS] = amplitude
    first = second = third = 0.0
    for recent in band.recent_amplitudes:
        third = max(third, min(second, recent))
        first, second = max(first, recent), max(second, min(first, recent))
    band.burst_amplitude = max(band.burst_amplitude * (1 - rate), third)
    if block_count > UNCAPPED_BLOCKS and band.amplitude:
        amplitude = min(amplitude, _MAX_GROWTH * band.amplitude)
    band.amplitude += (amplitude - band.amplitude) * rate
    if band.block_quantum < np.inf:
        band.quantum_blocks += 1
        quantum = min(band.block_quantum, _MAX_GROWTH * band.quantum or np.inf)
        band.quantum += (quantum - band.quantum) * max(rate, 1 / band.quantum_blocks)
    if update_range:
        narrowing = 1.0 if block_count == 1 else _NARROWING_RATE
        band.low = min(band.low + narrowing * (band.block_low - band.low), band.block_low)
        band.high = max(band.high + narrowing * (band.block_high - band.high), band.block_high)
