"""One spacecraft: samples in, episodes out. The daemon and replay both use only this interface.

Admission, the clock, configured limits and staleness process a sample on arrival. Learned scoring
runs behind a queue, because it may have to wait for a model. The engine reads no clock and no
disk, so the same sequence of calls always produces the same messages.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import msgspec
import numpy as np

from midwatch.engine.actions import AcceptAdvisory, AcknowledgeAdvisory, Action
from midwatch.engine.advisories.message import AdvisoryMessage, AdvisorySeries
from midwatch.engine.advisories.tracker import AdvisoryState, AdvisoryTracker
from midwatch.engine.checks.limit_rules import LimitRules
from midwatch.engine.checks.limits import LimitCheck, LimitState
from midwatch.engine.checks.modes import ModeTimeline, ModeTracker
from midwatch.engine.checks.staleness import StalenessCheck, StalenessState
from midwatch.engine.coverage import compute_coverage
from midwatch.engine.episodes.registry import EpisodeRegistry, EpisodeRegistryState
from midwatch.engine.message import EpisodeMessage
from midwatch.engine.models.bundle import Bundle, FitFailure
from midwatch.engine.models.schedule import FitRequest, ReplayOptions
from midwatch.engine.pipeline.scoring_pipeline import PipelineState, ScoreTrace, ScoringPipeline
from midwatch.engine.pipeline.scoring_queue import EndOfInput, LiveSamples, QueueItem, ScoringQueue
from midwatch.engine.settings.schema import EngineSettings
from midwatch.engine.status import SourceStatus
from midwatch.engine.storage.envelope import pack, unpack
from midwatch.engine.telemetry.admission import Admission, DeduplicationState
from midwatch.engine.telemetry.channels import REJECTED, Channels, ChannelTable
from midwatch.engine.telemetry.clock import (
    Clock,
    ClockEvent,
    ClockReset,
    ClockState,
    ClockStep,
    LiveBatch,
    PlaybackDump,
    QuarantinedBatch,
    StraySamples,
)
from midwatch.engine.telemetry.derived import DerivedChannels, DerivedState
from midwatch.engine.telemetry.encoded_batch import DUPLICATE
from midwatch.engine.telemetry.samples import PLAYBACK, History, Samples
from midwatch.engine.telemetry.timestamp_correction import CorrectionState, TimestampCorrector
from midwatch.engine.times import HOUR, MONTH, NEVER, SECOND, format_duration, format_time

_KIND = "source snapshot"
# The idle time after which a mode, or an input of a derived channel, is no longer awaited.
_INPUT_TIMEOUT = SECOND // 2
_MIN_REPORTED_STRAYS = 10  # In an hour of contact. Fewer are isolated corrupt timestamps.
_MAX_LISTED_NAMES = 5


@dataclass(frozen=True)
class SourceReport:
    """The output of a source since the previous call to `Source.drain`."""

    messages: list[EpisodeMessage]
    accepted_count: int
    outcomes: Counter[str]  # Keys are from `admission.OUTCOMES`.
    activated_model_ids: list[str]
    fit_problems: list[str]
    traces: list[ScoreTrace]
    advisories: list[AdvisoryMessage]


class SourceState(msgspec.Struct):
    name: str
    channels: ChannelTable = msgspec.field(default_factory=ChannelTable)
    deduplication: DeduplicationState = msgspec.field(default_factory=DeduplicationState)
    clock: ClockState = msgspec.field(default_factory=ClockState)
    registry: EpisodeRegistryState = msgspec.field(default_factory=EpisodeRegistryState)
    modes: dict[str, ModeTimeline] = {}
    limits: LimitState = msgspec.field(default_factory=LimitState)
    playback_limits: LimitState = msgspec.field(default_factory=LimitState)
    playback_time: int = NEVER  # The latest timestamp of the dump in progress.
    staleness: StalenessState = msgspec.field(default_factory=StalenessState)
    pipeline: PipelineState = msgspec.field(default_factory=PipelineState)
    scoring_queue: list[QueueItem] = []
    derived: DerivedState = msgspec.field(default_factory=DerivedState)
    correction: CorrectionState | None = None
    advisories: AdvisoryState | None = None
    capped_history_end: int = NEVER  # The newest timestamp that `history.max_size` deleted.


class Source:
    def __init__(
        self,
        name: str,
        settings: EngineSettings,
        history: History,
        replay_options: ReplayOptions | None = None,
        state: SourceState | None = None,
    ) -> None:
        self.name = name
        self._settings = settings = settings.select_source(name)
        self._state = state = state or SourceState(name)
        self._accepted_count = 0
        self._outcomes: Counter[str] = Counter()
        self._stray_contact_times: deque[int] = deque(maxlen=_MIN_REPORTED_STRAYS)  # Not stored.
        self._channels = channels = Channels(settings, state.channels)
        self._registry = registry = EpisodeRegistry(name, settings, state.registry)
        state.correction = state.correction or CorrectionState()
        self._corrector = TimestampCorrector(settings.time, channels, state.correction)
        self._admission = Admission(channels, history, self._corrector, state.deduplication)
        self._derived = DerivedChannels(channels.resolve_settings, state.derived)
        self._clock = Clock(settings.time, state.clock)
        self._modes = modes = ModeTracker(settings, channels, state.modes)
        rules = LimitRules(settings, channels, modes)
        self._limits = LimitCheck(rules, registry, state.limits, settings.group_within)
        self._playback_limits = LimitCheck(
            rules, registry, state.playback_limits, settings.group_within, playback=True
        )
        self._staleness = StalenessCheck(settings, channels, registry, state.staleness)
        latest = self._staleness.get_latest_samples()
        modes.seed_timelines(latest)
        self._limits.apply_settings(latest, self._clock.time, self._clock.contact_time)
        self._playback_limits.apply_settings(latest[:0], None, 0)
        needs_statistics, state.advisories = (
            not state.advisories,
            state.advisories or AdvisoryState(),
        )
        self.advisories = AdvisoryTracker(name, settings.design, channels, state.advisories)
        if needs_statistics and self._clock.time is not None:
            self.advisories.backfill_statistics(history, self._clock.time + 1)
        replay_options = replay_options or ReplayOptions()
        self._tracks_advisories = replay_options.track_advisories
        self._pipeline = ScoringPipeline(
            name, settings, channels, registry, history, replay_options, state.pipeline
        )
        self._queue = ScoringQueue(self._pipeline, state.scoring_queue)

    @classmethod
    def from_snapshot(
        cls,
        snapshot: bytes,
        settings: EngineSettings,
        history: History,
        load_bundle: Callable[[str], Bundle],
        replay_options: ReplayOptions | None = None,
    ) -> Source:
        state = unpack(_KIND, snapshot, SourceState)
        source = cls(state.name, settings, history, replay_options, state)
        source._pipeline.load_models(load_bundle)
        return source

    def to_snapshot(self) -> bytes:
        """Serialize all state except the bundles in `model_ids` and the undrained report."""
        self._pipeline.prepare_snapshot()
        self._staleness.prepare_snapshot()
        return pack(_KIND, self._state)

    def feed_samples(self, samples: Samples, now: int = 0) -> None:
        """Process `samples`, which were received at the wall-clock time `now`."""
        self._registry.record_arrival(now)
        self._admit_samples(self._derived.add_derived_samples(samples), now)

    def check_limits_only(self, samples: Samples, now: int) -> None:
        """Check the configured limits of `samples`, after `feed_samples` has raised on them."""
        batch = self._channels.encode(samples, now, Counter())
        batch = batch[(batch.column != REJECTED) & (batch.flags & PLAYBACK == 0)].sort_by_time()
        if len(batch):
            self._modes.record_modes(batch)
            contact_time = np.full(len(batch), self._clock.contact_time)
            self._limits.check_samples(LiveBatch(batch, batch.time, contact_time))

    def find_monitoring_gaps(self) -> dict[str, str]:
        """Return a description, by cause, of whatever prevents this source's checks."""
        gaps = {}
        if self._staleness.is_silent:
            timeout = format_duration(self._staleness.silence_timeout)
            gaps["silent"] = f"no live telemetry for over {timeout}"
        if (timestamp := self._corrector.get_frozen_timestamp()) is not None:
            gaps["frozen_clock"] = f"the clock is frozen at {format_time(timestamp)}"
        recent_since = self._clock.contact_time - HOUR
        if sum(time > recent_since for time in self._stray_contact_times) >= _MIN_REPORTED_STRAYS:
            gaps["strays"] = (
                "samples keep arriving with timestamps far ahead of the source's clock, and are "
                "checked only against limits; give a second publisher of a channel its own source"
            )
        channels, cap = self._channels, self._settings.caps.channels
        if rejected := [name for name in channels.table.over_cap if not channels.get_columns(name)]:
            names = ", ".join(map(repr, rejected[:_MAX_LISTED_NAMES]))
            gaps["channel_cap"] = f"channels over caps.channels ({cap}) are not monitored: {names}"
        if unscored := [name for name in channels.table.over_cap if channels.is_excluded(name)]:
            names = ", ".join(map(repr, unscored[:_MAX_LISTED_NAMES]))
            text = f"channels over caps.channels ({cap}) are checked only against limits: {names}"
            gaps["channel_cap_limits"] = text
        if full := channels.list_channels_at_word_cap():
            names, cap = ", ".join(map(repr, full[:_MAX_LISTED_NAMES])), self._settings.caps.words
            text = f"new text values over caps.words ({cap}) are dropped, unless limits need them"
            gaps["word_cap"] = f"{text}: {names}"
        time, window = self._clock.time, self._settings.training.window
        if time is not None and abs(time - self._state.capped_history_end) < window:
            text = "history.max_size deleted history within training.window"
            gaps["history_cap"] = f"{text}, so models are fitted on less data"
        if unchecked := self._limits.list_unchecked_channels():
            names = ", ".join(map(repr, unchecked[:_MAX_LISTED_NAMES]))
            text = f"limits are not applicable to the values of {names}"
            gaps["limits"] = f"{text}: set `enumeration` to relate their state names to codes"
        return gaps

    def record_capped_history(self, end: int) -> None:
        """Record that `history.max_size` deleted samples up to the timestamp `end`."""
        self._state.capped_history_end = end

    @property
    def channel_names(self) -> Sequence[str]:
        """By column, so a channel with numeric and categorical values appears twice."""
        return self._channels.names

    @property
    def clock_time(self) -> int | None:
        """The source clock: the newest live timestamp."""
        return self._clock.time

    @property
    def last_received(self) -> int | None:
        """The wall-clock time of the last accepted sample."""
        return self._staleness.last_received or None

    def advance_wall_clock(self, now: int) -> bool:
        """Apply the timeouts due at `now`. If this returns False, it need not be journalled."""
        last_received = self._staleness.last_received
        idle_time = now - last_received if last_received else 0
        changes = (
            self._registry.set_wall_clock(now),
            idle_time >= _INPUT_TIMEOUT and self._flush_derived_rows(last_received),
            idle_time >= _INPUT_TIMEOUT and self._limits.handle_idle_time(idle_time),
            self._handle_events(self._clock.handle_tick(now)),
            self._staleness.handle_tick(now),
            not self.is_waiting and self._pipeline.close_overdue_cell(idle_time),
        )
        return any(changes)

    def finish_input(self) -> None:
        """Flush all buffered samples at the end of an archive."""
        self._flush_derived_rows(self._staleness.last_received)
        self._limits.handle_idle_time(0)
        self._handle_events(self._clock.flush())
        self._queue.put(EndOfInput())

    def apply_action(self, action: Action) -> None:
        if isinstance(action, AcknowledgeAdvisory | AcceptAdvisory):
            self.advisories.apply_action(action)
        else:
            self._registry.apply_action(action)

    def has_episode(self, episode_id: str) -> bool:
        return episode_id in self._registry.episodes

    def drain(self) -> SourceReport:
        """Return and clear the output accumulated since the previous call."""
        pipeline_report = self._pipeline.drain()
        report = SourceReport(
            messages=self._registry.drain_messages(),
            accepted_count=self._accepted_count,
            outcomes=+self._outcomes,
            activated_model_ids=pipeline_report.activated_model_ids,
            fit_problems=pipeline_report.fit_problems,
            traces=pipeline_report.traces,
            advisories=self.advisories.drain_messages(),
        )
        self._accepted_count, self._outcomes = 0, Counter()
        if not self.is_waiting:
            self._pipeline.discard_statistics(self._registry.prune_episodes(self._clock.time))
        self._modes.compact_timelines()
        return report

    def list_active_episodes(self) -> list[EpisodeMessage]:
        """Return the open episodes and the unacknowledged ones that closed as `new_level`."""
        return self._registry.list_messages(active=True)

    def get_active_episode(self, episode_id: str) -> EpisodeMessage | None:
        return self._registry.get_active_message(episode_id)

    def list_open_episodes(self) -> list[EpisodeMessage]:
        return self._registry.list_messages(active=False)

    def list_advisories(self) -> list[AdvisoryMessage]:
        return self.advisories.list_messages()

    def get_advisory_series(self, advisory_id: str) -> AdvisorySeries:
        return self.advisories.read_series(advisory_id)

    @property
    def pending_fit(self) -> FitRequest | None:
        """The fit that the caller must run and pass to `deliver_fit_result`."""
        return self._pipeline.pending_fit

    @property
    def is_waiting(self) -> bool:
        """True while learned scoring is blocked on `pending_fit`, or paused."""
        return self._queue.is_blocked

    @property
    def backlog(self) -> int:
        """The number of samples queued for learned scoring."""
        return self._queue.sample_count

    @property
    def history_needed_from(self) -> int | None:
        """No future fit reads history more than `training.window` before this timestamp."""
        return self._pipeline.latest_timestamp

    @property
    def model_ids(self) -> set[str]:
        """The bundles that `from_snapshot` would load."""
        return self._pipeline.model_ids

    def deliver_fit_result(self, result: Bundle | FitFailure) -> None:
        self._pipeline.deliver_fit_result(result)
        self._queue.process_items()

    def stop_waiting_for_model(self) -> None:
        """Continue with the active model until the result of `pending_fit` is delivered."""
        self._pipeline.stop_waiting_for_model()
        self._queue.process_items()

    @property
    def is_paused(self) -> bool:
        return self._queue.is_paused

    def pause_scoring(self) -> None:
        """Queue samples for learned scoring until `resume_scoring`. All other checks continue."""
        self._queue.pause_processing()

    def resume_scoring(self) -> None:
        self._queue.resume_processing()

    def pin_model(self, bundle: Bundle) -> None:
        self._pipeline.pin_model(bundle)

    def unpin_model(self) -> None:
        self._pipeline.unpin_model()

    def get_status(self, include_channels: bool = False) -> SourceStatus:
        pipeline, time, marks = self._pipeline.get_status(), self._clock.time, self._registry.marks
        coverage = compute_coverage(
            self._channels,
            self._staleness,
            pipeline.watched_columns,
            self._limits.get_checked_mask(),
            pipeline.warmup_left,
            include_channels=include_channels,
        )
        anomaly_ids = {key for key, mark in marks.items() if mark.verdict == "anomaly"}
        month_start = NEVER if time is None else time - MONTH
        return SourceStatus(
            name=self.name,
            time=time,
            heard_at=self.last_received,
            step=pipeline.step,
            model=pipeline.model_id,
            model_data_end=pipeline.model_data_end,
            pinned=pipeline.pinned,
            next_fit=pipeline.next_fit,
            fit_problem=pipeline.fit_problem,
            backlog=self.backlog,
            detectors=pipeline.detectors,
            budget=self._settings.false_alarms_per_month,
            episodes_this_month=sum(
                episode.detected_at > month_start and episode.id not in anomaly_ids
                for episode in self._registry.get_episodes("learned")
            ),
            coverage=coverage.counts,
            limit_checked=coverage.limit_checked_counts,
            warmup_left=coverage.warmup_left,
            over_cap=list(self._channels.table.over_cap),
            channels=coverage.channels,
            shelves=list(self._registry.shelves.values()),
            marks=list(marks.values()),
            open_advisories=len(open_advisories := self.advisories.list_open()),
            acknowledged_advisories=sum(advisory.acknowledged for advisory in open_advisories),
        )

    def _flush_derived_rows(self, now: int) -> bool:
        if has_rows := self._derived.has_pending_rows:
            self._admit_samples(self._derived.flush_rows(), now)
        return has_rows

    def _admit_samples(self, samples: Samples, now: int) -> None:
        if not len(samples):
            return
        if len(batch := self._admission.admit_samples(samples, now, self._outcomes)):
            if new_count := len(batch) - int(np.count_nonzero(batch.flags & DUPLICATE)):
                self._accepted_count += new_count
                self._staleness.record_arrival(now)
            self._handle_events(self._clock.classify_samples(batch))

    def _handle_events(self, events: Iterable[ClockEvent]) -> bool:
        """Dispatch each event to the checks and the queue. Return True if there was any."""
        handled = False
        for event in events:
            handled = True
            match event:
                case LiveBatch():
                    self._staleness.record_arrival(int(event.batch.received[-1]))
                    self._outcomes["late"] += int(np.count_nonzero(event.batch.time < event.clock))
                    self._modes.record_modes(event.batch)
                    self._limits.check_samples(event)
                    self._staleness.check_samples(event)
                    self._queue.put(LiveSamples(event.batch))
                    if self._tracks_advisories:
                        self.advisories.add_samples(event.batch)
                case QuarantinedBatch():
                    self._modes.record_modes(event.batch)
                    self._limits.check_quarantined(event.batch, self._clock.contact_time)
                case StraySamples():
                    self._outcomes["stray"] += event.count
                    self._stray_contact_times.append(self._clock.contact_time)
                case PlaybackDump():
                    self._check_dump(event)
                    self._queue.put(event)
                case ClockStep():
                    self._registry.record_clock_step(event.size)
                case ClockReset():
                    self._limits.start_epoch(event.epoch)
                    self._playback_limits.reset(event.epoch)
                    self._staleness.reset(event.epoch)
                    self._modes.reset()
                    self._queue.put(event)
        return handled

    def _check_dump(self, dump: PlaybackDump) -> None:
        state, batch = self._state, dump.batch
        if batch is None or batch.time[0] < state.playback_time:
            self._playback_limits.reset(self._limits.epoch)
        state.playback_time = NEVER if batch is None else int(batch.time[-1])
        if batch is not None:
            self._outcomes["playback"] += len(batch)
            self._modes.record_modes(batch)
            self._playback_limits.check_samples(LiveBatch(batch, batch.time, batch.time))
