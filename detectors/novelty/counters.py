"""Recognises counters, uptimes and clocks, so that their rate is monitored and not their value."""

import math
from typing import Any

import numpy as np

from midwatch.detectors.common.jit import compile_kernel

# Increases that identify a counter. A fractional value may be a temperature that rises slowly.
_MIN_INTEGER_INCREASES = 24
_MIN_FRACTIONAL_INCREASES = 1000
# Passes fall at random phases of an orbit, so a change between two is stronger evidence.
_GAP_EVIDENCE = 16
_MIN_INCREASES_PER_DECREASE = 10  # To remain a counter: frames can arrive out of order.
_MIN_INCREASES_PER_RESTART = 4
_MAX_EVIDENCE = 4000

COUNTER = np.dtype(
    [
        ("value", np.float64),
        ("previous_value", np.float64),
        ("time", np.int64),
        ("elapsed_steps", np.float64),  # From `previous_value` to `value`, or per count.
        ("total_steps", np.float64),
        ("total_increase", np.float64),
        ("max_rate", np.float64),
        ("increases", np.float64),
        ("decreases", np.float64),
        ("restarts", np.float64),
        ("has_value", np.bool_),
        ("is_fractional", np.bool_),
        ("has_restarted", np.bool_),  # At the newest sample.
        ("is_counter", np.bool_),
    ],
    align=True,
)


@compile_kernel(cache=True, forceinline=True, error_model="numpy")
def update_counter(counter: Any, time: int, value: float, step: int, after_gap: bool) -> float:
    """Update `is_counter`, and return the increase per step, or NaN if the value decreased."""
    previous, had_value = counter.value, counter.has_value
    elapsed_steps = max(np.rint((time - counter.time) / step), 1.0)
    # One count of a slow event counter is no high rate, however soon after the last sample.
    is_integer = counter.total_increase > 0 and not counter.is_fractional
    steps_per_count = counter.total_steps / counter.total_increase if is_integer else 0.0
    counter.elapsed_steps = max(elapsed_steps, steps_per_count)
    counter.previous_value, counter.value, counter.time = previous, value, time
    counter.has_value, counter.has_restarted = True, False
    if not had_value:
        return math.nan
    rate = (value - previous) / counter.elapsed_steps
    evidence = _GAP_EVIDENCE if after_gap and counter.is_fractional else 1
    counter.total_steps += elapsed_steps
    if rate > 0:
        counter.total_increase += value - previous
        counter.increases += evidence
        counter.max_rate = max(rate, 0.9 * counter.max_rate)
        counter.is_fractional |= value != np.floor(value)
    elif rate < 0:
        is_plausible = counter.increases > 2 * counter.decreases
        max_increase = 2 * counter.max_rate * counter.elapsed_steps
        if is_plausible and _is_wraparound(previous, value, max_increase):
            return math.nan
        # A restarted counter has had only the elapsed time to count from zero.
        counter.has_restarted = 0 <= value <= min(previous / 2, max_increase) and is_plausible
        if counter.has_restarted and previous > max_increase:
            counter.restarts += 1
        elif not (counter.has_restarted and after_gap):
            counter.decreases += evidence
        counter.has_restarted = value < previous / 2
    if counter.increases + counter.decreases > _MAX_EVIDENCE:
        counter.increases, counter.decreases = counter.increases / 2, counter.decreases / 2
        counter.restarts /= 2
    # Entering needs more evidence than remaining, because each switch restarts the warm-up.
    if counter.is_counter:
        counter.is_counter = counter.decreases < 3 + counter.increases / _MIN_INCREASES_PER_DECREASE
    else:
        required = _MIN_FRACTIONAL_INCREASES if counter.is_fractional else _MIN_INTEGER_INCREASES
        required *= 1 + counter.decreases + counter.restarts / _MIN_INCREASES_PER_RESTART
        counter.is_counter = counter.increases >= required
    return float(rate) if rate >= 0 else math.nan


@compile_kernel(cache=True)
def _is_wraparound(previous: float, value: float, max_increase: float) -> bool:
    """Return True for a fall from just below a round modulus to just above 0 or its negative."""
    if not max(8, 2 * max_increase) <= previous <= 1e20:
        return False
    unit = 10.0 ** max(math.floor(math.log10(previous)) - 2, 1)
    binary_modulus = 2.0 ** (math.floor(math.log2(previous)) + 1)
    for modulus in (binary_modulus, (math.floor(previous / unit) + 1) * unit):
        is_near_start = 0 <= value <= max_increase or 0 <= value + modulus <= max_increase
        if modulus - previous <= max_increase and is_near_start:
            return True
    return False
