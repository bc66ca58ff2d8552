"""Compares `midwatch replay --detector novelty` with river's Gaussian scorer, on real telemetry.

python -m benchmarks.novelty_speed [DATA_SET ...]

Midwatch's time covers the entire command: start-up, reading Parquet, gridding, scoring, thresholds,
episodes and advisories. River's covers only a loop with one scorer per channel, over the same
values in memory. The loop runs on alternate channels before and after the command, so that a
change in the machine's speed affects both sides.
"""

import sys
from collections.abc import Sequence
from functools import partial

import pyarrow.parquet as pq
from river import anomaly

from benchmarks.commands import run_midwatch
from benchmarks.measure import PUBLIC_DATA, report_measurement, time_call
from midwatch.detectors.protocol import Floats

DATA_SETS = ("nab", "lasp_faults", "smap_msl", "wells_3w", "asd", "metropt", "esa_train")


def read_channels(data_set: str) -> list[Floats]:
    """Return each channel's values, in the order of the file."""
    keys = ["source", "channel"]
    path = PUBLIC_DATA / data_set / "telemetry.parquet"
    table = pq.read_table(path, columns=[*keys, "value"], read_dictionary=keys)
    groups = table.unify_dictionaries().group_by(keys, use_threads=False)
    return [row.values.to_numpy() for row in groups.aggregate([("value", "list")])["value_list"]]


def score_channel(values: list[float]) -> None:
    scorer = anomaly.GaussianScorer()
    for value in values:
        scorer.score_one(None, value)
        scorer.learn_one(None, value)


def measure_river_seconds(channels: Sequence[Floats]) -> float:
    lists = (channel.tolist() for channel in channels)
    return sum(time_call(partial(score_channel, values)).cpu_seconds for values in lists)


def measure_replay_seconds(data_set: str) -> float:
    archive = PUBLIC_DATA / data_set / "telemetry.parquet"
    return run_midwatch("replay", archive, "--detector", "novelty").cpu_seconds


def main(data_sets: Sequence[str]) -> None:
    if not PUBLIC_DATA.is_dir():
        print(f"skipped: the public data sets are not at {PUBLIC_DATA}")
        return
    measure_replay_seconds("lasp_faults")  # Fills Numba's cache.
    for data_set in data_sets:
        channels = read_channels(data_set)
        river_seconds = measure_river_seconds(channels[::2])
        replay_seconds = measure_replay_seconds(data_set)
        river_seconds += measure_river_seconds(channels[1::2])
        sample_count = sum(map(len, channels))
        report_measurement(f"{data_set}, {sample_count:,} samples", replay_seconds, "CPU s")
        report_measurement("  river's loop", river_seconds, "CPU s")
        report_measurement(
            "  speed relative to it", river_seconds / replay_seconds, "x", at_least=1
        )


if __name__ == "__main__":
    main(sys.argv[1:] or DATA_SETS)
