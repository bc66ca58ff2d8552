"""The similar-event search: its speed against stumpy's `mass`, and its matches on `esa_train`."""

import csv
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
lazy import stumpy

from benchmarks.commands import run_midwatch
from benchmarks.measure import PUBLIC_DATA, report_measurement, time_call
from midwatch.daemon.store import channel_reader
from midwatch.daemon.store.channel_reader import read_channel
from midwatch.daemon.store.history import ParquetHistory
from midwatch.engine.errors import InputError
from midwatch.engine.similarity.matching import Pattern
from midwatch.engine.similarity.result import Query
from midwatch.engine.similarity.series import Series
from midwatch.engine.telemetry.samples import Samples
from midwatch.engine.times import DAY, SECOND, format_time, parse_time
from support.similarity import MemoryCorpus

STEP = 30 * SECOND
EVENT_LENGTHS = (1, 64, 720)  # In samples: a spike, 32 minutes and 6 hours.
STORED_CHANNEL_COUNTS = (1, 10)
FILE_COUNT = 16


class StoredCorpus(MemoryCorpus):
    """Reads Parquet files as the daemon does. `samples` holds one history."""

    def get_channels(self):
        return [self.query.channel]

    def read_channel(self, source):
        return read_channel(self.samples[source].get_view(), self.query.channel, self.query.start)

    def read_ranges(self, source, ranges):
        return (block for start, end in ranges for block in self.samples[source].read(start, end))


def make_year(length):
    """Return times, values, and the first indices of a pulse's two occurrences."""
    index = np.arange(365 * DAY // STEP)
    value = np.sin(2 * np.pi * index / 190) + np.random.default_rng(0).normal(0, 0.05, len(index))
    starts = (300_001, len(index) - 2 * length - 100)
    for start in starts:
        value[start : start + length] += 4
    return index * STEP, value, starts


def measure_speed(length):
    time, value, (earlier, start) = make_year(length)
    series = Series(time, value)

    def run_search():
        pattern = Pattern(series, time[start], time[start + length - 1])
        return pattern, pattern.find_matches(series, 5, time[start]).matches

    ours = time_call(run_search, repeats=7)
    pattern, matches = ours.result
    assert abs(matches[0].start - time[earlier]) <= max(length // 10, 3) * STEP
    window = value[pattern.interval.samples]
    theirs = time_call(lambda: stumpy.mass(window, value), repeats=3)
    name = f"A year at 30 s, event of {length:,} samples"
    report_measurement(f"{name}: stumpy.mass", 1000 * theirs.cpu_seconds, "ms")
    report_measurement(f"{name}: search", 1000 * ours.cpu_seconds, "ms")
    return report_measurement(f"{name}: ratio", ours.cpu_seconds / theirs.cpu_seconds, at_most=0.5)


def measure_stored_search(channel_count):
    time, value, (earlier, start) = make_year(64)
    names = [f"channel_{index}" for index in range(channel_count)]
    table = np.column_stack([np.roll(value, 7000 * index) for index in range(channel_count)])
    with tempfile.TemporaryDirectory() as directory:
        history = ParquetHistory(Path(directory), "K7")
        for number, rows in enumerate(np.array_split(np.arange(len(time)), FILE_COUNT), 1):
            history.append(Samples.from_table(names, time[rows], table[rows].round(3)))
            history.stage_flush(number)
            history.commit_flush()
        query = Query("K7", names[0], int(time[start]), int(time[start + 63]))
        corpus = StoredCorpus(query, {"K7": history})
        with patch.object(channel_reader, "MAX_CACHED_ROWS", 0):
            timing = time_call(corpus.find_similar, repeats=3)
    assert abs(parse_time(timing.result.matches[0].start) - time[earlier]) <= 3 * STEP
    name = f"The whole search, from a year's files of {channel_count} channels"
    target = 1 if channel_count == 1 else None
    return report_measurement(name, timing.cpu_seconds, "s", at_most=target)


def measure_archive_search(channel_count):
    time, value, (_, start) = make_year(64)
    columns = {f"channel_{index}": np.roll(value, 7000 * index) for index in range(channel_count)}
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "K7.parquet"
        pq.write_table(pa.table({"time": time.astype("datetime64[ns]")} | columns), path)
        interval = ["--from", format_time(start * STEP), "--to", format_time((start + 63) * STEP)]
        timing = run_midwatch("similar", "--archive", path, "--channel", "channel_0", *interval)
    name = f"The whole command, on a year's archive of {channel_count} channels"
    return report_measurement(name, timing.cpu_seconds, "s")


def measure_esa(directory):
    """Query each anomaly's first labelled interval on each of its channels.

    A hit is a best earlier match that overlaps another event's label on that channel. The chance
    rate is the fraction of earlier intervals of the same length that would.
    """
    labels = defaultdict(list)
    with (directory / "labels.csv").open() as file:
        for row in csv.DictReader(file):
            if not row["id"].startswith(("gap", "comm")):
                times = parse_time(row["start"]), parse_time(row["end"])
                labels[row["channel"]].append((*times, row["id"]))
    outcomes = defaultdict(list)  # By anomaly: (hit, chance, similarity) for each channel.
    for channel, intervals in labels.items():
        filters = [("channel", "=", channel)]
        table = pq.read_table(
            directory / "telemetry.parquet", columns=["time", "value"], filters=filters
        )
        time = table["time"].to_numpy().astype("datetime64[ns]").astype(np.int64)
        series = Series(time, table["value"].to_numpy().astype(np.float64))
        first_intervals = {event: (start, end) for start, end, event in sorted(intervals)[::-1]}
        for event, (start, end) in first_intervals.items():
            if event.startswith("anomaly"):
                others = [(first, last) for first, last, name in intervals if name != event]
                outcomes[event].append(score_best_match(series, start, end, np.array(others)))
    means = np.array([np.mean(rows, axis=0) for rows in outcomes.values()])
    rows = np.concatenate(list(outcomes.values()))
    close = rows[rows[:, 2] >= 0.7]
    report_measurement("esa_train: anomalies", len(outcomes))
    report_measurement("esa_train: queries, one for each labelled channel", len(rows))
    report_measurement(
        "Best earlier match is labelled, mean by anomaly", 100 * means[:, 0].mean(), "%"
    )
    report_measurement("The same by chance", 100 * means[:, 1].mean(), "%")
    report_measurement("Queries with no match, counted as misses", np.sum(rows[:, 2] == 0))
    report_measurement("Queries with a match of 0.7 or more", len(close))
    report_measurement("Of those, labelled", 100 * close[:, 0].mean(), "%")


def score_best_match(series, start, end, labelled):
    def is_labelled(starts):
        starts = np.asarray(starts)[:, None]
        return ((labelled[:, 0] <= starts + end - start) & (starts <= labelled[:, 1])).any(axis=1)

    chance = is_labelled(np.linspace(series.time[0], start - (end - start), 20_000)).mean()
    try:
        matches = Pattern(series, start, end).find_matches(series, 1, start).matches
    except InputError:
        matches = []
    if not matches:
        return 0, chance, 0
    return is_labelled([matches[0].start])[0], chance, matches[0].similarity


def main(parts):
    results = []
    if "speed" in parts:
        results += map(measure_speed, EVENT_LENGTHS)
    if "files" in parts:
        results += map(measure_stored_search, STORED_CHANNEL_COUNTS)
        results += map(measure_archive_search, STORED_CHANNEL_COUNTS)
    if "esa" in parts and (PUBLIC_DATA / "esa_train").is_dir():
        measure_esa(PUBLIC_DATA / "esa_train")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or ("speed", "files", "esa")))
