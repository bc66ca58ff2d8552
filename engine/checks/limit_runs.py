"""Groups the limit kernel's events into runs, and applies in bulk those that publish nothing.

A run is *routine* if it only extends its episode, or is a return to normal that is too short to
be confirmed. Nearly every run of a lasting or chattering violation is.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from midwatch.detectors.common.jit import compile_kernel
from midwatch.detectors.protocol import Ints
from midwatch.engine.checks.limit_kernel import NO_VALUE, NORMAL
from midwatch.engine.checks.limit_rules import LimitRules
from midwatch.engine.episodes.episode import Episode, Reading
from midwatch.engine.episodes.registry import EpisodeRegistry
from midwatch.engine.episodes.state_machine import STABLE_DURATION, get_return_delay
from midwatch.engine.message import SEVERITIES
from midwatch.engine.telemetry.encoded_batch import Records, extend_records
from midwatch.engine.times import FOREVER, NEVER

_NONE = -1  # As an index or a duration.
_KIND_COUNT = NO_VALUE + 1  # Of the events that have a rule.

# Consecutive events of one channel with one kind, rule and state, in ascending order of time.
_RUN_DTYPE = np.dtype(
    [
        ("first_event", np.int64),
        ("last_event", np.int64),
        ("event_count", np.int64),
        ("max_magnitude", np.float64),
    ]
)
# By owner column. The first three fields bound what is routine, and the last two are the result.
_OWNER_DTYPE = np.dtype(
    [
        ("start", np.int64),
        ("deadline", np.int64),
        ("max_quiet_duration", np.int64),  # Exclusive.
        ("last_time", np.int64),  # Of the latest routine violation, or NEVER.
        ("quiet_duration", np.int64),  # Of a routine return since then, or _NONE.
    ]
)
# By rule and kind: the violation that was reported last, and how far a similar one is routine.
_BOUND_DTYPE = np.dtype(
    [("column", np.int64), ("state", np.float64), ("max_magnitude", np.float64)]
)


class RunFilter:
    """`episode_ids` is the limit check's own mapping from owner column to open episode."""

    def __init__(
        self, rules: LimitRules, registry: EpisodeRegistry, episode_ids: dict[int, str]
    ) -> None:
        self._rules = rules
        self._registry = registry
        self._episode_ids = episode_ids
        self._owners, self._bounds = np.zeros(0, _OWNER_DTYPE), np.zeros(0, _BOUND_DTYPE)
        # By owner: the episode that its records describe, and at which revision.
        self._episodes: dict[int, Episode] = {}
        self._revisions: dict[int, int] = {}
        self._readings: dict[int, dict[int, Reading]] = defaultdict(dict)  # By owner and bound.

    def select_runs(self, events: Records) -> Iterator[Records]:
        """Yield the events of each run that is not routine, for the caller to report in turn."""
        rules, episodes, revisions = self._rules, self._episodes, self._revisions
        self._bounds = extend_records(self._bounds, len(rules.rules) * _KIND_COUNT, column=_NONE)
        self._owners = extend_records(
            self._owners, len(rules.columns), deadline=NEVER, last_time=NEVER, quiet_duration=_NONE
        )
        runs, next_events, owners, min_time = _split_runs(events, len(rules.columns))
        has_shelves = self._registry.has_shelves
        for owner in owners.tolist():
            if (episode := episodes.get(owner)) is not None and (
                episode.revision != revisions[owner] or episode.clock_offset or has_shelves
            ):
                self._describe_episode(owner, min_time)
        index = 0
        while (index := _skip_runs(events, runs, index, self._owners, self._bounds)) < len(runs):
            first_event, _, event_count, _ = runs[index].tolist()
            run = events.take(_list_events(next_events, first_event, event_count))
            owner = int(run[0]["owner"])
            self._report_skipped_runs(np.array([owner]))
            yield run
            self._describe_episode(owner, min_time)
            index += 1
        self._report_skipped_runs(owners)

    def record_reading(self, event: Any, reading: Reading) -> None:
        """Let `reading`, which describes the violation `event`, stand for similar violations."""
        index = int(event["rule"] * _KIND_COUNT + event["kind"])
        self._bounds[index] = event["column"], event["state"], -np.inf
        self._readings[int(event["owner"])][index] = reading

    def _describe_episode(self, owner: int, min_time: int) -> None:
        episode = self._registry.episodes.get(self._episode_ids.get(owner, ""))
        if episode is None:
            self._episodes.pop(owner, None)
            self._owners[owner] = FOREVER, NEVER, 0, NEVER, _NONE
            return
        self._episodes[owner], self._revisions[owner] = episode, episode.revision
        deadline = self._registry.find_extension_deadline(episode, min_time)
        max_quiet = get_return_delay(episode.return_count) if episode.in_alarm else STABLE_DURATION
        self._owners[owner] = episode.start, deadline, max_quiet, NEVER, _NONE
        severity, max_magnitudes = SEVERITIES.index(episode.severity), self._bounds["max_magnitude"]
        for index, reading in self._readings[owner].items():
            is_covered = self._rules.rule_list[index // _KIND_COUNT].severity <= severity
            threshold = episode.get_escalation_threshold(reading)
            max_magnitudes[index] = threshold if is_covered else -np.inf

    def _report_skipped_runs(self, owners: Ints) -> None:
        times, durations = self._owners["last_time"], self._owners["quiet_duration"]
        get_episode = self._episodes.__getitem__
        violating, quiet = owners[times[owners] != NEVER], owners[durations[owners] != _NONE]
        self._registry.extend_episodes(
            map(get_episode, violating.tolist()), times[violating].tolist()
        )
        for owner, duration in zip(quiet.tolist(), durations[quiet].tolist(), strict=True):
            self._registry.report_normal(get_episode(owner), duration)
        times[violating], durations[quiet] = NEVER, _NONE


@compile_kernel(cache=True)
def _split_runs(events: Records, owner_count: int) -> tuple[Records, Ints, Ints, int]:
    """Return the runs in order of their first events, and each event's successor in its run.

    Also return the owners that have events, and the earliest timestamp of a violation.
    """
    runs, next_events = np.empty(len(events), _RUN_DTYPE), np.empty(len(events), np.int64)
    latest_runs, owners = np.empty(owner_count, np.int64), np.empty(owner_count, np.int64)
    for owner in range(owner_count):
        latest_runs[owner] = _NONE
    run_count, owner_count, min_time = 0, 0, FOREVER
    for index in range(len(events)):
        event = events[index]
        if NORMAL < event.kind <= NO_VALUE:
            min_time = min(min_time, event.time)
        if latest_runs[event.owner] == _NONE:
            owners[owner_count], owner_count = event.owner, owner_count + 1
        else:
            run = runs[latest_runs[event.owner]]
            last = events[run.last_event]
            is_same_rule = last.kind == event.kind and last.rule == event.rule
            if is_same_rule and last.state == event.state and last.time <= event.time:
                next_events[run.last_event] = index
                run.last_event, run.event_count = index, run.event_count + 1
                run.max_magnitude = max(run.max_magnitude, event.magnitude)
                continue
        run, latest_runs[event.owner] = runs[run_count], run_count
        run.first_event = run.last_event = index
        run.event_count, run.max_magnitude, run_count = 1, event.magnitude, run_count + 1
    return runs[:run_count], next_events, owners[:owner_count], min_time


@compile_kernel(cache=True)
def _skip_runs(events: Records, runs: Records, start: int, owners: Records, bounds: Records) -> int:
    """Add the routine runs from `start` on to `owners`, and return the index of the next run."""
    for index in range(start, len(runs)):
        run = runs[index]
        first, last = events[run.first_event], events[run.last_event]
        owner = owners[first.owner]
        if first.kind == NORMAL and last.since < owner.max_quiet_duration:
            owner.quiet_duration = last.since
            continue
        if not NORMAL < first.kind <= NO_VALUE:
            return index
        bound = bounds[first.rule * _KIND_COUNT + first.kind]
        if not (
            first.since >= owner.start
            and last.time < owner.deadline
            and first.column == bound.column
            and first.state == bound.state
            and run.max_magnitude <= bound.max_magnitude
        ):
            return index
        owner.last_time, owner.quiet_duration = max(owner.last_time, last.time), _NONE
    return len(runs)


@compile_kernel(cache=True)
def _list_events(next_events: Ints, first_event: int, event_count: int) -> Ints:
    indices = np.empty(event_count, np.int64)
    for position in range(event_count):
        indices[position] = next_events[indices[position - 1]] if position else first_event
    return indices
