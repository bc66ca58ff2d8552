"""The queue of undelivered episode and advisory messages, with one cursor for each receiver."""

import time
from collections.abc import Mapping

import msgspec
import structlog

from midwatch.daemon.store.database import Database, Statement
from midwatch.engine.advisories.message import AdvisoryMessage
from midwatch.engine.message import EpisodeMessage
from midwatch.engine.times import DAY

log = structlog.get_logger()
REMOVED_RECEIVER_RETENTION = 7 * DAY
MQTT_RECEIVER = "mqtt"  # The only receiver that always exists.
_decode_episode = msgspec.json.Decoder(EpisodeMessage).decode
_decode_advisory = msgspec.json.Decoder(AdvisoryMessage).decode

type OutboxMessage = EpisodeMessage | AdvisoryMessage


class OutboxEntry(msgspec.Struct, frozen=True):
    sequence_number: int
    message: OutboxMessage


class RemovedReceiver(msgspec.Struct, frozen=True):
    """A receiver that was removed from the settings while it had undelivered messages."""

    destination: str
    cursor: int
    pending_count: int
    removed_at: int


def _decode_message(encoded: bytes) -> OutboxMessage:
    try:
        return _decode_episode(encoded)
    except msgspec.ValidationError:
        return _decode_advisory(encoded)


def get_bridge_receiver(name: str) -> str:
    return f"bridge/{name}"


class Outbox:
    """A receiver's cursor is the sequence number of the last message delivered to it."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._cursors = database.get_note("delivered", dict[str, int], {MQTT_RECEIVER: 0})
        self._destinations = database.get_note("destinations", dict[str, str], {})
        self.removed_receivers = database.get_note("removed", dict[str, RemovedReceiver], {})
        self._cursors_changed = False
        for sequence_number, encoded in list(database.query_rows("SELECT * FROM outbox")):
            try:
                _decode_message(encoded)
            except msgspec.DecodeError, ValueError:  # It would block every later message.
                sql = "DELETE FROM outbox WHERE number = ?"
                database.commit(Statement(sql, (sequence_number,)))
        (max_number,) = next(database.query_rows("SELECT max(number) FROM outbox"))
        self.last_sequence_number: int = max(max_number or 0, *self._cursors.values())
        # Kept in memory, so that messages are delivered even while commits fail.
        self._uncommitted: list[OutboxEntry] = []

    def set_receivers(self, destinations: Mapping[str, str]) -> None:
        """Replace the receivers. `destinations` maps each name to a digest of its address.

        A new receiver continues from a removed one with the same name or destination, and
        otherwise starts at the end of the queue.
        """
        removed = self.removed_receivers
        for name, pending_count in self.count_pending().items():
            if name not in destinations and pending_count:
                removed[name] = RemovedReceiver(
                    self._destinations.get(name, ""),
                    self._cursors[name],
                    pending_count,
                    time.time_ns(),
                )
        cursors = {name: self._cursors[name] for name in destinations if name in self._cursors}
        cursors |= {name: removed.pop(name).cursor for name in destinations if name in removed}
        for name, destination in destinations.items():
            if name not in cursors:
                matches = [key for key in removed if removed[key].destination == destination]
                cursors[name] = (
                    removed.pop(matches[0]).cursor if matches else self.last_sequence_number
                )
        self._cursors, self._destinations = cursors, dict(destinations)
        self._database.set_note("destinations", self._destinations)
        self._database.set_note("removed", removed)
        self._cursors_changed = True
        self.save_cursors()

    def expire_removed_receivers(self, now: int) -> None:
        for name, receiver in list(self.removed_receivers.items()):
            if now - receiver.removed_at > REMOVED_RECEIVER_RETENTION:
                log.warning("messages discarded", receiver=name, count=receiver.pending_count)
                del self.removed_receivers[name]
                self._database.set_note("removed", self.removed_receivers)
                self._cursors_changed = True

    def add(self, message: OutboxMessage) -> None:
        if not self._database.has_pending_writes:
            self._uncommitted.clear()
        self.last_sequence_number += 1
        self._uncommitted.append(OutboxEntry(self.last_sequence_number, message))
        self._database.queue_write(
            "INSERT INTO outbox VALUES (?, ?)",
            self.last_sequence_number,
            msgspec.json.encode(message),
        )

    def read_after(self, sequence_number: int, limit: int) -> list[OutboxEntry]:
        if sequence_number >= self.last_sequence_number:
            return []
        if not self._database.has_pending_writes:
            self._uncommitted.clear()
        query = "SELECT * FROM outbox WHERE number > ? ORDER BY number LIMIT ?"
        entries = [
            OutboxEntry(number, _decode_message(encoded))
            for number, encoded in self._database.query_rows(query, sequence_number, limit)
        ]
        last_read = entries[-1].sequence_number if entries else sequence_number
        entries += [entry for entry in self._uncommitted if entry.sequence_number > last_read]
        return entries[:limit]

    def get_cursor(self, receiver: str) -> int:
        return self._cursors[receiver]

    def advance_cursor(self, receiver: str, sequence_number: int) -> None:
        if sequence_number > self._cursors[receiver]:
            self._cursors[receiver] = sequence_number
            self._cursors_changed = True

    def count_pending(self) -> dict[str, int]:
        """Return the number of undelivered messages, by receiver."""
        return {name: self.last_sequence_number - cursor for name, cursor in self._cursors.items()}

    def save_cursors(self) -> None:
        """Queue a write of the cursors, and the deletion of messages that every receiver has."""
        if self._cursors_changed:
            self._cursors_changed = False
            self._database.set_note("delivered", self._cursors)
            min_cursor = min(
                [
                    *self._cursors.values(),
                    *(receiver.cursor for receiver in self.removed_receivers.values()),
                ]
            )
            self._database.queue_write("DELETE FROM outbox WHERE number <= ?", min_cursor)
