"""The retraining schedule, and the contents of a training job.

The first fit is due after `training.first_after`, and each later one when the data has doubled,
until the interval reaches `training.every`. The schedule is reviewed at least every `first_after`,
and a fit is brought forward for new channels, a lasting change, or a failed or rejected fit.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import msgspec
import numpy as np

from midwatch.detectors.protocol import Floats, Ints
from midwatch.detectors.thresholds.estimation import ScoreSeries, Threshold
from midwatch.engine.episodes.episode import Episode
from midwatch.engine.models.bundle import Bundle
from midwatch.engine.models.observation import ScoreObservation
from midwatch.engine.settings.schema import EngineSettings
from midwatch.engine.telemetry.channels import Column
from midwatch.engine.telemetry.grid import Grid, GridFactory
from midwatch.engine.times import HOUR, NEVER

_MAX_HISTORY_HOURS = 365 * 24
# A gap is long above this multiple of `training.first_after`, or of the step if that is longer.
_LONG_SILENCE_FACTOR = 7
# Reviews per `training.first_after` with a fitted model, which alarms until it is replaced.
_FREQUENT_REVIEW_COUNT = 4
_MAX_RETRY_DOUBLINGS = 16


@dataclass(frozen=True)
class ReplayOptions:
    """The ways in which a backtest may differ from live operation."""

    split_time: int | None = None  # Fit once, on all data before this timestamp.
    excluded_intervals: Sequence[tuple[int, int]] = ()  # (start, end) to exclude from training.
    trace_scores: bool = False  # Report the scores of every row.
    on_scores: Callable[[ScoreObservation], None] | None = None  # Called for each live block.
    create_grid: GridFactory = Grid  # For the live stream.
    track_advisories: bool = True  # They affect no episode.


class ScoreHistory(msgspec.Struct):
    """A detector's maximum live score in each of the last `_MAX_HISTORY_HOURS` scored hours."""

    hours: Ints = msgspec.field(default_factory=lambda: np.zeros(0, np.int64))
    maxima: Floats = msgspec.field(default_factory=lambda: np.zeros(0))

    def add(self, timestamps: Ints, scores: Floats) -> None:
        hours = timestamps // HOUR
        starts = np.flatnonzero(np.append(True, hours[1:] != hours[:-1]))
        hours, maxima = hours[starts], np.fmax.reduceat(scores, starts)
        is_new = maxima == maxima
        if len(self.hours) and hours[0] <= self.hours[-1]:
            is_recorded = hours <= self.hours[-1]
            self.maxima[-1] = np.fmax.reduce(maxima[is_recorded], initial=self.maxima[-1])
            is_new &= ~is_recorded
        if is_new.any():
            self.hours = np.concatenate([self.hours, hours[is_new]])[-_MAX_HISTORY_HOURS:]
            self.maxima = np.concatenate([self.maxima, maxima[is_new]])[-_MAX_HISTORY_HOURS:]

    def to_series(self) -> ScoreSeries:
        return ScoreSeries(self.hours * HOUR, self.maxima.copy())

    def shift_to(self, timestamp: int) -> None:
        """Shift the history to end in the hour before `timestamp`, after a clock reset."""
        if len(self.hours):
            self.hours = self.hours + (timestamp // HOUR - 1 - self.hours[-1])


class TrainingJob(msgspec.Struct, frozen=True, kw_only=True):
    """Every input of a fit except the settings and the history."""

    model_id: str
    source: str
    start: int
    end: int  # Exclusive.
    activation_time: int
    step: int
    origin: int | None
    columns: list[Column]
    alarmed_intervals: list[tuple[int, int]]
    excluded_intervals: list[tuple[int, int]]
    score_histories: dict[str, ScoreSeries]
    thresholds: dict[str, Threshold]  # The active ones.
    smooth_thresholds: bool  # Whether to limit the change from `thresholds`.
    active_detectors: list[str]  # The detectors of the active bundle.
    compare: bool  # Whether promotion depends on a comparison with the active bundle.


@dataclass(frozen=True)
class FitRequest:
    job: TrainingJob
    settings: EngineSettings
    outgoing_bundle: Bundle | None = None  # Only for out-of-sample calibration.

    @property
    def model_id(self) -> str:
        return self.job.model_id

    @property
    def source(self) -> str:
        return self.job.source

    @property
    def start(self) -> int:
        return self.job.start

    @property
    def end(self) -> int:
        return self.job.end

    @property
    def activation_time(self) -> int:
        return self.job.activation_time


class Schedule(msgspec.Struct):
    first_timestamp: int | None = None  # Of the current clock epoch.
    doubling_origin: int = NEVER  # The interval to the next fit is the time elapsed since this.
    next_fit: int = NEVER
    next_review: int = NEVER
    fit_count: int = 0
    consecutive_failures: int = 0  # Failed or rejected fits.
    last_fit: int = NEVER
    fitted_column_count: int = 0
    settings_changed: bool = False
    excluded_intervals: list[tuple[int, int]] = []

    def start(self, timestamp: int, settings: EngineSettings, *, trained: bool) -> None:
        training = settings.training
        self.first_timestamp, self.last_fit = timestamp, timestamp
        self.doubling_origin = timestamp - training.every if trained else timestamp
        self.next_fit = timestamp + (training.every if trained else training.first_after)
        self.schedule_review(timestamp, settings)

    def reset(self) -> None:
        """Make `start` due at the next sample, after a clock reset."""
        self.first_timestamp, self.next_review = None, NEVER

    def schedule_review(
        self, timestamp: int, settings: EngineSettings, *, frequent: bool = False
    ) -> None:
        interval = settings.training.first_after // (_FREQUENT_REVIEW_COUNT if frequent else 1)
        self.next_review = min(self.next_fit, timestamp + interval)

    def schedule_immediate_fit(self) -> None:
        self.next_fit = self.next_review = self.last_fit

    def restart_doubling(self, timestamp: int, settings: EngineSettings) -> None:
        self.doubling_origin = timestamp - settings.training.first_after

    def discount_silence(self, duration: int, step: int, settings: EngineSettings) -> None:
        """Exclude a long gap from the doubling interval, because it added no data."""
        if duration > _LONG_SILENCE_FACTOR * max(settings.training.first_after, step):
            self.doubling_origin += duration

    def record_settings_change(self) -> None:
        self.settings_changed = True
        self.next_review = min(self.next_review, self.last_fit)

    def record_job(self, timestamp: int, column_count: int, settings: EngineSettings) -> None:
        training = settings.training
        interval = max(timestamp - self.doubling_origin, training.first_after)
        self.next_fit = timestamp + min(interval, training.every)
        self.fit_count += 1
        self.last_fit, self.fitted_column_count = timestamp, column_count
        self.settings_changed = False

    def record_success(self) -> None:
        self.consecutive_failures = 0

    def record_failure(self, settings: EngineSettings) -> None:
        """Schedule a retry with exponential backoff, unless a regular fit is due sooner."""
        doublings = min(self.consecutive_failures, _MAX_RETRY_DOUBLINGS)
        retry_time = self.last_fit + (settings.training.first_after << doublings)
        self.consecutive_failures += 1
        self.next_fit = min(self.next_fit, retry_time)
        self.next_review = min(self.next_review, self.next_fit)


def find_alarmed_intervals(
    episodes: Iterable[Episode], window_end: int, epoch: int, settings: EngineSettings
) -> Iterator[tuple[int, int]]:
    """Yield (start, end) of the transient episodes, which are excluded from training.

    An episode that lasted `training.new_level_after` or closed as `new_level` is learned as normal.
    """
    for episode in episodes:
        if episode.epoch != epoch or episode.detected_at >= window_end:
            continue
        end = episode.end
        if episode.kind == "limit" and end + settings.group_within >= window_end:
            # Limit checks run ahead of scoring by an amount that depends on the block size.
            end = window_end
        is_short = end - episode.detected_at < settings.training.new_level_after
        is_transient = is_short and episode.close_reason != "new_level"
        if is_transient and episode.kind in ("learned", "limit"):
            yield episode.start, end
