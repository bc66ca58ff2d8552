"""Starts, monitors and stops the demo's broker and daemon."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import click
import yaml
from paho.mqtt.client import Client as MqttClient

from midwatch.backtest.simulator.spacecraft import SENSORS
from midwatch.cli.client import Client, find_daemon
from midwatch.cli.demo import leak
from midwatch.cli.progress import COMPILATION_NOTE, print_progress_lines
from midwatch.daemon.mqtt.connection import connect
from midwatch.daemon.runtime.status import COMPILATION_PROBLEM
from midwatch.daemon.settings.schema import load_settings
from midwatch.daemon.web.discovery import read_address_file
from midwatch.engine.errors import InputError

_TIMEOUT_SECONDS = 600  # A first run compiles the detectors, perhaps on a slow machine.


class DemoProcesses:
    client: Client
    mqtt: MqttClient

    def __init__(self, cleanup: ExitStack, http_port: int, embedded: bool) -> None:
        self._cleanup = cleanup
        self._children: dict[str, subprocess.Popen[bytes]] = {}
        directory = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="midwatch-demo-"))
        self._directory = Path(directory)
        # Distributions install Mosquitto in sbin, which is not on an ordinary user's PATH.
        search_path = os.pathsep.join([*os.get_exec_path(), "/usr/sbin", "/usr/local/sbin"])
        self._mosquitto = None if embedded else shutil.which("mosquitto", path=search_path)
        self.broker_name = "Mosquitto" if self._mosquitto else "amqtt (embedded)"
        self.config = self._directory / "midwatch.yaml"
        mqtt = {"port": _find_free_port(), "protocol": "auto" if self._mosquitto else "3.1.1"}
        document = {"state_dir": "state", "mqtt": mqtt, "http": {"port": http_port}}
        units = {sensor.name: {"unit": sensor.unit} for sensor in SENSORS if sensor.unit}
        sources = {leak.SOURCE: {"channels": leak.CHANNELS}}
        self.config.write_text(yaml.safe_dump(document | {"channels": units, "sources": sources}))
        self.settings = load_settings(self.config)

    def start_broker(self) -> None:
        port = self.settings.mqtt.port
        if self._mosquitto:
            lines = [f"listener {port} 127.0.0.1", "allow_anonymous true", "max_queued_messages 0"]
            (self._directory / "mosquitto.conf").write_text("\n".join(lines) + "\n")
            self._start_process("broker", self._mosquitto, "-c", "mosquitto.conf")
        else:
            module = "midwatch.cli.demo.embedded_broker"
            self._start_process("broker", sys.executable, "-m", module, str(port))
        self.wait_until("the broker to listen", lambda: _is_listening(port))
        self.mqtt = connect(self.settings.mqtt, "demo")
        self.mqtt.loop_start()
        self._cleanup.callback(self.mqtt.disconnect)

    def start_daemon(self) -> None:
        arguments = ["-m", "midwatch.cli", "run", "--config", str(self.config)]
        self._start_process("daemon", sys.executable, *arguments)
        self.wait_until("the daemon to start", lambda: read_address_file(self.settings.state_dir))
        self.client = find_daemon(self.config, None, None)
        self.wait_until("the daemon to subscribe", lambda: self.client.get("status")["healthy"])
        if self._is_compiling():
            click.echo(COMPILATION_NOTE, err=True)
            self.wait_until("the compilation", lambda: not self._is_compiling())

    def wait_until(self, description: str, condition: Callable[[], object]) -> None:
        with print_progress_lines(lambda: f"Still waiting for {description}"):
            self._poll_condition(description, condition)

    def _is_compiling(self) -> bool:
        problems = self.client.get("status")["problems"]
        return any(problem["text"] == COMPILATION_PROBLEM for problem in problems)

    def _poll_condition(self, description: str, condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while True:
            for name, child in self._children.items():
                if child.poll() is not None:
                    raise self.create_error(
                        f"the {name} exited with status {child.returncode}", name
                    )
            if condition():
                return
            if time.monotonic() > deadline:
                raise self.create_error(
                    f"timed out after {_TIMEOUT_SECONDS} s waiting for {description}",
                    list(self._children)[-1],
                )
            time.sleep(0.1)

    def create_error(self, reason: str, name: str = "daemon") -> InputError:
        tail = (self._directory / f"{name}.log").read_text(errors="replace")[-3000:]
        return InputError(f"{reason}. The {name}'s log ends:\n{tail}")

    def _start_process(self, name: str, *command: str) -> None:
        with (self._directory / f"{name}.log").open("wb") as log:
            child = subprocess.Popen(command, cwd=self._directory, stdout=log, stderr=log)
        self._children[name] = child
        self._cleanup.callback(_stop_process, child)


@contextmanager
def start_demo_processes(http_port: int, embedded: bool) -> Iterator[DemoProcesses]:
    with ExitStack() as cleanup:
        processes = DemoProcesses(cleanup, http_port, embedded)
        processes.start_broker()
        processes.start_daemon()
        yield processes


def _stop_process(child: subprocess.Popen[bytes]) -> None:
    child.terminate()
    try:
        child.wait(10)
    except subprocess.TimeoutExpired:
        child.kill()
        child.wait()


def _find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
