"""Values derived from an episode message, for receivers that have no concept of episodes."""

import msgspec

from midwatch.engine.message import EpisodeMessage


def needs_attention(message: EpisodeMessage) -> bool:
    """Return True if the episode is active, not shelved, and either in alarm or unacknowledged.

    The result never changes from False to True through `in_alarm` alone, because a violation after
    an acknowledged return is a new notification.
    """
    is_pending = message.in_alarm or not message.acknowledged
    return message.is_active and is_pending and not message.shelved


def to_string_fields(message: EpisodeMessage) -> dict[str, str]:
    """Return the non-null fields as strings, with lists, numbers and booleans encoded as JSON."""
    return {
        key: value if isinstance(value, str) else msgspec.json.encode(value).decode()
        for key, value in msgspec.structs.asdict(message).items()
        if value is not None
    }
