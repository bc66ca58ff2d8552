"""The retained heartbeat message."""

from datetime import datetime
from typing import Literal

import msgspec


class Heartbeat(msgspec.Struct, frozen=True, kw_only=True):
    schema: int = 1
    state: Literal["online", "offline"]
    client_id: str
    instance: str  # A digest of the host name and the state directory's path.
    time: datetime  # In a last will, the time of connection.
    every: float  # Seconds between heartbeats.
    healthy: bool = False
    problems: list[str] = []
    live_sources: list[str] = []  # Their last arrival and timestamp are near the wall clock.
