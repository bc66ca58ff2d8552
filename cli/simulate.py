"""`midwatch simulate`."""

from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

import click

from midwatch.cli.progress import progress_bar
from midwatch.engine.errors import InputError
from midwatch.engine.times import parse_duration, to_nanoseconds
lazy from midwatch.backtest.simulator import FAULT_KINDS, Mission, Simulation
lazy from midwatch.backtest.simulator.export import FILE_NAMES, write_data_set


@click.command(context_settings={"show_default": True})
@click.argument("directory", type=click.Path(file_okay=False, path_type=Path))
@click.option("--days", default=60.0, help="The length of the mission.")
@click.option("--channels", default=10, help="For each source, from 10 to 10,000.")
@click.option("--sources", default=1, type=click.IntRange(1, 256), help="How many spacecraft.")
@click.option("--step", default="1m", type=parse_duration, metavar="DURATION", help="Of samples.")
@click.option("--start", default="2020-01-01", type=click.DateTime(), metavar="DATE", help="UTC.")
@click.option("--seed", default=0, help="The same seed gives the same archive.")
@click.option("--passes", is_flag=True, help="Send only in ground station passes.")
@click.option("--faults-per-month", default=2.0, help="From 0 to 30.")
@click.option("--fault", "kinds", multiple=True, metavar="KIND", help="Only these; may repeat.")
@click.option("--clean-days", default=7.0, help="Days before the first fault may start.")
@click.option("--manoeuvres-per-month", default=0.0, help="Planned, and labelled as rare events.")
@click.option("--force", is_flag=True, help="Replace a set that is already in DIRECTORY.")
def command(
    directory: Path,
    sources: int,
    start: datetime,
    kinds: tuple[Any, ...],
    force: bool,
    **options: Any,
) -> None:
    """Write simulated telemetry and its labels into DIRECTORY, for replay, evaluate or play."""
    mission = Mission(start=to_nanoseconds(start), fault_kinds=kinds or FAULT_KINDS, **options)
    if not force and (existing := [name for name in FILE_NAMES if (directory / name).exists()]):
        raise InputError(f"{directory / existing[0]} is already there; --force replaces it")
    simulations = {
        f"sim-{index + 1}": Simulation(replace(mission, seed=(mission.seed + index) % 2**32))
        for index in range(sources)
    }
    directory.mkdir(parents=True, exist_ok=True)
    with progress_bar("Simulating") as set_progress:
        sample_count = write_data_set(simulations, directory, set_progress)
    fault_count = sum(len(simulation.faults) for simulation in simulations.values())
    click.echo(f"Wrote {sample_count:,} samples and {fault_count:,} labelled faults to {directory}")
