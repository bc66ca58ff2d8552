"""Resolves Yamcs's `numericId`, which is unique only within one WebSocket subscription.

A forwarder is identified by its topic and the envelope's `call`. A mapping that redefines an id
means that the forwarder has restarted, unless `seq` shows two forwarders on the topic.
"""

from midwatch.daemon.payloads.aliases import (
    AliasRegistry,
    AliasTable,
    MetricDefinition,
    SenderState,
)
from midwatch.daemon.payloads.collector import SampleCollector
from midwatch.daemon.payloads.rejects import PayloadError

AMBIGUOUS = MetricDefinition("", data_type=-1)
_REDEFINED = "redefined"  # A second table: the ids whose name the last mapping changed.
_MAX_TOPIC_LENGTH = 1000
_MAX_COUNTER = 2**31 - 1  # `call` and `seq` are int32.


class NumericIdResolver:
    def __init__(self, aliases: AliasRegistry) -> None:
        self._aliases = aliases

    def read_frame(
        self,
        source: str,
        call: int | None,
        sequence_number: int | None,
        mapping: AliasTable,
        collector: SampleCollector,
    ) -> AliasTable:
        """Record one message's `mapping`, and return the table that applies to its values."""
        message = collector.current_message
        if not all(0 <= (counter or 0) <= _MAX_COUNTER for counter in (call, sequence_number)):
            raise PayloadError("malformed", "`call` or `seq` is out of range")
        key = f"yamcs:{call}:{message.topic}"
        # Format 1 stored one table for each source. It serves until a forwarder sends its own.
        migrated_sender = self._aliases.senders.get(f"yamcs/{source}")
        migrated_table = migrated_sender.tables.get("", {}) if migrated_sender else {}
        if mapping:
            if len(message.topic) > _MAX_TOPIC_LENGTH:
                raise PayloadError("bad_name", f"the topic is over {_MAX_TOPIC_LENGTH} characters")
            sender = self._aliases.get_or_create_sender(key)
            self._register_mapping(sender, sequence_number, mapping)
            migrated_table.update(dict.fromkeys(mapping.keys() & migrated_table.keys(), AMBIGUOUS))
        elif key in self._aliases.senders:
            sender = self._aliases.senders[key]
            sender.has_frames_since_mapping = True
            # A queued message may be a redelivery, and some forwarders send a constant `seq`.
            previous = sender.sequence_number
            if previous and (sequence_number or 0) > 1 and sequence_number != previous + 1:
                if message.queued:
                    sequence_number = max(sequence_number or 0, previous)
                else:
                    self._void_redefined_ids(sender)
        else:
            return migrated_table
        sender.sequence_number = sequence_number
        return sender.tables.get("", {})

    def _register_mapping(
        self, sender: SenderState, sequence_number: int | None, mapping: AliasTable
    ) -> None:
        table = sender.tables.get("", {})
        redefined: AliasTable = {
            numeric_id: AMBIGUOUS
            for numeric_id, definition in mapping.items()
            if table.get(numeric_id, definition) != definition
        }
        self._aliases.extend_table(sender, "", mapping)
        if redefined:
            self._aliases.replace_table(sender, _REDEFINED, redefined)
            # Two forwarders that start together have equal `seq`, so no later frame would tell.
            if sequence_number is not None and not sender.has_frames_since_mapping:
                self._void_redefined_ids(sender)
        sender.has_frames_since_mapping = False

    def _void_redefined_ids(self, sender: SenderState) -> None:
        self._aliases.extend_table(sender, "", sender.tables.get(_REDEFINED, {}))
