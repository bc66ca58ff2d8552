"""Describes the open episodes to `continuation_kernel`, and reports its routine findings.

The tables are derived from the episodes and the conditions, so they are not stored.
"""

import math
from collections.abc import Iterable

import numpy as np

from midwatch.detectors.protocol import ChannelKind
from midwatch.engine.alarms.attribution import NO_FINDING
from midwatch.engine.alarms.continuation_kernel import COLUMN_DTYPE, EPISODE_DTYPE, MEMBER_DTYPE
from midwatch.engine.alarms.statistics import EpisodeStatistics
from midwatch.engine.episodes.episode import Episode
from midwatch.engine.episodes.registry import EpisodeRegistry
from midwatch.engine.message import SEVERITIES
from midwatch.engine.telemetry.channels import Channels
from midwatch.engine.telemetry.encoded_batch import Records, extend_records
from midwatch.engine.times import FOREVER, NEVER


class Continuations:
    def __init__(
        self,
        channels: Channels,
        registry: EpisodeRegistry,
        statistics: EpisodeStatistics,
        new_level_after: int,
    ) -> None:
        self._channels = channels
        self._registry = registry
        self._statistics = statistics
        self._new_level_after = new_level_after
        self._column_records = np.zeros(0, COLUMN_DTYPE)
        self._episode_records = np.zeros(0, EPISODE_DTYPE)
        self._member_records = np.zeros(0, MEMBER_DTYPE)
        self._conditions: Records | None = None  # Those that `_member_records` describes.
        self._episodes: list[Episode] = []
        self._members: list[tuple[str, str]] = []  # The episode id and channel of each condition.
        self._member_indices: dict[str, list[int]] = {}  # By episode id.
        self._revisions: dict[str, int] = {}  # At which each episode's members were described.

    @property
    def tables(self) -> tuple[Records, Records, Records]:
        return self._column_records, self._episode_records, self._member_records

    def reset_columns(self, marked_channels: Iterable[str]) -> None:
        """Describe the columns for a new block, and undo `skip_findings`."""
        channels, known_count = self._channels, len(self._column_records)
        self._column_records = records = extend_records(self._column_records, len(channels))
        for column in range(known_count, len(channels)):
            clamp, record = channels.configured[column].clamp_learned_severity, records[column]
            record["min_severity"] = SEVERITIES.index(clamp(SEVERITIES[0]))
            record["max_severity"] = SEVERITIES.index(clamp(SEVERITIES[-1]))
        records["is_state"] = channels.traits["kind"] == ChannelKind.STATE
        records["notified_until"], records["is_marked"] = NEVER, False
        for name in marked_channels:
            records["is_marked"][list(channels.get_columns(name))] = True

    def skip_findings(self, column: int, until: int) -> None:
        """Let no finding of `column` in this block start an episode before `until`."""
        self._column_records["notified_until"][column] = until

    def invalidate_episode(self, episode: Episode) -> None:
        self._revisions.pop(episode.id, None)

    def update_tables(self, conditions: Records, time: int) -> None:
        """Prepare `tables` for findings from the timestamp `time` on."""
        if conditions is not self._conditions:
            self._index_conditions(conditions)
        records = []
        for episode in self._episodes:
            if self._revisions.get(episode.id) != episode.revision:
                self._describe_members(episode)
            # The first finding after `new_level_after` is reported as a lasting change.
            lasting_time = episode.detected_at + self._new_level_after
            deadline = min(
                self._registry.find_extension_deadline(episode, time),
                lasting_time if episode.end < lasting_time else FOREVER,
            )
            severity = SEVERITIES.index(episode.severity)
            records.append((deadline, severity, NEVER, False, False, NO_FINDING, NO_FINDING))
        self._episode_records = np.array(records, EPISODE_DTYPE)

    def report_routine_findings(self) -> None:
        """Apply the kernel's output since `update_tables` to the episodes and their statistics."""
        last_times = self._episode_records["last_time"].tolist()
        for episode, time in zip(self._episodes, last_times, strict=True):
            if time != NEVER:
                self._registry.extend_episodes([episode], [time])
        members = self._member_records
        if len(indices := members["has_new_extreme"].nonzero()[0]):
            members["has_new_extreme"] = False
            extremes = (members[name][indices] for name in ("min_value", "max_value", "peak_ratio"))
            for index, *values in zip(*map(np.ndarray.tolist, (indices, *extremes)), strict=True):
                episode_id, channel = self._members[index]
                self._statistics[episode_id][channel].add_extremes(*values)

    def _index_conditions(self, conditions: Records) -> None:
        names, episode_ids = self._channels.names, conditions["episode_id"].astype(str).tolist()
        channels = [names[column] for column in conditions["column"].tolist()]
        self._members = list(zip(episode_ids, channels, strict=True))
        self._conditions, self._member_indices, self._revisions = conditions, {}, {}
        for index in np.flatnonzero(~conditions["is_closed"]).tolist():
            self._member_indices.setdefault(episode_ids[index], []).append(index)
        self._episodes = [self._registry.episodes[key] for key in self._member_indices]
        self._member_records = members = np.zeros(len(conditions), MEMBER_DTYPE)
        members["min_value"], members["max_value"] = np.inf, -np.inf
        for episode_index, indices in enumerate(self._member_indices.values()):
            members["episode"][indices] = episode_index

    def _describe_members(self, episode: Episode) -> None:
        indices, members = self._member_indices[episode.id], self._member_records
        channels = [self._members[index][1] for index in indices]
        magnitudes = [episode.notified_magnitudes.get(channel, {}) for channel in channels]
        members["notified_low"][indices] = [sides.get("low", -math.inf) for sides in magnitudes]
        members["notified_high"][indices] = [sides.get("high", -math.inf) for sides in magnitudes]
        readings = map(episode.readings.get, channels)
        members["is_spike"][indices] = [
            reading is not None and reading.change == "spike" for reading in readings
        ]
        self._revisions[episode.id] = episode.revision
