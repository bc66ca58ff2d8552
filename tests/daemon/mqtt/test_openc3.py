"""Decodes the engine's own messages with OpenC3's Python accessors and the shipped definitions."""

import json
import subprocess
from datetime import UTC, datetime
from pathlib import Path

import msgspec
import numpy as np

from midwatch.daemon.mqtt.heartbeat import Heartbeat
from midwatch.engine.actions import Shelve
from midwatch.engine.telemetry.samples import PLAYBACK
from midwatch.engine.times import HOUR as HOUR_NS
from support.brokers import TOOLS_DIRECTORY
from support.source_driver import DAY, SourceDriver, make_orbit_signal, make_table, mask_interval

ROOT = Path(__file__).parents[3]
DEFINITIONS = [ROOT / "config/openc3-tlm.txt", ROOT / "config/openc3-heartbeat.txt"]


def generate_episode_messages():
    channels = {"volts": {"unit": "°V", "limits": {"low": 24}}, "mode": {"stale_after": "5m"}}
    checks = SourceDriver(
        detector="limits", channels=channels, group_within="1m", time={"silent_after": "1h"}
    )
    opened = checks.send((0, "volts", 19), (0, "mode", 'S"AFE'))[0]
    checks.acknowledge(opened)
    checks.apply_action(Shelve, shelf_id="s", start=checks.now, until=checks.now + HOUR_NS)
    checks.feed_samples(make_table(np.arange(10, 900, 10), volts=28))
    checks.send((-DAY, "volts", 3, PLAYBACK), (900, "volts", 28))
    checks.advance_wall_clock(7200)
    learned, seconds = SourceDriver(detector="limits"), np.arange(0, 4 * DAY, 60)
    fault = 5 * mask_interval(seconds, 3 * DAY, 1800)
    learned.feed_samples(make_table(seconds, amps=make_orbit_signal(seconds) + fault))
    return checks.messages + learned.messages


def decode_payloads(topic, payloads):
    script = ROOT / "support/peers/openc3_decoder.py"
    output = subprocess.check_output(
        [TOOLS_DIRECTORY / "openc3/bin/python", script, *DEFINITIONS],
        input=json.dumps([[topic, payload.decode()] for payload in payloads]),
        text=True,
    )
    return json.loads(output)


def test_every_key_of_every_kind_of_episode_message_keeps_its_value_and_type():
    messages = generate_episode_messages()
    assert {message.detector for message in messages} == {
        "stated-limits",
        "staleness",
        "silence",
        "limits",
    }
    assert {message.state for message in messages} == {"opened", "updated", "closed"}
    for key in ("acknowledged", "shelved", "playback", "in_alarm"):
        assert {getattr(message, key) for message in messages} == {False, True}, key
    payloads = [msgspec.json.encode(message) for message in messages]
    # Compared as text, since 1 == True. OpenC3's Ruby accessor cannot read a boolean as UINT.
    assert list(map(repr, decode_payloads("alerts/episodes", payloads))) == [
        repr(json.loads(payload)) for payload in payloads
    ]


def test_the_heartbeat_and_the_last_will():
    common = {"client_id": "midwatch", "instance": "0", "time": datetime.now(UTC), "every": 30.0}
    payloads = [
        msgspec.json.encode(Heartbeat(state="online", healthy=True, problems=["a"], **common)),
        msgspec.json.encode(Heartbeat(state="offline", **common)),
    ]
    keys = ("client_id", "state", "time", "every", "healthy", "problems")
    assert list(map(repr, decode_payloads("alerts/status/midwatch", payloads))) == [
        repr({key: json.loads(payload)[key] for key in keys}) for payload in payloads
    ]
