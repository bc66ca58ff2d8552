"""A live or playback stream of samples, with its own grid, detector state and alarm state."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import msgspec
import numpy as np

from midwatch.detectors.protocol import Bools, Floats, Rows
from midwatch.detectors.registry import get_online_detector
from midwatch.engine.alarms.statistics import EpisodeStatistics
from midwatch.engine.alarms.tracker import AlarmState, AlarmTracker
from midwatch.engine.episodes.registry import EpisodeRegistry
from midwatch.engine.models.observation import ScoreObservation
from midwatch.engine.models.scoring import Scorers, ScoringState
from midwatch.engine.pipeline.model_activation import ModelActivation
from midwatch.engine.settings.schema import EngineSettings
from midwatch.engine.telemetry import regrid
from midwatch.engine.telemetry.channels import Channels
from midwatch.engine.telemetry.grid import Grid, GridFactory, GridState
from midwatch.engine.telemetry.samples import History

# A warm-up delays live scoring, so it reads at most this many cells, or `_MIN_WARMUP_ROWS`.
_MAX_WARMUP_CELLS = 1_000_000
_MIN_WARMUP_ROWS = 256
# Online detectors rebuild their state from the training window, up to this many cells, or
# `_MIN_REBUILD_ROWS`. It happens only after an upgrade, or a change of step or settings.
_MAX_REBUILD_CELLS = 4_000_000
_MIN_REBUILD_ROWS = 1024


class StreamState(msgspec.Struct):
    grid: GridState = msgspec.field(default_factory=GridState)
    scoring: ScoringState = msgspec.field(default_factory=ScoringState)
    alarms: AlarmState = msgspec.field(default_factory=AlarmState)


@dataclass(frozen=True, kw_only=True)
class StreamSummary:
    """The properties of the live stream that the training schedule and jobs depend on."""

    step: int
    suggested_step: int  # For the recently observed sampling intervals.
    origin: int
    column_count: int
    latest_timestamp: int | None
    epoch: int
    last_change_time: int  # When a change was last found to be lasting.
    suppressed_intervals: Sequence[tuple[int, int]]  # Alarms that matched a nominal mark.


class Stream:
    def __init__(
        self,
        settings: EngineSettings,
        channels: Channels,
        registry: EpisodeRegistry,
        statistics: EpisodeStatistics,
        scorers: Scorers,
        state: StreamState,
        *,
        playback: bool = False,
        create_grid: GridFactory = Grid,
    ) -> None:
        self._settings = settings
        self._channels = channels
        self._registry = registry
        self._statistics = statistics
        self._scorers = scorers
        self._scoring = state.scoring
        self._alarms = AlarmTracker(
            settings, channels, registry, statistics, state.alarms, playback=playback
        )
        self._create_grid = create_grid
        self.grid = create_grid(channels, state.grid)
        self.on_scores: Callable[[ScoreObservation], None] | None = None

    @property
    def epoch(self) -> int:
        return self._alarms.epoch

    @property
    def detectors_with_state(self) -> list[str]:
        """The online detectors that have scored rows of this stream."""
        return list(self._scoring.online)

    def get_summary(self) -> StreamSummary:
        return StreamSummary(
            step=self.grid.step,
            suggested_step=self.grid.suggest_step(),
            origin=self.grid.origin,
            column_count=self.grid.width,
            latest_timestamp=self.grid.newest_timestamp,
            epoch=self.epoch,
            last_change_time=self._alarms.last_change_time,
            suppressed_intervals=self._alarms.suppressed_intervals,
        )

    def get_watched_columns(self) -> dict[str, Bools]:
        return self._scorers.get_watched_columns(self._scoring)

    def estimate_warmup_left(self, default: float) -> Floats:
        return self._scorers.estimate_warmup_left(self._scoring, self.grid.step, default)

    def score_rows(self, rows: Rows, thresholds: Mapping[str, float]) -> dict[str, Floats]:
        """Score `rows` and update the episodes. Return each detector's maximum over its groups."""
        if not len(rows):
            return {}
        scorers, step = self._scorers, self.grid.step
        results = scorers.score_rows(rows, step, self._scoring)
        model_id = scorers.bundle.manifest.model_id if scorers.bundle else None
        self._alarms.process_scores(rows, results, thresholds, step, model_id)
        if self.on_scores:
            inputs = (rows, results, thresholds, step, self.epoch, model_id)
            self.on_scores(ScoreObservation(self._channels, self._registry, *inputs))
        totals: dict[str, Floats] = {}
        for result in results:
            previous_total = totals.get(result.detector, result.total)
            totals[result.detector] = np.fmax(previous_total, result.total)
        return totals

    def align_grid(self, activation: ModelActivation, thresholds: Mapping[str, float]) -> bool:
        """Switch the grid to the step of `activation.bundle`. Return True if the step changed.

        Call this before the bundle is loaded, with the outgoing model's `thresholds`.
        """
        step, timestamp = activation.bundle.manifest.step, activation.timestamp
        if step == self.grid.step:
            return False
        self.score_rows(self.grid.close(), thresholds)
        origin = None if timestamp is None else timestamp - step // 2
        self.grid.reset(step, origin, len(activation.bundle.columns))
        self._scoring.online = {
            name: get_online_detector(name).extract_step_independent_state(state)
            for name, state in self._scoring.online.items()
        }
        self._alarms.change_step()
        return True

    def warm_up_models(
        self, activation: ModelActivation, history: History, *, step_changed: bool
    ) -> None:
        """Rebuild detector state from recent `history`, so that an activation leaves no gap."""
        grid, scorers, scoring = self.grid, self._scorers, self._scoring
        scoring.fitted, scoring.stride_counters = [], {}
        row_count = scorers.warmup_rows
        if step_changed and activation.timestamp is not None:
            self._replay_online(history, activation.timestamp)
        has_samples = step_changed or grid.newest_timestamp is not None
        if activation.timestamp is None or not row_count or not has_samples:
            return
        row_count = min(row_count, max(_MAX_WARMUP_CELLS // grid.width, _MIN_WARMUP_ROWS))
        end = activation.timestamp if step_changed else grid.open_cell_start
        if rows := self._read_rows(history, end, row_count):
            scorers.score_fitted(rows, scoring)

    def rebuild_online_state(self, history: History) -> None:
        """Rebuild missing online state from `history`, so that monitoring has no new warm-up."""
        if not self._scoring.online and self.grid.newest_timestamp is not None:
            self._replay_online(history, self.grid.open_cell_start)

    def adopt_online_state(self, other: Stream) -> None:
        """Copy the online state of `other` if this stream has none."""
        self._scoring.online = self._scoring.online or other._scoring.copy().online

    def _replay_online(self, history: History, end: int) -> None:
        row_count = max(_MAX_REBUILD_CELLS // max(self.grid.width, 1), _MIN_REBUILD_ROWS)
        if self._scorers.online_detectors and (rows := self._read_rows(history, end, row_count)):
            self._scorers.score_online(rows, self.grid.step, self._scoring)

    def _read_rows(self, history: History, end: int, row_count: int) -> Rows | None:
        grid = self.grid
        blocks = history.read(end - min(row_count * grid.step, self._settings.training.window), end)
        parts = regrid.regrid_known_channels(
            blocks, self._channels, grid.step, grid.origin, self._create_grid
        )
        return regrid.concatenate_rows(parts, grid.width) if parts else None

    def discard_online_state(self, detectors: Iterable[str]) -> None:
        for name in detectors:
            del self._scoring.online[name]

    def discard_fitted_state(self) -> None:
        self._scoring.fitted = []

    def close_episodes(self) -> None:
        """Close the open episodes, because the stream has ended."""
        self._alarms.close_episodes()

    def apply_clock_reset(self, epoch: int, *, keep_step: bool) -> None:
        self._alarms.start_epoch(epoch)
        self.grid.reset(self.grid.step if keep_step else 0)

    def fork_state(self, epoch: int) -> StreamState:
        """Return a new stream's state: a copy of the detector state, on an empty grid like this."""
        state = StreamState(scoring=self._scoring.copy(), alarms=self._alarms.fork_state(epoch))
        if self.grid.step:
            grid = Grid(self._channels, state.grid)
            grid.reset(self.grid.step, self.grid.origin, self.grid.width)
        return state

    def create_playback_stream(self, state: StreamState) -> Stream:
        return Stream(
            self._settings,
            self._channels,
            self._registry,
            self._statistics,
            self._scorers,
            state,
            playback=True,
        )
