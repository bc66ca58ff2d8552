"""Suppresses the effect that a telecommand, or a change of an input mode, had the last time.

A command's first effect on a channel alarms. After that, an effect of the same size and length is
expected. A command that is sent without an effect loses its record, so one that preceded a fault
by coincidence suppresses nothing for long.
"""

from typing import Any

import numpy as np

from midwatch.detectors.common.jit import compile_kernel
from midwatch.detectors.protocol import Bools, ChannelKind, Floats, Ints

_CAUSES_PER_CHANNEL = 4
_MAX_ONSET_SAMPLES = 16  # An effect must begin within this many samples of its cause.
_MAX_EFFECT_SAMPLES = 512
_MARGIN = 1.5  # Multiplies the recorded size and length.

EFFECTS = np.dtype(
    [
        ("causes", np.int64, (_CAUSES_PER_CHANNEL,)),
        ("sizes", np.float32, (_CAUSES_PER_CHANNEL,)),  # In the channel's units.
        ("lengths", np.int32, (_CAUSES_PER_CHANNEL,)),
        ("cause", np.int64),  # The one being tracked, or 0.
        ("slot", np.int64),  # Where its effect is recorded, or -1 if there is none yet.
        ("age", np.int64),  # In samples.
        ("max_age", np.int64),
        ("expected_size", np.float64),  # 0 if no effect is expected.
    ],
    align=True,
)


@compile_kernel(cache=True)
def find_causes(values: Floats, kinds: Any, monitored: Bools, modes: Floats) -> Ints:
    """Return, for each row, a hash of the commands and mode changes in it, or 0 if it has none."""
    causes = np.zeros(len(values), np.int64)
    for column in range(values.shape[1]):
        is_mode = kinds[column] == ChannelKind.STATE and not monitored[column]
        if not is_mode and kinds[column] != ChannelKind.COMMAND:
            continue
        for row in range(len(values)):
            value = values[row, column]
            if not abs(value) < 2**31:
                continue
            if value != (modes[column] if is_mode else 0):
                causes[row] += (1 + column * 65_599 + int(abs(value))) ** 2 % 2**40 + 1
            modes[column] = value
    return causes


@compile_kernel(cache=True)
def start_tracking(effects: Any, cause: int) -> None:
    """Track the effect of `cause`, unless the effect of another is in progress or expected."""
    if effects.cause and (effects.slot >= 0 or effects.expected_size):
        return
    effects.cause, effects.slot, effects.age = cause, -1, 0
    effects.expected_size, effects.max_age = 0.0, _MAX_ONSET_SAMPLES
    for slot in range(_CAUSES_PER_CHANNEL):
        if effects.causes[slot] == cause:
            effects.expected_size = _MARGIN * effects.sizes[slot]
            effects.max_age += int(_MARGIN * effects.lengths[slot])
            effects.causes[slot], effects.sizes[slot] = 0, 0.0


@compile_kernel(cache=True)
def is_expected_effect(effects: Any, size: float, is_notable: bool) -> bool:
    """Return True if a deviation of `size` is within the recorded effect. Record a notable one."""
    effects.age += 1
    if is_notable and effects.slot < 0:
        effects.slot = np.argmin(effects.sizes)
        effects.causes[effects.slot], effects.sizes[effects.slot] = effects.cause, size
    if is_notable:
        effects.sizes[effects.slot] = max(effects.sizes[effects.slot], size)
        effects.lengths[effects.slot] = effects.age
        if not effects.expected_size:
            effects.max_age = effects.age + 4 * _MAX_ONSET_SAMPLES
    if effects.age >= min(effects.max_age, _MAX_EFFECT_SAMPLES):
        effects.cause = 0
    if size > effects.expected_size:
        effects.expected_size = 0.0
    return bool(effects.expected_size)
