"""The records that the daemon reports. Their field names are part of the HTTP API."""

from typing import Literal

import msgspec
from msgspec import UNSET, UnsetType

from midwatch.engine.models.bundle import Manifest
from midwatch.engine.status import SourceStatus
from midwatch.engine.times import Timestamp

ProblemKind = Literal[
    "broker",
    "stuck",
    "disk",
    "engine",
    "overload",
    "trainer",
    "state",
    "bridge",
    "settings",
    "delivery",
    "intake",
    "coverage",
]
# These kinds stop telemetry from being checked, now or soon. With the others, alarms continue.
FAILING_KINDS: tuple[ProblemKind, ...] = ("broker", "stuck", "disk", "engine")
COMPILATION_PROBLEM = (
    "compiling for this machine, which takes about a minute after an installation or upgrade; "
    "limits are checked meanwhile, and learned scoring then catches up"
)


class Problem(msgspec.Struct, frozen=True):
    kind: ProblemKind
    text: str
    since: Timestamp


class Health(msgspec.Struct, frozen=True):
    ok: bool  # False if the kind of any problem is in FAILING_KINDS.
    problems: list[Problem]


class DaemonStatus(msgspec.Struct, frozen=True, kw_only=True):
    version: str
    client_id: str
    started_at: Timestamp
    now: Timestamp
    health: Health
    connected: bool
    behind: float  # Seconds for which the broker has had a backlog.
    training: str | None  # The source whose model is being fitted.
    outbox: dict[str, int]  # Undelivered message count, by receiver.
    journal_bytes: int  # Size of the entries that no checkpoint covers yet.
    history_bytes: int
    history_cap: int
    disk_free: int
    sources: list[SourceStatus]
    sources_over_cap: list[str]  # The most recent sources rejected by caps.sources.


class RejectRecord(msgspec.Struct, frozen=True, kw_only=True):
    at: Timestamp
    reason: str
    topic: str
    detail: str
    payload: str  # A prefix of the payload, with invalid UTF-8 escaped.


class AuditDetails(msgspec.Struct, frozen=True, kw_only=True):
    """An action's parameters. Those that it does not have are UNSET, and omitted from JSON."""

    shelf_id: str | UnsetType = UNSET
    start: Timestamp | UnsetType = UNSET
    until: Timestamp | UnsetType = UNSET
    episode_id: str | UnsetType | None = UNSET
    channels: tuple[str, ...] | UnsetType = UNSET
    advisory_id: str | UnsetType = UNSET
    verdict: str | UnsetType = UNSET
    name: str | UnsetType = UNSET
    model_id: str | UnsetType | None = UNSET
    # The episode as it was at the time of the action.
    channel: str | UnsetType | None = UNSET
    episode_channels: list[str] | UnsetType = UNSET
    subsystem: str | UnsetType | None = UNSET
    severity: str | UnsetType = UNSET
    summary: str | UnsetType = UNSET
    # What established `who`: personal_token or proxy. UNSET if the operator typed it.
    identified_by: str | UnsetType = UNSET


class AuditRecord(msgspec.Struct, frozen=True, kw_only=True):
    at: Timestamp
    source: str
    action: str  # The tag of an `Action`, or pin or unpin.
    who: str
    why: str
    details: AuditDetails


class ModelRecord(msgspec.Struct, frozen=True, kw_only=True):
    source: str
    model_id: str
    stored_at: Timestamp
    size: int
    current: bool
    pinned: bool
    manifest: Manifest
