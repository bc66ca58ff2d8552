"""Evaluates limit rules sample by sample, and emits events for `LimitCheck` to report.

Durations are measured in *elapsed time*. That is contact time, which excludes loss of signal,
except for a source whose channels are all sent on change: its silence means that nothing changed.

A rule's *duration* grows while the rule is violated and shrinks while it is not, between zero and
its persistence. So noise does not restart it, and isolated violations do not accumulate.

What depends on time alone (a forward-filled value, a changed mode, a channel that stopped) runs at
a channel's *deadline*, before the first sample that is later. So block size does not matter.
"""

from typing import Any, NamedTuple

import numpy as np
from numba.extending import register_jitable
from numpy.typing import NDArray

from midwatch.detectors.common.jit import compile_kernel
from midwatch.detectors.protocol import Floats, Ints
from midwatch.engine.checks.categories import NO_LABEL, NUMERIC_COLUMN
from midwatch.engine.checks.limit_rules import ALARM_STATES, DELTA, DISABLED, RATE, VALUE
from midwatch.engine.episodes.state_machine import STABLE_DURATION, get_return_delay
from midwatch.engine.telemetry.encoded_batch import INFINITE, Records
from midwatch.engine.telemetry.samples import ON_CHANGE, STALE, Codes
from midwatch.engine.times import DAY, FOREVER, MINUTE, NEVER, SECOND

# Event kinds. HIGH and LOW are also the sides of a range; a violated state rule has the side HIGH.
NORMAL, HIGH, LOW, NO_VALUE, RECOVERED, NO_DATA = range(6)
NO_VARIANT = -1

_OBSERVED_GAP_COUNT = 3  # An interval of more typical gaps than this was not observed.
_NO_DATA_GAP_COUNT = 5  # Typical gaps without a sample before an episode can close for that.
_MAX_GAP = 400 * DAY  # Keeps multiples of a gap within 64 bits.
# One NaN or one invalid sample is common and harmless, so it raises nothing.
_NO_VALUE_MIN_DURATION = MINUTE
_NO_VALUE_MIN_SAMPLES = 2
# A channel that never repeats a value is sent on change if a third of its gaps are irregular, and
# is periodic after this many gaps otherwise. Until then, its last value counts after a timeout.
_ON_CHANGE_MIN_GAPS = 3
_PERIODIC_MIN_GAPS = 10
_UNDETERMINED_TIMEOUT = 5 * MINUTE
_PERIODIC, _UNDETERMINED, _SENT_ON_CHANGE = range(3)
# The quiet durations at which the registry's decision can change.
_QUIET_CHECKPOINTS = np.unique([*map(get_return_delay, range(100)), STABLE_DURATION])
MAX_EVENTS_PER_STEP = 8

# The helpers allocate nothing, so `_nrt=False` omits reference counting of their array arguments.
# A call that is not inlined copies all of `KernelState`, which makes a violation four times slower.
_inline_helper = register_jitable(_nrt=False, forceinline=True)


SOURCE_DTYPE = np.dtype(
    [
        ("clock", np.int64),
        ("contact_time", np.int64),
        ("elapsed", np.int64),
        ("earliest_deadline", np.int64),  # A lower bound.
        ("has_periodic_channel", np.bool_),
        ("has_on_change_channel", np.bool_),
    ],
    align=True,
)
CHANNEL_DTYPE = np.dtype(
    [
        ("column", np.int64),  # This and the next two describe the newest sample.
        ("time", np.int64),
        ("value", np.float64),
        ("last_seen", np.int64),  # Elapsed time.
        ("advanced_to", np.int64),  # The elapsed time up to which durations are accumulated.
        ("delta", np.float64),  # NaN if unknown.
        ("rate", np.float64),
        ("last_gap", np.int64),
        ("previous_gap", np.int64),
        ("typical_gap", np.int64),  # The median of the last three.
        ("gap_count", np.int64),
        ("irregular_gap_count", np.int64),
        ("digest", np.int64),  # Of the rules that this state was computed with.
        ("variant", np.int64),  # At the last evaluation.
        ("current_variant", np.int64),  # At the source clock.
        ("reevaluate_at", np.int64),  # Elapsed time.
        ("quiet_duration", np.int64),  # Observed time since the first normal sample.
        ("return_gap", np.int64),  # Observed time from the last violation to that sample.
        ("unusable_since", np.int64),  # Timestamp.
        ("unusable_duration", np.int64),
        ("unusable_count", np.int64),  # Consecutive samples without a usable value.
        ("has_value", np.bool_),  # False before the first sample, and after a stale notice.
        ("has_number", np.bool_),  # Whether any sample was numeric.
        ("has_repeated", np.bool_),
        ("flagged_on_change", np.bool_),
        ("has_episode", np.bool_),
        ("in_alarm", np.bool_),  # Whether there was a violation event since the last normal one.
        ("is_normal", np.bool_),  # Whether the value is usable and violates no rule.
        ("is_idle", np.bool_),  # Whether a normal sample would change nothing but the above.
    ],
    align=True,
)
SLOT_DTYPE = np.dtype(
    [
        ("owner", np.int64),  # With `key`, an entry of `LimitRules.slot_keys`.
        ("key", np.int64),
        ("duration", np.int64),
        ("sample_count", np.int64),  # Consecutive violations.
        ("since", np.int64),  # The timestamp at which `duration` left zero.
        ("side", np.int64),  # NORMAL, HIGH or LOW.
        ("is_active", np.bool_),  # Whether persistence and `min_violations` are satisfied.
    ],
    align=True,
)
EVENT_DTYPE = np.dtype(
    [
        ("owner", np.int64),
        ("kind", np.int64),
        ("rule", np.int64),
        ("time", np.int64),
        ("since", np.int64),  # For NORMAL, the quiet duration.
        ("column", np.int64),
        ("state", np.float64),  # For a state rule, `value`. Different states are reported apart.
        ("value", np.float64),  # As received: a number or a category code.
        ("quantity", np.float64),  # What was compared with the bounds.
        ("magnitude", np.float64),
    ]
)


class KernelState(NamedTuple):
    """Everything that the kernel reads or writes, apart from the samples."""

    source: Records
    channels: Records  # By owner column.
    deadlines: Ints  # By owner column.
    slots: Records
    columns: Records  # This and the next two are those of `LimitRules`.
    rules: Records
    states: Records
    category_offsets: Ints
    categories: Records
    group_within: int
    events: Records
    event_count: Ints  # One element.


@compile_kernel(cache=True)
def process_samples(
    state: KernelState,
    column: Codes,
    time: Ints,
    value: Floats,
    flags: NDArray[np.uint8],
    clock: Ints,
    contact_time: Ints,
    variant: Ints,
    changes: Ints,
    start: int,
) -> int:
    """Process samples from `start` on. Return the next index, which is early if `events` is full.

    `variant` is empty if no column has a selector. `changes` has rows of (sample index, owner,
    variant), sorted by sample index.
    """
    source, channels, columns, rules = state.source[0], state.channels, state.columns, state.rules
    change_index, is_silent = 0, np.bool_(False)  # A literal would compile a second version.
    while change_index < len(changes) and changes[change_index, 0] < start:
        change_index += 1
    for index in range(start, len(time)):
        if clock[index] != source.clock or contact_time[index] != source.contact_time:
            elapsed = source.elapsed
            if source.clock != NEVER:
                step = contact_time[index] - source.contact_time
                elapsed += max(clock[index] - source.clock if _counts_silence(source) else step, 0)
            until = max(elapsed, source.elapsed + 1)
            if source.earliest_deadline < until and not run_deadlines(state, until, is_silent):
                return index
            source.clock, source.contact_time = clock[index], contact_time[index]
            source.elapsed = elapsed
        config = columns[column[index]]
        channel, sample = channels[config.owner], value[index]
        sample_variant = variant[index] if len(variant) else 0
        # The common case needs no function call that takes arrays.
        is_quiet = time[index] >= channel.time and flags[index] & (STALE | INFINITE) == 0
        if is_quiet and config.slot_count:
            rule = rules[config.first_rule + sample_variant * config.slot_count]
            is_quiet = (
                channel.is_idle
                and config.has_only_value_rules
                and rule.inner_low < sample < rule.inner_high
                and channel.column == column[index]
                and channel.variant == channel.current_variant == sample_variant
                and state.category_offsets[channel.column] == NUMERIC_COLUMN
            )
        if is_quiet:
            _store_sample(source, channel, config, column[index], time[index], sample, flags[index])
        elif config.slot_count:
            if state.event_count[0] + MAX_EVENTS_PER_STEP > len(state.events):
                return index
            _process_sample(state, column[index], time[index], sample, flags[index], sample_variant)
        while change_index < len(changes) and changes[change_index, 0] == index:
            _change_variant(state, changes[change_index, 1], changes[change_index, 2])
            change_index += 1
    return len(time)


@compile_kernel(cache=True)
def run_deadlines(state: KernelState, until: int, is_silent: bool | np.bool_) -> bool:
    """Run the deadlines before the elapsed time `until`. Return False if `events` is full.

    If `is_silent`, `until` is extrapolated from the wall clock. That shows no channel to have
    stopped, and counts as observed only for a source that sends on change.
    """
    source, deadlines = state.source[0], state.deadlines
    for owner in range(len(deadlines)):
        while deadlines[owner] < until:
            if state.event_count[0] + MAX_EVENTS_PER_STEP > len(state.events):
                return False
            channel = state.channels[owner]
            if is_silent and not (_counts_silence(source) and channel.has_value):
                if channel.reevaluate_at >= until:
                    break
                _run_deadline(state, owner, source.elapsed, True)
            else:
                now = max(deadlines[owner], source.elapsed)
                _run_deadline(state, owner, now, channel.reevaluate_at <= now)
    source.earliest_deadline = deadlines.min()
    return True


@compile_kernel(cache=True)
def reevaluate_channels(state: KernelState, owners: Ints) -> bool:
    """Evaluate the newest values under `current_variant` now. `events` must fit them all."""
    for owner in owners:
        channel = state.channels[owner]
        channel.variant = channel.current_variant
        _run_deadline(state, owner, state.source[0].elapsed, True)
    return True


@compile_kernel(cache=True)
def check_isolated_samples(
    state: KernelState,
    column: Codes,
    time: Ints,
    value: Floats,
    flags: NDArray[np.uint8],
    variant: Ints,
) -> None:
    """Emit an event for each sample that is a violation by itself. `events` must fit them all."""
    for index in range(len(time)):
        sample = _restore_infinity(value[index], flags[index])
        sample_variant = variant[index] if len(variant) else 0
        _check_isolated(state, column[index], time[index], sample, sample_variant)


@_inline_helper
def _process_sample(
    state: KernelState, column: int, time: int, value: float, flags: int, variant: int
) -> None:
    source, config = state.source[0], state.columns[column]
    owner, value = config.owner, _restore_infinity(value, flags)
    channel = state.channels[owner]
    if time < channel.time:
        # A late sample is checked at its own time, and does not replace the current value.
        if _check_isolated(state, column, time, value, variant):
            channel.has_episode, channel.in_alarm = True, True
            if channel.is_normal:
                _report_normal(state, owner, 0)
    elif flags & STALE:
        if _get_hold_start(channel, config) <= source.elapsed:
            _advance_channel(state, owner, source.elapsed - channel.advanced_to, 0)
        channel.has_value, channel.reevaluate_at = False, FOREVER
    else:
        gap = min(time - channel.time, _MAX_GAP) if channel.time != NEVER else 0
        is_held = _get_hold_start(channel, config) <= source.elapsed
        if is_held or not channel.gap_count:
            observed = source.elapsed - channel.advanced_to if channel.has_value else 0
            is_continuous = is_held or observed == gap
        else:
            is_continuous = channel.has_value and gap <= _OBSERVED_GAP_COUNT * channel.typical_gap
            observed = gap if is_continuous else 0
        _advance_channel(state, owner, observed, gap)
        previous = _decode_value(state, channel.column, channel.value)[0]
        delta = _decode_value(state, column, value)[0] - previous
        channel.delta = delta if is_continuous and np.isfinite(delta) else np.nan
        channel.rate = channel.delta * SECOND / gap if gap else np.nan
        _store_sample(source, channel, config, column, time, value, flags)
        channel.variant, channel.reevaluate_at = variant, FOREVER
        if time >= source.clock or channel.current_variant == NO_VARIANT:
            channel.current_variant = variant
        _evaluate_channel(state, owner, time, True, 0 if is_held else observed)
        if channel.current_variant != variant:
            _change_variant(state, owner, channel.current_variant)
    _schedule_deadline(state, owner)


@_inline_helper
def _store_sample(
    source: Any, channel: Any, config: Any, column: int, time: int, value: float, flags: int
) -> None:
    """Store the newest sample, and update the statistics that show how the channel is sent."""
    if channel.time != NEVER and time > channel.time:
        gap, last, previous = (
            min(time - channel.time, _MAX_GAP),
            channel.last_gap,
            channel.previous_gap,
        )
        if channel.gap_count:
            channel.irregular_gap_count += 4 * abs(gap - last) > last
            channel.typical_gap = max(min(gap, last), min(max(gap, last), previous))
        else:
            channel.typical_gap = gap
        channel.last_gap, channel.previous_gap = gap, last
        channel.gap_count += 1
        # A sender repeats a value after a loss of signal, even if it sends on change.
        if gap <= _OBSERVED_GAP_COUNT * channel.typical_gap and column == channel.column:
            is_nan = value != value and channel.value != channel.value
            channel.has_repeated |= value == channel.value or is_nan
    channel.column, channel.time, channel.value, channel.has_value = column, time, value, True
    channel.last_seen = channel.advanced_to = source.elapsed
    channel.flagged_on_change |= flags & ON_CHANGE != 0
    if not source.has_periodic_channel:
        cadence = _get_cadence(channel, config)
        source.has_periodic_channel = cadence == _PERIODIC
        source.has_on_change_channel |= cadence == _SENT_ON_CHANGE


@_inline_helper
def _counts_silence(source: Any) -> bool:
    return bool(source.has_on_change_channel and not source.has_periodic_channel)


@_inline_helper
def _get_cadence(channel: Any, config: Any) -> int:
    if config.on_change >= 0:
        return _SENT_ON_CHANGE if config.on_change else _PERIODIC
    if channel.flagged_on_change:
        return _SENT_ON_CHANGE
    if channel.has_repeated:
        return _PERIODIC
    if channel.gap_count < _ON_CHANGE_MIN_GAPS:
        return _UNDETERMINED
    if config.is_state or 3 * channel.irregular_gap_count > channel.gap_count:
        return _SENT_ON_CHANGE
    return _PERIODIC if channel.gap_count >= _PERIODIC_MIN_GAPS else _UNDETERMINED


@_inline_helper
def _get_hold_start(channel: Any, config: Any) -> int:
    """Return the elapsed time from which the newest value counts as observed, or FOREVER."""
    cadence = _get_cadence(channel, config)
    if not channel.has_value or cadence == _PERIODIC:
        return FOREVER
    timeout = max(_UNDETERMINED_TIMEOUT, _OBSERVED_GAP_COUNT * channel.typical_gap)
    return int(channel.last_seen + (timeout if cadence == _UNDETERMINED else 0))


@_inline_helper
def _get_no_data_deadline(channel: Any, group_within: int) -> int:
    return int(channel.last_seen + max(group_within, _NO_DATA_GAP_COUNT * channel.typical_gap))


@_inline_helper
def _change_variant(state: KernelState, owner: int, variant: int) -> None:
    """Schedule the newest value for evaluation under `variant`.

    A periodic channel's value was measured in the previous mode, so it is used only if the next
    sample is overdue, and not if the channel has stopped.
    """
    channel, config, now = state.channels[owner], state.columns[owner], state.source[0].elapsed
    channel.current_variant, channel.reevaluate_at = variant, FOREVER
    if channel.has_value and channel.variant != variant:
        if _get_cadence(channel, config) == _SENT_ON_CHANGE:
            channel.reevaluate_at = now
        elif _get_hold_start(channel, config) != FOREVER or now - channel.last_seen <= max(
            _UNDETERMINED_TIMEOUT, _NO_DATA_GAP_COUNT * channel.typical_gap
        ):
            channel.reevaluate_at = max(now, channel.last_seen + channel.typical_gap * 3 // 2)
    _schedule_deadline(state, owner)


@_inline_helper
def _run_deadline(state: KernelState, owner: int, now: int, reevaluate: bool) -> None:
    source, channel, config = state.source[0], state.channels[owner], state.columns[owner]
    hold_start = _get_hold_start(channel, config)
    if hold_start <= now:
        _advance_channel(state, owner, now - channel.advanced_to, 0)
        channel.advanced_to = max(now, channel.advanced_to)
        if now > channel.last_seen and not np.isnan(channel.delta):
            channel.delta = channel.rate = 0.0
    if reevaluate:
        channel.variant, channel.reevaluate_at = channel.current_variant, FOREVER
    if reevaluate or hold_start <= now:
        _evaluate_channel(state, owner, source.clock + now - source.elapsed, False, 0)
    elif hold_start == FOREVER and _get_no_data_deadline(channel, state.group_within) <= now:
        _close_episode(state, owner, NO_DATA if channel.in_alarm else RECOVERED)
    _schedule_deadline(state, owner)
    state.deadlines[owner] = max(state.deadlines[owner], now + 1)


@_inline_helper
def _schedule_deadline(state: KernelState, owner: int) -> None:
    source, channel, config = state.source[0], state.channels[owner], state.columns[owner]
    first_rule = config.first_rule + channel.variant * config.slot_count
    remaining, is_idle = FOREVER, channel.is_normal and not channel.has_episode
    for offset in range(config.slot_count):
        slot, rule = state.slots[config.first_slot + offset], state.rules[first_rule + offset]
        is_idle = is_idle and not slot.duration
        if slot.side and not channel.unusable_count:
            if not slot.is_active and slot.duration < rule.persistence:
                remaining = min(remaining, rule.persistence - slot.duration)
            if (rule.quantity == DELTA or rule.quantity == RATE) and channel.delta != 0:
                remaining = 1
    if channel.unusable_count:
        timeout = _get_no_value_timeout(state.rules[_find_first_rule(state, owner)])
        if channel.unusable_duration < timeout or channel.advanced_to == channel.last_seen:
            remaining = max(timeout - channel.unusable_duration, 1)
    elif channel.is_normal and channel.has_episode:
        remaining = state.group_within - channel.quiet_duration - channel.return_gap
        for checkpoint in _QUIET_CHECKPOINTS:
            if checkpoint > channel.quiet_duration:
                remaining = min(remaining, checkpoint - channel.quiet_duration)
    deadline, hold_start = channel.reevaluate_at, _get_hold_start(channel, config)
    if hold_start == FOREVER:
        if channel.has_episode:
            deadline = min(deadline, _get_no_data_deadline(channel, state.group_within))
    elif remaining != FOREVER:
        deadline = min(deadline, max(hold_start, channel.advanced_to + remaining))
    channel.is_idle = is_idle and deadline == FOREVER
    state.deadlines[owner] = deadline
    source.earliest_deadline = min(source.earliest_deadline, deadline)


@_inline_helper
def _advance_channel(state: KernelState, owner: int, observed: int, gap: int) -> None:
    """Account for `observed` time at the newest value. Durations shrink by up to `gap` instead."""
    channel, config, observed = state.channels[owner], state.columns[owner], max(observed, 0)
    if channel.unusable_count:
        channel.unusable_duration += observed
        return
    first_rule = config.first_rule + channel.variant * config.slot_count
    for offset in range(config.slot_count):
        slot = state.slots[config.first_slot + offset]
        change = observed if slot.side else -max(observed, gap)
        persistence = state.rules[first_rule + offset].persistence
        slot.duration = max(min(slot.duration + change, persistence), 0)
    if channel.is_normal and channel.has_episode and observed:
        is_decisive = channel.quiet_duration < STABLE_DURATION
        channel.quiet_duration += observed
        if is_decisive:
            _emit_event(state, owner, NORMAL).since = channel.quiet_duration
        if channel.quiet_duration + channel.return_gap >= state.group_within:
            _close_episode(state, owner, RECOVERED)


@_inline_helper
def _evaluate_channel(
    state: KernelState, owner: int, time: int, is_new_sample: bool, observed: int
) -> None:
    """Compare the newest value with every rule, and emit the most severe active violation."""
    channel, config = state.channels[owner], state.columns[owner]
    first_rule = config.first_rule + channel.variant * config.slot_count
    number, label = _decode_value(state, channel.column, channel.value)
    channel.has_number |= np.isfinite(number)
    if not _is_usable(state, owner, number, label):
        if not channel.unusable_count:
            channel.unusable_since, channel.unusable_duration = time, 0
        channel.unusable_count += is_new_sample or not channel.unusable_count
        channel.is_normal = False
        rule_index = _find_first_rule(state, owner)
        if channel.unusable_duration >= _get_no_value_timeout(state.rules[rule_index]) and (
            channel.unusable_count >= _NO_VALUE_MIN_SAMPLES or not is_new_sample
        ):
            event = _emit_event(state, owner, NO_VALUE)
            event.rule, event.time, event.since = rule_index, time, channel.unusable_since
            channel.has_episode, channel.in_alarm = True, True
        return
    channel.unusable_count, channel.is_normal, is_reported = 0, True, False
    for offset in range(config.slot_count):
        slot, rule = state.slots[config.first_slot + offset], state.rules[first_rule + offset]
        quantity = number
        if rule.quantity == DELTA or rule.quantity == RATE:
            quantity = channel.delta if rule.quantity == DELTA else channel.rate
        side = _compare_with_rule(state.states, rule, quantity, label)
        if not side and slot.is_active and rule.hysteresis:
            if slot.side == HIGH and quantity > rule.high - rule.hysteresis:
                side = HIGH
            elif slot.side == LOW and quantity < rule.low + rule.hysteresis:
                side = LOW
        if side and not (slot.side or slot.duration or slot.is_active):
            slot.since = time
        slot.side = side
        slot.sample_count = max(slot.sample_count + is_new_sample, 1) if side else 0
        slot.is_active = side != NORMAL and (
            slot.is_active
            or (slot.duration >= rule.persistence and slot.sample_count >= rule.min_violations)
        )
        channel.is_normal = channel.is_normal and not side
        if slot.is_active and not is_reported:
            event = _emit_event(state, owner, side)
            _describe_violation(event, rule, first_rule + offset, quantity, time, slot.since)
            channel.has_episode = channel.in_alarm = is_reported = True
    if channel.is_normal and channel.in_alarm:
        _report_normal(state, owner, observed)


@_inline_helper
def _report_normal(state: KernelState, owner: int, return_gap: int) -> None:
    channel = state.channels[owner]
    channel.in_alarm, channel.quiet_duration, channel.return_gap = False, 0, return_gap
    _emit_event(state, owner, NORMAL)
    if return_gap >= state.group_within:
        _close_episode(state, owner, RECOVERED)


@_inline_helper
def _close_episode(state: KernelState, owner: int, kind: int) -> None:
    channel = state.channels[owner]
    if channel.has_episode:
        _emit_event(state, owner, kind)
    channel.has_episode = channel.in_alarm = False


@_inline_helper
def _check_isolated(state: KernelState, column: int, time: int, value: float, variant: int) -> bool:
    """Check one sample against the rules that need no other. Return True if it violates one."""
    config = state.columns[column]
    number, label = _decode_value(state, column, value)
    first_rule = config.first_rule + variant * config.slot_count
    for rule_index in range(first_rule, first_rule + config.slot_count):
        rule = state.rules[rule_index]
        side = _compare_with_rule(state.states, rule, number, label)
        if (
            side
            and value == value
            and (rule.quantity == VALUE or rule.quantity >= ALARM_STATES)
            and not rule.persistence
            and rule.min_violations == 1
        ):
            event = _emit_event(state, config.owner, side)
            event.column, event.value = column, value
            _describe_violation(event, rule, rule_index, number, time, time)
            return True
    return False


@_inline_helper
def _compare_with_rule(states: Records, rule: Any, number: float, label: int) -> int:
    if rule.quantity >= ALARM_STATES:
        is_listed = False
        for index in range(rule.first_state, rule.first_state + rule.state_count):
            is_listed |= states[index].number == number or states[index].label == label
        return HIGH if is_listed == (rule.quantity == ALARM_STATES) else NORMAL
    if number > rule.high or (number == rule.high and not rule.high_inclusive):
        return HIGH
    return LOW if number < rule.low or (number == rule.low and not rule.low_inclusive) else NORMAL


@_inline_helper
def _is_usable(state: KernelState, owner: int, number: float, label: int) -> bool:
    """Return False if the variant has rules, and none can be applied to the value."""
    if np.isfinite(number):
        return True
    channel, config = state.channels[owner], state.columns[owner]
    first_rule = config.first_rule + channel.variant * config.slot_count
    has_rule = False
    for rule_index in range(first_rule, first_rule + config.slot_count):
        rule = state.rules[rule_index]
        has_rule |= rule.quantity != DISABLED
        if rule.quantity >= ALARM_STATES and label != NO_LABEL:
            return True
        if rule.quantity == VALUE and (number > rule.high or number < rule.low):
            return True
    # Bounds do not apply to a channel that only ever has names. Its status reports that.
    is_numeric = not config.is_state and (config.expects_number or channel.has_number)
    return not has_rule or (label != NO_LABEL and not is_numeric)


@_inline_helper
def _find_first_rule(state: KernelState, owner: int) -> int:
    """Return the index of the most severe rule in the channel's variant."""
    config = state.columns[owner]
    rule_index: int = config.first_rule + state.channels[owner].variant * config.slot_count
    for _ in range(config.slot_count - 1):
        rule_index += state.rules[rule_index].quantity == DISABLED
    return rule_index


@_inline_helper
def _get_no_value_timeout(rule: Any) -> int:
    return int(max(rule.persistence, _NO_VALUE_MIN_DURATION))


@_inline_helper
def _restore_infinity(value: float, flags: int) -> float:
    return float(np.copysign(np.inf, value)) if flags & INFINITE else value


@_inline_helper
def _decode_value(state: KernelState, column: int, value: float) -> tuple[float, int]:
    offset = state.category_offsets[column]
    if offset == NUMERIC_COLUMN or value != value:
        return value, NO_LABEL
    category = state.categories[offset + int(value)]
    return category.number, category.label


@_inline_helper
def _emit_event(state: KernelState, owner: int, kind: int) -> Any:
    channel, event = state.channels[owner], state.events[state.event_count[0]]
    state.event_count[0] += 1
    event.owner, event.kind, event.column, event.value = owner, kind, channel.column, channel.value
    event.rule = event.time = event.since = 0
    event.state = event.quantity = event.magnitude = 0.0
    return event


@_inline_helper
def _describe_violation(
    event: Any, rule: Any, rule_index: int, quantity: float, time: int, since: int
) -> None:
    event.rule, event.quantity, event.time, event.since = rule_index, quantity, time, since
    if rule.quantity < ALARM_STATES:
        excess = quantity - rule.inner_high if event.kind == HIGH else rule.inner_low - quantity
        event.magnitude = max(excess, 0.0)
    else:
        event.state = event.value
