"""The downsampled history of any channel."""

from flask import Blueprint, Response, request
from werkzeug.exceptions import NotFound

from midwatch.daemon.web.routes.common import get_proxy
from midwatch.daemon.web.routes.query import parse_time_range
from midwatch.daemon.web.search import SearchFilter, get_time_key
from midwatch.daemon.web.serialization import make_json_response
from midwatch.daemon.web.series import MILLISECOND, read_channel_series
from midwatch.engine.errors import InputError
from midwatch.engine.message import SEVERITIES
from midwatch.engine.times import format_time

blueprint = Blueprint("telemetry", __name__)

MAX_CHANNELS = 12
MAX_EPISODES = 2000  # More than a chart has pixels for. The most severe are kept.
_EPISODE_KEYS = ("episode_id", "channel", "channels", "severity", "start", "end", "summary")


@blueprint.get("/telemetry")
def get_telemetry() -> Response:
    proxy, source_name = get_proxy(), request.args.get("source")
    names = list(dict.fromkeys(request.args.getlist("channel")))
    if not source_name or not 1 <= len(names) <= MAX_CHANNELS:
        raise InputError(f"give a source, and from 1 to {MAX_CHANNELS} channel parameters")
    start, end = parse_time_range()
    try:
        source = proxy.get_source_status(source_name)
    except InputError as error:
        raise NotFound(str(error)) from None
    if unknown := set(names).difference(channel.name for channel in source.channels):
        raise NotFound(f"{source_name!r} has no channel {min(unknown)!r}")
    if start is None or end is None:
        first, last = proxy.get_history_range(source_name) or (source.time or 0,) * 2
        end = max(last, start or last) if end is None else end
        start = min(first, end) if start is None else start
    search = SearchFilter(
        source=source_name,
        start=get_time_key(format_time(start)),
        end=get_time_key(format_time(end)),
    )
    episodes = [
        episode
        for episode in proxy.search_episodes(search)
        if not episode.channels or any(name in episode.channels for name in names)
    ]
    episodes.sort(key=lambda episode: -SEVERITIES.index(episode.severity))
    return make_json_response(
        {
            "start": start / MILLISECOND,
            "end": end / MILLISECOND,
            "channels": read_channel_series(proxy, source, names, start, end),
            "episode_count": len(episodes),
            "episodes": [
                {key: getattr(episode, key) for key in _EPISODE_KEYS}
                for episode in episodes[:MAX_EPISODES]
            ],
        }
    )
