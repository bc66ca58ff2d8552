"""Operator actions on a source. Each is a Struct, so that it can be journalled."""

from typing import Literal

import msgspec

from midwatch.engine.times import Timestamp


class AuditedAction(msgspec.Struct, frozen=True, kw_only=True, tag_field="action"):
    who: str
    why: str = ""
    at: Timestamp  # Wall-clock time of the action.


class Acknowledge(AuditedAction, frozen=True, kw_only=True, tag="acknowledge"):
    episode_id: str


class Shelve(AuditedAction, frozen=True, kw_only=True, tag="shelve"):
    """Flag episodes as shelved from wall-clock time `start` to `until`.

    With `episode_id`, the shelf covers that episode until it escalates. Without it, the shelf
    covers every episode whose channels all match a pattern in `channels`.
    """

    shelf_id: str
    start: Timestamp
    until: Timestamp
    episode_id: str | None = None
    channels: tuple[str, ...] = ("*",)


class Unshelve(AuditedAction, frozen=True, kw_only=True, tag="unshelve"):
    shelf_id: str


class Mark(AuditedAction, frozen=True, kw_only=True, tag="mark"):
    """Label the pattern of a learned episode as nominal, or as a known anomaly."""

    episode_id: str
    verdict: Literal["nominal", "anomaly"]
    name: str = ""


class Unmark(AuditedAction, frozen=True, kw_only=True, tag="unmark"):
    episode_id: str


class AcknowledgeAdvisory(AuditedAction, frozen=True, kw_only=True, tag="acknowledge_advisory"):
    advisory_id: str


class AcceptAdvisory(AuditedAction, frozen=True, kw_only=True, tag="accept_advisory"):
    """Close the advisory, and make the present state of its channels their baseline."""

    advisory_id: str


EpisodeAction = Acknowledge | Shelve | Unshelve | Mark | Unmark
AdvisoryAction = AcknowledgeAdvisory | AcceptAdvisory
Action = EpisodeAction | AdvisoryAction
