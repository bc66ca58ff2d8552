"""Follows the channels of learned episodes, and reports how each episode ends."""

import msgspec
import numpy as np

from midwatch.detectors.protocol import Bools, ChannelKind
from midwatch.engine.alarms.baselines import compute_baseline, compute_known_bounds
from midwatch.engine.alarms.conditions import CONDITION_DTYPE, Status
from midwatch.engine.alarms.history import NOISE, ChannelHistory
from midwatch.engine.episodes.episode import Episode
from midwatch.engine.episodes.registry import EpisodeRegistry
from midwatch.engine.episodes.state_machine import Condition
from midwatch.engine.message import CloseReason
from midwatch.engine.telemetry.channels import Channels
from midwatch.engine.telemetry.encoded_batch import Record, Records
from midwatch.engine.times import FOREVER, MONTH, NEVER

# How long a `new_level` can be corrected, not counting the time that a sensor stays stuck. After
# a month, a return may be the next season, and is a change of its own.
_CORRECTION_DURATION = MONTH


class RecoveryState(msgspec.Struct):
    history: ChannelHistory = msgspec.field(default_factory=ChannelHistory)
    conditions: Records = msgspec.field(default_factory=lambda: np.zeros(0, CONDITION_DTYPE))
    last_change_time: int = NEVER  # When a change was last found to be lasting.


class RecoveryMonitor:
    def __init__(self, channels: Channels, registry: EpisodeRegistry, state: RecoveryState) -> None:
        self._channels = channels
        self._registry = registry
        self._state = state
        self._set_conditions(state.conditions)

    def compute_baseline(self, column: int) -> Record:
        level = sum(bool(condition["in_alarm"]) for condition in self.find_conditions(column))
        is_state = self._channels.traits["kind"][column] == ChannelKind.STATE
        return compute_baseline(self._state.history, column, level, is_state)

    def find_conditions(self, column: int) -> list[Record]:
        """Return writable views of the conditions of `column`, oldest first."""
        return [self._state.conditions[index] for index in self._indices_by_column.get(column, ())]

    def add_conditions(self, episode: Episode, conditions: Records) -> None:
        conditions["episode_id"] = episode.id
        parts = [self._state.conditions, conditions]
        self._set_conditions(np.concatenate(parts, dtype=CONDITION_DTYPE))  # Promotion is slow.

    def review_changes(self, time: int) -> list[int]:
        """Report the conditions that changed in the row at `time`.

        Return the columns that went wrong again at a new level.
        """
        for episode in self._find_episodes(self._state.conditions["has_changed"]):
            review = self._review_episode if episode.is_open else self._review_new_level
            review(episode, time)
        return self._drain_new_faults()

    def follow_clock_step(self, time: int, step: int) -> None:
        """Move the conditions to the new clock, if `time` of the next row shows a reset."""
        conditions = self._state.conditions
        if len(conditions) and time < (previous_time := int(conditions["row_time"].max())):
            size = previous_time + step - time
            conditions["row_time"] -= size
            conditions["abnormal_time"] -= size
            for episode in self._find_episodes(np.ones(len(conditions), bool)):
                episode.clock_offset += size

    def close_episodes(self) -> None:
        """Close every episode, because the stream has ended."""
        for episode in self._find_episodes(~self._state.conditions["is_closed"]):
            conditions = self._get_conditions(episode)
            # One period began and ended after the last abnormal row.
            is_normal = ~conditions["in_alarm"] & (conditions["normal_period_count"] > 1)
            is_normal &= conditions["mismatch_count"] == 0
            is_normal &= ~np.isnan(conditions["baseline"]["low"])
            self._registry.close_episode(episode, "recovered" if is_normal.all() else "no_data")
        self._set_conditions(self._state.conditions[:0])

    def discard_noise(self) -> None:
        """Stop comparing the change between rows, because the grid's step has changed."""
        self._state.history.discard_noise()
        self._state.conditions["baseline"]["feature_bounds"][:, :, NOISE] = np.nan
        self._state.conditions["known_bounds"][:, NOISE] = np.nan

    def _drain_new_faults(self) -> list[int]:
        """Return the columns whose newest condition has `has_new_fault`, and clear every flag."""
        flags, columns = self._state.conditions["has_new_fault"], self._state.conditions["column"]
        indices = np.flatnonzero(flags).tolist()
        flags[indices] = False
        return [
            int(columns[index])
            for index in indices
            if index == self._indices_by_column[columns[index]][-1]
        ]

    def _review_episode(self, episode: Episode, time: int) -> None:
        conditions, registry = self._get_conditions(episode), self._registry
        statuses = set(conditions["status"].tolist())
        if not statuses.isdisjoint((Status.ABNORMAL, Status.NORMAL)):
            self._report_condition(episode, conditions, time)
        elif Status.SETTLED in statuses:
            self._state.last_change_time = time
            registry.close_episode(episode, "new_level")
            for index in np.flatnonzero(self._select_episode(episode.id)):
                _record_new_level(self._state.conditions[index])
        else:
            registry.close_episode(episode, _choose_close_reason(conditions))
            self._remove_conditions(episode.id)

    def _review_new_level(self, episode: Episode, time: int) -> None:
        conditions = self._get_conditions(episode)
        is_recovered = (conditions["status"] == Status.RECOVERED).all()
        if (conditions["status"] == Status.EXPIRED).any() or (
            is_recovered and _choose_close_reason(conditions) != "recovered"
        ):
            self._remove_conditions(episode.id)
        elif is_recovered:
            self._state.last_change_time = time
            episode.extend_end(int(conditions["abnormal_time"].max()))
            self._registry.close_episode(episode, "recovered")
            for index in np.flatnonzero(self._select_episode(episode.id)):
                self._share_recovery(int(index))
            self._remove_conditions(episode.id)
        elif all(map(_is_distinct_level, conditions)):
            self._report_condition(episode, conditions, time)

    def _report_condition(self, episode: Episode, conditions: Records, time: int) -> None:
        """Report a change of `in_alarm`. Only a correction moves the `end` of a closed episode."""
        if not conditions["in_alarm"].any():
            if episode.is_open:
                episode.extend_end(int(conditions["abnormal_time"].max()))
            self._registry.report_normal(episode, int(conditions["normal_duration"].min()))
        elif episode.condition not in (Condition.VIOLATING, Condition.NEW_LEVEL):
            self._registry.report_violation(episode, time)

    def _share_recovery(self, index: int) -> None:
        """Apply a return to the original level to the channel's later episodes too."""
        recovered, later = self._state.conditions[index], self._state.conditions[index + 1 :]
        is_same_column = later["column"] == recovered["column"]
        for name in set(CONDITION_DTYPE.names or ()) - {"episode_id", "is_closed", "status"}:
            later[name][is_same_column] = recovered[name]

    def _set_conditions(self, conditions: Records) -> None:
        self._state.conditions = conditions
        self._indices_by_column: dict[int, list[int]] = {}
        for index, column in enumerate(conditions["column"].tolist()):
            self._indices_by_column.setdefault(column, []).append(index)

    def _select_episode(self, episode_id: str) -> Bools:
        return np.asarray(self._state.conditions["episode_id"] == episode_id.encode())

    def _get_conditions(self, episode: Episode) -> Records:
        return self._state.conditions[self._select_episode(episode.id)]

    def _remove_conditions(self, episode_id: str) -> None:
        self._set_conditions(self._state.conditions[~self._select_episode(episode_id)])

    def _find_episodes(self, mask: Bools) -> list[Episode]:
        """Return the episodes of the conditions in `mask`, and forget any that were pruned."""
        episodes = []
        for key in dict.fromkeys(self._state.conditions["episode_id"][mask].tolist()):
            if episode := self._registry.episodes.get(key.decode()):
                episodes.append(episode)
            else:
                self._remove_conditions(key.decode())
        return episodes


def _choose_close_reason(conditions: Records) -> CloseReason:
    """Choose for an episode whose channels are all RECOVERED or UNKNOWN."""
    # A channel that resumes after being stuck matches an older baseline, not its previous value.
    stuck_values = conditions["baseline"]["stuck_value"]
    if np.any(~np.isnan(stuck_values) & (stuck_values != conditions["alarm_value"])):
        return "new_level"
    return "no_data" if np.any(conditions["status"] == Status.UNKNOWN) else "recovered"


def _is_distinct_level(condition: Record) -> bool:
    """Return False if a few rows cannot tell the new level from the baseline."""
    (low, high), baseline = condition["settled_range"], condition["baseline"]
    return not (low < high and low <= baseline["max_value"] and high >= baseline["min_value"])


def _record_new_level(condition: Record) -> None:
    low, high = condition["window_ranges"].min(), condition["window_ranges"].max()
    is_settled = condition["status"] == Status.SETTLED
    condition["is_closed"] = True
    condition["settled_range"] = (low, high) if is_settled else np.nan
    # The return of a stuck sensor is its recovery, whatever it then reads.
    condition["known_bounds"] = (
        compute_known_bounds(condition["baseline"], condition["window_features"])
        if is_settled and low < high
        else np.nan
    )
    condition["remaining_duration"] = _CORRECTION_DURATION if is_settled else FOREVER
