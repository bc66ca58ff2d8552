"""Tests against a real Alertmanager, with the shipped route and a webhook receiver."""

import shutil
import time
from importlib.resources import files

import httpx
import pytest
import yaml

from midwatch.daemon.bridges.alertmanager import Alertmanager
from midwatch.daemon.bridges.protocol import UnreachableError
from midwatch.daemon.settings.schema import BridgeSettings
from midwatch.engine.times import MINUTE
from support.harness import Process, find_free_port, is_listening, wait_until
from support.http_receivers import Receiver, make_bridge, make_message

EXECUTABLE = shutil.which("prometheus-alertmanager") or shutil.which("alertmanager")
pytestmark = pytest.mark.skipif(not EXECUTABLE, reason="Alertmanager is not installed")


class AlertmanagerServer(Process):
    def __init__(self, directory, receiver):
        self.port, self.receiver = find_free_port(), receiver
        self.url = f"http://127.0.0.1:{self.port}"
        route = yaml.safe_load(files("midwatch.config").joinpath("alertmanager.yml").read_text())
        route["route"] |= {"group_wait": "100ms", "group_interval": "200ms"}
        route["receivers"][0]["webhook_configs"][0]["url"] = receiver.url
        (directory / "route.yml").write_text(yaml.safe_dump(route))
        command = [
            EXECUTABLE,
            f"--config.file={directory}/route.yml",
            f"--storage.path={directory}",
        ]
        command += [f"--web.listen-address=127.0.0.1:{self.port}", "--cluster.listen-address="]
        super().__init__(command, directory / "alertmanager.log")

    def is_ready(self):
        return is_listening(self.port)

    def get_firing_alerts(self, episode_id):
        alerts = httpx.get(f"{self.url}/api/v2/alerts", trust_env=False).json()
        return [alert for alert in alerts if alert["labels"]["episode_id"] == episode_id]

    def get_notifications(self, episode_id, status, severity="warning"):
        expected = {"episode_id": episode_id, "severity": severity}.items()
        return [
            alert
            for request in list(self.receiver.requests)
            for alert in request.decode_json()["alerts"]
            if alert["status"] == status and expected <= alert["labels"].items()
        ]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with (
        Receiver() as receiver,
        AlertmanagerServer(tmp_path_factory.mktemp("am"), receiver) as running,
    ):
        yield running


class OffsetClock:
    """The wall clock minus `offset`. A test sets `offset` to 0 to let `hold` expire."""

    offset = 11 * MINUTE

    def __call__(self):
        return time.time_ns() - self.offset


@pytest.fixture
def clock():
    return OffsetClock()


@pytest.fixture
def alerts(server, clock):
    settings = BridgeSettings(type="alertmanager", url=server.url, labels={"team": "flight"})
    return Alertmanager(settings, clock)


def test_an_episode_notifies_keeps_its_labels_and_resolves_on_recovery(server, alerts, clock):
    alerts.send(make_message("opened", "a"))
    (notification,) = wait_until(lambda: server.get_notifications("a", "firing"))
    assert (
        notification["labels"].items()
        >= {"team": "flight", "source": make_message().source}.items()
    )
    assert notification["annotations"]["summary"] == make_message().summary
    (before,) = server.get_firing_alerts("a")

    clock.offset = 0
    alerts.refresh_active(
        [make_message("updated", "a", value=18.0, channel="amps", acknowledged=True)]
    )
    (after,) = server.get_firing_alerts("a")
    assert (after["fingerprint"], after["annotations"]["value"]) == (before["fingerprint"], "18.0")
    assert after["endsAt"] > before["endsAt"]

    alerts.send(make_message("closed", "a"))
    (resolved,) = wait_until(lambda: server.get_notifications("a", "resolved"))
    assert resolved["annotations"]["close_reason"] == "recovered"
    assert len(server.get_notifications("a", "firing")) == 1


def test_a_short_old_episode_still_notifies(server, alerts, clock):
    alerts.send(make_message("opened", "b"))
    alerts.send(make_message("closed", "b"))
    alerts.refresh_active([])
    wait_until(lambda: server.get_notifications("b", "firing"))
    clock.offset = 0
    alerts.refresh_active([])
    wait_until(lambda: server.get_notifications("b", "resolved"))


@pytest.mark.parametrize("severity", ["WARNING", "CRITICAL"])
def test_an_escalation_or_a_new_channel_notifies_again(server, alerts, severity):
    alerts.send(make_message("opened", severity))
    wait_until(lambda: server.get_notifications(severity, "firing"))
    alerts.send(make_message("updated", severity, severity=severity, notification=2))

    def get_notification_numbers():
        notifications = server.get_notifications(severity, "firing", severity.lower())
        return {alert["labels"]["notification"] for alert in notifications}

    wait_until(lambda: "2" in get_notification_numbers())
    assert [alert["labels"]["notification"] for alert in server.get_firing_alerts(severity)] == [
        "2"
    ]


def test_a_return_to_normal_resolves_only_once_it_is_acknowledged(server, alerts, clock):
    alerts.send(make_message("opened", "returned"))
    clock.offset = 0
    (before,) = server.get_firing_alerts("returned")
    alerts.send(make_message("updated", "returned", in_alarm=False))
    (after,) = server.get_firing_alerts("returned")
    assert (after["fingerprint"], after["startsAt"]) == (before["fingerprint"], before["startsAt"])
    assert after["annotations"]["in_alarm"] == "false"
    alerts.send(make_message("updated", "returned", in_alarm=False, acknowledged=True))
    assert not server.get_firing_alerts("returned")
    alerts.send(make_message("updated", "returned", notification=2))
    assert server.get_firing_alerts("returned")


def test_a_new_level_fires_until_acknowledged(server, alerts, clock):
    alerts.send(make_message("opened", "c"))
    clock.offset = 0
    alerts.send(make_message("closed", "c", close_reason="new_level"))
    assert server.get_firing_alerts("c")
    alerts.send(make_message("closed", "c", close_reason="new_level", acknowledged=True))
    assert not server.get_firing_alerts("c")


def test_a_shelved_episode_fires_only_once_its_shelf_expires(server, alerts):
    alerts.send(make_message("opened", "d", shelved=True))
    assert not server.get_firing_alerts("d")
    alerts.refresh_active([make_message("updated", "d")])
    assert server.get_firing_alerts("d")


def test_after_a_restart_of_midwatch_the_alert_is_the_same_and_still_resolves(
    server, alerts, clock
):
    make_bridge("alertmanager", server.url, labels={"team": "flight"}).send(
        make_message("opened", "e")
    )
    alerts.refresh_active([make_message("opened", "e")])
    assert len(server.get_firing_alerts("e")) == 1
    clock.offset = 0
    alerts.send(make_message("closed", "e"))
    assert not server.get_firing_alerts("e")


def test_a_refresh_restores_alerts_after_a_server_restart(server, alerts):
    alerts.send(make_message("opened", "f"))
    server.kill_process()
    with pytest.raises(UnreachableError):
        alerts.refresh_active([make_message("opened", "f")])
    server.start()
    assert not server.get_firing_alerts("f")
    alerts.refresh_active([make_message("opened", "f")])
    assert server.get_firing_alerts("f")
