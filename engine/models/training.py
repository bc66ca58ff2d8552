"""Fits a bundle from history. It has no side effects, so it can run in any process."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial

import numpy as np

from midwatch.detectors.common.threads import Task, has_helper_threads
from midwatch.detectors.common.windows import split_into_blocks
from midwatch.detectors.multivariate import profile
from midwatch.detectors.options import Options, ThresholdMethod
from midwatch.detectors.protocol import DegenerateFitError, FitResult, Floats, Ints, Rows
from midwatch.detectors.registry import AUTO, DETECTORS, get_detector
from midwatch.detectors.thresholds.estimation import ScoreSeries, Threshold, estimate_threshold
from midwatch.engine.models import auto_detector
from midwatch.engine.models.bundle import Bundle, FitFailure, FittedGroup, GroupInfo, Manifest
from midwatch.engine.models.groups import GroupPlan, plan_configured_groups, split_group
from midwatch.engine.models.schedule import FitRequest, TrainingJob
from midwatch.engine.models.scoring import (
    Scorers,
    ScoringState,
    list_online_detectors,
    subsample_rows,
)
from midwatch.engine.settings.schema import EngineSettings
from midwatch.engine.telemetry import regrid
from midwatch.engine.telemetry.channels import Channels, ChannelTable
from midwatch.engine.telemetry.grid import Grid, GridFactory
from midwatch.engine.telemetry.samples import History
from midwatch.engine.times import HOUR

# Above this many cells, a fit reads `_INTERVAL_COUNT` evenly spaced intervals of its window.
MAX_TRAINING_CELLS = 24_000_000
_INTERVAL_COUNT = 8
_MIN_ROW_LIMIT = 4096  # The cell limit never reduces the row limit below this.
MIN_THRESHOLD = 1e-12  # Constant data gives a threshold of zero, and scores are divided by it.
# Models are compared on this final fraction of the window. The candidate may alarm in
# `_MAX_ALARM_RATIO` times as many hours, plus `_ALARM_HOURS_TOLERANCE` of all hours, plus one.
_COMPARISON_FRACTION = 0.25
_MAX_ALARM_RATIO = 2
_ALARM_HOURS_TOLERANCE = 0.1
_MAX_LISTED_REASONS = 3
_NO_SCORES = ScoreSeries(np.zeros(0, np.int64), np.zeros(0))


@dataclass
class _FitResults:
    infos: list[GroupInfo] = field(default_factory=list)
    groups: list[FittedGroup] = field(default_factory=list)
    calibration: dict[str, ScoreSeries] = field(default_factory=dict)
    outgoing_scores: dict[str, ScoreSeries] = field(default_factory=dict)
    selection_reasons: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _PromotionDecision:
    promoted: bool
    verdict: str


def fit_bundle(
    request: FitRequest, history: History, create_grid: GridFactory = Grid
) -> Bundle | FitFailure:
    job, settings = request.job, request.settings
    channels = Channels(settings, ChannelTable(job.columns))
    online_detectors = list_online_detectors(settings)
    plans = plan_configured_groups(settings, channels, len(channels))
    # A `budget` threshold comes from live scores, so an online detector needs no rows for it.
    calibration_plans = [
        GroupPlan(name, np.arange(len(channels)))
        for name in online_detectors
        if _get_threshold_method(name, settings) not in ("budget", "fixed")
    ]
    results = _FitResults()
    if plans or calibration_plans:
        rows = _read_training_rows(job, channels, history, create_grid)
        if rows is None:
            return FitFailure(job.model_id, "the history has no samples in the training window")
        subgroups = [part for plan in plans for part in split_group(plan, rows, channels, settings)]
        for plan in calibration_plans + subgroups:
            try:
                _fit_group(plan, rows, channels, request, results)
            except DegenerateFitError as error:
                results.problems.append(str(error))
        results.outgoing_scores = _score_with_outgoing_bundle(request, rows, channels)
    if plans and not results.infos and not online_detectors:
        return FitFailure(job.model_id, _join_reasons(results.problems) or "no channel had samples")
    detectors = sorted({*online_detectors, *(info.detector for info in results.infos)})
    thresholds = {
        name: _calibrate_threshold(name, detectors, request, results) for name in detectors
    }
    decision = _decide_promotion(job, results, thresholds, settings)
    manifest = Manifest(
        model_id=job.model_id,
        source=job.source,
        data_start=job.start,
        data_end=job.end,
        step=job.step,
        selection=_join_reasons(results.selection_reasons),
        promoted=decision.promoted,
        verdict=decision.verdict,
        groups=results.infos,
        thresholds=thresholds,
    )
    return Bundle(manifest, job.columns, results.groups)


def compute_threshold(
    name: str,
    detectors: list[str],
    settings: EngineSettings,
    calibration: ScoreSeries = _NO_SCORES,
    live_maxima: ScoreSeries = _NO_SCORES,
    previous: Threshold | None = None,
) -> Threshold:
    """Return the threshold for `name`, which shares the false-alarm budget with `detectors`."""
    return estimate_threshold(
        settings.threshold,
        _get_threshold_method(name, settings),
        floor=auto_detector.get_threshold_floor(name, settings),
        calibration=calibration,
        live_maxima=live_maxima,
        alarms_per_month=auto_detector.compute_alarm_budget(name, detectors, settings),
        group_within=settings.group_within,
        previous=previous,
        self_scaling=DETECTORS[name].online,
    )


def _calibrate_threshold(
    name: str, detectors: list[str], request: FitRequest, results: _FitResults
) -> Threshold:
    job, settings = request.job, request.settings
    previous = job.thresholds.get(name) if job.smooth_thresholds else None
    threshold = compute_threshold(
        name,
        detectors,
        settings,
        results.outgoing_scores.get(name) or results.calibration.get(name, _NO_SCORES),
        job.score_histories.get(name, _NO_SCORES),
        previous,
    )
    # In-sample scores can be orders of magnitude lower, and smoothing would preserve that level.
    is_provisional = (
        settings.threshold.calibration == "out-of-sample"
        and not DETECTORS[name].online
        and name not in results.outgoing_scores
        and not (previous and previous.reliable)
    )
    return replace(threshold, reliable=False) if is_provisional else threshold


def _score_with_outgoing_bundle(
    request: FitRequest, rows: Rows, channels: Channels
) -> dict[str, ScoreSeries]:
    """Return, by detector, the outgoing bundle's scores of the `rows` after its training window."""
    job, bundle = request.job, request.outgoing_bundle
    # Other settings or another step would give scores on another scale.
    if bundle is None or not job.smooth_thresholds or bundle.manifest.step != job.step:
        return {}
    scorers, state = Scorers(request.settings, channels), ScoringState()
    scorers.load_bundle(bundle)
    totals = {group.detector: np.full(len(rows), np.nan) for group in bundle.manifest.groups}
    for block in split_into_blocks(len(rows)):
        for result in scorers.score_fitted(rows[block], state):
            totals[result.detector][block] = np.fmax(totals[result.detector][block], result.total)
    is_unseen = rows.time >= bundle.manifest.data_end
    return {
        name: ScoreSeries(rows.time[mask], total[mask])
        for name, total in totals.items()
        if (mask := is_unseen & np.isfinite(total)).any()
    }


def _get_threshold_method(name: str, settings: EngineSettings) -> ThresholdMethod:
    return settings.threshold.method or DETECTORS[name].threshold_method


def _read_training_rows(
    job: TrainingJob, channels: Channels, history: History, create_grid: GridFactory
) -> Rows | None:
    max_duration = max(MAX_TRAINING_CELLS // len(channels), _MIN_ROW_LIMIT) * job.step
    intervals = [(job.start, job.end)]
    if job.end - job.start > max_duration:
        duration = max_duration // _INTERVAL_COUNT
        spacing = (job.end - job.start - duration) // (_INTERVAL_COUNT - 1)
        ends = [job.end - spacing * index for index in reversed(range(_INTERVAL_COUNT))]
        intervals = [(end - duration, end) for end in ends]
    blocks = [
        block
        for start, end in intervals
        for block in regrid.regrid_known_channels(
            history.read(start, end), channels, job.step, job.origin, create_grid
        )
    ]
    if not blocks:
        return None
    rows = regrid.concatenate_rows(blocks, len(channels))
    rows = regrid.exclude_intervals(rows, job.excluded_intervals, job.step)
    normal_rows = regrid.exclude_intervals(rows, job.alarmed_intervals, job.step)
    # If most of the window alarmed, the active model is wrong, so the alarmed rows are kept.
    rows = normal_rows if 2 * len(normal_rows) >= len(rows) else rows
    return rows if len(rows) else None


def _fit_group(
    plan: GroupPlan, rows: Rows, channels: Channels, request: FitRequest, results: _FitResults
) -> None:
    """Fit one model, and add it and its calibration scores to `results`."""
    job, settings, name = request.job, request.settings, plan.detector
    layout = channels.get_layout(job.step * plan.stride, len(channels)).select_columns(plan.columns)
    rows = subsample_rows(rows, plan.stride, {}).rows.select_columns(plan.columns)

    @cache
    def fit_detector(name: str) -> tuple[Options, FitResult]:
        detector, entry = get_detector(name), DETECTORS[name]
        defaults = entry.companion_options if auto_detector.is_companion(name, settings) else {}
        options = detector.OPTIONS.model_validate({**defaults, **settings.detectors.get(name, {})})
        return options, detector.fit(rows, layout, options)

    if name == AUTO:
        active = next((key for key in job.active_detectors if DETECTORS[key].multichannel), None)
        if active and not settings.training.reselect:
            selection = profile.DetectorSelection(active, "kept, since training.reselect is false")
        else:
            selection_task = Task(partial(profile.select_detector, rows, layout, active))
            # The selection rarely changes, so the slower model is fitted meanwhile.
            if active == profile.LSTM_AUTOENCODER and has_helper_threads():
                with suppress(DegenerateFitError):
                    fit_detector(active)
            selection = selection_task.get_result()
        name = selection.detector
        results.selection_reasons.append(selection.reason)
    options, fit = fit_detector(name)
    is_scored = np.isfinite(fit.calibration)
    calibration = ScoreSeries(rows.time[is_scored], fit.calibration[is_scored])
    results.calibration[name] = _merge_maxima(results.calibration.get(name), calibration)
    if not DETECTORS[name].online:
        channel_names = [channels.names[column] for column in plan.columns]
        results.infos.append(GroupInfo(name, channel_names, plan.stride))
        results.groups.append(
            FittedGroup(
                columns=plan.columns.tolist(),
                kinds=layout.kinds.tolist(),
                monitored=layout.monitored.tolist(),
                options=options.model_dump_json(),
                arrays=fit.model.save(),
            )
        )


def _merge_maxima(first: ScoreSeries | None, second: ScoreSeries) -> ScoreSeries:
    """Return the higher of two groups' scores at each timestamp."""
    if first is None:
        return second
    return _compute_maxima(np.append(first.time, second.time), np.append(first.score, second.score))


def _compute_maxima(times: Ints, scores: Floats) -> ScoreSeries:
    unique_times, indices = np.unique(times, return_inverse=True)
    maxima = np.full(len(unique_times), -np.inf)
    np.maximum.at(maxima, indices, scores)
    return ScoreSeries(unique_times, maxima)


def _decide_promotion(
    job: TrainingJob,
    results: _FitResults,
    thresholds: dict[str, Threshold],
    settings: EngineSettings,
) -> _PromotionDecision:
    """Compare the recent hours in alarm: the candidate's calibration against the live scores."""
    problems = _join_reasons(results.problems)
    suffix = f"; left out: {problems}" if results.problems else ""
    if job.active_detectors and results.problems and not results.infos:
        return _PromotionDecision(False, f"no model could be fitted: {problems}")
    if not (job.compare and job.active_detectors and results.infos):
        return _PromotionDecision(True, f"there was no model to compare it with{suffix}")
    start = job.end - int(_COMPARISON_FRACTION * (job.end - job.start))
    detectors = sorted({info.detector for info in results.infos})
    active = _compute_hourly_ratios(
        job.active_detectors, job.score_histories, job.thresholds, start
    )
    candidate = _compute_hourly_ratios(detectors, results.calibration, thresholds, start)
    hours, active_indices, candidate_indices = np.intersect1d(
        active.time, candidate.time, return_indices=True
    )
    scale = settings.threshold.scale
    active_count = int(np.count_nonzero(active.score[active_indices] > scale))
    candidate_count = int(np.count_nonzero(candidate.score[candidate_indices] > scale))
    max_count = _MAX_ALARM_RATIO * active_count + _ALARM_HOURS_TOLERANCE * len(hours) + 1
    return _PromotionDecision(
        candidate_count <= max_count,
        f"it alarms in {candidate_count} of {len(hours)} recent hours, "
        f"and the current model in {active_count}{suffix}",
    )


def _compute_hourly_ratios(
    detectors: list[str],
    scores: dict[str, ScoreSeries],
    thresholds: dict[str, Threshold],
    start: int,
) -> ScoreSeries:
    """Return the maximum ratio of score to threshold in each hour from `start` on."""
    names = [name for name in detectors if name in scores and name in thresholds]
    times = np.concatenate([_NO_SCORES.time, *(scores[name].time for name in names)])
    parts = (scores[name].score / max(thresholds[name].value, MIN_THRESHOLD) for name in names)
    ratios = np.concatenate([_NO_SCORES.score, *parts])
    return _compute_maxima(times[times >= start] // HOUR, ratios[times >= start])


def _join_reasons(reasons: list[str]) -> str:
    return "; ".join(list(dict.fromkeys(reasons))[:_MAX_LISTED_REASONS])
