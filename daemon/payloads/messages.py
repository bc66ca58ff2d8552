"""The MQTT messages that the decoder takes and returns."""

from typing import NamedTuple

import msgspec


class RawMessage(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """A received message. The journal stores it as an array, so the field order is fixed."""

    topic: str
    payload: bytes
    received_at: int
    retained: bool = False
    queued: bool = False  # It waited at the broker, so `received_at` is later than its send time.


class RebirthRequest(NamedTuple):
    """A command to publish, which asks a Sparkplug node to send its birth messages again."""

    topic: str
    payload: bytes
