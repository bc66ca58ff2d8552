"""The types of the JSON summary. Their keys are a public format, with a version in `version`.

Keys that are not required are present if and only if the archive is labelled.
"""

from typing import Literal, NotRequired, TypedDict

from pydantic import JsonValue

from midwatch.backtest.archives.events import Category
from midwatch.engine.advisories.message import AdvisoryMessage
from midwatch.engine.message import EpisodeMessage

Verdict = Category | Literal["false"]


class Metrics(TypedDict):
    """Rates are for one source in 30 days. None means that the metric is undefined."""

    episodes: int
    episodes_per_month: float
    share_in_alarm: float
    events: NotRequired[int]
    caught: NotRequired[int]
    missed: NotRequired[int]
    false: NotRequired[int]
    false_per_month: NotRequired[float]
    false_per_catch: NotRequired[float | None]
    median_delay_seconds: NotRequired[float | None]
    precision: NotRequired[float]
    recall: NotRequired[float]
    f05: NotRequired[float]


class SweepPoint(Metrics):
    scale: float  # The factor on the row's threshold.


class RecommendedThreshold(SweepPoint):
    setting: float  # The value of `threshold.scale` that gives these metrics.


class PrecisionRecall(TypedDict):
    precision: float
    recall: float
    f05: float


class TimingMetrics(TypedDict):
    quality: float
    after_rate: float


class EsaMetrics(TypedDict):
    event_wise: PrecisionRecall
    alarming_precision: float
    channel: PrecisionRecall | None
    subsystem: PrecisionRecall | None
    timing: TimingMetrics | None
    affiliation: PrecisionRecall | None


class RareEventCounts(TypedDict):
    events: int
    caught: int


class CumulativePoint(TypedDict):
    time: str
    f05: float | None


class EvaluatedEpisode(EpisodeMessage, frozen=True, kw_only=True):
    verdict: Verdict | None  # None if the archive is not labelled.
    events: list[str]  # The ids of the events that the episode overlaps.


class VariantSummary(TypedDict):
    name: str
    settings: dict[str, JsonValue]
    cpu_seconds: float
    marks: int
    fit_problems: list[str]
    figures: Metrics
    by_source: dict[str, Metrics]
    sweep: list[SweepPoint]  # Estimates, except at a scale of 1.
    replayed_thresholds: list[SweepPoint]
    recommended_threshold: NotRequired[RecommendedThreshold]  # Absent for a row without a sweep.
    episodes: list[EvaluatedEpisode]
    rare_events: NotRequired[RareEventCounts]
    esa_adb: NotRequired[dict[str, EsaMetrics]]
    cumulative: NotRequired[list[CumulativePoint]]


class SourceSummary(TypedDict):
    name: str
    samples: int
    split: str | None
    start: str
    end: str


class EventSummary(TypedDict):
    source: str
    id: str
    category: Category
    channels: list[str]
    spans: list[list[str]]
    delay_seconds: dict[str, float | None]  # By variant name. None if the event was missed.


class Summary(TypedDict):
    version: int
    archive: str
    labelled: bool
    training: Literal["rolling", "fixed"]
    events_left_out: bool
    marks_every_seconds: float | None
    baseline: str | None
    sources: list[SourceSummary]
    rows: list[VariantSummary]
    events: list[EventSummary]
    # Under the first variant's settings. No detector affects them.
    advisories: list[AdvisoryMessage]
