"""Fits the daemon's messages into the broker's maximum packet size."""

from collections.abc import Callable

import msgspec

from midwatch.daemon.mqtt.active_lists import rank_by_urgency
from midwatch.daemon.mqtt.capabilities import MAX_PACKET_BYTES
from midwatch.daemon.mqtt.heartbeat import Heartbeat
from midwatch.engine.advisories.message import AdvisoryMessage
from midwatch.engine.message import EpisodeMessage

# An upper bound on a PUBLISH packet's bytes besides its topic and payload, with our properties.
_HEADER_BYTES = 64
_MIN_SUMMARY_LENGTH = 60
# A single disconnect may be a coincidence. Brokers are assumed to accept the smaller size.
_MIN_OVERSIZE_DISCONNECTS = 2
_MIN_INFERRED_LIMIT_BYTES = 2048


def get_packet_bytes(topic: str, payload: bytes = b"") -> int:
    return _HEADER_BYTES + len(topic.encode()) + len(payload)


class PacketLimitEstimator:
    """Infers a limit that the broker enforces by disconnecting, but does not state."""

    def __init__(self) -> None:
        self.max_packet_bytes = MAX_PACKET_BYTES
        self._accepted_bytes = _MIN_INFERRED_LIMIT_BYTES
        self._disconnect_count = 0

    def record_acknowledgement(self, packet_bytes: int) -> None:
        if packet_bytes > self._accepted_bytes:
            self._accepted_bytes, self._disconnect_count = packet_bytes, 0

    def record_disconnect(self, unacknowledged_bytes: int) -> None:
        """`unacknowledged_bytes` is the size of the largest packet that was in flight."""
        is_suspect = unacknowledged_bytes > self._accepted_bytes
        self._disconnect_count = self._disconnect_count + 1 if is_suspect else 0
        if self._disconnect_count >= _MIN_OVERSIZE_DISCONNECTS:
            self.max_packet_bytes = max(unacknowledged_bytes // 2, self._accepted_bytes)


def shorten_message[MessageT: (EpisodeMessage, AdvisoryMessage)](
    message: MessageT, encode: Callable[[MessageT], bytes], max_bytes: int
) -> bytes:
    """Encode `message`, dropping its last channels and then the end of its summary to fit.

    The result exceeds `max_bytes` if that is not enough.
    """
    while len(payload := encode(message)) > max_bytes:
        channels, summary = message.channels, message.summary
        if len(channels) > 1:
            message = msgspec.structs.replace(message, channels=channels[: len(channels) // 2])
        elif len(summary) > _MIN_SUMMARY_LENGTH:
            message = msgspec.structs.replace(message, summary=f"{summary[: len(summary) // 2]}...")
        else:
            break
    return payload


def encode_most_urgent(episodes: list[EpisodeMessage], max_bytes: int) -> tuple[bytes, int]:
    """Return a JSON list of the episodes that fit in `max_bytes`, and the number omitted.

    The first is included even if it does not fit, because an empty list would be an all-clear.
    """
    if len(payload := msgspec.json.encode(episodes)) <= max_bytes:
        return payload, 0
    entries: list[bytes] = []
    free_bytes = max_bytes - len("[]")
    for episode in sorted(episodes, key=rank_by_urgency):
        entry = shorten_message(episode, msgspec.json.encode, max_bytes - len("[]"))
        if entries and len(entry) > free_bytes:
            break
        entries.append(entry)
        free_bytes -= len(entry) + len(",")
    return b"[" + b",".join(entries) + b"]", len(episodes) - len(entries)


def shorten_heartbeat(heartbeat: Heartbeat, max_bytes: int) -> bytes:
    """Encode `heartbeat`, halving its largest list until it fits in `max_bytes`."""
    while len(payload := msgspec.json.encode(heartbeat)) > max_bytes:
        fields = msgspec.structs.asdict(heartbeat)
        lists = {key: value for key, value in fields.items() if value and isinstance(value, list)}
        if not lists:
            break
        key = max(lists, key=lambda name: len(msgspec.json.encode(lists[name])))
        heartbeat = msgspec.structs.replace(heartbeat, **{key: lists[key][: len(lists[key]) // 2]})
    return payload
