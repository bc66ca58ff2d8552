"""Advisories through a real daemon and broker."""

import json
import urllib.error
from importlib.resources import files

import msgspec
import numpy as np
import pytest
from jsonschema import Draft7Validator

from midwatch.daemon.mqtt.messages import encode_message
from midwatch.engine.advisories.fleet import compare_finished_sources
from midwatch.engine.advisories.message import AdvisoryMessage
from midwatch.engine.telemetry.samples import Samples
from midwatch.engine.times import DAY, SECOND
from support.advisory_driver import AdvisoryDriver
from support.console_harness import run_command
from support.harness import Broker, DaemonHarness, Peer, wait_until
from support.http_receivers import Receiver
from support.service_driver import ServiceDriver

SCHEMA = json.loads(files("midwatch.config").joinpath("advisory.schema.json").read_text())
SETTINGS = {"training": {"first_after": "300d"}, "channels": {"tank": {"limits": {"low": 15}}}}
DAYS = np.arange(200) / 4
TIMES = 19_999 * DAY + (DAYS * DAY).astype(np.int64)
NOISE = np.random.default_rng(0).normal(0, 0.005, (4, len(DAYS)))
# K1 begins to leak on day 35, and K2 has always leaked.
PRESSURES = dict(
    zip(
        ("K0", "K1", "K2", "K3"),
        NOISE + 20 - np.array([0 * DAYS, 0.05 * np.maximum(DAYS - 35, 0), 0.02 * DAYS, 0 * DAYS]),
        strict=True,
    )
)


def publish_pressures(peer, sources):
    peer.publish_all(
        (f"telemetry/{name}", {"time": time // SECOND, "values": {"tank": PRESSURES[name][index]}})
        for index, time in enumerate(TIMES.tolist())
        for name in sources
    )


def replay_pressures():
    drivers = [AdvisoryDriver(name, **SETTINGS) for name in PRESSURES]
    for driver in drivers:
        driver.feed_samples(Samples.from_table(["tank"], TIMES, PRESSURES[driver.name][:, None]))
    compare_finished_sources([driver.tracker for driver in drivers])
    messages = [message for driver in drivers for message in driver.tracker.list_messages()]
    return sorted(msgspec.to_builtins(messages), key=lambda message: message["source"])


def test_schema_has_exactly_the_keys_of_a_message():
    Draft7Validator.check_schema(SCHEMA)
    fields = list(AdvisoryMessage.__struct_fields__)
    assert SCHEMA["required"] == list(SCHEMA["properties"]) == fields


def test_cloud_event():
    message = msgspec.convert(replay_pressures()[0], AdvisoryMessage)
    event = json.loads(encode_message(message, cloudevents=True).payload)
    assert (event["type"], event["subject"]) == ("midwatch.advisory.updated", message.advisory_id)


def test_advisories_equal_replay_survive_a_kill_and_are_answered(tmp_path):
    expected = replay_pressures()
    assert [(entry["source"], entry["reference"]) for entry in expected] == [
        ("K1", "history"),
        ("K2", "fleet"),
    ]
    leak_id, fleet_id = (entry["advisory_id"] for entry in expected)
    with (
        Receiver() as receiver,
        DaemonHarness(tmp_path, bridges={"webhook": {"url": receiver.url}}, **SETTINGS) as harness,
    ):
        daemon = harness.daemon

        def list_open():
            return sorted(daemon.call_api("advisories")["open"], key=lambda entry: entry["source"])

        def run_advisories_command(*arguments):
            return run_command("advisories", *arguments, "--config", daemon.config_path).output

        def wait_for_delivery():
            wait_until(lambda: not daemon.get_metric("midwatch_outbox_pending"), "an empty outbox")

        publish_pressures(harness.peer, PRESSURES)
        daemon.wait_for_metric("midwatch_samples_total", 4 * len(DAYS))
        assert list_open() == expected
        assert daemon.get_metric("midwatch_advisories_total") == 2
        assert "reaches the limit of 15" in run_advisories_command("K1")
        assert "there is no source 'k1'" in run_advisories_command("k1")
        assert daemon.call_api(f"advisories/{leak_id}")["series"]["time"][0].endswith("Z")
        for path, status in ((f"{leak_id}/accept", 409), ("unknown/accept", 404)):
            with pytest.raises(urllib.error.HTTPError, match=str(status)) as error:
                daemon.call_api(f"advisories/{path}", notification=99)
            error.value.close()
        assert "Acknowledged" in run_advisories_command("--ack", leak_id)
        wait_for_delivery()
        daemon.kill_process()
        daemon.start()
        assert [entry["acknowledged"] for entry in list_open()] == [True, False]
        assert daemon.get_metric("midwatch_open_advisories", acknowledged="false") == 1
        assert daemon.get_metric("midwatch_advisories_total") == 0  # None was queued again.
        assert "Accepted" in run_advisories_command("--accept", fleet_id)
        assert daemon.call_api("advisories")["recent"][0]["close_reason"] == "accepted"
        assert fleet_id in json.dumps(daemon.call_api("audit"))
        wait_until(
            lambda: harness.peer.get_payloads("alerts/advisories")[-1]["state"] == "closed",
            "the closing message",
        )
        wait_for_delivery()
        for message in harness.peer.get_payloads("alerts/advisories"):
            Draft7Validator(SCHEMA).validate(message)
        assert not [
            request for request in receiver.requests if "advisory_id" in request.decode_json()
        ]


def test_refused_advisory_does_not_hold_up_episodes(tmp_path):
    acl_path = tmp_path / "acl"
    acl_path.write_text("topic deny alerts/advisories\ntopic readwrite #\n")
    with (
        Broker(tmp_path, f"acl_file {acl_path}") as broker,
        Peer(broker.port) as peer,
        ServiceDriver(tmp_path / "state", broker.port, **SETTINGS) as driver,
    ):
        driver.wait_until_live()
        publish_pressures(peer, ["K1"])
        driver.wait_for_problem("delivery", "alerts/advisories")
        driver.run_until(lambda: not driver.service.get_status().outbox["mqtt"], "an empty outbox")
        assert driver.service.get_health().ok
