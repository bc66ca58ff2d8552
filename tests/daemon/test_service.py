"""The daemon's external behaviour: systemd notifications, reload, bridges and health."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from midwatch.daemon import service as service_module
from midwatch.daemon.monitoring.metrics import Metrics
from midwatch.daemon.payloads.messages import RawMessage
from midwatch.daemon.runtime.problems import ProblemRegistry
from midwatch.daemon.runtime.wakeup import Waker
from midwatch.daemon.service import Service
from midwatch.daemon.settings.schema import Settings
from midwatch.daemon.sources import checkpointer as checkpointer_module
from midwatch.daemon.sources.manager import SourceManager
from midwatch.daemon.store.store import Store
from midwatch.daemon.web import service_proxy
from support.harness import TIMEOUT_SECONDS, Broker, DaemonHarness, find_free_port, wait_until
from support.notify_socket import NotifySocket
from support.synthetic_telemetry import LIMITED_CHANNELS, START_SECONDS, SyntheticTelemetry


def test_systemd_notifications_reload_and_clean_shutdown(tmp_path):
    with NotifySocket() as systemd:
        harness = DaemonHarness(tmp_path)
        harness.daemon.environment["NOTIFY_SOCKET"] = systemd.address
        with harness:
            systemd.wait_for_notification(b"READY=1")
            systemd.wait_for_notification(b"WATCHDOG=1")
            harness.send("K7", START_SECONDS, volts=19.0)
            harness.daemon.wait_for_metric("midwatch_samples_total", 1)

            harness.daemon.update_settings(chanels=LIMITED_CHANNELS)
            harness.daemon.reload_settings()
            harness.daemon.wait_for_health(200, "the old settings stay in force")
            systemd.wait_for_notification(b"READY=1")
            del harness.daemon.settings["chanels"]
            harness.daemon.update_settings(channels=LIMITED_CHANNELS)
            harness.daemon.reload_settings()
            systemd.wait_for_notification(b"RELOADING=1")
            systemd.wait_for_notification(b"READY=1")
            assert harness.wait_for_episodes(1)[0]["value"] == 19.0  # The last value is checked.
            assert harness.daemon.get("/healthz") == (200, "ok\n")
            assert harness.daemon.get_metric("midwatch_connections_total") == 1

            harness.daemon.process.terminate()
            systemd.wait_for_notification(b"STOPPING=1")
            assert harness.daemon.process.wait(TIMEOUT_SECONDS) == 0
            topic = "alerts/status/midwatch"
            wait_until(lambda: harness.peer.get_payloads(topic)[-1]["state"] == "offline")


@contextmanager
def serve_webhook(port):
    requests = []

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            requests.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(204)
            self.end_headers()

    with HTTPServer(("127.0.0.1", port), Receiver) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield requests
        server.shutdown()


def test_an_unreachable_receiver_delays_no_other_and_gets_its_messages_later(tmp_path):
    ports = {"up": find_free_port(), "down": find_free_port()}
    bridges = {
        name: {"type": "webhook", "url": f"http://127.0.0.1:{port}/"}
        for name, port in ports.items()
    }
    with (
        serve_webhook(ports["up"]) as received_by_up,
        DaemonHarness(tmp_path, channels=LIMITED_CHANNELS, bridges=bridges) as harness,
    ):
        for number in range(3):
            harness.send(f"K{number}", START_SECONDS, volts=19.0)
        published = harness.wait_for_episodes(3)
        wait_until(lambda: received_by_up == published)
        harness.daemon.wait_for_health(200, "bridge 'down'")
        assert harness.daemon.get_metric("midwatch_outbox_pending", receiver="bridge/down") == 3
        harness.daemon.kill_process()
        with serve_webhook(ports["down"]) as received_by_down:
            harness.daemon.start()
            wait_until(lambda: received_by_down == published)


def test_a_shelved_silence_does_not_hide_a_later_violation(tmp_path):
    with DaemonHarness(
        tmp_path, channels=LIMITED_CHANNELS, time={"silent_after": "1s"}, mqtt={"keepalive": "5s"}
    ) as harness:
        harness.peer.publish("telemetry/K9/volts", "28")
        silence = harness.wait_for_episodes(1)[0]
        assert silence["detector"] == "silence"
        harness.daemon.call_api(f"episodes/{silence['episode_id']}/shelve", duration="1h")
        harness.peer.publish("telemetry/K9/volts", "19")
        (limit,) = wait_until(
            lambda: [message for message in harness.get_episodes() if message["value"] == 19]
        )
        assert (limit["state"], limit["shelved"]) == ("opened", False)


def test_a_stalled_loop_or_an_engine_error_is_unhealthy(tmp_path, monkeypatch):
    with Broker(tmp_path) as broker, Store(tmp_path / "state") as store:
        service = Service(
            Settings(mqtt={"port": broker.port}, channels=LIMITED_CHANNELS), store, Waker()
        )
        proxy = service_proxy.ServiceProxy(service)
        wait_until(lambda: service.run_iteration() or proxy.get_health().ok)
        with monkeypatch.context() as patch:
            patch.setattr(service_module, "_STALL_TIMEOUT_SECONDS", 0)
            patch.setattr(service_proxy, "_SCRAPE_TIMEOUT_SECONDS", 0)
            assert [problem.kind for problem in proxy.get_health().problems] == ["stuck"]
            assert b"\nmidwatch_healthy 0.0" in proxy.render_metrics()

        failing_source = service.sources.add_source("K7").source
        monkeypatch.setattr(failing_source, "feed_samples", lambda *arguments: 1 / 0)
        violations = [RawMessage(f"telemetry/{name}/volts", b"19", 1) for name in ("K7", "K8")]
        service.sources.ingest_messages(violations, 1)
        assert not proxy.get_health().ok
        assert [episode.source for episode in service.sources.get_active_episodes()] == ["K7", "K8"]
        assert service.shut_down()


@pytest.mark.parametrize("source_count", [1, 8])
def test_checkpoint_rate_is_independent_of_source_count(tmp_path, monkeypatch, source_count):
    monkeypatch.setattr(checkpointer_module, "_MIN_JOURNAL_LIMIT_BYTES", 1)
    streams = [
        SyntheticTelemetry(300, 20, f"K{number}").generate_packets()
        for number in range(source_count)
    ]
    metrics, problems = Metrics(), ProblemRegistry()
    with Store(tmp_path) as store:
        sources = SourceManager(Settings(detector="limits"), store, metrics, problems)
        checkpointer = checkpointer_module.Checkpointer(sources, store, metrics, problems, Waker())
        for packet_group in zip(*streams, strict=True):
            messages = [RawMessage(topic, text.encode(), 1) for topic, text in packet_group]
            sources.ingest_messages(messages, 1)
            checkpointer.step(None)
            while not checkpointer.is_idle:
                checkpointer.step(None)
        checkpointer.close()
        managed = sources["K0"]
        journal_bytes = 300 * len(messages[0].payload)
        assert 2 <= managed.history.last_flush <= 2 * journal_bytes / (managed.checkpoint_bytes / 8)
