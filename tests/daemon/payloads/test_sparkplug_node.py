"""A live pysparkplug node on a real broker."""

import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

from support.brokers import TOOLS_DIRECTORY
from support.harness import Broker, Peer, wait_until
from support.service_driver import ServiceDriver

NODE_SCRIPT = Path(__file__).parents[3] / "support/peers/sparkplug_node.py"
SUBSCRIPTIONS = [{"topic": "spBv1.0/#", "format": "sparkplug"}]


@contextmanager
def run_node(port):
    command = [TOOLS_DIRECTORY / "sparkplug/bin/python", NODE_SCRIPT, str(port)]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1
    ) as node:
        try:
            yield node
        finally:
            node.kill()


def execute_command(node, command):
    node.stdin.write(f"{command}\n")
    assert node.stdout.readline() == f"{command}\n"


def test_births_deaths_and_an_outage(tmp_path):
    def wait_for_stale_channels(*names):
        def get_stale_names():
            channels = driver.get_channels("K7").values()
            return {channel.name for channel in channels if channel.coverage == "stale"}

        driver.run_until(lambda: get_stale_names() == set(names), f"stale channels {names}")

    with Broker(tmp_path) as broker, Peer(broker.port, "alerts/#", "spBv1.0/#") as peer:
        driver = ServiceDriver(tmp_path / "state", broker.port, subscriptions=SUBSCRIPTIONS)
        with driver:
            driver.wait_until_live()
            with run_node(broker.port) as node:
                driver.wait_for_value("K7", "bus/eps/volts", 28)
                assert driver.get_channels("K7")["bus/temp"].value == -5
                execute_command(node, "volts 19")
                (episode,) = driver.run_until(lambda: peer.get_payloads("alerts/episodes"))
                assert (episode["channel"], episode["value"]) == ("bus/eps/volts", 19)
                execute_command(node, "remove")
                wait_for_stale_channels("bus/eps/volts")
                execute_command(node, "disconnect")
                wait_for_stale_channels("bus/eps/volts", "bus/temp")
            with run_node(broker.port):
                wait_for_stale_channels()
            wait_for_stale_channels("bus/eps/volts", "bus/temp")  # Killed: the will is the NDEATH.

        with run_node(broker.port) as node:
            wait_until(lambda: sum("DBIRTH" in message.topic for message in peer.messages) == 3)
            with driver:  # The births were at QoS 0, so the broker did not queue them.
                driver.wait_until_live()
                execute_command(node, "volts 27")
                driver.wait_for_value("K7", "bus/eps/volts", 27)
                assert node.stdout.readline() == "Node Control/Rebirth=True\n"


def test_a_quiet_node_is_asked_for_its_values_after_an_outage(tmp_path):
    with Broker(tmp_path) as broker, Peer(broker.port, "spBv1.0/K7/NCMD/bus") as peer:
        driver = ServiceDriver(tmp_path / "state", broker.port, subscriptions=SUBSCRIPTIONS)
        with ExitStack() as stack:
            with driver:
                driver.wait_until_live()
                node = stack.enter_context(run_node(broker.port))
                driver.wait_for_value("K7", "bus/eps/volts", 28)
            assert not peer.messages
            with driver:
                driver.run_until(lambda: peer.messages, "a rebirth request")
            assert node.stdout.readline() == "Node Control/Rebirth=True\n"
