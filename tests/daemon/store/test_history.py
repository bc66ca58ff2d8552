"""ParquetHistory against a sorted list, through flushes, merges and crashes."""

import os
import time

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from midwatch.daemon.settings.schema import HistorySettings
from midwatch.daemon.store import compaction, segments
from midwatch.daemon.store import history as history_module
from midwatch.daemon.store.directory import to_file_name
from midwatch.daemon.store.history import ParquetHistory
from midwatch.engine.telemetry.samples import Samples
from midwatch.engine.times import DAY, EARLIEST, LATEST


def make_block(times, first_value=0):
    count = len(times)
    values = first_value + np.arange(count, dtype=float)
    channels = np.arange(count, dtype=np.int32) % 2
    return Samples(["a", "b"], channels, np.array(times, np.int64), values, np.zeros(count, "u1"))


def flush_samples(history, times=()):
    history.append(make_block(times))
    history.stage_flush(history.last_flush + 1)
    history.commit_flush()


def read_pairs(history, start=EARLIEST, end=LATEST):
    return [
        pair
        for block in history.read(start, end)
        for pair in zip(block.time.tolist(), block.value.tolist(), strict=True)
    ]


@settings(max_examples=30)
@given(
    st.lists(st.tuples(st.lists(st.integers(-5, 40), max_size=12), st.booleans()), max_size=14),
    st.integers(-6, 41),
    st.integers(0, 47),
)
def test_reads_are_a_stable_sort_of_what_was_appended(tmp_path_factory, steps, start, length):
    history, appended = ParquetHistory(tmp_path_factory.mktemp("history"), "K7"), []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(segments, "ROW_GROUP_SIZE", 3)
        patch.setattr(history_module, "_COALESCE_BLOCK_COUNT", 2)
        for times, then_flush in steps:
            history.append(make_block(times, len(appended)))
            appended += [
                (timestamp, len(appended) + index) for index, timestamp in enumerate(times)
            ]
            if then_flush:
                flush_samples(history)
            assert len(read_pairs(history)) == len(appended)
        in_range = [pair for pair in appended if start <= pair[0] < start + length]
        expected = sorted(in_range, key=lambda pair: pair[0])
        assert read_pairs(history, start, start + length) == expected
        if len(merge_inputs := history.segments[:3]) > 1:
            history.replace_segments(
                merge_inputs, compaction.merge_segments(history, merge_inputs, lambda: True)
            )
        assert read_pairs(history.get_view(), start, start + length) == expected


def test_blocks_stay_small_when_all_files_overlap_in_time(tmp_path, monkeypatch):
    monkeypatch.setattr(segments, "ROW_GROUP_SIZE", 50)
    history = ParquetHistory(tmp_path, "K7")
    for number in range(30):
        flush_samples(history, [number, *range(1000 + 49 * number, 1049 + 49 * number)])
    sizes = [len(block) for block in history.read(EARLIEST, LATEST)]
    assert sum(sizes) == 1500
    assert max(sizes) <= 150


@pytest.mark.parametrize(("checkpointed", "expected_count"), [(1, 2), (2, 3)])
def test_a_staged_file_counts_only_if_its_checkpoint_was_committed(
    tmp_path, checkpointed, expected_count
):
    history = ParquetHistory(tmp_path, "K7")
    flush_samples(history, [1, 2])
    history.append(make_block([3]))
    history.stage_flush(2)
    assert len(read_pairs(ParquetHistory(tmp_path, "K7", checkpointed))) == expected_count
    assert len(pd.read_parquet(tmp_path)) == expected_count


@pytest.mark.parametrize("renamed", [False, True])
def test_a_crash_during_a_merge_duplicates_nothing(tmp_path, renamed):
    history = ParquetHistory(tmp_path, "K7")
    for timestamp in range(3):
        flush_samples(history, [timestamp])
    hidden_path = compaction.merge_segments(history, history.segments, lambda: True)
    if renamed:
        hidden_path.rename(hidden_path.with_name(hidden_path.name[1:]))
    assert read_pairs(ParquetHistory(tmp_path, "K7", 3)) == [(0, 0), (1, 0), (2, 0)]
    assert len(list(tmp_path.iterdir())) == (1 if renamed else 3)


def test_merging_bounds_the_file_count(tmp_path):
    history = ParquetHistory(tmp_path, "K7")
    for timestamp in range(40):
        flush_samples(history, [timestamp])
        if merge_inputs := compaction.select_merge(history, HistorySettings()):
            history.replace_segments(
                merge_inputs, compaction.merge_segments(history, merge_inputs, lambda: True)
            )
    assert len(list(tmp_path.iterdir())) < compaction.FAN_IN
    assert pd.read_parquet(tmp_path)["time"].astype("int64").tolist() == list(range(40))


def test_a_damaged_file_loses_only_its_own_samples(tmp_path):
    history = ParquetHistory(tmp_path, "K7")
    for timestamp in range(3):
        flush_samples(history, [timestamp])
    history.segments[1].path.write_bytes(b"PAR1 and no more")
    history = ParquetHistory(tmp_path, "K7", 3)
    assert read_pairs(history) == [(0, 0), (2, 0)]
    assert compaction.merge_segments(history, history.segments, lambda: True) is None
    assert len(compaction.quarantine_damaged(history)) == 1
    assert len(pd.read_parquet(tmp_path)) == 2


def test_retention_uses_the_source_clock_not_the_wall_clock(tmp_path):
    history = ParquetHistory(tmp_path, "K7")
    for day in (0, 5, 20):
        flush_samples(history, [day * DAY])
    compaction.delete_expired(history, 16 * DAY, source_time=20 * DAY, now=time.time_ns())
    assert [timestamp // DAY for timestamp, _ in read_pairs(history)] == [5, 20]


def test_a_clock_in_the_far_future_expires_nothing_early(tmp_path):
    history, now = ParquetHistory(tmp_path, "K7"), time.time_ns()
    flush_samples(history, [now])
    compaction.delete_expired(history, 30 * DAY, source_time=LATEST, now=now)
    assert len(read_pairs(history)) == 1


def test_a_file_with_a_stray_timestamp_expires_by_modification_time(tmp_path):
    history, now = ParquetHistory(tmp_path, "K7"), time.time_ns()
    flush_samples(history, [now - 40 * DAY, LATEST - 1])
    compaction.delete_expired(history, 30 * DAY, source_time=now, now=now)
    assert len(history.segments) == 1
    os.utime(history.segments[0].path, ns=(now - 40 * DAY,) * 2)
    compaction.delete_expired(history, 30 * DAY, source_time=now, now=now)
    assert not history.segments


def test_the_cap_deletes_the_oldest_files_of_the_largest_source(tmp_path):
    large, small = (ParquetHistory(tmp_path / name, name) for name in ("large", "small"))
    flush_samples(small, [0])
    for timestamp in range(1, 6):
        flush_samples(large, [timestamp])
    assert compaction.enforce_cap([small, large], 3.5 * small.size_bytes) > 0
    assert read_pairs(small) + read_pairs(large) == [(0, 0), (4, 0), (5, 0)]


@given(st.text(), st.text())
def test_any_name_makes_a_plain_and_distinct_file_name(first_name, second_name):
    name = to_file_name(first_name)
    assert name.isascii() and name[0].isalnum() and len(name) < 60  # noqa: PT018
    assert name.replace("_", "").replace("-", "").isalnum()
    assert (name.lower() == to_file_name(second_name).lower()) == (first_name == second_name)
