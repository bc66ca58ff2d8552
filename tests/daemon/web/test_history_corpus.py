from types import SimpleNamespace

import numpy as np
import pytest

from midwatch.daemon.store.history import ParquetHistory
from midwatch.daemon.web import history_corpus
from midwatch.engine.similarity.result import Query
from midwatch.engine.telemetry.samples import Samples


@pytest.fixture
def corpus(tmp_path):
    """Four files of 100 timestamps, of which the last lacks the channel, and unflushed samples."""
    history = ParquetHistory(tmp_path, "K7")
    for index, names in enumerate(["ax", "xa", "ax", "ab", "xb"]):
        time = 100 * index + np.arange(100)
        values = np.column_stack([time * 1.0 if name == "x" else -time for name in names])
        history.append(Samples.from_table(list(names), time, values))
        if index < 4:
            history.stage_flush(index + 1)
            history.commit_flush()
    proxy = SimpleNamespace(
        get_source_status=lambda source: None, get_history_view=lambda source: history.get_view()
    )
    return history_corpus.HistoryCorpus(proxy, Query("K7", "x", 150, 160))


def read_values(corpus):
    return sorted(np.concatenate([block.value for block in corpus.read_channel("K7")]).tolist())


def test_one_channel_is_read_from_files_and_memory(corpus):
    assert read_values(corpus) == [*range(300), *range(400, 500)]
    assert corpus.list_notes() == []


def test_at_the_limit_the_nearest_file_has_been_read_and_a_note_says_so(corpus, monkeypatch):
    monkeypatch.setattr(history_corpus, "MAX_SAMPLES_PER_SOURCE", 200)
    assert read_values(corpus) == [*range(100, 200), *range(400, 500)]
    assert "Not all of the history of K7" in corpus.list_notes()[0]


def test_a_file_that_disappears_is_noted(corpus, tmp_path):
    min(tmp_path.glob("*.parquet")).unlink()
    assert read_values(corpus)[0] == 100
    assert "merged or deleted" in corpus.list_notes()[0]


def test_overlapping_ranges_give_each_sample_once(corpus, monkeypatch):
    blocks = corpus.read_ranges("K7", [(50, 149), (0, 99), (60, 70)])
    assert sum(map(len, blocks)) == 2 * 150
    monkeypatch.setattr(history_corpus, "RANGES_TIMEOUT_SECONDS", -1)
    with pytest.raises(TimeoutError):
        list(corpus.read_ranges("K7", [(0, 99)]))
