"""Matches current findings against marked episodes.

A recurrence matches while it involves no other channel, has a similar onset, stays within the
values of the marked episode, and is neither much stronger nor much longer. Anything ambiguous
does not match.
"""

from collections.abc import Set

import msgspec
import numpy as np

from midwatch.engine.alarms.attribution import Finding, ScoredBlock
from midwatch.engine.alarms.recovery import RecoveryMonitor
from midwatch.engine.alarms.statistics import ChannelStatistics, EpisodeStatistics
from midwatch.engine.episodes.registry import EpisodeRegistry
from midwatch.engine.times import FOREVER

_MAX_SCORE_FACTOR = 2.0
_MAX_DURATION_FACTOR = 2.0
_TOLERANCE_ROWS = 8
_RANGE_TOLERANCE = 0.3
_MAX_SUPPRESSED_INTERVALS = 1000
# Detectors classify one level shift in several ways, depending on the row where it is detected.
_CHANGE_FAMILIES = {"noise": "noise", "stuck": "still", "quiet": "still"}


class Recurrence(msgspec.Struct):
    start: int
    deadline: int  # The time by which it must have ended.
    last_match_time: int
    # For each matched channel, the values that were normal at its onset.
    normal_ranges: dict[str, tuple[float, float]] = {}
    checked: bool = False


class MarkMatcherState(msgspec.Struct):
    recurrences: dict[str, Recurrence] = {}  # By the id of the marked episode.
    # The recent (start, end) in which alarms matched a nominal mark.
    suppressed_intervals: list[tuple[int, int]] = []


class MarkMatcher:
    def __init__(
        self,
        registry: EpisodeRegistry,
        statistics: EpisodeStatistics,
        recovery: RecoveryMonitor,
        state: MarkMatcherState,
    ) -> None:
        self._registry = registry
        self._statistics = statistics
        self._recovery = recovery
        self._state = state

    @property
    def suppressed_intervals(self) -> list[tuple[int, int]]:
        return list(self._state.suppressed_intervals)

    def list_nominal_channels(self) -> set[str]:
        """Return the channels whose findings `suppress_nominal` does not ignore."""
        return {
            channel
            for episode_id, mark in self._registry.marks.items()
            if mark.verdict == "nominal"
            for channel in self._registry.episodes[episode_id].readings.keys()
            | self._statistics.get(episode_id, {})
        }

    def clear_recurrences(self) -> None:
        self._state.recurrences.clear()

    def suppress_nominal(
        self, block: ScoredBlock, findings: list[Finding], open_channels: Set[str]
    ) -> list[Finding]:
        """Return the findings that match no nominal mark. `open_channels` have an open episode."""
        remaining = findings
        for episode_id, mark in self._registry.marks.items():
            if mark.verdict == "nominal" and remaining:
                remaining = self._remove_matches(episode_id, block, remaining, open_channels)
        if len(remaining) < len(findings):
            time = findings[0].time
            intervals = self._state.suppressed_intervals
            continued = intervals and 0 <= time - intervals[-1][1] <= _TOLERANCE_ROWS * block.step
            intervals.append((intervals.pop()[0] if continued else time, time))
            del intervals[:-_MAX_SUPPRESSED_INTERVALS]
        return remaining

    def find_known_anomaly(
        self, block: ScoredBlock, findings: list[Finding], open_channels: Set[str]
    ) -> str | None:
        """Return the name of the marked anomaly that matches all of `findings`, if any."""
        for episode_id, mark in reversed(self._registry.marks.items()):
            if mark.verdict == "anomaly" and not self._remove_matches(
                episode_id, block, findings, open_channels
            ):
                return mark.name or f"episode {episode_id}"
        return None

    @property
    def next_check(self) -> int:
        """The earliest deadline of a recurrence that has not been checked."""
        recurrences = self._state.recurrences.values()
        return min(
            (recurrence.deadline for recurrence in recurrences if not recurrence.checked),
            default=FOREVER,
        )

    def find_displaced_channels(self, block: ScoredBlock, row: int) -> list[Finding]:
        """Return the channels still outside their baseline at a nominal recurrence's deadline.

        An online detector soon adapts to a lasting shift, so its score would not reveal one.
        """
        findings: dict[int, Finding] = {}
        for episode_id, recurrence in self._state.recurrences.items():
            if recurrence.checked or recurrence.deadline > block.rows.time[row]:
                continue
            recurrence.checked, mark = True, self._registry.marks.get(episode_id)
            marked = self._registry.episodes.get(episode_id)
            if (
                not (mark and marked)
                or mark.verdict != "nominal"
                or marked.close_reason == "new_level"
            ):
                continue
            for channel, (low, high) in recurrence.normal_ranges.items():
                column = self._statistics[episode_id][channel].column
                value = block.rows.values[row, column]
                if (value < low or value > high) and (
                    finding := block.describe_column(row, column)
                ):
                    findings.setdefault(column, finding)
        return list(findings.values())

    def _remove_matches(
        self, episode_id: str, block: ScoredBlock, findings: list[Finding], open_channels: Set[str]
    ) -> list[Finding]:
        """Return the findings that do not match the marked episode `episode_id`."""
        marked, time = self._registry.episodes[episode_id], findings[0].time
        if marked.is_open or marked.readings.keys().isdisjoint(
            finding.channel for finding in findings
        ):
            return findings
        max_duration = (
            int(_MAX_DURATION_FACTOR * (marked.end - marked.detected_at))
            + _TOLERANCE_ROWS * block.step
        )
        recurrence = self._state.recurrences.get(episode_id)
        if recurrence is None or time - recurrence.last_match_time > max_duration:
            recurrence = Recurrence(time, time + max_duration, time)
        recurrence.last_match_time = time
        if time >= recurrence.deadline:
            return findings
        unmatched = []
        for finding in findings:
            statistics = self._statistics[episode_id].get(finding.channel)
            is_onset = finding.channel not in recurrence.normal_ranges
            categorical = block.channels.traits["categorical"][finding.column]
            if (
                statistics is None
                or (is_onset and finding.channel in open_channels)
                or not _is_within_marked_range(
                    statistics, finding, categorical=categorical, is_onset=is_onset
                )
                or not (recurrence.normal_ranges or _has_similar_onset(statistics, finding))
            ):
                unmatched.append(finding)
            elif is_onset:
                baseline = self._recovery.compute_baseline(finding.column)
                normal_range = float(baseline["min_value"]), float(baseline["max_value"])
                recurrence.normal_ranges[finding.channel] = normal_range
                self._state.recurrences[episode_id] = recurrence
        return unmatched


def _has_similar_onset(statistics: ChannelStatistics, finding: Finding) -> bool:
    residual, marked_residual = finding.residual, statistics.onset_residual
    change = finding.change.name.lower()
    # The residual of the same manoeuvre varies with the orbital phase.
    tolerance = statistics.baseline.typical_amplitude if statistics.baseline else np.inf
    tolerance += _RANGE_TOLERANCE * abs(marked_residual)
    return (
        _CHANGE_FAMILIES.get(statistics.onset_change) == _CHANGE_FAMILIES.get(change)
        and {statistics.onset_change, change} != {"spike", "ramp"}
        and abs(residual - marked_residual) <= tolerance
        and residual * marked_residual >= 0
    )


def _is_within_marked_range(
    statistics: ChannelStatistics, finding: Finding, *, categorical: bool, is_onset: bool
) -> bool:
    min_value, max_value, band = statistics.min_value, statistics.max_value, statistics.baseline
    value = finding.value
    if categorical:
        in_baseline = band is not None and band.low <= value <= band.high
        return value in (min_value, max_value) or (in_baseline and not is_onset)
    if finding.ratio > _MAX_SCORE_FACTOR * statistics.peak_ratio:
        return False
    if band is None:
        return not (
            value < min_value - _RANGE_TOLERANCE * (max_value - min_value)
            or value > max_value + _RANGE_TOLERANCE * (max_value - min_value)
        )
    above, below = max(max_value - band.high, 0), max(band.low - min_value, 0)
    top = (
        max(max_value, band.high)
        + _RANGE_TOLERANCE * above
        + band.typical_amplitude * (1 if above else _RANGE_TOLERANCE)
    )
    bottom = (
        min(min_value, band.low)
        - _RANGE_TOLERANCE * below
        - band.typical_amplitude * (1 if below else _RANGE_TOLERANCE)
    )
    return not (value < bottom or value > top)
