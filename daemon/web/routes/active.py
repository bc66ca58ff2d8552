"""The active episodes in the compact form that the operator page polls."""

from collections import Counter
from operator import attrgetter

from flask import Blueprint, Response, request

from midwatch.daemon.web.routes.common import get_proxy
from midwatch.daemon.web.routes.query import parse_boolean, parse_search_filter
from midwatch.daemon.web.serialization import make_json_response
from midwatch.engine.message import SEVERITIES

blueprint = Blueprint("active", __name__)

_COLUMNS = (
    *("episode_id", "incident_id", "source", "subsystem", "channel", "change", "severity"),
    *("detected_at", "notification", "acknowledged", "shelved", "in_alarm", "close_reason"),
    *("playback", "occurrence_count"),
)


@blueprint.get("/active")
def list_active_episodes() -> Response:
    search, has_rows = parse_search_filter(), parse_boolean("rows", True)
    version, episodes = get_proxy().get_active_snapshot()
    if request.args.get("version") == version:
        return make_json_response({"version": version})
    unanswered = Counter(episode.severity for episode in episodes if episode.is_unanswered)
    in_alarm = Counter(episode.severity for episode in episodes if episode.in_alarm)
    matching = filter(search.matches_episode, episodes) if has_rows else ()
    return make_json_response(
        {
            "version": version,
            "active_count": len(episodes),
            "unanswered": {severity: unanswered[severity] for severity in SEVERITIES},
            "in_alarm": {severity: in_alarm[severity] for severity in SEVERITIES},
            "subsystems": sorted({episode.subsystem for episode in episodes if episode.subsystem}),
            "columns": _COLUMNS,
            "rows": list(map(attrgetter(*_COLUMNS), matching)),
        }
    )
