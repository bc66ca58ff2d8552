"""Owns every source's engine, and changes them only through journal entries.

An entry is applied, then committed in one transaction with the episode messages that it caused.
Only then is the telemetry acknowledged. A restart applies the same entries in the same way.
"""

from collections import deque
from collections.abc import Callable, Collection, Sequence
from functools import partial

import msgspec
import numpy as np
import structlog
from pydantic import ValidationError

from midwatch.daemon.monitoring.metrics import TOO_MANY_SOURCES, Metrics
from midwatch.daemon.payloads.decoder import Decoder, DecodeResult
from midwatch.daemon.payloads.messages import RawMessage, RebirthRequest
from midwatch.daemon.runtime.logs import LogRateLimiter
from midwatch.daemon.runtime.problems import ProblemRegistry
from midwatch.daemon.runtime.status import RejectRecord
from midwatch.daemon.settings.schema import Settings
from midwatch.daemon.sources.advisories import AdvisoryCoordinator
from midwatch.daemon.sources.managed_source import ManagedSource
from midwatch.daemon.store.journal import (
    Baseline,
    Checkpoint,
    Command,
    DeliverModel,
    JournalEntry,
    MessageBatch,
    PausedBatch,
    ResumeScoring,
    StopWaiting,
    Tick,
)
from midwatch.daemon.store.scores import trace_to_samples
from midwatch.daemon.store.segments import write_segment
from midwatch.daemon.store.store import Store
from midwatch.engine.errors import InputError
from midwatch.engine.message import EpisodeMessage
from midwatch.engine.models.bundle import Bundle, FitFailure
from midwatch.engine.settings.schema import EngineSettings
from midwatch.engine.source import SourceReport
from midwatch.engine.storage.envelope import StoredStateError, UnsupportedFormatError
from midwatch.engine.telemetry.samples import Samples
from midwatch.engine.times import DAY, MINUTE

log = structlog.get_logger()
# The settings that determine the effect of a journal entry.
_JOURNALLED_SETTINGS = {*EngineSettings.model_fields, "subscriptions", "payloads", "database"}
_MAX_NAMES_OVER_CAP = 20
MAX_LIMITED_SOURCES_OVER_CAP = 256  # Bounds memory if a publisher invents source names.
_FAILED_BATCH_DIRECTORY = "failed"
_MAX_FAILED_BATCHES = 1000  # A persistent fault must not fill the disk.
_MAX_EPISODE_LOGS_PER_MINUTE = 600
_MAX_WITHDRAWN_EPISODES = 10_000  # Recent episodes searched when a checkpoint is unreadable.


class SourceManager:
    """A read-only collection of sources by name. Only its own methods add or remove one."""

    def __init__(
        self, settings: Settings | None, store: Store, metrics: Metrics, problems: ProblemRegistry
    ) -> None:
        """Resume from `store`. If `settings` is None, keep those of the journal's baseline."""
        self._sources: dict[str, ManagedSource] = {}
        self._fit_queue: dict[str, ManagedSource] = {}
        self._invalidated_names: set[str] = set()  # Their active lists must be published.
        self._names_over_cap: deque[str] = deque(maxlen=_MAX_NAMES_OVER_CAP)
        self._store, self._metrics, self._problems = store, metrics, problems
        self.advisories = AdvisoryCoordinator(store, metrics)
        self._log_limiter = LogRateLimiter()
        self.pauses_new_sources = False
        self._recovering = True
        self.settings = self._load_baseline_settings() or settings or Settings()
        self._decoder = Decoder(self.settings)
        self._recover_state()
        self._recovering = False
        if settings:
            self.apply_settings(settings)

    def __getitem__(self, name: str) -> ManagedSource:
        if name not in self._sources:
            raise InputError(f"there is no source {name!r}")
        return self._sources[name]

    def __contains__(self, name: str) -> bool:
        return name in self._sources

    def __len__(self) -> int:
        return len(self._sources)

    def values(self) -> Collection[ManagedSource]:
        return self._sources.values()

    @property
    def decoder(self) -> Decoder:
        return self._decoder

    @property
    def fit_queue(self) -> Collection[ManagedSource]:
        """The sources that have a pending fit, in order of request."""
        return self._fit_queue.values()

    @property
    def names_over_cap(self) -> Sequence[str]:
        """The most recent sources that `caps.sources` rejected."""
        return self._names_over_cap

    def get_active_episodes(self) -> list[EpisodeMessage]:
        return [
            message
            for managed in self._sources.values()
            for message in managed.source.list_active_episodes()
        ]

    def invalidate_active_list(self, name: str) -> None:
        """Record that the source's retained list of active episodes must be published again."""
        self._invalidated_names.add(name)

    def invalidate_all_active_lists(self) -> None:
        self._invalidated_names.update(self._sources)

    def pop_invalidated_name(self) -> str | None:
        return self._invalidated_names.pop() if self._invalidated_names else None

    def create_baseline(self) -> Baseline:
        return Baseline(
            self._store.journal.position,
            _serialize_journalled_settings(self.settings),
            self._decoder.create_snapshot(),
        )

    def ingest_messages(
        self,
        messages: list[RawMessage],
        now: int,
        on_decoded: Callable[[Collection[str]], None] = lambda source_names: None,
    ) -> list[RebirthRequest]:
        """Journal and evaluate `messages`. Return the requests that the caller must publish.

        A command that `on_decoded` executes precedes the messages in the journal.
        """
        decoded = self._decoder.decode(messages)
        on_decoded(decoded.samples.keys())
        batch = (PausedBatch if self.pauses_new_sources else MessageBatch)(now, messages)
        self._store.journal.append(batch)
        self._metrics.messages.inc(len(messages))
        self._apply_batch(batch, decoded, self._store.journal.position)
        if self.advisories.has_new_day and self._sources:
            self._call_engine(next(iter(self._sources.values())), self._compare_fleet)
        return decoded.rebirth_requests

    def advance_wall_clock(self, now: int) -> None:
        changed_names = [
            name for name, managed in self._sources.items() if self._apply_tick(managed, now)
        ]
        if changed_names:
            self._store.journal.append(Tick(now, changed_names))

    def execute_command(self, command: Command) -> None:
        """Raises InputError, with nothing changed, if `command` is invalid."""
        managed = self[command.source]
        self._apply_command(managed, command)
        self._store.journal.append(command)
        self._collect_output(managed)

    def resume_scoring(self, name: str) -> None:
        self._store.journal.append(ResumeScoring(name))
        self._apply_resume(self[name])

    def deliver_fit_result(self, name: str, model_id: str, result: Bundle | FitFailure) -> None:
        """Complete the source's pending fit. A Bundle must already be in its model store."""
        self._fit_queue.pop(name, None)  # Its next request goes to the end of the queue.
        if isinstance(result, Bundle):
            self[name].cache_bundle(result)
        failure = result.reason if isinstance(result, FitFailure) else None
        self.execute_command(DeliverModel(name, model_id, failure))

    def apply_settings(self, settings: Settings) -> None:
        """Move every source to `settings`. The caller must then checkpoint them all."""
        previous_json = _serialize_journalled_settings(self.settings)
        decoder = Decoder(settings)
        decoder.restore_snapshot(self._decoder.create_snapshot())
        self.settings, self._decoder = settings, decoder
        if _serialize_journalled_settings(settings) != previous_json:
            for managed in self._sources.values():
                managed.restore_snapshot(managed.source.to_snapshot(), settings)
                self._collect_output(managed)
        self.invalidate_all_active_lists()

    def add_source(self, name: str, checkpoint: Checkpoint | None = None) -> ManagedSource:
        managed = self._sources[name] = ManagedSource(name, self.settings, self._store, checkpoint)
        self._metrics.declare_source(name)
        self.invalidate_active_list(name)
        if checkpoint is None and managed.history.segments:  # The database was lost.
            managed.activate_newest_model()
        return managed

    def remove_source(self, name: str, withdraw: bool) -> None:
        """Remove the source, if it exists. If `withdraw`, close its active episodes."""
        self._fit_queue.pop(name, None)
        if (managed := self._sources.pop(name, None)) and withdraw:
            self._withdraw_episodes(managed.source.list_active_episodes(), "the source was removed")
            self.advisories.withdraw_advisories(managed.source.advisories)

    def _compare_fleet(self) -> None:
        trackers = [managed.source.advisories for managed in self._sources.values()]
        for command in self.advisories.compare_sources(trackers):
            self.execute_command(command)

    def _withdraw_episodes(self, episodes: list[EpisodeMessage], reason: str) -> None:
        """Close `episodes`, which no engine tracks any more, so that consoles remove them."""
        for episode in episodes:
            closing_message = msgspec.structs.replace(
                episode,
                message_id=f"{episode.message_id}-withdrawn",
                state="closed",
                close_reason="no_data",
                in_alarm=False,
                summary=f"Withdrawn, not recovered: {reason}.",
            )
            self._enqueue_message(closing_message)

    def _load_baseline_settings(self) -> Settings | None:
        try:
            return Settings.model_validate(
                msgspec.json.decode(self._store.journal.baseline.settings)
            )
        except msgspec.DecodeError, ValidationError:
            return None

    def _recover_state(self) -> None:
        journal = self._store.journal
        if path := self._store.database.damaged_file_path:
            text = f"the database was damaged and is now {path.name}; history and models remain"
            self._problems.report_problem("state", text, "database", DAY)
        try:
            self._decoder.restore_snapshot(journal.baseline.decoder)
        except UnsupportedFormatError as error:
            raise InputError(f"{self._store.root} cannot be opened: {error}") from None
        except StoredStateError:
            pass  # Absent or damaged: the decoder requests the senders' aliases again.
        for checkpoint in journal.read_checkpoints():
            self._restore_source(checkpoint)
        for record in journal.read_records():
            self._replay_entry(record.position, record.entry)

    def _restore_source(self, checkpoint: Checkpoint) -> None:
        name = checkpoint.source
        managed = self.add_source(name, checkpoint)
        try:
            managed.restore_checkpoint(checkpoint, self.settings)
        except UnsupportedFormatError as error:
            raise InputError(f"{self._store.root} cannot be opened: {error}") from None
        except StoredStateError as error:
            text = f"{name!r} was reset, because its checkpoint is unreadable: {error}"
            self._problems.report_problem("state", text, name, DAY)
            managed.activate_newest_model()
            episodes = self._store.event_log.get_recent_episodes(_MAX_WITHDRAWN_EPISODES, name)
            open_episodes = [episode for episode in episodes if episode.state != "closed"]
            self._withdraw_episodes(open_episodes, "state was lost")
        self._collect_output(managed)

    def _replay_entry(self, position: int, entry: JournalEntry | None) -> None:
        if entry is None:
            text = "a damaged journal entry was skipped"
            self._problems.report_problem("state", text, "journal", DAY)
        elif isinstance(entry, MessageBatch):
            self._apply_batch(entry, self._decoder.decode(entry.messages), position)
        else:
            for name in entry.sources if isinstance(entry, Tick) else [entry.source]:
                managed = self._sources.get(name)
                if managed is None or managed.checkpoint_position >= position:
                    continue
                if isinstance(entry, Tick):
                    self._apply_tick(managed, entry.now)
                    continue
                if isinstance(entry, ResumeScoring):
                    self._apply_resume(managed)
                    continue
                try:
                    self._apply_command(managed, entry)
                except InputError as error:
                    text = f"{name!r} could not resume fully: {error}"
                    self._problems.report_problem("state", text, name, DAY)
                self._collect_output(managed)

    def _apply_batch(self, batch: MessageBatch, decoded: DecodeResult, position: int) -> None:
        for reject in decoded.rejects:
            self._record_reject(
                reject.reason, reject.detail, reject.received_at, reject.topic, reject.payload
            )
        for name, samples in decoded.samples.items():
            managed = self._sources.get(name)
            if managed is None and not self._can_add_source(name, samples):
                if name not in self._names_over_cap:
                    self._names_over_cap.append(name)
                self._record_reject(TOO_MANY_SOURCES, f"{name!r} exceeds caps.sources", batch.now)
                continue
            if managed is None:
                managed = self.add_source(name)
                if isinstance(batch, PausedBatch):
                    managed.source.pause_scoring()
            if managed.checkpoint_position < position:
                feed_samples = partial(managed.source.feed_samples, samples, batch.now)
                if self._call_engine(managed, feed_samples):
                    self._salvage_samples(managed, samples, batch.now)
                self._collect_output(managed)

    def _can_add_source(self, name: str, samples: Samples) -> bool:
        """A source with a limited channel may exceed `caps.sources`, by a bounded number."""
        excess_count = len(self._sources) - self.settings.caps.sources
        if not 0 <= excess_count < MAX_LIMITED_SOURCES_OVER_CAP:
            return excess_count < 0
        resolve_channel = self.settings.select_source(name).build_channel_resolver()
        return any(
            resolve_channel(samples.names[code]).has_checks for code in np.unique(samples.channel)
        )

    def _salvage_samples(self, managed: ManagedSource, samples: Samples, now: int) -> None:
        """Check the limits of `samples`, on which the engine raised, and keep them in a file."""
        self._call_engine(managed, partial(managed.source.check_limits_only, samples, now))
        directory = self._store.root / _FAILED_BATCH_DIRECTORY
        path = directory / f"{now}-{managed.history.directory.name}.parquet"
        try:
            directory.mkdir(exist_ok=True)
            if len(list(directory.iterdir())) >= _MAX_FAILED_BATCHES and not path.exists():
                raise OSError(f"it already has {_MAX_FAILED_BATCHES} files")
            write_segment(path, managed.name, [samples.sort_by_time()])
            text = f"batches that could not be evaluated are kept in {directory}"
        except Exception as error:  # The samples that the engine rejects may be unwritable too.
            text = f"a batch that could not be evaluated was not saved in {directory}: {error}"
        self._problems.report_problem("state", text, _FAILED_BATCH_DIRECTORY, DAY)

    def _apply_tick(self, managed: ManagedSource, now: int) -> bool:
        """Return True if the source's state changed."""
        changed = self._call_engine(managed, partial(managed.source.advance_wall_clock, now))
        if changed:
            self._collect_output(managed)
        return bool(changed)

    def _apply_command(self, managed: ManagedSource, command: Command) -> None:
        """Raises InputError if `command` is invalid."""
        try:
            managed.execute_command(command)
        except Exception as error:
            # These two score the queued samples, so they can fail as a batch can.
            if isinstance(error, InputError) or not isinstance(command, DeliverModel | StopWaiting):
                raise
            self._report_engine_fault(managed, error)

    def _apply_resume(self, managed: ManagedSource) -> None:
        self._call_engine(managed, managed.source.resume_scoring)
        self._collect_output(managed)

    def _call_engine(
        self, managed: ManagedSource, function: Callable[[], bool | None]
    ) -> bool | None:
        """Return the result of `function`, or True if it raises, since state may have changed.

        An exception in one engine must neither stop the other sources nor fail every restart.
        """
        try:
            return function()
        except Exception as error:
            self._report_engine_fault(managed, error)
            return True

    def _report_engine_fault(self, managed: ManagedSource, error: Exception) -> None:
        self._metrics.engine_errors.inc()
        if self._log_limiter.try_acquire("engine"):
            log.error("engine fault", source=managed.name, exc_info=error)
        text = f"telemetry of {managed.name!r} could not be evaluated: {type(error).__name__}"
        self._problems.report_problem("engine", text, managed.name, 10 * MINUTE)

    def _collect_output(self, managed: ManagedSource) -> None:
        managed.is_dirty = True
        if managed.source.pending_fit:
            self._fit_queue[managed.name] = managed
        else:
            self._fit_queue.pop(managed.name, None)
        report = managed.source.drain()
        for trace in report.traces:
            managed.scores.append(trace_to_samples(trace))
        for message in report.messages:
            self._enqueue_message(message)
        self.advisories.collect_messages(
            managed.source.advisories, report.advisories, self._recovering
        )
        for problem in report.fit_problems:
            text = f"{managed.name!r}: {problem}"
            self._problems.report_problem("trainer", text, managed.name, DAY)
        if not self._recovering:
            self._update_metrics(managed.name, report)

    def _enqueue_message(self, message: EpisodeMessage) -> None:
        if self._recovering and self._store.event_log.has_message(message):
            return
        self._store.outbox.add(message)
        self._store.event_log.add_message(message)
        if message.state == "opened":
            self._metrics.episodes.inc()
            self._metrics.source_episodes.labels(message.source, message.severity).inc()
        if self._log_limiter.try_acquire("episode", _MAX_EPISODE_LOGS_PER_MINUTE):
            log.info(
                f"episode {message.state}",
                source=message.source,
                episode_id=message.episode_id,
                severity=message.severity,
                summary=message.summary,
            )

    def _update_metrics(self, name: str, report: SourceReport) -> None:
        self._metrics.samples.inc(report.accepted_count)
        self._metrics.source_samples.labels(name).inc(report.accepted_count)
        for outcome, count in report.outcomes.items():
            self._metrics.sample_outcomes.labels(outcome).inc(count)
        for model_id in report.activated_model_ids:
            self._metrics.model_swaps.inc()
            log.info("model swapped", source=name, model=model_id)

    def _record_reject(
        self, reason: str, detail: str, received_at: int, topic: str = "", payload: bytes = b""
    ) -> None:
        if self._recovering:
            return
        self._metrics.rejected_messages.labels(reason).inc()
        if "caps.name_length" in detail:
            problem = f"samples are not monitored: {detail}"
            self._problems.report_problem("coverage", problem, "name_length", DAY, quiet=True)
        text = payload.decode(errors="backslashreplace")
        self._store.event_log.add_reject(
            RejectRecord(at=received_at, reason=reason, topic=topic, detail=detail, payload=text)
        )
        if self._log_limiter.try_acquire(reason):
            log.warning("message rejected", reason=reason, topic=topic, detail=detail)


def _serialize_journalled_settings(settings: Settings) -> str:
    return settings.model_dump_json(include=_JOURNALLED_SETTINGS, exclude_unset=True)
