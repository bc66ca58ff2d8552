import io
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

from midwatch.backtest.archives import external_sort
from midwatch.engine.telemetry.samples import Samples
from support.archive_rows import T0, make_mixed_samples, to_rows


@pytest.mark.parametrize("seed", range(20))
def test_order_matches_stable_sort(seed, monkeypatch):
    generator = np.random.default_rng(seed)
    for name, max_size in (("RUN_SAMPLES", 120), ("PAGE_SAMPLES", 20), ("BLOCK_SAMPLES", 40)):
        monkeypatch.setattr(external_sort, name, int(generator.integers(1, max_size)))
    file, expected = io.BytesIO(), {"A": [], "B": []}
    writer, spread = external_sort.SpoolWriter(file), generator.choice([1, 5, 1000])
    for part in range(12):
        source, names = generator.choice(["A", "B"]), ["volts", *generator.permutation(["x", "y"])]
        time, received = T0 + generator.integers(0, spread, (2, 50))
        has_received = seed % 2 and part % 3
        block = replace(
            make_mixed_samples(50, part, names),
            time=time,
            received=received if has_received else None,
        )
        writer.add(source, block)
        expected[source] += zip(received if has_received else time, to_rows(block), strict=True)
    writer.flush()
    for source, index in writer.indexes.items():
        actual = [
            row for block in external_sort.read_sorted_blocks(file, index) for row in to_rows(block)
        ]
        ordered = sorted(expected[source], key=lambda pair: (pair[0], pair[1][0]))
        assert actual == [row for _, row in ordered]


@pytest.mark.parametrize("spread", [1, 10**15], ids=["equal timestamps", "shuffled"])
def test_peak_memory_is_a_fraction_of_archive_size(tmp_path, monkeypatch, spread):
    for name, size in (("RUN_SAMPLES", 20_000), ("PAGE_SAMPLES", 500), ("BLOCK_SAMPLES", 5000)):
        monkeypatch.setattr(external_sort, name, size)
    generator, count = np.random.default_rng(0), 500_000
    with (tmp_path / "spool").open("w+b") as file:
        tracemalloc.start()
        writer = external_sort.SpoolWriter(file)
        for _ in range(count // 5000):
            time = T0 + generator.integers(0, spread, 5000)
            writer.add("A", Samples.from_table(["a"], time, generator.normal(size=(5000, 1))))
        writer.flush()
        actual = sum(map(len, external_sort.read_sorted_blocks(file, writer.indexes["A"])))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert actual == count
    assert peak < count * 21 / 4
