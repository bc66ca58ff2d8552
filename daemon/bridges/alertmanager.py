"""Delivers episodes as Alertmanager alerts.

Alertmanager identifies an alert by its labels, and notifies only for new alerts that are still
firing when their group is next flushed. An episode therefore keeps its labels until its
`notification` number changes, when a new alert replaces the old one. Every alert fires for at
least `hold` of wall-clock time, however short or old its episode is.
"""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypedDict

import msgspec

from midwatch.daemon.bridges.http import HttpBridge
from midwatch.daemon.bridges.message_fields import needs_attention, to_string_fields
from midwatch.daemon.settings.schema import BridgeSettings
from midwatch.engine.message import EpisodeMessage
from midwatch.engine.times import MINUTE, SECOND, format_time

_PATH = "/api/v2/alerts"
_LEASE = 15 * MINUTE  # An alert expires this long after its last refresh.
# Subtracted from past times, so that they are also in the past on the server's clock.
_MAX_CLOCK_SKEW = MINUTE


@dataclass(frozen=True)
class _Alert:
    message: EpisodeMessage
    labels: dict[str, str]
    since: int  # Wall-clock time at which the alert began to fire.


class _PostableAlert(TypedDict):
    labels: dict[str, str]
    annotations: dict[str, str]
    startsAt: str
    endsAt: str


class Alertmanager(HttpBridge):
    def __init__(self, settings: BridgeSettings, clock: Callable[[], int] = time.time_ns) -> None:
        super().__init__(settings)
        self.refresh_interval_seconds = min(MINUTE, settings.hold / 2) / SECOND
        self._url = settings.url.rstrip("/").removesuffix(_PATH) + _PATH
        self._clock = clock
        self._firing: dict[str, _Alert] = {}

    def send(self, message: EpisodeMessage) -> None:
        self._post_alerts([message])

    def refresh_active(self, active: Sequence[EpisodeMessage]) -> None:
        active_ids = {message.episode_id for message in active}
        now = self._clock()
        inactive = [
            alert for episode_id, alert in self._firing.items() if episode_id not in active_ids
        ]
        # An open episode missing from `active` has its closing message in the outbox, unless its
        # source has moved to another instance, in which case the lease expires.
        ended = [alert.message for alert in inactive if not needs_attention(alert.message)]
        self._post_alerts([*active, *ended])
        for alert in inactive:
            if needs_attention(alert.message) and now - alert.since > self.settings.hold + _LEASE:
                del self._firing[alert.message.episode_id]

    def _post_alerts(self, messages: Sequence[EpisodeMessage]) -> None:
        now = self._clock()
        alerts: list[_PostableAlert] = []
        changes: dict[str, _Alert | None] = {}
        for message in filter(self.matches_filters, messages):
            current = self._firing.get(message.episode_id)
            if current and message.notification < current.message.notification:
                continue  # A refresh has already sent a newer notification.
            if current and message.notification == current.message.notification:
                alert = _Alert(message, current.labels, current.since)
            else:
                alerts += [self._build_alert_body(current, now, firing=False)] if current else []
                alert = _Alert(message, self._build_labels(message), now)
            within_hold = now < alert.since + self.settings.hold
            within_hold &= not message.shelved and not message.acknowledged
            firing = needs_attention(message) or within_hold
            alerts.append(self._build_alert_body(alert, now, firing=firing))
            changes[message.episode_id] = alert if firing else None
        if alerts:
            self.post_request(self._url, msgspec.json.encode(alerts))
        for episode_id, change in changes.items():
            if change:
                self._firing[episode_id] = change
            else:
                self._firing.pop(episode_id, None)

    def _build_labels(self, message: EpisodeMessage) -> dict[str, str]:
        subsystem = {"subsystem": message.subsystem} if message.subsystem else {}
        return {"alertname": "MidwatchEpisode", **self.settings.labels, **subsystem} | {
            "source": message.source,
            "episode_id": message.episode_id,
            "severity": message.severity.lower(),
            "notification": str(message.notification),
        }

    def _build_alert_body(self, alert: _Alert, now: int, *, firing: bool) -> _PostableAlert:
        starts_at = alert.since - _MAX_CLOCK_SKEW
        ends_at = (
            now + max(_LEASE, self.settings.hold)
            if firing
            else max(starts_at, now - _MAX_CLOCK_SKEW)
        )
        return {
            "labels": alert.labels,
            "annotations": to_string_fields(alert.message),
            "startsAt": format_time(starts_at),
            "endsAt": format_time(ends_at),
        }
