"""Keeps the persistent session's filters equal to the settings, and checks what is granted."""

from collections.abc import Callable

import structlog
from paho.mqtt.client import Client, MQTTMessage
from paho.mqtt.enums import MQTTProtocolVersion
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from paho.mqtt.reasoncodes import ReasonCode
from paho.mqtt.subscribeoptions import SubscribeOptions

from midwatch.daemon.mqtt.connection import BrokerConnection, describe_reason
from midwatch.daemon.mqtt.filters import (
    CopyDetector,
    find_overlapping_pair,
    is_covered,
    merge_overlapping_filters,
    remove_covered_filters,
)
from midwatch.daemon.runtime.problems import ProblemRegistry
from midwatch.daemon.settings.schema import MqttSettings, Settings
from midwatch.daemon.store.database import Database
from midwatch.engine.times import HOUR

log = structlog.get_logger()


def list_topic_filters(settings: Settings) -> list[str]:
    return remove_covered_filters(subscription.filter for subscription in settings.subscriptions)


class Subscriber:
    def __init__(
        self,
        database: Database,
        problems: ProblemRegistry,
        on_subscribed: Callable[[], None],
        on_refused: Callable[[str], None],
    ) -> None:
        self._database, self._problems = database, problems
        self._on_subscribed, self._on_refused = on_subscribed, on_refused
        # Returns False for a message that is an artefact of overlapping filters. None accepts all.
        self.is_accepted: Callable[[str, MQTTMessage], bool] | None = None
        self._filters: list[str] = []
        self._pending_filters: dict[int | None, str] = {}  # By packet id.
        self._shortfalls: list[str] = []

    def subscribe(self, connection: BrokerConnection, settings: Settings) -> None:
        """Send the requests. `on_subscribed` or `on_refused` is called with the outcome."""
        client, resumed, capabilities = connection
        self._check_session(settings.mqtt, resumed)
        self._shortfalls = capabilities.describe_shortfalls(settings.mqtt)
        self._choose_filters(list_topic_filters(settings), capabilities.has_subscription_ids)
        for topic_filter in self._filters:
            if not capabilities.has_wildcards and set(topic_filter) & set("+#"):
                self._on_refused(f"it does not support the wildcard in {topic_filter!r}")
                return
        self._remove_obsolete_filters(client)
        client.on_subscribe = self._on_suback
        self._pending_filters = {}
        # One packet for each filter, because a packet has one subscription identifier.
        for subscription_id, topic_filter in enumerate(self._filters, 1):
            # QoS 1, because paho acknowledges a QoS 2 message before the daemon has stored it.
            if client.protocol == MQTTProtocolVersion.MQTTv5:
                properties = Properties(PacketTypes.SUBSCRIBE)  # type: ignore[no-untyped-call]
                if self.is_accepted and capabilities.has_subscription_ids:
                    properties.SubscriptionIdentifier = subscription_id
                options = SubscribeOptions(
                    1, retainHandling=SubscribeOptions.RETAIN_SEND_IF_NEW_SUB
                )
                _, packet_id = client.subscribe(
                    topic_filter, options=options, properties=properties
                )
            else:
                _, packet_id = client.subscribe(topic_filter, 1)
            self._pending_filters[packet_id] = topic_filter

    def _choose_filters(self, filters: list[str], has_subscription_ids: bool) -> None:
        self._filters, self.is_accepted = filters, None
        if not find_overlapping_pair(filters):
            return
        if has_subscription_ids:
            detector = CopyDetector()
            self.is_accepted = lambda topic, message: (
                not detector.is_copy(
                    topic,
                    message.payload,
                    getattr(message.properties, "SubscriptionIdentifier", []),
                )
            )
        else:
            self._filters = merge_overlapping_filters(filters)
            self.is_accepted = lambda topic, _: any(is_covered(topic, wide) for wide in filters)

    def _check_session(self, mqtt: MqttSettings, resumed: bool) -> None:
        session_name = f"{mqtt.client_id}@{mqtt.host}:{mqtt.port}"
        if not resumed and self._database.get_note("session", str, "") == session_name:
            text = "the broker had lost the session, and with it any telemetry queued for Midwatch"
            self._problems.report_problem("delivery", text, "session", HOUR)
        self._database.set_note("session", session_name)

    def _remove_obsolete_filters(self, client: Client) -> None:
        """The persistent session may still have filters from earlier settings."""
        filters, stored_filters = self._filters, self._database.get_note("filters", list[str], [])
        self._database.set_note("filters", sorted({*stored_filters, *filters}))
        if obsolete_filters := sorted(set(stored_filters) - set(filters)):
            client.on_unsubscribe = lambda *arguments: self._database.set_note("filters", filters)
            client.unsubscribe(obsolete_filters)

    def _on_suback(
        self,
        client: Client,
        userdata: object,
        packet_id: int,
        reasons: list[ReasonCode],
        properties: Properties | None,
    ) -> None:
        topic_filter, (reason,) = self._pending_filters[packet_id], reasons
        if reason.is_failure:
            text = describe_reason(reason, properties)
            self._on_refused(f"it refused the subscription to {topic_filter!r}: {text}")
            return
        if reason.value == 0:
            self._shortfalls.append(
                f"the broker granted only QoS 0 for {topic_filter!r}, so an outage loses telemetry"
            )
        del self._pending_filters[packet_id]
        if self._pending_filters:
            return
        client.on_unsubscribe = None  # Later UNSUBACKs answer liveness probes.
        if self._shortfalls:
            self._problems.report_problem("delivery", "; ".join(self._shortfalls), "grants")
        else:
            self._problems.clear("delivery", "grants")
        version = "5" if client.protocol == MQTTProtocolVersion.MQTTv5 else "3.1.1"
        log.info("subscribed", filters=self._filters, mqtt=version)
        self._on_subscribed()
