"""Shelves, which cover one episode or a planned window of channels, and the list of marks."""

import secrets
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Annotated

import msgspec
from flask import Blueprint, Response
from werkzeug.exceptions import NotFound

from midwatch.daemon.web.routes.common import (
    MAX_PAGE_SIZE,
    ActionRequest,
    BulkRequest,
    ShortText,
    get_latest_message,
    get_proxy,
    parse_body,
    submit_action,
    submit_bulk_action,
)
from midwatch.daemon.web.routes.query import parse_page, parse_time_field
from midwatch.daemon.web.serialization import make_json_response, to_document
from midwatch.engine.actions import Mark, Shelve, Unshelve
from midwatch.engine.errors import InputError
from midwatch.engine.message import EpisodeMessage
from midwatch.engine.settings.patterns import matches_pattern
from midwatch.engine.times import DAY, format_time, parse_duration

blueprint = Blueprint("shelves", __name__)

# These bound the effect of a mistyped duration or year.
MAX_SHELF_DURATION = 90 * DAY
MAX_START_DELAY = 730 * DAY
ChannelPattern = Annotated[str, msgspec.Meta(max_length=1000)]
ChannelPatterns = Annotated[tuple[ChannelPattern, ...], msgspec.Meta(min_length=1, max_length=100)]


class ShelveRequest(ActionRequest, kw_only=True):
    duration: ShortText


class EpisodeShelveRequest(ShelveRequest, kw_only=True):
    notification: int | None = None  # The notification number that the operator saw.


class BulkShelveRequest(BulkRequest, kw_only=True):
    duration: ShortText


class WindowRequest(ShelveRequest, kw_only=True):
    source: str
    channels: ChannelPatterns = ("*",)
    start: ShortText | None = None


@blueprint.get("/shelves")
def list_shelves() -> Response:
    sources = get_proxy().get_status().sources
    shelves = [(source.name, shelf) for source in sources for shelf in source.shelves]
    shelves.sort(key=lambda entry: (entry[1].episode_id is not None, -entry[1].at))
    return _make_page_response("shelves", shelves)


@blueprint.get("/marks")
def list_marks() -> Response:
    sources = get_proxy().get_status().sources
    marks = [(source.name, mark) for source in sources for mark in source.marks]
    return _make_page_response("marks", sorted(marks, key=lambda entry: -entry[1].at))


@blueprint.post("/episodes/<episode_id>/shelve")
def shelve_episode(episode_id: str) -> Response:
    body = parse_body(EpisodeShelveRequest)
    shelf = _build_shelf(body, time.time_ns(), episode_id=episode_id)
    return submit_action(get_latest_message(episode_id).source, shelf, body.notification)


@blueprint.post("/episodes/shelve", endpoint="bulk_shelve")
def shelve_episodes() -> Response:
    body = parse_body(BulkShelveRequest)
    shelf = _build_shelf(body, time.time_ns())
    return submit_bulk_action(
        body,
        lambda episode: [
            msgspec.structs.replace(
                shelf, shelf_id=_generate_shelf_id(), episode_id=episode.episode_id
            )
        ],
    )


@blueprint.post("/episodes/unshelve", endpoint="bulk_unshelve")
def unshelve_episodes() -> Response:
    body = parse_body(BulkRequest)
    audit_fields = body.make_audit_fields()
    actions: dict[str | None, list[Unshelve]] = defaultdict(list)
    for source in get_proxy().get_status().sources:
        for shelf in source.shelves:
            actions[shelf.episode_id].append(Unshelve(shelf_id=shelf.shelf_id, **audit_fields))

    def get_actions(episode: EpisodeMessage) -> list[Unshelve]:
        if episode.episode_id not in actions:
            raise InputError("the episode has no shelf of its own")
        return actions[episode.episode_id]

    return submit_bulk_action(body, get_actions)


@blueprint.post("/shelves")
def create_window() -> Response:
    body = parse_body(WindowRequest)
    start = time.time_ns() if body.start is None else parse_time_field("start", body.start)
    shelf = _build_shelf(body, start, channels=body.channels)
    names = [channel.name for channel in get_proxy().get_source_status(body.source).channels]
    for pattern in body.channels:
        if pattern != "*" and not any(matches_pattern(name, pattern) for name in names):
            raise InputError(f"no channel of {body.source!r} matches {pattern!r}")
    return submit_action(body.source, shelf)


@blueprint.post("/episodes/<target_id>/unshelve")
@blueprint.post("/shelves/<target_id>/remove")
def remove_shelves(target_id: str) -> Response:
    """Remove the shelves whose `shelf_id` or `episode_id` is `target_id`."""
    audit_fields = parse_body(ActionRequest).make_audit_fields()
    responses = [
        submit_action(
            source.name,
            Unshelve(shelf_id=shelf.shelf_id, **audit_fields),
            episode_id=shelf.episode_id,
        )
        for source in get_proxy().get_status().sources
        for shelf in source.shelves
        if target_id in (shelf.shelf_id, shelf.episode_id)
    ]
    if not responses:
        raise NotFound(f"{target_id!r} is neither a shelf nor an episode with its own shelf")
    return responses[-1]


def _make_page_response(key: str, entries: Sequence[tuple[str, Shelve | Mark]]) -> Response:
    """Respond with a page of (source, action), each with its episode's channel and summary."""
    page = entries[parse_page("limit", 200, MAX_PAGE_SIZE)]
    episode_ids = {action.episode_id for _, action in page if action.episode_id}
    subjects = {
        episode_id: {"channel": episode.channel, "summary": episode.summary}
        for episode_id, episode in get_proxy().events.find_episodes(episode_ids).items()
    }
    documents = [
        {**to_document(action), "source": source, **subjects.get(action.episode_id or "", {})}
        for source, action in page
    ]
    return make_json_response({"count": len(entries), key: documents})


def _generate_shelf_id() -> str:
    return f"shelf-{secrets.token_hex(8)}"


def _build_shelf(
    body: ShelveRequest | BulkShelveRequest,
    start: int,
    *,
    episode_id: str | None = None,
    channels: tuple[str, ...] = ("*",),
) -> Shelve:
    try:
        duration = parse_duration(body.duration)
    except ValueError as error:
        raise InputError(str(error)) from None
    if not 0 < duration <= MAX_SHELF_DURATION:
        raise InputError(
            f"duration must be longer than zero and at most {MAX_SHELF_DURATION // DAY} days"
        )
    audit_fields = body.make_audit_fields()
    now = audit_fields["at"]
    if start > now + MAX_START_DELAY:
        raise InputError(f"start must be at most {MAX_START_DELAY // DAY} days ahead")
    if start + duration <= now:
        raise InputError(f"that window is already over: it is now {format_time(now)[:16]} UTC")
    return Shelve(
        shelf_id=_generate_shelf_id(),
        start=start,
        until=start + duration,
        episode_id=episode_id,
        channels=channels,
        **audit_fields,
    )
