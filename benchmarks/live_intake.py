"""Samples per CPU second for the live daemon and two baseline clients, all on MQTT 5.

Each drains the same queue from the broker. The daemon has default settings and a trained model,
and its time includes the final checkpoint and Parquet flush.

python -m benchmarks.live_intake [PACKETS]
"""

import json
import signal
import sys
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import live_common
from benchmarks.measure import report_measurement
from support.harness import Broker, Daemon, Peer, Process, wait_until

CHANNEL_COUNT = 100
SEEDED_SECONDS = 26 * 3600  # After the first model activation, and long before the next fit.
WARM_UP_PACKETS = 100
_markers = count()


class BaselineProcess(Process):
    def is_ready(self) -> bool:
        return "subscribed" in self.read_output()


def drain_queue(subject: Process, peer: Peer, messages: list[tuple[str, str]]) -> None:
    """Queue `messages` while `subject` is suspended, then wait for its alarm on a final marker."""

    def count_marker_alarms() -> int:
        return sum(item.get("source", "marker") == "marker" for item in peer.get_payloads(topic))

    topic = "alerts/episodes"
    before, marker = count_marker_alarms(), f"telemetry/marker/marker_{next(_markers)}"
    subject.process.send_signal(signal.SIGSTOP)
    peer.publish_all([*messages, (marker, {"time": live_common.START, "value": 1})])
    subject.process.send_signal(signal.SIGCONT)
    wait_until(
        lambda: count_marker_alarms() > before, "the marker's alarm", timeout=600, interval=0.1
    )


def measure_baseline_seconds(
    kind: str, broker: Broker, peer: Peer, directory: Path, messages: list
) -> float:
    with TemporaryDirectory(dir=directory) as work_directory:
        command = [
            sys.executable,
            "-m",
            "benchmarks.live_peers",
            kind,
            str(broker.port),
            work_directory,
        ]
        with BaselineProcess(command, Path(work_directory, "peer.log")) as subject:
            before = live_common.get_process_cpu_seconds(subject.process.pid)
            drain_queue(subject, peer, messages)
            return live_common.get_process_cpu_seconds(subject.process.pid) - before


def measure_daemon_seconds(daemon: Daemon, peer: Peer, messages: list, sample_count: int) -> float:
    stored = daemon.get_metric("midwatch_samples_total")
    live_common.wait_until_idle(daemon.process.pid)
    cpu_seconds = live_common.get_process_cpu_seconds(daemon.process.pid)
    drain_queue(daemon, peer, messages)
    daemon.update_settings(history={"flush_every": "1s"})
    daemon.reload_settings()
    wait_until(
        lambda: not daemon.get_metric("midwatch_journal_bytes"), "the last checkpoint", interval=1
    )
    cpu_seconds = live_common.get_process_cpu_seconds(daemon.process.pid) - cpu_seconds
    daemon.update_settings(history={})
    daemon.reload_settings()
    assert daemon.get_metric("midwatch_samples_total") - stored == sample_count + 1
    return cpu_seconds


def main(packet_count: int = 30_000) -> None:
    row_count = packet_count // 60
    batched = live_common.build_messages(
        CHANNEL_COUNT, SEEDED_SECONDS, WARM_UP_PACKETS + packet_count + row_count
    )
    single = [
        (f"{topic}/{name}", json.dumps({"time": packet["time"], "value": value}))
        for topic, packet in ((topic, json.loads(text)) for topic, text in batched[-row_count:])
        for name, value in packet["values"].items()
    ]
    warm_up, batched = batched[:WARM_UP_PACKETS], batched[WARM_UP_PACKETS:-row_count]
    with (
        TemporaryDirectory() as name,
        Broker(directory := Path(name)) as broker,
        Peer(broker.port, "alerts/episodes") as peer,
    ):
        river_messages = batched[: packet_count // 3]
        river_rate = (
            len(river_messages)
            * CHANNEL_COUNT
            / measure_baseline_seconds("river", broker, peer, directory, river_messages)
        )
        river_single_rate = len(single) / measure_baseline_seconds(
            "river", broker, peer, directory, single
        )
        empty_rate = len(single) / measure_baseline_seconds(
            "empty", broker, peer, directory, single
        )
        marker_channels = {"marker_*": {"limits": {"high": 0}}}
        daemon = Daemon(directory, broker.port, channels=marker_channels, mqtt={"keepalive": "1h"})
        live_common.seed_state(daemon.config_path, ["K0"], CHANNEL_COUNT, SEEDED_SECONDS)
        with daemon:
            drain_queue(daemon, peer, warm_up)
            sample_count = packet_count * CHANNEL_COUNT
            daemon_rate = sample_count / measure_daemon_seconds(daemon, peer, batched, sample_count)
            daemon_single_rate = len(single) / measure_daemon_seconds(
                daemon, peer, single, len(single)
            )
            (status,) = daemon.call_api("status?source=K0")["sources"]
    print("Scored by", " and ".join(item["name"] for item in status["detectors"]))
    unit = "samples per CPU second"
    report_measurement("100-value packets: Midwatch", daemon_rate, unit, at_least=500_000)
    report_measurement("  paho, json, river and SQLite", river_rate, unit)
    report_measurement("  ratio", daemon_rate / river_rate, at_least=3)
    report_measurement("one sample per message: Midwatch", daemon_single_rate, unit)
    report_measurement("  paho, json, river and SQLite", river_single_rate, unit)
    report_measurement("  ratio", daemon_single_rate / river_single_rate, at_least=1)
    report_measurement("  paho with an empty callback", empty_rate, unit)
    report_measurement("  ratio", daemon_single_rate / empty_rate, at_least=0.7)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
