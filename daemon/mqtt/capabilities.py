"""What a broker grants in its CONNACK. MQTT 3.1.1 states nothing, so the defaults apply to it."""

from dataclasses import dataclass

from paho.mqtt.properties import Properties

from midwatch.daemon.settings.schema import MqttSettings
from midwatch.engine.times import SECOND, format_duration

SEND_WINDOW = 1_000  # The maximum number of unacknowledged outgoing messages.
MAX_PACKET_BYTES = 2**28 - 1  # The protocol's own limit.


@dataclass(frozen=True)
class BrokerCapabilities:
    send_window: int
    max_packet_bytes: int
    max_qos: int  # 0 or 1. The daemon never uses QoS 2.
    has_retain: bool
    has_wildcards: bool
    has_subscription_ids: bool
    session_expiry_seconds: int | None  # None if the broker accepted the requested value.

    @staticmethod
    def from_connack(properties: Properties | None, *, is_mqtt_5: bool) -> BrokerCapabilities:
        return BrokerCapabilities(
            send_window=min(getattr(properties, "ReceiveMaximum", SEND_WINDOW), SEND_WINDOW),
            max_packet_bytes=getattr(properties, "MaximumPacketSize", MAX_PACKET_BYTES),
            max_qos=min(getattr(properties, "MaximumQoS", 1), 1),
            has_retain=bool(getattr(properties, "RetainAvailable", True)),
            has_wildcards=bool(getattr(properties, "WildcardSubscriptionAvailable", True)),
            has_subscription_ids=bool(
                getattr(properties, "SubscriptionIdentifierAvailable", is_mqtt_5)
            ),
            session_expiry_seconds=getattr(properties, "SessionExpiryInterval", None),
        )

    def describe_shortfalls(self, mqtt: MqttSettings) -> list[str]:
        """Return a sentence for each grant that weakens the delivery guarantees."""
        texts = []
        granted_seconds = self.session_expiry_seconds
        if granted_seconds is not None and granted_seconds < get_session_expiry_seconds(mqtt):
            texts.append(
                f"the broker granted a session expiry of "
                f"{format_duration(granted_seconds * SECOND)}, not the "
                f"{format_duration(mqtt.session_expiry)} of mqtt.session_expiry, so a longer "
                "outage loses telemetry"
            )
        if not self.max_qos:
            texts.append("the broker accepts only QoS 0, so an episode message can be lost")
        if not self.has_retain:
            texts.append(
                "the broker does not retain messages, so a console that connects later gets no "
                "active list, and a second daemon is not detected"
            )
        return texts


def get_session_expiry_seconds(mqtt: MqttSettings) -> int:
    return min(max(mqtt.session_expiry // SECOND, 1), 2**32 - 1)
