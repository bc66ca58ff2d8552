"""Queries on a temporary connection: other daemons' heartbeats, and the broker's topic rules."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import msgspec
from paho.mqtt.client import Client
from paho.mqtt.reasoncodes import ReasonCode

from midwatch.daemon.mqtt.connection import connect, read_until_response
from midwatch.daemon.mqtt.heartbeat import Heartbeat
from midwatch.daemon.mqtt.messages import format_status_topic
from midwatch.daemon.settings.schema import Settings
from midwatch.daemon.topics import fill_template, find_placeholders

_MAX_MISSED_HEARTBEATS = 3
# MQTT allows these in a topic, but NATS disconnects a client that publishes one. It also refuses a
# subscription that contains one, which is a test without side effects.
_OPTIONAL_TOPIC_CHARACTERS = " ."


class BrokerSurvey(NamedTuple):
    forbidden_characters: str = ""  # These must be escaped in a topic.
    same_id_heartbeats: tuple[Heartbeat, ...] = ()  # Online daemons with the configured client id.


def survey_broker(settings: Settings) -> BrokerSurvey:
    """Raises BrokerError."""
    with _open_client(settings) as client:
        forbidden_characters = _find_forbidden_characters(client, settings)
        # An exact topic, because RabbitMQ returns no retained message for a wildcard filter.
        heartbeats = _read_heartbeats(client, format_status_topic(settings, forbidden_characters))
    client_id = settings.mqtt.client_id
    return BrokerSurvey(
        forbidden_characters,
        tuple(heartbeat for heartbeat in heartbeats if heartbeat.client_id == client_id),
    )


def find_online_daemons(settings: Settings) -> list[Heartbeat]:
    """Return the recent `online` heartbeats on the broker. Raises BrokerError."""
    levels = settings.alerts.topics.status.split("/")
    topic_filter = "/".join("+" if "{" in level else level for level in levels)
    with _open_client(settings) as client:
        heartbeats = _read_heartbeats(client, topic_filter)
        return heartbeats or _read_heartbeats(client, format_status_topic(settings))


@contextmanager
def _open_client(settings: Settings) -> Iterator[Client]:
    client = connect(settings.mqtt, "look")
    try:
        yield client
    finally:
        client.disconnect()


def _find_forbidden_characters(client: Client, settings: Settings) -> str:
    """The first filter is a control: if it is refused too, the cause is an access rule."""
    templates = settings.alerts.topics
    template = templates.status if find_placeholders(templates.status) else templates.active
    topics = [
        fill_template(template, dict.fromkeys(find_placeholders(template), f"a{character}probe"))
        for character in f"-{_OPTIONAL_TOPIC_CHARACTERS}"
    ]
    responses: list[list[ReasonCode]] = []
    client.on_subscribe = lambda _client, _data, _id, reasons, _: responses.append(reasons)
    client.subscribe([(topic, 0) for topic in topics])
    read_until_response(client, responses)
    if not responses or responses[0][0].is_failure:
        return ""
    results = zip(_OPTIONAL_TOPIC_CHARACTERS, responses[0][1:], strict=True)
    return "".join(character for character, reason in results if reason.is_failure)


def _read_heartbeats(client: Client, topic_filter: str) -> list[Heartbeat]:
    payloads: list[bytes] = []
    responses: list[bool] = []

    def on_subscribe(*arguments: object) -> None:
        # Retained messages follow the SUBACK, so the UNSUBACK marks their end.
        client.unsubscribe(topic_filter)

    client.on_message = lambda _client, _data, message: payloads.append(bytes(message.payload))
    client.on_subscribe = on_subscribe
    client.on_unsubscribe = lambda *arguments: responses.append(True)
    client.subscribe(topic_filter)
    read_until_response(client, responses)
    heartbeats = []
    for payload in payloads:
        with suppress(ValueError, msgspec.DecodeError):
            heartbeats.append(msgspec.json.decode(payload, type=Heartbeat))
    # A killed broker publishes no last wills, so an `online` heartbeat may be out of date.
    return [
        heartbeat
        for heartbeat in heartbeats
        if heartbeat.state == "online"
        and time.time() - heartbeat.time.timestamp() < _MAX_MISSED_HEARTBEATS * heartbeat.every
    ]
