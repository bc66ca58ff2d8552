"""The ordered log of every input to the engines, and the checkpoints that allow its truncation.

A source's state is its checkpoint plus the entries after the checkpoint's position. Entries up to
the baseline are deleted once every source has a checkpoint at or after it.
"""

from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from midwatch.daemon.payloads.messages import RawMessage
from midwatch.daemon.store.database import Database, Statement, build_note_statement
from midwatch.engine.actions import Action
from midwatch.engine.advisories.divergences import FleetResult
from midwatch.engine.storage.exact_fields import convert_exactly

_MAX_ENTRIES_PER_DELETION = 256  # Bounds the duration of one transaction.


class MessageBatch(msgspec.Struct, tag="batch"):
    now: int
    messages: list[RawMessage]


class PausedBatch(MessageBatch, tag="paused_batch"):
    """A batch whose new sources start with learned scoring paused."""


class Tick(msgspec.Struct, tag="tick"):
    now: int
    sources: list[str]  # The sources whose state the tick changed.


class ApplyAction(msgspec.Struct, tag="act"):
    source: str
    action: Action


class DeliverModel(msgspec.Struct, tag="deliver"):
    source: str
    model_id: str
    failure: str | None  # None if the model is in the store.


class StopWaiting(msgspec.Struct, tag="stop_waiting"):
    source: str


class PauseScoring(msgspec.Struct, tag="pause"):
    source: str


class ResumeScoring(msgspec.Struct, tag="resume"):
    source: str


class PinModel(msgspec.Struct, tag="pin"):
    source: str
    model_id: str | None


class DeliverFleetResult(msgspec.Struct, tag="fleet"):
    source: str
    result: FleetResult


Command = ApplyAction | DeliverModel | DeliverFleetResult | StopWaiting | PinModel | PauseScoring
JournalEntry = MessageBatch | PausedBatch | Tick | ResumeScoring | Command


class JournalRecord(NamedTuple):
    position: int
    entry: JournalEntry | None  # None if the stored entry is damaged.


class Baseline(msgspec.Struct, frozen=True):
    """The settings and decoder snapshot with which to replay the entries after `position`."""

    position: int = 0
    settings: str = ""  # JSON.
    decoder: bytes = b""


class Checkpoint(NamedTuple):
    source: str
    position: int
    flush_number: int  # The number of the last history flush that it covers.
    inline_snapshot: bytes = b""  # Only in format 1. Otherwise `SnapshotStore` has it.


class Journal:
    def __init__(self, database: Database) -> None:
        self._database = database
        self.baseline = database.get_note("baseline", Baseline, Baseline())
        (max_position,) = next(database.query_rows("SELECT max(position) FROM journal"))
        (checkpoint_position,) = next(database.query_rows("SELECT max(position) FROM checkpoints"))
        self.position: int = max(
            max_position or 0, checkpoint_position or 0, self.baseline.position
        )
        self.size_bytes = self._sum_entry_bytes()  # Of the entries after the baseline.

    def append(self, entry: JournalEntry) -> None:
        encoded = msgspec.msgpack.encode(entry)
        self.position += 1
        self.size_bytes += len(encoded)
        self._database.queue_write("INSERT INTO journal VALUES (?, ?)", self.position, encoded)

    def read_records(self) -> Iterator[JournalRecord]:
        for position, encoded in self._database.query_rows(
            "SELECT * FROM journal WHERE position > ? ORDER BY position", self.baseline.position
        ):
            try:
                entry = convert_exactly(msgspec.msgpack.decode(encoded), JournalEntry)
            except msgspec.DecodeError, ValueError, TypeError:
                entry = None
            yield JournalRecord(position, entry)

    def read_checkpoints(self) -> Iterator[Checkpoint]:
        return map(Checkpoint._make, self._database.query_rows("SELECT * FROM checkpoints"))

    def save_checkpoint(self, checkpoint: Checkpoint) -> None:
        self._database.commit(Statement("REPLACE INTO checkpoints VALUES (?, ?, ?, ?)", checkpoint))

    def delete_checkpoint(self, source: str) -> None:
        self._database.commit(Statement("DELETE FROM checkpoints WHERE source = ?", (source,)))

    def truncate_to_baseline(self, baseline: Baseline) -> None:
        """Make the entries up to `baseline` obsolete, and delete the first of them."""
        self._database.commit(build_note_statement("baseline", baseline), _build_deletion(baseline))
        self.baseline = baseline
        self.size_bytes = self._sum_entry_bytes()

    def delete_obsolete_entries(self) -> bool:
        """Delete some entries up to the baseline. Return False if there were none."""
        query = "SELECT 1 FROM journal WHERE position <= ? LIMIT 1"
        if has_entries := bool(list(self._database.query_rows(query, self.baseline.position))):
            self._database.commit(_build_deletion(self.baseline))
        return has_entries

    def _sum_entry_bytes(self) -> int:
        query = "SELECT total(length(entry)) FROM journal WHERE position > ?"
        return int(next(self._database.query_rows(query, self.baseline.position))[0])


def _build_deletion(baseline: Baseline) -> Statement:
    return Statement(
        "DELETE FROM journal WHERE position IN"
        " (SELECT position FROM journal WHERE position <= ? LIMIT ?)",
        (baseline.position, _MAX_ENTRIES_PER_DELETION),
    )
