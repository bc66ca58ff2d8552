"""Connecting to the broker: TLS, login, and MQTT 5 falling back to 3.1.1."""

import secrets
import select
import socket
import ssl
import time
from collections.abc import Sized
from typing import Any, NamedTuple

from paho.mqtt.client import Client, ConnectFlags
from paho.mqtt.enums import CallbackAPIVersion, MQTTErrorCode, MQTTProtocolVersion
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from paho.mqtt.reasoncodes import ReasonCode

from midwatch.daemon.mqtt.capabilities import (
    SEND_WINDOW,
    BrokerCapabilities,
    get_session_expiry_seconds,
)
from midwatch.daemon.settings.schema import MqttSettings, TlsSettings
from midwatch.engine.errors import InputError
from midwatch.engine.times import SECOND

RECEIVE_WINDOW = 20_000  # The maximum number of unacknowledged incoming messages.
_RESPONSE_TIMEOUT_SECONDS = 10.0
_V5, _V311 = MQTTProtocolVersion.MQTTv5, MQTTProtocolVersion.MQTTv311
_VERSIONS = {"auto": (_V5, _V311), "5": (_V5,), "3.1.1": (_V311,)}


class BrokerError(InputError):
    """The broker is unreachable, or refuses the connection."""


class _UnsupportedProtocolError(BrokerError):
    """The broker may not support the requested MQTT version."""


class Will(NamedTuple):
    topic: str
    payload: bytes
    qos: int = 1
    retain: bool = True


class BrokerConnection(NamedTuple):
    client: Client
    resumed: bool  # The broker had a stored session, which may contain queued messages.
    capabilities: BrokerCapabilities


def connect(mqtt: MqttSettings, purpose: str) -> Client:
    """Return a connected client with a clean session and a unique id that includes `purpose`.

    No packet after the CONNACK has been read. Set the callbacks, then start a network loop.
    """
    return _negotiate_version(
        mqtt, f"{mqtt.client_id}-{purpose}-{secrets.token_hex(4)}", None
    ).client


def resume_session(mqtt: MqttSettings, will: Will) -> BrokerConnection:
    """Connect as the daemon: with a persistent session and manual acknowledgement."""
    return _negotiate_version(mqtt, mqtt.client_id, will)


def describe_reason(reason: ReasonCode, properties: Properties | None) -> str:
    """Return `reason`, with the broker's own explanation and the server that it refers to."""
    details = [getattr(properties, name, None) for name in ("ReasonString", "ServerReference")]
    return " ".join([str(reason), *(f"({detail[:200]!r})" for detail in details if detail)])


def create_tls_context(tls: TlsSettings) -> ssl.SSLContext:
    def reject_encrypted_key() -> str:
        raise InputError(f"the key in {tls.key or tls.cert} is encrypted; store it unencrypted")

    try:
        context = ssl.create_default_context(cafile=tls.ca)
    except OSError as error:
        raise InputError(f"cannot load the CA certificates in {tls.ca}: {error}") from None
    try:
        if tls.cert:
            context.load_cert_chain(tls.cert, tls.key, reject_encrypted_key)
    except OSError as error:
        raise InputError(f"cannot load the certificate {tls.cert} and its key: {error}") from None
    return context


def wait_until_readable(client: Client, timeout_seconds: float) -> bool:
    """Return True if data arrives within `timeout_seconds`, or is already in the TLS buffer."""
    client_socket = client.socket()
    if client_socket is None:
        return False
    if isinstance(client_socket, ssl.SSLSocket) and client_socket.pending():
        return True
    poller = select.poll()
    poller.register(client_socket.fileno(), select.POLLIN)
    return bool(poller.poll(timeout_seconds * 1000))


def _negotiate_version(mqtt: MqttSettings, client_id: str, will: Will | None) -> BrokerConnection:
    *preferred_versions, fallback_version = _VERSIONS[mqtt.protocol]
    for version in preferred_versions:
        try:
            return _open_connection(mqtt, version, client_id, will)
        except _UnsupportedProtocolError:
            continue
    return _open_connection(mqtt, fallback_version, client_id, will)


def _open_connection(
    mqtt: MqttSettings, version: MQTTProtocolVersion, client_id: str, will: Will | None
) -> BrokerConnection:
    persistent = will is not None
    client = Client(
        CallbackAPIVersion.VERSION2,
        client_id,
        clean_session=None if version == _V5 else not persistent,
        protocol=version,
        reconnect_on_failure=not persistent,
        manual_ack=persistent,
    )
    # With a limit, paho scans its in-flight messages at each PUBACK. `Publisher` has its own limit.
    client.max_inflight_messages = 0 if persistent else SEND_WINDOW
    if mqtt.username:
        client.username_pw_set(mqtt.username, mqtt.read_password())
    if mqtt.tls:
        client.tls_set_context(create_tls_context(mqtt.tls))
    if will:
        client.will_set(will.topic, will.payload, will.qos, will.retain)
    options: dict[str, Any] = {}
    if version == _V5:
        connect_properties = Properties(PacketTypes.CONNECT)  # type: ignore[no-untyped-call]
        connect_properties.ReceiveMaximum = RECEIVE_WINDOW
        if persistent:  # Without an expiry, an MQTT 5 session ends with its connection.
            connect_properties.SessionExpiryInterval = get_session_expiry_seconds(mqtt)
        options = {"clean_start": not persistent, "properties": connect_properties}

    responses: list[tuple[ConnectFlags, ReasonCode, Properties | None]] = []
    client.on_connect = lambda _client, _data, *arguments: responses.append(arguments)
    broker = f"the broker at {mqtt.host}:{mqtt.port}"
    try:
        client.connect(mqtt.host, mqtt.port, mqtt.keepalive // SECOND, **options)
    except (OSError, UnicodeError) as error:
        raise BrokerError(f"cannot reach {broker}: {error}") from None
    client_socket = client.socket()
    if isinstance(client_socket, socket.socket):
        client_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    read_until_response(client, responses)
    client.on_connect = None
    if not responses:
        client.disconnect()
        hint = "it may require " + ("a client certificate" if mqtt.tls else "mqtt.tls")
        raise _UnsupportedProtocolError(f"{broker} did not answer in MQTT; {hint}")
    flags, reason, connack_properties = responses[0]
    if will and will.qos and reason == "QoS not supported":
        return _open_connection(mqtt, version, client_id, will._replace(qos=0))
    if will and will.retain and reason == "Retain not supported":
        return _open_connection(mqtt, version, client_id, will._replace(retain=False))
    if reason.is_failure:
        is_unsupported = reason == "Unsupported protocol version"
        error_type = _UnsupportedProtocolError if is_unsupported else BrokerError
        explanation = describe_reason(reason, connack_properties)
        raise error_type(f"{broker} refused the connection: {explanation}")
    capabilities = BrokerCapabilities.from_connack(connack_properties, is_mqtt_5=version == _V5)
    return BrokerConnection(client, flags.session_present, capabilities)


def read_until_response(client: Client, responses: Sized) -> None:
    """Read packets until a callback adds to `responses`, or until an error or the timeout."""
    deadline = time.monotonic() + _RESPONSE_TIMEOUT_SECONDS
    while not responses and wait_until_readable(client, max(deadline - time.monotonic(), 0)):
        if client.loop_read() != MQTTErrorCode.MQTT_ERR_SUCCESS or time.monotonic() > deadline:
            return
        client.loop_write()  # paho queues packets that are sent from a callback.
