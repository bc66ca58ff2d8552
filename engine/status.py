"""The status of a source. The field names are those of the HTTP API."""

from typing import Literal

import msgspec

from midwatch.engine.actions import Mark, Shelve
from midwatch.engine.times import Interval, Timestamp

Coverage = Literal["watched", "warming_up", "stale", "input", "excluded"]


class ChannelStatus(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    coverage: Coverage
    watched_by: list[str]  # Detector names, and `stated-limits`.
    time: Timestamp | None
    value: float | None
    text: str | None
    unit: str | None
    subsystem: str | None = None
    description: str | None = None
    warmup_left: Interval | None = None  # An estimate, in telemetry time, while it is warming up.


class DetectorStatus(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    score: float | None  # The score of the newest row.
    threshold: float


class SourceStatus(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    time: Timestamp | None  # The source clock: the newest live timestamp.
    heard_at: Timestamp | None  # Wall-clock time of the last accepted sample.
    step: Interval | None
    model: str | None
    model_data_end: Timestamp | None
    pinned: bool
    next_fit: Timestamp | None
    fit_problem: str | None  # Why the newest fit failed or was rejected.
    backlog: int  # Samples waiting for a model.
    detectors: list[DetectorStatus]
    budget: float  # False alarms allowed per 30 days.
    episodes_this_month: int  # Learned episodes in the last 30 days, excluding marked anomalies.
    coverage: dict[Coverage, int]
    limit_checked: dict[Coverage, int]  # How many of `coverage` have configured limits that apply.
    warmup_left: Interval | None  # The longest of its channels'.
    over_cap: list[str]  # The first channel names that `caps.channels` rejected.
    channels: list[ChannelStatus]  # Empty unless requested.
    shelves: list[Shelve]
    marks: list[Mark]
    open_advisories: int = 0
    acknowledged_advisories: int = 0  # Of the open ones.
