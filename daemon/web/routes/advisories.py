"""Listing, acknowledging and accepting advisories."""

from operator import attrgetter

from flask import Blueprint, Response, request

from midwatch.daemon.handover.advisories import rank_advisory
from midwatch.daemon.handover.plot import find_value_range
from midwatch.daemon.web.routes.common import (
    MAX_LIST_LENGTH,
    ActionRequest,
    get_proxy,
    parse_body,
    parse_integer_parameter,
)
from midwatch.daemon.web.serialization import make_json_response, to_document
from midwatch.engine.actions import AcceptAdvisory, AcknowledgeAdvisory, AdvisoryAction

blueprint = Blueprint("advisories", __name__, url_prefix="/advisories")


class AdvisoryRequest(ActionRequest, kw_only=True):
    notification: int | None = None  # The notification number that the operator saw.


@blueprint.get("")
def list_advisories() -> Response:
    recent_limit = parse_integer_parameter("recent", 50, 0, MAX_LIST_LENGTH)
    messages = get_proxy().get_advisories(request.args.get("source"))
    messages.sort(key=rank_advisory)
    closed = [message for message in messages if message.state == "closed"]
    closed.sort(key=attrgetter("updated_at"), reverse=True)
    open_messages = [message for message in messages if message.state != "closed"]
    return make_json_response({"open": open_messages, "recent": closed[:recent_limit]})


@blueprint.get("/<advisory_id>")
def get_advisory(advisory_id: str) -> Response:
    message, series = get_proxy().get_advisory(advisory_id)
    value_range = find_value_range(series.value, series.expected)
    document = to_document(series) | {"value_range": value_range}
    return make_json_response({"advisory": message, "series": document})


@blueprint.post("/<advisory_id>/acknowledge")
def acknowledge_advisory(advisory_id: str) -> Response:
    return _submit_action(AcknowledgeAdvisory, advisory_id)


@blueprint.post("/<advisory_id>/accept")
def accept_advisory(advisory_id: str) -> Response:
    return _submit_action(AcceptAdvisory, advisory_id)


def _submit_action(action_type: type[AdvisoryAction], advisory_id: str) -> Response:
    body = parse_body(AdvisoryRequest)
    action = action_type(advisory_id=advisory_id, **body.make_audit_fields())
    source = get_proxy().apply_advisory_action(action, body.notification)
    return make_json_response(to_document(action) | {"source": source})
