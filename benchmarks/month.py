"""Helpers for the retraining benchmarks: a simulated month, and isolation in a new process."""

from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

import numpy as np

from midwatch.backtest.simulator.mission import Mission
from midwatch.backtest.simulator.simulation import Simulation
from midwatch.detectors.protocol import Layout, Rows
from midwatch.engine.times import SECOND


class GriddedMonth(NamedTuple):
    rows: Rows
    layout: Layout


class IsolatedRun[ResultT](NamedTuple):
    result: ResultT
    peak_megabytes: float


def simulate_month(channel_count: int, step_seconds: int, month: int = 0) -> GriddedMonth:
    """Return the month with index `month` of one fault-free spacecraft, as grid rows."""
    mission = Mission(
        channels=channel_count,
        days=30 * (month + 1),
        step=step_seconds * SECOND,
        faults_per_month=0,
    )
    simulation, row_count = Simulation(mission), mission.row_count // (month + 1)
    values, offset = np.empty((row_count, channel_count)), 0
    for table in simulation.generate_tables():
        values[(offset + np.arange(len(table.time))) % row_count] = table.values
        offset += len(table.time)
    time = mission.start + mission.step * (month * row_count + np.arange(row_count))
    kinds = simulation.is_categorical.astype(np.int8)
    rows = Rows(time, values, np.ones(values.shape, bool), np.zeros(row_count, bool))
    return GriddedMonth(rows, Layout(mission.step, kinds, np.ones(channel_count, bool)))


def run_isolated[ResultT](
    function: Callable[..., ResultT], *arguments: object
) -> IsolatedRun[ResultT]:
    """Call `function` in a new process, and return its result and that process's peak memory."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        result = pool.submit(function, *arguments).result()
        return IsolatedRun(result, pool.submit(get_own_peak_megabytes).result())


def get_own_peak_megabytes() -> float:
    # Unlike getrusage, VmHWM excludes the parent's memory at the time that it spawned the process.
    status = Path("/proc/self/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e6
