"""The HTTP server's thread-safe view of the service.

The engines belong to the main loop, so each method runs its work there. A method raises InputError
for an unknown name or an invalid request, and TimeoutError if the main loop does not start it in
time. `get_health` and `render_metrics` always return.
"""

import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple, Protocol

import msgspec
import structlog
from werkzeug.exceptions import Conflict, NotFound

from midwatch.daemon.monitoring.metrics import Metrics
from midwatch.daemon.runtime.call_queue import CONTINUE, WAIT, CallQueue, Steps
from midwatch.daemon.runtime.status import (
    AuditDetails,
    AuditRecord,
    DaemonStatus,
    Health,
    ModelRecord,
    RejectRecord,
)
from midwatch.daemon.sources.manager import SourceManager
from midwatch.daemon.store.channel_reader import read_channels
from midwatch.daemon.store.directory import DATABASE
from midwatch.daemon.store.event_reader import EventReader
from midwatch.daemon.store.journal import ApplyAction, Command, PinModel
from midwatch.daemon.store.scores import read_traces
from midwatch.daemon.store.segments import HistoryView
from midwatch.daemon.store.store import Store
from midwatch.daemon.web.audit_details import build_audit_record, get_identification
from midwatch.daemon.web.search import SearchFilter, get_time_key
from midwatch.engine.actions import Action, AdvisoryAction, Mark, Shelve
from midwatch.engine.advisories.message import AdvisoryMessage, AdvisorySeries
from midwatch.engine.errors import InputError
from midwatch.engine.message import EpisodeMessage
from midwatch.engine.pipeline.scoring_pipeline import ScoreTrace
from midwatch.engine.settings.channel_schema import ChannelSettings
from midwatch.engine.status import SourceStatus
from midwatch.engine.telemetry.samples import Samples
from midwatch.engine.times import EARLIEST, FOREVER

log = structlog.get_logger()
_REQUEST_TIMEOUT_SECONDS = 15.0
_SCRAPE_TIMEOUT_SECONDS = 2.0  # After this, a scrape gets the previous gauge values.
# A new alarm is published after every earlier message. So a bulk action queues this many at a time
# and waits for the broker to take them, though no longer than this in total.
_BULK_CHUNK_SIZE = 128
_MAX_BULK_WAIT_SECONDS = 10.0


class ServiceInterface(Protocol):
    """The part of the service that the proxy uses."""

    calls: CallQueue
    metrics: Metrics
    sources: SourceManager
    store: Store

    def get_health(self) -> Health:
        """Thread-safe. The other methods must run in the main loop."""

    def get_status(self, source_statuses: list[SourceStatus] | None = None) -> DaemonStatus: ...

    def count_unpublished_messages(self) -> int: ...

    def execute_command(self, command: Command, record: AuditRecord) -> None: ...

    def stage_command(self, command: Command, record: AuditRecord) -> None: ...

    def commit_commands(self) -> None: ...


class SkippedEpisode(msgspec.Struct):
    episode_id: str
    reason: str


class ActiveSnapshot(NamedTuple):
    version: str  # Changes with every episode message.
    episodes: list[EpisodeMessage]


class _GaugeInputs(NamedTuple):
    status: DaemonStatus
    active_episodes: list[EpisodeMessage]


class ServiceProxy:
    def __init__(self, service: ServiceInterface) -> None:
        """Must be constructed in the main loop's thread."""
        self._service = service
        self._sources, self._event_log = service.sources, service.store.event_log
        self._gauge_inputs = _GaugeInputs(service.get_status(), self._sources.get_active_episodes())
        self.events = EventReader(service.store.root / DATABASE)
        self._instance_id = secrets.token_hex(4)
        self._active_snapshot = ActiveSnapshot("", [])

    def get_health(self) -> Health:
        return self._service.get_health()

    def render_metrics(self) -> bytes:
        with suppress(TimeoutError):
            self._gauge_inputs = self._service.calls.run_steps_and_wait(
                self._read_gauge_inputs(), _SCRAPE_TIMEOUT_SECONDS
            )
        status, active_episodes = self._gauge_inputs
        status = msgspec.structs.replace(status, health=self.get_health())
        return self._service.metrics.render_text(status, active_episodes)

    def get_status(self) -> DaemonStatus:
        """Return the status of the daemon and of every source, without channels."""
        return self._run_in_main_loop(self._read_status())

    def get_source_status(self, name: str) -> SourceStatus:
        """Return the status of one source, with its channels."""
        return self._call_in_main_loop(
            lambda: self._sources[name].source.get_status(include_channels=True)
        )

    def get_active_episodes(self) -> list[EpisodeMessage]:
        return self._run_in_main_loop(self._read_active_episodes())

    def get_active_snapshot(self) -> ActiveSnapshot:
        """Return the active episodes as of the last message, which many pages can poll cheaply."""

        def refresh_snapshot() -> Steps[ActiveSnapshot]:
            version = f"{self._instance_id}-{self._service.store.outbox.last_sequence_number}"
            if version != self._active_snapshot.version:
                episodes = yield from self._read_active_episodes()
                self._active_snapshot = ActiveSnapshot(version, episodes)
            return self._active_snapshot

        return self._run_in_main_loop(refresh_snapshot())

    def search_episodes(
        self, search: SearchFilter, active: list[EpisodeMessage] | None = None
    ) -> list[EpisodeMessage]:
        """Return the matching episodes, active or not, with the last detected first.

        `active` is the result of `get_active_episodes`, if the caller already has it.
        """
        active = self.get_active_episodes() if active is None else active
        active_ids = {episode.episode_id for episode in active}
        episodes = list(filter(search.matches_episode, active)) + [
            episode
            for episode in self.events.read_episodes(search.source)
            if episode.episode_id not in active_ids and search.matches_episode(episode)
        ]
        episodes.sort(
            key=lambda episode: (get_time_key(episode.detected_at), episode.episode_id),
            reverse=True,
        )
        return episodes

    def build_channel_resolver(self, source: str) -> Callable[[str], ChannelSettings]:
        return self._sources.settings.select_source(source).build_channel_resolver()

    def get_history_view(self, source: str) -> HistoryView:
        return self._call_in_main_loop(lambda: self._sources[source].history.get_view())

    def get_history_range(self, source: str) -> tuple[int, int] | None:
        """Return the first and last stored timestamps, or None if there is no sample."""
        view = self.get_history_view(source)
        if (first_block := next(view.read(EARLIEST, FOREVER), None)) is None:
            return None
        last_times = [segment.max_time for segment in view.segments]
        last_times += [int(block.time.max()) for block in view.unflushed]
        return int(first_block.time[0]), max(last_times)

    def get_episode_messages(self, episode_id: str) -> list[EpisodeMessage]:
        """Return an episode's messages, oldest first. If it is active, the last is up to date."""
        return self._call_in_main_loop(lambda: self._collect_messages(episode_id))

    def read_history(
        self, source: str, channels: Sequence[str], start: int, end: int
    ) -> Iterator[Samples]:
        """Return the samples of `channels` in time order. The files are read in this thread.

        A block's `names` may also list other channels.
        """
        return read_channels(self.get_history_view(source), channels, start, end)

    def read_traces(self, source: str, start: int, end: int) -> list[ScoreTrace]:
        """Return each detector's score and threshold at every grid row."""
        view = self._call_in_main_loop(lambda: self._sources[source].scores.get_view())
        return read_traces(view, start, end)

    def get_rejects(self) -> list[RejectRecord]:
        return self._call_in_main_loop(self._event_log.get_rejects)

    def get_shelves_and_marks(self, source: str, episode_id: str) -> list[Shelve | Mark]:
        """Return the episode's own shelves and its mark."""

        def collect_actions() -> list[Shelve | Mark]:
            if source not in self._sources:
                return []
            status = self._sources[source].source.get_status()
            actions: list[Shelve | Mark] = [*status.shelves, *status.marks]
            return [action for action in actions if action.episode_id == episode_id]

        return self._call_in_main_loop(collect_actions)

    def get_models(self, source: str) -> list[ModelRecord]:
        """Return the source's stored models, newest first."""
        model_store, status = self._call_in_main_loop(
            lambda: (self._sources[source].models, self._sources[source].source.get_status())
        )
        return [
            ModelRecord(
                source=source,
                model_id=model.manifest.model_id,
                stored_at=model.stored_at,
                size=model.size_bytes,
                current=model.manifest.model_id == status.model,
                pinned=model.manifest.model_id == status.model and status.pinned,
                manifest=model.manifest,
            )
            for model in model_store.list_models()
        ]

    def apply_action(
        self,
        source: str,
        action: Action,
        notification: int | None = None,
        *,
        episode_id: str | None = None,
    ) -> None:
        """Return once `action` is committed to the journal.

        Raises Conflict if `notification` is given, and the action's episode has notified since.
        `episode_id` names that episode for the audit log, if `action` does not.
        """
        episode_id = getattr(action, "episode_id", episode_id)
        identified_by = get_identification()

        # One call in the main loop, so that no escalation comes between the check and the action.
        def apply_if_current() -> None:
            episode = self._find_latest_message(episode_id) if episode_id else None
            if episode and (conflict := _describe_conflict(episode, notification)):
                raise Conflict(conflict)
            record = build_audit_record(source, action, episode, identified_by)
            self._service.execute_command(ApplyAction(source, action), record)

        self._call_in_main_loop(apply_if_current)

    def apply_to_episodes(
        self,
        notifications: Mapping[str, int | None],
        build_actions: Callable[[EpisodeMessage], Iterable[Action]],
    ) -> list[SkippedEpisode]:
        """Apply and commit each episode's actions, and return the episodes left out.

        `notifications` maps each id to the notification number that the operator saw, or to None
        for any. Raises NotFound, with nothing changed, if an id is unknown.
        """
        identified_by = get_identification()

        def apply_all() -> Steps[list[SkippedEpisode]]:
            for episode_id in notifications:
                sources = (managed.source for managed in self._sources.values())
                is_tracked = any(source.has_episode(episode_id) for source in sources)
                if not (is_tracked or self._event_log.get_episode_messages(episode_id)):
                    raise NotFound(f"there is no episode {episode_id!r}")
                yield CONTINUE
            record, skipped, deadline = None, [], time.monotonic() + _MAX_BULK_WAIT_SECONDS
            for number, (episode_id, notification) in enumerate(notifications.items(), 1):
                if number % _BULK_CHUNK_SIZE == 0:
                    yield from self._wait_for_publication(deadline)
                yield CONTINUE  # Not after the check: the episode could escalate meanwhile.
                try:
                    if not (episode := self._find_latest_message(episode_id)):
                        raise InputError("the episode is no longer stored")
                    if conflict := _describe_conflict(episode, notification):
                        raise InputError(conflict)
                    for action in build_actions(episode):
                        record = build_audit_record(episode.source, action, episode, identified_by)
                        self._service.stage_command(ApplyAction(episode.source, action), record)
                except InputError as error:
                    skipped.append(SkippedEpisode(episode_id, str(error)))
            if record:
                count = len(notifications) - len(skipped)
                log.info(
                    "action", action=record.action, who=record.who, why=record.why, episodes=count
                )
                self._service.commit_commands()
            return skipped

        return self._run_in_main_loop(apply_all())

    def get_advisories(self, source: str | None = None) -> list[AdvisoryMessage]:
        """Return the open and closed advisories of `source`, or of every source."""
        return self._call_in_main_loop(
            lambda: [
                message
                for managed in ([self._sources[source]] if source else self._sources.values())
                for message in managed.source.list_advisories()
            ]
        )

    def get_advisory(self, advisory_id: str) -> tuple[AdvisoryMessage, AdvisorySeries]:
        def read_advisory() -> tuple[AdvisoryMessage, AdvisorySeries]:
            message = self._find_advisory(advisory_id)
            return message, self._sources[message.source].source.get_advisory_series(advisory_id)

        return self._call_in_main_loop(read_advisory)

    def apply_advisory_action(self, action: AdvisoryAction, notification: int | None) -> str:
        """Like `apply_action`. Return the advisory's source."""
        identified_by = get_identification()

        def apply_if_current() -> str:
            advisory = self._find_advisory(action.advisory_id)
            if notification not in (None, advisory.notification):
                raise Conflict(
                    f"the advisory is at notification {advisory.notification}, not "
                    f"{notification}: {advisory.summary}"
                )
            record = build_audit_record(advisory.source, action, None, identified_by)
            self._service.execute_command(ApplyAction(advisory.source, action), record)
            return advisory.source

        return self._call_in_main_loop(apply_if_current)

    def pin_model(self, source: str, model_id: str | None, who: str, why: str = "") -> None:
        """Use a stored model until it is unpinned. A `model_id` of None unpins."""
        record = AuditRecord(
            at=time.time_ns(),
            source=source,
            action="unpin" if model_id is None else "pin",
            who=who,
            why=why,
            details=AuditDetails(model_id=model_id, identified_by=get_identification()),
        )
        command = PinModel(source, model_id)
        self._call_in_main_loop(lambda: self._service.execute_command(command, record))

    def _find_advisory(self, advisory_id: str) -> AdvisoryMessage:
        for managed in self._sources.values():
            if message := managed.source.advisories.find_message(advisory_id):
                return message
        raise NotFound(f"there is no advisory {advisory_id!r}")

    def _find_latest_message(self, episode_id: str) -> EpisodeMessage | None:
        for managed in self._sources.values():
            if message := managed.source.get_active_episode(episode_id):
                return message
        return next(reversed(self._event_log.get_episode_messages(episode_id)), None)

    def _collect_messages(self, episode_id: str) -> list[EpisodeMessage]:
        messages = self._event_log.get_episode_messages(episode_id) + [
            message
            for managed in self._sources.values()
            if (message := managed.source.get_active_episode(episode_id))
        ]
        if not messages:
            raise InputError(f"there is no episode {episode_id!r}")
        return list({message.message_id: message for message in messages}.values())

    def _wait_for_publication(self, deadline: float) -> Steps[None]:
        while (
            self._service.count_unpublished_messages() > _BULK_CHUNK_SIZE
            and time.monotonic() < deadline
        ):
            yield WAIT

    def _read_status(self) -> Steps[DaemonStatus]:
        statuses = []
        for managed in list(self._sources.values()):
            statuses.append(managed.source.get_status())
            yield CONTINUE
        return self._service.get_status(statuses)

    def _read_active_episodes(self) -> Steps[list[EpisodeMessage]]:
        episodes = []
        for managed in list(self._sources.values()):
            episodes += managed.source.list_active_episodes()
            yield CONTINUE
        return episodes

    def _read_gauge_inputs(self) -> Steps[_GaugeInputs]:
        status = yield from self._read_status()
        return _GaugeInputs(status, (yield from self._read_active_episodes()))

    def _run_in_main_loop[ResultT](self, steps: Steps[ResultT]) -> ResultT:
        return self._service.calls.run_steps_and_wait(steps, _REQUEST_TIMEOUT_SECONDS)

    def _call_in_main_loop[ResultT](self, function: Callable[[], ResultT]) -> ResultT:
        return self._service.calls.call_and_wait(function, _REQUEST_TIMEOUT_SECONDS)


def _describe_conflict(episode: EpisodeMessage, notification: int | None) -> str | None:
    if notification in (None, episode.notification):
        return None
    return (
        f"the episode is at notification {episode.notification}, not {notification}: "
        f"{episode.summary}"
    )
