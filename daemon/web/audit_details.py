"""The audit record of an action, which names its episode and how its operator was identified."""

from msgspec import UNSET, UnsetType

from midwatch.daemon.runtime.status import AuditDetails, AuditRecord
from midwatch.daemon.store.event_log import add_episode_details
from midwatch.daemon.web.access import get_current_user
from midwatch.engine.actions import Action
from midwatch.engine.message import EpisodeMessage


def get_identification() -> str | UnsetType:
    """Return what established the current request's operator, or UNSET if the name was typed."""
    return get_current_user().identified_by or UNSET


def build_audit_record(
    source: str, action: Action, episode: EpisodeMessage | None, identified_by: str | UnsetType
) -> AuditRecord:
    parameters = {
        name: getattr(action, name)
        for name in action.__struct_fields__
        if name in AuditDetails.__struct_fields__
    }
    details = AuditDetails(**parameters, identified_by=identified_by)
    return AuditRecord(
        at=action.at,
        source=source,
        action=str(action.__struct_config__.tag),
        who=action.who,
        why=action.why,
        details=add_episode_details(details, episode) if episode else details,
    )
