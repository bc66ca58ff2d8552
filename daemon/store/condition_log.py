"""The stored record of what affected monitoring, and when, by the wall clock.

The table `conditions` has a row for each period of a problem, of downtime or of channels that were
not scored, and one of no duration for each model change. The table `change_times` dates the event
log, whose messages carry only telemetry time: a row holds the time by which every message up to
its number was recorded, or NULL if that is unknown.
"""

from typing import Literal, NamedTuple

import msgspec

from midwatch.daemon.runtime.status import ProblemKind
from midwatch.daemon.store.database import Database
from midwatch.daemon.store.event_log import MAX_ROWS_PER_TABLE

type ConditionKind = (
    ProblemKind | Literal["first_start", "downtime", "warming_up", "stale", "excluded", "model"]
)

ALL_SOURCES = ""  # The source of a condition of the daemon itself.
_LAST_SEEN_KEY = "last_seen"
_LAST_CHANGE_SQL = "(SELECT coalesce(max(number), 0) FROM changes)"


class Condition(NamedTuple):
    source: str
    kind: ConditionKind
    text: str


class LastSeen(msgspec.Struct, frozen=True):
    """When the daemon was last known to be running."""

    time: int
    is_orderly_stop: bool


class ConditionLog:
    def __init__(self, database: Database) -> None:
        self._database = database

    def get_last_seen(self) -> LastSeen | None:
        last_seen = self._database.get_note(_LAST_SEEN_KEY, LastSeen, LastSeen(0, False))
        return last_seen if last_seen.time else None

    def set_last_seen(self, last_seen: LastSeen) -> None:
        self._database.set_note(_LAST_SEEN_KEY, last_seen)

    def add_condition(self, condition: Condition, start: int, end: int | None = None) -> None:
        sql = "INSERT INTO conditions VALUES (NULL, ?, ?, ?, ?, ?)"
        self._database.queue_write(sql, *_to_row(condition), start, end)

    def end_condition(self, condition: Condition, end: int) -> None:
        self._database.queue_write(
            "UPDATE conditions SET end_time = ?"
            " WHERE source = ? AND kind = ? AND text = ? AND end_time IS NULL",
            end,
            *_to_row(condition),
        )

    def end_all_conditions(self, end: int) -> None:
        sql = "UPDATE conditions SET end_time = max(?, start_time) WHERE end_time IS NULL"
        self._database.queue_write(sql, end)

    def date_new_messages(self, time: int | None) -> None:
        """Record that the event log's undated messages were added by `time`."""
        # Removing a source frees message numbers for reuse.
        self._database.queue_write(f"DELETE FROM change_times WHERE number > {_LAST_CHANGE_SQL}")
        sql = f"INSERT OR IGNORE INTO change_times VALUES ({_LAST_CHANGE_SQL}, ?)"
        self._database.queue_write(sql, time)

    def prune_rows(self) -> None:
        """Keep MAX_ROWS_PER_TABLE conditions, and move the start of the record to match."""
        is_excess = (
            "end_time IS NOT NULL AND kind != 'first_start'"
            f" AND number <= (SELECT max(number) FROM conditions) - {MAX_ROWS_PER_TABLE}"
        )
        pruned_until = f"(SELECT max(end_time) FROM conditions WHERE {is_excess})"
        for sql in (
            f"UPDATE conditions SET end_time = {pruned_until}"
            f" WHERE number = 1 AND end_time < {pruned_until}",
            f"DELETE FROM conditions WHERE {is_excess}",
            "DELETE FROM change_times WHERE number < (SELECT min(number) FROM changes)",
        ):
            self._database.queue_write(sql)


def _to_row(condition: Condition) -> tuple[str, str, str]:
    """SQLite rejects the lone surrogates that a path in a problem's text may have."""
    text = condition.text.encode(errors="backslashreplace").decode()
    return condition.source, condition.kind, text
