"""CPU time of a daemon process while it opens many episodes, and they are answered over HTTP.

It includes the journal, the audit log, the HTTP server, and publishing to a real broker.
"""

import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import psutil

from benchmarks.live_common import wait_until_idle
from benchmarks.measure import report_measurement
from support.harness import Broker, Daemon, Peer, wait_until

EPISODE_COUNTS = (1000, 10_000)
TARGET_SECONDS = 10
POLL_SECONDS = 1  # Polling costs the daemon CPU time too.


def acknowledge_together(daemon: Daemon, ids: list[str]) -> None:
    assert daemon.call_api("episodes/acknowledge", episodes=ids)["episodes"] == ids


def shelve_together(daemon: Daemon, ids: list[str]) -> None:
    assert daemon.call_api("episodes/shelve", episodes=ids, duration="1h")["episodes"] == ids


def acknowledge_one_by_one(daemon: Daemon, ids: list[str]) -> None:
    for episode_id in ids:
        daemon.call_api(f"episodes/{episode_id}/acknowledge", why="storm")


def run_storm(answer: Callable[[Daemon, list[str]], None], episode_count: int) -> float:
    """Return the daemon's CPU seconds from the violating packet to the last delivered message."""
    with (
        tempfile.TemporaryDirectory() as directory,
        Broker(Path(directory)) as broker,
        Peer(broker.port) as peer,
        Daemon(directory, broker.port, channels={"volts*": {"limits": {"low": 24}}}) as daemon,
    ):
        process = psutil.Process(daemon.process.pid)

        def open_and_answer(source: str, count: int) -> None:
            values = {f"volts_{index}": 0 for index in range(count)}
            peer.publish(f"telemetry/{source}", {"time": 1_600_000_000, "values": values})
            wait_until(lambda: f'"source": "{source}"' in daemon.read_output(), "the first episode")
            episodes = daemon.call_api(f"episodes?source={source}&recent=0")["active"]
            assert len(episodes) == count
            answer(daemon, [episode["episode_id"] for episode in episodes])
            wait_until(
                lambda: not any(daemon.call_api("status?lists=false")["outbox"].values()),
                interval=POLL_SECONDS,
            )

        open_and_answer("K1", 1)  # Loads the compiled functions.
        wait_until_idle(process.pid)
        start_seconds = sum(process.cpu_times()[:2])
        open_and_answer("K2", episode_count)
        return sum(process.cpu_times()[:2]) - start_seconds


def main() -> int:
    results = [
        report_measurement(
            f"CPU time for {count:,} episodes, {answer.__name__.replace('_', ' ')}",
            run_storm(answer, count),
            "s",
            at_most=target,
        )
        for answer, target in [
            (acknowledge_together, TARGET_SECONDS),
            (shelve_together, TARGET_SECONDS),
            (acknowledge_one_by_one, None),
        ]
        for count in EPISODE_COUNTS
    ]
    return not all(results)


if __name__ == "__main__":
    sys.exit(main())
