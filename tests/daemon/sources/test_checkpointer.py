"""Files are written in the background, so samples arrive between a snapshot and its commit."""

import errno
from contextlib import closing, contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from midwatch.daemon.monitoring.metrics import Metrics
from midwatch.daemon.payloads.messages import RawMessage
from midwatch.daemon.runtime.problems import ProblemRegistry
from midwatch.daemon.runtime.wakeup import Waker
from midwatch.daemon.settings.schema import Settings
from midwatch.daemon.sources.checkpointer import Checkpointer
from midwatch.daemon.sources.manager import SourceManager
from midwatch.daemon.store.journal import Journal
from midwatch.daemon.store.snapshots import SnapshotStore
from midwatch.daemon.store.store import Store
from midwatch.engine.errors import InputError
from midwatch.engine.times import EARLIEST, LATEST
from support.synthetic_telemetry import START_SECONDS

SETTINGS = Settings(detector="limits", history={"flush_every": "1ms"})


@contextmanager
def open_state(directory):
    """Leaving the context commits the journal and writes no checkpoint, as in a crash."""
    metrics, problems = Metrics(), ProblemRegistry()
    with Store(directory) as store:
        sources = SourceManager(SETTINGS, store, metrics, problems)

        def send_values(values):
            for value in values:
                payload = f'{{"time": {START_SECONDS + value}, "value": {value}}}'.encode()
                sources.ingest_messages([RawMessage("telemetry/K7/volts", payload, 1)], 1)

        def read_values():
            blocks = sources["K7"].history.read(EARLIEST, LATEST)
            return [value for block in blocks for value in block.value.tolist()]

        with closing(Checkpointer(sources, store, metrics, problems, Waker())) as checkpointer:
            yield SimpleNamespace(**locals())
            store.database.commit()


def step_until(checkpointer, condition):
    while not condition():
        checkpointer.step(None)


@pytest.mark.parametrize("is_committed", [False, True])
def test_samples_that_arrive_during_a_write_are_stored_once(tmp_path, is_committed):
    with open_state(tmp_path) as state:
        state.send_values(range(3))
        managed = state.sources["K7"]
        step_until(state.checkpointer, lambda: not managed.is_dirty)
        state.send_values(range(3, 600))  # Enough blocks for the history to coalesce some.
        step_until(state.checkpointer, lambda: state.checkpointer.is_idle or not is_committed)
        assert managed.checkpoint_position == 3 * is_committed
        assert managed.is_dirty
        assert state.read_values() == list(range(600))
    with open_state(tmp_path) as state:
        assert state.read_values() == list(range(600))
        assert state.checkpointer.checkpoint_all()
        assert not list(state.store.database.query_rows("SELECT * FROM journal"))
    assert len(list(tmp_path.glob("snapshots/*/*"))) == 1


@pytest.mark.parametrize("method", [(SnapshotStore, "save"), (Journal, "save_checkpoint")])
def test_a_failed_checkpoint_is_retried_and_keeps_the_previous_one(tmp_path, method):
    with open_state(tmp_path) as state:
        state.send_values(range(3))
        assert state.checkpointer.checkpoint_all()
        (previous_path,) = tmp_path.glob("snapshots/*/*")
        state.send_values(range(3, 6))
        with patch.object(*method, side_effect=OSError(errno.ENOSPC, "full")):
            assert not state.checkpointer.checkpoint_all()
        assert previous_path.exists()
        state.send_values(range(6, 9))
        assert state.checkpointer.checkpoint_all()
        assert not state.problems.get_problems()
    with open_state(tmp_path) as state:
        assert state.store.journal.size_bytes == 0
        assert state.read_values() == list(range(9))


def test_a_missing_snapshot_resets_the_source_but_an_unreadable_one_does_not(tmp_path):
    with open_state(tmp_path) as state:
        state.send_values(range(3))
        assert state.checkpointer.checkpoint_all()
    (path,) = tmp_path.glob("snapshots/*/*")
    path.unlink()
    path.mkdir()
    with pytest.raises(InputError, match="cannot read"), open_state(tmp_path):
        pass
    path.rmdir()
    with open_state(tmp_path) as state:
        assert "is missing" in state.problems.get_problems()[0].text
        assert state.read_values() == [0, 1, 2]
