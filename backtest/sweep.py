"""Estimates the alarms at other thresholds from the scores of one replay.

Each of `THRESHOLD_SCALES` has its own instance of the engine's alarm tracker, so episodes are
grouped and closed as in a replay. The result is still an estimate: in a real run the threshold
also decides what is excluded from training, and when a model is refitted.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, fields, replace
from itertools import groupby

import numpy as np

from midwatch.backtest.archives.events import TimeRange
from midwatch.backtest.episodes import get_alarm_interval
from midwatch.detectors.protocol import Floats, Ints, Rows, Scores
from midwatch.engine.alarms.history import compute_timing
from midwatch.engine.alarms.tracker import AlarmState, AlarmTracker
from midwatch.engine.episodes.episode import Episode, EpisodeKind
from midwatch.engine.episodes.registry import EpisodeRegistry, EpisodeRegistryState
from midwatch.engine.models.observation import ScoreObservation
from midwatch.engine.models.scoring import ModelScores
from midwatch.engine.settings.schema import EngineSettings

# In steps of 41%, or 19% near 1. The lowest scales alarm most, and take most of the sweep's time.
THRESHOLD_SCALES = (
    *(0.354, 0.5, 0.707, 0.841, 1.0, 1.19, 1.41, 1.68),
    *(2.0, 2.38, 2.83, 4.0, 5.66, 8.0, 11.3, 16.0),
)

# A tracker has a fixed cost for each block, so blocks are concatenated up to these limits.
_MAX_BUFFERED_CELLS, _MAX_BUFFERED_BLOCKS = 1_000_000, 1000
# A scale below 1 is abandoned once it has alarmed in more than this fraction of the observed
# buckets, with more than this many findings. It is then in alarm nearly always, and slow to track.
_MAX_ALARMED_FRACTION, _MAX_FREE_FINDINGS = 0.2, 500


class ThresholdSweep:
    def __init__(self, source: str, settings: EngineSettings) -> None:
        self._source = source
        self._settings = settings.select_source(source)
        self._trackers: dict[float, _ScaledTracker] = {}
        self._buffer: list[ScoreObservation] = []
        self._buffered_cells = self._bucket_count = 0

    def add_observation(self, observation: ScoreObservation) -> None:
        # A scale of 1 needs no tracker: its alarms are those of the replay.
        self._trackers = self._trackers or {
            scale: _ScaledTracker(self._source, self._settings, observation, scale)
            for scale in THRESHOLD_SCALES
            if scale != 1
        }
        with np.errstate(over="ignore"):
            results = [
                replace(result, total=result.total / observation.thresholds[result.detector])
                for result in observation.results
            ]
        rows = Rows.from_blocks([observation.rows])  # A copy: the grid's arrays are mostly unused.
        self._buffer.append(replace(observation, rows=rows, results=results))
        self._buffered_cells += observation.rows.values.size
        if self._buffered_cells >= _MAX_BUFFERED_CELLS or len(self._buffer) >= _MAX_BUFFERED_BLOCKS:
            self._process_buffer()

    def collect_alarms(self) -> dict[float, list[TimeRange]]:
        """Return the live learned episodes' intervals for each scale but 1 and the abandoned."""
        self._process_buffer()
        if not self._trackers:
            return {scale: [] for scale in THRESHOLD_SCALES if scale != 1}
        return {scale: tracker.list_alarms() for scale, tracker in self._trackers.items()}

    def _process_buffer(self) -> None:
        blocks = [_concatenate_blocks(list(run)) for _, run in groupby(self._buffer, _get_layout)]
        self._buffer, self._buffered_cells = [], 0
        # Half of a baseline period, so that a period with an alarm nearly always keeps one.
        duration = max(compute_timing(self._settings.group_within, 0).period // 2, 1)
        buckets = [block.rows.time // duration for block in blocks]
        self._bucket_count += sum(len(np.unique(bucket)) for bucket in buckets)
        candidates = [
            [_find_candidates(result, bucket) for result in block.results]
            for block, bucket in zip(blocks, buckets, strict=True)
        ]
        for scale, tracker in list(self._trackers.items()):
            selections = [[part.select_alarms(scale) for part in parts] for parts in candidates]
            for parts in selections:
                tracker.count_alarms(parts)
            if scale < 1 and tracker.is_saturated(self._bucket_count):
                del self._trackers[scale]
                continue
            for block, parts in zip(blocks, selections, strict=True):
                tracker.process_block(block, parts)


@dataclass(frozen=True)
class _Candidates:
    """The rows of one model's scores that alarm at some scale."""

    row: Ints
    bucket: Ints
    ratio: Floats  # The score divided by the threshold.
    leading_column: Ints
    contributions: Floats  # Divided by the largest of the row.

    def select_alarms(self, scale: float) -> _Candidates:
        """Keep the first and last alarm of each bucket and leading channel.

        Those between them seldom change an episode, and would take most of the time.
        """
        indices = np.flatnonzero(self.ratio > scale)
        keys = self.bucket[indices] * self.contributions.shape[1] + self.leading_column[indices]
        first, last = (np.unique(order, return_index=True)[1] for order in (keys, keys[::-1]))
        kept = np.union1d(indices[first], indices[::-1][last])
        return replace(
            self,
            row=self.row[kept],
            bucket=self.bucket[kept],
            ratio=self.ratio[kept],
            leading_column=self.leading_column[kept],
            contributions=self.contributions[kept],
        )

    def count_findings(self, scale: float) -> int:
        return int((self.contributions * self.ratio[:, None] > scale).sum())


class _SweepRegistry(EpisodeRegistry):
    """Has its own learned episodes, and the replay's limit episodes, which make some redundant."""

    def __init__(self, source: str, settings: EngineSettings, replayed: EpisodeRegistry) -> None:
        super().__init__(source, settings, EpisodeRegistryState())
        self._replayed = replayed

    def get_episodes(self, kind: EpisodeKind, channel: str = "") -> list[Episode]:
        if kind == "learned":
            return super().get_episodes(kind, channel)
        return self._replayed.get_episodes(kind, channel)


class _ScaledTracker:
    def __init__(
        self, source: str, settings: EngineSettings, first: ScoreObservation, scale: float
    ) -> None:
        self._source, self._scale, self._step = source, scale, first.step
        self._registry = _SweepRegistry(source, settings, first.registry)
        state = AlarmState(first.epoch)
        self._tracker = AlarmTracker(settings, first.channels, self._registry, {}, state)
        self._alarmed_bucket_count = self._finding_count = 0

    def count_alarms(self, selections: Sequence[_Candidates]) -> None:
        buckets = {bucket for part in selections for bucket in part.bucket.tolist()}
        self._alarmed_bucket_count += len(buckets)
        self._finding_count += sum(part.count_findings(self._scale) for part in selections)

    def is_saturated(self, bucket_count: int) -> bool:
        return (
            self._finding_count > _MAX_FREE_FINDINGS
            and self._alarmed_bucket_count > _MAX_ALARMED_FRACTION * bucket_count
        )

    def process_block(self, block: ScoreObservation, selections: Sequence[_Candidates]) -> None:
        if block.epoch != self._tracker.epoch:
            self._tracker.start_epoch(block.epoch)
        if block.step != self._step:
            self._tracker.change_step()
            self._step = block.step
        results = []
        for result, selection in zip(block.results, selections, strict=True):
            total = np.zeros(len(block.rows))
            total[selection.row] = selection.ratio
            results.append(replace(result, total=total))
        thresholds = dict.fromkeys(block.thresholds, self._scale)
        self._tracker.process_scores(block.rows, results, thresholds, block.step, block.model_id)
        self._registry.messages.clear()

    def list_alarms(self) -> list[TimeRange]:
        episodes = self._registry.episodes.values()
        return [get_alarm_interval(episode.to_message(self._source)) for episode in episodes]


def _find_candidates(result: ModelScores, buckets: Ints) -> _Candidates:
    rows = np.flatnonzero(result.total > THRESHOLD_SCALES[0])
    model_rows = rows if result.row_indices is None else np.searchsorted(result.row_indices, rows)
    contributions = np.nan_to_num(result.scores.channels[model_rows]).astype(np.float64)
    with np.errstate(all="ignore"):
        relative = contributions / contributions.max(axis=1, keepdims=True)
    leading_columns = contributions.argmax(axis=1)
    return _Candidates(rows, buckets[rows], result.total[rows], leading_columns, relative)


def _get_layout(block: ScoreObservation) -> Hashable:
    """Return a key that is equal for consecutive blocks that can be concatenated."""
    models = tuple(
        (
            result.detector,
            result.columns.tobytes(),
            result.stride,
            *(getattr(result.scores, field.name) is None for field in fields(Scores)),
        )
        for result in block.results
    )
    return block.epoch, block.step, block.rows.values.shape[1], models


def _concatenate_blocks(blocks: Sequence[ScoreObservation]) -> ScoreObservation:
    offsets = np.cumsum([0, *(len(block.rows) for block in blocks[:-1])])
    results = []
    for parts in zip(*(block.results for block in blocks), strict=True):
        arrays = {
            field.name: np.concatenate([getattr(part.scores, field.name) for part in parts])
            for field in fields(Scores)
            if getattr(parts[0].scores, field.name) is not None
        }
        indices = [
            part.row_indices + offset
            for part, offset in zip(parts, offsets, strict=True)
            if part.row_indices is not None
        ]
        results.append(
            replace(
                parts[0],
                total=np.concatenate([part.total for part in parts]),
                scores=Scores(**arrays),
                row_indices=np.concatenate(indices) if indices else None,
            )
        )
    rows = Rows.from_blocks([block.rows for block in blocks])
    return replace(blocks[0], rows=rows, results=results)
