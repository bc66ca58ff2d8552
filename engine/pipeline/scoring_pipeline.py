"""Coordinates the components of learned scoring. Each one modifies only its own state.

- `TrainingPlanner` decides when to fit, builds the job, and returns its `FitOutcome`.
- `ActiveModel` decides which bundle and thresholds are in use, and returns a `ModelActivation`.
- `Stream` and `PlaybackScorer` apply those decisions to their grid, detector state and alarms.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import msgspec
import numpy as np

from midwatch.detectors.protocol import Bools, Floats, Ints, Rows
from midwatch.engine.alarms.statistics import EpisodeStatistics
from midwatch.engine.episodes.registry import EpisodeRegistry
from midwatch.engine.models.bundle import Bundle, FitFailure
from midwatch.engine.models.schedule import FitRequest, ReplayOptions
from midwatch.engine.models.scoring import Scorers
from midwatch.engine.pipeline.model_activation import ActiveModel, ActiveModelState, ModelActivation
from midwatch.engine.pipeline.playback import PlaybackScorer, PlaybackState
from midwatch.engine.pipeline.stream import Stream, StreamState
from midwatch.engine.pipeline.training_planner import PlannerState, TrainingPlanner
from midwatch.engine.settings.schema import EngineSettings
from midwatch.engine.status import DetectorStatus
from midwatch.engine.storage.envelope import StoredStateError, UnsupportedFormatError
from midwatch.engine.telemetry.channels import Channels
from midwatch.engine.telemetry.clock import PlaybackDump
from midwatch.engine.telemetry.encoded_batch import EncodedBatch
from midwatch.engine.telemetry.samples import History
from midwatch.engine.times import SECOND

# How long a cell stays open for late samples past its end, when no later sample closes it.
_CELL_GRACE_PERIOD = 2 * SECOND
# Scoring has a fixed cost per call, and a slow source has few rows between two reviews of the
# schedule. So the rows of a batch are scored together, up to these limits.
_MAX_DEFERRED_CELLS, _MAX_DEFERRED_BLOCKS = 2**16, 64


@dataclass(frozen=True)
class ScoreTrace:
    """One detector's score and threshold for each of a block of live rows."""

    detector: str
    time: Ints
    score: Floats
    threshold: Floats


@dataclass(frozen=True)
class PipelineReport:
    activated_model_ids: list[str] = field(default_factory=list)
    fit_problems: list[str] = field(default_factory=list)
    traces: list[ScoreTrace] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class PipelineStatus:
    step: int | None
    model_id: str | None
    model_data_end: int | None
    pinned: bool
    next_fit: int | None
    fit_problem: str | None
    detectors: list[DetectorStatus]
    watched_columns: dict[str, Bools]  # A column mask for each detector.
    warmup_left: Floats  # By column, in nanoseconds. NaN if it is unknown.


class PipelineState(msgspec.Struct):
    live: StreamState = msgspec.field(default_factory=StreamState)
    playback: PlaybackState = msgspec.field(default_factory=PlaybackState)
    planner: PlannerState = msgspec.field(default_factory=PlannerState)
    active_model: ActiveModelState = msgspec.field(default_factory=ActiveModelState)
    latest_scores: dict[str, float] = {}  # By detector.
    episode_statistics: EpisodeStatistics = {}


class ScoringPipeline:
    def __init__(
        self,
        source: str,
        settings: EngineSettings,
        channels: Channels,
        registry: EpisodeRegistry,
        history: History,
        replay_options: ReplayOptions,
        state: PipelineState,
    ) -> None:
        self._settings = settings
        self._history = history
        self._trace_scores = replay_options.trace_scores
        self._latest_scores = state.latest_scores
        self._statistics = state.episode_statistics
        self._report = PipelineReport()
        scorers = Scorers(settings, channels)
        self._live = Stream(
            settings,
            channels,
            registry,
            self._statistics,
            scorers,
            state.live,
            create_grid=replay_options.create_grid,
        )
        self._live.on_scores = replay_options.on_scores
        self._playback = PlaybackScorer(settings, self._live, state.playback)
        self._planner = TrainingPlanner(
            source, settings, channels, registry, replay_options, state.planner
        )
        self._model = ActiveModel(source, settings, channels, scorers, state.active_model)
        change = self._model.reconcile_settings(self._live.detectors_with_state)
        self._live.discard_online_state(change.invalidated_detectors)
        self._live.rebuild_online_state(history)
        self._playback.rebuild_online_state()
        if change.requires_fit:
            self._planner.record_settings_change()

    @property
    def pending_fit(self) -> FitRequest | None:
        request = self._planner.pending_fit
        if request and self._settings.threshold.calibration == "out-of-sample":
            return replace(request, outgoing_bundle=self._model.bundle)
        return request

    @property
    def latest_timestamp(self) -> int | None:
        return self._live.grid.newest_timestamp

    @property
    def model_ids(self) -> set[str]:
        """The active model, and any model that is delivered but not yet active."""
        return set(filter(None, (self._model.model_id, self._planner.delivered_model_id)))

    def load_models(self, load_bundle: Callable[[str], Bundle]) -> None:
        """Load the bundles in `model_ids`. An unreadable one is reported and fitted again."""
        if model_id := self._model.model_id:
            bundle = self._try_load_bundle(load_bundle, model_id)
            self._model.restore_bundle(bundle)
            if bundle is None:
                self._live.discard_fitted_state()
                self._playback.discard_fitted_state()
                self._planner.schedule_immediate_fit()
        if model_id := self._planner.delivered_model_id:
            self._planner.restore_delivered_bundle(self._try_load_bundle(load_bundle, model_id))

    def discard_statistics(self, episode_ids: list[str]) -> None:
        for episode_id in episode_ids:
            self._statistics.pop(episode_id, None)

    def prepare_snapshot(self) -> None:
        self._model.record_channel_kinds()

    def score_live(self, batch: EncodedBatch) -> EncodedBatch | None:
        """Score `batch`. Return the samples that must wait for a model, if any."""
        grid, index = self._live.grid, 0
        batch = grid.prepare_batch(batch, self._settings.time.step)
        deferred: list[Rows] = []  # Of equal width. They precede reviews that needed no scores.
        while index < len(batch):
            index, rows, is_due = grid.add_samples(batch, index, self._planner.next_deadline)
            if deferred and deferred[0].values.shape[1] != rows.values.shape[1]:
                self._score_rows(Rows.from_blocks(deferred))
                deferred = []
            if is_due and _can_defer(deferred, rows) and self._skip_review(int(batch.time[index])):
                deferred.append(rows.copy())
                continue
            self._score_rows(Rows.from_blocks([*deferred, rows]) if deferred else rows)
            deferred = []
            if is_due and not self._handle_deadline(int(batch.time[index])):
                return batch[index:]
        return None

    def score_dump(self, dump: PlaybackDump) -> None:
        if dump.batch is None:
            self._playback.end_dump()
        else:
            self._playback.score_batch(dump.batch, self._model.thresholds)

    def close_cell(self) -> None:
        """Close and score the open cell of the live grid."""
        self._score_rows(self._live.grid.close())

    def close_overdue_cell(self, idle_time: int) -> bool:
        """Close the open cell if `idle_time` without samples makes it due. Return True if so."""
        if is_overdue := self._live.grid.is_cell_overdue(idle_time, _CELL_GRACE_PERIOD):
            self.close_cell()
        return is_overdue

    def apply_clock_reset(self, epoch: int) -> bool:
        """Start `epoch`. Return False if the previous epoch's fit must be delivered first."""
        self.close_cell()
        job = self._planner.job
        if job and not self._planner.is_overdue and not self._complete_job(job.end):
            return False
        self._planner.reset_schedule()
        self._live.apply_clock_reset(epoch, keep_step=self._planner.fit_count > 0)
        return True

    def deliver_fit_result(self, result: Bundle | FitFailure) -> None:
        job = self._planner.job
        if job and self._planner.accept_result(result) and self._planner.is_overdue:
            self._complete_job((self.latest_timestamp or job.end) + 1)

    def stop_waiting_for_model(self) -> None:
        self._planner.mark_overdue()

    def pin_model(self, bundle: Bundle) -> None:
        timestamp = None if self.latest_timestamp is None else self.latest_timestamp + 1
        if activation := self._model.pin_bundle(bundle, timestamp):
            self._apply_activation(activation)

    def unpin_model(self) -> None:
        self._model.unpin_bundle()

    def drain(self) -> PipelineReport:
        report, self._report = self._report, PipelineReport()
        return report

    def get_status(self) -> PipelineStatus:
        watched_columns, model = self._live.get_watched_columns(), self._model
        return PipelineStatus(
            step=self._live.grid.step or None,
            model_id=model.model_id,
            model_data_end=model.bundle.manifest.data_end if model.bundle else None,
            pinned=model.is_pinned,
            next_fit=self._planner.next_fit,
            fit_problem=self._planner.problem,
            detectors=[
                DetectorStatus(
                    name=name, score=self._latest_scores.get(name), threshold=model.thresholds[name]
                )
                for name in watched_columns
            ],
            watched_columns=watched_columns,
            warmup_left=self._estimate_warmup_left(),
        )

    def _estimate_warmup_left(self) -> Floats:
        """A column that no online detector scores waits for the next fit."""
        next_fit, timestamp = self._planner.next_fit, self.latest_timestamp
        if next_fit is None or timestamp is None:
            return self._live.estimate_warmup_left(np.nan)
        job = self._planner.job
        ready_time = job.activation_time if job else next_fit + self._settings.training.swap_delay
        return self._live.estimate_warmup_left(max(ready_time - timestamp, 0))

    def _score_rows(self, rows: Rows) -> None:
        thresholds = self._model.thresholds
        totals = self._live.score_rows(rows, thresholds)
        self._model.record_scores(rows.time, totals)
        for name, total in totals.items():
            if len(scores := total[~np.isnan(total)]):
                self._latest_scores[name] = float(scores[-1])
            if self._trace_scores:
                threshold = np.full(len(rows), thresholds[name])
                self._report.traces.append(ScoreTrace(name, rows.time, total, threshold))

    def _skip_review(self, timestamp: int) -> bool:
        return self._planner.skip_review(
            timestamp, self._live.get_summary(), self._model.get_summary()
        )

    def _handle_deadline(self, timestamp: int) -> bool:
        """Do the work due before a sample at `timestamp`. Return False if it needs a model."""
        if self._planner.job:
            return self._complete_job(timestamp)
        if not self._planner.is_started:
            self._planner.start_schedule(timestamp, trained=self._model.model_id is not None)
            self._model.shift_score_histories(timestamp)
        elif self._planner.review_schedule(
            timestamp, self._live.get_summary(), self._model.get_summary()
        ):
            self._live.grid.reset_gap_counts()
        return True

    def _complete_job(self, timestamp: int) -> bool:
        """Apply the job's result at `timestamp`. Return False if it has not been delivered."""
        if (outcome := self._planner.complete_job()) is None:
            return False
        if outcome.problem:
            self._report.fit_problems.append(outcome.problem)
        if outcome.bundle and (activation := self._model.offer_bundle(outcome.bundle, timestamp)):
            self._apply_activation(activation)
        return True

    def _apply_activation(self, activation: ModelActivation) -> None:
        # The outgoing model scores the last cell of a grid that is being replaced.
        step_changed = self._live.align_grid(activation, self._model.thresholds)
        self._model.commit_activation(activation)
        self._live.warm_up_models(activation, self._history, step_changed=step_changed)
        self._playback.discard_fitted_state()
        self._report.activated_model_ids.append(activation.bundle.manifest.model_id)

    def _try_load_bundle(
        self, load_bundle: Callable[[str], Bundle], model_id: str
    ) -> Bundle | None:
        try:
            return load_bundle(model_id)
        except UnsupportedFormatError:
            raise
        except (StoredStateError, OSError) as error:
            problem = f"model {model_id} could not be loaded: {error}"
            self._planner.record_problem(problem)
            self._report.fit_problems.append(problem)
            return None


def _can_defer(deferred: list[Rows], rows: Rows) -> bool:
    cell_count = sum(block.values.size for block in (*deferred, rows))
    return cell_count < _MAX_DEFERRED_CELLS and len(deferred) < _MAX_DEFERRED_BLOCKS
