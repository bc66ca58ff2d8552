"""The interface of a bridge. Its methods block, and are called from the bridge's own thread."""

from collections.abc import Sequence
from typing import Protocol

from midwatch.engine.message import EpisodeMessage


class UnreachableError(Exception):
    """The receiver is down or misconfigured. The message is retried."""


class RejectedError(Exception):
    """The receiver permanently rejects this message. It is counted and dropped."""


class Bridge(Protocol):
    refresh_interval_seconds: float | None  # None if the receiver needs no refreshes.

    def send(self, message: EpisodeMessage) -> None:
        """Deliver one message. Must be idempotent."""

    def refresh_active(self, active: Sequence[EpisodeMessage]) -> None:
        """Resend the active episodes of all sources."""

    def close(self) -> None: ...
