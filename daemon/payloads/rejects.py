"""Reasons why a message, or a part of one, produced no sample."""

from typing import Literal, get_args

import msgspec

RejectReason = Literal[
    "too_large",
    "too_deep",
    "not_utf8",
    "malformed",
    "no_values",
    "bad_time",
    "bad_name",
    "bad_value",
    "null",
    "not_finite",
    "stale_retained",
    "unknown_alias",
    "unmatched_death",
    "unknown_packet",
    "short_packet",
    "sequence_gap",
    "own_alert",
    "unsubscribed",
    "internal",
]
REJECT_REASONS: tuple[RejectReason, ...] = get_args(RejectReason)
MAX_EXCERPT_LENGTH = 200  # Of the topic and of the payload in a `Reject`.


class Reject(msgspec.Struct, frozen=True):
    """There is one for each message and reason, however many values share the reason."""

    reason: RejectReason
    detail: str
    topic: str
    payload: bytes
    received_at: int


class PayloadError(Exception):
    def __init__(self, reason: RejectReason, detail: str) -> None:
        self.reason: RejectReason = reason
        self.detail = detail


def format_excerpt(value: object) -> str:
    """Return a short, printable form of `value`, which comes from a payload."""
    if isinstance(value, dict | list):
        return "an object" if isinstance(value, dict) else "a list"
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."
