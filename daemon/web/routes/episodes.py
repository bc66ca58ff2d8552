"""Listing, charting, acknowledging and marking episodes. `shelves` has the routes for shelving."""

from typing import Literal

import msgspec
from flask import Blueprint, Response

from midwatch.daemon.mqtt.active_lists import rank_by_urgency
from midwatch.daemon.web.chart import build_chart
from midwatch.daemon.web.csv_export import make_csv_response
from midwatch.daemon.web.routes.audit import flatten_audit_record
from midwatch.daemon.web.routes.common import (
    MAX_LIST_LENGTH,
    MAX_PAGE_SIZE,
    ActionRequest,
    BulkRequest,
    ShortText,
    get_episode_messages,
    get_latest_message,
    get_proxy,
    parse_body,
    parse_integer_parameter,
    submit_action,
    submit_bulk_action,
)
from midwatch.daemon.web.routes.query import (
    parse_boolean,
    parse_page,
    parse_search_filter,
    parse_time_range,
)
from midwatch.daemon.web.search import get_time_key
from midwatch.daemon.web.serialization import make_json_response, to_document
from midwatch.engine.actions import Acknowledge, Mark, Unmark
from midwatch.engine.message import SEVERITIES

blueprint = Blueprint("episodes", __name__)

_CSV_COLUMNS = (
    *("detected_at", "source", "subsystem", "channel", "severity", "summary", "start", "end"),
    *("state", "close_reason", "in_alarm", "acknowledged", "shelved", "playback", "value", "text"),
    *("unit", "expected_low", "expected_high", "change", "detector", "channels", "known_as"),
    *("occurrence_count", "episode_id", "incident_id"),
)


class AcknowledgeRequest(ActionRequest, kw_only=True):
    notification: int | None = None  # The notification number that the operator saw.


class MarkRequest(ActionRequest, kw_only=True):
    verdict: Literal["nominal", "anomaly"]
    name: ShortText = ""


@blueprint.get("/episodes")
def list_episodes() -> Response:
    proxy, search = get_proxy(), parse_search_filter()
    active_page = parse_page("limit", MAX_LIST_LENGTH, MAX_LIST_LENGTH)
    recent_page = parse_page("recent", 50, MAX_PAGE_SIZE)
    all_active = proxy.get_active_episodes()
    active = list(filter(search.matches_episode, all_active))
    active.sort(key=lambda episode: get_time_key(episode.detected_at), reverse=True)
    active.sort(key=rank_by_urgency)
    unanswered = [episode.severity for episode in active if episode.is_unanswered]
    recent, recent_count = [], None
    if recent_page.stop > recent_page.start:
        recent = proxy.search_episodes(search, all_active)
        if not parse_boolean("include_active", False):
            active_ids = {episode.episode_id for episode in active}
            recent = [episode for episode in recent if episode.episode_id not in active_ids]
        recent_count = len(recent)
    return make_json_response(
        {
            "unanswered": {severity: unanswered.count(severity) for severity in SEVERITIES},
            "active_count": len(active),
            "active": active[active_page],
            "recent_count": recent_count,
            "recent": recent[recent_page],
        }
    )


@blueprint.get("/episodes.csv")
def export_episodes() -> Response:
    documents = map(msgspec.structs.asdict, get_proxy().search_episodes(parse_search_filter()))
    return make_csv_response("midwatch-episodes.csv", _CSV_COLUMNS, documents)


@blueprint.get("/episodes/<episode_id>")
def get_episode(episode_id: str) -> Response:
    messages = get_episode_messages(episode_id)
    records = get_proxy().events.read_audit_records(episode_id=episode_id)
    actions = [flatten_audit_record(record) for record in records]
    source, document = messages[-1].source, {"episode": messages[-1], "messages": messages}
    responses = get_proxy().get_shelves_and_marks(source, episode_id)
    return make_json_response(
        document | {"actions": actions, "responses": [to_document(item) for item in responses]}
    )


@blueprint.get("/episodes/<episode_id>/chart")
def get_chart(episode_id: str) -> Response:
    episode = get_latest_message(episode_id)
    zoom = parse_integer_parameter("zoom", 0, -4, 4)
    return make_json_response(build_chart(get_proxy(), episode, zoom, *parse_time_range()))


@blueprint.post("/episodes/<episode_id>/acknowledge")
def acknowledge_episode(episode_id: str) -> Response:
    body, episode = parse_body(AcknowledgeRequest), get_latest_message(episode_id)
    action = Acknowledge(episode_id=episode_id, **body.make_audit_fields())
    return submit_action(episode.source, action, body.notification)


@blueprint.post("/episodes/acknowledge", endpoint="bulk_acknowledge")
def acknowledge_episodes() -> Response:
    body = parse_body(BulkRequest)
    audit_fields = body.make_audit_fields()
    return submit_bulk_action(
        body, lambda episode: [Acknowledge(episode_id=episode.episode_id, **audit_fields)]
    )


@blueprint.post("/episodes/<episode_id>/mark")
def mark_episode(episode_id: str) -> Response:
    body = parse_body(MarkRequest)
    name = body.name.strip()
    action = Mark(
        episode_id=episode_id, verdict=body.verdict, name=name, **body.make_audit_fields()
    )
    return submit_action(get_latest_message(episode_id).source, action)


@blueprint.post("/episodes/<episode_id>/unmark")
def unmark_episode(episode_id: str) -> Response:
    action = Unmark(episode_id=episode_id, **parse_body(ActionRequest).make_audit_fields())
    return submit_action(get_latest_message(episode_id).source, action)
