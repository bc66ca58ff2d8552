import json
from datetime import UTC, datetime

import msgspec

from midwatch.daemon.mqtt.heartbeat import Heartbeat
from midwatch.daemon.mqtt.packet_size import (
    PacketLimitEstimator,
    shorten_heartbeat,
    shorten_message,
)
from support.source_driver import SourceDriver


def test_a_shortened_episode_keeps_its_leading_channel_and_every_other_key():
    driver = SourceDriver(detector="limits", channels={"volts": {"limits": {"low": 24}}})
    (message,) = driver.send((0, "volts", 19))
    original = msgspec.to_builtins(message)
    message = msgspec.structs.replace(message, channels=["volts"] * 100, summary="long " * 400)
    payload = shorten_message(message, msgspec.json.encode, 1000)
    shortened = json.loads(payload)
    assert len(payload) <= 1000
    assert shortened["summary"].startswith("long ")
    assert shortened | {"summary": original["summary"]} == original


def test_a_shortened_heartbeat_keeps_its_problems_before_a_longer_list():
    heartbeat = Heartbeat(
        state="online",
        client_id="midwatch",
        instance="0",
        time=datetime.now(UTC),
        every=30,
        problems=["disk full"],
        live_sources=[f"K{index}" for index in range(500)],
    )
    payload = shorten_heartbeat(heartbeat, 500)
    assert (len(payload) <= 500, json.loads(payload)["problems"]) == (True, ["disk full"])


def test_a_limit_is_inferred_only_from_repeated_disconnects_at_an_unproven_size():
    estimator = PacketLimitEstimator()
    initial_bytes = estimator.max_packet_bytes
    estimator.record_acknowledgement(10_000)
    for packet_bytes in (9000, 9000, 50_000, 0, 50_000):
        estimator.record_disconnect(packet_bytes)
    assert estimator.max_packet_bytes == initial_bytes
    estimator.record_disconnect(50_000)
    assert estimator.max_packet_bytes == 25_000
