"""Real components on loopback: Mosquitto, a `midwatch run` process and an MQTT client.

def test_alarm(tmp_path):
    with DaemonHarness(tmp_path, channels={"volts": {"limits": {"low": 24}}}) as harness:
        harness.send("K7", 100, volts=19.0)
        assert harness.wait_for_episodes(1)[0]["channel"] == "volts"
"""

import getpass
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request
from contextlib import ExitStack
from pathlib import Path

import yaml
from paho.mqtt.client import CallbackAPIVersion, Client
from prometheus_client.parser import text_string_to_metric_families

MIDWATCH_COMMAND = [sys.executable, "-m", "midwatch.cli"]
MOSQUITTO = os.environ.get("MOSQUITTO") or shutil.which(
    "mosquitto", path=f"{os.environ['PATH']}:/usr/sbin"
)
# The default for every wait. It is long enough for a busy machine that is compiling with Numba.
TIMEOUT_SECONDS = float(os.environ.get("MIDWATCH_TEST_TIMEOUT", 90))
_HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def wait_until(condition, description="the condition", timeout=TIMEOUT_SECONDS, interval=0.02):
    """Poll until `condition` returns a truthy value, and return that value."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, (
            f"timed out after {timeout:g} s waiting for {description}"
        )
        time.sleep(interval)
    return result


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def run_midwatch(*arguments, **options):
    """Run a `midwatch` command to completion."""
    command = [*MIDWATCH_COMMAND, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)


class Process:
    """A restartable child process that writes to `log_path`. Entering the context starts it."""

    def __init__(self, command, log_path):
        self.command, self.log_path = command, log_path
        self.environment = {}
        self.process = None

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.kill_process()
            raise
        return self

    def __exit__(self, exception_type, *exception_details):
        self.kill_process()
        if exception_type:
            print(f"--- {self.log_path}\n{self.read_output()[-6000:]}")

    def spawn_process(self):
        with self.log_path.open("ab") as log_file:
            self.process = subprocess.Popen(
                self.command, stdout=log_file, stderr=log_file, env=os.environ | self.environment
            )

    def start(self):
        self.spawn_process()
        wait_until(lambda: self.process.poll() is not None or self.is_ready(), self.log_path.stem)
        assert self.process.poll() is None, self.read_output()

    def is_ready(self):
        raise NotImplementedError

    def stop(self):
        """Send SIGTERM, and return the exit status."""
        self.process.terminate()
        return self.process.wait(TIMEOUT_SECONDS)

    def kill_process(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def read_output(self):
        return self.log_path.read_text(errors="replace")


class Broker(Process):
    """Mosquitto with unlimited queues. `config_lines` are appended to its configuration."""

    def __init__(self, directory, *config_lines, persistent=False, anonymous=True):
        directory = Path(directory)
        directory.mkdir(parents=True, exist_ok=True)
        self.port = find_free_port()
        configuration = [
            f"user {getpass.getuser()}",
            "max_queued_messages 2000000000",
            "set_tcp_nodelay true",
            f"persistence {str(persistent).lower()}",
            f"persistence_location {directory}/",
            f"allow_anonymous {str(anonymous).lower()}",
            f"listener {self.port} 127.0.0.1",
            *config_lines,
        ]
        (directory / "mosquitto.conf").write_text("\n".join(configuration) + "\n")
        assert MOSQUITTO, "Mosquitto is not installed"
        super().__init__(
            [MOSQUITTO, "-c", directory / "mosquitto.conf"], directory / "mosquitto.log"
        )

    def is_ready(self):
        return is_listening(self.port)


class Daemon(Process):
    """`midwatch run`, ready once /healthz returns 200. `settings` go into the settings file."""

    def __init__(self, directory, broker_port, **settings):
        self.directory = Path(directory)
        self.directory.mkdir(parents=True, exist_ok=True)
        self.config_path, self.state_directory = (
            self.directory / "midwatch.yaml",
            self.directory / "state",
        )
        self.port = find_free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.settings = {
            "state_dir": str(self.state_directory),
            "mqtt": {"port": broker_port} | settings.pop("mqtt", {}),
            "http": {"port": self.port} | settings.pop("http", {}),
        }
        self.update_settings(**settings)
        super().__init__(
            [*MIDWATCH_COMMAND, "run", "--config", self.config_path], self.directory / "daemon.log"
        )

    def update_settings(self, **settings):
        """Replace top-level keys in the settings file."""
        self.settings |= settings
        self.config_path.write_text(yaml.safe_dump(self.settings))

    def reload_settings(self):
        self.process.send_signal(signal.SIGHUP)

    def get(self, path):
        """Return the HTTP status and body. The status is 0 if the connection fails."""
        try:
            with _HTTP.open(self.url + path, timeout=TIMEOUT_SECONDS) as response:
                return response.status, response.read().decode()
        except urllib.error.HTTPError as error:
            with error:
                return error.code, error.read().decode()
        except OSError:
            return 0, ""

    def call_api(self, path, **body):
        """Send a GET or, if there is a `body`, a POST as `tester`. Return the decoded JSON."""
        token = (self.state_directory / "token").read_text().strip()
        headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
        data = json.dumps({"who": "tester"} | body).encode() if body else None
        request = urllib.request.Request(f"{self.url}/api/{path}", data, headers)
        with _HTTP.open(request, timeout=TIMEOUT_SECONDS) as response:
            return json.load(response)

    def wait_for_health(self, status, expected_text=""):
        def is_expected_response():
            actual_status, text = self.get("/healthz")
            return actual_status == status and expected_text in text

        wait_until(is_expected_response, f"/healthz to answer {status} {expected_text}")

    def is_ready(self):
        return self.get("/healthz")[0] == 200

    def get_metric(self, name, **labels):
        """Return the sum of the series of `name` that have `labels`."""
        return sum(
            sample.value
            for family in text_string_to_metric_families(self.get("/metrics")[1])
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )

    def wait_for_metric(self, name, min_value, timeout=TIMEOUT_SECONDS, **labels):
        description = f"{name}{labels or ''} to reach {min_value}"
        wait_until(
            lambda: self.get_metric(name, **labels) >= min_value, description, timeout, interval=0.1
        )


class Peer:
    """An MQTT client that publishes, and records the messages that match `filters`."""

    def __init__(self, port, *filters, configure_client=lambda client: None):
        self.messages = []
        self.subscribed = threading.Event()
        self._port = port
        self.client = Client(CallbackAPIVersion.VERSION2, f"peer-{os.urandom(4).hex()}", False)
        # With a limit, paho scans every unacknowledged message at each PUBACK.
        self.client.max_inflight_messages = 0
        self.client.reconnect_delay_set(0.05, 0.2)
        subscriptions = [(topic, 1) for topic in filters or ["nothing"]]
        self.client.on_connect = lambda client, *arguments: client.subscribe(subscriptions)
        self.client.on_subscribe = lambda *arguments: self.subscribed.set()
        self.client.on_disconnect = lambda *arguments: self.subscribed.clear()
        self.client.on_message = lambda client, data, message: self.messages.append(message)
        configure_client(self.client)

    def __enter__(self):
        self.client.connect("127.0.0.1", self._port)
        self.client.socket().setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.client.loop_start()
        assert self.subscribed.wait(TIMEOUT_SECONDS)
        return self

    def __exit__(self, *exception_type):
        self.client.disconnect()
        self.client.loop_stop()

    def publish(self, topic, payload, retain=False):
        """Encode `payload` as JSON unless it is str or bytes, and wait for the PUBACK."""
        self.publish_all([(topic, payload)], retain)

    def publish_all(self, messages, retain=False):
        publications = []
        for topic, payload in messages:
            body = payload if isinstance(payload, str | bytes) else json.dumps(payload)
            publications.append(self.client.publish(topic, body, 1, retain))
            if len(publications) > 2000:
                publications.pop(0).wait_for_publish(TIMEOUT_SECONDS)
        for publication in publications:
            publication.wait_for_publish(TIMEOUT_SECONDS)

    def get_payloads(self, topic):
        """Return the decoded JSON payloads received on `topic`."""
        return [
            json.loads(message.payload) for message in list(self.messages) if message.topic == topic
        ]


class DaemonHarness(ExitStack):
    """A broker, a daemon with `settings`, and a peer subscribed to `alerts/#`."""

    def __init__(self, directory, broker=None, **settings):
        super().__init__()
        self.broker = broker or Broker(directory)
        self.peer = Peer(self.broker.port, "alerts/#")
        self.daemon = Daemon(directory, self.broker.port, **settings)

    def __enter__(self):
        with ExitStack() as stack:
            for component in (self.broker, self.peer, self.daemon):
                stack.enter_context(component)
            self.push(stack.pop_all())
        return self

    def send(self, source, time, /, **values):
        """Publish one packet. `time` is in Unix seconds."""
        self.peer.publish(f"telemetry/{source}", {"time": time, "values": values})

    def get_episodes(self):
        """Return every message received on `alerts/episodes`, including duplicates."""
        return self.peer.get_payloads("alerts/episodes")

    def wait_for_episodes(self, count):
        wait_until(lambda: len(self.get_episodes()) >= count, f"{count} episode messages")
        return self.get_episodes()
