"""Offline changes to a state directory: seeding, importing and deleting a source."""

import shutil
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec

from midwatch.daemon.monitoring.metrics import Metrics
from midwatch.daemon.runtime.problems import ProblemRegistry
from midwatch.daemon.runtime.wakeup import Waker
from midwatch.daemon.settings.schema import Settings
from midwatch.daemon.sources.checkpointer import Checkpointer
from midwatch.daemon.sources.managed_source import ManagedSource
from midwatch.daemon.sources.manager import SourceManager
from midwatch.daemon.store.backup import copy_state
from midwatch.daemon.store.directory import DATA_DIRECTORIES
from midwatch.daemon.store.scores import trace_to_samples
from midwatch.daemon.store.store import Store
from midwatch.engine.actions import Acknowledge
from midwatch.engine.errors import InputError
from midwatch.engine.models.bundle import Bundle, FitFailure
from midwatch.engine.models.schedule import FitRequest, ReplayOptions
from midwatch.engine.models.training import fit_bundle
from midwatch.engine.offline import replay_blocks
from midwatch.engine.source import Source
from midwatch.engine.status import SourceStatus
from midwatch.engine.telemetry.samples import History, Samples

_FLUSH_SAMPLE_COUNT = 2_000_000  # Bounds the memory that seeding uses.


@dataclass(frozen=True)
class SeedResult:
    sample_count: int  # Of accepted samples.
    status: SourceStatus


@contextmanager
def open_state_editor(root: Path, settings: Settings | None) -> Iterator[StateEditor]:
    """If `settings` is None, keep the settings that the state was written with.

    Those lack the `history` section, and its defaults may be lower, so no history expires then.
    """
    with Store(root) as store:
        yield StateEditor(store, settings)


class StateEditor:
    def __init__(self, store: Store, settings: Settings | None) -> None:
        metrics, self._problems = Metrics(), ProblemRegistry()
        self.store = store
        self.sources = SourceManager(settings, store, metrics, self._problems)
        self._checkpointer = Checkpointer(
            self.sources, store, metrics, self._problems, Waker(), deletes_history=bool(settings)
        )
        # With an empty journal, each source can be added or removed independently.
        self._checkpoint_all()

    def seed_source(
        self, name: str, blocks: Iterable[Samples], excluded_intervals: Sequence[tuple[int, int]]
    ) -> SeedResult:
        """Create the source `name`, and replay `blocks` through it."""
        managed = self.sources.add_source(name)
        replay_options = ReplayOptions(excluded_intervals=excluded_intervals, trace_scores=True)
        source = managed.source = Source(
            name, self.sources.settings, managed.history, replay_options
        )

        def fit_and_save(request: FitRequest, history: History) -> Bundle | FitFailure:
            if isinstance(result := fit_bundle(request, history), Bundle):
                managed.models.save(request.model_id, result.to_bytes())
            return result

        sample_count = flushed_count = 0
        for report in replay_blocks(source, managed.history, blocks, fit=fit_and_save):
            sample_count += report.accepted_count
            for trace in report.traces:
                managed.scores.append(trace_to_samples(trace))
            for message in report.messages:
                self.store.event_log.add_message(message)
            if sample_count - flushed_count >= _FLUSH_SAMPLE_COUNT:
                flushed_count, managed.is_dirty = sample_count, True
                self._checkpoint_all()
        self._finish_seeding(managed)
        return SeedResult(sample_count, source.get_status())

    def import_source(self, name: str, origin: Path, replace: bool) -> None:
        """Copy the source `name` from the state directory or backup `origin`."""
        with TemporaryDirectory(prefix=".import-", dir=self.store.root) as temporary_directory:
            copy_state(origin, Path(temporary_directory), only_source=name)
            with open_state_editor(Path(temporary_directory), None) as origin_editor:
                if name not in origin_editor.sources:
                    raise InputError(f"{origin} holds no source {name!r}")
                self.prepare_new_source(name, replace)
                for data_directory in DATA_DIRECTORIES:
                    directory = origin_editor.store.get_source_directory(data_directory, name)
                    if directory.exists():
                        (self.store.root / data_directory).mkdir(exist_ok=True)
                        directory.rename(self.store.get_source_directory(data_directory, name))
                self.store.event_log.copy_source_from(origin_editor.store.event_log, name)
                managed = self.sources.add_source(name)
                managed.restore_snapshot(
                    origin_editor.sources[name].source.to_snapshot(), self.sources.settings
                )
        self._checkpoint_all()

    def prepare_new_source(self, name: str, replace: bool) -> None:
        """Raise InputError unless `name` can be added. If `replace`, delete its existing state."""
        if self._has_source(name):
            if not replace:
                raise InputError(f"the state already holds {name!r}; --replace discards that")
            self.forget_source(name, withdraw=True)
        if len(self.sources) >= self.sources.settings.caps.sources:
            raise InputError(f"adding {name!r} would exceed caps.sources")

    def forget_source(self, name: str, withdraw: bool) -> None:
        """Delete a source and its files. If `withdraw`, publish the closing of its episodes."""
        if not self._has_source(name):
            raise InputError(f"there is no source {name!r}")
        self.sources.remove_source(name, withdraw)
        self.store.event_log.delete_source(name)
        self.store.journal.delete_checkpoint(name)
        for data_directory in DATA_DIRECTORIES:
            if (directory := self.store.get_source_directory(data_directory, name)).exists():
                shutil.rmtree(directory)

    def _has_source(self, name: str) -> bool:
        directories = (
            self.store.get_source_directory(data_directory, name)
            for data_directory in DATA_DIRECTORIES
        )
        return name in self.sources or any(directory.exists() for directory in directories)

    def _finish_seeding(self, managed: ManagedSource) -> None:
        """Acknowledge the archive's closed episodes, and queue the open ones for publication."""
        for episode in managed.source.list_active_episodes():
            if episode.state == "closed":
                acknowledgement = Acknowledge(
                    episode_id=episode.episode_id, who="seed", at=time.time_ns()
                )
                managed.source.apply_action(acknowledgement)
            else:
                self.store.outbox.add(msgspec.structs.replace(episode, state="opened"))
        self.sources.advisories.queue_open_advisories(managed.source.advisories)
        for message in managed.source.drain().messages:
            self.store.event_log.add_message(message)
        managed.is_dirty = True
        self._checkpoint_all()

    def _checkpoint_all(self) -> None:
        if not self._checkpointer.checkpoint_all():
            raise InputError(self._problems.get_problems()[-1].text)
