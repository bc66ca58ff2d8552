"""Checks a real daemon's publications against the schemas and definitions that ship with it."""

import json
import re
from importlib.resources import files

import pytest
import yaml
from jsonschema import Draft7Validator
from referencing import Registry, Resource

from midwatch.engine.message import EpisodeMessage
from support.harness import DaemonHarness, Peer, find_free_port, wait_until
from support.http_receivers import Receiver
from support.payload_decoding import EPOCH_SECONDS, make_sparkplug_message

CONFIG = files("midwatch.config")
SCHEMA = json.loads(CONFIG.joinpath("episode.schema.json").read_text())
ASYNCAPI = yaml.safe_load(CONFIG.joinpath("asyncapi.yaml").read_text())
SUBSCRIPTIONS = ["telemetry/#", {"topic": "spBv1.0/#", "format": "sparkplug", "channel": "{name}"}]


def validate_message(message, name):
    registry = Registry().with_resource("episode.schema.json", Resource.from_contents(SCHEMA))
    payload = ASYNCAPI["components"]["messages"][name]["payload"]
    Draft7Validator(payload, registry=registry).validate(message)


def publish_sparkplug(peer, *arguments, **options):
    message = make_sparkplug_message(*arguments, **options)
    peer.publish(message.topic, message.payload)


@pytest.fixture(scope="module")
def scenario(tmp_path_factory):
    """A late Sparkplug join, a violation and its recovery, with one bridge unreachable."""
    with Receiver() as receiver:
        settings = {
            "detector": "limits",
            "group_within": "1m",
            "subscriptions": SUBSCRIPTIONS,
            "channels": {"volts": {"unit": "V", "limits": {"low": 24}}},
            "bridges": {
                "unreachable": {"type": "webhook", "url": f"http://127.0.0.1:{find_free_port()}"},
                "webhook": {"url": receiver.url, "cloudevents": True},
            },
        }
        with DaemonHarness(tmp_path_factory.mktemp("scenario"), **settings) as harness:
            with Peer(harness.broker.port, "spBv1.0/K7/NCMD/bus") as node:
                publish_sparkplug(node, "NDATA", {"alias": 1, "double_value": 28})
                wait_until(lambda: node.messages, "a request for a rebirth")
                volts = {"name": "volts", "alias": 1, "datatype": 10, "double_value": 28}
                publish_sparkplug(node, "NBIRTH", volts)
                for step in range(1, 30):
                    reading = {"alias": 1, "double_value": 19 if step == 2 else 28}
                    publish_sparkplug(
                        node, "NDATA", reading, timestamp=(EPOCH_SECONDS + 10 * step) * 1000
                    )
            harness.wait_for_episodes(3)
            wait_until(lambda: len(receiver.requests) >= 2, "the webhook")
            wait_until(
                lambda: harness.peer.get_payloads("alerts/active/K7")[-1:] == [[]], "an empty list"
            )
            harness.send("K9", EPOCH_SECONDS, volts=1)
            wait_until(
                lambda: any(harness.peer.get_payloads("alerts/active/K9")), "an active episode"
            )
            yield harness, receiver


def test_the_schema_has_exactly_the_keys_of_a_message():
    Draft7Validator.check_schema(SCHEMA)
    assert (
        SCHEMA["required"] == list(SCHEMA["properties"]) == list(EpisodeMessage.__struct_fields__)
    )


def test_every_publication_is_as_asyncapi_describes_it(scenario):
    harness, _ = scenario
    # tests/daemon/test_advisories.py validates the advisories, which need weeks of telemetry.
    for channel in (ASYNCAPI["channels"][name] for name in ("episodes", "active", "status")):
        address = re.sub(r"\{\w+\}", "[^/]+", channel["address"])
        messages = [
            message for message in harness.peer.messages if re.fullmatch(address, message.topic)
        ]
        assert messages, address
        for message in messages:
            validate_message(json.loads(message.payload), next(iter(channel["messages"])))
    assert [message["state"] for message in harness.get_episodes()] == [
        "opened",
        "updated",
        "closed",
        "opened",
    ]


def test_an_unreachable_receiver_delays_no_other(scenario):
    harness, receiver = scenario
    events = [request.decode_json() for request in receiver.requests[:2]]
    assert [event["data"] for event in events] == harness.get_episodes()[:2]
    for event in events:
        validate_message(event, "cloudEvent")
