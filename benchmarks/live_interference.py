"""The longest delay of a limit alarm while the daemon serves an operator's large request.

Another source violates a limit 20 times a second, each time on a new channel. Latency is measured
from publishing to receiving the alarm, in wall-clock time, so it needs an idle machine.
"""

import json
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.episode_storm import acknowledge_together, shelve_together
from benchmarks.live_common import wait_until_idle
from benchmarks.measure import report_measurement
from benchmarks.mission_database import format_large_database
from support.harness import Broker, Daemon, Peer, wait_until

EPISODE_COUNT = 10_000
PROBE_INTERVAL_SECONDS = 0.05
START_SECONDS = 1_600_000_000
SETTINGS = {
    "channels": {"volts*": {"limits": {"low": 24}}},
    "alerts": {"topics": {"episodes": "alerts/episodes/{source}"}},
}
_probe_numbers = count()


def report_latency(label: str, daemon: Daemon, peer: Peer, request: Callable[[], None]) -> None:
    def run_request() -> None:
        request()
        wait_until(
            lambda: daemon.call_api("status?lists=false")["outbox"]["mqtt"] < 10, interval=0.5
        )

    wait_until_idle(daemon.process.pid)
    peer.messages.clear()
    send_times = {}
    with ThreadPoolExecutor() as executor:
        result = executor.submit(run_request)
        while not result.done():
            channel = f"volts_{next(_probe_numbers)}"
            payload = json.dumps({"time": START_SECONDS, "values": {channel: 0}})
            send_times[channel] = time.monotonic()
            peer.client.publish("telemetry/probe", payload, 1)
            time.sleep(PROBE_INTERVAL_SECONDS)
        result.result()
    wait_until(lambda: len(peer.messages) >= len(send_times), "the last alarm")
    latencies = [
        message.timestamp - send_times[json.loads(message.payload)["channel"]]
        for message in peer.messages
    ]
    report_measurement(f"{label}: longest of {len(latencies)} delays", 1000 * max(latencies), "ms")


def main(episode_count: int = EPISODE_COUNT) -> None:
    with (
        TemporaryDirectory() as name,
        Broker(directory := Path(name)) as broker,
        Peer(broker.port, "alerts/episodes/probe") as peer,
        Daemon(directory, broker.port, **SETTINGS) as daemon,
    ):
        (xtce_file := directory / "large.xml").write_text(format_large_database())
        peer.publish("telemetry/probe", {"time": START_SECONDS, "values": {"volts": 0}})
        wait_until(lambda: peer.messages, "the first alarm")

        def reload_database() -> None:
            daemon.update_settings(database={"xtce": str(xtce_file)})
            daemon.reload_settings()
            wait_until(lambda: '"reloaded"' in daemon.read_output(), "the reload", interval=0.2)

        report_latency("no request", daemon, peer, lambda: time.sleep(2))
        report_latency("reloading 20,000 parameters", daemon, peer, reload_database)
        values = {f"volts_{index}": 0 for index in range(episode_count)}
        peer.publish("telemetry/K7", {"time": START_SECONDS, "values": values})
        daemon.wait_for_metric("midwatch_open_episodes", episode_count, source="K7")
        episodes = daemon.call_api("episodes?source=K7&recent=0")["active"]
        ids = [episode["episode_id"] for episode in episodes]
        for label, answer in ("acknowledging", acknowledge_together), ("shelving", shelve_together):
            request = partial(answer, daemon, ids)
            report_latency(f"{label} {len(ids):,} episodes", daemon, peer, request)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
