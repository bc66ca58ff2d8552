"""Valid and invalid input through a real broker. Tests share a daemon, one source each."""

import json
import time
from pathlib import Path

import pytest

from midwatch.daemon.topics import escape_level
from support.harness import DaemonHarness, Peer, wait_until
from support.synthetic_telemetry import LIMITED_CHANNELS, START_SECONDS

REJECTED_METRIC = "midwatch_messages_rejected_total"


@pytest.fixture(scope="module")
def harness(tmp_path_factory):
    with DaemonHarness(
        tmp_path_factory.mktemp("intake"),
        subscriptions=["#"],
        channels=LIMITED_CHANNELS | {"temp": {"stale_after": "5s"}},
        caps={"channels": 100},
        payloads={"max_size": 10_000},
        history={"flush_every": "1s"},
    ) as harness:
        yield harness
        peak = Path(f"/proc/{harness.daemon.process.pid}/status").read_text().split("VmHWM:")[1]
        assert int(peak.split()[0]) < 600_000, "peak memory in kB over all tests in this module"


def wait_for_source_episodes(harness, source, count=1):
    def get_messages():
        messages = [message for message in harness.get_episodes() if message["source"] == source]
        return messages if len(messages) >= count else None

    return wait_until(get_messages, f"an episode of {source!r}")


def test_a_violation_is_published_listed_and_counted(harness):
    harness.send("plain", START_SECONDS, volts=28.0)
    wait_until(lambda: harness.peer.get_payloads("alerts/active/plain") == [[]])
    harness.send("plain", START_SECONDS + 1, volts=19.0)
    (opened,) = wait_for_source_episodes(harness, "plain")
    assert (opened["state"], opened["channel"], opened["value"]) == ("opened", "volts", 19.0)
    wait_until(lambda: harness.peer.get_payloads("alerts/active/plain")[-1])
    with Peer(harness.broker.port, "alerts/#") as new_peer:
        (active_list,) = wait_until(lambda: new_peer.get_payloads("alerts/active/plain"))
        (heartbeat,) = wait_until(lambda: new_peer.get_payloads("alerts/status/midwatch"))
        assert not new_peer.get_payloads("alerts/episodes")
    assert [message["episode_id"] for message in active_list] == [opened["episode_id"]]
    assert (heartbeat["state"], heartbeat["healthy"]) == ("online", True)
    assert harness.daemon.get_metric("midwatch_source_samples_total", source="plain") == 2
    assert harness.daemon.get_metric("midwatch_open_episodes", source="plain") == 1


def test_unreadable_messages_are_acknowledged_counted_and_rate_limited_in_the_log(harness):
    before = {
        reason: harness.daemon.get_metric(REJECTED_METRIC, reason=reason)
        for reason in ("malformed", "no_values")
    }
    harness.peer.publish_all([("telemetry/noisy", "oops"), ("telemetry/noisy", "{}")] * 1000)
    harness.send("noisy", START_SECONDS, volts=19.0)
    wait_for_source_episodes(harness, "noisy")
    assert [
        harness.daemon.get_metric(REJECTED_METRIC, reason=reason) - count
        for reason, count in before.items()
    ] == [1000] * 2
    assert 2 <= harness.daemon.read_output().count("telemetry/noisy") <= 20
    stored_rejects = [
        reject
        for reject in harness.daemon.call_api("rejects")["rejects"]
        if reject["payload"] == "oops"
    ]
    assert len(stored_rejects) == 20


@pytest.mark.parametrize(
    ("reason", "payload"),
    [
        ("not_utf8", b"\xff\xfe\x00"),
        ("too_large", b"1" * 5_000_000),
        ("too_deep", '{"value": ' + "[" * 4000 + "1" + "]" * 4000 + "}"),
        ("not_finite", "NaN"),
        ("null", '{"value": null}'),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 12 else "",
)
def test_a_rejected_message_is_counted_and_the_next_one_alarms(harness, reason, payload):
    before = harness.daemon.get_metric(REJECTED_METRIC, reason=reason)
    harness.peer.publish(f"telemetry/{reason}/volts", payload)
    harness.peer.publish(f"telemetry/{reason}/volts", "19")
    wait_for_source_episodes(harness, reason)
    assert harness.daemon.get_metric(REJECTED_METRIC, reason=reason) == before + 1


def test_output_topics_are_not_decoded_as_telemetry(harness):
    harness.daemon.wait_for_metric(REJECTED_METRIC, 1, reason="own_alert")
    names = {source["name"] for source in harness.daemon.call_api("status")["sources"]}
    assert not names & {"status", "active", "episodes"}


def test_a_flood_of_names_displaces_nothing_and_adds_no_series(harness):
    harness.send("flood", START_SECONDS, volts=28.0)
    harness.daemon.wait_for_metric("midwatch_source_samples_total", 1, source="flood")
    series_count = harness.daemon.get("/metrics")[1].count("\n")
    harness.peer.publish_all(
        (
            "telemetry/flood",
            {"time": START_SECONDS + 1, "values": {f"n{i}_{j}": 1 for j in range(25)}},
        )
        for i in range(2000)
    )
    harness.send("flood", START_SECONDS + 2, volts=19.0)
    wait_for_source_episodes(harness, "flood")
    (status,) = harness.daemon.call_api("status?source=flood")["sources"]
    assert status["channel_count"] == 100
    assert status["over_cap"]
    rejected_count = harness.daemon.get_metric(
        "midwatch_sample_outcomes_total", outcome="over_channel_cap"
    )
    assert rejected_count == 50_000 - 99
    assert harness.daemon.get("/metrics")[1].count("\n") < series_count + 10


def test_any_source_name_is_safe_and_stays_distinct(harness):
    names = ["..", "a/b", "a%2Fb", "A/B", "+#", 'q"\\\n\x1b[2J', "\0", "é" * 256, "_x", "a=b"]
    for name in names:
        harness.send(escape_level(name), START_SECONDS, volts=19.0)
    for name in names:
        wait_for_source_episodes(harness, name)
        wait_until(
            lambda name=name: any(harness.peer.get_payloads(f"alerts/active/{escape_level(name)}"))
        )
        assert harness.daemon.get_metric("midwatch_source_samples_total", source=name) == 1
    count = len(harness.daemon.call_api("status")["sources"])
    wait_until(
        lambda: len(list(harness.daemon.state_directory.glob("history/*/0*.parquet"))) >= count
    )
    wait_until(lambda: len(list(harness.daemon.state_directory.glob("history/*"))) == count)
    assert all(json.loads(line) for line in harness.daemon.read_output().splitlines())


def test_status_and_messages_agree_that_a_channel_is_stale(harness):
    for second in range(10):
        harness.send("cooling", START_SECONDS + second, volts=28.0, temp=20.0)
    for second in range(10, 18):
        harness.send("cooling", START_SECONDS + second, volts=28.0)
    (opened,) = wait_for_source_episodes(harness, "cooling")
    assert (opened["channel"], opened["detector"]) == ("temp", "staleness")
    (status,) = harness.daemon.call_api("status?source=cooling&channels=9")["sources"]
    assert [
        channel["name"] for channel in status["channels"] if channel["coverage"] == "stale"
    ] == ["temp"]


def test_the_heartbeat_names_only_sources_that_are_live(harness):
    harness.send("archive", START_SECONDS, volts=28.0)
    harness.send("overhead", time.time(), volts=28.0)

    def get_live_sources():
        return harness.peer.get_payloads("alerts/status/midwatch")[-1]["live_sources"]

    wait_until(lambda: "overhead" in get_live_sources())
    assert "archive" not in get_live_sources()
