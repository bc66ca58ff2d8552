"""Timing and reporting functions shared by all benchmarks."""

import resource
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

PUBLIC_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


@dataclass(frozen=True)
class Timing[ResultT]:
    cpu_seconds: float  # Of this process and of the child processes that it waited for.
    wall_seconds: float
    result: ResultT


def get_cpu_seconds() -> float:
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def get_peak_megabytes() -> float:
    """Return the peak resident set size of this process or of any child that it waited for."""
    targets = (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)
    return max(resource.getrusage(target).ru_maxrss for target in targets) * 1024 / 1e6


def time_call[ResultT](function: Callable[[], ResultT], repeats: int = 1) -> Timing[ResultT]:
    """Call `function` `repeats` times, and return the run with the lowest CPU time."""
    runs = []
    for _ in range(repeats):
        cpu_start, wall_start = get_cpu_seconds(), time.perf_counter()
        result = function()
        runs.append(Timing(get_cpu_seconds() - cpu_start, time.perf_counter() - wall_start, result))
    return min(runs, key=lambda run: run.cpu_seconds)


def report_measurement(
    name: str,
    value: float,
    unit: str = "",
    *,
    at_least: float | None = None,
    at_most: float | None = None,
) -> bool:
    """Print `value` with its target, if any. Return True if the target is met or there is none."""
    met = (at_least is None or value >= at_least) and (at_most is None or value <= at_most)
    bounds = {"at least": at_least, "at most": at_most}
    target = ", ".join(
        f"{label} {bound:,g}" for label, bound in bounds.items() if bound is not None
    )
    formatted = f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"
    verdict = f"  ({target}: {'met' if met else 'MISSED'})" if target else ""
    print(f"{name:<64} {formatted:>12} {unit}{verdict}", flush=True)
    return met
