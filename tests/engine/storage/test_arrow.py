import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from midwatch.engine.storage.arrow import PARQUET_OPTIONS, SCHEMA, from_arrow, to_arrow
from midwatch.engine.telemetry.samples import Samples
from support.archive_rows import make_mixed_samples, to_rows


def round_trip_parquet(table):
    file = io.BytesIO()
    pq.write_table(table, file, row_group_size=17, **PARQUET_OPTIONS)
    return pq.read_table(file)


@pytest.mark.parametrize("sample_count", [0, 1, 100])
def test_all_fields_round_trip_through_parquet(sample_count):
    samples = make_mixed_samples(sample_count)
    table = round_trip_parquet(to_arrow("K7", samples))
    assert table.schema.equals(SCHEMA)
    restored = from_arrow(table)
    assert to_rows(restored) == to_rows(samples)
    assert restored.value.tolist() == samples.value.tolist()
    assert sample_count == 0 or restored.received.tolist() == samples.received.tolist()


def test_absent_optional_fields_stay_absent():
    samples = Samples.from_table(["a"], np.array([1, 2]), np.array([[1.0], [2.0]]))
    restored = from_arrow(round_trip_parquet(to_arrow("K7", samples)))
    assert (restored.category, restored.received, restored.units) == (None, None, {})


def test_tables_with_different_dictionaries_concatenate():
    first, second = (
        make_mixed_samples(30),
        make_mixed_samples(30, seed=1, names=["x", "volts", "mode"]),
    )
    table = pa.concat_tables([to_arrow("K7", first), to_arrow("K7", second)])
    assert to_rows(from_arrow(table)) == to_rows(first) + to_rows(second)
