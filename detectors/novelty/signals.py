"""Computes the raw and windowed signals of one channel, a sample at a time.

Windows form a pyramid: each consists of four windows of the size below, and advances by one of
them. So the windows of 4, 16 and 64 samples together cost little more than the first.
"""

import math
from typing import Any

import numpy as np

from midwatch.detectors.common.jit import compile_kernel
from midwatch.detectors.novelty.exemplars import measure_distance
from midwatch.detectors.novelty.parameters import (
    EVENT,
    NOISE,
    POINT,
    ROUGHNESS,
    SIGNAL_COUNT,
    WINDOW,
    WINDOW_COUNT,
)

UNMEASURED = -1.0
_MEAN, _DEVIATION, _MIN, _MAX, _MOTION, _ROUGHNESS = range(6)
_PART_COUNT = 4
_STATE_SPACING = 2.0  # Between consecutive codes: enough to saturate the `EVENT` signal.

WINDOWS = np.dtype(
    [
        ("parts", np.float32, (WINDOW_COUNT, _PART_COUNT, 6)),
        ("part_counts", np.int64, (WINDOW_COUNT,)),  # Since the last restart.
        ("recent", np.float64, (5,)),  # Raw samples, newest first.
        ("sample_count", np.int64),  # Since the last restart.
        ("filtered", np.float64),  # The median of `recent`.
        ("signals", np.float32, (SIGNAL_COUNT,)),
    ],
    align=True,
)


@compile_kernel(cache=True)
def restart_windows(windows: Any) -> None:
    windows.sample_count = 0
    for size_index in range(WINDOW_COUNT):
        windows.part_counts[size_index] = 0
    for signal in range(SIGNAL_COUNT):
        windows.signals[signal] = UNMEASURED


@compile_kernel(cache=True, forceinline=True)
def measure_number(windows: Any, exemplars: Any, level: float, block: int, learn: bool) -> None:
    """Add a sample, and update the signals from `POINT` to `NOISE` whose windows are complete."""
    count, single = windows.sample_count, np.float32
    last, second, third, fourth = (
        windows.recent[0],
        windows.recent[1],
        windows.recent[2],
        windows.recent[3],
    )
    windows.recent[4], windows.recent[3], windows.recent[2] = fourth, third, second
    windows.recent[1], windows.recent[0], windows.sample_count = last, level, count + 1
    difference = level - last if count else 0.0
    point = (single(level), single(difference / 2))
    windows.signals[POINT] = measure_distance(exemplars[0], point, block, learn)
    if count < 2:
        windows.filtered = level
        return
    if count < 4:
        filtered = get_median(level, last, second)
    else:
        low = max(min(last, second), min(third, fourth))
        filtered = get_median(level, low, min(max(last, second), max(third, fourth)))
    motion = abs(filtered - windows.filtered) if count > 2 else 0.0
    windows.filtered = filtered

    summary = (filtered, 0.0, filtered, filtered, motion, abs(difference - (last - second)))
    for size_index in range(WINDOW_COUNT):
        count = windows.part_counts[size_index]
        windows.part_counts[size_index] += 1
        for feature in range(6):
            windows.parts[size_index, count % _PART_COUNT, feature] = summary[feature]
        if count < _PART_COUNT - 1:
            return
        mean, deviation, low, high, motion, roughness, noise = _merge_parts(windows, size_index)
        summary = (mean, deviation, low, high, motion, roughness)
        # The two extremes count half each, and motion more, since it is small beside the others.
        window = (
            single(mean),
            single(deviation),
            single(low / 2),
            single(high / 2),
            single(1.5 * motion),
        )
        distance = measure_distance(exemplars[1 + size_index], window, block, learn)
        windows.signals[WINDOW + size_index] = distance
        if size_index == 0:
            windows.signals[ROUGHNESS] = roughness
        elif size_index == 1:
            windows.signals[NOISE] = noise
        if count % _PART_COUNT < _PART_COUNT - 1:
            return


@compile_kernel(cache=True)
def measure_state(windows: Any, exemplars: Any, code: float, block: int) -> None:
    """Update `EVENT` for a categorical sample. Any two different codes are at distance 1."""
    point, known = (np.float32(code * _STATE_SPACING), np.float32(0)), exemplars[0]
    windows.signals[EVENT] = min(measure_distance(known, point, block, True), 1.0)
    known.candidate_score = min(known.candidate_score, 1.0)
    windows.recent[0] = code
    windows.sample_count += 1


@compile_kernel(cache=True, forceinline=True)
def get_median(first: float, second: float, third: float) -> float:
    return max(min(first, second), min(max(first, second), third))


@compile_kernel(cache=True, forceinline=True)
def _merge_parts(
    windows: Any, size_index: int
) -> tuple[float, float, float, float, float, float, float]:
    """Return the six features of a window, and the minimum roughness of its parts."""
    mean = variance = motion = roughness = 0.0
    low, high, noise = np.float32(math.inf), np.float32(-math.inf), np.float32(math.inf)
    for part in range(_PART_COUNT):
        mean += windows.parts[size_index, part, _MEAN]
        motion += windows.parts[size_index, part, _MOTION]
        roughness += windows.parts[size_index, part, _ROUGHNESS]
        noise = min(noise, windows.parts[size_index, part, _ROUGHNESS])
        low = min(low, windows.parts[size_index, part, _MIN])
        high = max(high, windows.parts[size_index, part, _MAX])
    mean, motion, roughness = mean / _PART_COUNT, motion / _PART_COUNT, roughness / _PART_COUNT
    for part in range(_PART_COUNT):
        variance += windows.parts[size_index, part, _DEVIATION] ** 2
        variance += (windows.parts[size_index, part, _MEAN] - mean) ** 2
    deviation, double = math.sqrt(variance / _PART_COUNT), np.float64
    return mean, deviation, double(low), double(high), motion, roughness, double(noise)
