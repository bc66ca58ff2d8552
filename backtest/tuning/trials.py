"""Replays candidate settings: on the earlier part for the search, and in full for confirmation."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from midwatch.backtest.archives.events import TimeRange
from midwatch.backtest.episodes import merge_alarms
from midwatch.backtest.evaluation import replay_and_sweep
from midwatch.backtest.metrics.detection_counts import DetectionCounts, count_detections, sum_counts
from midwatch.backtest.metrics.ground_truth import ANOMALIES, GroundTruth
from midwatch.backtest.plan import EvaluationPlan, SourcePlan, parse_time_in_range
from midwatch.backtest.pool import Completion, ProgressCallback, WorkerPool
from midwatch.backtest.replay import ReplayJob, replay_source
from midwatch.backtest.threshold_choice import CountsByScale, rank_scales, sum_sweeps
from midwatch.engine.errors import InputError
from midwatch.engine.settings.schema import EngineSettings


class ScaleScore(NamedTuple):
    scale: float
    f05: float


@dataclass(frozen=True)
class TrialResult:
    earlier: DetectionCounts
    later: DetectionCounts  # Valid only after a full replay.
    sweep: CountsByScale  # On the earlier part. Empty after a full replay.

    def find_best_scale(self) -> ScaleScore:
        scale = rank_scales(self.sweep)[0]
        return ScaleScore(scale, self.sweep[scale].f05)


@dataclass(frozen=True)
class SourcePartition:
    """A source's ground truth, divided at `--report-from`."""

    source: SourcePlan
    earlier: GroundTruth
    later: GroundTruth


@dataclass(frozen=True)
class _TrialJob:
    replay: ReplayJob
    partition: SourcePartition


class TrialRunner:
    def __init__(self, plan: EvaluationPlan, report_from: str, pool: WorkerPool) -> None:
        self.plan = plan
        self.partitions = [_partition_source(source, report_from) for source in plan.sources]
        self._pool = pool
        if not any(part.earlier.mask_events(ANOMALIES).any() for part in self.partitions):
            raise InputError(
                "the earlier part has no anomaly to tune on; try a later --report-from"
            )

    @property
    def earlier_fraction(self) -> float:
        """The approximate cost of replaying the earlier part, relative to a full replay."""
        earlier_duration = sum(
            part.earlier.window.end - part.source.time_range.start for part in self.partitions
        )
        ranges = (source.time_range for source in self.plan.sources)
        return max(earlier_duration, 1) / max(sum(end - start for start, end in ranges), 1)

    def run(
        self,
        candidates: Sequence[EngineSettings],
        *,
        full_replay: bool,
        deadline: float | None = None,
    ) -> Iterator[Completion[TrialResult]]:
        """Yield each candidate's index and result as soon as all of its sources are replayed."""
        jobs = []
        for settings in candidates:
            for partition in self.partitions:
                end_time = None if full_replay else partition.earlier.window.end
                replay_job = self.plan.build_job(partition.source, settings, end_time)
                jobs.append(_TrialJob(replay_job, partition))
        sizes = [job.partition.source.sample_count for job in jobs]
        results: list[list[TrialResult]] = [[] for _ in candidates]
        for completion in self._pool.run(_run_trial, jobs, sizes, deadline):
            candidate_index = completion.job_index // len(self.partitions)
            results[candidate_index].append(completion.result)
            if len(results[candidate_index]) == len(self.partitions):
                yield Completion(candidate_index, _sum_results(results[candidate_index]))


def _partition_source(source: SourcePlan, report_from: str) -> SourcePartition:
    events, window = source.truth.events, source.truth.window
    boundary = parse_time_in_range(report_from, window, f"--report-from, for {source.name!r}")
    return SourcePartition(
        source,
        earlier=GroundTruth(events, TimeRange(window.start, boundary - 1)),
        later=GroundTruth(events, TimeRange(boundary, window.end)),
    )


def _run_trial(job: _TrialJob, on_progress: ProgressCallback) -> TrialResult:
    earlier, later = job.partition.earlier, job.partition.later
    sweep: CountsByScale = {}
    if job.replay.end_time is None:
        episodes = replay_source(job.replay, on_progress).episodes
    else:
        result = replay_and_sweep(job.replay, on_progress)
        episodes, sweep = result.replay.episodes, result.count_detections(earlier)
    alarms = merge_alarms(episodes)
    return TrialResult(count_detections(earlier, alarms), count_detections(later, alarms), sweep)


def _sum_results(results: Sequence[TrialResult]) -> TrialResult:
    return TrialResult(
        earlier=sum_counts(result.earlier for result in results),
        later=sum_counts(result.later for result in results),
        sweep=sum_sweeps([result.sweep for result in results]),
    )
