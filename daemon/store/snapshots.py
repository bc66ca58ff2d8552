"""One source's engine snapshots, one file each.

They are outside the database so that writing one does not block the journal's commits. A file is
synced before its checkpoint is committed, and the previous file is deleted only after that.
"""

from pathlib import Path

from midwatch.daemon.store.directory import create_durably
from midwatch.daemon.store.journal import Checkpoint
from midwatch.engine.errors import InputError
from midwatch.engine.storage.envelope import StoredStateError

SUFFIX = ".snapshot"


class SnapshotStore:
    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def save(self, checkpoint: Checkpoint, snapshot: bytes) -> None:
        """Thread-safe. Raises OSError."""
        with create_durably(path := self._get_path(checkpoint)):
            path.write_bytes(snapshot)

    def load(self, checkpoint: Checkpoint) -> bytes:
        """Raises StoredStateError if the file is lost, and InputError if the host cannot read."""
        path = self._get_path(checkpoint)
        try:
            return checkpoint.inline_snapshot or path.read_bytes()
        except FileNotFoundError:
            raise StoredStateError(f"{path} is missing") from None
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from None

    def delete_others(self, checkpoint: Checkpoint) -> None:
        """Delete every file but that of `checkpoint`, which must be committed."""
        for path in set(self._directory.glob(f"*{SUFFIX}")) - {self._get_path(checkpoint)}:
            path.unlink()

    def _get_path(self, checkpoint: Checkpoint) -> Path:
        return self._directory / f"{checkpoint.flush_number}-{checkpoint.position}{SUFFIX}"
