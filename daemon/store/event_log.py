"""The stored record of episode messages, operator actions and recent rejects."""

from collections import deque

import msgspec

from midwatch.daemon.runtime.status import AuditDetails, AuditRecord, RejectRecord
from midwatch.daemon.store.database import Database, SqlValue
from midwatch.engine.message import EpisodeMessage

_TABLES = ("changes", "audit")
MAX_ROWS_PER_TABLE = 100_000
MAX_REJECTS_PER_REASON = 20  # Per reason, so that a flood of one reason evicts no other.


class EventLog:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._rejects: dict[str, deque[RejectRecord]] = {}
        for reject in reversed(database.get_note("rejects", list[RejectRecord], [])):
            self.add_reject(reject)
        self._rejects_changed = False

    def add_message(self, message: EpisodeMessage) -> None:
        self._database.queue_write(
            "INSERT OR IGNORE INTO changes VALUES (NULL, ?, ?, ?, ?)",
            message.source,
            message.episode_id,
            message.message_id,
            msgspec.json.encode(message),
        )

    def has_message(self, message: EpisodeMessage) -> bool:
        query = "SELECT 1 FROM changes WHERE message_id = ?"
        return bool(list(self._database.query_rows(query, message.message_id)))

    def get_episode_messages(self, episode_id: str) -> list[EpisodeMessage]:
        return self._query_messages("episode_id = ? ORDER BY number", episode_id)

    def get_recent_episodes(self, limit: int, source: str | None) -> list[EpisodeMessage]:
        """Return the newest message of each episode, newest first."""
        return self._query_messages(
            "(? IS NULL OR source = ?) AND number = (SELECT max(number) FROM changes AS later"
            " WHERE later.episode_id = changes.episode_id) ORDER BY number DESC LIMIT ?",
            source,
            source,
            limit,
        )

    def add_audit_record(self, record: AuditRecord) -> None:
        episode_id = record.details.episode_id
        self._database.queue_write(
            "INSERT INTO audit VALUES (NULL, ?, ?, ?)",
            record.source,
            None if episode_id is msgspec.UNSET else episode_id,
            msgspec.json.encode(record),
        )

    def add_reject(self, reject: RejectRecord) -> None:
        self._rejects.setdefault(reject.reason, deque(maxlen=MAX_REJECTS_PER_REASON)).append(reject)
        self._rejects_changed = True

    def get_rejects(self) -> list[RejectRecord]:
        rejects = [reject for queue in self._rejects.values() for reject in queue]
        return sorted(rejects, key=lambda reject: reject.at)[::-1]

    def copy_source_from(self, other: EventLog, source: str) -> None:
        for table in _TABLES:
            query = f"SELECT * FROM {table} WHERE source = ? ORDER BY number"
            for _, *row in other._database.query_rows(query, source):
                placeholders = ", ".join("?" * len(row))
                self._database.queue_write(
                    f"INSERT OR IGNORE INTO {table} VALUES (NULL, {placeholders})", *row
                )

    def delete_source(self, source: str) -> None:
        for table in _TABLES:
            self._database.queue_write(f"DELETE FROM {table} WHERE source = ?", source)

    def flush_and_prune(self) -> None:
        """Queue a write of the rejects, and the deletion of rows beyond MAX_ROWS_PER_TABLE."""
        if self._rejects_changed:
            self._rejects_changed = False
            self._database.set_note("rejects", self.get_rejects())
        for table in _TABLES:
            self._database.queue_write(
                f"DELETE FROM {table} WHERE number <= (SELECT max(number) FROM {table}) - ?",
                MAX_ROWS_PER_TABLE,
            )

    def _query_messages(self, condition: str, *parameters: SqlValue) -> list[EpisodeMessage]:
        rows = self._database.query_rows(
            f"SELECT message FROM changes WHERE {condition}", *parameters
        )
        return [msgspec.json.decode(message, type=EpisodeMessage) for (message,) in rows]


def add_episode_details(details: AuditDetails, episode: EpisodeMessage) -> AuditDetails:
    return msgspec.structs.replace(
        details,
        episode_id=episode.episode_id,
        channel=episode.channel,
        episode_channels=episode.channels,
        subsystem=episode.subsystem,
        severity=episode.severity,
        summary=episode.summary,
    )
