"""The SQLite database. Writes are queued, and committed in one transaction."""

import sqlite3
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from midwatch.engine.errors import InputError
from midwatch.engine.storage.envelope import FORMAT_VERSION
lazy from midwatch.engine.storage.migrations.episodes import upgrade_message

type SqlValue = int | str | bytes | None

_MONITORING_LOG_TABLES = (
    "CREATE TABLE conditions (number INTEGER PRIMARY KEY, source TEXT NOT NULL, kind TEXT NOT NULL,"
    " text TEXT NOT NULL, start_time INTEGER NOT NULL, end_time INTEGER)",
    "CREATE INDEX open_conditions ON conditions (source, kind) WHERE end_time IS NULL",
    "CREATE TABLE change_times (number INTEGER PRIMARY KEY, time INTEGER)",
)
_SCHEMA_SQL = f"""
BEGIN;
CREATE TABLE notes (key TEXT PRIMARY KEY, value BLOB NOT NULL);
CREATE TABLE journal (position INTEGER PRIMARY KEY, entry BLOB NOT NULL);
CREATE TABLE checkpoints (
    source TEXT PRIMARY KEY, position INTEGER NOT NULL, flushed INTEGER NOT NULL,
    snapshot BLOB NOT NULL);
CREATE TABLE outbox (number INTEGER PRIMARY KEY, message BLOB NOT NULL);
CREATE TABLE changes (
    number INTEGER PRIMARY KEY, source TEXT NOT NULL, episode_id TEXT NOT NULL,
    message_id TEXT NOT NULL UNIQUE, message BLOB NOT NULL);
CREATE INDEX changes_by_episode ON changes (episode_id);
CREATE TABLE audit (
    number INTEGER PRIMARY KEY, source TEXT NOT NULL, episode_id TEXT, record BLOB NOT NULL);
{";".join(_MONITORING_LOG_TABLES)};
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""


class Statement(NamedTuple):
    sql: str
    parameters: Sequence[SqlValue]


class Database:
    """Not thread-safe. Queries see only committed writes."""

    def __init__(self, path: Path) -> None:
        self.damaged_file_path: Path | None = None  # Set if a damaged database was renamed.
        self._pending_writes: list[Statement] = []
        try:
            self._connection = _open_connection(path)
        except sqlite3.OperationalError as error:
            raise InputError(f"cannot open {path}: {error}") from None
        except sqlite3.DatabaseError:
            self.damaged_file_path = path.with_name(f"damaged-{int(time.time())}.sqlite")
            for suffix in ("-wal", "-shm", ""):
                if (file_path := Path(f"{path}{suffix}")).exists():
                    file_path.rename(f"{self.damaged_file_path}{suffix}")
            self._connection = _open_connection(path)

    @property
    def has_pending_writes(self) -> bool:
        return bool(self._pending_writes)

    def queue_write(self, sql: str, *parameters: SqlValue) -> None:
        self._pending_writes.append(Statement(sql, parameters))

    def commit(self, *extra_statements: Statement) -> None:
        """Commit the queued writes and `extra_statements`.

        Raises OSError on failure. The queued writes are then kept for the next attempt, and
        `extra_statements` are discarded.
        """
        if not (self._pending_writes or extra_statements):
            return
        try:
            with self._connection:
                self._connection.execute("BEGIN")
                for statement in (*self._pending_writes, *extra_statements):
                    self._connection.execute(statement.sql, statement.parameters)
        # Corruption raises DatabaseError instead, which ends the process. A restart recovers.
        except sqlite3.OperationalError as error:
            raise OSError(str(error)) from error
        self._pending_writes.clear()

    def query_rows(self, sql: str, *parameters: SqlValue) -> sqlite3.Cursor:
        return self._connection.execute(sql, parameters)

    def get_note[ValueT](self, key: str, value_type: type[ValueT], default: ValueT) -> ValueT:
        """Return the value of `key` in the notes table, or `default` if absent or undecodable."""
        for (value,) in self.query_rows("SELECT value FROM notes WHERE key = ?", key):
            try:
                return msgspec.msgpack.decode(value, type=value_type)
            except msgspec.DecodeError, ValueError, TypeError:
                break
        return default

    def set_note(self, key: str, value: object) -> None:
        self._pending_writes.append(build_note_statement(key, value))

    def close(self) -> None:
        self._connection.close()


def build_note_statement(key: str, value: object) -> Statement:
    return Statement("REPLACE INTO notes VALUES (?, ?)", (key, msgspec.msgpack.encode(value)))


def _open_connection(path: Path) -> sqlite3.Connection:
    connection = sqlite3.connect(path, isolation_level=None)
    try:
        (stored_version,) = connection.execute("PRAGMA user_version").fetchone()
        if stored_version > FORMAT_VERSION:
            raise InputError(
                f"{path} is in state format {stored_version}, from a newer Midwatch; "
                f"this one reads {FORMAT_VERSION}"
            )
        connection.execute("PRAGMA page_size = 16384")  # Most rows are large blobs.
        connection.execute("PRAGMA journal_mode = WAL")
        connection.execute("PRAGMA synchronous = FULL")  # A commit must survive power loss.
        connection.execute("PRAGMA secure_delete = OFF")  # Some builds rewrite every freed page.
        connection.execute("PRAGMA journal_size_limit = 33554432")
        if not stored_version:
            connection.executescript(_SCHEMA_SQL)
        elif connection.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
            raise sqlite3.DatabaseError("damaged")
        elif stored_version < FORMAT_VERSION:
            _upgrade_database(connection)
    except BaseException:
        connection.close()
        raise
    return connection


def _upgrade_database(connection: sqlite3.Connection) -> None:
    """Upgrade the stored messages, the tables and the version in one transaction.

    Envelopes carry their own version. This one makes an earlier release refuse to start.
    """
    connection.create_function("upgrade_message", 1, _upgrade_encoded_message)
    with connection:
        connection.execute("BEGIN")
        for table in ("outbox", "changes"):
            connection.execute(f"UPDATE {table} SET message = upgrade_message(message)")
        for statement in _MONITORING_LOG_TABLES:
            connection.execute(statement)
        connection.execute(f"PRAGMA user_version = {FORMAT_VERSION}")


def _upgrade_encoded_message(encoded: bytes) -> bytes:
    try:
        message = msgspec.json.decode(encoded, type=dict)
        upgrade_message(message)
    except msgspec.DecodeError, ValueError, KeyError:
        return encoded  # A damaged row must not prevent the upgrade of the others.
    return msgspec.json.encode(message)
