"""Replays one source of an archive through the production engine, one block at a time."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from midwatch.backtest.archives import Archive
from midwatch.backtest.disk_spill import DiskSpill
from midwatch.backtest.episodes import get_alarm_interval
from midwatch.backtest.grid_cache import GridCache
from midwatch.backtest.pool import ProgressCallback
from midwatch.backtest.review import ReviewSchedule, SimulatedReviewer
from midwatch.detectors.common.threads import prefetch_items
from midwatch.engine.actions import Mark
from midwatch.engine.advisories.fleet import compare_finished_sources
from midwatch.engine.advisories.message import AdvisoryMessage
from midwatch.engine.advisories.tracker import AdvisoryTracker
from midwatch.engine.message import EpisodeMessage
from midwatch.engine.models.schedule import ReplayOptions
from midwatch.engine.models.training import fit_bundle
from midwatch.engine.offline import replay_blocks
from midwatch.engine.pipeline.scoring_pipeline import ScoreTrace
from midwatch.engine.settings.schema import EngineSettings
from midwatch.engine.source import Source
from midwatch.engine.storage.memory_history import MemoryHistory
from midwatch.engine.telemetry.samples import Samples


@dataclass(frozen=True)
class ReplayJob:
    archive: Archive
    source: str
    settings: EngineSettings
    options: ReplayOptions | None = None
    end_time: int | None = None  # Later samples are not passed to the engine.
    reviews: ReviewSchedule | None = None
    grid_cache: GridCache | None = None


@dataclass
class ReplayResult:
    source: str
    episodes: list[EpisodeMessage] = field(default_factory=list)  # Each in its final state.
    accepted_count: int = 0
    outcomes: Counter[str] = field(default_factory=Counter)
    swap_count: int = 0
    fit_problems: list[str] = field(default_factory=list)
    monitoring_gaps: list[str] = field(default_factory=list)  # At the end of the archive.
    marks: list[Mark] = field(default_factory=list)
    cpu_seconds: float = 0.0
    advisory_tracker: AdvisoryTracker | None = None  # For `collect_advisories`.


def replay_source(
    job: ReplayJob,
    on_progress: ProgressCallback,
    on_trace: Callable[[ScoreTrace], None] | None = None,
) -> ReplayResult:
    start_cpu_seconds = time.process_time()
    settings = job.archive.apply_channel_settings(job.settings)
    options = job.options or ReplayOptions()
    if job.grid_cache:
        options = replace(options, create_grid=job.grid_cache.get_grid_factory())
    trained_once = options.split_time is not None
    history = MemoryHistory(
        None if trained_once else settings.training.window, DiskSpill().spill_block
    )
    source = Source(job.source, settings, history, options)
    reviewer = SimulatedReviewer(source, job.reviews) if job.reviews else None
    blocks = _read_blocks(job, on_progress)
    result = ReplayResult(job.source)
    latest_messages: dict[str, EpisodeMessage] = {}
    blocks = reviewer.interleave_reviews(blocks) if reviewer else blocks
    fit = partial(fit_bundle, create_grid=options.create_grid)
    for report in replay_blocks(source, history, blocks, fit):
        latest_messages.update((message.episode_id, message) for message in report.messages)
        result.accepted_count += report.accepted_count
        result.outcomes += report.outcomes
        result.swap_count += len(report.activated_model_ids)
        result.fit_problems += report.fit_problems
        if reviewer:
            reviewer.record_messages(report.messages)
        if on_trace:
            for trace in _concatenate_traces(report.traces):
                on_trace(trace)
    latest_messages.update((message.episode_id, message) for message in source.list_open_episodes())
    result.episodes = sorted(
        latest_messages.values(),
        key=lambda episode: (get_alarm_interval(episode), episode.episode_id),
    )
    result.monitoring_gaps = list(source.find_monitoring_gaps().values())
    result.marks = reviewer.marks if reviewer else []
    result.advisory_tracker = source.advisories
    result.cpu_seconds = time.process_time() - start_cpu_seconds
    return result


def collect_advisories(results: Sequence[ReplayResult]) -> list[AdvisoryMessage]:
    """Compare the sources with each other, and return every advisory in its final state."""
    trackers = [result.advisory_tracker for result in results if result.advisory_tracker]
    compare_finished_sources(trackers)
    return [message for tracker in trackers for message in tracker.list_messages()]


def _concatenate_traces(traces: list[ScoreTrace]) -> Iterator[ScoreTrace]:
    """Yield one trace per detector: recording has a fixed cost per trace, and traces are short."""
    for name in dict.fromkeys(trace.detector for trace in traces):
        parts = [
            (trace.time, trace.score, trace.threshold) for trace in traces if trace.detector == name
        ]
        yield ScoreTrace(name, *(np.concatenate(column) for column in zip(*parts, strict=True)))


def _read_blocks(job: ReplayJob, on_progress: ProgressCallback) -> Iterator[Samples]:
    read_count, sample_count = 0, max(job.archive.get_sample_count(job.source), 1)
    for block in prefetch_items(job.archive.read_blocks(job.source)):
        read_count += len(block)
        if len(selected := block if job.end_time is None else block[block.time <= job.end_time]):
            yield selected
        on_progress(min(read_count / sample_count, 1.0))
