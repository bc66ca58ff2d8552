"""An open state directory. Only one process can have it open."""

from contextlib import ExitStack, closing
from pathlib import Path

from midwatch.daemon.store import directory
from midwatch.daemon.store.database import Database
from midwatch.daemon.store.event_log import EventLog
from midwatch.daemon.store.history import ParquetHistory
from midwatch.daemon.store.journal import Journal
from midwatch.daemon.store.models import ModelStore
from midwatch.daemon.store.outbox import Outbox
from midwatch.daemon.store.snapshots import SnapshotStore


class Store:
    def __init__(self, root: Path) -> None:
        self.root = root
        with ExitStack() as cleanup:
            cleanup.enter_context(directory.open_exclusively(root))
            self.database = cleanup.enter_context(closing(Database(root / directory.DATABASE)))
            directory.propagate_owner(root)  # Now as well, in case the process is killed.
            self._cleanup = cleanup.pop_all()
        self.journal = Journal(self.database)
        self.outbox = Outbox(self.database)
        self.event_log = EventLog(self.database)

    def __enter__(self) -> Store:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._cleanup.close()

    def get_source_directory(self, data_directory: str, source: str) -> Path:
        return self.root / data_directory / directory.to_file_name(source)

    def open_history(self, data_directory: str, source: str, flush_number: int) -> ParquetHistory:
        return ParquetHistory(
            self.get_source_directory(data_directory, source), source, flush_number
        )

    def open_model_store(self, source: str) -> ModelStore:
        return ModelStore(self.get_source_directory(directory.MODELS, source))

    def open_snapshot_store(self, source: str) -> SnapshotStore:
        return SnapshotStore(self.get_source_directory(directory.SNAPSHOTS, source))
