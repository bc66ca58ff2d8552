"""The shift report. It is built in the request's thread, so the main loop is not delayed."""

import time

from flask import Blueprint, Response, request

from midwatch.daemon.handover.html import render_html
from midwatch.daemon.handover.markdown import render_markdown
from midwatch.daemon.handover.records import Records, read_conditions, read_episodes
from midwatch.daemon.handover.report import build_report
from midwatch.daemon.store.condition_log import ALL_SOURCES
from midwatch.daemon.web.routes.common import get_proxy
from midwatch.daemon.web.routes.query import parse_choice, parse_time_range
from midwatch.daemon.web.serialization import make_json_response
from midwatch.engine.errors import InputError
from midwatch.engine.times import EARLIEST, HOUR, format_time, parse_duration

blueprint = Blueprint("report", __name__)

DEFAULT_DURATION = 12 * HOUR  # The longest common shift.
_RENDERERS = {
    "html": (render_html, "text/html", "html"),
    "markdown": (render_markdown, "text/markdown", "md"),
}


@blueprint.get("/report")
def get_report() -> Response:
    output_format = parse_choice("format", (*_RENDERERS, "json")) or "html"
    records = _collect_records(set(request.args.getlist("source")))
    report = build_report(records)
    if output_format == "json":
        return make_json_response(report)
    render_report, mimetype, suffix = _RENDERERS[output_format]
    name = f"shift-report-{format_time(records.end)[:16].replace(':', '')}.{suffix}"
    headers = {"Content-Disposition": f'attachment; filename="{name}"'}
    return Response(render_report(report), mimetype=mimetype, headers=headers)


def _parse_interval(now: int) -> tuple[int, int]:
    start, end = parse_time_range()
    try:
        duration = parse_duration(text) if (text := request.args.get("last")) else None
    except ValueError as error:
        raise InputError(f"last: {error}") from None
    if start is not None and duration is not None:
        raise InputError("give either from or last, not both")
    end = now if end is None else min(end, now)
    if start is None:
        start = max(end - (DEFAULT_DURATION if duration is None else duration), EARLIEST)
    if start > now:
        raise InputError(f"from ({format_time(start)}) is in the future; times are in UTC")
    return start, end


def _collect_records(requested_sources: set[str]) -> Records:
    proxy = get_proxy()
    status, active_episodes = proxy.get_status(), proxy.get_active_episodes()
    if unknown := requested_sources.difference(source.name for source in status.sources):
        raise InputError(f"there is no source {min(unknown)!r}")
    start, end = _parse_interval(now := time.time_ns())

    def is_requested(source: str) -> bool:
        return not requested_sources or source in requested_sources or source == ALL_SOURCES

    episodes = read_episodes(proxy.events.query_rows, start, now)
    conditions = read_conditions(proxy.events.query_rows, start, end)
    actions = reversed(proxy.events.read_audit_records())
    return Records(
        start=start,
        end=end,
        now=now,
        instance=f"{status.client_id} (Midwatch {status.version})",
        statuses=[source for source in status.sources if is_requested(source.name)],
        active_episodes=[episode for episode in active_episodes if is_requested(episode.source)],
        episodes=[messages for messages in episodes if is_requested(messages[0].message.source)],
        actions=[record for record in actions if is_requested(record.source)],
        conditions=[period for period in conditions if is_requested(period.source)],
        advisories=[item for item in proxy.get_advisories() if is_requested(item.source)],
        get_advisory_series=lambda item: proxy.get_advisory(item.advisory_id)[1],
    )
