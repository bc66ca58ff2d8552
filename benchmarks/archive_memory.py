"""Peak memory of `midwatch convert` on archives whose rows are in random order."""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.commands import run_midwatch
from benchmarks.measure import get_peak_megabytes, report_measurement

_ROW_GROUP_SIZE = 250_000


def write_shuffled_archive(path: Path, sample_count: int) -> None:
    generator = np.random.default_rng(0)
    names = pa.array([f"channel_{number}" for number in range(76)])
    schema = pa.schema({"time": pa.timestamp("s"), "channel": pa.string(), "value": pa.float64()})
    with pq.ParquetWriter(path, schema, use_dictionary=["channel"]) as writer:
        for _ in range(sample_count // _ROW_GROUP_SIZE):
            time = 946_684_800 + 30 * generator.integers(0, sample_count // 76, _ROW_GROUP_SIZE)
            columns = [
                time,
                names.take(generator.integers(0, 76, _ROW_GROUP_SIZE)),
                generator.random(_ROW_GROUP_SIZE),
            ]
            writer.write_table(pa.table(columns, schema=schema))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=50_000_000)
    max_sample_count = parser.parse_args().samples
    for sample_count in (max_sample_count // 10, max_sample_count):
        with TemporaryDirectory() as directory:
            write_shuffled_archive(archive := Path(directory, "in.parquet"), sample_count)
            timing = run_midwatch("convert", archive, Path(directory, "out.parquet"))
        report_measurement(
            f"{sample_count:,} shuffled samples",
            sample_count / timing.cpu_seconds / 1e6,
            "million per CPU second",
        )
        report_measurement("  peak memory", get_peak_megabytes(), "MB", at_most=1000)


if __name__ == "__main__":
    main()
