"""Broker faults: absence, restart, suspension, refusal and a client id conflict."""

import signal
import socket
import subprocess
import threading
from contextlib import suppress
from pathlib import Path

import pandas as pd
import pytest
from paho.mqtt.enums import MQTTProtocolVersion

from midwatch.daemon.mqtt.connection import BrokerError, connect
from midwatch.daemon.settings.schema import MqttSettings
from support.harness import Broker, Daemon, DaemonHarness, Peer, run_midwatch, wait_until
from support.synthetic_telemetry import LIMITED_CHANNELS, START_SECONDS, SyntheticTelemetry

SAMPLES_METRIC = "midwatch_samples_total"


def test_a_broker_that_is_absent_then_loses_its_state_then_is_suspended(tmp_path):
    broker = Broker(tmp_path)
    daemon = Daemon(tmp_path, broker.port, channels=LIMITED_CHANNELS, mqtt={"keepalive": "1s"})
    daemon.is_ready = lambda: daemon.get("/healthz")[0]
    with daemon:
        daemon.wait_for_health(503, "cannot reach the broker")
        with broker, Peer(broker.port, "alerts/#") as peer:
            daemon.wait_for_health(200)
            peer.publish("telemetry/K7/volts", "19")
            wait_until(lambda: any(peer.get_payloads("alerts/active/K7")))
        daemon.wait_for_health(503)

        with broker, Peer(broker.port, "alerts/#") as peer:
            wait_until(
                lambda: any(peer.get_payloads("alerts/active/K7")), "the list to be restored"
            )
            peer.publish("telemetry/K8/volts", "19")
            wait_until(lambda: any(peer.get_payloads("alerts/active/K8")))

            broker.process.send_signal(signal.SIGSTOP)
            daemon.wait_for_health(503)
            broker.process.send_signal(signal.SIGCONT)
            daemon.wait_for_health(200)
            peer.publish("telemetry/K9/volts", "19")
            wait_until(lambda: any(peer.get_payloads("alerts/active/K9")))


@pytest.mark.parametrize("protocol", ["5", "3.1.1"])
def test_the_sample_broker_settings_keep_a_long_queue_over_a_restart(tmp_path, protocol):
    sample_lines = (
        (Path(__file__).parents[3] / "config" / "mosquitto.conf").read_text().splitlines()
    )
    broker = Broker(tmp_path)
    overridden_keys = ("user", "listener", "persistence_location")
    lines = [
        line
        for line in broker.command[-1].read_text().splitlines()
        if line.startswith(overridden_keys)
    ]
    lines += [line for line in sample_lines if not line.startswith(overridden_keys)]
    broker.command[-1].write_text("\n".join(lines) + "\n")
    telemetry = SyntheticTelemetry(1300)
    with DaemonHarness(
        tmp_path, broker, mqtt={"protocol": protocol}, channels=LIMITED_CHANNELS
    ) as harness:
        harness.daemon.kill_process()
        wait_until(
            lambda: harness.peer.get_payloads("alerts/status/midwatch")[-1]["state"] == "offline"
        )
        harness.peer.client.publish("telemetry/late/volts", "19", qos=2).wait_for_publish()
        harness.peer.publish_all(telemetry.generate_packets())
        broker.stop()
        broker.start()
        harness.daemon.start()
        harness.daemon.wait_for_metric(SAMPLES_METRIC, telemetry.values.size + 1)
        wait_until(lambda: any(message["source"] == "late" for message in harness.get_episodes()))
        assert harness.daemon.stop() == 0
    assert telemetry.audit_history(harness.daemon.state_directory) == (0, 0)
    stored = pd.read_parquet(harness.daemon.state_directory / "history")
    assert stored[stored["queued"]]["source"].tolist() == ["late"]


def test_refused_messages_are_delivered_later_and_in_order(tmp_path):
    acl_path = tmp_path / "acl"
    acl_path.write_text("topic readwrite telemetry/#\ntopic read alerts/#\n")
    with DaemonHarness(
        tmp_path, Broker(tmp_path, f"acl_file {acl_path}"), channels=LIMITED_CHANNELS
    ) as harness:
        for number in range(5):
            harness.send(f"K{number}", START_SECONDS, volts=19.0)
            harness.daemon.wait_for_metric("midwatch_outbox_pending", number + 1)
        harness.daemon.wait_for_health(503, "refuses to publish on 'alerts/episodes'")
        harness.daemon.kill_process()
        acl_path.write_text("topic readwrite #\n")
        harness.broker.process.send_signal(signal.SIGHUP)
        harness.daemon.start()
        assert [message["source"] for message in harness.wait_for_episodes(5)] == [
            f"K{n}" for n in range(5)
        ]


def test_a_changed_topic_list_takes_effect_despite_the_session(tmp_path):
    with DaemonHarness(tmp_path, subscriptions=["old/#"], channels=LIMITED_CHANNELS) as harness:
        harness.daemon.stop()
        harness.peer.publish(
            "new/retained/volts", {"time": START_SECONDS, "value": 19}, retain=True
        )
        harness.daemon.update_settings(subscriptions=["new/#"], caps={"sources": 1})
        harness.daemon.start()
        harness.peer.publish_all(
            (topic, "19") for topic in ("old/K1/volts", "new/K2/volts", "new/K3/unlimited")
        )
        assert harness.wait_for_episodes(1)[0]["source"] == "K2"
        rejected = "midwatch_messages_rejected_total"
        harness.daemon.wait_for_metric(rejected, 1, reason="too_many_sources")
        assert harness.daemon.get_metric(rejected, reason="stale_retained") == 1
        assert harness.daemon.get_metric("midwatch_messages_total") == 3
        assert harness.daemon.call_api("status")["sources_over_cap"] == ["K3"]


def test_a_second_daemon_gets_a_clear_error_and_disturbs_nothing(tmp_path):
    with DaemonHarness(tmp_path) as harness:
        wait_until(lambda: harness.peer.get_payloads("alerts/status/midwatch"))
        same_directory = run_midwatch("run", "--config", harness.daemon.config_path)
        assert same_directory.returncode == 1
        assert "in use by another Midwatch process" in same_directory.stderr
        same_id = run_midwatch(
            "run", "--config", Daemon(tmp_path / "other", harness.broker.port).config_path
        )
        assert same_id.returncode == 1
        assert "give each its own mqtt.client_id" in same_id.stderr
        assert harness.daemon.get_metric("midwatch_connections_total") == 1


def create_certificate(directory, name, authority=None):
    command = ["openssl", "req", "-x509", "-nodes", "-newkey", "ed25519", "-subj", f"/CN={name}"]
    command += ["-keyout", f"{name}.key", "-out", f"{name}.pem"]
    if authority:
        command += ["-CA", f"{authority}.pem", "-CAkey", f"{authority}.key"]
        command += ["-addext", "subjectAltName=IP:127.0.0.1"]
        command += ["-addext", "basicConstraints=CA:FALSE"]
    else:
        command += ["-addext", "keyUsage=keyCertSign"]
    subprocess.run(command, cwd=directory, check=True, capture_output=True)


def test_tls_with_a_client_certificate_and_a_password(tmp_path):
    create_certificate(tmp_path, "ca")
    create_certificate(tmp_path, "broker", "ca")
    create_certificate(tmp_path, "client", "ca")
    (tmp_path / "secret").write_text("open sesame\n")
    (tmp_path / "wrong").write_text("guess\n")
    passwd_command = ["mosquitto_passwd", "-c", "-b", "passwords", "watch", "open sesame"]
    subprocess.run(passwd_command, cwd=tmp_path, check=True)
    files = {"cafile": "ca.pem", "certfile": "broker.pem", "keyfile": "broker.key"}
    lines = [f"{key} {tmp_path / name}" for key, name in files.items()]
    lines += [f"password_file {tmp_path}/passwords", "require_certificate true"]
    broker = Broker(tmp_path, *lines, anonymous=False)
    tls = {"ca": "ca.pem", "cert": "client.pem", "key": "client.key"}
    login = {"port": broker.port, "username": "watch", "password_file": "secret", "tls": tls}

    def connect_with(**overrides):
        return connect(MqttSettings.model_validate(login | overrides, context=tmp_path), "test")

    with broker, Daemon(tmp_path, broker.port, mqtt=login) as daemon:
        publisher = connect_with()
        publisher.loop_start()
        for topic, payload in SyntheticTelemetry(100, channel_count=300).generate_packets():
            publisher.publish(topic, payload, 1)
        daemon.wait_for_metric(SAMPLES_METRIC, 30_000)
        publisher.disconnect()
        for overrides, expected_error in [
            ({"password_file": "wrong"}, "refused the connection: Not authorized"),
            ({"tls": {"ca": "ca.pem"}}, "certificate"),
            ({"tls": True}, "certificate verify failed"),
            ({"tls": None}, "may require mqtt.tls"),
        ]:
            with pytest.raises(BrokerError, match=expected_error):
                connect_with(**overrides)
    assert "sesame" not in daemon.read_output()


@pytest.mark.parametrize("refusal", [b"\x20\x02\x00\x01", b""], ids=["refuses", "disconnects"])
def test_falls_back_for_a_broker_without_mqtt_5(refusal):
    def serve_mqtt_311_only():
        with suppress(OSError):
            while True:
                connection, _ = listener.accept()
                with connection:
                    is_mqtt_311 = b"MQTT\x04" in connection.recv(1000)
                    connection.sendall(b"\x20\x02\x00\x00" if is_mqtt_311 else refusal)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve_mqtt_311_only, daemon=True).start()
        port = listener.getsockname()[1]
        assert connect(MqttSettings(port=port), "test").protocol == MQTTProtocolVersion.MQTTv311
        with pytest.raises(BrokerError):
            connect(MqttSettings(port=port, protocol="5"), "test")
        listener.shutdown(socket.SHUT_RDWR)
