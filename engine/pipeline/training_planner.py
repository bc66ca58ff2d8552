"""Decides when a source needs a fit, builds the training job, and tracks it until it completes."""

import re
from dataclasses import dataclass
from enum import Enum, auto

import msgspec

from midwatch.engine.episodes.registry import EpisodeRegistry
from midwatch.engine.models.auto_detector import is_companion
from midwatch.engine.models.bundle import Bundle, FitFailure
from midwatch.engine.models.groups import plan_configured_groups
from midwatch.engine.models.schedule import (
    FitRequest,
    ReplayOptions,
    Schedule,
    TrainingJob,
    find_alarmed_intervals,
)
from midwatch.engine.pipeline.model_activation import ModelSummary
from midwatch.engine.pipeline.stream import StreamSummary
from midwatch.engine.settings.schema import EngineSettings
from midwatch.engine.telemetry.channels import Channels, Column
from midwatch.engine.times import FOREVER, HOUR, format_time

# After this many consecutive failures, the next model is promoted without comparison: the data
# has probably changed, and the active model is no longer a valid reference.
_MAX_FAILURES_WITH_COMPARISON = 2


class _FitReason(Enum):
    SCHEDULED = auto()
    DATA_CHANGED = auto()  # Older data is less relevant, so the interval between fits restarts.
    SETTINGS_CHANGED = auto()
    NEW_CHANNELS = auto()


class PlannerState(msgspec.Struct):
    schedule: Schedule = msgspec.field(default_factory=Schedule)
    job: TrainingJob | None = None
    delivered_model_id: str | None = None
    failure: FitFailure | None = None
    overdue: bool = False  # Scoring continues with the active model until the job's result arrives.
    problem: str | None = None  # Why the latest model is not in use.


@dataclass(frozen=True)
class FitOutcome:
    """The result of a completed training job."""

    bundle: Bundle | None  # None if the fit failed.
    problem: str | None  # None if the bundle was promoted.


class TrainingPlanner:
    def __init__(
        self,
        source: str,
        settings: EngineSettings,
        channels: Channels,
        registry: EpisodeRegistry,
        replay_options: ReplayOptions,
        state: PlannerState,
    ) -> None:
        self._source = source
        self._settings = settings
        self._channels = channels
        self._registry = registry
        self._split_time = replay_options.split_time
        self._state = state
        self._schedule = state.schedule
        self._delivered_bundle: Bundle | None = None
        self._schedule.excluded_intervals += [
            (int(start), int(end)) for start, end in replay_options.excluded_intervals
        ]

    @property
    def job(self) -> TrainingJob | None:
        return self._state.job

    @property
    def pending_fit(self) -> FitRequest | None:
        if self.job is None or self._delivered_bundle or self._state.failure:
            return None
        return FitRequest(self.job, self._settings)

    @property
    def delivered_model_id(self) -> str | None:
        return self._state.delivered_model_id

    @property
    def is_overdue(self) -> bool:
        return self._state.overdue

    @property
    def is_started(self) -> bool:
        """False until the first sample of each clock epoch."""
        return self._schedule.first_timestamp is not None

    @property
    def fit_count(self) -> int:
        return self._schedule.fit_count

    @property
    def next_fit(self) -> int | None:
        return self._schedule.next_fit if self.is_started else None

    @property
    def problem(self) -> str | None:
        return self._state.problem

    @property
    def next_deadline(self) -> int:
        """The timestamp before which the schedule must be started or reviewed, or the job ended."""
        if self.job:
            return FOREVER if self.is_overdue else self.job.activation_time
        if self._split_time is not None and self.is_started:
            return FOREVER if self.fit_count else self._split_time
        return self._schedule.next_review

    def start_schedule(self, timestamp: int, *, trained: bool) -> None:
        self._schedule.start(timestamp, self._settings, trained=trained)

    def reset_schedule(self) -> None:
        self._schedule.reset()

    def schedule_immediate_fit(self) -> None:
        self._schedule.schedule_immediate_fit()

    def record_settings_change(self) -> None:
        self._schedule.record_settings_change()

    def record_problem(self, problem: str) -> None:
        self._state.problem = problem

    def mark_overdue(self) -> None:
        self._state.overdue = self.pending_fit is not None

    def review_schedule(
        self, timestamp: int, stream: StreamSummary, model: ModelSummary
    ) -> TrainingJob | None:
        """Create and return a training job if one is due at `timestamp`."""
        schedule, settings = self._schedule, self._settings
        if reason := self._find_fit_reason(timestamp, stream, model):
            if reason is _FitReason.DATA_CHANGED:
                schedule.restart_doubling(timestamp, settings)
            self._state.job = job = self._build_job(timestamp, stream, model)
            schedule.discount_silence(timestamp - job.end, stream.step, settings)
            schedule.record_job(timestamp, stream.column_count, settings)
        self._schedule_review(timestamp, model)
        return self.job

    def skip_review(self, timestamp: int, stream: StreamSummary, model: ModelSummary) -> bool:
        """Schedule the next review and return True, if no scores could make this one start a job.

        `stream` and `model` need not include the scores of the latest rows.
        """
        if self.job or not self.is_started or self._refits_on_change(model):
            return False
        if self._find_fit_reason(timestamp, stream, model):
            return False
        self._schedule_review(timestamp, model)
        return True

    def accept_result(self, result: Bundle | FitFailure) -> bool:
        """Store `result` and return True, unless it is a duplicate or belongs to another job."""
        model_id = result.manifest.model_id if isinstance(result, Bundle) else result.model_id
        if (request := self.pending_fit) is None or request.model_id != model_id:
            return False
        if isinstance(result, Bundle):
            self._delivered_bundle, self._state.delivered_model_id = result, model_id
        else:
            self._state.failure = result
        return True

    def restore_delivered_bundle(self, bundle: Bundle | None) -> None:
        """Attach the bundle for `delivered_model_id`. None makes the job pending again."""
        self._delivered_bundle = bundle
        if bundle is None:
            self._state.delivered_model_id = None

    def complete_job(self) -> FitOutcome | None:
        """End the job and return its outcome, or None if its result has not been delivered."""
        state, bundle = self._state, self._delivered_bundle
        if bundle:
            manifest = bundle.manifest
            model_id, rejection = manifest.model_id, None if manifest.promoted else manifest.verdict
        elif state.failure:
            model_id, rejection = state.failure.model_id, state.failure.reason
        else:
            return None
        if rejection is None:
            state.problem = None
            self._schedule.record_success()
        else:
            state.problem = f"model {model_id} was not used: {rejection}"
            self._schedule.record_failure(self._settings)
        self._delivered_bundle = state.delivered_model_id = state.failure = state.job = None
        state.overdue = False
        return FitOutcome(bundle, state.problem)

    def _schedule_review(self, timestamp: int, model: ModelSummary) -> None:
        is_frequent = bool(model.fitted_detectors)
        self._schedule.schedule_review(timestamp, self._settings, frequent=is_frequent)

    def _refits_on_change(self, model: ModelSummary) -> bool:
        # A companion needs no early fit: its scores are divided by their recent peaks. The extra
        # fits would also make the threshold of `novelty` depend on the companion's presence.
        return self._settings.training.refit_on_change and not all(
            is_companion(name, self._settings) for name in model.fitted_detectors
        )

    def _find_fit_reason(
        self, timestamp: int, stream: StreamSummary, model: ModelSummary
    ) -> _FitReason | None:
        schedule, settings = self._schedule, self._settings
        if self._split_time is not None or timestamp >= schedule.next_fit:
            return _FitReason.SCHEDULED
        if stream.last_change_time >= schedule.last_fit and self._refits_on_change(model):
            return _FitReason.DATA_CHANGED
        if schedule.settings_changed and schedule.fit_count:
            return _FitReason.SETTINGS_CHANGED
        # A grid this coarse has produced few rows to learn from, and hides faster data.
        if stream.step >= HOUR and not settings.time.step and stream.suggested_step < stream.step:
            return _FitReason.DATA_CHANGED
        new_columns = slice(schedule.fitted_column_count, stream.column_count)
        if (
            schedule.fit_count
            and self._channels.traits["monitored"][new_columns].any()
            and plan_configured_groups(settings, self._channels, stream.column_count)
        ):
            return _FitReason.NEW_CHANNELS
        return None

    def _build_job(self, timestamp: int, stream: StreamSummary, model: ModelSummary) -> TrainingJob:
        schedule, training = self._schedule, self._settings.training
        has_split, epoch_start = self._split_time is not None, schedule.first_timestamp or 0
        # After a long gap, the window ends at the latest sample.
        end = min(timestamp, (stream.latest_timestamp or timestamp) + 1)
        start = epoch_start if has_split else max(end - training.window, epoch_start)
        episodes = self._registry.episodes.values()
        alarmed_intervals = [
            *find_alarmed_intervals(episodes, end, stream.epoch, self._settings),
            # A model that had learned these would stay silent after the mark was removed.
            *stream.suppressed_intervals,
        ]
        step = self._settings.time.step or stream.suggested_step
        return TrainingJob(
            model_id=f"{re.sub(r'[-:]|[.].*|Z', '', format_time(end))}-{self.fit_count + 1}",
            source=self._source,
            start=start,
            end=end,
            activation_time=timestamp if has_split else timestamp + training.swap_delay,
            step=step,
            origin=stream.origin if step == stream.step else None,
            columns=[
                Column(column.name, column.categories and dict(column.categories))
                for column in self._channels.table.columns[: stream.column_count]
            ],
            alarmed_intervals=_drop_before(alarmed_intervals, start)
            if training.leave_out_alarms
            else [],
            excluded_intervals=_drop_before(schedule.excluded_intervals, start),
            score_histories={
                name: history.to_series() for name, history in model.score_histories.items()
            },
            thresholds=dict(model.thresholds),
            smooth_thresholds=not schedule.settings_changed,
            active_detectors=model.fitted_detectors,
            compare=training.compare
            and not schedule.settings_changed
            and schedule.consecutive_failures < _MAX_FAILURES_WITH_COMPARISON,
        )


def _drop_before(intervals: list[tuple[int, int]], timestamp: int) -> list[tuple[int, int]]:
    return [(start, end) for start, end in intervals if end >= timestamp]
