"""Numeric aliases that senders use for names. Senders announce them once, so they are stored."""

from typing import NamedTuple

import msgspec

from midwatch.daemon.payloads.rejects import PayloadError

MAX_ALIASES = 500_000
MAX_SENDERS = 10_000


class MetricDefinition(NamedTuple):
    name: str
    data_type: int = 0  # Sparkplug's data type; 0 if unknown.


AliasTable = dict[int | str, MetricDefinition]  # By alias or by name.


class DeviceClock(NamedTuple):
    timestamp: int  # Of the device's newest live sample.
    received_at: int | None


class SenderState(msgspec.Struct):
    tables: dict[str, AliasTable] = {}  # By device; "" is the sender itself.
    sequence_number: int | None = None  # Of its last message.
    # Sparkplug only.
    session_id: int | None = None  # `bdSeq`.
    online_devices: set[str] = set()  # They have had a birth, and no death since.
    clocks: dict[str, DeviceClock] = {}  # By device.
    payload_timestamp_ms: int = 0  # Of the message with `sequence_number`.
    has_sequence_gap: bool = False  # Until a rebirth is requested.
    rebirth_requested_at: int | None = None
    suspended_until: int | None = None
    # Yamcs only.
    has_frames_since_mapping: bool = False
    # CCSDS only.
    sequence_counts: dict[int, int] = {}  # By APID.
    # The latest raw values on which the decoding of later packets may depend, by path.
    packet_values: dict[str, int | float | str] = {}


class AliasRegistry:
    """Bounded. When full it refuses new entries, so a flood cannot evict known ones."""

    def __init__(self) -> None:
        self.senders: dict[str, SenderState] = {}
        self._entry_count = 0

    def load(self, senders: dict[str, SenderState]) -> None:
        self.senders = senders
        self._entry_count = sum(
            1 + len(table) for sender in senders.values() for table in sender.tables.values()
        )

    def get_or_create_sender(self, key: str) -> SenderState:
        if key not in self.senders:
            if len(self.senders) >= MAX_SENDERS:
                raise PayloadError("too_large", f"more than {MAX_SENDERS:,} senders use aliases")
            self.senders[key] = SenderState()
        return self.senders[key]

    def replace_table(self, sender: SenderState, device: str, table: AliasTable) -> None:
        self.remove_table(sender, device)
        self.extend_table(sender, device, table)

    def extend_table(self, sender: SenderState, device: str, entries: AliasTable) -> None:
        table = sender.tables.get(device, {})
        added_count = (device not in sender.tables) + sum(key not in table for key in entries)
        if self._entry_count + added_count > MAX_ALIASES:
            raise PayloadError("too_large", f"more than {MAX_ALIASES:,} aliases in total")
        sender.tables.setdefault(device, table).update(entries)
        self._entry_count += added_count

    def remove_table(self, sender: SenderState, device: str) -> None:
        if device in sender.tables:
            self._entry_count -= 1 + len(sender.tables.pop(device))
