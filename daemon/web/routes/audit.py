"""The audit log of operators' actions."""

from flask import Blueprint, Response

from midwatch.daemon.runtime.status import AuditRecord
from midwatch.daemon.web.csv_export import make_csv_response
from midwatch.daemon.web.routes.common import MAX_PAGE_SIZE, get_proxy
from midwatch.daemon.web.routes.query import parse_page, parse_search_filter
from midwatch.daemon.web.serialization import Document, make_json_response, to_document

blueprint = Blueprint("audit", __name__)

_CSV_COLUMNS = (
    *("at", "who", "identified_by", "action", "source", "subsystem", "channel", "severity"),
    *("summary", "why", "episode_id", "channels", "start", "until", "verdict", "name", "model_id"),
)


@blueprint.get("/audit")
def list_actions() -> Response:
    page, records = parse_page("limit", 200, MAX_PAGE_SIZE), _search_records()
    actions = [flatten_audit_record(record) for record in records[page]]
    return make_json_response({"count": len(records), "actions": actions})


@blueprint.get("/audit.csv")
def export_actions() -> Response:
    documents = map(flatten_audit_record, _search_records())
    return make_csv_response("midwatch-actions.csv", _CSV_COLUMNS, documents)


def flatten_audit_record(record: AuditRecord) -> Document:
    """Return `record` as a document, with the fields of `details` at the top level."""
    document = to_document(record)
    del document["details"]
    return to_document(record.details) | document


def _search_records() -> list[AuditRecord]:
    search = parse_search_filter()
    return list(filter(search.matches_record, get_proxy().events.read_audit_records(search.source)))
