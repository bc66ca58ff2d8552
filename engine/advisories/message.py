"""The advisory message, as `advisory.schema.json` describes it."""

from typing import Literal

import msgspec

from midwatch.engine.message import SCHEMA_VERSION, EpisodeState
from midwatch.engine.times import Timestamp

AdvisoryKind = Literal["level", "amplitude", "noise", "duty_cycle", "counter_rate"]
AdvisoryCloseReason = Literal["recovered", "new_level", "accepted", "no_data"]


class AdvisoryMessage(msgspec.Struct, frozen=True, kw_only=True):
    """A snapshot of an advisory. Times are RFC 3339. The values are those of `channel`."""

    schema: int = SCHEMA_VERSION
    advisory_id: str
    message_id: str
    source: str
    state: EpisodeState
    close_reason: AdvisoryCloseReason | None
    start: str  # The estimated onset.
    detected_at: str
    updated_at: str
    channel: str
    channels: list[str]
    subsystem: str | None
    kind: AdvisoryKind
    reference: Literal["history", "relation", "fleet"]
    compared_with: list[str]  # The related channels, or the other sources.
    summary: str
    value: float
    expected: float
    unit: str | None
    rate_per_day: float
    rate_uncertainty: float
    limit: float | None
    limit_reached_at: str | None
    limit_reached_earliest: str | None
    limit_reached_latest: str | None  # Also null if the limit may never be reached.
    notification: int  # Incremented whenever the advisory is materially worse.
    acknowledged: bool


class AdvisorySeries(msgspec.Struct, frozen=True):
    """The daily statistic of an advisory's leading channel, and its baseline."""

    time: list[Timestamp]
    value: list[float | None]
    expected: list[float | None]
