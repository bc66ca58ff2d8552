"""Turns the scores of one stream into learned episodes.

Detectors decide when a channel alarms. `grouping` assigns the alarm to an episode, `recovery`
decides from the samples how that episode ends, and the registry decides who is notified.
`continuation_kernel` applies the rows in which none of that changes.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import msgspec
import numpy as np

from midwatch.detectors.protocol import ChangeType, ChannelKind, Rows
from midwatch.engine.alarms import grouping
from midwatch.engine.alarms.attribution import (
    NO_FINDING,
    ONSET_RATIO,
    BlockAlarms,
    Finding,
    ScoredBlock,
)
from midwatch.engine.alarms.baselines import is_outside_range
from midwatch.engine.alarms.conditions import NO_CONDITION, create_condition, is_open
from midwatch.engine.alarms.continuation import Continuations
from midwatch.engine.alarms.continuation_kernel import apply_alarm, process_rows
from midwatch.engine.alarms.history import compute_timing
from midwatch.engine.alarms.mark_matching import MarkMatcher, MarkMatcherState
from midwatch.engine.alarms.readings import create_reading, reclassify_spike
from midwatch.engine.alarms.recovery import RecoveryMonitor, RecoveryState
from midwatch.engine.alarms.statistics import ChannelStatistics, EpisodeStatistics
from midwatch.engine.episodes.episode import Episode, Reading
from midwatch.engine.episodes.registry import EpisodeRegistry
from midwatch.engine.message import SEVERITIES, Severity
from midwatch.engine.models.scoring import ModelScores
from midwatch.engine.settings.schema import EngineSettings
from midwatch.engine.telemetry.channels import Channels
from midwatch.engine.telemetry.encoded_batch import Record
from midwatch.engine.times import FOREVER, NEVER

_LEADING_WEIGHT_FACTOR = 1.01  # Exceeds the rounding with which weights are ranked.
_MAX_CHUNK_CELLS = 16_384  # Alarmed rows are attributed in chunks that fit the processor's cache.


class _Alarm(NamedTuple):
    finding: Finding
    condition: Record
    severity: Severity
    reading: Reading | None  # None unless it could notify.


class AlarmState(msgspec.Struct):
    epoch: int = 0
    rising_since: int | None = None
    last_alarm_time: int = NEVER
    recovery: RecoveryState = msgspec.field(default_factory=RecoveryState)
    marks: MarkMatcherState = msgspec.field(default_factory=MarkMatcherState)


class AlarmTracker:
    def __init__(
        self,
        settings: EngineSettings,
        channels: Channels,
        registry: EpisodeRegistry,
        statistics: EpisodeStatistics,
        state: AlarmState,
        *,
        playback: bool = False,
    ) -> None:
        self._settings = settings
        self._channels = channels
        self._registry = registry
        self._statistics = statistics
        self._state = state
        self._playback = playback
        self._recovery = RecoveryMonitor(channels, registry, state.recovery)
        self._marks = MarkMatcher(registry, statistics, self._recovery, state.marks)
        self._continuations = Continuations(
            channels, registry, statistics, settings.training.new_level_after
        )

    @property
    def epoch(self) -> int:
        return self._state.epoch

    @property
    def last_change_time(self) -> int:
        return self._state.recovery.last_change_time

    @property
    def suppressed_intervals(self) -> list[tuple[int, int]]:
        return self._marks.suppressed_intervals

    def process_scores(
        self,
        rows: Rows,
        results: Sequence[ModelScores],
        thresholds: Mapping[str, float],
        step: int,
        model_id: str | None,
    ) -> None:
        ratio, within = np.zeros(len(rows)), self._settings.group_within
        self._recovery.follow_clock_step(int(rows.time[0]), step)
        self._state.recovery.history.extend_width(rows.values.shape[1])
        with np.errstate(over="ignore"):
            for result in results:
                np.fmax(ratio, result.total / thresholds[result.detector], out=ratio)
            block = ScoredBlock(
                self._channels, rows, results, thresholds, ratio, step, model_id, within
            )
            self._process_block(block)
        self._state.rising_since = self._find_onset(block, len(rows) - 1)

    def close_episodes(self) -> None:
        """Close every episode, because the stream has ended."""
        self._recovery.close_episodes()
        self._interrupt_onsets()

    def change_step(self) -> None:
        """Continue the episodes on a grid with another step."""
        self._recovery.discard_noise()
        self._interrupt_onsets()

    def start_epoch(self, epoch: int) -> None:
        """Continue the episodes after a clock reset."""
        self._interrupt_onsets()
        self._state.epoch, self._state.recovery.last_change_time = epoch, NEVER

    def fork_state(self, epoch: int) -> AlarmState:
        """Return a new stream's state, with this stream's baselines and no episodes."""
        return AlarmState(epoch, recovery=RecoveryState(self._state.recovery.history.copy()))

    def _interrupt_onsets(self) -> None:
        self._state.rising_since, self._state.last_alarm_time = None, NEVER
        self._marks.clear_recurrences()

    def _process_block(self, block: ScoredBlock) -> None:
        alarmed_rows, row_count = (block.ratio > 1).nonzero()[0], len(block.rows)
        if len(alarmed_rows):
            self._continuations.reset_columns(self._marks.list_nominal_channels())
        chunk_size, start = max(_MAX_CHUNK_CELLS // block.rows.values.shape[1], 1), 0
        while start < row_count:
            chunk, alarmed_rows = alarmed_rows[:chunk_size], alarmed_rows[chunk_size:]
            stop = alarmed_rows.item(0) if len(alarmed_rows) else row_count
            self._process_rows(block, block.attribute_rows(chunk), start, stop)
            start = stop

    def _process_rows(self, block: ScoredBlock, alarms: BlockAlarms, row: int, stop: int) -> None:
        """Run the kernel from `row` to `stop`, and handle each row at which it returns."""
        rows, state, continuations = block.rows, self._state, self._continuations
        recovery, history = state.recovery, state.recovery.history
        timing, alarm = compute_timing(block.group_within, block.step), 0
        while True:
            due = self._marks.next_check
            check_row = int(rows.time[:stop].searchsorted(due)) if due < FOREVER else stop
            if has_alarms := alarm < len(alarms.rows):
                continuations.update_tables(recovery.conditions, rows.time.item(alarms.rows[alarm]))
            # Numba dispatches plain tuples faster than named ones.
            progress = process_rows(
                (rows.time, rows.values, rows.after_gap),
                (history.columns, history.open_periods, history.periods),
                (alarms.rows, alarms.slots, alarms.findings, alarms.models),
                continuations.tables,
                recovery.conditions,
                (timing.period, timing.max_row_duration),
                row,
                alarm,
                stop,
                check_row,
            )
            row, alarm = progress.next_row, progress.next_alarm
            if has_alarms:
                continuations.report_routine_findings()
            if progress.last_alarm_time != NEVER:
                state.last_alarm_time = progress.last_alarm_time
            if progress.last_return_time != NEVER:
                recovery.last_change_time = progress.last_return_time
            time = rows.time.item(row - 1)
            if progress.has_changed:
                if columns := self._recovery.review_changes(time):
                    self._record_new_faults(block, row - 1, columns)
            elif progress.has_findings:
                findings = self._find_new_alarms(block, alarms, alarm - 1)
                self._record_findings(block, row - 1, findings)
                if progress.has_routine_findings:
                    state.last_alarm_time = time
            elif check_row < stop:
                findings = self._marks.find_displaced_channels(block, check_row)
                self._record_findings(block, check_row, findings)
            else:
                return

    def _find_new_alarms(
        self, block: ScoredBlock, alarms: BlockAlarms, alarm: int
    ) -> list[Finding]:
        """Return the findings that the kernel left, unless already notified or marked nominal."""
        time, slots = block.rows.time.item(alarms.rows[alarm]), alarms.slots[alarm]
        all_columns = (slots != NO_FINDING).nonzero()[0]
        owners = alarms.findings["owner"][slots[all_columns]]
        columns, open_channels = [], set()
        for column, owner in zip(all_columns.tolist(), owners.tolist(), strict=True):
            channel = self._channels.names[column]
            if owner != NO_CONDITION:
                open_channels.add(channel)
            elif (until := self._find_notified_until(channel, time)) != NEVER:
                self._continuations.skip_findings(column, until)
                continue
            columns.append(column)
        findings = block.list_findings(alarms, alarm, columns)
        return self._marks.suppress_nominal(block, findings, open_channels)

    def _record_new_faults(self, block: ScoredBlock, row: int, columns: list[int]) -> None:
        """Open episodes for `columns`, whose samples fit neither their baseline nor new level."""
        findings = []
        for column in columns:
            finding = block.describe_column(row, column)
            if finding and self._find_notified_until(finding.channel, finding.time) == NEVER:
                ranges = self._recovery.find_conditions(column)[-1]["window_ranges"]
                change = ChangeType.STUCK if (ranges == finding.value).all() else ChangeType.PATTERN
                findings.append(replace(finding, change=change))
        self._record_findings(block, row, self._marks.suppress_nominal(block, findings, set()))

    def _find_notified_until(self, channel: str, time: int) -> int:
        """Return until when a limit episode, or in a dump any episode, covers `channel`.

        Return NEVER if none covers it at `time`.
        """
        within, epoch = self._settings.group_within, self._state.epoch
        # A dump may contain the onset of a violation that was first detected live.
        lead_time = within if self._playback else 0
        for other in reversed(self._registry.get_episodes("limit", channel)):
            if other.epoch == epoch and other.detected_at - lead_time <= time < other.end + within:
                return other.end + within
            if other.epoch < epoch and other.is_open:  # It has continued across a clock reset.
                return FOREVER
        for other in self._registry.get_episodes("learned") if self._playback else ():
            is_concurrent = (
                other.epoch == epoch and other.start - within < time < other.end + within
            )
            if is_concurrent and channel in other.readings:
                return other.end + within
        return NEVER

    def _record_findings(self, block: ScoredBlock, row: int, findings: list[Finding]) -> None:
        """Assign `findings` to episodes. Those that start one together share it."""
        continuing: dict[str, list[_Alarm]] = defaultdict(list)
        starting: list[_Alarm] = []
        for finding in findings:
            conditions = self._recovery.find_conditions(finding.column)
            if owner := [condition for condition in conditions if is_open(condition)]:
                alarm = self._evaluate_finding(block, finding, owner[-1])
                continuing[owner[-1]["episode_id"].decode()].append(alarm)
            else:
                baseline = self._recovery.compute_baseline(finding.column)
                condition = create_condition(finding.column, baseline, finding.time, finding.stride)
                starting.append(self._evaluate_finding(block, finding, condition))
            for condition in conditions:
                condition["quiet_duration"] = 0
        for episode_id, alarms in continuing.items():
            self._report_alarms(self._registry.episodes[episode_id], alarms)
        joining: dict[str, list[_Alarm]] = defaultdict(list)
        by_subsystem: dict[str | None, list[_Alarm]] = defaultdict(list)
        for alarm in starting:
            if episode := self._find_related_episode(block, alarm):
                joining[episode.id].append(alarm)
            else:
                by_subsystem[self._get_subsystem(alarm.finding)].append(alarm)
        for episode_id, alarms in joining.items():
            self._join_episode(block, self._registry.episodes[episode_id], alarms)
        for alarms in by_subsystem.values():
            self._open_episode(block, row, alarms)
        if findings:
            self._state.last_alarm_time = findings[0].time

    def _evaluate_finding(self, block: ScoredBlock, finding: Finding, condition: Record) -> _Alarm:
        """Record `finding` in `condition`, and measure it against the baseline."""
        column = finding.column
        assessment = apply_alarm(
            condition,
            finding.time,
            finding.value,
            block.step * finding.stride,
            block.get_close_delay(finding.detector, finding.stride),
            self._channels.traits["kind"].item(column) == ChannelKind.STATE,
        )
        severity = SEVERITIES[assessment.severity]
        severity = self._channels.configured[column].clamp_learned_severity(severity)
        if not assessment.could_notify:
            return _Alarm(finding, condition, severity, None)
        latest = self._state.recovery.history.columns[column]
        reading = create_reading(block, finding, condition["baseline"], latest)
        reading.weight, reading.subsystem = finding.ratio, self._get_subsystem(finding)
        reading.magnitude, reading.scale = abs(assessment.distance), assessment.scale
        reading.violation_type = "low" if (assessment.distance or finding.residual) < 0 else "high"
        return _Alarm(finding, condition, severity, reading)

    def _find_related_episode(self, block: ScoredBlock, alarm: _Alarm) -> Episode | None:
        finding = alarm.finding
        for episode_id in grouping.find_related_episodes(
            self._state.recovery.conditions,
            finding,
            is_outside_range(alarm.condition["baseline"], finding.value),
            self._settings.group_within,
            block.step,
        ):
            readings = self._registry.episodes[episode_id].readings
            subsystem = next(iter(readings.values())).subsystem
            if subsystem == self._get_subsystem(finding) and finding.channel not in readings:
                return self._registry.episodes[episode_id]
        return None

    def _open_episode(self, block: ScoredBlock, row: int, alarms: list[_Alarm]) -> None:
        findings, severity = [alarm.finding for alarm in alarms], _get_max_severity(alarms)
        time = findings[0].time
        onset = self._find_onset(block, row) or time
        # The score of a row does not show the onset of one fault during another.
        start = time if onset <= self._state.last_alarm_time else onset
        episode = self._registry.open_episode(
            "learned",
            _rank_readings(alarms, {}, None),
            severity,
            epoch=self._state.epoch,
            start=max(start, time - self._settings.group_within),
            detected_at=time,
            playback=self._playback,
            known_as=self._marks.find_known_anomaly(block, findings, set()),
        )
        self._add_channels(episode, alarms)

    def _join_episode(self, block: ScoredBlock, episode: Episode, alarms: list[_Alarm]) -> None:
        findings = [alarm.finding for alarm in alarms]
        episode.known_as = self._marks.find_known_anomaly(block, findings, set(episode.readings))
        self._add_channels(episode, alarms)
        self._report_alarms(episode, alarms)
        if episode.id in self._registry.marks:  # The mark now applies to more channels.
            self._continuations.reset_columns(self._marks.list_nominal_channels())

    def _add_channels(self, episode: Episode, alarms: list[_Alarm]) -> None:
        self._recovery.add_conditions(episode, np.array([alarm.condition for alarm in alarms]))
        self._statistics.setdefault(episode.id, {}).update(
            (finding.channel, ChannelStatistics.from_onset(finding, condition["baseline"]))
            for finding, condition, *_ in alarms
        )

    def _report_alarms(self, episode: Episode, alarms: list[_Alarm]) -> None:
        time = alarms[0].finding.time
        self._continuations.invalidate_episode(episode)
        for finding, *_ in alarms:
            statistics = self._statistics[episode.id][finding.channel]
            statistics.add_extremes(finding.value, finding.value, finding.ratio)
            if reading := episode.readings.get(finding.channel):
                reclassify_spike(reading, finding.change)
        if episode.end < episode.detected_at + self._settings.training.new_level_after <= time:
            self._state.recovery.last_change_time = time
        readings = _rank_readings(alarms, episode.readings, episode.severity)
        self._registry.report_violation(episode, time, readings, _get_max_severity(alarms))

    def _get_subsystem(self, finding: Finding) -> str | None:
        return self._channels.configured[finding.column].subsystem

    def _find_onset(self, block: ScoredBlock, row: int) -> int | None:
        """Return when the ratio last rose through `ONSET_RATIO`, or None if below it at `row`."""
        if not block.ratio[row] > ONSET_RATIO:
            return None
        if count := block.possible_onsets.searchsorted(row, "right"):
            return int(block.rows.time[block.possible_onsets[count - 1]])
        rising_since = self._state.rising_since
        return int(block.rows.time[0]) if rising_since is None else rising_since


def _get_max_severity(alarms: list[_Alarm]) -> Severity:
    return max((alarm.severity for alarm in alarms), key=SEVERITIES.index)


def _rank_readings(
    alarms: list[_Alarm], notified: Mapping[str, Reading], notified_severity: Severity | None
) -> list[Reading]:
    """Return the readings of `alarms`, weighted so that one that explains the severity leads."""
    readings = [alarm.reading for alarm in alarms if alarm.reading]
    if not readings:
        return readings
    leading_weight = max(reading.weight for reading in notified.values() or readings)
    for reading in readings:
        previous = notified.get(reading.channel or "")
        max_weight = leading_weight / _LEADING_WEIGHT_FACTOR
        reading.weight = previous.weight if previous else min(reading.weight, max_weight)
    worst = max(alarms, key=lambda alarm: (SEVERITIES.index(alarm.severity), bool(alarm.reading)))
    notified_rank = SEVERITIES.index(notified_severity) if notified_severity else -1
    # At the same severity, a worse reading takes the lead and a new channel does not.
    min_rank = notified_rank + (worst.finding.channel not in notified)
    if worst.reading and SEVERITIES.index(worst.severity) >= min_rank:
        worst.reading.weight = leading_weight * _LEADING_WEIGHT_FACTOR
    return readings
