"""The daemon's MQTT session: connecting, receiving and acknowledging.

The main loop drives paho. There is no network thread, so an exception in a callback is never lost.
"""

import socket
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import lru_cache

from paho.mqtt.client import Client, MQTTMessage
from paho.mqtt.enums import MQTTProtocolVersion
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from paho.mqtt.reasoncodes import ReasonCode

from midwatch.daemon.mqtt.connection import (
    BrokerConnection,
    BrokerError,
    Will,
    describe_reason,
    resume_session,
    wait_until_readable,
)
from midwatch.daemon.mqtt.discovery import BrokerSurvey, survey_broker
from midwatch.daemon.mqtt.lag_estimator import LagEstimator
from midwatch.daemon.mqtt.liveness import ResponseMonitor
from midwatch.daemon.mqtt.messages import format_status_topic
from midwatch.daemon.mqtt.subscriber import Subscriber, list_topic_filters
from midwatch.daemon.payloads.messages import RawMessage
from midwatch.daemon.runtime.backoff import ExponentialBackoff
from midwatch.daemon.runtime.problems import ProblemRegistry
from midwatch.daemon.runtime.wakeup import Waker
from midwatch.daemon.settings.schema import Settings
from midwatch.daemon.store.database import Database
from midwatch.engine.errors import InputError
from midwatch.engine.times import SECOND

_INITIAL_RETRY_SECONDS, _MAX_RETRY_SECONDS = 0.1, 10.0
_STABLE_CONNECTION_SECONDS = 10.0  # A connection that lasts this long resets the backoff.
_ID_CONFLICT_DISCONNECTS = 3  # This many short connections in a row suggest a client id conflict.
# Batches are small because evaluating one delays the alarms in the next. During a backlog they are
# larger, because throughput then matters more than latency.
_BATCH_BYTES, _BACKLOG_BATCH_BYTES = 2**18, 2**21
_BATCH_SECONDS, _BACKLOG_BATCH_SECONDS = 0.025, 0.1
_BATCH_IDLE_SECONDS = 0.001  # A batch ends when no data arrives for this long.

_ConnectResult = tuple[Settings, BrokerConnection, str]


class ClientIdConflictError(InputError):
    """Another daemon is online with the same client id."""


class MqttSession:
    def __init__(
        self,
        settings: Settings,
        instance_id: str,
        build_will_payload: Callable[[], bytes],
        database: Database,
        problems: ProblemRegistry,
        waker: Waker,
    ) -> None:
        self.settings = settings
        self.connection: BrokerConnection | None = None
        self.subscribed = False
        self.lag = LagEstimator()
        self.forbidden_characters = ""  # Those that this broker does not accept in a topic.
        self.connected_at = self.receiving_since = self._next_keepalive_read_at = 0.0
        self.on_subscribed: Callable[[], None] = lambda: None
        self.on_published: Callable[[int, ReasonCode], None] = lambda packet_id, reason: None
        self._instance_id, self._build_will_payload = instance_id, build_will_payload
        self._problems, self._waker = problems, waker
        self._subscriber = Subscriber(database, problems, self._on_subscribed, self._on_refused)
        self._response_monitor: ResponseMonitor | None = None
        self._connect_future: Future[_ConnectResult] | None = None
        self._backoff = ExponentialBackoff(
            _INITIAL_RETRY_SECONDS, _MAX_RETRY_SECONDS, multiplier=1.5, jitter=0.5
        )
        self._retry_at, self._short_connection_count = 0.0, 0
        self._refusal: str | None = None  # The broker's stated reason to end the connection.
        # Topic, payload and retain flag. Plain tuples are the fastest.
        self._buffer: list[tuple[str, bytes | bytearray, bool]] = []
        self._unacknowledged_ids: list[int] = []
        problems.report_problem("broker", "not connected yet", quiet=True)

    @property
    def client(self) -> Client | None:
        return self.connection.client if self.connection else None

    @property
    def is_receiving(self) -> bool:
        """True while subscribed to a broker that responds."""
        monitor = self._response_monitor
        return self.subscribed and monitor is not None and monitor.is_responding

    def poll_connection(self) -> None:
        """Connect, send keepalives, and detect a lost connection."""
        now = time.monotonic()
        if client := self.client:
            client.loop_misc()
            if self._response_monitor:
                self._response_monitor.check_response()
            if client.want_write():
                client.loop_write()
            if self._refusal or client.socket() is None:
                self._end_connection(self._refusal or "the connection was lost")
        elif self._connect_future and self._connect_future.done():
            future, self._connect_future = self._connect_future, None
            try:
                self._begin_connection(*future.result())
            except InputError as error:
                if isinstance(error, ClientIdConflictError) and not self.connected_at:
                    raise
                self._schedule_retry(str(error))
        if not (self.connection or self._connect_future) and now >= self._retry_at:
            self._connect_future = self._waker.run_in_background(self._open_connection)

    @property
    def seconds_until_retry(self) -> float:
        waiting = not (self.connection or self._connect_future)
        return max(self._retry_at - time.monotonic(), 0) if waiting else _MAX_RETRY_SECONDS

    def receive_for_keepalive(self) -> list[RawMessage]:
        """While intake is paused, occasionally read one message so that the keepalive succeeds."""
        if time.monotonic() < self._next_keepalive_read_at:
            return []
        # The client's value is the broker's, if the CONNACK replaced the configured one.
        keepalive_seconds = self.client and self.client.keepalive
        keepalive_seconds = keepalive_seconds or self.settings.mqtt.keepalive // SECOND
        self._next_keepalive_read_at = time.monotonic() + keepalive_seconds / 4
        return self.receive_batch(max_bytes=0)

    def receive_batch(self, max_bytes: int | None = None) -> list[RawMessage]:
        """Read until the socket is idle or the batch is full.

        The socket is also idle when the broker's in-flight window is full, whatever its size, so a
        commit never waits for a timer.
        """
        if not (client := self.client):
            return []
        if (monitor := self._response_monitor) and wait_until_readable(client, 0):
            if not monitor.is_responding:  # What follows was queued while the broker hung.
                self.lag, self.receiving_since = LagEstimator(True), time.monotonic()
            monitor.record_response()
        if max_bytes is None:
            max_bytes = _BACKLOG_BATCH_BYTES if self.lag.seconds else _BATCH_BYTES
        buffer, byte_count, message_count, is_full = self._buffer, 0, 0, False
        deadline = time.monotonic() + (
            _BACKLOG_BATCH_SECONDS if self.lag.seconds else _BATCH_SECONDS
        )
        while not is_full:
            client.loop_read()
            idle_seconds = _BATCH_IDLE_SECONDS if message_count else 0
            if len(buffer) == message_count and not wait_until_readable(client, idle_seconds):
                break
            while message_count < len(buffer):
                byte_count += len(buffer[message_count][1])
                message_count += 1
            is_full = byte_count > max_bytes or time.monotonic() >= deadline
        self.lag.record_batch(message_count, has_more=is_full and wait_until_readable(client, 0))
        now, queued = time.time_ns(), self.lag.is_delayed
        max_length = self.settings.payloads.max_size + 1  # Still long enough to be rejected.
        # Arrival times are 1 ns apart, so that samples without timestamps keep their order.
        messages = [
            RawMessage(topic, bytes(payload[:max_length]), received_at, retained, queued)
            for received_at, (topic, payload, retained) in enumerate(buffer, now)
        ]
        buffer.clear()
        return messages

    @contextmanager
    def coalesce_writes(self) -> Iterator[None]:
        """Send the packets of the block together, so that the broker is woken once."""
        client = self.client
        assert client
        _set_tcp_cork(client, True)
        try:
            yield
        finally:
            _set_tcp_cork(client, False)

    def acknowledge(self) -> None:
        """Call only after every received message is committed."""
        if (client := self.client) and self._unacknowledged_ids:
            with self.coalesce_writes():
                for packet_id in self._unacknowledged_ids:
                    client.ack(packet_id, 1)
        self._unacknowledged_ids.clear()

    def publish(
        self, topic: str, payload: bytes, content_type: str, retain: bool, omitted_count: int = 0
    ) -> int | None:
        """Return the packet id that `on_published` will receive, or None at QoS 0."""
        assert self.connection
        client, _, capabilities = self.connection
        properties = None
        if client.protocol == MQTTProtocolVersion.MQTTv5:
            properties = _build_publish_properties(content_type, omitted_count)
        qos, retain = capabilities.max_qos, retain and capabilities.has_retain
        packet_id = client.publish(topic, payload, qos, retain, properties).mid
        return packet_id if qos else None

    def apply_settings(self, settings: Settings) -> None:
        previous_settings, self.settings = self.settings, settings
        if _get_connection_settings(settings) != _get_connection_settings(previous_settings):
            if self.connection:
                self._end_connection("its settings changed")
            self._backoff.reset()
            self._retry_at, self._short_connection_count = 0.0, 0

    def close(self) -> None:
        if client := self.client:
            client.disconnect()

    def _open_connection(self) -> _ConnectResult:
        """Runs in a background thread, because DNS or the TLS handshake can take seconds."""
        settings, survey = self.settings, BrokerSurvey()
        # A broker may accept only the configured client id. Then only disconnects show a conflict.
        with suppress(BrokerError):
            survey = survey_broker(settings)
        if any(heartbeat.instance != self._instance_id for heartbeat in survey.same_id_heartbeats):
            raise ClientIdConflictError(
                f"another Midwatch daemon is online with the client id "
                f"{settings.mqtt.client_id!r}; give each its own mqtt.client_id"
            )
        topic = format_status_topic(settings, survey.forbidden_characters)
        connection = resume_session(settings.mqtt, Will(topic, self._build_will_payload()))
        return settings, connection, survey.forbidden_characters

    def _begin_connection(
        self, settings: Settings, connection: BrokerConnection, forbidden_characters: str
    ) -> None:
        client = connection.client
        if _get_connection_settings(settings) != _get_connection_settings(self.settings):
            client.disconnect()
            return
        self.connection, self.connected_at = connection, time.monotonic()
        self._refusal, self.forbidden_characters = None, forbidden_characters
        self.lag = LagEstimator(connection.resumed)
        client.on_message = self._on_message
        client.on_publish = lambda _client, _data, packet_id, reason, _: self.on_published(
            packet_id, reason
        )
        client.on_disconnect = self._on_disconnect
        self._response_monitor = ResponseMonitor(client, self._problems)
        self._subscriber.subscribe(connection, settings)

    def _on_message(self, client: Client, userdata: object, message: MQTTMessage) -> None:
        topic, is_accepted = _get_topic(message), self._subscriber.is_accepted
        if is_accepted is None or is_accepted(topic, message):
            # paho's message objects are large, and keeping a batch slows garbage collection.
            self._buffer.append((topic, message.payload, message.retain))
        if packet_id := message.mid:
            self._unacknowledged_ids.append(packet_id)

    def _on_subscribed(self) -> None:
        assert self.connection
        self.subscribed, self.receiving_since = True, time.monotonic()
        self._problems.clear("broker", quiet=True)
        self.on_subscribed()

    def _on_refused(self, reason: str) -> None:
        self._refusal = self._refusal or reason

    def _on_disconnect(
        self,
        client: Client,
        userdata: object,
        flags: object,
        reason: ReasonCode,
        properties: Properties | None,
    ) -> None:
        if reason.is_failure and reason != "Unspecified error":
            self._on_refused(describe_reason(reason, properties).lower())

    def _end_connection(self, reason: str) -> None:
        assert self.client
        self.client.disconnect()
        self.connection, self.subscribed, self._response_monitor = None, False, None
        self._problems.clear("broker", "response", quiet=True)
        # On the next connection, these packet ids would acknowledge different messages.
        self._unacknowledged_ids.clear()
        self._buffer.clear()
        self._short_connection_count += 1
        if time.monotonic() - self.connected_at >= _STABLE_CONNECTION_SECONDS:
            self._backoff.reset()
            self._short_connection_count = 0
        mqtt = self.settings.mqtt
        text = f"disconnected from the broker at {mqtt.host}:{mqtt.port}: {reason}"
        is_unexplained = (
            not self._refusal and self._short_connection_count >= _ID_CONFLICT_DISCONNECTS
        )
        if is_unexplained or "taken over" in reason:
            text += f"; is another client using the id {mqtt.client_id!r}?"
        self._schedule_retry(text)

    def _schedule_retry(self, text: str) -> None:
        self._problems.report_problem("broker", text)
        self._retry_at = time.monotonic() + self._backoff.next_delay()


def _get_connection_settings(settings: Settings) -> object:
    """Return the settings whose change requires a new connection.

    The will has the status topic, and a refused message keeps its topic until a reconnection.
    """
    return settings.mqtt, list_topic_filters(settings), settings.alerts.topics


def _get_topic(message: MQTTMessage) -> str:
    try:
        return message.topic
    except UnicodeDecodeError:  # The broker did not validate it. No subscription matches "".
        return ""


@lru_cache(maxsize=8)
def _build_publish_properties(content_type: str, omitted_count: int) -> Properties:
    properties = Properties(PacketTypes.PUBLISH)  # type: ignore[no-untyped-call]
    properties.ContentType = content_type
    if omitted_count:
        properties.UserProperty = ("omitted", str(omitted_count))
    return properties


def _set_tcp_cork(client: Client, enabled: bool) -> None:
    """On Linux, set TCP_CORK so that many small packets share one TCP segment."""
    client_socket = client.socket()
    if isinstance(client_socket, socket.socket) and hasattr(socket, "TCP_CORK"):
        with suppress(OSError):
            client_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, enabled)
