"""Compares the threshold sweep over one replay's scores with a replay for each threshold.

`evaluate` and `tune` both use the sweep. The peer replays every power of two in one command,
so it also pays for start-up and for reading the archive only once. Those are half of the sweep's
command, so the sweep is also timed without them.

python -m benchmarks.threshold_reuse
"""

import json
import math
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.commands import run_midwatch, simulate_archive
from benchmarks.measure import report_measurement, time_call
from midwatch.backtest.archives import open_archive
from midwatch.backtest.evaluation import replay_and_sweep
from midwatch.backtest.replay import ReplayJob, replay_source
from midwatch.backtest.sweep import THRESHOLD_SCALES
from midwatch.engine.settings.schema import EngineSettings

DETECTOR = "novelty"


def report_marginal_cost(path: Path) -> None:
    archive = open_archive(path)
    job = ReplayJob(archive, archive.sources[0], EngineSettings(detector=DETECTOR))
    replay_seconds = time_call(lambda: replay_source(job, lambda fraction: None), 3).cpu_seconds
    total_seconds = time_call(lambda: replay_and_sweep(job, lambda fraction: None), 2).cpu_seconds
    threshold_seconds = (total_seconds - replay_seconds) / (len(THRESHOLD_SCALES) - 1)
    report_measurement("the replay alone, in this process", replay_seconds, "CPU s")
    report_measurement("the replay and its sweep", total_seconds, "CPU s")
    report_measurement(
        "  times cheaper for each added threshold", replay_seconds / threshold_seconds
    )


def main() -> None:
    scales = [scale for scale in THRESHOLD_SCALES if math.log2(scale).is_integer()]
    with TemporaryDirectory() as name:
        directory = Path(name)
        archive = simulate_archive(
            directory, "--days", 120, "--channels", 20, "--faults-per-month", 6
        )

        def time_evaluation(specs: list[str], *options: object) -> float:
            rows = (f"--detector={spec}" for spec in specs)
            common = ("--no-baseline", "--jobs", 1, "--threshold-replays", 0)
            return run_midwatch("evaluate", *archive, *rows, *common, *options).cpu_seconds

        specs = [f"{DETECTOR}:threshold.scale={scale}" for scale in scales]
        output = ("--json", directory / "out.json")
        time_evaluation(specs, *output)  # Also compiles and caches.
        rows = json.loads((directory / "out.json").read_text())["rows"]
        peer_seconds = time_evaluation(specs)  # Without an output file, no row is swept.
        sweep_seconds = time_evaluation([DETECTOR], *output)
        [sweep_row] = json.loads((directory / "out.json").read_text())["rows"]
        report_marginal_cost(Path(str(archive[0])))
    report_measurement(f"one replay, {len(THRESHOLD_SCALES)} thresholds", sweep_seconds, "CPU s")
    report_measurement(f"a replay for each of {len(scales)} thresholds", peer_seconds, "CPU s")
    report_measurement(
        "  times cheaper for each threshold",
        peer_seconds / len(scales) / (sweep_seconds / len(THRESHOLD_SCALES)),
    )
    replays = {scale: row["figures"] for scale, row in zip(scales, rows, strict=True)}
    for estimate in (point for point in sweep_row["sweep"] if point["scale"] in replays):
        estimated, replayed = (
            f"{metrics['caught']} caught, {metrics['false']} false, F0.5 {metrics['f05']:.2f}"
            for metrics in (estimate, replays[estimate["scale"]])
        )
        print(f"  x{estimate['scale']:<7g} estimated {estimated}; replayed {replayed}")


if __name__ == "__main__":
    main()
