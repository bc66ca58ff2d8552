"""Writes simulations as a labelled data set: telemetry.parquet, labels.csv and scored.csv."""

import csv
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import pyarrow.parquet as pq

from midwatch.backtest.simulator.simulation import Simulation
from midwatch.backtest.simulator.spacecraft import MANOEUVRE_CHANNELS
from midwatch.engine.storage.arrow import PARQUET_OPTIONS, SCHEMA, to_arrow
from midwatch.engine.times import DAY, format_time

FILE_NAMES = TELEMETRY_FILE, LABELS_FILE, SCORED_FILE = (
    "telemetry.parquet",
    "labels.csv",
    "scored.csv",
)


def write_data_set(
    simulations: Mapping[str, Simulation],
    output_directory: Path,
    on_progress: Callable[[float], None],
) -> int:
    """Write the data set and return its sample count. The telemetry file is replaced atomically."""
    sample_count = 0
    temporary_path = output_directory / f".{TELEMETRY_FILE}"
    try:
        with pq.ParquetWriter(temporary_path, SCHEMA, **PARQUET_OPTIONS) as writer:
            for index, (source, simulation) in enumerate(simulations.items()):
                mission = simulation.mission
                for block in simulation.generate_blocks():
                    writer.write_table(to_arrow(source, block))
                    sample_count += len(block)
                    fraction = (int(block.time[-1]) - mission.start) / (mission.days * DAY)
                    on_progress((index + fraction) / len(simulations))
        temporary_path.replace(output_directory / TELEMETRY_FILE)
    finally:
        temporary_path.unlink(missing_ok=True)
    headers = ["source", "id", "channel", "start", "end", "category", "fault"]
    _write_csv(output_directory / LABELS_FILE, headers, _generate_label_rows(simulations))
    _write_csv(
        output_directory / SCORED_FILE,
        ["source", "start", "end"],
        _generate_scored_rows(simulations),
    )
    return sample_count


def _generate_label_rows(simulations: Mapping[str, Simulation]) -> Iterator[list[str]]:
    for source, simulation in simulations.items():
        for number, fault in enumerate(simulation.faults, 1):
            times = map(format_time, (fault.start, fault.end))
            yield [source, f"fault-{number}", fault.channel, *times, "anomaly", fault.kind]
        for number, interval in enumerate(simulation.manoeuvres, 1):
            for channel in MANOEUVRE_CHANNELS:
                times = map(format_time, interval)
                yield [source, f"manoeuvre-{number}", channel, *times, "rare event", ""]


def _generate_scored_rows(simulations: Mapping[str, Simulation]) -> Iterator[list[str]]:
    """Yield each source's scored window. It excludes the clean days, unless all days are clean."""
    for source, simulation in simulations.items():
        mission = simulation.mission
        start = mission.start + round(mission.clean_days * DAY)
        interval = (start if start < mission.end else mission.start, mission.end)
        yield [source, *map(format_time, interval)]


def _write_csv(path: Path, headers: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    with path.open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([headers, *rows])
