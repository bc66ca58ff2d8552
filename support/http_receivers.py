"""A mock HTTP server, and episode messages to send to it."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

from midwatch.daemon.bridges.registry import open_bridge
from midwatch.daemon.settings.schema import BridgeSettings
from midwatch.engine.message import EpisodeMessage


class Request(NamedTuple):
    path: str
    headers: dict
    body: bytes

    def decode_json(self):
        return json.loads(self.body)


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.requests.append(Request(self.path, dict(self.headers), body))
        self.send_response(self.server.status)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *arguments):
        pass


class Receiver(ThreadingHTTPServer):
    """Records the POST requests that it receives, and responds with `status`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests = []
        self.status = 200

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exception_info):
        self.shutdown()
        self.server_close()


def make_bridge(bridge_type, url, **settings):
    return open_bridge(BridgeSettings(type=bridge_type, url=url, **settings))


def make_message(state="opened", episode_id="e1", **overrides):
    fields = dict.fromkeys(EpisodeMessage.__struct_fields__) | {
        "schema": 1,
        "episode_id": episode_id,
        "message_id": f"{episode_id}-{state}",
        "source": 'K/7 "é"',
        "state": state,
        "severity": "WARNING",
        "close_reason": "recovered" if state == "closed" else None,
        "start": "2005-03-17T17:46:40Z",
        "detected_at": "2005-03-17T17:46:41.000000001Z",
        "end": "2005-03-17T17:46:42Z",
        "channel": "volts",
        "channels": ["volts"],
        "value": 19.0,
        "change": "limit",
        "detector": "stated-limits",
        "summary": "volts is 19, below 24.",
        "notification": 1,
        "acknowledged": False,
        "shelved": False,
        "playback": False,
        "in_alarm": state != "closed" or overrides.get("close_reason") == "new_level",
        "incident_id": "i1",
        "occurrence_count": 1,
    }
    return EpisodeMessage(**fields | overrides)
