"""Runs a simulated year through the live daemon, to check memory growth and the disk cap.

Settings are the defaults, except for a `max_size` low enough to be reached, and a checkpoint every
second because the year takes only minutes. Alternate days are sent as JSON and as CCSDS packets.
One channel leaks for six weeks, which an advisory must report.

python -m benchmarks.live_year [CHANNELS [STEP_SECONDS]]
"""

import json
import sys
from collections.abc import Iterator
from contextlib import suppress
from itertools import batched, count
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks import live_common
from benchmarks.live_packets import encode_packet, write_packet_database
from benchmarks.measure import report_measurement
from midwatch.backtest.simulator import Mission, Simulation
from midwatch.engine.times import SECOND
from support.harness import DaemonHarness, wait_until

DAYS = 365
LEAK_CHANNEL = "tank_pressure"
LEAK_START_DAY, LEAK_DAYS, LEAK_PER_DAY = 150, 42, 0.05
PACKETS_PER_MESSAGE = 30
_sequence_counts = count()


def sum_file_megabytes(directory: Path, pattern: str) -> float:
    total = 0
    for path in directory.glob(pattern):
        with suppress(FileNotFoundError):
            total += path.stat().st_size
    return total / 1e6


def generate_daily_packets(channel_count: int, step: int) -> list[list[dict]]:
    simulation = Simulation(Mission(channels=channel_count, days=DAYS, step=step * SECOND))
    packets = [
        {"time": time // SECOND, "values": dict(zip(simulation.names, row, strict=True))}
        for times, rows in simulation.generate_tables()
        for time, row in zip(times.tolist(), rows.tolist(), strict=True)
    ]
    packets_per_day = len(packets) // DAYS
    leak_days = (np.arange(len(packets)) / packets_per_day - LEAK_START_DAY).clip(0, LEAK_DAYS)
    for packet, days in zip(packets, leak_days.tolist(), strict=True):
        packet["values"][LEAK_CHANNEL] -= LEAK_PER_DAY * days
    return [packets[day * packets_per_day : (day + 1) * packets_per_day] for day in range(DAYS)]


def encode_messages(packets: list[dict], is_ccsds: bool) -> Iterator[tuple[str, str | bytes]]:
    for batch in batched(packets, PACKETS_PER_MESSAGE, strict=False):
        if not is_ccsds:
            yield "telemetry/K0", json.dumps(batch)
            continue
        encoded = (
            encode_packet(packet["time"], packet["values"].values(), next(_sequence_counts))
            for packet in batch
        )
        yield "packets/K0", b"".join(encoded)


def main(channel_count: int = 10, step: int = 120) -> None:
    year = generate_daily_packets(channel_count, step)
    cap = 2 * channel_count * sum(map(len, year)) / 1e6  # Megabytes: two bytes per sample.
    history = {"max_size": int(cap * 1e6), "flush_every": "1s"}
    memory, history_sizes, state_sizes = [], [], []
    names = list(year[0][0]["values"])
    with (
        TemporaryDirectory() as directory,
        DaemonHarness(
            Path(directory), history=history, **write_packet_database(Path(directory), names)
        ) as harness,
    ):
        daemon = harness.daemon
        for day, packets in enumerate(year, 1):
            harness.peer.publish_all(encode_messages(packets, is_ccsds=bool(day % 2)))
            daemon.wait_for_metric("midwatch_telemetry_timestamp_seconds", packets[-1]["time"])
            wait_until(
                lambda: not daemon.get_metric("midwatch_training"), "a fit", 900, interval=0.5
            )
            history_sizes.append(sum_file_megabytes(daemon.state_directory, "*/*/0*.parquet"))
            state_sizes.append(sum_file_megabytes(daemon.state_directory, "**/*.*"))
            if day % 30 == 0 or day == DAYS:
                memory.append(live_common.get_resident_megabytes(daemon.process.pid))
                print(f"day {day}: {memory[-1]:.0f} MB memory, {history_sizes[-1]:.1f} MB history")
        retraining_count, swap_count, stored_count, dropped_bytes = (
            daemon.get_metric(f"midwatch_{name}_total")
            for name in ("retrainings", "model_swaps", "samples", "history_capped_bytes")
        )
        advisories = harness.peer.get_payloads("alerts/advisories")
    # The tank also ages, thirty times more slowly, which may have an advisory of its own.
    leak_count = sum(
        message["channel"] == LEAK_CHANNEL and message["rate_per_day"] < -LEAK_PER_DAY / 2
        for message in advisories
    )
    closed_count = sum(message["state"] == "closed" for message in advisories)
    missing_count = channel_count * sum(map(len, year)) - stored_count
    growth = 100 * (max(memory[3:]) / memory[2] - 1)
    verdicts = [
        report_measurement("samples not stored", missing_count, at_least=0, at_most=0),
        report_measurement("retrainings", retraining_count, at_least=12),
        report_measurement("models swapped in", swap_count, at_least=1),
        report_measurement("advisories", len({message["advisory_id"] for message in advisories})),
        report_measurement("  closed", closed_count, at_least=1),
        report_measurement("  messages with the leak's rate", leak_count, at_least=1),
        report_measurement("memory growth after the third month", growth, "%", at_most=5),
        report_measurement("history and scores, maximum", max(history_sizes), "MB", at_most=cap),
        report_measurement("  dropped to stay under the cap", dropped_bytes / 1e6, "MB"),
        report_measurement("state directory, maximum size", max(state_sizes), "MB"),
    ]
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
