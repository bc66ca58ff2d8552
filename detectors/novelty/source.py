"""Combines channel scores into the source's score, and learns what is routine for the source.

The total joins the top channel with the next five, so one large fault is enough, and so are
several mild ones at once. Each term is divided by a level that grows with its mean block peak.

Each signal also has a routine level, shared by all channels, which divides it. The level rises
after every block in which that signal came near an alarm, and falls over years. A source that has
produced many glitches therefore stops reporting them, on any channel and after any pause, while
the first glitch on a source without them is reported.
"""

import math
from typing import Any

import numpy as np

from midwatch.detectors.common.jit import compile_kernel
from midwatch.detectors.novelty import blocks
from midwatch.detectors.novelty.channel import score_channel
from midwatch.detectors.novelty.parameters import SIGNAL_COUNT, WINDOW, Parameters
from midwatch.detectors.protocol import Bools, ChannelKind, Floats

AGREEING_CHANNELS = 5
ROUTINE_DECAY = 1e-4  # Per full block: a half-life of five years.
GLITCH_ALARM_DECAY = 0.01  # Per full block: the count covers about a month.
LEADING_FRACTION = 0.5  # A signal leads a block if its peak is this fraction of the highest.
# A large sustained change or an excursion is never routine: it raises no level.
MAX_ROUTINE_TOTAL = 3.0
MAX_SUSTAINED_ROUTINE_LEVEL = 6.0
MAX_LEARNED_PEAK = 1.0  # Limits the effect of faults on the mean peaks.
# Beyond this many channels, five that agree are increasingly a coincidence.
REFERENCE_WIDTH = 20
WIDTH_EXPONENT = 0.25

SOURCE = np.dtype(
    [
        ("clock", blocks.CLOCK),
        ("routine_levels", np.float64, (SIGNAL_COUNT,)),
        ("signal_peaks", np.float64, (SIGNAL_COUNT,)),  # In the current block, over all channels.
        ("alarm_level", np.float64),  # The channel score that alone gives a total of 1.
        ("glitch_alarms", np.float64),  # A decaying count of blocks.
        ("total_peak", np.float64),
        ("lead_peak", np.float64),
        ("agreement_peak", np.float64),
        ("mean_lead_peak", np.float64),
        ("mean_agreement_peak", np.float64),
        ("has_excursion", np.bool_),  # In this block, a channel alarmed well outside its range.
    ],
    align=True,
)


@compile_kernel(cache=True, nogil=True, error_model="numpy")
def score_source(
    rows: tuple[Any, ...],
    layout: tuple[int, Any, Bools],
    sources: Any,
    state: tuple[Any, ...],
    parameters: Parameters,
    outputs: tuple[Any, ...],
) -> Floats:
    """Fill the per-channel `outputs` a block at a time, and return each row's total."""
    times, after_gap = rows[0], rows[3]
    step, kinds, monitored = layout
    source, total = sources[0], np.empty(len(times))
    start = np.int64(0)  # A literal would compile `score_channel` three times.
    while start < len(times):
        if blocks.is_block_complete(source.clock, times[start], after_gap[start]):
            _finish_block(source, parameters)
        stop = start
        while stop < len(times) and (
            stop == start
            or not blocks.is_block_complete(source.clock, times[stop], after_gap[stop])
        ):
            blocks.count_row(source.clock, times[stop], after_gap[stop], step)
            stop += 1
        for column in range(len(kinds)):
            if monitored[column] and kinds[column] != ChannelKind.COMMAND:
                span, column_layout = (column, start, stop), (step, kinds[column])
                score_channel(rows, span, column_layout, state, source, parameters, outputs)
        _combine_channels(source, outputs[0][start:stop], parameters, total[start:stop])
        start = stop
    return total


@compile_kernel(cache=True, error_model="numpy")
def _finish_block(source: Any, parameters: Parameters) -> None:
    length = blocks.start_block(source.clock)
    rate = blocks.get_update_rate(parameters.mean_decay, length, source.clock.block_index)
    if source.has_excursion:  # A fault says nothing about the nominal peaks.
        rate = 0.0
    lead_peak = min(source.lead_peak, MAX_LEARNED_PEAK)
    agreement_peak = min(source.agreement_peak, MAX_LEARNED_PEAK)
    source.mean_lead_peak += (lead_peak - source.mean_lead_peak) * rate
    source.mean_agreement_peak += (agreement_peak - source.mean_agreement_peak) * rate
    source.alarm_level = 1 + parameters.lead_factor * source.mean_lead_peak
    source.lead_peak = source.agreement_peak = 0.0
    _update_routine_levels(source, length, parameters)


@compile_kernel(cache=True, error_model="numpy")
def _update_routine_levels(source: Any, length: float, parameters: Parameters) -> None:
    """Raise the levels of the signals that led the block's total to or near an alarm."""
    max_peak = max_sustained_peak = 0.0
    for signal in range(SIGNAL_COUNT):
        max_peak = max(max_peak, source.signal_peaks[signal])
        if signal >= WINDOW:
            max_sustained_peak = max(max_sustained_peak, source.signal_peaks[signal])
    min_leading_peak = LEADING_FRACTION * max_peak
    # The edges of a sustained fault also move the raw signals, and are no glitches.
    is_isolated = max_sustained_peak < min_leading_peak
    is_near_alarm = source.total_peak > parameters.routine_margin
    is_mild = source.total_peak < MAX_ROUTINE_TOTAL and not source.has_excursion
    # Glitches that keep alarming are learned faster than an occasional one.
    is_glitch_alarm = is_isolated and source.total_peak > 1
    source.glitch_alarms *= math.exp(-GLITCH_ALARM_DECAY * length)
    glitch_step = parameters.glitch_step * (1 + is_glitch_alarm * source.glitch_alarms)
    source.glitch_alarms += is_glitch_alarm
    for signal in range(SIGNAL_COUNT):
        is_raw = signal < WINDOW
        change = -ROUTINE_DECAY * length
        if is_near_alarm and source.signal_peaks[signal] >= min_leading_peak:
            if is_raw and is_isolated:
                change += glitch_step
            elif is_mild:
                change += parameters.routine_step
        level = max(source.routine_levels[signal] * math.exp(change), 1.0)
        source.routine_levels[signal] = level if is_raw else min(level, MAX_SUSTAINED_ROUTINE_LEVEL)
        source.signal_peaks[signal] = 0.0
    source.total_peak, source.has_excursion = 0.0, False


@compile_kernel(cache=True, error_model="numpy")
def _combine_channels(source: Any, scores: Any, parameters: Parameters, total: Floats) -> None:
    top = np.empty(AGREEING_CHANNELS + 1)  # In ascending order.
    divisor = 1 + parameters.agreement_factor * source.mean_agreement_peak
    for row in range(len(scores)):
        top[:], active_count = 0.0, 0
        for column in range(scores.shape[1]):
            score = scores[row, column]
            active_count += score > 0
            if score > top[0]:
                rank = 0
                while rank < AGREEING_CHANNELS and top[rank + 1] < score:
                    top[rank] = top[rank + 1]
                    rank += 1
                top[rank] = score
        squares = 0.0
        for rank in range(AGREEING_CHANNELS):
            squares += top[rank] ** 2
        lead, agreement = top[AGREEING_CHANNELS], math.sqrt(squares)
        source.lead_peak = max(source.lead_peak, lead)
        source.agreement_peak = max(source.agreement_peak, agreement)
        agreement *= parameters.agreement_weight / divisor
        if active_count > REFERENCE_WIDTH:
            agreement /= (active_count / REFERENCE_WIDTH) ** WIDTH_EXPONENT
        total[row] = math.sqrt((lead / source.alarm_level) ** 2 + agreement**2)
        source.total_peak = max(source.total_peak, total[row])
