"""Measures the period of a channel's cycle, such as an orbit, at any number of samples per cycle.

A cycle runs from one upward crossing of the running mean to the next, with hysteresis. On a
channel without a regular cycle the signal is often at its maximum, so it never scores.
"""

import math
from typing import Any

import numpy as np

from midwatch.detectors.common.jit import compile_kernel
from midwatch.detectors.novelty.signals import UNMEASURED

_MIN_CYCLES = 8
_MIN_PERIOD = 8  # Samples. The windows contain shorter cycles whole.
_MEAN_SAMPLES = 512
_MAX_DEVIATIONS = 6  # Limits the effect of a fault on the running mean.

CYCLE = np.dtype(
    [
        ("mean", np.float64),
        ("deviation", np.float64),
        ("period", np.float64),  # In samples.
        ("last_error", np.float64),
        ("sample_count", np.int64),
        ("cycle_count", np.int64),
        ("age", np.int64),  # Samples since the last crossing; 0 if none has been seen.
        ("centered_samples", np.int64),  # Consecutive samples within the hysteresis.
        ("was_low", np.bool_),
    ],
    align=True,
)


@compile_kernel(cache=True)
def restart_cycle(cycle: Any) -> None:
    """Discard the cycle in progress, whose length can no longer be measured."""
    cycle.age, cycle.last_error, cycle.was_low = 0, 0.0, False


@compile_kernel(cache=True, forceinline=True, error_model="numpy")
def measure_period_error(cycle: Any, level: float) -> float:
    """Add a sample. Return the log error of the last or an overdue cycle, at most 1."""
    cycle.sample_count += 1
    rate = 1 / min(cycle.sample_count, max(_MEAN_SAMPLES, 4 * cycle.period))
    offset = level - cycle.mean
    if cycle.deviation and cycle.cycle_count:
        limit = _MAX_DEVIATIONS * cycle.deviation
        offset = min(max(offset, -limit), limit)
    cycle.mean += offset * rate
    cycle.deviation += (abs(offset) - cycle.deviation) * rate
    cycle.age += cycle.age > 0
    hysteresis = cycle.deviation / 2
    cycle.centered_samples = cycle.centered_samples + 1 if abs(offset) < hysteresis else 0
    if cycle.was_low and offset > hysteresis:
        if cycle.age:
            cycle.cycle_count += 1
            cycle.period = cycle.period or cycle.age - 1
            error = math.log((cycle.age - 1) / cycle.period)
            cycle.last_error = abs(error)
            cycle.period *= math.exp(error / min(cycle.cycle_count, 4 * _MIN_CYCLES))
        cycle.age, cycle.was_low = 1, False
    cycle.was_low |= offset < -hysteresis
    if not (_has_period(cycle) and cycle.age):
        return UNMEASURED
    overdue_error = math.log(cycle.age / cycle.period) if cycle.age > cycle.period else 0.0
    return float(min(max(cycle.last_error, overdue_error), 1.0))


@compile_kernel(cache=True, forceinline=True)
def has_cycle_stopped(cycle: Any) -> bool:
    """Return True if a periodic channel has stayed near its mean for a third of a period."""
    return _has_period(cycle) and cycle.centered_samples > max(cycle.period / 3, _MIN_PERIOD)


@compile_kernel(cache=True, forceinline=True)
def _has_period(cycle: Any) -> bool:
    return bool(cycle.cycle_count >= _MIN_CYCLES and cycle.period >= _MIN_PERIOD)
