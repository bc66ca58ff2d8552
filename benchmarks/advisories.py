"""Advisories: detection delay, false advisories, their rate on real data, and their cost.

    python -m benchmarks.advisories [--cases DIRECTORY --onset-day DAY] [SECTION...]

A directory of cases has archives named CASE-SEED.parquet, each with a fault from the same day.
"""

import argparse
import time
from collections import defaultdict
from datetime import datetime
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np

from benchmarks.measure import PUBLIC_DATA, time_call
from midwatch.backtest.archives import ReadOptions, open_archive
from midwatch.engine.advisories.tracker import AdvisoryTracker
from midwatch.engine.telemetry.samples import Samples
from midwatch.engine.times import DAY, HOUR, MONTH, to_nanoseconds
from support.advisory_driver import AdvisoryDriver
from support.slow_faults import FAULT_CHANNELS, START, draw_background, generate_mission
from support.source_driver import SourceDriver

REAL_SETS = ("exports/lasp", "exports/grbalpha", "ims_bearings", "esa_train")
TARGET_DELAY_DAYS = 14
SEED_COUNT = 12


def parse_time(text):
    return to_nanoseconds(datetime.fromisoformat(text))


def run_tracker(blocks):
    driver = AdvisoryDriver()
    for block in blocks:
        driver.feed_samples(block)
    return driver


def open_data_set(name):
    path = PUBLIC_DATA / name
    table_path = path / "telemetry.parquet"
    return open_archive(table_path if table_path.exists() else path, ReadOptions())


def find_first_mentions(messages, onset):
    """Return, by channel, the days from `onset` to when a later advisory first named it."""
    delays = {}
    for message in messages:
        if parse_time(message.detected_at) > onset:
            for channel in message.channels:
                delays.setdefault(channel, (parse_time(message.updated_at) - onset) / DAY)
    return delays


def measure_simulated():
    backgrounds = list(map(draw_background, range(SEED_COUNT)))
    for fault, channel in FAULT_CHANNELS.items():
        delays = []
        for seed, background in enumerate(backgrounds):
            driver = run_tracker([generate_mission(fault, background, seed, 30)])
            mentions = find_first_mentions(driver.messages, START + background.onset_day * DAY)
            delays.append(mentions.get(channel, np.inf))
        timely_count = sum(delay <= TARGET_DELAY_DAYS for delay in delays)
        print(f"{fault}: {timely_count} of {SEED_COUNT} in time; days: {np.round(delays).tolist()}")
    counts = [
        len(run_tracker([generate_mission(None, background, seed)]).tracker.list_messages())
        for seed, background in enumerate(backgrounds)
    ]
    day_count = sum(background.onset_day + 60 for background in backgrounds)
    print(f"no fault: {sum(counts)} advisories in {day_count:,} days; by mission: {counts}")


def measure_cases(directory, onset_day):
    results = defaultdict(list)
    for path in sorted(directory.glob("*.parquet")):
        archive = open_archive(path, ReadOptions())
        (source,) = archive.sources
        driver = run_tracker(archive.read_blocks(source))
        onset = archive.get_time_range(source).start + onset_day * DAY
        mentions = find_first_mentions(driver.messages, onset)
        results[path.stem.rpartition("-")[0]].append(
            (len(driver.tracker.list_messages()), mentions)
        )
    for case, entries in results.items():
        print(f"{case}: (advisories, days to each channel) {entries}")


def measure_real():
    for name in REAL_SETS:
        if not (PUBLIC_DATA / name).exists():
            print(f"{name}: skipped, since it is absent")
            continue
        archive = open_data_set(name)
        for source in archive.sources:
            advisories = run_tracker(archive.read_blocks(source)).tracker.list_messages()
            start, end = archive.get_time_range(source)
            rate = len(advisories) * MONTH / (end - start)
            print(f"{name} {source}: {len(advisories)} advisories, {rate:.2f} a month")
            if name == "ims_bearings":
                for advisory in advisories:
                    lead_days = (end - parse_time(advisory.detected_at)) / DAY
                    print(f"  {lead_days:.1f} days before the run ended: {advisory.channels}")


def measure_cost():
    """Time the advisories inside a source that runs `novelty`, against the rest of that source."""
    add_samples, seconds = AdvisoryTracker.add_samples, []

    def add_timed_samples(tracker, batch):
        start = time.process_time()
        add_samples(tracker, batch)
        seconds.append(time.process_time() - start)

    # The first run loads the kernels.
    for step_seconds in (3600, 300, 120, 30):
        background = draw_background(1)._replace(step_seconds=step_seconds, onset_day=40)
        samples, driver = generate_mission("leak", background, 0), SourceDriver(detector="novelty")
        seconds.clear()
        start = time.process_time()
        with patch.object(AdvisoryTracker, "add_samples", add_timed_samples):
            for index in range(0, len(samples), 100_000):
                driver.feed_samples(samples[index : index + 100_000])
        ratio = sum(seconds) / (time.process_time() - start - sum(seconds))
        if step_seconds < 3600:
            print(f"16 channels at {step_seconds} s, 100 days: {sum(seconds):.3f} s, {ratio:.1%}")


def measure_growth():
    """Hourly noise on a cycle: a usual mission, then ten times its width and its length."""
    generator = np.random.default_rng(0)
    # The first run loads the kernels.
    for channel_count, day_count in ((2, 60), (20, 200), (200, 200), (20, 2000)):
        hours = np.arange(24 * day_count)
        table = np.sin(hours / 4)[:, None] + generator.normal(0, 0.1, (len(hours), channel_count))
        names = [f"channel_{index}" for index in range(channel_count)]
        samples = Samples.from_table(names, START + hours * HOUR, table)
        seconds = time_call(partial(run_tracker, [samples])).cpu_seconds
        if channel_count > 2:
            print(f"{channel_count} channels, {day_count:,} days: {seconds:.2f} CPU s")


def main():
    sections = {
        "simulated": measure_simulated,
        "real": measure_real,
        "cost": measure_cost,
        "growth": measure_growth,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", choices=list(sections))
    parser.add_argument("--cases", type=Path)
    parser.add_argument("--onset-day", type=int, default=40)
    arguments = parser.parse_args()
    if arguments.cases:
        measure_cases(arguments.cases, arguments.onset_day)
    for name in arguments.sections or ([] if arguments.cases else sections):
        sections[name]()


if __name__ == "__main__":
    main()
