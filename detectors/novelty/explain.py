"""Names the type of change behind a numeric channel's score. This never affects the score."""

from typing import Any

from midwatch.detectors.common.jit import compile_kernel
from midwatch.detectors.novelty.bands import get_distance_outside
from midwatch.detectors.novelty.cycles import has_cycle_stopped
from midwatch.detectors.novelty.parameters import EVENT, NOISE, PERIOD, STILLNESS
from midwatch.detectors.protocol import ChangeType

_MIN_STEP_SAMPLES = 3
# A specific signal names the change from this value on, even if an exemplar distance is larger.
_MIN_SPECIFIC_PART = 0.4


@compile_kernel(cache=True)
def classify_change(channel: Any, source: Any, is_rate: bool) -> int:
    band = channel.band
    if _is_significant(channel, source, EVENT):  # A counter restarted.
        return ChangeType.STEP.value
    if _is_significant(channel, source, STILLNESS) and not is_rate:
        return ChangeType.STUCK.value
    if is_rate:
        return ChangeType.RATE.value
    if _is_significant(channel, source, NOISE):
        return ChangeType.NOISE.value
    is_off_period = _is_significant(channel, source, PERIOD)
    # A channel that has left its range also misses its period, so the range is checked first.
    outside = get_distance_outside(band, channel.windows.recent[0])
    if outside > band.amplitude / 10:
        if not band.has_jumped:
            return ChangeType.RAMP.value
        is_step = band.outside_samples >= _MIN_STEP_SAMPLES
        return ChangeType.STEP.value if is_step else ChangeType.SPIKE.value
    if has_cycle_stopped(channel.cycle):
        return ChangeType.QUIET.value
    return ChangeType.PERIOD.value if is_off_period else ChangeType.PATTERN.value


@compile_kernel(cache=True, forceinline=True)
def _is_significant(channel: Any, source: Any, signal: int) -> bool:
    part = (channel.windows.signals[signal] - channel.offsets[signal]) * channel.gains[signal]
    return bool(part > _MIN_SPECIFIC_PART * source.routine_levels[signal])
