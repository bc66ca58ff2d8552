"""One source's model bundles, one file each."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from midwatch.daemon.store.directory import create_durably, rename_durably, to_file_name
from midwatch.engine.models.bundle import Bundle, Manifest, read_manifest
from midwatch.engine.storage.envelope import StoredStateError

KEPT_MODEL_COUNT = 12  # The newest are kept for rollback, in addition to those in use.


@dataclass(frozen=True)
class StoredModel:
    manifest: Manifest
    stored_at: int
    size_bytes: int


class ModelStore:
    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def _get_path(self, model_id: str) -> Path:
        return self.directory / f"{to_file_name(model_id)}.model"

    def save(self, model_id: str, content: bytes) -> None:
        temporary_path = self.directory / ".partial"
        with create_durably(temporary_path):
            temporary_path.write_bytes(content)
        rename_durably(temporary_path, self._get_path(model_id))

    def load(self, model_id: str) -> Bundle:
        """Raises StoredStateError or OSError."""
        return Bundle.from_bytes(self._get_path(model_id).read_bytes())

    def list_models(self) -> list[StoredModel]:
        """Return the readable bundles, newest first."""
        models = []
        for path in self._list_paths_newest_first():
            try:
                manifest, file_stat = read_manifest(path.read_bytes()), path.stat()
            except StoredStateError, OSError:
                continue
            models.append(StoredModel(manifest, file_stat.st_mtime_ns, file_stat.st_size))
        return models

    def delete_old_models(self, active_model_ids: Collection[str]) -> None:
        active_paths = {self._get_path(model_id) for model_id in active_model_ids}
        for path in self._list_paths_newest_first()[KEPT_MODEL_COUNT:]:
            if path not in active_paths:
                path.unlink()

    def _list_paths_newest_first(self) -> list[Path]:
        return sorted(self.directory.glob("*.model"), key=lambda path: -path.stat().st_mtime_ns)
