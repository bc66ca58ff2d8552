"""Acknowledgement and batching, with MqttSession polled by the test against a real broker."""

import time

import pytest

from midwatch.daemon.mqtt.connection import wait_until_readable
from midwatch.daemon.mqtt.session import MqttSession
from midwatch.daemon.runtime.problems import ProblemRegistry
from midwatch.daemon.runtime.wakeup import Waker
from midwatch.daemon.settings.schema import Settings
from midwatch.daemon.store.database import Database
from support.harness import TIMEOUT_SECONDS, Broker, Peer, wait_until


@pytest.fixture(params=["5", "3.1.1"])
def session_and_peer(request, tmp_path):
    with Broker(tmp_path) as broker, Peer(broker.port) as peer:
        settings = Settings(mqtt={"port": broker.port, "protocol": request.param})
        database = Database(tmp_path / "database")
        session = MqttSession(
            settings, "instance", lambda: b"offline", database, ProblemRegistry(), Waker()
        )
        wait_until(lambda: poll_payloads(session) or session.subscribed)
        yield session, peer
        session.close()
        database.close()


def poll_payloads(session):
    session.poll_connection()
    return [message.payload for message in session.receive_batch()]


def drop_connection(session):
    session.client.socket().shutdown(2)
    wait_until(lambda: poll_payloads(session) or not session.connection)


@pytest.mark.parametrize("qos", [1, 2])
def test_unacknowledged_messages_are_redelivered_and_old_packet_ids_are_never_sent(
    session_and_peer, qos
):
    session, peer = session_and_peer
    peer.client.publish("telemetry/K7/volts", "28", qos).wait_for_publish()
    assert wait_until(lambda: poll_payloads(session)) == [b"28"]
    drop_connection(session)
    wait_until(lambda: session.poll_connection() or session.connection)
    session.acknowledge()  # A late commit must not acknowledge the redelivered copy.
    assert wait_until(lambda: poll_payloads(session)) == [b"28"]
    drop_connection(session)
    assert wait_until(lambda: poll_payloads(session)) == [b"28"]
    session.acknowledge()
    peer.publish("telemetry/K7/volts", "29")
    assert wait_until(lambda: poll_payloads(session)) == [b"29"]
    drop_connection(session)
    assert wait_until(lambda: poll_payloads(session)) == [b"29"]


def test_a_full_window_ends_a_batch_without_a_timer(session_and_peer, monkeypatch):
    session, peer = session_and_peer
    for name in ("_BATCH_SECONDS", "_BACKLOG_BATCH_SECONDS"):
        monkeypatch.setattr(f"midwatch.daemon.mqtt.session.{name}", 10 * TIMEOUT_SECONDS)
    peer.publish_all(("telemetry/K7/volts", str(number)) for number in range(400))
    received, started_at = [], time.monotonic()
    while len(received) < 400:
        assert wait_until_readable(session.client, TIMEOUT_SECONDS)
        received += poll_payloads(session)
        session.acknowledge()
    assert received == [str(number).encode() for number in range(400)]
    assert time.monotonic() - started_at < TIMEOUT_SECONDS
