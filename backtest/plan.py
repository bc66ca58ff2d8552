"""Selects, for each source, the data that is trained on and the window that is scored."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from midwatch.backtest.archives import Archive
from midwatch.backtest.archives.events import Event, Labels, TimeRange
from midwatch.backtest.grid_cache import GridCache
from midwatch.backtest.metrics.ground_truth import ANY_CHANNEL, GroundTruth, LabelledEvent
from midwatch.backtest.metrics.intervals import find_first_overlap, merge_intervals
from midwatch.backtest.replay import ReplayJob
from midwatch.backtest.review import ReviewSchedule
from midwatch.engine.errors import InputError
from midwatch.engine.models.schedule import ReplayOptions
from midwatch.engine.settings.schema import EngineSettings
from midwatch.engine.times import DAY, format_time, parse_time

PUBLISHED_SPLIT = "published"
# Samples at either end of a source are outliers if they lie beyond a gap of _MIN_OUTLIER_GAP, are
# at most _MAX_OUTLIER_FRACTION of all samples, and extend its time range by _MIN_OUTLIER_EXTENSION.
_MIN_OUTLIER_GAP = 7 * DAY
_MAX_OUTLIER_FRACTION = 0.01
_MIN_OUTLIER_EXTENSION = 0.1


@dataclass(frozen=True)
class PlanOptions:
    """`split` and `score_from` are unparsed, since a percentage is resolved for each source."""

    split: str | None = None  # Train once on the data before this. None retrains like the daemon.
    score_from: str | None = None
    leave_out_events: bool = False
    marks_every: int | None = None


@dataclass(frozen=True)
class SourcePlan:
    name: str
    sample_count: int
    time_range: TimeRange
    mean_step: int  # The mean time between samples of one channel, which scales the plots.
    split_time: int | None
    events: list[LabelledEvent]  # Includes events outside the scored window.
    truth: GroundTruth
    subsystems: Mapping[str, str]


class EvaluationPlan:
    def __init__(self, archive: Archive, labels: Labels | None, options: PlanOptions) -> None:
        if labels is None and (options.leave_out_events or options.marks_every):
            raise InputError("--leave-out-events and --marks-every need --labels")
        self.archive = archive
        self.options = options
        self._grid_cache = GridCache()
        self.labelled = labels is not None
        scored = labels.scored if labels else {}
        # If the labels define scored windows, a source without one has no ground truth.
        names = [name for name in archive.sources if name in scored or not scored]
        self.notes = [
            f"{name!r} is excluded: the labels define no scored window for it"
            for name in archive.sources
            if name not in names
        ]
        if not names:
            raise InputError("the labels define no scored window for any source in the archive")
        self.sources = [self._plan_source(name, labels) for name in names]

    @property
    def window(self) -> TimeRange:
        starts, ends = zip(*(source.truth.window for source in self.sources), strict=True)
        return TimeRange(min(starts), max(ends))

    def build_job(
        self,
        source: SourcePlan,
        settings: EngineSettings,
        end_time: int | None = None,
        *,
        advisories: bool = False,
    ) -> ReplayJob:
        events = source.events if self.options.leave_out_events else []
        excluded = [(start, end) for event in events for start, end in event.intervals.tolist()]
        replay_options = ReplayOptions(
            split_time=source.split_time, excluded_intervals=excluded, track_advisories=advisories
        )
        reviews = None
        if period := self.options.marks_every:
            reviews = ReviewSchedule(period, source.events, source.truth.window.start)
        return ReplayJob(
            self.archive, source.name, settings, replay_options, end_time, reviews, self._grid_cache
        )

    def _plan_source(self, name: str, labels: Labels | None) -> SourcePlan:
        archive = self.archive
        time_range = _trim_time_outliers(archive, name)
        if time_range != archive.get_time_range(name):
            start_text, end_text = map(format_time, time_range)
            self.notes.append(
                f"{name!r} is taken to run from {start_text} to {end_text}; "
                f"under {_MAX_OUTLIER_FRACTION:.0%} of its samples lie far before or after"
            )
        start, end = time_range
        if scored := labels.scored.get(name) if labels else None:
            start, end = max(scored.start, start), min(scored.end, end)
        split_time = None
        if (split := self.options.split) and split.strip().lower() == PUBLISHED_SPLIT:
            split_time = archive.get_test_start(name) or (scored.start if scored else None)
            if split_time is None:
                raise InputError(
                    f"{name!r} has no published split; give --split a time or a percentage"
                )
        elif split:
            split_time = parse_time_in_range(split, time_range, f"--split, for {name!r}")
        if split_time is not None:
            start = max(start, split_time)
        if score_from := self.options.score_from:
            start = max(start, parse_time_in_range(score_from, time_range, f"--from, for {name!r}"))
        if start > end:
            raise InputError(f"{name!r} has no data to score after {format_time(start)}")
        events = list(map(_to_labelled_event, labels.get_events(name))) if labels else []
        sample_count = archive.get_sample_count(name)
        duration = time_range.end - time_range.start
        return SourcePlan(
            name=name,
            sample_count=sample_count,
            time_range=time_range,
            mean_step=max(duration * len(archive.get_channels(name)) // sample_count, 1),
            split_time=split_time,
            events=events,
            truth=GroundTruth(events, TimeRange(start, end)),
            subsystems=archive.subsystems,
        )


def parse_time_in_range(argument: str, time_range: TimeRange, origin: str) -> int:
    """Parse a time such as `2007-01-01`, or a percentage of `time_range` such as `60%`.

    `origin` names the option in error messages.
    """
    text, (start, end) = argument.strip(), time_range
    try:
        if text.endswith("%"):
            timestamp = start + round((end - start) * float(text[:-1]) / 100)
        else:
            timestamp = parse_time(text)
    except ValueError, OverflowError, InputError:
        formats = "a time like 2007-01-01T12:00Z nor a percentage like 60%"
        raise InputError(f"{origin}: {argument!r} is neither {formats}") from None
    if not start < timestamp < end:
        raise InputError(
            f"{origin}: {text} is not between {format_time(start)} and {format_time(end)}"
        )
    return timestamp


def _trim_time_outliers(archive: Archive, source: str) -> TimeRange:
    """Return the source's time range without outlying timestamps, which would dilute every rate."""
    full_range = first, last = archive.get_time_range(source)
    if last - first <= _MIN_OUTLIER_GAP:
        return full_range
    run_parts, count_parts = [], []
    for block in archive.read_blocks(source):
        time = np.sort(block.time, kind="stable")
        starts = np.flatnonzero(np.r_[True, np.diff(time) > _MIN_OUTLIER_GAP])
        ends = np.r_[starts[1:], len(time)]
        run_parts.append(np.column_stack([time[starts], time[ends - 1]]))
        count_parts.append(ends - starts)
    block_runs = np.concatenate(run_parts)
    runs = merge_intervals(block_runs, _MIN_OUTLIER_GAP)
    counts = np.bincount(find_first_overlap(block_runs, runs), np.concatenate(count_parts))
    max_outliers = counts.sum() * _MAX_OUTLIER_FRACTION
    runs = runs[(np.cumsum(counts) > max_outliers) & (np.cumsum(counts[::-1])[::-1] > max_outliers)]
    start, end = int(runs[0, 0]), int(runs[-1, 1])
    if start == end:
        return full_range
    tolerance = (end - start) * _MIN_OUTLIER_EXTENSION
    return TimeRange(
        start if start - first > tolerance else first, end if last - end > tolerance else last
    )


def _to_labelled_event(event: Event) -> LabelledEvent:
    ranges: dict[str, list[TimeRange]] = defaultdict(list)
    for interval in event.intervals:
        ranges[interval.channel or ANY_CHANNEL].append(TimeRange(interval.start, interval.end))
    channels = {name: merge_intervals(intervals) for name, intervals in ranges.items()}
    return LabelledEvent(event.id, event.category, channels)
