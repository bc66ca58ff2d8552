"""The running daemon with a mission database: packets, reloads and the journal."""

import time
from unittest.mock import patch

import yaml
from click.testing import CliRunner

from midwatch.cli.main import main
from midwatch.daemon.settings.schema import Settings
from midwatch.engine.settings.channel_schema import ChannelSettings
from midwatch.engine.source import Source
from midwatch.engine.storage.memory_history import MemoryHistory
from support.harness import Broker, DaemonHarness, Peer, wait_until
from support.payload_decoding import EPOCH_SECONDS
from support.xtce import DEMO_DATABASE, DEMO_SUBSCRIPTION, make_power_packet


def test_packets_alarm_across_a_reload_and_a_crash(tmp_path):
    xtce_file, document = tmp_path / "mission.xml", DEMO_DATABASE.read_text()
    xtce_file.write_text(document)
    settings = {"database": {"xtce": str(xtce_file)}, "subscriptions": [DEMO_SUBSCRIPTION]}
    start = int(time.time()) - 20
    with DaemonHarness(tmp_path, detector="limits", **settings) as harness:
        daemon = harness.daemon

        def send_packet(index, volts):
            harness.peer.publish("packets/K7", make_power_packet(start + index, volts, count=index))

        send_packet(0, 30.5)
        (warning,) = harness.wait_for_episodes(1)
        assert (warning["severity"], warning["value"], warning["unit"]) == ("WARNING", 30.5, "V")
        assert warning["subsystem"] == "EPS"

        xtce_file.write_text("<SpaceSystem>")
        daemon.reload_settings()
        daemon.wait_for_health(200, "invalid XML")
        document = document.replace('maxExclusive="32"', 'maxExclusive="31"')
        xtce_file.write_text(document.replace('value="SAFE"/></x:Con', 'value="X"/></x:Con'))
        daemon.reload_settings()
        daemon.wait_for_health(200, "not fully imported")
        send_packet(1, 31.5)
        wait_until(lambda: harness.get_episodes()[-1]["severity"] == "CRITICAL")

        # The last packet is only in the journal, and only the deleted file can decode it.
        daemon.kill_process()
        xtce_file.unlink()
        daemon.update_settings(database={}, subscriptions=["telemetry/#"])
        daemon.start()
        (source,) = daemon.call_api("status?channels=10")["sources"]
        assert {item["name"]: item["value"] for item in source["channels"]}["bus_volts"] == 31.5


def test_play_publishes_a_packet_file_unchanged(tmp_path):
    packets = [make_power_packet(EPOCH_SECONDS + index, count=index) for index in range(5)]
    (tmp_path / "K7.dat").write_bytes(b"".join(packets) + packets[0][:9])
    with Broker(tmp_path) as broker, Peer(broker.port, "packets/#") as peer:
        settings = {"database": {"xtce": str(DEMO_DATABASE)}, "subscriptions": [DEMO_SUBSCRIPTION]}
        config = tmp_path / "midwatch.yaml"
        config.write_text(yaml.safe_dump(settings | {"mqtt": {"port": broker.port}}))
        arguments = [tmp_path / "K7.dat", "--config", config, "--speed", 0, "--batch", 3]
        result = CliRunner().invoke(main, ["play", *map(str, arguments)])
        assert "Published 10 samples in 2 messages" in result.output
        wait_until(lambda: len(peer.messages) == 2)
        assert [(message.topic, message.payload) for message in peer.messages] == [
            ("packets/K7", b"".join(packets[:3])),
            ("packets/K7", b"".join(packets[3:])),
        ]


def test_the_database_is_scanned_once_for_any_number_of_sources():
    settings = Settings(database={"xtce": DEMO_DATABASE}, sources={"K8": {"design": "b"}})
    Source("K7", settings, MemoryHistory(None))
    with patch.object(ChannelSettings, "list_context_channels") as list_context_channels:
        Source("K8", settings, MemoryHistory(None))
    list_context_channels.assert_not_called()
    assert "mode" in settings.build_channel_resolver().list_context_channels()
    assert Settings().build_channel_resolver().list_context_channels() == []
