"""The same cases on every broker. docs/brokers.md has the results as a table.

`MIDWATCH_TEST_BROKERS` selects keys of `BROKER_FACTORIES`; `make test-brokers` selects them all.
"""

import json
import os
import time
from typing import NamedTuple

import pytest

from midwatch.daemon.mqtt.discovery import find_online_daemons
from midwatch.daemon.mqtt.session import ClientIdConflictError
from midwatch.engine.telemetry.samples import QUEUED
from support.brokers import BROKER_FACTORIES
from support.harness import Peer, wait_until
from support.payload_decoding import make_sparkplug_message
from support.service_driver import ServiceDriver

START_SECONDS = 1_700_000_000


class BrokerTraits(NamedTuple):
    granted_session_expiry: str | None = None  # None if the broker accepts, or does not state, it.
    has_wildcard_retained: bool = True
    space_level: str = "Sentinel 2A"  # As a consumer receives the topic levels of these sources.
    dot_level: str = "SAT-1.2"
    has_sparkplug: bool = True


EXPECTED_TRAITS = {
    "mosquitto": BrokerTraits(),
    "mosquitto-2.0.20": BrokerTraits(),
    "rabbitmq": BrokerTraits("1d", has_wildcard_retained=False, dot_level="SAT-1/2"),
    "nats": BrokerTraits(space_level="Sentinel%202A", dot_level="SAT-1%2E2", has_sparkplug=False),
}


@pytest.fixture(scope="module", params=os.environ.get("MIDWATCH_TEST_BROKERS", "mosquitto").split())
def broker(request, tmp_path_factory):
    with BROKER_FACTORIES[request.param](tmp_path_factory.mktemp("broker")) as broker:
        broker.traits = EXPECTED_TRAITS[request.param]
        yield broker


@pytest.fixture
def prefix():
    """The first topic level and the client id, so that the tests can share a broker."""
    return f"t{os.urandom(4).hex()}"


@pytest.fixture
def peer(broker, prefix):
    with Peer(broker.port, f"{prefix}-out/#") as peer:
        yield peer


@pytest.fixture
def make_driver(broker, prefix, tmp_path):
    def make_driver(name="state", subscriptions=None, **mqtt):
        topics = {
            "episodes": f"{prefix}-out/episodes",
            "active": f"{prefix}-out/active/{{source}}",
            "status": f"{prefix}-out/status/{{client_id}}",
        }
        return ServiceDriver(
            tmp_path / name,
            broker.port,
            {"client_id": prefix} | mqtt,
            subscriptions=subscriptions or [f"{prefix}/#"],
            alerts={"topics": topics},
        )

    return make_driver


def generate_readings(prefix, indices):
    for index in indices:
        yield f"{prefix}/K7/count", {"time": START_SECONDS + index, "value": index}


@pytest.mark.parametrize("protocol", ["auto", "3.1.1"])
def test_intake_is_complete_and_an_alarm_is_published(make_driver, peer, prefix, protocol):
    with make_driver(protocol=protocol) as driver:
        driver.wait_until_live()
        peer.publish_all(generate_readings(prefix, range(500)))
        driver.wait_for_value("K7", "count", 499)
        assert driver.read_history("K7").value.tolist() == list(range(500))
        peer.publish(f"{prefix}/K8/volts", "19")
        (episode,) = driver.run_until(lambda: peer.get_payloads(f"{prefix}-out/episodes"))
        assert (episode["source"], episode["value"]) == ("K8", 19)


def test_a_shorter_session_expiry_is_reported(make_driver, broker):
    with make_driver() as driver:
        driver.wait_until_live()
        expected = broker.traits.granted_session_expiry
        assert [
            f"session expiry of {expected}, not the 7d" in text
            for text in driver.get_problems("delivery")
        ] == ([True] if expected else [])
        assert driver.service.get_health().ok


def test_an_outage_loses_nothing_and_its_samples_are_recognised_as_queued(
    make_driver, peer, prefix
):
    with make_driver() as driver:
        driver.wait_until_live()
    peer.publish_all((f"{prefix}/K7/count", str(index)) for index in range(300))
    with driver:
        driver.wait_for_value("K7", "count", 299)
        driver.wait_until_live()
        peer.publish(f"{prefix}/K7/count", "300")
        driver.wait_for_value("K7", "count", 300)
        samples = driver.read_history("K7")
    assert samples.value.tolist() == list(range(301))
    assert (samples.flags & QUEUED != 0).tolist() == [True] * 300 + [False]


def test_a_broker_restart_keeps_the_queue_and_the_daemon_reconnects(make_driver, broker, prefix):
    with make_driver() as driver:
        driver.wait_until_live()
    with Peer(broker.port) as peer:
        peer.publish_all(generate_readings(prefix, range(100)))
    broker.stop()
    with driver:
        driver.wait_for_problem("broker", "cannot reach")
        broker.start()
        driver.wait_for_value("K7", "count", 99)
        assert driver.read_history("K7").value.tolist() == list(range(100))
        assert not [text for text in driver.get_problems("delivery") if "lost" in text]


def test_odd_source_names_are_delivered_without_a_reconnect(make_driver, broker, peer, prefix):
    levels = {
        "Sentinel 2A": broker.traits.space_level,
        "SAT-1.2": broker.traits.dot_level,
        "a/b+#$%": "a%2Fb%2B%23%24%25",
        "はやぶさ2": "はやぶさ2",
    }
    subscription = {"topic": prefix, "paths": {"source": "sat", "values": "@"}}
    with make_driver(subscriptions=[subscription], client_id=f"{prefix} a.b") as driver:
        driver.wait_until_live()
        peer.publish_all((prefix, {"sat": source, "volts": 19}) for source in levels)
        for source, level in levels.items():
            topic = f"{prefix}-out/active/{level}"
            lists = driver.run_until(
                lambda topic=topic: list(filter(None, peer.get_payloads(topic))), topic
            )
            assert lists[0][0]["source"] == source
        assert driver.get_connection_count() == 1


@pytest.mark.parametrize("protocol", ["auto", "3.1.1"])
def test_overlapping_filters_deliver_each_message_once(make_driver, peer, prefix, protocol):
    filters = [f"{prefix}/K7/+", f"{prefix}/+/amps", f"{prefix}/K7/amps"]
    with make_driver(subscriptions=filters, protocol=protocol) as driver:
        driver.wait_until_live()
        peer.publish(f"{prefix}/K8/unsubscribed", "1")
        peer.publish_all((f"{prefix}/K7/amps", text) for text in ("1", "1", "2"))
        peer.publish(f"{prefix}/K7/last", "3")
        driver.wait_for_value("K7", "last", 3)
        assert driver.read_history("K7").value.tolist() == [1, 1, 2, 3]
        assert driver.service.metrics.messages.collect()[0].samples[0].value == 4


@pytest.mark.parametrize("suffix", ["", " a.b"])
def test_a_second_daemon_is_detected_and_disturbs_nothing(make_driver, peer, prefix, suffix):
    with make_driver(client_id=prefix + suffix) as driver:
        driver.run_until(lambda: peer.messages, "a heartbeat")
        (heartbeat,) = find_online_daemons(driver.settings)
        assert heartbeat.client_id == prefix + suffix
        second = make_driver("second", client_id=prefix + suffix)
        with second, pytest.raises(ClientIdConflictError):
            second.wait_until_live()
        peer.publish(f"{prefix}/K7/amps", "1")
        driver.wait_for_value("K7", "amps", 1)
        assert driver.get_connection_count() == 1


def test_a_late_console_gets_the_retained_list(make_driver, broker, peer, prefix):
    topic = f"{prefix}-out/active/K7"
    with make_driver() as driver:
        driver.wait_until_live()
        peer.publish(f"{prefix}/K7/volts", "19")
        driver.run_until(lambda: any(peer.get_payloads(topic)))
    for topic_filter in (topic, f"{prefix}-out/active/#"):
        with Peer(broker.port, topic_filter, f"{prefix}/end") as console:
            peer.publish(f"{prefix}/end", "0")
            wait_until(lambda console=console: console.get_payloads(f"{prefix}/end"))
            is_expected = topic_filter == topic or broker.traits.has_wildcard_retained
            values = [episodes[0]["value"] for episodes in console.get_payloads(topic)]
            assert values == ([19] if is_expected else [])


def test_the_last_will_reports_a_lost_connection(make_driver, peer, prefix):
    def list_states():
        return [json.loads(message.payload)["state"] for message in peer.messages]

    with make_driver() as driver:
        driver.run_until(list_states)
        driver.service._session.client.socket().shutdown(2)
        wait_until(lambda: list_states()[-1] == "offline")
        driver.run_until(lambda: list_states()[-1] == "online")


def test_sparkplug_topics_work_or_are_refused_by_name(make_driver, broker, peer):
    subscription = {"topic": "spBv1.0/#", "format": "sparkplug"}
    metric = {"name": "amps", "datatype": 10, "double_value": 2}
    birth = make_sparkplug_message("NBIRTH", metric, timestamp=round(time.time() * 1000))
    with make_driver(subscriptions=[subscription]) as driver:
        if broker.traits.has_sparkplug:
            driver.wait_until_live()
            peer.publish(birth.topic, birth.payload)
            driver.wait_for_value("K7", "bus/amps", 2)
        else:
            driver.wait_for_problem("broker", "refused the subscription to 'spBv1.0/#'")
