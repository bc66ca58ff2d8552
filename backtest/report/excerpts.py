"""Reads the telemetry for the plots. One pass locates the cases, and the next keeps the samples."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from midwatch.backtest.archives import Archive
from midwatch.backtest.metrics.intervals import Intervals, concatenate_intervals, merge_intervals
from midwatch.backtest.plot_buckets import (
    PlotPoints,
    build_bucket_edges,
    compute_max_spacing,
    find_segments,
)
from midwatch.backtest.pool import ProgressCallback
from midwatch.detectors.protocol import Floats, Ints
from midwatch.engine.telemetry.downsampling import find_bucket_extremes
from midwatch.engine.telemetry.samples import INVALID, NO_CATEGORY, STALE, Samples

_MAX_SPACINGS_PER_BLOCK = 100  # From which a channel's median spacing is estimated.


@dataclass(frozen=True)
class ExcerptJob:
    archive: Archive
    source: str
    cases_by_channel: Mapping[str, Intervals]  # Has every channel to read.
    point_budget: int


@dataclass(frozen=True)
class ChannelExcerpt:
    points: PlotPoints
    value: Floats
    categories: list[str]  # By value, if the channel is categorical.
    unit: str | None


@dataclass
class _ExcerptBuilder:
    cases: Intervals
    case_indices: Intervals  # For each time in `cases`, the number of earlier samples.
    sample_count: int = 0
    is_categorical: bool | None = None
    category_codes: dict[str, int] = field(default_factory=dict)
    unit: str | None = None
    spacings: list[Ints] = field(default_factory=list)
    last_time: Ints = field(default_factory=lambda: np.zeros(0, np.int64))
    # The state of the second pass.
    bucket_edges: Ints = field(default_factory=lambda: np.zeros(0, np.int64))
    max_spacing: int = 0
    next_index: int = 0
    parts: list[tuple[Ints, Ints, Floats]] = field(default_factory=list)  # Time, index, value.
    segments: list[Intervals] = field(default_factory=list)

    def count_samples(self, samples: Samples, unit: str | None) -> None:
        time, _ = self._select_plotted(samples)
        self.unit = unit or self.unit
        self.sample_count += len(time)
        self.case_indices += np.searchsorted(time, self.cases)
        time = np.concatenate([self.last_time, time])
        spacings = np.diff(time)
        spacings = spacings[spacings > 0]
        self.spacings.append(spacings[:: len(spacings) // _MAX_SPACINGS_PER_BLOCK + 1].copy())
        self.last_time = time[-1:].copy()

    def plan_buckets(self, point_budget: int) -> None:
        self.bucket_edges = build_bucket_edges(self.sample_count, self.case_indices, point_budget)
        self.max_spacing = compute_max_spacing(np.concatenate([self.last_time[:0], *self.spacings]))

    def add_samples(self, samples: Samples) -> None:
        time, value = self._select_plotted(samples)
        index = self.next_index + np.arange(len(time))
        self.next_index += len(time)
        kept = find_bucket_extremes(np.searchsorted(self.bucket_edges, index, "right"), value)
        self.parts.append((time[kept], index[kept], value[kept]))
        self.segments.append(find_segments(time, self.max_spacing))

    def build_excerpt(self) -> ChannelExcerpt:
        time, index, value = (np.concatenate(column) for column in zip(*self.parts, strict=True))
        kept = find_bucket_extremes(np.searchsorted(self.bucket_edges, index, "right"), value)
        # A recorder dump arrives after later samples, so `index` is not always in time order.
        by_time = kept[np.argsort(time[kept], kind="stable")]
        segments = merge_intervals(concatenate_intervals(self.segments), self.max_spacing)
        segment = np.searchsorted(segments[:, 1], time[by_time])
        points = PlotPoints(time[by_time], index[kept], segment)
        return ChannelExcerpt(points, value[by_time], list(self.category_codes), self.unit)

    def _select_plotted(self, samples: Samples) -> tuple[Ints, Floats]:
        """Return the usable samples in time order, with a code for each category."""
        samples = samples[samples.flags & (INVALID | STALE) == 0].sort_by_time()
        value = samples.value.astype(float)
        category = samples.get_category_codes()
        has_category = category != NO_CATEGORY
        # An axis is either categorical or numeric; the majority in the first block decides.
        if self.is_categorical is None and len(samples):
            self.is_categorical = bool(has_category.mean() > 0.5)
        if self.is_categorical:
            codes = self.category_codes
            indices, inverse = np.unique(category[has_category], return_inverse=True)
            mapped = [codes.setdefault(samples.categories[index], len(codes)) for index in indices]
            value[has_category] = np.array(mapped)[inverse]
        is_plotted = np.isfinite(value) & (has_category == bool(self.is_categorical))
        return samples.time[is_plotted], value[is_plotted]


def read_excerpts(job: ExcerptJob, on_progress: ProgressCallback) -> dict[str, ChannelExcerpt]:
    builders = {
        name: _ExcerptBuilder(cases, np.zeros_like(cases))
        for name, cases in job.cases_by_channel.items()
    }
    for name, samples in _read_channels(job, lambda fraction: on_progress(fraction / 2)):
        builders[name].count_samples(samples, samples.units.get(name))
    # The channels that need least go first, so that what they leave is divided among the others.
    remaining_budget = job.point_budget
    remaining_weight = sum(1 + len(builder.cases) for builder in builders.values())
    for builder in sorted(builders.values(), key=lambda b: b.sample_count / (1 + len(b.cases))):
        weight = 1 + len(builder.cases)
        budget = min(remaining_budget * weight // remaining_weight, builder.sample_count)
        builder.plan_buckets(budget)
        remaining_budget, remaining_weight = remaining_budget - budget, remaining_weight - weight
    for name, samples in _read_channels(job, lambda fraction: on_progress(0.5 + fraction / 2)):
        builders[name].add_samples(samples)
    return {name: builder.build_excerpt() for name, builder in builders.items() if builder.parts}


def _read_channels(job: ExcerptJob, on_progress: ProgressCallback) -> Iterator[tuple[str, Samples]]:
    read_count, sample_count = 0, max(job.archive.get_sample_count(job.source), 1)
    for block in job.archive.read_blocks(job.source):
        order = np.argsort(block.channel, kind="stable")
        counts = np.bincount(block.channel, minlength=len(block.names))
        for name, rows in zip(block.names, np.split(order, np.cumsum(counts)), strict=False):
            if len(rows) and name in job.cases_by_channel:
                yield name, block[rows]
        read_count += len(block)
        on_progress(min(read_count / sample_count, 1.0))
