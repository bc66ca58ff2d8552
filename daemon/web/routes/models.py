"""Listing, pinning and rolling back stored models."""

from flask import Blueprint, Response, request

from midwatch.daemon.runtime.status import ModelRecord
from midwatch.daemon.web.routes.common import ActionRequest, get_proxy, parse_body
from midwatch.daemon.web.serialization import Document, make_json_response, to_document
from midwatch.engine.errors import InputError

blueprint = Blueprint("models", __name__, url_prefix="/models")

_PUBLISHED_MANIFEST_KEYS = ("data_start", "data_end", "promoted", "verdict", "selection")


class SourceRequest(ActionRequest, kw_only=True):
    source: str


class PinRequest(SourceRequest, kw_only=True):
    model: str | None = None


@blueprint.get("")
def list_models() -> Response:
    proxy = get_proxy()
    names = request.args.getlist("source")[:1]
    names = names or sorted(source.name for source in proxy.get_status().sources)
    records = [record for name in names for record in proxy.get_models(name)]
    return make_json_response({"models": [_summarize_model(record) for record in records]})


@blueprint.post("/pin")
def pin_model() -> Response:
    body = parse_body(PinRequest)
    if not (model_id := body.model or get_proxy().get_source_status(body.source).model):
        raise InputError(f"{body.source!r} has no model yet")
    return _set_pinned_model(body, model_id)


@blueprint.post("/unpin")
def unpin_model() -> Response:
    return _set_pinned_model(parse_body(SourceRequest), None)


@blueprint.post("/rollback")
def roll_back_model() -> Response:
    """Pin the newest promoted model that is older than the current one."""
    body = parse_body(SourceRequest)
    is_older = False
    for record in get_proxy().get_models(body.source):
        if is_older and record.manifest.promoted:
            return _set_pinned_model(body, record.model_id)
        is_older |= record.current
    raise InputError(f"{body.source!r} has no earlier model to roll back to")


def _set_pinned_model(body: SourceRequest, model_id: str | None) -> Response:
    audit_fields = body.make_audit_fields()
    get_proxy().pin_model(body.source, model_id, audit_fields["who"], audit_fields["why"])
    return make_json_response({"source": body.source, "pinned": model_id})


def _summarize_model(record: ModelRecord) -> Document:
    document, manifest = to_document(record), to_document(record.manifest)
    del document["manifest"]
    document |= {key: manifest[key] for key in _PUBLISHED_MANIFEST_KEYS}
    document["detectors"] = sorted({group.detector for group in record.manifest.groups})
    return document
