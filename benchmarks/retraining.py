"""Times a complete retraining on a month of 76 channels at 30 s, from samples to bundle bytes.

Each detector runs in a new process, whose imports are timed and whose memory includes the month's
samples. Scoring with the resulting model is then timed, for single rows and for a block.
"""

import sys

from threadpoolctl import threadpool_limits

from benchmarks.measure import report_measurement, time_call
from benchmarks.month import run_isolated, simulate_month
from midwatch.backtest.simulator.mission import Mission
from midwatch.backtest.simulator.simulation import Simulation
from midwatch.detectors.protocol import Arrays
from midwatch.detectors.registry import get_detector
from midwatch.engine.models.bundle import Bundle
from midwatch.engine.models.training import fit_bundle
from midwatch.engine.settings.schema import EngineSettings
from midwatch.engine.source import Source
from midwatch.engine.storage.memory_history import MemoryHistory
from midwatch.engine.times import SECOND

CHANNEL_COUNT, STEP_SECONDS = 76, 30
SINGLE_ROW_COUNT, BLOCK_ROW_COUNT = 1000, 10_000


def time_retraining(name: str) -> tuple[float, bytes]:
    settings = EngineSettings.model_validate({"detector": name, "training": {"first_after": "30d"}})
    history = MemoryHistory()
    source = Source("craft", settings, history)
    mission = Mission(
        channels=CHANNEL_COUNT, days=31, step=STEP_SECONDS * SECOND, faults_per_month=0
    )
    for block in Simulation(mission).generate_blocks():
        source.feed_samples(block)
        if request := source.pending_fit:
            break
    assert request, "the source requested no fit within 31 days"

    def fit() -> bytes:
        bundle = fit_bundle(request, history)
        assert isinstance(bundle, Bundle), bundle
        return bundle.to_bytes()

    run = time_call(fit)
    return run.cpu_seconds, run.result


def time_scoring(name: str, bundle_bytes: bytes) -> None:
    rows, layout = simulate_month(CHANNEL_COUNT, STEP_SECONDS, month=1)
    (group,) = Bundle.from_bytes(bundle_bytes).fitted_groups
    model = get_detector(name).load(group.arrays, layout, get_detector(name).OPTIONS())
    state: Arrays = {}
    model.score(rows[:100], state)
    single_rows = time_call(
        lambda: [
            model.score(rows[index : index + 1], state)
            for index in range(100, 100 + SINGLE_ROW_COUNT)
        ]
    )
    block_run = time_call(lambda: model.score(rows[:BLOCK_ROW_COUNT], {}))
    report_measurement(
        f"{name}, scoring a row alone", 1e6 * single_rows.cpu_seconds / SINGLE_ROW_COUNT, "CPU us"
    )
    report_measurement(
        f"{name}, scoring a row in a block", 1e6 * block_run.cpu_seconds / BLOCK_ROW_COUNT, "CPU us"
    )


def main() -> bool:
    targets_met = []
    for name in ("lstm-autoencoder", "cluster-lof"):
        (seconds, bundle_bytes), megabytes = run_isolated(time_retraining, name)
        targets_met += [
            report_measurement(f"{name}, a month retrained", seconds, "CPU s", at_most=180),
            report_measurement(f"{name}, peak memory", megabytes, "MB", at_most=2000),
            report_measurement(f"{name}, bundle", len(bundle_bytes) / 1e6, "MB"),
        ]
        with threadpool_limits(1):
            time_scoring(name, bundle_bytes)
    return all(targets_met)


if __name__ == "__main__":
    sys.exit(not main())
