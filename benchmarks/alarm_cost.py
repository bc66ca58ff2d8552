"""CPU time of the engine while in alarm, as a multiple of its time on quiet telemetry.

Each detector is fitted once. Every scenario then continues from a snapshot of that state. They take
turns, and the fastest turn of each counts. The first `ONSET_ROWS` are not timed: their cost is that
of opening episodes, which `episode_storm` measures.

python -m benchmarks.alarm_cost [DETECTOR...]     (`configured-limits` is the limit check)
"""

import sys
from collections.abc import Callable, Iterator
from itertools import batched
from typing import Any, NamedTuple

import numpy as np

from benchmarks.measure import report_measurement, time_call
from midwatch.detectors.protocol import Floats
from midwatch.detectors.registry import DETECTOR_NAMES
from midwatch.engine.models.bundle import Bundle
from midwatch.engine.models.schedule import ReplayOptions
from midwatch.engine.models.training import fit_bundle
from midwatch.engine.settings.schema import EngineSettings
from midwatch.engine.source import Source
from midwatch.engine.storage.memory_history import MemoryHistory
from midwatch.engine.telemetry.samples import Samples
from midwatch.engine.times import SECOND

MAX_RATIO = 2
LIMIT_CHECK = "configured-limits"
STEP, START = 10 * SECOND, 1_900_000_800 * SECOND
CHANNEL_COUNT, TRAINING_ROWS, ONSET_ROWS, TURN_COUNT = 50, 3000, 1000, 4
NAMES = [f"channel_{index}" for index in range(CHANNEL_COUNT)]
# The rows in each call of the engine, and the calls in each turn.
MODES = {"replay": (1500, 1), "live": (1, 30)}
# Shorter training, which does not change the cost of scoring.
DETECTOR_OPTIONS = {"lstm-autoencoder": {"epochs": 1}, "telemanom": {"updates": 2}}


class Scenario(NamedTuple):
    channel_count: int = 0  # That have the fault.
    create_fault: Callable[[int], Floats] = np.zeros
    # A detector that adapts soon stops alarming, unless its threshold is far too low.
    threshold_scale: float = 1.0


def create_step(row_count: int) -> Floats:
    return np.full(row_count, 10.0)


def create_chatter(row_count: int) -> Floats:
    return 10.0 * (np.arange(row_count) % 2)


def create_ramp(row_count: int) -> Floats:
    return 10 + np.arange(row_count) / 100


QUIET = Scenario()
SCENARIOS = {
    "one channel steady": Scenario(1, create_step),
    "one channel chattering": Scenario(1, create_chatter),
    "all steady": Scenario(CHANNEL_COUNT, create_step),
    "all chattering": Scenario(CHANNEL_COUNT, create_chatter),
    "all ramping": Scenario(CHANNEL_COUNT, create_ramp),
    "all over a low threshold": Scenario(CHANNEL_COUNT, create_step, 1e-3),
}


def create_samples(first_row: int, row_count: int, scenario: Scenario) -> Samples:
    rows = np.arange(first_row, first_row + row_count)
    values = 28 + 0.5 * np.sin(2 * np.pi * rows[:, None] / 540 + np.arange(CHANNEL_COUNT))
    values += np.random.default_rng(first_row).normal(0, 0.02, values.shape)
    values[:, : scenario.channel_count] += scenario.create_fault(row_count)[:, None]
    return Samples.from_table(NAMES, START + rows * STEP, values)


class FittedSource:
    def __init__(self, detector: str) -> None:
        self._settings: dict[str, Any] = {"detector": detector, "detectors": DETECTOR_OPTIONS}
        if detector == LIMIT_CHECK:
            # No detector scores an excluded channel, so its cost does not dilute the check's.
            channel = {"limits": {"low": 24, "high": 32}, "role": "excluded"}
            self._settings = {"detector": "limits", "channels": {"*": channel}}
        self._options = ReplayOptions(split_time=START + (TRAINING_ROWS - 1) * STEP)
        self._bundles: dict[str, Bundle] = {}
        history = MemoryHistory()
        source = Source("craft", EngineSettings(**self._settings), history, self._options)
        source.feed_samples(create_samples(0, TRAINING_ROWS, QUIET))
        if request := source.pending_fit:
            source.deliver_fit_result(bundle := fit_bundle(request, history))
            assert isinstance(bundle, Bundle), bundle
            self._bundles[request.model_id] = bundle
        self._snapshot = source.to_snapshot()

    def start_scenario(self, scenario: Scenario, mode: str) -> tuple[Source, Iterator[float]]:
        """Return a source, and an iterator that runs a turn and yields CPU seconds a sample."""
        settings = EngineSettings(**self._settings, threshold={"scale": scenario.threshold_scale})
        source = Source.from_snapshot(
            self._snapshot, settings, MemoryHistory(), self._bundles.__getitem__, self._options
        )
        block_rows, call_count = MODES[mode]
        row_count = ONSET_ROWS + block_rows * call_count * TURN_COUNT
        samples = create_samples(TRAINING_ROWS, row_count, scenario)
        onset_size, block_size = ONSET_ROWS * CHANNEL_COUNT, block_rows * CHANNEL_COUNT
        source.feed_samples(samples[:onset_size])

        def time_turn(starts: tuple[int, ...]) -> float:
            def feed_blocks() -> None:
                for start in starts:
                    source.feed_samples(samples[start : start + block_size])
                    source.drain()

            return time_call(feed_blocks).cpu_seconds / (call_count * block_size)

        starts = range(onset_size, len(samples), block_size)
        return source, map(time_turn, batched(starts, call_count, strict=True))


def compare_scenarios(detector: str) -> bool:
    fitted, results = FittedSource(detector), []
    scenarios = {"quiet": QUIET} | {
        name: scenario
        for name, scenario in SCENARIOS.items()
        if detector != LIMIT_CHECK or scenario.threshold_scale == 1
    }
    for mode in MODES:
        runs = [fitted.start_scenario(scenario, mode) for scenario in scenarios.values()]
        seconds = np.min(list(zip(*(turns for _, turns in runs), strict=True)), axis=0)
        report_measurement(f"{detector}, {mode}", seconds[0] * 1e9, "ns a quiet sample")
        for name, (source, _), ratio in zip(scenarios, runs, seconds / seconds[0], strict=True):
            episodes = source.list_open_episodes()
            channel_count = len({channel for episode in episodes for channel in episode.channels})
            title = f"  {name}, ending with {channel_count} in an open episode"
            max_ratio = None if name == "quiet" else MAX_RATIO
            results.append(report_measurement(title, ratio, "x", at_most=max_ratio))
    return all(results)


def main(detectors: list[str]) -> int:
    results = [compare_scenarios(name) for name in detectors or (LIMIT_CHECK, *DETECTOR_NAMES)]
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
