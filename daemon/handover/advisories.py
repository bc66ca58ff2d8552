"""The section on advisories."""

from midwatch.daemon.handover.document import Figure, Section
from midwatch.daemon.handover.records import Records
from midwatch.daemon.handover.tables import format_minute
from midwatch.engine.advisories.message import AdvisoryMessage
from midwatch.engine.times import DAY, parse_time

_MAX_FIGURES = 40


def select_advisories(records: Records) -> list[AdvisoryMessage]:
    """Return those that were open at some time in the interval, most urgent first."""
    selected = [
        advisory
        for advisory in records.advisories
        if (records.end >= records.now or parse_time(advisory.detected_at) <= records.end)
        # An advisory's time is that of its latest daily value, up to a day before it closed.
        and (advisory.state != "closed" or parse_time(advisory.updated_at) + DAY >= records.start)
    ]
    return sorted(selected, key=rank_advisory)


def rank_advisory(advisory: AdvisoryMessage) -> tuple[bool, bool, bool, str]:
    """Lower is more urgent: unanswered, then the nearest limit date, then the oldest."""
    return (
        advisory.state == "closed",
        advisory.acknowledged,
        advisory.limit_reached_at is None,
        advisory.limit_reached_at or advisory.detected_at,
    )


def build_advisory_section(records: Records, advisories: list[AdvisoryMessage]) -> Section:
    paragraphs = [] if advisories else ["There were none."]
    if advisories and records.end < records.now:
        paragraphs.append(f"Their values and states are those of {format_minute(records.now)}.")
    if len(advisories) > _MAX_FIGURES:
        paragraphs.append(f"The {_MAX_FIGURES} most urgent of {len(advisories):,} are shown.")
    figures = [_build_figure(records, advisory) for advisory in advisories[:_MAX_FIGURES]]
    return Section("Advisories", paragraphs, figures=figures)


def _build_figure(records: Records, advisory: AdvisoryMessage) -> Figure:
    series = records.get_advisory_series(advisory)
    state = "acknowledged" if advisory.acknowledged else "not acknowledged"
    if advisory.close_reason:
        state = f"closed as {advisory.close_reason.replace('_', ' ')}"
    return Figure(
        title=f"{advisory.source}: {advisory.channel}, {advisory.kind.replace('_', ' ')}",
        text=advisory.summary,
        status=f"Began about {advisory.start[:10]}; detected {advisory.detected_at[:10]}; {state}. "
        f"{advisory.advisory_id}",
        unit=advisory.unit,
        days=[time / DAY for time in series.time],
        values=series.value,
        expected=series.expected,
        limit=advisory.limit,
        detection_day=parse_time(advisory.detected_at) / DAY,
    )
