import numpy as np
import pytest

from midwatch.daemon.store import channel_reader, segments
from midwatch.daemon.store.history import ParquetHistory
from midwatch.engine.telemetry.samples import Samples


def list_samples(blocks, channels):
    return [
        (time, block.names[code], value)
        for block in blocks
        for time, code, value in zip(block.time, block.channel, block.value, strict=True)
        if block.names[code] in channels
    ]


@pytest.fixture
def view(tmp_path, monkeypatch):
    """Three files that overlap in time, with several row groups each, and unflushed samples."""
    monkeypatch.setattr(segments, "ROW_GROUP_SIZE", 16)
    history, generator = ParquetHistory(tmp_path, "K7"), np.random.default_rng(0)
    for index, names in enumerate(["abc", "cb", "ad", "dab"]):
        time = 4 * np.arange(30) + 40 * index + index
        history.append(Samples.from_table(list(names), time, generator.random((30, len(names)))))
        if index < 3:
            history.stage_flush(index + 1)
            history.commit_flush()
    return history.get_view()


@pytest.mark.parametrize("max_cached_rows", [0, 300, 10**6])
@pytest.mark.parametrize("channels", ["a", "bd", "z"])
def test_a_selection_equals_that_of_a_full_read(view, monkeypatch, channels, max_cached_rows):
    monkeypatch.setattr(channel_reader, "MAX_CACHED_ROWS", max_cached_rows)
    for start, end in [(0, 1000), (50, 130), (0, 1000)]:
        blocks = channel_reader.read_channels(view, channels, start, end)
        assert list_samples(blocks, "abcd") == list_samples(view.read(start, end), channels)


def test_a_repeated_read_opens_no_file(view):
    expected = list_samples(channel_reader.read_channels(view, "a", 0, 1000), "a")
    for segment in view.segments:
        segment.path.unlink()
    assert list_samples(channel_reader.read_channels(view, "a", 0, 1000), "a") == expected
