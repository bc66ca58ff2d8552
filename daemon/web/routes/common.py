"""What the routes share: access to the daemon, request parsing and submitting actions."""

import time
from collections.abc import Callable, Iterable
from typing import Annotated, TypedDict

import msgspec
from flask import Response, current_app, request
from werkzeug.exceptions import NotFound

from midwatch.daemon.web.access import get_current_user
from midwatch.daemon.web.serialization import make_json_response, to_document
from midwatch.daemon.web.service_proxy import ServiceProxy
from midwatch.engine.actions import Action
from midwatch.engine.errors import InputError
from midwatch.engine.message import EpisodeMessage

PROXY_KEY = "midwatch.proxy"  # In `Flask.extensions`.
MAX_LIST_LENGTH = 1_000_000  # Of a list that is served from memory.
MAX_PAGE_SIZE = 10_000  # Of a list from the event log.
MAX_BODY_BYTES = 65_536
# A bulk action must end within a request's timeout, even while the daemon is loaded.
MAX_BULK_EPISODES = 20_000
MAX_BULK_BODY_BYTES = 2 << 20
ShortText = Annotated[str, msgspec.Meta(max_length=200)]


class AuditFields(TypedDict):
    who: str
    why: str
    at: int


class ActionRequest(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    """The fields that every POST body has."""

    who: ShortText = ""  # Ignored if the request identifies its operator.
    why: Annotated[str, msgspec.Meta(max_length=2000)] = ""

    def make_audit_fields(self) -> AuditFields:
        if not (who := get_current_user().name or self.who.strip()):
            raise InputError("who must not be empty: give your name")
        return AuditFields(who=who, why=self.why.strip(), at=time.time_ns())


class BulkRequest(ActionRequest, kw_only=True):
    episodes: Annotated[list[ShortText], msgspec.Meta(min_length=1, max_length=MAX_BULK_EPISODES)]
    notifications: dict[str, int] = {}  # By episode id: the number that the operator saw.


def get_proxy() -> ServiceProxy:
    proxy: ServiceProxy = current_app.extensions[PROXY_KEY]
    return proxy


def parse_body[RequestT: ActionRequest](request_type: type[RequestT]) -> RequestT:
    try:
        return msgspec.json.decode(request.get_data(), type=request_type)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InputError(f"in the request's JSON: {error}") from None


def parse_integer_parameter(name: str, default: int, min_value: int, max_value: int) -> int:
    try:
        if min_value <= (value := int(request.args.get(name, default))) <= max_value:
            return value
    except ValueError:
        pass
    raise InputError(f"{name} must be an integer from {min_value} to {max_value:,}")


def get_episode_messages(episode_id: str) -> list[EpisodeMessage]:
    """Return the episode's messages, oldest first, or raise NotFound."""
    try:
        return get_proxy().get_episode_messages(episode_id)
    except InputError as error:
        raise NotFound(str(error)) from None


def get_latest_message(episode_id: str) -> EpisodeMessage:
    return get_episode_messages(episode_id)[-1]


def submit_action(
    source: str, action: Action, notification: int | None = None, *, episode_id: str | None = None
) -> Response:
    get_proxy().apply_action(source, action, notification, episode_id=episode_id)
    return make_json_response(to_document(action) | {"source": source})


def submit_bulk_action(
    body: BulkRequest, build_actions: Callable[[EpisodeMessage], Iterable[Action]]
) -> Response:
    if unlisted_ids := body.notifications.keys() - set(body.episodes):
        raise InputError(f"notifications has {min(unlisted_ids)!r}, which is not in episodes")
    notifications = {episode_id: body.notifications.get(episode_id) for episode_id in body.episodes}
    skipped = get_proxy().apply_to_episodes(notifications, build_actions)
    for episode in skipped:
        del notifications[episode.episode_id]
    return make_json_response({"episodes": list(notifications), "skipped": skipped})
