"""Migration of a source's episodes."""

from midwatch.engine.storage.migrations.alarms import upgrade_statistics
from midwatch.engine.storage.migrations.documents import (
    Document,
    rename_fields,
)


def upgrade_episodes(source: Document) -> None:
    registry = rename_fields(source, ledger="registry")["registry"]
    registry |= {
        "past_windows": [],
        "occurrence_counts": {},
        "unpruned_close_count": 0,
        "received_at": registry["now"],
    }
    statistics = source["learning"].setdefault("episode_statistics", {})
    for episode_id, episode in registry["episodes"].items():
        for channel, reading in episode["readings"].items():
            if channel_statistics := reading.pop("trail"):
                upgrade_statistics(channel_statistics)
                statistics.setdefault(episode_id, {})[channel] = channel_statistics
            _upgrade_reading(reading, episode["kind"])
        _upgrade_episode(episode, registry["now"])


def upgrade_message(message: Document) -> None:
    """Add the new keys to a stored episode message, with the values that its episode gets."""
    message.setdefault("in_alarm", message["close_reason"] in (None, "new_level"))
    message.setdefault("incident_id", message["episode_id"])
    message.setdefault("occurrence_count", 1)
    message.setdefault("subsystem", None)
    message.setdefault("value_at", None)


def _upgrade_reading(reading: Document, kind: str) -> None:
    reading |= {"time": None, "subsystem": None}
    reading |= {"violation_type": "", "magnitude": 0.0, "scale": 0.0}
    if kind == "limit":
        side = (
            "high" if reading["high"] is not None and reading["value"] > reading["high"] else "low"
        )
        reading |= {"violation_type": side, "magnitude": abs(reading["value"] - reading[side])}


def _upgrade_episode(episode: Document, now: int) -> None:
    conditions = {None: "violating", "new_level": "new_level"}
    episode |= {
        "onset": episode["start"],
        "condition": conditions.get(episode["close_reason"], "closed"),
        "return_count": 0,
        "notified_magnitudes": {
            channel: {reading["violation_type"]: reading["magnitude"]}
            for channel, reading in episode["readings"].items()
        },
        "latency": now - episode["end"],
        "clock_offset": 0,
        "incident_id": episode["id"],
        "starts_incident": False,
        "occurrence_count": 1,
    }
