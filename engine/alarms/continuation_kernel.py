"""Applies a block's rows and findings to the conditions, until one needs the tracker.

A finding is *routine* if it only extends its channel's open episode: it raises no severity, is not
materially worse, and changes no text. Nearly every finding of a long alarm is. The others are left
to the tracker, with those routine ones that can affect the same message.
"""

from typing import Any, NamedTuple

import numpy as np
from numba.extending import register_jitable

from midwatch.detectors.common.jit import compile_kernel
from midwatch.detectors.protocol import Bools, Floats, Ints
from midwatch.engine.alarms.attribution import NO_FINDING, compute_residual
from midwatch.engine.alarms.conditions import (
    NO_CONDITION,
    advance_conditions,
    is_open,
    link_conditions,
    record_alarm,
)
from midwatch.engine.alarms.grouping import is_known_level, is_return
from midwatch.engine.alarms.readings import LASTING_CHANGES
from midwatch.engine.alarms.severity import Assessment, assess_alarm, count_alarm
from midwatch.engine.episodes.state_machine import compute_escalation_threshold
from midwatch.engine.telemetry.encoded_batch import Records
from midwatch.engine.times import NEVER

register_jitable(compute_escalation_threshold)

COLUMN_DTYPE = np.dtype(
    [
        ("notified_until", np.int64),  # Another episode covers a finding before this timestamp.
        ("min_severity", np.int8),  # This and the next are indices into SEVERITIES.
        ("max_severity", np.int8),
        ("is_state", np.bool_),
        ("is_marked", np.bool_),  # Whether a nominal mark could match it.
    ],
    align=True,
)
# One record for each open episode.
EPISODE_DTYPE = np.dtype(
    [
        ("deadline", np.int64),  # No finding from this timestamp on is routine.
        ("severity", np.int64),
        ("last_time", np.int64),  # Output: of the latest routine finding, or NEVER.
        ("has_update", np.bool_),  # Whether a finding of the latest row is not routine.
        ("needs_all_findings", np.bool_),  # Whether any reading of that row can be notified.
        ("first_finding", np.int32),  # In the tracker's order; NO_FINDING unless `has_update`.
        ("first_leading_finding", np.int32),  # The same, among those with `could_lead`.
    ],
    align=True,
)
# One record for each condition.
MEMBER_DTYPE = np.dtype(
    [
        ("episode", np.int64),  # An index into the episode records.
        ("notified_low", np.float64),  # The notified magnitude on that side, or -inf.
        ("notified_high", np.float64),
        ("is_spike", np.bool_),  # Whether the notified reading is.
        ("min_value", np.float64),  # This and the rest are output, over the routine findings.
        ("max_value", np.float64),
        ("peak_ratio", np.float64),
        ("has_new_extreme", np.bool_),
    ],
    align=True,
)


class _AlarmedRow(NamedTuple):
    time: int
    values: Floats
    slots: Any  # By column. This and the rest are from `BlockAlarms`.
    findings: Records
    models: Records


class Progress(NamedTuple):
    next_row: int  # The first row that has not been added to the conditions.
    next_alarm: int  # The first index into `alarmed_rows` that has not been visited.
    has_changed: bool  # Whether the row before `next_row` set a condition's `has_changed`.
    has_findings: bool  # Whether findings of the row before `next_alarm` are left in `slots`.
    has_routine_findings: bool  # Whether that row also had routine ones.
    last_alarm_time: int  # Of the latest routine finding in an earlier row, or NEVER.
    last_return_time: int  # Of the latest return from a new level, or NEVER.


@compile_kernel(cache=True)
def process_rows(
    rows: tuple[Ints, Floats, Bools],
    history: tuple[Records, Records, Records],
    alarms: tuple[Ints, Any, Records, Records],
    tables: tuple[Records, Records, Records],
    conditions: Records,
    timing: tuple[int, int],
    row: int,
    alarm: int,
    stop: int,
    check_row: int,
) -> Progress:
    """Continue at `row` and `alarm`, up to `stop`. `check_row` is at most `stop`.

    Return early after the samples of `check_row`, before its findings.
    """
    time, values, _ = rows
    alarmed_rows, slots, findings, models = alarms
    links = link_conditions(conditions, values.shape[1])
    last_alarm_time = last_return_time = NEVER
    while True:
        alarmed_row = alarmed_rows[alarm] if alarm < len(alarmed_rows) else stop
        next_stop = min(alarmed_row + 1, check_row + 1, stop)
        row, has_changed = advance_conditions(
            rows, row, next_stop, timing, history, conditions, links
        )
        has_findings = has_routine_findings = False
        if has_changed or alarmed_row >= check_row:
            break
        current = _AlarmedRow(
            time[alarmed_row], values[alarmed_row], slots[alarm], findings, models
        )
        alarm += 1
        has_findings, has_returned = _classify_findings(
            current, tables, conditions, links, history[0]
        )
        if has_returned:
            last_return_time = current.time
        if has_findings:
            _rank_findings(current, tables)
        has_routine_findings = _apply_routine_findings(current, tables, conditions, links)
        if has_findings:
            break
        if has_routine_findings:
            last_alarm_time = current.time
    return Progress(
        row,
        alarm,
        has_changed,
        has_findings,
        has_routine_findings,
        last_alarm_time,
        last_return_time,
    )


@compile_kernel(cache=True)
def apply_alarm(
    condition: Any, time: int, value: float, row_duration: int, close_delay: int, is_state: bool
) -> Assessment:
    """Record a detector's alarm in `condition`, and measure it against the baseline."""
    assessment = assess_alarm(condition, value, row_duration, is_state)
    record_alarm(condition, time, value)
    count_alarm(condition, assessment, row_duration)
    condition.close_delay = max(condition.close_delay, close_delay)
    return assessment


@register_jitable(_nrt=False)
def _classify_findings(
    row: _AlarmedRow,
    tables: tuple[Records, Records, Records],
    conditions: Records,
    links: tuple[Ints, Ints],
    history_columns: Records,
) -> tuple[bool, bool]:
    """Remove the findings that are a return, or already notified, and classify the others.

    Return whether any needs the tracker, and whether any was a return from a new level.
    """
    columns, episodes, members = tables
    has_findings = has_returned = False
    for column in range(len(row.slots)):
        if row.slots[column] == NO_FINDING:
            continue
        finding, value = row.findings[row.slots[column]], row.values[column]
        model, config = row.models[finding.model], columns[column]
        residual = compute_residual(value, finding.expected_low, finding.expected_high)
        history_columns[column].alarmed, finding.owner = True, NO_CONDITION
        is_returning, is_known = False, row.time < config.notified_until
        index = links[0][column]
        while index != NO_CONDITION:
            condition = conditions[index]
            if is_return(condition, value, residual, finding.change, model.stride):
                is_returning, condition.quiet_duration = True, 0
                # A model that was fitted to the new level alarms until it is replaced.
                if condition.is_closed:
                    condition.rows_since_displacement, has_returned = 0, True
            elif is_open(condition):
                finding.owner = index
            else:
                is_known |= is_known_level(condition, value, finding, model.row_duration)
            index = links[1][index]
        if is_returning or (finding.owner == NO_CONDITION and is_known):
            row.slots[column] = NO_FINDING
        elif finding.owner == NO_CONDITION:
            has_findings = True
        else:
            condition, member = conditions[finding.owner], members[finding.owner]
            assessment = assess_alarm(condition, value, model.row_duration, config.is_state)
            episode = episodes[member.episode]
            _compare_with_episode(finding, assessment, row.time, config, member, episode)
            has_findings |= not finding.is_routine
    return has_findings, has_returned


@register_jitable
def _compare_with_episode(
    finding: Any, assessment: Assessment, time: int, config: Any, member: Any, episode: Any
) -> None:
    severity = min(max(assessment.severity, config.min_severity), config.max_severity)
    needs_all = time >= episode.deadline or severity > episode.severity or config.is_marked
    notified = member.notified_high if assessment.distance > 0 else member.notified_low
    threshold = compute_escalation_threshold(notified, assessment.scale)
    is_worse = assessment.could_notify and not 0 < abs(assessment.distance) <= threshold
    is_reclassified = member.is_spike and finding.change in LASTING_CHANGES
    finding.is_routine = not (needs_all or is_worse or is_reclassified)
    finding.could_lead = assessment.could_notify and severity == episode.severity
    episode.needs_all_findings |= needs_all
    episode.has_update |= not finding.is_routine


@register_jitable(_nrt=False)
def _rank_findings(row: _AlarmedRow, tables: tuple[Records, Records, Records]) -> None:
    """Find each updated episode's findings that decide the order of messages and of channels."""
    _, episodes, members = tables
    for slot in row.slots:
        if slot == NO_FINDING or row.findings[slot].owner == NO_CONDITION:
            continue
        episode = episodes[members[row.findings[slot].owner].episode]
        if episode.has_update:
            episode.first_finding = _choose_first(row.findings, slot, episode.first_finding)
            if row.findings[slot].could_lead:
                first = _choose_first(row.findings, slot, episode.first_leading_finding)
                episode.first_leading_finding = first


@register_jitable(_nrt=False)
def _choose_first(findings: Records, slot: int, other: int) -> int:
    """Follow the order of `ScoredBlock.list_findings`."""
    if other == NO_FINDING or findings[slot].ratio > findings[other].ratio:
        return slot
    return min(slot, other) if findings[slot].ratio == findings[other].ratio else other


@register_jitable(_nrt=False)
def _apply_routine_findings(
    row: _AlarmedRow,
    tables: tuple[Records, Records, Records],
    conditions: Records,
    links: tuple[Ints, Ints],
) -> bool:
    """Apply and remove the findings that the tracker does not need. Return True if any."""
    columns, episodes, members = tables
    has_applied = False
    for column in range(len(row.slots)):
        slot = row.slots[column]
        if slot == NO_FINDING or row.findings[slot].owner == NO_CONDITION:
            continue
        finding, value = row.findings[slot], row.values[column]
        model, member = row.models[finding.model], members[finding.owner]
        episode, is_state = episodes[member.episode], columns[column].is_state
        is_first = slot == episode.first_finding or slot == episode.first_leading_finding
        if is_first or episode.needs_all_findings or not finding.is_routine:
            continue
        condition = conditions[finding.owner]
        apply_alarm(condition, row.time, value, model.row_duration, model.close_delay, is_state)
        index = links[0][column]
        while index != NO_CONDITION:
            conditions[index].quiet_duration, index = 0, links[1][index]
        _update_extremes(member, value, finding.ratio)
        if not episode.has_update:
            episode.last_time = row.time
        row.slots[column], has_applied = NO_FINDING, True
    return has_applied


@register_jitable
def _update_extremes(member: Any, value: float, ratio: float) -> None:
    if value < member.min_value:
        member.min_value, member.has_new_extreme = value, True
    if value > member.max_value:
        member.max_value, member.has_new_extreme = value, True
    if ratio > member.peak_ratio:
        member.peak_ratio, member.has_new_extreme = ratio, True
