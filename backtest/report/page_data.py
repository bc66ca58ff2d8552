"""Builds the data that the report's script reads: the summary, and the points of every plot."""

import base64
import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from midwatch.backtest.archives.events import TimeRange
from midwatch.backtest.episodes import get_alarm_interval
from midwatch.backtest.evaluation import VariantResult
from midwatch.backtest.metrics.ground_truth import ANY_CHANNEL
from midwatch.backtest.plan import EvaluationPlan
from midwatch.backtest.plot_buckets import CONTEXT_SAMPLES, PlotPoints
from midwatch.backtest.pool import WorkerPool
from midwatch.backtest.report.excerpts import ChannelExcerpt, ExcerptJob, read_excerpts
from midwatch.backtest.report.relevance import rank_channels
from midwatch.backtest.summary_schema import Summary, VariantSummary
from midwatch.detectors.protocol import Floats

# A point takes 2 to 8 bytes of the file. An archive with fewer samples is included entirely.
_TELEMETRY_POINTS_PER_REPORT = 1_500_000
# Of a source with more channels, those that no case needs are left out.
_MAX_CHANNELS_FOR_ALL = 200
_MANTISSA_BITS = 32  # Nine significant digits. The page shows seven.
_MILLISECOND = 1_000_000
_EPISODE_FIELDS = (
    *("episode_id", "source", "start", "detected_at", "end"),
    *("channels", "severity", "summary", "verdict"),
)


def build_page_data(
    plan: EvaluationPlan, results: Sequence[VariantResult], summary: Summary, pool: WorkerPool
) -> dict[str, object]:
    sizes = [source.sample_count for source in plan.sources]
    jobs = [
        _build_excerpt_job(plan, results, index, _TELEMETRY_POINTS_PER_REPORT * size // sum(sizes))
        for index, size in enumerate(sizes)
    ]
    all_excerpts = pool.map_jobs(read_excerpts, jobs, sizes)
    rankings = [
        rank_channels(
            [name for name in event.channels if name in excerpts] or excerpts,
            excerpts,
            event.time_range,
        )
        for source, excerpts in zip(plan.sources, all_excerpts, strict=True)
        for event in source.truth.events
    ]
    return {
        "labelled": summary["labelled"],
        "baseline": summary["baseline"],
        "rows": list(map(_encode_variant, summary["rows"], results, strict=True)),
        "events": [
            {**event, "ranked_channels": ranking}
            for event, ranking in zip(summary["events"], rankings, strict=True)
        ],
        "sources": [
            {
                **source_summary,
                "margin": CONTEXT_SAMPLES * source.mean_step / _MILLISECOND,
                "channels": _encode_channels(excerpts),
            }
            for source_summary, source, excerpts in zip(
                summary["sources"], plan.sources, all_excerpts, strict=True
            )
        ],
    }


def _build_excerpt_job(
    plan: EvaluationPlan, results: Sequence[VariantResult], source_index: int, point_budget: int
) -> ExcerptJob:
    source = plan.sources[source_index]
    names = plan.archive.get_channels(source.name)
    known_names = set(names) - {ANY_CHANNEL}
    cases: dict[str, set[TimeRange]] = defaultdict(set)
    for event in source.truth.events:
        for name in event.channels.keys() & known_names or names:
            cases[name].add(event.time_range)
    for result in results:
        for episode in result.sources[source_index].replay.episodes:
            for name in episode.channels:
                cases[name].add(get_alarm_interval(episode))
    cases_by_channel = {
        name: np.array(sorted(cases[name]), np.int64).reshape(-1, 2)
        for name in names
        if name in cases or len(names) <= _MAX_CHANNELS_FOR_ALL
    }
    return ExcerptJob(plan.archive, source.name, cases_by_channel, point_budget)


def _encode_variant(summary: VariantSummary, result: VariantResult) -> dict[str, object]:
    return {
        **summary,
        "episodes": [
            {name: getattr(episode, name) for name in _EPISODE_FIELDS}
            for episode in summary["episodes"]
        ],
        "by_source": None,
        "settings": None,
        "curves": [
            [
                {"detector": name, **_pack_series(curve.points, curve.score, curve.threshold)}
                for name, curve in source.curves.items()
            ]
            for source in result.sources
        ],
    }


def _encode_channels(excerpts: Mapping[str, ChannelExcerpt]) -> list[dict[str, object]]:
    return [
        {
            "name": name,
            "unit": excerpt.unit,
            "categories": excerpt.categories,
            **_pack_series(excerpt.points, excerpt.value),
        }
        for name, excerpt in excerpts.items()
    ]


def _pack_series(points: PlotPoints, *columns: Floats) -> dict[str, object]:
    """Compress, as float64, the deltas of `points` (times in milliseconds) and then `columns`."""
    counters = (points.time // _MILLISECOND, points.sample_index, points.segment)
    parts = [np.diff(counter, prepend=0) for counter in counters]
    table = np.array([*parts, *map(_round_mantissa, columns)], "<f8")
    return {"count": len(points.time), "packed": base64.b64encode(zlib.compress(table)).decode()}


def _round_mantissa(values: Floats) -> Floats:
    """Zero the low bits, which do not compress. Integers, such as counters, stay exact."""
    mantissa, exponent = np.frexp(values)
    rounded = np.ldexp(np.round(np.ldexp(mantissa, _MANTISSA_BITS)), exponent - _MANTISSA_BITS)
    return np.where(values == np.floor(values), values, rounded)
