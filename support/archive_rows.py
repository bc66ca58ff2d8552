"""Converts samples to plain tuples for comparison, and writes small test archives."""

import numpy as np

from midwatch.backtest.archives import ReadOptions, open_archive
from midwatch.engine.telemetry.samples import Samples

T0 = 1_900_000_000 * 10**9  # 2030-03-17T17:46:40Z


def to_rows(samples):
    """Return (time, channel, number or category, unit, flags) for each sample."""
    category = [-1] * len(samples) if samples.category is None else samples.category.tolist()
    names = [samples.names[code] for code in samples.channel]
    return [
        (
            time,
            name,
            value if code < 0 else samples.categories[code],
            samples.units.get(name),
            flags,
        )
        for time, name, value, code, flags in zip(
            samples.time.tolist(),
            names,
            samples.value.tolist(),
            category,
            samples.flags.tolist(),
            strict=True,
        )
    ]


def make_mixed_samples(count, seed=0, names=("volts", "temp/+x", "mode")):
    """Return samples with numbers, categories, units and every flag, at irregular times."""
    generator = np.random.default_rng(seed)
    channel = generator.integers(0, 3, count).astype(np.int32)
    time = T0 + np.cumsum(generator.integers(1, 10**10, count))
    category = np.where(channel == 2, generator.integers(0, 2, count), -1).astype(np.int32)
    value = np.where(channel == 2, category, generator.normal(size=count))
    flags = generator.integers(0, 32, count).astype(np.uint8)
    return Samples(
        names, channel, time, value, flags, ["SAFE", "SCIENCE"], category, time + 7, {"volts": "V"}
    )


def read_all_samples(archive, source):
    return Samples.from_blocks(list(archive.read_blocks(source)))


def read_csv_rows(directory, content, **options):
    """Write `content` as a CSV file with one source, and return its rows."""
    path = directory / "K7.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return to_rows(read_all_samples(open_archive(path, ReadOptions(**options)), "K7"))


def write_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)
    return directory
