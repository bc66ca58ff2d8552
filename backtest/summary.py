"""Builds the summary of an evaluation: the JSON output, and the input of the tables and report."""

from collections.abc import Iterator, Sequence
from statistics import fmean, median

import msgspec
import numpy as np

from midwatch.backtest.episodes import get_alarm_interval
from midwatch.backtest.evaluation import (
    CONFIGURED_LIMITS_VARIANT,
    SELECTIONS,
    SourceResult,
    VariantResult,
    get_checkpoints,
)
from midwatch.backtest.metrics.detection_counts import (
    MISSED,
    DetectionCounts,
    compute_f05,
    divide_or_zero,
    sum_counts,
)
from midwatch.backtest.metrics.esa import AttributionScore, EventScores
from midwatch.backtest.metrics.ground_truth import ANY_CHANNEL, GroundTruth
from midwatch.backtest.metrics.intervals import overlaps_window
from midwatch.backtest.plan import EvaluationPlan
from midwatch.backtest.replay import collect_advisories
from midwatch.backtest.summary_schema import (
    EsaMetrics,
    EvaluatedEpisode,
    EventSummary,
    Metrics,
    PrecisionRecall,
    Summary,
    SweepPoint,
    VariantSummary,
    Verdict,
)
from midwatch.backtest.threshold_choice import CountsByScale, multiply_scale, recommend_scale
from midwatch.backtest.variants import dump_engine_settings
from midwatch.engine.times import SECOND, format_time

FORMAT_VERSION = 1
# An episode that overlaps events of several categories gets the first of these.
_VERDICT_PRIORITY: tuple[Verdict, ...] = ("anomaly", "rare_event", "gap")


def build_summary(
    plan: EvaluationPlan, results: Sequence[VariantResult], archive_name: str
) -> Summary:
    marks_every = plan.options.marks_every
    first = next(result for result in results if result.variant.name != CONFIGURED_LIMITS_VARIANT)
    return {
        "version": FORMAT_VERSION,
        "archive": archive_name,
        "labelled": plan.labelled,
        "training": "rolling" if plan.sources[0].split_time is None else "fixed",
        "events_left_out": plan.options.leave_out_events,
        "marks_every_seconds": marks_every and marks_every / SECOND,
        "baseline": _find_baseline_name(results),
        "sources": [
            {
                "name": source.name,
                "samples": source.sample_count,
                "split": None if source.split_time is None else format_time(source.split_time),
                "start": format_time(source.truth.window.start),
                "end": format_time(source.truth.window.end),
            }
            for source in plan.sources
        ],
        "rows": [_summarise_variant(plan, result) for result in results],
        "events": list(_summarise_events(plan, results)),
        "advisories": collect_advisories([source.replay for source in first.sources]),
    }


def compute_metrics(counts: DetectionCounts, labelled: bool = True) -> Metrics:
    metrics: Metrics = {
        "episodes": counts.alarm_count,
        "episodes_per_month": counts.alarms_per_month,
        "share_in_alarm": divide_or_zero(counts.alarm_time, counts.scored_time),
    }
    if not labelled:
        return metrics
    caught_count = counts.caught_count
    return {
        **metrics,
        "events": counts.event_count,
        "caught": caught_count,
        "missed": counts.event_count - caught_count,
        "false": counts.false_count,
        "false_per_month": counts.false_per_month,
        "false_per_catch": counts.false_count / caught_count if caught_count else None,
        "median_delay_seconds": median(counts.delays) / SECOND if caught_count else None,
        "precision": counts.precision,
        "recall": counts.recall,
        "f05": counts.f05,
    }


def _find_baseline_name(results: Sequence[VariantResult]) -> str | None:
    if results[0].variant.name == CONFIGURED_LIMITS_VARIANT:
        return CONFIGURED_LIMITS_VARIANT
    variants = (result.variant for result in results)
    return next((v.name for v in variants if v.settings.detector == "limits"), None)


def _summarise_variant(plan: EvaluationPlan, result: VariantResult) -> VariantSummary:
    sources, labelled = result.sources, plan.labelled
    anomalies, with_rare_events = (
        sum_counts(source.counts[name] for source in sources) for name in SELECTIONS
    )
    summary: VariantSummary = {
        "name": result.variant.name,
        # Reports are distributed to others, so the daemon's settings (the broker) are omitted.
        "settings": dump_engine_settings(result.variant.settings),
        "cpu_seconds": sum(source.replay.cpu_seconds for source in sources),
        "marks": sum(len(source.replay.marks) for source in sources),
        "fit_problems": [
            f"{source.replay.source}: {problem}"
            for source in sources
            for problem in source.replay.fit_problems
        ],
        "figures": compute_metrics(anomalies, labelled),
        "by_source": {
            source.replay.source: compute_metrics(source.counts["anomalies"], labelled)
            for source in sources
        },
        "sweep": _list_points(result.sweep, labelled),
        "replayed_thresholds": _list_points(result.other_replays, labelled),
        "episodes": [
            episode
            for source_plan, source in zip(plan.sources, sources, strict=True)
            for episode in _evaluate_episodes(source_plan.truth, source, labelled)
        ],
    }
    if labelled:
        cumulative = map(sum_counts, zip(*(source.cumulative for source in sources), strict=True))
        summary["rare_events"] = {
            "events": with_rare_events.event_count - anomalies.event_count,
            "caught": with_rare_events.caught_count - anomalies.caught_count,
        }
        summary["esa_adb"] = {name: _compute_esa_metrics(sources, name) for name in SELECTIONS}
        summary["cumulative"] = [
            {"time": format_time(checkpoint), "f05": counts.f05 if counts.event_count else None}
            for checkpoint, counts in zip(get_checkpoints(plan), cumulative, strict=True)
        ]
    if labelled and result.sweep:
        scale = recommend_scale(result.replays)
        summary["recommended_threshold"] = {
            "scale": scale,
            "setting": multiply_scale(result.variant.settings.threshold.scale, scale),
            **compute_metrics(result.replays[scale]),
        }
    return summary


def _list_points(counts_by_scale: CountsByScale, labelled: bool) -> list[SweepPoint]:
    return [
        {"scale": scale, **compute_metrics(counts, labelled)}
        for scale, counts in counts_by_scale.items()
    ]


def _compute_esa_metrics(sources: Sequence[SourceResult], selection: str) -> EsaMetrics:
    counts = sum_counts(source.counts[selection] for source in sources)
    scores = sum((source.event_scores[selection] for source in sources), EventScores())
    metrics: EsaMetrics = {
        "event_wise": {"precision": counts.precision, "recall": counts.recall, "f05": counts.f05},
        "alarming_precision": counts.alarming_precision,
        "channel": _average_attribution(scores.channel),
        "subsystem": _average_attribution(scores.subsystem),
        "timing": None,
        "affiliation": None,
    }
    if scores.timing:
        metrics["timing"] = {
            "quality": fmean(score.quality for score in scores.timing),
            "after_rate": fmean(score.after_onset for score in scores.timing),
        }
    if scores.affiliation:
        precision = fmean(score.precision for score in scores.affiliation)
        recall = fmean(score.recall for score in scores.affiliation)
        f05 = compute_f05(precision, recall)
        metrics["affiliation"] = {"precision": precision, "recall": recall, "f05": f05}
    return metrics


def _average_attribution(scores: Sequence[AttributionScore]) -> PrecisionRecall | None:
    if not scores:
        return None
    return {
        "precision": fmean(score.precision for score in scores),
        "recall": fmean(score.recall for score in scores),
        "f05": fmean(score.f05 for score in scores),
    }


def _evaluate_episodes(
    truth: GroundTruth, result: SourceResult, labelled: bool
) -> Iterator[EvaluatedEpisode]:
    for episode in result.replay.episodes:
        alarm = get_alarm_interval(episode)
        if alarm.start <= truth.window.end and alarm.end >= truth.window.start:
            indices = np.unique(truth.event_index[overlaps_window(truth.event_intervals, alarm)])
            events = [truth.events[index] for index in indices]
            categories = {event.category for event in events}
            verdicts = [verdict for verdict in _VERDICT_PRIORITY if verdict in categories]
            yield EvaluatedEpisode(
                **msgspec.structs.asdict(episode),
                verdict=(verdicts[0] if verdicts else "false") if labelled else None,
                events=[event.id for event in events],
            )


def _summarise_events(
    plan: EvaluationPlan, results: Sequence[VariantResult]
) -> Iterator[EventSummary]:
    for source_index, source in enumerate(plan.sources):
        for event_index, event in enumerate(source.truth.events):
            delays = {
                result.variant.name: result.sources[source_index].delays[event_index]
                for result in results
            }
            yield {
                "source": source.name,
                "id": event.id,
                "category": event.category,
                "channels": [name for name in event.channels if name != ANY_CHANNEL],
                "spans": [list(map(format_time, ends)) for ends in event.intervals.tolist()],
                "delay_seconds": {
                    name: None if delay == MISSED else delay / SECOND
                    for name, delay in delays.items()
                },
            }
