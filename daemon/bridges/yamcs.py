"""Delivers episodes as Yamcs events.

With event alarms enabled, Yamcs keeps one alarm per source and type, and an `info` event returns
it to normal. Each notification of each episode therefore has its own type: one episode's recovery
cannot clear another's alarm, and an escalation is a new, unacknowledged alarm.
"""

from urllib.parse import quote
from zlib import crc32

import msgspec

from midwatch.daemon.bridges.http import HttpBridge
from midwatch.daemon.bridges.message_fields import needs_attention, to_string_fields
from midwatch.daemon.settings.schema import BridgeSettings
from midwatch.engine.message import EpisodeMessage


class YamcsEvents(HttpBridge):
    def __init__(self, settings: BridgeSettings) -> None:
        super().__init__(settings)
        # The episodes known to be in alarm in Yamcs. After a restart, an event may be repeated.
        self._raised_ids: set[str] = set()

    def send(self, message: EpisodeMessage) -> None:
        if not self.matches_filters(message):
            return
        in_alarm = message.in_alarm and needs_attention(message)
        if in_alarm and message.acknowledged and message.episode_id in self._raised_ids:
            return  # Any event would either repeat the alarm or clear it.
        self._raised_ids.discard(message.episode_id)
        notification = message.notification
        self._create_event(
            message,
            notification,
            _format_event_text(message),
            message.severity.lower() if in_alarm else "info",
        )
        if notification > 1 and (message.state == "updated" or in_alarm):
            self._create_event(
                message,
                notification - 1,
                f"Continued as {_format_event_type(message, notification)}",
                "info",
            )
        if in_alarm:
            self._raised_ids.add(message.episode_id)

    def _create_event(
        self, message: EpisodeMessage, notification: int, text: str, severity: str
    ) -> None:
        # Yamcs keys an event by time, source and sequence number, so a retry must repeat all three.
        event = {
            "source": "Midwatch",
            "type": _format_event_type(message, notification),
            "severity": severity,
            "message": text,
            "time": message.detected_at if message.state == "opened" else message.end,
            "sequenceNumber": crc32(f"{message.message_id}/{notification}".encode()) >> 1,
            "extra": to_string_fields(message),
        }
        instance = quote(self.settings.instance or "", safe="")
        url = f"{self.settings.url.rstrip('/')}/api/archive/{instance}/events"
        self.post_request(url, msgspec.json.encode(event))


def _format_event_type(message: EpisodeMessage, notification: int) -> str:
    return f"{message.episode_id}.{notification}"


def _format_event_text(message: EpisodeMessage) -> str:
    notes = [f"closed: {message.close_reason}"] if message.close_reason else []
    notes += ["shelved"] * message.shelved + ["playback"] * message.playback
    return f"{message.source}: {message.summary}" + (f" ({', '.join(notes)})" if notes else "")
