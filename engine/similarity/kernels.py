"""The compiled loops of the search. They release the GIL. A cell with no data is NaN."""

import numpy as np

from midwatch.detectors.common.jit import lazy_jit
from midwatch.detectors.protocol import Floats, Ints

_BLOCK_LENGTH = 512  # Positions scored together, so that their sums stay in the L1 cache.


@lazy_jit
def shorten_gaps(time: Ints, max_gap: int) -> Ints:
    """Return each sample's offset from the first, with every spacing limited to `max_gap`."""
    offset = np.empty(len(time), np.int64)
    total = offset[0] = 0
    for index in range(1, len(time)):
        total += min(time[index] - time[index - 1], max_gap)
        offset[index] = total
    return offset


@lazy_jit
def compute_envelope(
    offset: Ints, value: Floats, origin: int, width: int, cell_count: int, max_hold: int
) -> Floats:
    """Return the minimum (row 0) and maximum (row 1) of each cell of `width` from `origin`.

    An empty cell repeats the previous sample, if the next one is at most `max_hold` after that.
    """
    envelope = np.empty((2, cell_count))
    index = np.searchsorted(offset, origin)
    for cell in range(cell_count):
        cell_end = origin + (cell + 1) * width
        low = high = np.nan
        if index < len(offset) and offset[index] < cell_end:
            low = high = value[index]
            while index < len(offset) and offset[index] < cell_end:
                low, high = min(low, value[index]), max(high, value[index])
                index += 1
        elif 0 < index < len(offset) and offset[index] - offset[index - 1] <= max_hold:
            low = high = value[index - 1]
        envelope[0, cell], envelope[1, cell] = low, high
    return envelope


@lazy_jit
def compute_spikes(envelope: Floats) -> Floats:
    """Return how far each minimum is below, and each maximum above, the median of five cells.

    A step or a slope gives zero. A neighbour with no data counts as equal to the cell itself.
    """
    spikes = np.empty_like(envelope)
    padded = np.full(envelope.shape[1] + 4, np.nan)
    for row in range(2):
        for cell in range(envelope.shape[1]):
            padded[cell + 2] = envelope[row, cell] * (2 * row - 1)
        for cell in range(envelope.shape[1]):
            own = padded[cell + 2]
            a = own if np.isnan(padded[cell]) else padded[cell]
            b = own if np.isnan(padded[cell + 1]) else padded[cell + 1]
            c = own if np.isnan(padded[cell + 3]) else padded[cell + 3]
            d = own if np.isnan(padded[cell + 4]) else padded[cell + 4]
            # If `own` is above the median of five, that median is the second largest neighbour.
            excess = own - max(max(min(a, b), min(c, d)), min(max(a, b), max(c, d)))
            spikes[row, cell] = 0.0 if excess < 0 else excess
    return spikes


@lazy_jit
def compute_concordance(cells: Floats, pattern: Floats, is_centered: bool) -> Floats:
    """Return 2 Σqx / (Σq² + Σx²) for `pattern` q at each position in `cells` x.

    Both have two rows. Cells that `pattern` lacks are ignored. Those that `cells` lacks count as
    zero, so missing data lowers the result. If `is_centered`, q and x each have their mean removed.
    """
    position_count = cells.shape[1] - pattern.shape[1] + 1
    result = np.empty(position_count)
    present = np.flatnonzero(~np.isnan(pattern[0]))
    pattern = pattern - (np.nanmean(pattern) if is_centered else 0.0)
    pattern_energy = np.nansum(pattern * pattern)
    span = _BLOCK_LENGTH + pattern.shape[1]
    low, high, mask = np.empty(span), np.empty(span), np.empty(span)
    mean, count = np.empty(_BLOCK_LENGTH), np.empty(_BLOCK_LENGTH)
    product, energy = np.empty(_BLOCK_LENGTH), np.empty(_BLOCK_LENGTH)
    for first in range(0, position_count, _BLOCK_LENGTH):
        length = min(_BLOCK_LENGTH, position_count - first)
        block_low, block_high = cells[0, first:], cells[1, first:]
        for index in range(length + pattern.shape[1] - 1):
            has_data = not np.isnan(block_low[index])
            low[index] = block_low[index] if has_data else 0.0
            high[index] = block_high[index] if has_data else 0.0
            mask[index] = 1.0 if has_data else 0.0
        mean[:], count[:], product[:], energy[:] = 0.0, 0.0, 0.0, 0.0
        if is_centered:
            for cell in present:
                lows, highs, masks = low[cell:], high[cell:], mask[cell:]
                for index in range(length):
                    mean[index] += lows[index] + highs[index]
                    count[index] += masks[index]
            for index in range(length):
                mean[index] /= 2 * max(count[index], 1.0)
        for cell in present:
            lows, highs, masks = low[cell:], high[cell:], mask[cell:]
            pattern_low, pattern_high = pattern[0, cell], pattern[1, cell]
            for index in range(length):
                shift = mean[index] * masks[index]
                x_low, x_high = lows[index] - shift, highs[index] - shift
                product[index] += pattern_low * x_low + pattern_high * x_high
                energy[index] += x_low * x_low + x_high * x_high
        scores = result[first:]
        for index in range(length):
            total = pattern_energy + energy[index]
            scores[index] = 2 * product[index] / total if total > 0 else 0.0
    return result
