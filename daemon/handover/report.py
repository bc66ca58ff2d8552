"""Assembles the report's sections, and the overview that leads them."""

from midwatch.daemon.handover import actions, advisories, episodes, monitoring
from midwatch.daemon.handover.document import Report
from midwatch.daemon.handover.records import Records
from midwatch.daemon.handover.tables import format_count, format_minute

_MAX_LISTED_SOURCES = 10


def build_report(records: Records) -> Report:
    selection = episodes.select_episodes(records)
    selected_advisories = advisories.select_advisories(records)
    open_section, other_section = episodes.build_episode_sections(records, selection)
    names = sorted(status.name for status in records.statuses)
    is_listed = 0 < len(names) <= _MAX_LISTED_SOURCES
    sources = ", ".join(names) if is_listed else format_count(len(names), "source")
    unanswered_count = sum(episode.is_unanswered for episode in selection.open)
    return Report(
        title=f"Shift report, {format_minute(records.start)} to {format_minute(records.end)} UTC",
        subtitle=f"For {sources}. Written {format_minute(records.now)} by {records.instance}.",
        overview=[
            f"{format_count(len(selection.open), 'episode')} open at the end, "
            f"{unanswered_count:,} unanswered.",
            f"{format_count(len(selection.new), 'new episode')}.",
            f"{format_count(len(selected_advisories), 'advisory', 'advisories')}.",
            *monitoring.describe_outages(records),
        ],
        sections=[
            open_section,
            other_section,
            actions.build_action_section(records),
            advisories.build_advisory_section(records, selected_advisories),
            *monitoring.build_condition_sections(records),
            actions.build_window_section(records),
            monitoring.build_model_section(records),
            monitoring.build_budget_section(records, selection.new),
        ],
    )
