"""Compares `evaluate` on five detectors with a `replay` for each, and counts the gridded samples.

python -m benchmarks.evaluation_reuse
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

from benchmarks.commands import run_midwatch, simulate_archive
from benchmarks.measure import report_measurement
from midwatch.backtest.archives import open_archive
from midwatch.backtest.plan import EvaluationPlan, PlanOptions
from midwatch.backtest.replay import ReplayJob, replay_source
from midwatch.engine.settings.schema import EngineSettings
from midwatch.engine.telemetry import grid

DETECTORS = ("novelty", "limits", "zscore", "isolation-forest", "cluster-lof")


def count_gridded_samples(jobs: list[ReplayJob]) -> int:
    """Count the samples that pass through the grid's kernel, for scoring and for training."""
    sample_count, fill_cells = 0, grid._fill_cells

    def count_samples(*arguments: Any) -> tuple[int, int, int, bool]:
        nonlocal sample_count
        result = fill_cells(*arguments)
        sample_count += result[0] - arguments[3]
        return result

    with patch.object(grid, "_fill_cells", count_samples):
        for job in jobs:
            replay_source(job, lambda fraction: None)
    return sample_count


def main() -> int:
    with TemporaryDirectory() as name:
        directory = Path(name)
        path, *labels = simulate_archive(directory, "--days", 45, "--channels", 10)
        plan = EvaluationPlan(archive := open_archive(str(path)), None, PlanOptions())
        [source], settings = plan.sources, [EngineSettings(detector=name) for name in DETECTORS]
        counts = {
            "five replays": [ReplayJob(archive, source.name, entry) for entry in settings],
            "evaluate": [plan.build_job(source, entry) for entry in settings],
        }
        for title, jobs in counts.items():  # This also compiles and caches.
            pass_count = count_gridded_samples(jobs) / source.sample_count
            report_measurement(f"{title}: gridded samples, with fits", pass_count, "x the archive")
        options = [f"--detector={name}" for name in DETECTORS]
        replay_seconds = sum(
            run_midwatch("replay", path, option, "--jobs", 1).cpu_seconds for option in options
        )
        evaluation = ("evaluate", path, *labels, *options, "--jobs", 1, "--threshold-replays", 0)
        evaluation_seconds = run_midwatch(*evaluation).cpu_seconds
    report_measurement("five replays", replay_seconds, "CPU s")
    report_measurement("evaluate", evaluation_seconds, "CPU s")
    ratio = replay_seconds / evaluation_seconds
    return int(not report_measurement("  times cheaper", ratio, at_least=1))


if __name__ == "__main__":
    sys.exit(main())
