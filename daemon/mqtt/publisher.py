"""Publishes the outbox in order, the retained lists of active episodes, and the heartbeat."""

import time
from collections import deque
from dataclasses import dataclass
from functools import partial

from paho.mqtt.reasoncodes import ReasonCode

from midwatch.daemon.mqtt.active_lists import ActiveListSchedule
from midwatch.daemon.mqtt.heartbeat import Heartbeat
from midwatch.daemon.mqtt.messages import (
    JSON_CONTENT_TYPE,
    encode_message,
    format_active_topic,
    format_advisory_topic,
    format_episode_topic,
    format_status_topic,
)
from midwatch.daemon.mqtt.packet_size import (
    PacketLimitEstimator,
    encode_most_urgent,
    get_packet_bytes,
    shorten_heartbeat,
    shorten_message,
)
from midwatch.daemon.mqtt.session import MqttSession
from midwatch.daemon.runtime.problems import ProblemRegistry
from midwatch.daemon.sources.manager import SourceManager
from midwatch.daemon.store.outbox import MQTT_RECEIVER, Outbox, OutboxEntry
from midwatch.engine.advisories.message import AdvisoryMessage
from midwatch.engine.times import DAY, HOUR, MINUTE

_RETRY_DELAY_SECONDS = 5.0


@dataclass
class _OutgoingMessage:
    topic: str
    payload: bytes
    content_type: str = JSON_CONTENT_TYPE
    # The position in the outbox. None for a retained message, which can be regenerated.
    sequence_number: int | None = None
    omitted_count: int = 0  # Entries left out of an active list.
    is_advisory: bool = False
    acknowledged: bool = False

    @property
    def packet_bytes(self) -> int:
        return get_packet_bytes(self.topic, self.payload)


class Publisher:
    def __init__(
        self,
        session: MqttSession,
        sources: SourceManager,
        outbox: Outbox,
        problems: ProblemRegistry,
    ) -> None:
        self._session, self._sources = session, sources
        self._outbox, self._problems = outbox, problems
        session.on_published = self._on_published
        self._in_flight: dict[int, _OutgoingMessage] = {}  # By packet id.
        self._pending: deque[_OutgoingMessage] = deque()  # Sent, but after the outbox cursor.
        self._refused: list[_OutgoingMessage] = []
        self._list_schedule = ActiveListSchedule()
        self._limit_estimator = PacketLimitEstimator()
        self._unsent_heartbeat: Heartbeat | None = None
        self._retry_at = 0.0
        self._last_sent_number = 0

    @property
    def is_idle(self) -> bool:
        cursor = self._outbox.get_cursor(MQTT_RECEIVER)
        has_work = (
            self._in_flight or self._unsent_heartbeat or self._list_schedule.has_outdated_lists
        )
        return not has_work and cursor == self._outbox.last_sequence_number

    def reset(self) -> None:
        """Prepare for a new connection. The broker may have lost its retained messages."""
        sizes = [message.packet_bytes for message in self._in_flight.values()]
        self._limit_estimator.record_disconnect(max(sizes, default=0))
        self._in_flight, self._pending, self._refused = {}, deque(), []
        self._unsent_heartbeat = None
        self._last_sent_number = self._outbox.get_cursor(MQTT_RECEIVER)
        self._sources.invalidate_all_active_lists()
        self._list_schedule.cancel_deferrals()

    def flush_active_lists(self) -> None:
        """Let the next `publish_pending` send the lists that are deferred because of their size."""
        self._list_schedule.cancel_deferrals()

    def publish_pending(self) -> None:
        if not (connection := self._session.connection) or not self._session.subscribed:
            return
        if self._unsent_heartbeat:
            self.publish_heartbeat(self._unsent_heartbeat)
        if self._refused and time.monotonic() >= self._retry_at and not self._in_flight:
            refused, self._refused = self._refused, []
            for message in refused:
                self._send(message)
        # One slot is reserved for the heartbeat.
        window = max(connection.capabilities.send_window - 1, 1)
        free_slots = window - max(len(self._in_flight), len(self._pending))
        has_new_messages = self._last_sent_number != self._outbox.last_sequence_number
        if free_slots > 0 and has_new_messages:
            with self._session.coalesce_writes():
                for entry in self._outbox.read_after(self._last_sent_number, free_slots):
                    self._publish_episode(entry)
        while (name := self._sources.pop_invalidated_name()) is not None:
            self._list_schedule.invalidate_list(name)
        # An active list is published only after the episode messages that it reflects.
        if self._last_sent_number == self._outbox.last_sequence_number:
            for name in self._list_schedule.list_due_names(is_changing=has_new_messages):
                if len(self._in_flight) < window:
                    self._publish_active_list(name)

    def publish_heartbeat(self, heartbeat: Heartbeat) -> None:
        """Publish `heartbeat` now or, if the send window is full, when it next has room."""
        self._unsent_heartbeat = heartbeat
        connection = self._session.connection
        has_free_slot = connection and len(self._in_flight) < connection.capabilities.send_window
        if has_free_slot and self._session.subscribed:
            self._unsent_heartbeat = None
            topic = format_status_topic(self._sources.settings, self._session.forbidden_characters)
            payload = shorten_heartbeat(heartbeat, self._get_max_payload_bytes(topic))
            self._send(_OutgoingMessage(topic, payload))

    def _get_max_packet_bytes(self) -> int:
        assert self._session.connection
        granted_bytes = self._session.connection.capabilities.max_packet_bytes
        return min(granted_bytes, self._limit_estimator.max_packet_bytes)

    def _get_max_payload_bytes(self, topic: str) -> int:
        return self._get_max_packet_bytes() - get_packet_bytes(topic)

    def _publish_episode(self, entry: OutboxEntry) -> None:
        if isinstance(entry.message, AdvisoryMessage):
            self._publish_advisory(entry.message, entry.sequence_number)
            return
        settings = self._sources.settings
        topic = format_episode_topic(settings, entry.message, self._session.forbidden_characters)
        encode = partial(encode_message, cloudevents=settings.alerts.cloudevents)
        encoded, max_bytes = encode(entry.message), self._get_max_payload_bytes(topic)
        if len(payload := encoded.payload) > max_bytes:
            payload = shorten_message(entry.message, lambda part: encode(part).payload, max_bytes)
            if len(payload) <= max_bytes:
                text = f"an episode message was shortened: {self._describe_limit()}"
                self._problems.report_problem("delivery", text, "shortened", HOUR)
        message = _OutgoingMessage(topic, payload, encoded.content_type, entry.sequence_number)
        self._pending.append(message)
        self._send(message)
        self._last_sent_number = entry.sequence_number
        self._list_schedule.record_change(entry.message.source)

    def _publish_advisory(self, advisory: AdvisoryMessage, sequence_number: int) -> None:
        settings = self._sources.settings
        topic = format_advisory_topic(settings, advisory, self._session.forbidden_characters)
        encode = partial(encode_message, cloudevents=settings.alerts.cloudevents)
        max_bytes = self._get_max_payload_bytes(topic)
        payload = shorten_message(advisory, lambda part: encode(part).payload, max_bytes)
        content_type = encode(advisory).content_type
        message = _OutgoingMessage(topic, payload, content_type, sequence_number, is_advisory=True)
        self._pending.append(message)
        self._send(message)
        self._last_sent_number = sequence_number

    def _publish_active_list(self, name: str) -> None:
        """The list of a removed source is empty."""
        sources = self._sources
        episodes = sources[name].source.list_active_episodes() if name in sources else []
        topic = format_active_topic(sources.settings, name, self._session.forbidden_characters)
        payload, omitted_count = encode_most_urgent(episodes, self._get_max_payload_bytes(topic))
        # Building the list costs as much for an omitted entry as for an included one.
        included_count = max(len(episodes) - omitted_count, 1)
        full_bytes = len(payload) * len(episodes) // included_count
        self._list_schedule.record_publication(name, len(episodes), full_bytes)
        if omitted_count:
            text = (
                f"the active list of {name!r} omits the {omitted_count:,} least urgent of its "
                f"{len(episodes):,} episodes: {self._describe_limit()}"
            )
            self._problems.report_problem("delivery", text, f"list/{name}")
        else:
            self._problems.clear("delivery", f"list/{name}")
        self._send(_OutgoingMessage(topic, payload, omitted_count=omitted_count))

    def _describe_limit(self) -> str:
        max_bytes = self._get_max_packet_bytes()
        if max_bytes == self._limit_estimator.max_packet_bytes:
            return f"the broker disconnected at larger packets, so the limit is {max_bytes:,} bytes"
        return f"the broker's maximum packet size is {max_bytes:,} bytes"

    def _send(self, message: _OutgoingMessage) -> None:
        if message.packet_bytes > self._get_max_packet_bytes():
            self._handle_refusal(message, self._describe_limit())
            return
        retain = message.sequence_number is None
        packet_id = self._session.publish(
            message.topic, message.payload, message.content_type, retain, message.omitted_count
        )
        if packet_id is None:
            self._handle_acknowledgement(message)
        else:
            self._in_flight[packet_id] = message

    def _on_published(self, packet_id: int, reason: ReasonCode) -> None:
        if not (message := self._in_flight.pop(packet_id, None)):
            return
        if reason.is_failure:
            self._handle_refusal(message, str(reason))
        else:
            self._limit_estimator.record_acknowledgement(message.packet_bytes)
            self._handle_acknowledgement(message)

    def _handle_refusal(self, message: _OutgoingMessage, reason: str) -> None:
        text = f"the broker refuses to publish on {message.topic!r}: {reason}"
        if message.is_advisory:  # A retry would hold up the episodes behind it.
            self._problems.report_problem("delivery", f"{text}; the API lists it", "advisory", DAY)
            self._handle_acknowledgement(message)
        elif message.sequence_number is None:
            self._problems.report_problem("bridge", text, MQTT_RECEIVER, 10 * MINUTE)
        else:
            self._problems.report_problem("broker", text, "publishing")
            self._refused.append(message)
            self._retry_at = time.monotonic() + _RETRY_DELAY_SECONDS

    def _handle_acknowledgement(self, message: _OutgoingMessage) -> None:
        message.acknowledged = True
        while self._pending and self._pending[0].acknowledged:
            self._outbox.advance_cursor(MQTT_RECEIVER, self._pending.popleft().sequence_number or 0)
            self._problems.clear("broker", "publishing")
