"""Reads the event log on a connection of its own, so that a search does not pause the main loop."""

import sqlite3
from collections.abc import Collection, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

import msgspec
from msgspec import UNSET

from midwatch.daemon.runtime.status import AuditRecord
from midwatch.daemon.store.database import SqlValue
from midwatch.daemon.store.event_log import add_episode_details
from midwatch.engine.message import EpisodeMessage

_decode_message = partial(msgspec.json.decode, type=EpisodeMessage)


class EventReader:
    """Thread-safe. It sees only committed records."""

    def __init__(self, database_path: Path) -> None:
        self._uri = f"{database_path.absolute().as_uri()}?mode=ro"

    def read_episodes(self, source: str | None) -> Iterator[EpisodeMessage]:
        """Yield the newest message of each episode, in no particular order."""
        query = (
            "SELECT message FROM changes WHERE (?1 IS NULL OR source = ?1)"
            " AND number IN (SELECT max(number) FROM changes GROUP BY episode_id)"
        )
        return (_decode_message(message) for (message,) in self.query_rows(query, source))

    def find_episodes(self, episode_ids: Collection[str]) -> dict[str, EpisodeMessage]:
        """Return the newest message of each of `episode_ids` that is still in the log."""
        query = (
            "SELECT episode_id, message FROM changes"
            " WHERE episode_id IN (SELECT value FROM json_each(?)) ORDER BY number"
        )
        rows = self.query_rows(query, msgspec.json.encode(list(episode_ids)).decode())
        return {episode_id: _decode_message(message) for episode_id, message in rows}

    def read_audit_records(
        self, source: str | None = None, episode_id: str | None = None
    ) -> list[AuditRecord]:
        """Return the records newest first. Those of format 1 get their episode's details."""
        query = (
            "SELECT record FROM audit WHERE (?1 IS NULL OR source = ?1)"
            " AND (?2 IS NULL OR episode_id = ?2) ORDER BY number DESC"
        )
        rows = self.query_rows(query, source, episode_id)
        records = [msgspec.json.decode(record, type=AuditRecord) for (record,) in rows]
        incomplete_ids = {
            index: record.details.episode_id
            for index, record in enumerate(records)
            if record.details.episode_id and record.details.summary is UNSET
        }
        episodes = self.find_episodes(set(incomplete_ids.values()))
        for index, incomplete_id in incomplete_ids.items():
            if episode := episodes.get(incomplete_id):
                details = add_episode_details(records[index].details, episode)
                records[index] = msgspec.structs.replace(records[index], details=details)
        return records

    def query_rows(self, sql: str, *parameters: SqlValue) -> Iterator[sqlite3.Row]:
        with closing(sqlite3.connect(self._uri, uri=True)) as connection:
            yield from connection.execute(sql, parameters)
