"""Times each archive reader on a small and a large input, relative to pandas and long Parquet.

Midwatch is timed from opening to the last block, which includes validation and sorting. The pandas
baseline loads the same file into a long frame with parsed timestamps, sorted by time.
"""

import argparse
import gzip
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

from benchmarks.measure import report_measurement, time_call
from midwatch.backtest.archives import open_archive
from midwatch.backtest.archives.conversion import write_parquet

CHANNEL_COUNT = 20
MAX_EXCEL_SAMPLES = 200_000  # Writing more takes openpyxl minutes.
BaselineReader = Callable[[], pd.DataFrame]


def count_archive_samples(path: Path) -> int:
    archive = open_archive(path)
    return sum(len(block) for source in archive.sources for block in archive.read_blocks(source))


def sort_by_time(frame: pd.DataFrame, time_format: str = "ISO8601") -> pd.DataFrame:
    frame["time"] = pd.to_datetime(frame["time"], format=time_format, utc=True)
    return frame.sort_values("time", kind="stable")


def stack_wide_frame(frame: pd.DataFrame, time_format: str = "ISO8601") -> pd.DataFrame:
    return sort_by_time(frame, time_format).set_index("time").stack().reset_index()


def read_dashboard_exports(directory: Path) -> pd.DataFrame:
    frames = []
    for path in directory.iterdir():
        frame = pd.read_csv(path).assign(channel=path.stem)
        parts = frame["value"].str.extract(r"(\S+) (.*)")
        frames.append(frame.assign(value=parts[0].astype(float), unit=parts[1]))
    return sort_by_time(pd.concat(frames))


def read_esa_pickles(directory: Path) -> pd.DataFrame:
    series = {path.stem: pd.read_pickle(path).iloc[:, 0] for path in directory.glob("channels/*")}
    return sort_by_time(pd.concat(series, names=["channel"]).rename("value").reset_index())


def read_smap_arrays(directory: Path) -> pd.DataFrame:
    frames = []
    for path in directory.glob("test/*"):
        rows = np.concatenate([np.load(directory / "train" / path.name), np.load(path)])
        time = pd.date_range("2020", periods=len(rows), freq="min")
        frames.append(pd.DataFrame({"source": path.stem, "time": time, "value": rows[:, 0]}))
    return pd.concat(frames)


def write_cases(directory: Path, sample_count: int) -> dict[str, tuple[Path, BaselineReader]]:
    """Write the same telemetry in every layout. Return each layout's path and baseline reader."""
    rows = sample_count // CHANNEL_COUNT
    time = pd.date_range("2030-01-13", periods=rows, freq="30s", name="time")
    random_walk = (
        np.random.default_rng(0).normal(size=(rows, CHANNEL_COUNT)).cumsum(axis=0).round(2)
    )
    wide = pd.DataFrame(random_walk, time, [f"channel_{number}" for number in range(CHANNEL_COUNT)])
    long = wide.rename_axis(columns="channel").stack().rename("value").reset_index()
    long.insert(0, "source", "K7")
    path_to = directory.joinpath
    long.to_parquet(path_to("long.parquet"))
    long.sample(frac=1, random_state=0).to_parquet(path_to("shuffled.parquet"), index=False)
    long.to_csv(path_to("long.csv"), index=False)
    path_to("long.csv.gz").write_bytes(gzip.compress(path_to("long.csv").read_bytes(), 1))
    wide.to_parquet(path_to("wide.parquet"))
    wide.to_csv(path_to("wide.csv"))
    wide.to_csv(
        path_to("local.csv"), sep=";", decimal=",", date_format=(day_first := "%d.%m.%Y %X")
    )
    wide[: MAX_EXCEL_SAMPLES // CHANNEL_COUNT].to_excel(path_to("wide.xlsx"))
    write_parquet(
        open_archive(path_to("long.parquet")), path_to("history.parquet"), lambda fraction: None
    )
    for name in ("exports", "esa/channels", "smap/train", "smap/test"):
        path_to(name).mkdir(parents=True)
    pd.DataFrame({"Channel": wide.columns, "Target": "YES"}).to_csv(path_to("esa/channels.csv"))
    for name, column in wide.items():
        (column.astype(str) + " V").rename("value").to_csv(path_to(f"exports/{name}.csv"))
        column.astype(np.float32).to_frame().to_pickle(path_to(f"esa/channels/{name}.zip"))
        for part, half in zip(("train", "test"), np.array_split(column.values, 2), strict=True):
            np.save(path_to(f"smap/{part}/{name}.npy"), half[:, None])
    baselines: dict[str, tuple[str, Callable[[Path], pd.DataFrame]]] = {
        "long Parquet": ("long.parquet", lambda path: sort_by_time(pd.read_parquet(path))),
        "long Parquet, shuffled": (
            "shuffled.parquet",
            lambda path: sort_by_time(pd.read_parquet(path)),
        ),
        "daemon history": ("history.parquet", lambda path: sort_by_time(pd.read_parquet(path))),
        "wide Parquet": (
            "wide.parquet",
            lambda path: stack_wide_frame(pd.read_parquet(path).reset_index()),
        ),
        "long CSV": ("long.csv", lambda path: sort_by_time(pd.read_csv(path))),
        "long CSV, gzip": ("long.csv.gz", lambda path: sort_by_time(pd.read_csv(path))),
        "wide CSV": ("wide.csv", lambda path: stack_wide_frame(pd.read_csv(path))),
        "wide CSV, day first, decimal comma": (
            "local.csv",
            lambda path: stack_wide_frame(pd.read_csv(path, sep=";", decimal=","), day_first),
        ),
        "one file per channel, units in cells": ("exports", read_dashboard_exports),
        "Excel": (
            "wide.xlsx",
            lambda path: stack_wide_frame(pd.read_excel(path, engine="calamine")),
        ),
        "ESA": ("esa", read_esa_pickles),
        "SMAP/MSL": ("smap", read_smap_arrays),
    }
    return {
        label: (path_to(name), partial(baseline, path_to(name)))
        for label, (name, baseline) in baselines.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=2_000_000, help="in the large input")
    large_sample_count = parser.parse_args().samples
    for sample_count in (10_000, large_sample_count):
        print(f"\n{sample_count:,} samples")
        with TemporaryDirectory() as directory:
            reference_cost = 0.0
            for label, (path, baseline) in write_cases(Path(directory), sample_count).items():
                timing, baseline_timing = (
                    time_call(partial(count_archive_samples, path), 2),
                    time_call(baseline, 2),
                )
                assert timing.result == len(baseline_timing.result), label
                cost = timing.cpu_seconds / timing.result
                reference_cost = reference_cost or cost
                report_measurement(label, 1e-6 / cost, "million samples per CPU second")
                report_measurement(
                    "  relative to pandas",
                    baseline_timing.cpu_seconds / timing.cpu_seconds,
                    "times as fast",
                )
                report_measurement(
                    "  relative to long Parquet", cost / reference_cost, "times the cost"
                )


if __name__ == "__main__":
    main()
