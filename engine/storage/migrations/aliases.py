"""Migration of the decoder's aliases."""

from midwatch.engine.storage.migrations.documents import (
    Document,
    rename_fields,
)


def upgrade_aliases(snapshot: Document) -> None:
    for sender in snapshot["senders"].values():
        rename_fields(
            sender,
            session="session_id",
            sequence="sequence_number",
            asked="rebirth_requested_at",
        )
        timestamp, devices = sender.pop("newest"), list(sender["tables"])
        sender.update(
            online_devices=devices,
            clocks={device: [timestamp, None] for device in devices if timestamp is not None},
            payload_timestamp_ms=0,
            has_sequence_gap=False,
            suspended_until=None,
            has_frames_since_mapping=False,
            sequence_counts={},
            packet_values={},
        )
