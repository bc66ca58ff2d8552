"""The brokers that the conformance suite runs on. Every listener is on loopback."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

import psutil

from support.harness import Broker, Process, find_free_port, is_listening

TOOLS_DIRECTORY = Path(__file__).parents[1] / ".tools"


class NatsServer(Process):
    """NATS with its MQTT listener, which needs JetStream."""

    def __init__(self, directory):
        self.port = find_free_port()
        configuration = f"""
            server_name: test
            listen: "127.0.0.1:{find_free_port()}"
            jetstream {{ store_dir: "{directory}/nats" }}
            mqtt {{ listen: "127.0.0.1:{self.port}" }}
        """
        (directory / "nats.conf").write_text(configuration)
        program = shutil.which("nats-server", path=f"{os.environ['PATH']}:/usr/sbin")
        super().__init__([program, "-c", directory / "nats.conf"], directory / "nats.log")

    def is_ready(self):
        return is_listening(self.port)


class RabbitMqServer(Process):
    """One RabbitMQ node with the MQTT plugin, and an Erlang port mapper of its own."""

    def __init__(self, directory):
        self.port = find_free_port()
        prefix, mapper_port = TOOLS_DIRECTORY / "rabbitmq", find_free_port()
        (directory / "rabbitmq.conf").write_text(
            "listeners.tcp = none\n"
            "mqtt.sparkplug = true\n"
            "distribution.listener.interface = 127.0.0.1\n"
            f"mqtt.listeners.tcp.1 = 127.0.0.1:{self.port}\n"
        )
        (directory / "plugins").write_text("[rabbitmq_mqtt].\n")
        super().__init__([prefix / "bin/rabbitmq-server"], directory / "rabbitmq.log")
        self.environment = {
            "PATH": f"{prefix}/bin:{os.environ['PATH']}",
            "CONDA_PREFIX": str(prefix),
            "HOME": str(directory),
            "ERL_EPMD_PORT": str(mapper_port),
            "RABBITMQ_NODENAME": "test@localhost",
            "RABBITMQ_DIST_PORT": str(find_free_port()),
            "RABBITMQ_CONFIG_FILE": str(directory / "rabbitmq.conf"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(directory / "plugins"),
            "RABBITMQ_MNESIA_BASE": str(directory / "rabbitmq"),
            "RABBITMQ_LOG_BASE": str(directory),
            "RABBITMQ_LOGS": "-",
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": "+S 1 +sbwt none +sbwtdcpu none +sbwtdio none",
        }
        # Otherwise Erlang starts a mapper that listens on every interface and outlives the test.
        self._port_mapper = Process(
            [prefix / "bin/epmd", "-address", "127.0.0.1", "-port", str(mapper_port)],
            directory / "epmd.log",
        )
        self._port_mapper.is_ready = lambda: is_listening(mapper_port)

    def spawn_process(self):
        self._port_mapper.kill_process()
        self._port_mapper.start()
        super().spawn_process()

    def is_ready(self):
        return is_listening(self.port)

    def kill_process(self):
        """The start script runs the Erlang machine as a child, which must be killed too."""
        if self.process and self.process.poll() is None:
            for child in psutil.Process(self.process.pid).children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    child.kill()
        super().kill_process()
        self._port_mapper.kill_process()


def create_mosquitto(directory, program=None):
    broker = Broker(directory, persistent=True)
    broker.command[0] = program or broker.command[0]
    return broker


BROKER_FACTORIES = {
    "mosquitto": create_mosquitto,
    "mosquitto-2.0.20": lambda directory: create_mosquitto(
        directory, TOOLS_DIRECTORY / "mosquitto/sbin/mosquitto"
    ),
    "rabbitmq": RabbitMqServer,
    "nats": NatsServer,
}
