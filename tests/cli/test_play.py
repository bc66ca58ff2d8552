import json
import threading
import time
from contextlib import contextmanager

import numpy as np
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner

from midwatch.backtest.archives import open_archive
from midwatch.cli.main import main
from midwatch.cli.play.packets import PacketEncoder, find_topic
from midwatch.daemon.payloads.decoder import Decoder
from midwatch.daemon.payloads.messages import RawMessage
from midwatch.daemon.settings.schema import Settings
from midwatch.engine.errors import InputError
from midwatch.engine.storage.arrow import to_arrow
from midwatch.engine.telemetry.samples import INVALID, PLAYBACK, STALE, Samples
from support.archive_rows import T0, read_all_samples, to_rows
from support.harness import Broker, Daemon, DaemonHarness, Peer, wait_until

SPECIAL_NAMES = [
    "a/b",
    "+",
    "#",
    "$SYS",
    "100%",
    "a%2Fb",
    " pad ",
    "{name}",
    'q"\\',
    "tab\t\n\0",
    "温度",
]


def make_edge_case_samples(count, seed=0):
    """Build samples with repeated timestamps and channels, numeric categories, and every flag."""
    random = np.random.default_rng(seed)
    channel = random.integers(0, len(SPECIAL_NAMES), count).astype(np.int32)
    time = T0 + np.cumsum(random.integers(1, 10**10, count) * (random.random(count) < 0.2))
    category = np.where(channel < 3, random.integers(0, 4, count), -1).astype(np.int32)
    flags = random.choice([0] * 20 + [INVALID, STALE, PLAYBACK | INVALID], count).astype(np.uint8)
    value = random.normal(size=count) * 10.0 ** random.integers(-300, 300, count)
    categories = ["51", "true", "NaN", " SAFE"]
    return Samples(
        SPECIAL_NAMES, channel, time, value, flags, categories, category, None, {"温度": "°C"}
    )


def decode_messages(messages, settings):
    decoded = Decoder(settings).decode(
        [RawMessage(topic, payload, 0) for topic, payload in messages]
    )
    assert decoded.rejects == []
    return decoded.samples


def test_non_finite_values_are_played():
    values = np.array([np.inf, -np.inf, np.nan])
    samples = Samples(
        "abc", np.arange(3, dtype=np.int32), np.full(3, T0), values, np.zeros(3, "u1")
    )
    (payload,) = PacketEncoder(Settings(), 10).encode_payloads(samples)
    decoded = Decoder(Settings()).decode([RawMessage("telemetry/K7", payload, 0)])
    np.testing.assert_array_equal(decoded.samples["K7"].value, values)


def run_play(*arguments):
    return CliRunner().invoke(main, ["play", *map(str, arguments)])


def write_archive(directory, count, source="K7"):
    samples = Samples.from_table(["a"], T0 + 10**9 * np.arange(count), np.ones((count, 1)))
    pq.write_table(to_arrow(source, samples), directory / "ramp.parquet")
    return directory / "ramp.parquet"


@pytest.mark.parametrize("source", SPECIAL_NAMES)
def test_the_daemon_decodes_exactly_what_was_played(source):
    settings, samples = (
        Settings(payloads={"max_size": 5000}),
        make_edge_case_samples(600, seed=len(source)),
    )
    payloads = list(PacketEncoder(settings, 100).encode_payloads(samples))
    topic = find_topic(source, settings)
    decoded = decode_messages([(topic, payload) for payload in payloads], settings)
    assert to_rows(decoded[source]) == to_rows(samples)


@pytest.mark.parametrize(
    ("subscriptions", "topic"),
    [
        (["#"], "telemetry/K7"),
        (["telemetry/+"], "telemetry/K7"),
        (["sat/tm/{source}/{channel}"], "sat/tm/K7"),
        ([{"topic": "bench", "source": "K7"}], "bench"),
        (
            [{"topic": "dump/#", "playback": True}, {"topic": "y/#", "format": "yamcs"}, "tm/#"],
            "tm/K7",
        ),
    ],
)
def test_the_topic_follows_the_subscriptions(subscriptions, topic):
    assert find_topic("K7", Settings(subscriptions=subscriptions)) == topic


def test_settings_that_would_ignore_the_packets_are_refused():
    with pytest.raises(InputError, match="no subscription takes"):
        find_topic("K7", Settings(subscriptions=[{"topic": "lines/#", "format": "influx"}]))


def test_speed_sets_the_rate_and_interleaves_sources(tmp_path):
    path = tmp_path / "two.csv"
    rows = [f"{'AB'[step % 2]},{1_900_000_000 + 60 * step},volts,{step}" for step in range(4)]
    path.write_text("\n".join(["source,time,channel,value", *rows]))
    with Broker(tmp_path) as broker, Peer(broker.port, "telemetry/#") as peer:
        start_time = time.monotonic()
        result = run_play(
            path,
            "--config",
            Daemon(tmp_path, broker.port).config_path,
            "--speed",
            300,
            "--batch",
            1,
        )
        assert result.exit_code == 0, result.output
        wait_until(lambda: len(peer.messages) == 4)
    arrivals = {
        json.loads(message.payload)["values"]["volts"]: message for message in peer.messages
    }
    assert all(arrivals[step].timestamp - start_time >= 0.2 * step for step in range(4))
    assert [arrivals[step].topic for step in range(4)] == ["telemetry/A", "telemetry/B"] * 2
    assert {message.qos for message in peer.messages} == {1}


def test_messages_dropped_for_an_absent_subscriber_are_reported(tmp_path):
    with Broker(tmp_path, "max_queued_messages 1000", "sys_interval 1") as broker:
        with Peer(broker.port, "telemetry/#"):
            pass
        config = Daemon(tmp_path, broker.port).config_path
        result = run_play(
            write_archive(tmp_path, 1200), "--config", config, "--speed", 0, "--batch", 1
        )
    assert result.exit_code == 1
    assert "dropped 200 messages" in result.output


def test_a_broker_that_forbids_the_topic_is_reported(tmp_path):
    (tmp_path / "acl").write_text("topic read #\n")
    with Broker(tmp_path, f"acl_file {tmp_path}/acl") as broker:
        config = Daemon(tmp_path, broker.port).config_path
        result = run_play(write_archive(tmp_path, 3), "--config", config, "--speed", 0)
    assert result.exit_code == 1
    assert "Not authorized" in result.output


@contextmanager
def publish_live_samples(harness, source):
    stop_event = threading.Event()

    def publish_samples():
        for step in range(10**6):
            harness.send(source, 1_000_000_000 + step, a=1.0)
            if stop_event.wait(0.05):
                return

    thread = threading.Thread(target=publish_samples)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()


def test_play_into_a_real_daemon(tmp_path):
    """All cases share one daemon, because starting it is slow."""
    # Without flow control, 3,000 messages would overflow this queue.
    broker = Broker(tmp_path, "max_queued_messages 300")
    with DaemonHarness(tmp_path, broker, detector="limits") as harness:
        options = ["--config", harness.daemon.config_path, "--speed", 0]
        archive = write_archive(tmp_path, 3000, "a/+ #")
        result = run_play(archive, *options, "--batch", 1)
        assert result.exit_code == 0, result.output
        harness.daemon.wait_for_metric("midwatch_samples_total", 3000)
        assert harness.daemon.get_metric("midwatch_connections_total") == 1
        played = to_rows(read_all_samples(open_archive(archive), "a/+ #"))

        with publish_live_samples(harness, "bench"):
            harness.daemon.wait_for_metric("midwatch_source_samples_total", 1, source="bench")
            assert (
                "receiving 'bench' live"
                in run_play(write_archive(tmp_path, 3, "bench"), *options).output
            )

        harness.send("K7", time.time(), a=1.0)
        heartbeat_topic = "alerts/status/midwatch"
        wait_until(lambda: "K7" in harness.peer.get_payloads(heartbeat_topic)[-1]["live_sources"])
        refused = run_play(write_archive(tmp_path, 3), *options)
        assert (refused.exit_code, "--force" in refused.output) == (1, True)
        assert run_play(write_archive(tmp_path, 3), *options, "--force").exit_code == 0
        assert harness.daemon.stop() == 0
    for directory in (harness.daemon.state_directory, harness.daemon.state_directory / "history"):
        assert to_rows(read_all_samples(open_archive(directory), "a/+ #")) == played
