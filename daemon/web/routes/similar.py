"""Similar-event search. It runs in the request's thread, so the main loop is not delayed."""

import threading

from flask import Blueprint, Response, request

from midwatch.daemon.web.history_corpus import HistoryCorpus
from midwatch.daemon.web.routes.common import get_latest_message, get_proxy, parse_integer_parameter
from midwatch.daemon.web.routes.query import parse_boolean, parse_time_range
from midwatch.daemon.web.serialization import make_json_response
from midwatch.engine.errors import InputError
from midwatch.engine.similarity.result import DEFAULT_MATCH_COUNT, MAX_MATCH_COUNT, Query
from midwatch.engine.similarity.search import find_similar

blueprint = Blueprint("similar", __name__)

# One search at a time bounds the memory, and leaves the other HTTP threads free.
_search_lock = threading.Lock()
_LOCK_TIMEOUT_SECONDS = 3.0


@blueprint.get("/episodes/<episode_id>/similar")
def find_similar_to_episode(episode_id: str) -> Response:
    return _run_search(Query.from_episode(get_latest_message(episode_id)))


@blueprint.get("/similar")
def find_similar_to_interval() -> Response:
    source, channel = request.args.get("source"), request.args.get("channel")
    start, end = parse_time_range()
    if not source or not channel or start is None or end is None:
        raise InputError("give source, channel, from and to")
    return _run_search(Query(source, channel, start, end))


def _run_search(query: Query) -> Response:
    proxy = get_proxy()
    count = parse_integer_parameter("limit", DEFAULT_MATCH_COUNT, 1, MAX_MATCH_COUNT)
    include_later = parse_boolean("later", False)
    statuses = proxy.get_status().sources if parse_boolean("fleet", True) else []
    sources = sorted(status.name for status in statuses)
    if not _search_lock.acquire(timeout=_LOCK_TIMEOUT_SECONDS):
        raise TimeoutError("another search is running; try again when it has finished")
    try:
        result = find_similar(HistoryCorpus(proxy, query), query, sources, count, include_later)
    finally:
        _search_lock.release()
    return make_json_response(result)
