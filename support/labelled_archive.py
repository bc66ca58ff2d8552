"""A small labelled archive whose expected results can be derived by hand.

Two sources send `volts` and `amps` every ten minutes for twenty days. Each is a sine wave with an
amplitude of 1, so learned limits with the default margin are 1.25 from its mean.
"""

import json

import numpy as np
import pandas as pd
from click.testing import CliRunner

from midwatch.cli.main import main

START = pd.Timestamp("2030-01-01", tz="UTC")
DAYS = 20
MEANS = {"volts": 28, "amps": 3}
# Source, day, channel, offset from the mean, and the label's category. Each lasts one hour.
EXCURSIONS = [
    ("K7", 4, "volts", 6, "anomaly"),
    ("K7", 7, "amps", 2, None),
    ("K7", 9, "amps", 0.5, "anomaly"),
    ("K7", 14, "volts", 6, "anomaly"),
    ("K7", 17, "amps", 2, None),
    ("K8", 6, "amps", 6, "anomaly"),
    ("K8", 11, "volts", 6, "rare_event"),
    ("K8", 16, "amps", 6, "anomaly"),
]


def get_day_start(number):
    return START + pd.Timedelta(days=number)


def write_labelled_archive(directory, excursions=EXCURSIONS, rename=None, days=DAYS):
    """Write the archive and its labels, and return the command-line arguments that name them."""
    time = pd.date_range(START, periods=days * 144, freq="10min")
    tables, labels = [], []
    for source in sorted({row[0] for row in excursions}):
        for channel, mean in MEANS.items():
            value = mean + np.sin(np.arange(len(time)) * np.pi / 6).round(6)
            names = {"source": source, "channel": channel}
            for day, offset, category in (
                (row[1], *row[3:]) for row in excursions if (row[0], row[2]) == (source, channel)
            ):
                start, end = get_day_start(day), get_day_start(day) + pd.Timedelta(hours=1)
                value[(time >= start) & (time <= end)] = mean + offset
                if category:
                    event = {"id": f"e{day}", "start": start, "end": end, "category": category}
                    labels.append(names | event)
            tables.append(pd.DataFrame(names | {"time": time, "value": value}))
    directory.mkdir(exist_ok=True)
    pd.concat(tables).replace(rename or {}).to_parquet(directory / "fleet.parquet", index=False)
    pd.DataFrame(labels).replace(rename or {}).to_csv(directory / "labels.csv", index=False)
    return [directory / "fleet.parquet", "--labels", directory / "labels.csv"]


def run_command(*arguments, exit_code=0):
    """Run a `midwatch` command in this process, which avoids the cost of a new interpreter."""
    pool_arguments = [] if {"--jobs", "--cluster"} & set(arguments) else ["--jobs", "1"]
    result = CliRunner().invoke(
        main, [*map(str, arguments), *pool_arguments], catch_exceptions=False
    )
    assert result.exit_code == exit_code, result.output
    return result


def run_replay(*arguments):
    return [json.loads(line) for line in run_command("replay", *arguments).stdout.splitlines()]


def run_evaluate(directory, *arguments):
    """Return the JSON summary with its rows keyed by name, and without the variable CPU time.

    No other thresholds are replayed, unless `arguments` has `--threshold-replays`.
    """
    run_command(
        "evaluate", "--threshold-replays", 0, *arguments, "--json", directory / "summary.json"
    )
    summary = json.loads((directory / "summary.json").read_text())
    rows = {row["name"]: row | {"cpu_seconds": None} for row in summary["rows"]}
    return summary | {"rows": rows}
