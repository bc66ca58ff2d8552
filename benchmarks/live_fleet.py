"""A fleet in real time: CPU, memory, alarm latency, restart time and idle cost.

Each source has 500 channels and sends one packet per second. All start trained, and all become due
for retraining at the midpoint. Latency is measured from publishing the triggering packet to
receiving the alarm, so it includes both passes through the broker.

python -m benchmarks.live_fleet [SOURCES [HOURS_OF_HISTORY [SECONDS]]]
"""

import json
import sys
import time
from datetime import datetime
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks import live_common
from benchmarks.measure import report_measurement
from support.harness import DaemonHarness, wait_until

CHANNEL_COUNT = 500
WARM_UP_SECONDS = 20
CELL_SECONDS = 10
CELL_CLOSE_OFFSET = 5  # Seconds. The first timestamp is in the middle of a grid cell.


def encode_with_faults(packet: dict, second: int, source: int) -> str:
    """Encode `packet` with a limit violation every 5 s, and a spike on a new channel per cell."""
    values = packet["values"] | {f"guard_{number}": 0 for number in range(40)}
    if second >= WARM_UP_SECONDS and (second + source) % 5 == 0:
        values[f"guard_{second // 5 % 40}"] = 2
    if second >= WARM_UP_SECONDS and packet["time"] % CELL_SECONDS == 2:
        cell_index = second // CELL_SECONDS
        values[list(values)[10 * cell_index % CHANNEL_COUNT + 1]] += 10.0 ** (3 + cell_index)
    return json.dumps({"time": packet["time"], "values": values})


def publish_in_real_time(
    harness: DaemonHarness, packets: list[dict], seconds: range, source_count: int, send_times: dict
) -> float:
    """Publish in real time. Return the daemon's CPU seconds per second of telemetry."""
    pid, start_time = harness.daemon.process.pid, time.monotonic()
    cpu = live_common.get_process_cpu_seconds(pid, children=False)
    for second in seconds:
        for source in range(source_count):
            payload = encode_with_faults(packets[second], second, source)
            time.sleep(
                max(start_time + second - seconds[0] + source / source_count - time.monotonic(), 0)
            )
            send_times[f"K{source}", packets[second]["time"]] = time.monotonic()
            harness.peer.client.publish(f"telemetry/K{source}", payload, 1)
    # Wait for the backlog: on an overloaded machine, CPU time so far would understate the cost.
    wait_until(
        lambda: harness.daemon.get_metric("midwatch_messages_total") >= len(send_times), interval=5
    )
    return (live_common.get_process_cpu_seconds(pid, children=False) - cpu) / len(seconds)


def collect_latencies(
    harness: DaemonHarness, send_times: dict, since: float, until: float
) -> dict[str, list[float]]:
    latencies: dict[str, list[float]] = {"configured limits": [], "learned detectors": []}
    for arrival in list(harness.peer.messages):
        if arrival.topic != "alerts/episodes":
            continue
        message = json.loads(arrival.payload)
        timestamp = round(datetime.fromisoformat(message["end"]).timestamp())
        is_limit_alarm = message["detector"] == "stated-limits"
        if not is_limit_alarm:
            timestamp += 1 + (CELL_CLOSE_OFFSET - timestamp - 1) % CELL_SECONDS
        sent_at = send_times.get((message["source"], timestamp), 0)
        if since <= sent_at < until and message["state"] != "closed" and message["in_alarm"]:
            kind = "configured limits" if is_limit_alarm else "learned detectors"
            latencies[kind].append(1000 * (arrival.timestamp - sent_at))
    return latencies


def get_training_seconds(harness: DaemonHarness, phase_seconds: int) -> float:
    """Return how long fits ran in this phase. They run consecutively from its start."""
    if harness.daemon.get_metric("midwatch_training"):
        return phase_seconds
    return harness.daemon.get_metric("midwatch_retraining_seconds_sum")


def report_start_time(harness: DaemonHarness, label: str) -> None:
    start_time = time.monotonic()
    harness.daemon.start()
    report_measurement(label, time.monotonic() - start_time, "s", at_most=10)
    cpu_seconds = live_common.get_process_cpu_seconds(harness.daemon.process.pid, children=False)
    report_measurement("  CPU time", cpu_seconds, "s")


def main(source_count: int = 20, hours: int = 4, seconds: int = 130) -> None:
    due = hours * 3600
    first = (due - WARM_UP_SECONDS - seconds) // CELL_SECONDS * CELL_SECONDS
    packets = list(
        live_common.generate_packets(CHANNEL_COUNT, first, WARM_UP_SECONDS + 2 * seconds)
    )
    settings = {
        "training": {"first_after": f"{due // 2}s", "swap_delay": "30m"},
        "channels": {"guard_*": {"limits": {"high": 1}, "role": "excluded"}},
    }
    with TemporaryDirectory() as directory:
        harness, send_times = DaemonHarness(Path(directory), **settings), {}
        live_common.seed_state(
            harness.daemon.config_path,
            [f"K{number}" for number in range(source_count)],
            CHANNEL_COUNT,
            first,
        )
        with harness:
            print(
                f"{source_count * CHANNEL_COUNT:,} channels, {source_count} sources, "
                f"{hours} hours of history"
            )
            publish_in_real_time(harness, packets, range(WARM_UP_SECONDS), source_count, send_times)
            for number, phase in enumerate(("steady", "retraining")):
                start_time, start = time.monotonic(), WARM_UP_SECONDS + number * seconds
                core_fraction = publish_in_real_time(
                    harness, packets, range(start, start + seconds), source_count, send_times
                )
                training_seconds = get_training_seconds(harness, seconds)
                assert bool(training_seconds) == bool(number), (
                    f"{training_seconds} s of fitting while {phase}"
                )
                report_measurement(
                    f"{phase}: the daemon's CPU", core_fraction, "cores", at_most=source_count / 80
                )
                memory = live_common.get_resident_megabytes(harness.daemon.process.pid)
                report_measurement("  memory", memory, "MB", at_most=max(1000, 50 * source_count))
                if training_seconds:
                    report_measurement("  training lasted", training_seconds, "s")
                latencies = collect_latencies(
                    harness, send_times, start_time, start_time + (training_seconds or seconds)
                )
                for (kind, times), target in zip(latencies.items(), (100, 250), strict=True):
                    median, p99 = np.percentile(times or [np.nan], [50, 99])
                    label = f"  {kind}, {len(times)} alarms, median {median:.0f} ms; p99"
                    report_measurement(label, p99, "ms", at_most=target)
            pid = harness.daemon.process.pid
            time.sleep(15)  # The last cells close.
            cpu = live_common.get_process_cpu_seconds(pid, children=False)
            time.sleep(10)
            idle = (live_common.get_process_cpu_seconds(pid, children=False) - cpu) / 10
            report_measurement("idle", 100 * idle, "% of a core", at_most=1)
            journal_megabytes = harness.daemon.get_metric("midwatch_journal_bytes") / 1e6
            report_measurement("journal to replay", journal_megabytes, "MB")
            harness.daemon.kill_process()
            report_start_time(harness, "ready after kill -9")
            assert harness.daemon.stop() == 0
            report_start_time(harness, "ready after an orderly stop")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
