"""Channels' history, downsampled for display, with their gaps and configured limits."""

from collections.abc import Iterator, Sequence

import msgspec
import numpy as np

from midwatch.daemon.web.service_proxy import ServiceProxy
from midwatch.detectors.protocol import Floats, Ints
from midwatch.engine.message import Severity
from midwatch.engine.settings.channel_schema import ChannelSettings, CheckSettings, Range
from midwatch.engine.status import SourceStatus
from midwatch.engine.telemetry.downsampling import find_bucket_extremes
from midwatch.engine.telemetry.samples import INVALID, NO_CATEGORY, STALE, Samples
from midwatch.engine.times import FOREVER, NEVER, SECOND

BUCKET_COUNT = 600  # Each bucket contributes its minimum and its maximum.
MILLISECOND = SECOND // 1000
_MIN_GAP_RATIO = 10  # A spacing of more than this many typical ones is a loss of signal.
_MAX_SPACINGS_PER_BLOCK = 1000  # From which the typical spacing is estimated.


class LimitRange(msgspec.Struct):
    low: float | None
    high: float | None
    severity: Severity
    condition: str | None  # When it applies. None for the limits that apply otherwise.


class ChannelSeries(msgspec.Struct):
    name: str
    categories: list[tuple[float, str]] = msgspec.field(name="words")  # Value and its text.
    time: list[float]  # Unix milliseconds.
    value: list[float]
    unit: str | None
    description: str | None
    on_change: bool
    limits: list[LimitRange]
    sample_count: int
    unusable_count: int  # Samples that are not plotted: invalid, stale, infinite or NaN.


class Downsampler:
    """Keeps each time bucket's extremes, so that a long range needs little memory."""

    def __init__(self, start: int, end: int) -> None:
        self._start, self._bucket_duration = start, (end - start) // BUCKET_COUNT + 1
        self._first_times = np.full(BUCKET_COUNT, FOREVER)
        self._last_times = np.full(BUCKET_COUNT, NEVER)
        self._spacings: list[Ints] = []
        self._blocks: list[tuple[Ints, Floats]] = []

    def add_block(self, timestamps: Ints, values: Floats, *other_columns: Floats) -> Ints:
        """Add finite `values` later than those before, and return the indices that are kept."""
        buckets = self._get_buckets(timestamps)
        spacing = np.diff(np.append(self._last_times.max(), timestamps))
        spacing = spacing[0 if self._blocks else 1 :]
        self._spacings.append(spacing[:: len(spacing) // _MAX_SPACINGS_PER_BLOCK + 1])
        np.minimum.at(self._first_times, buckets, timestamps)
        np.maximum.at(self._last_times, buckets, timestamps)
        rows = find_bucket_extremes(buckets, values)
        if len(rows):
            table = np.array([column[rows] for column in (values, *other_columns)])
            self._blocks.append((timestamps[rows], table))
        return rows

    def build_columns(self, column_count: int, *, has_gaps: bool = True) -> list[list[float]]:
        """Return the times in milliseconds and then each column, with a NaN at each gap.

        The NaN is encoded as null, and the page draws no line across it.
        """
        if not self._blocks:
            return [[] for _ in range(column_count + 1)]
        timestamps = np.concatenate([block[0] for block in self._blocks])
        table = np.concatenate([block[1] for block in self._blocks], axis=1)
        rows = find_bucket_extremes(self._get_buckets(timestamps), table[0])
        timestamps, table = timestamps[rows], table[:, rows]
        gaps = self._find_gaps(timestamps) if has_gaps else rows[:0]
        milliseconds = np.insert(timestamps, gaps, timestamps[gaps - 1]) / MILLISECOND
        return [milliseconds.tolist(), *np.insert(table, gaps, np.nan, axis=1).tolist()]

    def _get_buckets(self, timestamps: Ints) -> Ints:
        return (timestamps - self._start) // self._bucket_duration

    def _find_gaps(self, timestamps: Ints) -> Ints:
        """Return the indices that follow a gap in the samples, not just in the kept ones."""
        spacings = np.concatenate(self._spacings)
        spacings = spacings[spacings > 0]
        typical_spacing = np.percentile(spacings, 75, method="lower") if len(spacings) else 0
        buckets = self._get_buckets(timestamps)
        distance = self._first_times[buckets[1:]] - self._last_times[buckets[:-1]]
        return np.flatnonzero(distance > _MIN_GAP_RATIO * float(typical_spacing)) + 1


class _SeriesBuilder:
    def __init__(self, start: int, end: int) -> None:
        self._downsampler = Downsampler(start, end)
        self._categories: dict[float, str] = {}
        self._sample_count = self._usable_count = 0

    def add_samples(self, samples: Samples) -> None:
        self._sample_count += len(samples)
        samples = samples[np.isfinite(samples.value) & (samples.flags & (INVALID | STALE) == 0)]
        self._usable_count += len(samples)
        samples = samples[self._downsampler.add_block(samples.time, samples.value)]
        if samples.category is not None:
            pairs = zip(samples.value.tolist(), samples.category.tolist(), strict=True)
            self._categories |= {
                value: samples.categories[code] for value, code in pairs if code != NO_CATEGORY
            }

    def build_series(self, name: str, unit: str | None, settings: ChannelSettings) -> ChannelSeries:
        time, value = self._downsampler.build_columns(1, has_gaps=not settings.on_change)
        enumerated = {
            float(code): settings.enumeration.get(int(code), f"{code:g}")
            for code in value
            if settings.enumeration and code.is_integer()
        }
        return ChannelSeries(
            name=name,
            categories=sorted((enumerated | self._categories).items()),
            time=time,
            value=value,
            unit=unit,
            description=settings.description,
            on_change=bool(settings.on_change),
            limits=list(_list_limits(settings)),
            sample_count=self._sample_count,
            unusable_count=self._sample_count - self._usable_count,
        )


def read_channel_series(
    proxy: ServiceProxy, source: SourceStatus, names: Sequence[str], start: int, end: int
) -> list[ChannelSeries]:
    """Return the series of `names` from `start` to `end`, inclusive."""
    builders = {name: _SeriesBuilder(start, end) for name in names}
    for block in proxy.read_history(source.name, names, start, end + 1) if names else ():
        for name in builders.keys() & block.names:
            builders[name].add_samples(block[block.channel == block.names.index(name)])
    units = {channel.name: channel.unit for channel in source.channels if channel.name in builders}
    resolve_settings = proxy.build_channel_resolver(source.name)
    return [
        builder.build_series(name, units.get(name), resolve_settings(name))
        for name, builder in builders.items()
    ]


def _list_limits(settings: ChannelSettings) -> Iterator[LimitRange]:
    checks: list[tuple[CheckSettings, list[str]]] = [(settings, [])]
    for context in settings.contexts:
        terms = [f"{term.channel} {term.operator} {term.value}" for term in context.when]
        checks.append((context, terms))
    for check, terms in checks:
        for level in check.get_levels():
            ranges: list[tuple[Range, list[str]]] = [(level, terms)]
            for mode, mode_range in level.modes.items():
                ranges.append((mode_range, [*terms, f"{level.mode_channel} == {mode}"]))
            for bounds, conditions in ranges:
                if bounds.has_bounds:
                    condition = " and ".join(conditions) or None
                    yield LimitRange(bounds.low, bounds.high, level.severity, condition)
