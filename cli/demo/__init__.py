"""`midwatch demo`: a broker, a simulated spacecraft and the real daemon, all on loopback."""

import os
import signal
import sys
from contextlib import suppress

import click

lazy from midwatch.cli.demo.processes import start_demo_processes
lazy from midwatch.cli.demo.scenario import Scenario


@click.command()
@click.option("--exit", "then_exit", is_flag=True, help="Exit after the scenario; 1 if it fails.")
@click.option("--browser/--no-browser", default=None, help="Open the operator page, or do not.")
@click.option(
    "--port", type=click.IntRange(0, 65535), default=0, help="The page's port; 0 for any."
)
@click.option("--embedded", is_flag=True, help="Use the embedded broker even if Mosquitto is here.")
def command(then_exit: bool, browser: bool | None, port: int, embedded: bool) -> None:
    """Watch Midwatch learn a simulated spacecraft, alarm on a fault, retrain and swap.

    It uses free ports and a temporary directory, and touches no other broker or daemon.
    """
    for signal_number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(signal_number, signal.default_int_handler)
    if browser is None:  # Without a display, a text browser would take over the terminal.
        has_display = sys.platform == "darwin" or {"DISPLAY", "WAYLAND_DISPLAY"} & os.environ.keys()
        browser = bool(has_display) and not then_exit

    click.echo("Starting a broker and the daemon...")
    with start_demo_processes(port, embedded) as processes:
        click.echo(
            f"Broker:        {processes.broker_name} on 127.0.0.1:{processes.settings.mqtt.port}"
        )
        click.echo(f"Operator page: {processes.client.get_sign_in_url()}")
        click.echo(f"Also try:      midwatch status --config {processes.config}\n")
        if browser:
            click.launch(processes.client.get_sign_in_url())
        scenario = Scenario(processes)
        scenario.run()
        if not then_exit:
            click.echo("The simulation continues more slowly, with more faults. Ctrl-C ends it.\n")
            with suppress(KeyboardInterrupt):
                scenario.run_remaining_mission()
