"""Brokers that limit what a client may do, or that deliver nothing."""

import json
import signal
import socket
import threading
from contextlib import contextmanager, suppress

import pytest
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties

from midwatch.daemon.mqtt import liveness
from midwatch.daemon.mqtt.connection import BrokerError, connect
from midwatch.daemon.settings.schema import AlertSettings, MqttSettings
from support.harness import Broker, Peer
from support.service_driver import ServiceDriver

CHANNELS = {
    "minor*": {"limits": {"low": 24, "severity": "WATCH"}},
    "volts*": {"limits": {"low": 24, "severity": "CRITICAL"}},
}


@contextmanager
def run_daemon(directory, *config_lines, **mqtt):
    with (
        Broker(directory, *config_lines) as broker,
        Peer(broker.port, "alerts/#") as peer,
        ServiceDriver(directory / "state", broker.port, mqtt, channels=CHANNELS) as driver,
    ):
        driver.wait_until_live()
        yield broker, peer, driver


@pytest.mark.parametrize(
    ("config_line", "protocol"),
    [
        ("max_packet_size 4096", "5"),
        ("max_packet_size 4096", "3.1.1"),
        ("message_size_limit 4096", "5"),
    ],
)
def test_a_list_over_the_packet_limit_keeps_its_most_urgent_entries(
    tmp_path, config_line, protocol
):
    with run_daemon(tmp_path, config_line, protocol=protocol) as (_, peer, driver):
        values = {f"minor{index}": 1 for index in range(19)} | {"volts": 1}
        peer.publish("telemetry/K7", {"values": values})
        episodes = driver.run_until(lambda: peer.get_payloads("alerts/active/K7"))[-1]
        assert episodes[0]["channel"] == "volts"
        (problem,) = driver.get_problems("delivery")
        assert f"omits the {20 - len(episodes)} least urgent of its 20 episodes" in problem
        driver.run_until(
            lambda: problem in peer.get_payloads("alerts/status/midwatch")[-1]["problems"]
        )
        messages = peer.get_payloads("alerts/episodes")
        assert {message["channel"] for message in messages} == set(values)
        if (config_line, protocol) == ("max_packet_size 4096", "5"):
            assert driver.get_connection_count() == 1


def test_an_episode_message_that_cannot_fit_is_kept_and_reported(tmp_path):
    with run_daemon(tmp_path, "max_packet_size 400") as (_, peer, driver):
        peer.publish("telemetry/K7/volts", "19")
        driver.wait_for_problem("broker", "maximum packet size is 400 bytes")
        status = driver.service.get_status()
        assert (status.outbox["mqtt"], driver.get_connection_count()) == (1, 1)
        assert [] not in peer.get_payloads("alerts/active/K7")


@pytest.mark.parametrize(
    ("config_line", "expected_problem"),
    [
        ("max_qos 0", "accepts only QoS 0"),
        ("retain_available false", "does not retain"),
        ("max_inflight_messages 1", None),
        ("max_keepalive 10", None),
    ],
)
def test_alarms_are_delivered_under_each_connack_limit(tmp_path, config_line, expected_problem):
    with (
        Broker(tmp_path, config_line) as broker,
        ServiceDriver(tmp_path / "state", broker.port) as driver,
    ):
        client = connect(MqttSettings(port=broker.port), "peer")
        messages = []
        client.on_message = lambda client, data, message: messages.append(message)
        client.subscribe("alerts/episodes")
        client.loop_start()
        driver.wait_until_live()
        client.publish("telemetry/K7", json.dumps({"values": {"volts1": 1, "volts2": 1}}))
        driver.run_until(
            lambda: len(messages) == 2 and not driver.service.get_status().outbox["mqtt"]
        )
        client.disconnect()
        assert driver.get_connection_count() == 1
        assert [expected_problem in text for text in driver.get_problems("delivery")] == (
            [True] if expected_problem else []
        )


@contextmanager
def serve_connack(reason_code, **property_values):
    """A loopback server that answers every connection with one MQTT 5 CONNACK, and closes it."""
    properties = Properties(PacketTypes.CONNACK)
    for name, value in property_values.items():
        setattr(properties, name, value)
    body = bytes([0, reason_code]) + properties.pack()

    def answer_connections():
        with suppress(OSError):
            while True:
                with listener.accept()[0] as connection:
                    connection.recv(1000)
                    connection.sendall(bytes([0x20, len(body)]) + body)
                    connection.recv(1000)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=answer_connections, daemon=True).start()
        yield listener.getsockname()[1]
        listener.shutdown(socket.SHUT_RDWR)


def test_a_broker_without_wildcards_is_named_as_the_cause(tmp_path):
    with (
        serve_connack(0, WildcardSubscriptionAvailable=0) as port,
        ServiceDriver(tmp_path, port) as driver,
    ):
        assert "another client" not in driver.wait_for_problem(
            "broker", "wildcard in 'telemetry/#'"
        )


def test_a_refusal_quotes_the_explanation_of_the_broker():
    with (
        serve_connack(0x9C, ReasonString="draining", ServerReference="b.example") as port,
        pytest.raises(BrokerError, match=r"Use another server \('draining'\) \('b.example'\)"),
    ):
        connect(MqttSettings(port=port), "test")


def test_a_hung_broker_and_a_lost_session_are_reported(tmp_path, monkeypatch):
    monkeypatch.setattr(liveness, "_PROBE_IDLE_SECONDS", 0.1)
    monkeypatch.setattr(liveness, "_PROBE_TIMEOUT_SECONDS", 0.5)
    with run_daemon(tmp_path, keepalive="1h") as (broker, _, driver):
        broker.process.send_signal(signal.SIGSTOP)
        driver.wait_for_problem("broker", "nothing is arriving")
        status = driver.service.get_status()
        assert (status.health.ok, status.connected) == (False, False)
        broker.process.send_signal(signal.SIGCONT)
        driver.run_until(lambda: driver.service.get_health().ok)
        assert (driver.get_connection_count(), driver.get_problems("delivery")) == (1, [])
        broker.stop()
        broker.start()
        driver.wait_for_problem("delivery", "lost the session")


def test_an_acl_that_denies_reading_is_reported_at_the_start_and_later(tmp_path, monkeypatch):
    monkeypatch.setattr(liveness, "_FIRST_TELEMETRY_TIMEOUT_SECONDS", 0.2)
    monkeypatch.setattr(liveness, "_STEADY_MIN_ARRIVALS", 1)
    monkeypatch.setattr(liveness, "_SILENCE_GAP_RATIO", 1)
    acl_path = tmp_path / "acl"
    acl_path.write_text("topic readwrite alerts/#\ntopic write telemetry/#\n")

    def publish_and_check():
        peer.publish("telemetry/K7/amps", "1")
        return driver.get_channels("K7")

    with run_daemon(tmp_path, f"acl_file {acl_path}") as (broker, peer, driver):
        publish_and_check()
        assert "access rules" in driver.wait_for_problem("intake", "no telemetry has arrived")
        acl_path.write_text("topic readwrite #\n")
        broker.process.send_signal(signal.SIGHUP)
        driver.run_until(publish_and_check)
        assert driver.get_problems("intake") == []
        acl_path.write_text("topic readwrite alerts/#\ntopic write telemetry/#\n")
        broker.process.send_signal(signal.SIGHUP)
        driver.run_until(lambda: publish_and_check() and driver.get_problems("intake"))
        assert "all telemetry has stopped" in driver.get_problems("intake")[0]


def test_a_refused_episode_moves_to_the_topic_of_a_reload(tmp_path):
    acl_path = tmp_path / "acl"
    acl_path.write_text("topic deny alerts/episodes\ntopic readwrite #\n")
    with (
        Broker(tmp_path, f"acl_file {acl_path}") as broker,
        Peer(broker.port, "alerts/allowed") as peer,
        ServiceDriver(tmp_path / "state", broker.port, channels=CHANNELS) as driver,
    ):
        driver.wait_until_live()
        peer.publish("telemetry/K7/volts", 19)
        driver.wait_for_problem("broker", "alerts/episodes")
        service = driver.service
        alerts = AlertSettings.model_validate({"topics": {"episodes": "alerts/allowed"}})
        service.apply_settings(service.sources.settings.model_copy(update={"alerts": alerts}))
        driver.run_until(lambda: peer.get_payloads("alerts/allowed") and service.get_health().ok)
