"""Drives a daemon through its API, commands and page, and serves other origins on loopback."""

import http.client
import json
import secrets
import subprocess
import threading
from contextlib import closing, contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple

from click.testing import CliRunner

from midwatch.cli.main import main
from support.harness import TIMEOUT_SECONDS, wait_until

PROJECT_ROOT = Path(__file__).parents[1]
START_SECONDS = 1_600_000_000
# Of the shared daemon's named users and its proxy.
SECRETS = {name: secrets.token_hex(16) for name in ("flight", "guest", "proxy")}


class HttpResponse(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    text: str

    @property
    def json(self):
        return json.loads(self.text)


def send_request(port, path, body=None, method=None, **headers):
    payload = body if isinstance(body, bytes | None) else json.dumps(body).encode()
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    with closing(
        http.client.HTTPConnection("127.0.0.1", port, timeout=TIMEOUT_SECONDS)
    ) as connection:
        connection.request(method or ("GET" if body is None else "POST"), path, payload, headers)
        response = connection.getresponse()
        return HttpResponse(response.status, response.headers, response.read().decode())


def run_command(*arguments, **environment):
    return CliRunner().invoke(main, list(map(str, arguments)), env=environment)


def submit_form(page, *fields):
    """Fill the open form from the field that has the focus, and submit it, by keyboard alone."""
    for text, key in zip(fields, ["Tab"] * (len(fields) - 1) + ["Enter"], strict=True):
        page.keyboard.insert_text(text)
        page.keyboard.press(key)


def create_certificate(directory):
    """Write a self-signed certificate for midwatch.test and its key, and return both paths."""
    cert, key = directory / "cert.pem", directory / "key.pem"
    command = ["openssl", "req", "-x509", "-nodes", "-subj", "/CN=midwatch.test"]
    command += ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
    subprocess.run([*command, "-out", cert, "-keyout", key], check=True, capture_output=True)
    return cert, key


class ConsoleHarness:
    def __init__(self, harness, trusted_origin=None, untrusted_origin=None):
        self.harness = harness
        self.trusted_origin, self.untrusted_origin = trusted_origin, untrusted_origin
        self.port, self.url = harness.daemon.port, harness.daemon.url
        self.token = (harness.daemon.state_directory / "token").read_text().strip()
        self.sign_in_url = f"{self.url}/#token={self.token}"

    def get(self, path):
        def request_unless_busy():  # The main loop pauses while Numba compiles.
            response = send_request(self.port, f"/api/{path}")
            return response.status != 503 and response

        response = wait_until(request_unless_busy, path)
        assert response.status == 200, response.text
        return response.json

    def post_action(self, path, **body):
        full_body = {"who": "tester"} | body
        return send_request(
            self.port, f"/api/{path}", full_body, Authorization=f"Bearer {self.token}"
        )

    def run_command(self, *arguments):
        return run_command(*arguments, "--config", self.harness.daemon.config_path)

    def open_episode(self, channel="volts", value=19.0, source=None):
        """Open a limit episode, after half an hour of nominal readings, on a new source."""
        source = source or f"K{secrets.token_hex(3)}"
        readings = [28.0 + index % 3 / 10 for index in range(30)] + [value]
        self.harness.peer.publish_all(
            (
                f"telemetry/{source}",
                {"time": START_SECONDS + 60 * index, "values": {channel: reading, "spare": 1}},
            )
            for index, reading in enumerate(readings)
        )
        return wait_until(lambda: self.get_published_messages(source), "the alarm")[0]

    def open_episodes(self, values, source=None):
        """Open a limit episode for each channel of one packet, and return them in that order."""
        source = source or f"K{secrets.token_hex(3)}"
        self.harness.send(source, START_SECONDS, **values)
        episodes = wait_until(lambda: self.get(f"episodes?source={source}&recent=0")["active"])
        by_channel = {episode["channel"]: episode for episode in episodes}
        return [by_channel[channel] for channel in values]

    def get_published_messages(self, source):
        return [message for message in self.harness.get_episodes() if message["source"] == source]

    def wait_until_published(self, episode, **state):
        def has_state():
            return state.items() <= self.get_published_messages(episode["source"])[-1].items()

        wait_until(has_state, f"a message with {state}")

    def get_actions(self, episode):
        return self.get(f"episodes/{episode['episode_id']}")["actions"]


class _SilentRequestHandler(SimpleHTTPRequestHandler):
    def log_message(self, *arguments):
        pass


@contextmanager
def serve_project_files():
    """Serve the project directory, which has Open MCT and its plugin, and yield the origin."""
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(_SilentRequestHandler, directory=PROJECT_ROOT)
    ) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
