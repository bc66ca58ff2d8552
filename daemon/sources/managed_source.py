"""One source in the daemon: its engine, its files, and its checkpoint."""

from collections.abc import Callable
from typing import NamedTuple

from midwatch.daemon.store.directory import HISTORY, SCORES
from midwatch.daemon.store.journal import (
    ApplyAction,
    Checkpoint,
    Command,
    DeliverFleetResult,
    DeliverModel,
    PauseScoring,
    PinModel,
    StopWaiting,
)
from midwatch.daemon.store.store import Store
from midwatch.engine.errors import InputError
from midwatch.engine.models.bundle import Bundle, FitFailure
from midwatch.engine.models.schedule import ReplayOptions
from midwatch.engine.settings.schema import EngineSettings
from midwatch.engine.source import Source
from midwatch.engine.storage.envelope import StoredStateError

_TRACING_OPTIONS = ReplayOptions(trace_scores=True)


class PreparedCheckpoint(NamedTuple):
    checkpoint: Checkpoint
    write_files: Callable[[], None]  # Thread-safe. Raises OSError, with nothing lost.
    model_ids: set[str]  # The bundles that the snapshot refers to.


class ManagedSource:
    def __init__(
        self,
        name: str,
        settings: EngineSettings,
        store: Store,
        checkpoint: Checkpoint | None = None,
    ) -> None:
        """Start with an empty engine. The caller loads `checkpoint` with `restore_checkpoint`."""
        self.name = name
        self._store = store
        self.checkpoint_position = checkpoint.position if checkpoint else 0
        self._flush_number = checkpoint.flush_number if checkpoint else 0
        self.history = store.open_history(HISTORY, name, self._flush_number)
        self.scores = store.open_history(SCORES, name, self._flush_number)
        self.models = store.open_model_store(name)
        self._snapshots = store.open_snapshot_store(name)
        self.source = Source(name, settings, self.history, _TRACING_OPTIONS)
        self.is_dirty = checkpoint is None  # True if it has changed since its last checkpoint.
        self.checkpoint_bytes = 0  # The size of its latest snapshot.
        self._cached_bundles: dict[str, Bundle] = {}

    def cache_bundle(self, bundle: Bundle) -> None:
        """Keep `bundle` in memory until its next use, which then need not read its file."""
        self._cached_bundles[bundle.manifest.model_id] = bundle

    def restore_checkpoint(self, checkpoint: Checkpoint, settings: EngineSettings) -> None:
        """Raises StoredStateError if the snapshot of `checkpoint` is missing or unreadable."""
        snapshot = self._snapshots.load(checkpoint)
        self.checkpoint_bytes = len(snapshot)
        self.restore_snapshot(snapshot, settings)

    def restore_snapshot(self, snapshot: bytes, settings: EngineSettings) -> None:
        """Raises StoredStateError, with nothing changed, if `snapshot` is unreadable."""
        self.source = Source.from_snapshot(
            snapshot, settings, self.history, self._load_bundle, _TRACING_OPTIONS
        )

    def activate_newest_model(self) -> None:
        """Activate the newest promoted model, for a source whose checkpoint was lost."""
        for model in self.models.list_models():
            if model.manifest.promoted:
                try:
                    self.source.pin_model(self._load_bundle(model.manifest.model_id))
                except StoredStateError, InputError, OSError:
                    continue
                self.source.unpin_model()
                return

    def execute_command(self, command: Command) -> None:
        """Raises InputError, with nothing changed, if `command` is invalid."""
        source = self.source
        match command:
            case ApplyAction(action=action):
                source.apply_action(action)
            case DeliverFleetResult(result=result):
                source.advisories.apply_fleet_result(result)
            case StopWaiting():
                source.stop_waiting_for_model()
            case PauseScoring():
                source.pause_scoring()
            case PinModel(model_id=None):
                source.unpin_model()
            case PinModel(model_id=str(model_id)):
                source.pin_model(self._require_bundle(model_id))
            case DeliverModel(model_id=model_id, failure=failure):
                if not source.pending_fit or source.pending_fit.model_id != model_id:
                    raise InputError(f"the model {model_id} is no longer requested")
                if failure is None:
                    source.deliver_fit_result(self._require_bundle(model_id))
                else:
                    source.deliver_fit_result(FitFailure(model_id, failure))

    def prepare_checkpoint(self) -> PreparedCheckpoint:
        """Capture the engine and the buffered samples. Both may change while files are written."""
        flush_number = max(self._flush_number, self.history.last_flush, self.scores.last_flush) + 1
        checkpoint = Checkpoint(self.name, self._store.journal.position, flush_number)
        snapshot = self.source.to_snapshot()
        history_count, score_count = self.history.seal_blocks(), self.scores.seal_blocks()
        self.checkpoint_bytes, self.is_dirty = len(snapshot), False

        def write_files() -> None:
            self.history.stage_flush(flush_number, history_count)
            self.scores.stage_flush(flush_number, score_count)
            self._snapshots.save(checkpoint, snapshot)

        return PreparedCheckpoint(checkpoint, write_files, self.source.model_ids)

    def commit_checkpoint(self, prepared: PreparedCheckpoint) -> None:
        """Atomically adopt the files that `prepared` wrote. After an OSError, call it again."""
        checkpoint = prepared.checkpoint
        self._store.journal.save_checkpoint(checkpoint)
        self.checkpoint_position, self._flush_number = checkpoint.position, checkpoint.flush_number
        self.history.commit_flush()
        self.scores.commit_flush()
        self._snapshots.delete_others(checkpoint)
        self.models.delete_old_models(prepared.model_ids | self.source.model_ids)

    def _load_bundle(self, model_id: str) -> Bundle:
        return self._cached_bundles.pop(model_id, None) or self.models.load(model_id)

    def _require_bundle(self, model_id: str) -> Bundle:
        try:
            return self._load_bundle(model_id)
        except FileNotFoundError:
            raise InputError(f"{self.name!r} has no stored model {model_id!r}") from None
        except (StoredStateError, OSError) as error:
            raise InputError(f"the model {model_id!r} cannot be loaded: {error}") from None
