"""A source's episodes: applies check reports and operator actions, and queues the messages.

Checks report facts, and `state_machine` decides what is published and notified. A report or an
action on one episode visits no other episode.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from hashlib import blake2b

import msgspec
import numpy as np

from midwatch.detectors.protocol import Floats, Ints
from midwatch.engine.actions import Acknowledge, EpisodeAction, Mark, Shelve, Unmark, Unshelve
from midwatch.engine.episodes.episode import Episode, EpisodeKind, Reading
from midwatch.engine.episodes.incidents import Incidents, get_detection_order
from midwatch.engine.episodes.shelves import Shelves
from midwatch.engine.episodes.state_machine import (
    STABLE_DURATION,
    TRANSITIONS,
    Condition,
    Event,
    Output,
    get_return_delay,
)
from midwatch.engine.errors import InputError
from midwatch.engine.message import SEVERITIES, CloseReason, EpisodeMessage, Severity
from midwatch.engine.settings.schema import EngineSettings
from midwatch.engine.times import MONTH, NEVER

_MIN_CLOSED_EPISODES = 300  # Retained whatever their age, so that they can still be marked.
_MAX_CLOSED_EPISODES = 5000
_MAX_MARKS = 1000
# Pruning visits every episode, so it waits until this fraction of them has closed.
_PRUNE_FRACTION = 1 / 32


class EpisodeRegistryState(msgspec.Struct):
    episodes: dict[str, Episode] = {}
    shelves: dict[str, Shelve] = {}
    past_windows: list[Shelve] = []
    marks: dict[str, Mark] = {}  # By episode id.
    occurrence_counts: dict[str, int] = {}  # By `Episode.problem_key`.
    unpruned_close_count: int = 0
    now: int = 0  # The latest wall-clock time seen.
    received_at: int = 0  # The wall-clock time of the latest samples.


class EpisodeRegistry:
    def __init__(self, source: str, settings: EngineSettings, state: EpisodeRegistryState) -> None:
        self._source = source
        self._settings = settings
        self._state = state
        self.episodes, self.marks, self.shelves = state.episodes, state.marks, state.shelves
        self.messages: list[EpisodeMessage] = []
        self._shelves = Shelves(state.shelves, state.past_windows)
        self._without_incident = [
            episode for episode in self.episodes.values() if not episode.incident_id
        ]
        self._shelf_timer: int = NEVER
        self._unfinished: list[Episode] = []
        self._rebuild_index()
        self._reset_shelf_timer()

    @property
    def has_shelves(self) -> bool:
        """Whether there is any, including a past window."""
        return bool(self.shelves or self._state.past_windows)

    def open_episode(
        self,
        kind: EpisodeKind,
        readings: Iterable[Reading],
        severity: Severity,
        *,
        epoch: int,
        start: int,
        detected_at: int,
        end: int | None = None,
        playback: bool = False,
        known_as: str | None = None,
    ) -> Episode:
        by_channel = {reading.channel or "": reading for reading in readings}
        subject = "" if kind == "learned" else next(iter(by_channel))
        identity = repr((self._source, playback, epoch, kind, subject, int(detected_at)))
        while (
            episode_id := blake2b(identity.encode(), digest_size=8).hexdigest()
        ) in self.episodes:
            identity += "+"
        episode = self.episodes[episode_id] = Episode(
            id=episode_id,
            kind=kind,
            epoch=epoch,
            playback=playback,
            onset=int(start),
            start=int(start),
            detected_at=int(detected_at),
            end=int(detected_at if end is None else end),
            severity=severity,
            readings=by_channel,
            known_as=known_as,
        )
        episode.record_notified(by_channel.values(), episode.detected_at)
        episode.latency = self._state.received_at - episode.end
        self._by_subject[kind, subject].append(episode)
        self._unfinished.append(episode)
        self._without_incident.append(episode)
        self._count_occurrence(episode)
        episode.shelved = self._check_coverage(episode)
        self.messages.append(episode.to_message(self._source))
        return episode

    def report_violation(
        self,
        episode: Episode,
        time: int,
        readings: Collection[Reading] = (),
        severity: Severity | None = None,
    ) -> None:
        """Record that the condition holds at the timestamp `time`.

        A reading replaces its channel's stored one only if it is notified.
        """
        previous_severity = episode.severity
        episode.severity = max(
            previous_severity, severity or previous_severity, key=SEVERITIES.index
        )
        is_more_severe = episode.severity != previous_severity
        worse_readings = [
            reading
            for reading in readings
            if is_more_severe or reading.magnitude > episode.get_escalation_threshold(reading)
        ]
        time, is_recurrence = int(time), not episode.in_alarm
        output = _apply_event(
            episode, Event.ESCALATION if is_more_severe or worse_readings else Event.VIOLATION
        )
        # A late sample must not shelve a violation that continues.
        if episode.is_open and episode.extend_end(time):
            episode.latency = self._state.received_at - time
        episode.record_notified(worse_readings, time)
        if output is Output.NOTIFY:
            self._shelves.remove_episode_shelves(episode, self._state.now)
        was_shelved, episode.shelved = episode.shelved, self._check_coverage(episode)
        # What an operator acknowledged, or was never notified of, does not cover a recurrence.
        is_released = was_shelved and not episode.shelved and not episode.acknowledged
        if readings and (is_released or (is_recurrence and episode.acknowledged)):
            episode.notified_magnitudes.clear()
            episode.record_notified(readings, time)
        if is_recurrence:
            self._count_occurrence(episode)
        should_notify = (
            output is Output.NOTIFY
            or (output is Output.NOTIFY_IF_ACKNOWLEDGED and episode.acknowledged)
            or is_released
        )
        if output is not Output.NONE or was_shelved != episode.shelved:
            self._emit_update(episode, notify=should_notify)

    def report_violations(
        self,
        episode: Episode,
        times: Ints,
        magnitudes: Floats,
        build_reading: Callable[[int], Reading],
        severity: Severity | None = None,
    ) -> None:
        """Like `report_violation` for each sample of a run with one channel, type and scale.

        `times` is ascending. `build_reading(index)` is called only where the outcome can change.
        """
        index, last = 0, len(times) - 1
        while index <= last:
            reading = build_reading(index)
            self.report_violation(episode, int(times[index]), [reading], severity)
            boundary = self._shelves.find_next_window_boundary(int(times[index]))
            stop = min(int(np.searchsorted(times, boundary)), last)
            is_worse = magnitudes[index + 1 : stop] > episode.get_escalation_threshold(reading)
            index = index + 1 + int(is_worse.argmax()) if is_worse.any() else max(stop, index + 1)

    def find_extension_deadline(self, episode: Episode, time: int) -> int:
        """Return the timestamp before which violations from `time` on only extend `episode`.

        That holds for those that are neither more severe nor materially worse, so reporting the
        last of them is equivalent to reporting all. NEVER means that the next must be reported.
        """
        now = self._state.now
        if (
            not (episode.is_open and episode.in_alarm)
            or episode.clock_offset
            or episode.shelved != self._shelves.is_covered(episode, now)
        ):
            return NEVER
        # A report moves the episode's telemetry time, which decides whether a window covers it.
        offset = 0 if episode.playback else now - self._state.received_at
        telemetry_time = episode.estimate_telemetry_time(now)
        boundary = self._shelves.find_next_window_boundary(min(time + offset, telemetry_time))
        return boundary - offset if telemetry_time < boundary else NEVER

    def extend_episodes(self, episodes: Iterable[Episode], times: Iterable[int]) -> None:
        """Report a violation of each episode, at a time before `find_extension_deadline`."""
        violating, received_at = Condition.VIOLATING, self._state.received_at
        for episode, time in zip(episodes, times, strict=True):
            if episode.shelved:  # The report schedules the next check of its shelf.
                self.report_violation(episode, time)
                continue
            if episode.condition is not violating:
                _apply_event(episode, Event.VIOLATION)
            if time >= episode.end:
                episode.end, episode.latency = time, received_at - time

    def report_normal(self, episode: Episode, quiet_duration: int) -> None:
        """Record that every channel has been observed to be normal for `quiet_duration`."""
        is_confirmed = quiet_duration >= get_return_delay(episode.return_count)
        if _apply_event(episode, Event.RETURN if is_confirmed else Event.QUIET) is Output.PUBLISH:
            episode.return_count += 1
            self._emit_update(episode)
        if quiet_duration >= STABLE_DURATION:
            episode.return_count = 0

    def close_episode(self, episode: Episode, reason: CloseReason) -> None:
        """Close `episode`, or correct one that closed as `new_level` to `recovered`."""
        _apply_event(episode, Event[reason.upper()])
        episode.close_reason = reason
        self._state.unpruned_close_count += 1
        self._emit_update(episode)

    def expire_episode(self, episode: Episode) -> bool:
        """Close `episode` as `no_data` if an operator has seen it. Return True if it closed."""
        if episode.acknowledged:
            self.close_episode(episode, "no_data")
        return episode.acknowledged

    def get_episodes(self, kind: EpisodeKind, channel: str = "") -> list[Episode]:
        """Return episodes in order of opening. Learned episodes are indexed under channel ""."""
        return self._by_subject.get((kind, channel), [])

    def get_active_message(self, episode_id: str) -> EpisodeMessage | None:
        self._assign_incidents()
        episode = self.episodes.get(episode_id)
        return episode.to_message(self._source) if episode and episode.is_active else None

    def list_messages(self, *, active: bool) -> list[EpisodeMessage]:
        self._assign_incidents()
        return [
            episode.to_message(self._source)
            for episode in self.episodes.values()
            if (episode.is_active if active else episode.is_open)
        ]

    def drain_messages(self) -> list[EpisodeMessage]:
        """Return the pending messages, and clear them."""
        self._assign_incidents()
        messages, self.messages = self.messages, []
        return messages

    def record_clock_step(self, size: int) -> None:
        """Record a step back by `size`. Learned episodes follow it later, with their stream."""
        for episode in self._list_unfinished_episodes():
            if episode.kind != "learned" and not episode.playback:
                episode.clock_offset += size

    def record_arrival(self, now: int) -> None:
        """Advance the wall clock to the arrival time of the samples that are checked next."""
        self.set_wall_clock(now)
        self._state.received_at = now

    def set_wall_clock(self, now: int) -> bool:
        """Advance the wall clock. Return True if a shelf may have started or ended."""
        self._state.now = max(now, self._state.now)
        if self._state.now < self._shelf_timer:
            return False
        for shelf in self._shelves.remove_expired(self._state.now):
            if shelf.episode_id is not None:
                self._refresh_covered_episodes(shelf)
        for episode in self._list_unfinished_episodes():
            self._refresh_shelved(episode)
        self._reset_shelf_timer()
        return True

    def apply_action(self, action: EpisodeAction) -> None:
        """Raises InputError if `action` is invalid."""
        if isinstance(action, Unshelve):
            if action.shelf_id not in self.shelves:
                raise InputError(f"{self._source} has no shelf {action.shelf_id}")
            shelf = self._shelves.remove_shelf(action.shelf_id, action.at)
            self.set_wall_clock(action.at)
            self._refresh_covered_episodes(shelf)
        elif isinstance(action, Unmark):
            if self.marks.pop(action.episode_id, None) is None:
                raise InputError(f"episode {action.episode_id} is not marked")
        elif isinstance(action, Shelve):
            self._add_shelf(action)
        elif isinstance(action, Acknowledge):
            self._acknowledge_episode(self._get_episode(action.episode_id))
        else:
            self._add_mark(action)
        self.set_wall_clock(action.at)

    def prune_episodes(self, time: int | None) -> list[str]:
        """Discard old closed episodes, and return their ids."""
        episode_count, state = len(self.episodes), self._state
        if (
            episode_count <= _MIN_CLOSED_EPISODES + len(self.marks)
            or state.unpruned_close_count < _PRUNE_FRACTION * episode_count
        ):
            return []
        state.unpruned_close_count = 0
        retention_start = (
            NEVER if time is None else time - max(self._settings.training.window, MONTH)
        )
        inactive = [
            episode
            for episode in self.episodes.values()
            if not episode.is_active and episode.id not in self.marks
        ]
        expired_ids = [
            episode.id
            for rank, episode in enumerate(reversed(inactive))
            # A recent new level can still be corrected.
            if (rank >= _MAX_CLOSED_EPISODES and episode.close_reason != "new_level")
            or (rank >= _MIN_CLOSED_EPISODES and episode.end < retention_start)
        ]
        for episode_id in expired_ids:
            del self.episodes[episode_id]
        if expired_ids:
            self._rebuild_index()
        return expired_ids

    def _list_unfinished_episodes(self) -> list[Episode]:
        """Return the episodes that are active, or can become so: a new level may notify again."""
        self._unfinished = [
            episode for episode in self._unfinished if episode.condition is not Condition.CLOSED
        ]
        return self._unfinished

    def _rebuild_index(self) -> None:
        self._unfinished = list(self.episodes.values())
        self._incidents = Incidents(self._source, self.episodes.values())
        self._by_subject: dict[tuple[EpisodeKind, str], list[Episode]] = defaultdict(list)
        for episode in self.episodes.values():
            subject = "" if episode.kind == "learned" else next(iter(episode.readings))
            self._by_subject[episode.kind, subject].append(episode)

    def _assign_incidents(self) -> None:
        """Assign in order of detection, because the order of opening depends on the block size."""
        if not self._without_incident:
            return
        self._without_incident.sort(key=get_detection_order)
        for episode in self._without_incident:
            self._incidents.assign_incident(episode)
        self._without_incident = []
        self.messages = [
            msgspec.structs.replace(
                message, incident_id=self.episodes[message.episode_id].incident_id
            )
            for message in self.messages
        ]

    def _count_occurrence(self, episode: Episode) -> None:
        counts, key = self._state.occurrence_counts, episode.problem_key
        episode.occurrence_count = counts[key] = counts.get(key, episode.occurrence_count) + 1

    def _get_episode(self, episode_id: str) -> Episode:
        if episode_id not in self.episodes:
            raise InputError(f"{self._source} has no recent episode {episode_id}")
        return self.episodes[episode_id]

    def _acknowledge_episode(self, episode: Episode) -> None:
        if not episode.acknowledged:
            episode.acknowledged = True
            self._emit_update(episode)

    def _add_mark(self, mark: Mark) -> None:
        episode = self._get_episode(mark.episode_id)
        if episode.kind != "learned":
            raise InputError(
                f"episode {episode.id} was not raised by a learned detector, so it cannot be "
                "marked: acknowledge it, shelve it or change the settings"
            )
        if len(self.marks) >= _MAX_MARKS and episode.id not in self.marks:
            raise InputError(f"{self._source} already has {_MAX_MARKS} marks: undo one first")
        self.marks[episode.id] = mark
        if mark.verdict == "nominal":
            self._acknowledge_episode(episode)

    def _add_shelf(self, shelf: Shelve) -> None:
        if shelf.episode_id is not None and not self._get_episode(shelf.episode_id).is_active:
            raise InputError(f"episode {shelf.episode_id} is over, so there is nothing to shelve")
        self._shelves.add_shelf(shelf)
        self.set_wall_clock(shelf.at)
        boundary = shelf.start if shelf.start > self._state.now else shelf.until
        self._shelf_timer = min(self._shelf_timer, boundary)
        self._refresh_covered_episodes(shelf)

    def _refresh_covered_episodes(self, shelf: Shelve) -> None:
        """Update the episodes that the start or end of `shelf` can affect."""
        if shelf.episode_id is None:
            for episode in self._list_unfinished_episodes():
                self._refresh_shelved(episode)
        elif shelf.episode_id in self.episodes:
            self._refresh_shelved(self.episodes[shelf.episode_id], has_own_shelf=True)

    def _refresh_shelved(self, episode: Episode, *, has_own_shelf: bool = False) -> None:
        if not episode.is_active or self._check_coverage(episode) == episode.shelved:
            return
        is_abnormal = episode.condition in (Condition.VIOLATING, Condition.NEW_LEVEL)
        # What ended inside a planned window stays shelved until its next violation.
        if not episode.shelved or is_abnormal or has_own_shelf:
            episode.shelved = not episode.shelved
            if is_released := not (episode.shelved or episode.acknowledged):
                # Readings that were replaced while shelved have not been notified.
                episode.notified_magnitudes = {
                    channel: {reading.violation_type: reading.magnitude}
                    for channel, reading in episode.readings.items()
                }
            self._emit_update(episode, notify=is_released)

    def _check_coverage(self, episode: Episode) -> bool:
        """Return True if a shelf covers `episode`, and schedule its next check."""
        is_covered = self._shelves.is_covered(episode, self._state.now)
        if is_covered and not episode.playback:
            telemetry_time = episode.estimate_telemetry_time(self._state.now)
            boundary = self._shelves.find_next_window_boundary(telemetry_time)
            self._shelf_timer = min(self._shelf_timer, boundary + episode.latency)
        return is_covered

    def _reset_shelf_timer(self) -> None:
        """Set the wall-clock time at which the coverage of an episode can next change."""
        self._shelf_timer = self._shelves.find_next_boundary(self._state.now)
        for episode in self._list_unfinished_episodes():
            if episode.shelved and episode.is_active:
                self._check_coverage(episode)

    def _emit_update(self, episode: Episode, *, notify: bool = False) -> None:
        if notify:
            episode.notification += 1
            episode.acknowledged = False
        episode.revision += 1
        self.messages.append(episode.to_message(self._source))


def _apply_event(episode: Episode, event: Event) -> Output:
    transitions = TRANSITIONS[episode.condition]
    if event not in transitions:
        raise ValueError(f"episode {episode.id}: {event.name} is invalid in {episode.condition}")
    episode.condition, output = transitions[event]
    return output
