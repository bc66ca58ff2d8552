"""Publishes simulated telemetry, and prints the daemon's actual responses."""

import json
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from queue import SimpleQueue
from typing import Any

import click

from midwatch.backtest.simulator import Fault, Mission, Simulation
from midwatch.backtest.simulator.spacecraft import MODES
from midwatch.cli.client import BusyError
from midwatch.cli.demo import leak
from midwatch.cli.demo.processes import DemoProcesses
from midwatch.engine.times import DAY, HOUR, MINUTE, SECOND, parse_time

SOURCE = "Petrel"
_START = Mission.start
_FAULT = Fault("step", "battery_temp", _START + 60 * HOUR, _START + 64 * HOUR, size=1.5)
_SECOND_FAULT = Fault(
    "new_level", "tank_pressure", _START + 102 * HOUR, _START + 126 * HOUR, size=-2
)
_MISSION = Mission(
    days=365, clean_days=9, faults_per_month=30, scripted_faults=(_FAULT, _SECOND_FAULT)
)
_DEADLINE = _START + 9 * DAY
_TICK_SECONDS = 0.25
# Minutes of telemetry per tick. The fault is slowed down so that it can be watched.
_FAST_MINUTES, _FAULT_MINUTES, _SLOW_MINUTES = 75, 15, 1


class Scenario:
    def __init__(self, processes: DemoProcesses) -> None:
        self._processes = processes
        self._simulation = Simulation(_MISSION)
        self._packets = self._generate_packets()
        self._now = self._last_event_time = _START
        self._faults = list(self._simulation.faults)
        self._received: SimpleQueue[bytes | bytearray] = SimpleQueue()
        self._model: str | None = None
        self._is_watching = self._fault_detected = self._swapped_after_fault = False
        processes.mqtt.on_message = lambda client, data, message: self._received.put(
            message.payload
        )
        processes.mqtt.subscribe(processes.settings.alerts.topics.episodes, qos=1)

    def run(self) -> None:
        """Return once the fault has alarmed and a retrained model has been activated,
        and a second spacecraft's leak has raised an advisory.
        """
        start_time = time.monotonic()
        channel_count = len(self._simulation.names)
        self._print_event(
            "TELEMETRY", f"{SOURCE} sends {channel_count} channels. No limits, no labels."
        )
        while not self._swapped_after_fault:
            if self._now > _DEADLINE:
                reason = (
                    "no model was swapped in"
                    if self._fault_detected
                    else "the fault raised no alarm"
                )
                raise self._processes.create_error(reason)
            self._run_tick(
                _FAULT_MINUTES if _FAULT.start <= self._now <= _FAULT.end else _FAST_MINUTES
            )
        elapsed_seconds = time.monotonic() - start_time
        self._show_advisory()
        click.secho(
            f"\nLearned, alarmed, retrained and swapped in {elapsed_seconds:.0f} s.", bold=True
        )

    def run_remaining_mission(self) -> None:
        while self._now < _MISSION.end:
            self._run_tick(_SLOW_MINUTES)

    def _show_advisory(self) -> None:
        processes = self._processes
        text = f"{leak.SOURCE} downlinks its last {leak.DURATION_DAYS} days. Its tank leaks slowly."
        self._print_event("TELEMETRY", text)
        for packet in leak.generate_packets(self._now):
            processes.mqtt.publish(f"telemetry/{leak.SOURCE}", packet, qos=1)

        def print_advisory() -> bool:
            with suppress(BusyError):
                for advisory in processes.client.get("advisories")["open"]:
                    self._print_event("ADVISORY", advisory["summary"], "yellow")
                    return True
            return False

        processes.wait_until("an advisory", print_advisory)

    def _generate_packets(self) -> Iterator[tuple[int, str]]:
        for times, table in self._simulation.generate_tables():
            for timestamp, row in zip(times.tolist(), table.tolist(), strict=True):
                values = dict(zip(self._simulation.names, row, strict=True))
                values["mode"] = MODES[int(values["mode"])]
                yield timestamp, json.dumps({"time": timestamp // SECOND, "values": values})

    def _run_tick(self, minutes: int) -> None:
        tick_end = time.monotonic() + _TICK_SECONDS
        for timestamp, packet in islice(self._packets, minutes):
            self._now = timestamp
            self._processes.mqtt.publish(f"telemetry/{SOURCE}", packet, qos=1)
            if self._faults and self._faults[0].start <= timestamp:
                fault = self._faults.pop(0)
                kind = fault.kind.replace("_", " ")
                self._print_event(
                    "SIMULATOR", f"Injects a fault in {fault.channel}: {kind}.", "magenta"
                )
        self._processes.wait_until("the daemon to catch up", self._poll_daemon)
        time.sleep(max(0, tick_end - time.monotonic()))

    def _poll_daemon(self) -> bool:
        while not self._received.empty():
            self._report_episode(json.loads(self._received.get()))
        try:
            sources = self._processes.client.get("status")["sources"]
        except BusyError:
            return False
        sources = [source for source in sources if source["name"] == SOURCE]
        if not sources or not sources[0]["time"]:
            return False
        self._report_learning(sources[0])
        return not sources[0]["backlog"] and parse_time(sources[0]["time"]) > self._now - 3 * HOUR

    def _report_learning(self, source: dict[str, Any]) -> None:
        watched_count = source["coverage"].get("watched", 0)
        if watched_count and not self._is_watching:
            self._is_watching = True
            self._print_event(
                "LEARNED", f"Has enough data to watch {watched_count} channels.", "cyan"
            )
        if source["model"] == self._model:
            return
        duration = f"{(parse_time(source['model_data_end']) - _START) / HOUR:.0f} hours"
        if self._model is None:
            self._print_event(
                "TRAINED", f"The first model is in use, fitted on the first {duration}.", "cyan"
            )
        else:
            self._print_event(
                "SWAPPED", f"A model retrained on the first {duration} took over.", "cyan"
            )
            self._swapped_after_fault = self._fault_detected
        self._model = source["model"]

    def _report_episode(self, episode: dict[str, Any]) -> None:
        if episode["source"] != SOURCE:
            return
        detected = parse_time(episode["detected_at"])
        if episode["state"] == "opened":
            self._print_event(
                "ALARM", f"{episode['severity']}: {episode['summary']}", "red", detected
            )
        elif episode["state"] == "closed":
            reason = episode["close_reason"].replace("_", " ")
            self._print_event("CLOSED", f"{episode['channel']}: {reason}.", "green")
        if _FAULT.channel in episode["channels"] and _FAULT.start <= detected <= _FAULT.end:
            self._fault_detected = True

    def _print_event(
        self, event: str, text: str, colour: str | None = None, timestamp: int | None = None
    ) -> None:
        self._last_event_time = max(self._last_event_time, timestamp or self._now)
        day, time_of_day = divmod(self._last_event_time - _START, DAY)
        clock = f"day {day} {time_of_day // HOUR:02}:{time_of_day % HOUR // MINUTE:02}"
        click.echo(f"{clock}  {click.style(event.ljust(9), fg=colour, bold=True)}  {text}")
