"""Publishes at QoS 1 without overflowing the broker's queue, or reports that it overflowed.

A broker acknowledges a message even if it then drops it from a slow subscriber's queue, and a
default Mosquitto queues only 1,000. `play` therefore limits how far it is ahead of the daemon.
If the daemon is unreachable, it monitors the dropped-message count that Mosquitto publishes.
"""

import threading
from typing import Any, Self

from paho.mqtt.client import Client, MQTTMessage
from paho.mqtt.properties import Properties
from paho.mqtt.reasoncodes import ReasonCode

from midwatch.cli.options import print_notes
from midwatch.cli.play.daemon_monitor import DaemonMonitor
from midwatch.daemon.mqtt.connection import BrokerError, connect
from midwatch.daemon.settings.schema import MqttSettings

_MAX_UNACKNOWLEDGED = 10  # Within the in-flight window of any common broker.
# Ahead of the daemon. This leaves most of a default queue for live telemetry.
_MAX_MESSAGES_AHEAD = 250
_DEFAULT_QUEUE_SIZE = 1000
_TIMEOUT_SECONDS = 60.0
_DROPPED_TOPIC, _UPTIME_TOPIC = "$SYS/broker/publish/messages/dropped", "$SYS/broker/uptime"
_REPORT_TIMEOUT_SECONDS = 15.0  # Mosquitto reports every 10 by default.


class Publisher:
    def __init__(self, mqtt: MqttSettings, monitor: DaemonMonitor) -> None:
        self.sent_count = 0
        self._monitor = monitor
        self._source = ""
        self._condition = threading.Condition()
        self._acknowledged_count = self._received_count = self._report_count = 0
        self._dropped_count = self._broker_drop_total = 0
        self._rejection: str | None = None
        self._unsubscribed = threading.Event()
        self._client = connect(mqtt, "play")
        self._client.on_publish = self._on_publish
        self._client.on_message = self._on_report
        self._client.on_connect = lambda *arguments: self._subscribe_to_reports()
        self._client.on_unsubscribe = lambda *arguments: self._unsubscribed.set()
        self._client.reconnect_delay_set(1, 5)

    def __enter__(self) -> Self:
        self._subscribe_to_reports()
        self._client.loop_start()
        return self

    def __exit__(self, *error: object) -> None:
        self._client.disconnect()
        self._client.loop_stop()

    def send(self, source: str, topic: str, payload: bytes) -> None:
        self._source = source
        self._wait_for_broker(self.sent_count - _MAX_UNACKNOWLEDGED + 1)
        self._client.publish(topic, payload, qos=1)
        self.sent_count += 1
        if (
            self._monitor.is_reachable
            and self.sent_count - self._received_count >= _MAX_MESSAGES_AHEAD
        ):
            self._wait_for_daemon()

    def flush(self) -> None:
        self._wait_for_daemon()
        if self.sent_count - self._received_count < _DEFAULT_QUEUE_SIZE:
            return
        with self._condition:
            report_count = self._report_count
            has_new_report = self._condition.wait_for(
                lambda: self._report_count > report_count, _REPORT_TIMEOUT_SECONDS
            )
        if not has_new_report:
            print_notes(
                ["the broker does not report drops; make sure that it queued every message"]
            )
            return
        # Each report sends the count after the uptime, and the UNSUBACK arrives after both.
        self._client.unsubscribe(_UPTIME_TOPIC)
        self._unsubscribed.wait(_REPORT_TIMEOUT_SECONDS)
        self._wait_for_broker(self.sent_count)

    def _wait_for_daemon(self) -> None:
        self._wait_for_broker(self.sent_count)
        self._monitor.wait_for_messages(self.sent_count - self._received_count, self._source)
        if self._monitor.is_reachable:
            self._received_count = self.sent_count
            with self._condition:
                self._dropped_count = 0  # The drops were for another subscriber.

    def _wait_for_broker(self, count: int) -> None:
        with self._condition:
            if not self._condition.wait_for(
                lambda: self._acknowledged_count >= count, _TIMEOUT_SECONDS
            ):
                raise BrokerError(
                    f"the broker stopped responding after {self._acknowledged_count:,} messages"
                )
        if self._rejection:
            raise BrokerError(f"the broker refused a message: {self._rejection}")
        if (
            self._dropped_count
            and not self._monitor.is_reachable
            and self.sent_count >= _DEFAULT_QUEUE_SIZE
        ):
            raise BrokerError(
                f"the broker dropped {self._dropped_count:,} messages for a subscriber that is "
                "slow or absent. Raise its max_queued_messages, lower --speed, or play on the "
                "daemon's machine with its --config"
            )

    def _subscribe_to_reports(self) -> None:
        self._client.subscribe([(_DROPPED_TOPIC, 0), (_UPTIME_TOPIC, 0)])

    def _on_publish(
        self, client: Client, data: Any, mid: int, reason: ReasonCode, properties: Properties
    ) -> None:
        with self._condition:
            self._acknowledged_count += 1
            if reason.is_failure:
                self._rejection = str(reason)
            self._condition.notify()

    def _on_report(self, client: Client, data: Any, message: MQTTMessage) -> None:
        with self._condition:
            if message.topic == _UPTIME_TOPIC:
                self._report_count += 1
            elif message.payload.isdigit():
                count = int(message.payload)
                if not message.retain:
                    self._dropped_count += max(count - self._broker_drop_total, 0)
                self._broker_drop_total = count
            self._condition.notify()
