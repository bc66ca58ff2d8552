"""The status of the daemon and its sources, and the messages that it rejected."""

import msgspec
from flask import Blueprint, Response, request

from midwatch.daemon.web.access import get_current_user
from midwatch.daemon.web.routes.common import MAX_LIST_LENGTH, get_proxy, parse_integer_parameter
from midwatch.daemon.web.routes.query import parse_boolean
from midwatch.daemon.web.serialization import Document, make_json_response, to_document
from midwatch.engine.status import ChannelStatus, Coverage, SourceStatus

blueprint = Blueprint("status", __name__)

# Unmonitored channels come first, so that a truncated list still shows them.
_COVERAGE_ORDER: dict[Coverage, int] = {
    "stale": 0,
    "warming_up": 1,
    "excluded": 2,
    "input": 3,
    "watched": 4,
}


@blueprint.get("/status")
def get_status() -> Response:
    proxy = get_proxy()
    status = proxy.get_status()
    source_name, name_filter = request.args.get("source"), request.args.get("match", "")
    remaining_count = parse_integer_parameter("channels", 0, 0, MAX_LIST_LENGTH)
    offset = parse_integer_parameter("offset", 0, 0, MAX_LIST_LENGTH)
    has_lists = parse_boolean("lists", True)
    sources = status.sources if source_name is None else [proxy.get_source_status(source_name)]
    documents: dict[str, Document] = {}
    # Listing channels takes main loop time, so it stops once `remaining_count` is zero.
    for summary in sorted(sources, key=lambda source: (-_count_unmonitored(source), source.name)):
        needs_channels = remaining_count and source_name is None
        source = proxy.get_source_status(summary.name) if needs_channels else summary
        matching = _filter_channels(source.channels, name_filter)
        channels = matching[offset : offset + remaining_count]
        if not has_lists:
            windows = [shelf for shelf in source.shelves if shelf.episode_id is None]
            source = msgspec.structs.replace(source, shelves=windows, marks=[])
        remaining_count -= len(channels)
        documents[source.name] = to_document(msgspec.structs.replace(source, channels=channels)) | {
            "channel_count": len(matching) if name_filter else sum(source.coverage.values())
        }
    document = to_document(msgspec.structs.replace(status, sources=[]))
    del document["health"]
    document["healthy"] = status.health.ok
    document["problems"] = [to_document(problem) for problem in status.health.problems]
    document["user"] = get_current_user()._asdict()
    document["sources"] = [documents[name] for name in sorted(documents)]
    return make_json_response(document)


@blueprint.get("/rejects")
def list_rejects() -> Response:
    records = get_proxy().get_rejects()
    return make_json_response({"rejects": [to_document(record) for record in records]})


def _count_unmonitored(source: SourceStatus) -> int:
    return source.coverage.get("stale", 0) + source.coverage.get("warming_up", 0)


def _filter_channels(channels: list[ChannelStatus], name_filter: str) -> list[ChannelStatus]:
    return sorted(
        (channel for channel in channels if name_filter.casefold() in channel.name.casefold()),
        key=lambda channel: (_COVERAGE_ORDER[channel.coverage], channel.name),
    )
