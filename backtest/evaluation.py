"""Replays each variant over each source, and compares the episodes with the labels."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import batched

from midwatch.backtest.archives.events import TimeRange
from midwatch.backtest.episodes import get_alarm_interval, group_alarms_by_channel, merge_alarms
from midwatch.backtest.metrics.detection_counts import (
    DetectionCounts,
    compute_event_delays,
    count_detections,
    sum_counts,
)
from midwatch.backtest.metrics.esa import EventScores, compute_event_scores
from midwatch.backtest.metrics.ground_truth import ANOMALIES, ANY_CHANNEL, RARE_EVENTS, GroundTruth
from midwatch.backtest.metrics.intervals import (
    Intervals,
    clip_intervals,
    merge_intervals,
)
from midwatch.backtest.plan import EvaluationPlan, SourcePlan
from midwatch.backtest.pool import ProgressCallback, WorkerPool
from midwatch.backtest.replay import ReplayJob, ReplayResult, replay_source
from midwatch.backtest.score_curves import PlottedCurve, ScoreRecorder
from midwatch.backtest.sweep import ThresholdSweep
from midwatch.backtest.threshold_choice import (
    CountsByScale,
    choose_next_scale,
    multiply_scale,
    sum_sweeps,
)
from midwatch.backtest.variants import Variant, apply_overrides
from midwatch.engine.message import CONFIGURED_LIMITS, SILENCE, STALENESS
from midwatch.engine.models.schedule import ReplayOptions
from midwatch.engine.pipeline.scoring_pipeline import ScoreTrace

SELECTIONS = {"anomalies": ANOMALIES, "anomalies_and_rare_events": ANOMALIES + RARE_EVENTS}
CONFIGURED_LIMITS_VARIANT = "stated limits alone"  # A row name in the JSON summary.
_CHECKS_WITHOUT_THRESHOLD = (CONFIGURED_LIMITS, STALENESS, SILENCE)
_CHECKPOINT_COUNT = 48
_SCORE_POINTS_PER_REPORT = 400_000


@dataclass(frozen=True)
class SourceResult:
    """The result of one variant on one source."""

    replay: ReplayResult
    counts: dict[str, DetectionCounts]  # By key of SELECTIONS, as is `event_scores`.
    event_scores: dict[str, EventScores]
    delays: list[int]  # For each event of the ground truth.
    cumulative: list[DetectionCounts]  # From the start to each checkpoint.
    sweep: CountsByScale = field(default_factory=dict)
    curves: dict[str, PlottedCurve] = field(default_factory=dict)  # By detector.


@dataclass(frozen=True)
class VariantResult:
    variant: Variant
    sources: Sequence[SourceResult]  # In the order of the plan's sources.
    # The anomalies' counts in a full replay at other threshold scales, in the order of replay.
    other_replays: CountsByScale = field(default_factory=dict)

    @property
    def sweep(self) -> CountsByScale:
        return sum_sweeps([source.sweep for source in self.sources])

    @property
    def replays(self) -> CountsByScale:
        counts = sum_counts(source.counts["anomalies"] for source in self.sources)
        return {1.0: counts, **self.other_replays}


@dataclass(frozen=True)
class SweepResult:
    replay: ReplayResult
    alarms_by_scale: dict[float, Intervals]  # In ascending order. Those at 1 are the replay's.

    def count_detections(self, truth: GroundTruth) -> CountsByScale:
        items = self.alarms_by_scale.items()
        return {scale: count_detections(truth, alarms) for scale, alarms in items}


@dataclass(frozen=True)
class _EvaluationJob:
    replay: ReplayJob
    source: SourcePlan
    checkpoints: list[int]
    score_point_budget: int = 0  # 0 if no scores are plotted.
    has_sweep: bool = False


def get_checkpoints(plan: EvaluationPlan) -> list[int]:
    """Return the evenly spaced times at which the cumulative metrics are computed."""
    start, end = plan.window
    indices = range(1, _CHECKPOINT_COUNT + 1)
    return [start + (end - start) * index // _CHECKPOINT_COUNT for index in indices]


def evaluate_variants(
    plan: EvaluationPlan, variants: Sequence[Variant], pool: WorkerPool, *, plots: bool, sweep: bool
) -> list[VariantResult]:
    """Return a result for each variant.

    If the first variant configures limits, a result for those limits alone is prepended.
    Only the first variant has advisories. `plots` requires `sweep`.
    """
    source_count = len(plan.sources)
    job_count = len(variants) * source_count
    point_budget = max(_SCORE_POINTS_PER_REPORT // job_count, 1) if plots else 0
    checkpoints = get_checkpoints(plan)
    jobs = [
        _EvaluationJob(
            plan.build_job(source, variant.settings, advisories=variant is variants[0]),
            source,
            checkpoints,
            point_budget,
            sweep,
        )
        for variant in variants
        for source in plan.sources
    ]
    source_results = pool.map_jobs(
        _evaluate_source, jobs, [job.source.sample_count for job in jobs]
    )
    batches = batched(source_results, source_count, strict=True)
    results = list(map(VariantResult, variants, batches, strict=True))
    settings = variants[0].settings
    if settings.has_any_checks():
        first_jobs, first_results = jobs[:source_count], results[0].sources
        limit_results = list(
            map(_evaluate_configured_limits, first_jobs, first_results, strict=True)
        )
        variant = Variant(CONFIGURED_LIMITS_VARIANT, settings)
        results.insert(0, VariantResult(variant, limit_results))
    return results


def replay_next_thresholds(
    plan: EvaluationPlan, results: Sequence[VariantResult], pool: WorkerPool
) -> list[VariantResult]:
    """Return `results`, each with one more replay if its sweep suggests a better threshold."""
    scales = {
        index: scale
        for index, result in enumerate(results)
        if result.sweep and (scale := choose_next_scale(result.sweep, result.replays))
    }
    jobs = []
    for index, scale in scales.items():
        base = results[index].variant.settings
        threshold = {"scale": multiply_scale(base.threshold.scale, scale)}
        settings = apply_overrides(base, {"threshold": threshold}, results[index].variant.name)
        jobs += [_EvaluationJob(plan.build_job(s, settings), s, []) for s in plan.sources]
    counts = pool.map_jobs(_count_anomalies, jobs, [job.source.sample_count for job in jobs])
    totals = map(sum_counts, batched(counts, len(plan.sources), strict=True))
    updated = list(results)
    for (index, scale), total in zip(scales.items(), totals, strict=True):
        other_replays = {**results[index].other_replays, scale: total}
        updated[index] = replace(results[index], other_replays=other_replays)
    return updated


def replay_and_sweep(
    job: ReplayJob,
    on_progress: ProgressCallback,
    on_trace: Callable[[ScoreTrace], None] | None = None,
) -> SweepResult:
    """Replay `job` once, and estimate its alarms at the other threshold scales."""
    sweep = ThresholdSweep(job.source, job.settings)
    options = replace(
        job.options or ReplayOptions(),
        on_scores=sweep.add_observation,
        trace_scores=on_trace is not None,
    )
    replay = replay_source(replace(job, options=options), on_progress, on_trace)
    unswept_alarms = [
        get_alarm_interval(episode)
        for episode in replay.episodes
        if episode.detector in _CHECKS_WITHOUT_THRESHOLD or episode.playback
    ]
    alarms_by_scale = {
        scale: merge_intervals(unswept_alarms + alarms)
        for scale, alarms in sweep.collect_alarms().items()
    }
    alarms_by_scale[1.0] = merge_alarms(replay.episodes)
    return SweepResult(replay, dict(sorted(alarms_by_scale.items())))


def _count_anomalies(job: _EvaluationJob, on_progress: ProgressCallback) -> DetectionCounts:
    episodes = replay_source(job.replay, on_progress).episodes
    return count_detections(job.source.truth, merge_alarms(episodes))


def _evaluate_source(job: _EvaluationJob, on_progress: ProgressCallback) -> SourceResult:
    if not job.has_sweep:
        return _compare_with_labels(job, replay_source(job.replay, on_progress))
    truth = job.source.truth
    recorders: dict[str, ScoreRecorder] = defaultdict(ScoreRecorder)

    def record_trace(trace: ScoreTrace) -> None:
        recorders[trace.detector].add_trace(trace)

    on_trace = record_trace if job.score_point_budget else None
    result = replay_and_sweep(job.replay, on_progress, on_trace)
    cases = [event.time_range for event in truth.events]
    cases += map(get_alarm_interval, result.replay.episodes)
    return replace(
        _compare_with_labels(job, result.replay),
        sweep=result.count_detections(truth),
        curves={
            name: recorder.build_curve(cases, job.score_point_budget // len(recorders))
            for name, recorder in recorders.items()
        },
    )


def _evaluate_configured_limits(job: _EvaluationJob, result: SourceResult) -> SourceResult:
    episodes = [
        episode for episode in result.replay.episodes if episode.detector == CONFIGURED_LIMITS
    ]
    return _compare_with_labels(job, ReplayResult(job.source.name, episodes))


def _compare_with_labels(job: _EvaluationJob, replay: ReplayResult) -> SourceResult:
    truth = job.source.truth
    alarms_by_channel = group_alarms_by_channel(replay.episodes)
    alarms = clip_intervals(alarms_by_channel[ANY_CHANNEL], truth.window)

    def count_until(checkpoint: int) -> DetectionCounts:
        if checkpoint <= truth.window.start:
            return DetectionCounts()
        window = TimeRange(truth.window.start, min(checkpoint, truth.window.end))
        return count_detections(GroundTruth(truth.events, window), alarms)

    return SourceResult(
        replay,
        counts={
            name: count_detections(truth, alarms, categories)
            for name, categories in SELECTIONS.items()
        },
        event_scores={
            name: compute_event_scores(truth, alarms_by_channel, job.source.subsystems, categories)
            for name, categories in SELECTIONS.items()
        },
        delays=compute_event_delays(truth, alarms).tolist(),
        cumulative=list(map(count_until, job.checkpoints)),
    )
