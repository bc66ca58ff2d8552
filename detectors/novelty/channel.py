"""Scores one channel: the 4-norm of its signals, each normalised by its own past block peaks."""

import math
from typing import Any

import numpy as np

from midwatch.detectors.common.jit import compile_kernel
from midwatch.detectors.novelty import (
    bands,
    blocks,
    command_effects,
    counters,
    cycles,
    exemplars,
    scales,
    signals,
)
from midwatch.detectors.novelty.explain import classify_change
from midwatch.detectors.novelty.parameters import (
    EVENT,
    PERIOD,
    POINT,
    SIGNAL_COUNT,
    STILLNESS,
    WINDOW,
    WINDOW_COUNT,
    Parameters,
)
from midwatch.detectors.protocol import ChangeType, ChannelKind

WARMUP_SAMPLES = 128
WARMUP_DURATION = 100 * 60 * 10**9  # One low orbit, so that the first eclipse is no fault.
HALF_TRUST_AGE = 12 * 3600 * 10**9
# An alarm that lasts for both of these ends its block early. After two such blocks its peak counts
# as repeated, and only a larger one alarms.
MIN_ALARM_SAMPLES = 32
MIN_ALARM_DURATION = 90 * 60 * 10**9
INSERTIONS_PER_BLOCK = 4
ALARM_PENALTY = 0.95  # Replaces `exemplar_penalty` for a window that alarmed.
# A score decays per row, so that the parts of one problem, on one channel or several, overlap.
SCORE_DECAY = 7 / 8
MAX_HELD_SCORE = 1.5  # In alarm levels.
# The minimum units of the dimensionless signals, from `STILLNESS` on.
DIMENSIONLESS_FLOORS = (7.0, 0.1, 0.02)
MAX_UNCHANGED_SAMPLES = 1024  # A channel that usually rests for this long is never stuck.
IDLE_FACTOR = 0.3  # For stillness at an end of the range, where an idle channel rests.
IDLE_MARGIN = 0.02  # Of the amplitude.
_COUNTER_RATE_FLOOR = 0.5  # Of the highest expected rate: timestamp jitter changes it that much.
_EXCURSION_PEAK_CAP = 1.5  # So that an excursion alarms again when it recurs days later.
_MAX_UNREAD_STEPS = 32  # A channel that is sent on change is still read this often.
_MAX_LEVEL = 1e17  # Its square must fit in float32.
_MAX_SCORE = 1e6
_MIN_CLASSIFIED_SCORE = 0.2

CHANNEL = np.dtype(
    [
        ("clock", blocks.CLOCK),
        ("band", bands.BAND),
        ("windows", signals.WINDOWS),
        ("cycle", cycles.CYCLE),
        ("offsets", np.float32, (SIGNAL_COUNT,)),
        ("gains", np.float32, (SIGNAL_COUNT,)),
        ("peaks", np.float32, (SIGNAL_COUNT,)),  # In the current block.
        ("first_values", np.float64, (3,)),
        ("origin", np.float64),  # Features are float32, so levels are relative to this.
        ("trust", np.float64),  # Multiplies the score: 0 during the warm-up, at most 1.
        ("score", np.float64),
        ("score_peak", np.float64),  # In the current block.
        ("mean_peak", np.float64),
        ("first_value_count", np.int64),
        ("unchanged_samples", np.int64),
        ("insertion_interval", np.int64),
        ("samples_since_insertion", np.int64),
        ("alarm_start", np.int64),
        ("alarm_samples", np.int64),  # Since the first alarm in this block.
        ("change", np.int8),
        ("previous_block_alarmed", np.bool_),
        ("has_excursion", np.bool_),  # In this block, it alarmed well outside its range.
        ("is_continuous", np.bool_),
    ],
    align=True,
)


@compile_kernel(cache=True, error_model="numpy")
def score_channel(
    rows: tuple[Any, ...],
    span: tuple[int, Any, Any],
    layout: tuple[int, int],
    state: tuple[Any, ...],
    source: Any,
    parameters: Parameters,
    outputs: tuple[Any, ...],
) -> None:
    """Score a column's rows from `start` to `stop`, which lie in one block of the `source`."""
    times, values, fresh, after_gap, causes = rows
    (column, start, stop), (step, kind) = span, layout
    out_score, out_low, out_high, out_change = outputs
    channel, counter, effects = state[0][column], state[1][column], state[2][column]
    # A tuple of records, since Numba would count references to an array for every sample.
    by_size, own_scales = state[3][column], state[4][column]
    own_exemplars = (by_size[0], by_size[1], by_size[2], by_size[3])
    clock, band, windows = channel.clock, channel.band, channel.windows
    index = np.uint64(column)  # Unsigned indices need no test for a negative value.
    for row in range(np.uint64(start), np.uint64(stop)):
        time, value = times[row], values[row, index]
        if after_gap[row] or not math.isfinite(value):
            channel.is_continuous, channel.score = False, 0.0
        if not math.isfinite(value):
            continue
        if causes[row] and kind != ChannelKind.STATE and channel.score < source.alarm_level / 2:
            command_effects.start_tracking(effects, causes[row])
        channel.score = min(channel.score, MAX_HELD_SCORE * source.alarm_level) * SCORE_DECAY
        is_due = kind == ChannelKind.STATE or time - clock.time >= _MAX_UNREAD_STEPS * step
        if fresh[row, index] or is_due:
            is_break, channel.is_continuous = not channel.is_continuous, True
            if is_break:
                _restart_signals(channel)
            if kind == ChannelKind.NUMBER:
                was_counter = counter.is_counter
                rate = counters.update_counter(counter, time, value, step, is_break)
                if counter.is_counter != was_counter:
                    _reset_model(channel, own_exemplars, own_scales)
                value = rate if counter.is_counter else value
            is_rate = counter.is_counter or kind == ChannelKind.COUNTER
            if channel.first_value_count < 3:
                _record_first_value(channel, value)
            else:
                if _is_block_due(channel, time, is_break):
                    _finish_block(channel, own_scales, kind, is_rate, parameters)
                blocks.count_row(clock, time, is_break, step)
                # An effect that a command explains must not become normal without the command.
                learn = not (effects.cause and effects.expected_size)
                level = min(max(value - channel.origin, -_MAX_LEVEL), _MAX_LEVEL)
                if math.isnan(value):  # A counter decreased, and has no rate.
                    level = windows.recent[0]
                _measure_signals(channel, own_exemplars, level, kind, learn, parameters)
                if counter.is_counter:
                    windows.signals[EVENT] = counter.has_restarted
                _update_score(channel, effects, source, time, kind, is_rate, learn)
        out_score[row, index], out_change[row, index] = channel.score, channel.change
        low, high = channel.origin + band.low, channel.origin + band.high
        if counter.is_counter:
            low = counter.previous_value + low * counter.elapsed_steps
            high = counter.previous_value + high * counter.elapsed_steps
        out_low[row, index], out_high[row, index] = low, high


@compile_kernel(cache=True)
def _restart_signals(channel: Any) -> None:
    signals.restart_windows(channel.windows)
    cycles.restart_cycle(channel.cycle)


@compile_kernel(cache=True)
def _record_first_value(channel: Any, value: float) -> None:
    """Set the origin to the median of the first three values, since one may be corrupt."""
    if math.isfinite(value):
        first = channel.first_values
        first[channel.first_value_count] = value
        channel.first_value_count += 1
        channel.origin = signals.get_median(first[0], first[1], first[2])
        channel.peaks[:] = signals.UNMEASURED
        _restart_signals(channel)


@compile_kernel(cache=True)
def _reset_model(channel: Any, own_exemplars: Any, own_scales: Any) -> None:
    clock, band, cycle = channel.clock, channel.band, channel.cycle
    clock.block_index = clock.block_rows = clock.block_duration = clock.total_rows = clock.age = 0
    band.quantum_blocks = band.excursion_samples = cycle.sample_count = cycle.cycle_count = 0
    channel.first_value_count = channel.alarm_samples = channel.insertion_interval = 0
    channel.mean_peak = channel.trust = channel.score = band.quantum = cycle.period = 0.0
    channel.gains[:] = 0.0
    for size_exemplars in own_exemplars:
        size_exemplars.count = 0
    for scale in own_scales:
        scale.block_count = 0
        scale.recent_peaks[:] = 0.0


@compile_kernel(cache=True, forceinline=True)
def _is_block_due(channel: Any, time: int, is_break: bool) -> bool:
    """An alarm postpones the end of a block, so that a brief fault has its peak in only one."""
    if not channel.alarm_samples:
        return blocks.is_block_complete(channel.clock, time, is_break)
    is_long = abs(time - channel.alarm_start) >= MIN_ALARM_DURATION
    return bool(is_long and (is_break or channel.alarm_samples >= MIN_ALARM_SAMPLES))


@compile_kernel(cache=True, error_model="numpy")
def _finish_block(
    channel: Any, own_scales: Any, kind: int, is_rate: bool, parameters: Parameters
) -> None:
    """Learn from the block's peaks, and set the offsets and gains for the next block."""
    clock, band, alarmed = channel.clock, channel.band, channel.alarm_samples > 0
    if not alarmed:
        channel.insertion_interval = clock.block_rows // INSERTIONS_PER_BLOCK
    length = blocks.start_block(clock)
    rate = blocks.get_update_rate(parameters.mean_decay, length, clock.block_index)
    bands.learn_block(band, clock.block_index, rate, channel.previous_block_alarmed or not alarmed)
    channel.previous_block_alarmed, channel.alarm_samples = alarmed, 0
    has_excursion, channel.has_excursion = channel.has_excursion, False
    if clock.total_rows >= WARMUP_SAMPLES and clock.age >= WARMUP_DURATION:
        warmup_factor = max(
            parameters.half_trust_samples / clock.total_rows, HALF_TRUST_AGE / clock.age
        )
        peak = min(channel.score_peak * (1 + parameters.channel_factor * channel.mean_peak), 1.0)
        channel.mean_peak += 0.0 if has_excursion else (peak - channel.mean_peak) * rate
        channel.trust = 1 / (
            (1 + warmup_factor) * (1 + parameters.channel_factor * channel.mean_peak)
        )
    channel.score_peak = 0.0
    rounding = 1e-13 * abs(channel.origin) + 1e-15
    unit_floor = parameters.extent_factor * bands.get_extent(band) + rounding
    if is_rate:
        unit_floor += _COUNTER_RATE_FLOOR * max(channel.origin + band.high, 0.0)
    # Longer windows have not seen all of a new level yet, and must not report it again.
    has_new_level = alarmed and band.excursion_samples != 0
    has_new_state = alarmed and kind == ChannelKind.STATE and channel.windows.signals[EVENT] > 0
    is_isolated = channel.peaks[WINDOW] < channel.peaks[POINT] / 2
    max_distance = max(channel.peaks[POINT], channel.peaks[WINDOW], channel.peaks[WINDOW + 1])
    for signal in range(SIGNAL_COUNT):
        scale, peak = own_scales[signal], channel.peaks[signal]
        floor = unit_floor if signal < STILLNESS else DIMENSIONLESS_FLOORS[signal - STILLNESS]
        # Period errors and restarts are at most 1, so they cannot hide a larger one.
        is_bounded = signal == PERIOD or (signal == EVENT and is_rate)
        if peak >= 0:
            is_glitch = signal < WINDOW and is_isolated
            cap = parameters.glitch_peak_cap if is_glitch else parameters.peak_cap
            cap = _EXCURSION_PEAK_CAP if has_excursion else cap
            cap = cap if channel.trust and not is_bounded else np.inf
            scales.learn_peak(scale, peak, length, floor, cap, parameters)
        if has_new_level and (signal == POINT or WINDOW <= signal < WINDOW + WINDOW_COUNT):
            scales.mark_repeated(scale, max_distance)
        if has_new_state and signal == EVENT:
            scales.mark_repeated(scale, peak)
        offset, gain = scales.get_offset_and_gain(scale, length, floor, parameters)
        # A mode may stay for any time. Only a state that always changes quickly can be stuck.
        is_mode = kind == ChannelKind.STATE and scale.mean_peak > floor / 2
        if signal == STILLNESS and (is_mode or not band.quantum_blocks):
            gain = 0.0
        channel.offsets[signal], channel.gains[signal] = offset, gain * parameters.weights[signal]
        channel.peaks[signal] = signals.UNMEASURED


@compile_kernel(cache=True, forceinline=True)
def _measure_signals(
    channel: Any, own_exemplars: Any, level: float, kind: int, learn: bool, parameters: Parameters
) -> None:
    clock, band, windows = channel.clock, channel.band, channel.windows
    channel.samples_since_insertion += 1
    if channel.samples_since_insertion >= max(channel.insertion_interval, 2):
        channel.samples_since_insertion = 0
        has_alarmed = channel.alarm_samples > 0 or channel.previous_block_alarmed
        penalty = ALARM_PENALTY if has_alarmed else parameters.exemplar_penalty
        for index in range(1 + WINDOW_COUNT):
            exemplars.insert_candidate(own_exemplars[index], clock.block_index, penalty)
    difference = abs(level - windows.recent[0]) if clock.total_rows > 1 else 0.0
    is_unchanged = level == windows.recent[0]
    channel.unchanged_samples = channel.unchanged_samples + 1 if is_unchanged else 0
    stillness = math.sqrt(min(channel.unchanged_samples, MAX_UNCHANGED_SAMPLES))
    if kind == ChannelKind.STATE:
        signals.measure_state(windows, own_exemplars, level, clock.block_index)
        bands.add_sample(band, 0.0, difference, clock.block_rows == 1)
    else:
        in_alarm = channel.alarm_samples > 0
        if channel.trust and bands.track_excursion(band, level, windows.recent[0], in_alarm):
            _restart_signals(channel)
            channel.score = 0.0
        signals.measure_number(windows, own_exemplars, level, clock.block_index, learn)
        bands.add_sample(band, level, difference, clock.block_rows == 1)
        windows.signals[PERIOD] = cycles.measure_period_error(channel.cycle, windows.filtered)
        if bands.get_distance_outside(band, level) >= -IDLE_MARGIN * band.amplitude:
            stillness *= IDLE_FACTOR
    windows.signals[STILLNESS] = stillness


@compile_kernel(cache=True, forceinline=True)
def _update_score(
    channel: Any, effects: Any, source: Any, time: int, kind: int, is_rate: bool, learn: bool
) -> None:
    band, windows, total = channel.band, channel.windows, 0.0
    is_raised = False  # For most samples, no signal exceeds its offset.
    for signal in range(SIGNAL_COUNT):
        is_raised |= windows.signals[signal] > channel.offsets[signal]
    if learn:
        for signal in range(SIGNAL_COUNT):
            channel.peaks[signal] = max(channel.peaks[signal], windows.signals[signal])
    for signal in range(SIGNAL_COUNT if is_raised else 0):
        measured = windows.signals[signal]
        is_muted = signal < WINDOW and band.muted_samples > 0
        if measured > channel.offsets[signal] and channel.trust and not is_muted:
            part = (measured - channel.offsets[signal]) * channel.gains[signal]
            part = min(part / source.routine_levels[signal], _MAX_SCORE)
            total += (part * part) * (part * part)
            if learn:
                source.signal_peaks[signal] = max(source.signal_peaks[signal], part)
    score = math.sqrt(math.sqrt(total)) * channel.trust if total else 0.0
    if effects.cause:
        level = windows.recent[0]
        size = max(bands.get_distance_outside(band, level), abs(level - windows.recent[1]))
        is_notable = score > source.alarm_level / 2
        if command_effects.is_expected_effect(effects, max(size, band.amplitude), is_notable):
            score = 0.0
    if score > max(channel.score, _MIN_CLASSIFIED_SCORE):
        if kind == ChannelKind.STATE:
            is_stuck = windows.signals[EVENT] * channel.gains[EVENT] * channel.trust < score / 2
            channel.change = ChangeType.STUCK.value if is_stuck else ChangeType.NEW_STATE.value
        else:
            channel.change = classify_change(channel, source, is_rate)
    channel.score, channel.score_peak = max(channel.score, score), max(channel.score_peak, score)
    if score > source.alarm_level and abs(band.excursion_samples) >= bands.MIN_EXCURSION_SAMPLES:
        channel.has_excursion = source.has_excursion = True
    if score > source.alarm_level and not channel.alarm_samples:
        channel.alarm_start = time
    channel.alarm_samples += channel.alarm_samples > 0 or score > source.alarm_level
