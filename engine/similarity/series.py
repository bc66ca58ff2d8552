"""One channel's valid samples, in time order."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from midwatch.detectors.protocol import Bools, Floats, Ints
from midwatch.engine.telemetry.samples import INVALID, NO_CATEGORY, STALE, Samples

NUMBER_STATE = "(a number)"  # The state of a numeric sample among categorical ones.


@dataclass(frozen=True)
class Series:
    time: Ints
    value: Floats
    states: Sequence[str] = ()  # If not empty, each value is an index into it.
    unit: str | None = None


def get_valid_mask(samples: Samples) -> Bools:
    has_value = np.isfinite(samples.value)
    if samples.category is not None:
        has_value |= samples.category != NO_CATEGORY
    has_value &= samples.flags & (INVALID | STALE) == 0
    return has_value


def select_channel(blocks: Iterable[Samples], channel: str) -> Samples | None:
    """Return the valid samples of `channel` in time order, or None if there are none."""
    parts = []
    for block in blocks:
        if channel in block.names:
            is_selected = (block.channel == block.names.index(channel)) & get_valid_mask(block)
            if is_selected.any():
                parts.append(block if is_selected.all() else block[is_selected])
    return Samples.from_blocks(parts).sort_by_time() if parts else None


def to_numeric_series(samples: Samples, unit: str | None) -> Series:
    if samples.category is not None:
        samples = samples[samples.category == NO_CATEGORY]
    # Arrow's arrays are read-only, for which Numba would compile each kernel a second time.
    return Series(samples.time.copy(), samples.value.copy(), unit=unit)


def to_state_series(samples: Samples, code_names: Mapping[float, str] | None) -> Series:
    """With `code_names`, each distinct number is a state. Without it, all numbers are one state."""
    category = samples.get_category_codes()
    is_number = category == NO_CATEGORY
    names, codes = [*samples.categories, NUMBER_STATE], category.astype(np.int64)
    codes[is_number] = len(names) - 1
    if code_names is not None:
        numbers, number_codes = np.unique(samples.value[is_number], return_inverse=True)
        codes[is_number] = len(names) + number_codes
        names += [code_names.get(number, f"{number:.15g}") for number in numbers.tolist()]
    states, recoded = np.unique(names, return_inverse=True)
    return Series(samples.time.copy(), recoded[codes].astype(np.float64), states.tolist())
