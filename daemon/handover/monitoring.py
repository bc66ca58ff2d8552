"""The sections on what was not monitored, on other problems, and on models and budgets."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from midwatch.daemon.handover.document import Section
from midwatch.daemon.handover.records import ConditionPeriod, Records
from midwatch.daemon.handover.tables import build_section, format_count, format_minute
from midwatch.daemon.runtime.status import FAILING_KINDS
from midwatch.engine.message import CONFIGURED_LIMITS, SILENCE, STALENESS, EpisodeMessage
from midwatch.engine.times import SECOND, format_duration

# While one of these holds, no telemetry is checked, or that is not known.
_OUTAGE_KINDS = ("first_start", "downtime", *FAILING_KINDS)
_GAP_KINDS = (*_OUTAGE_KINDS, "overload", "intake", "coverage", "stale", "warming_up", "excluded")
_OUTAGE_NOTE = "Telemetry from an outage is checked afterwards only if the broker queued it."
_HEADERS = ["From", "To", "Duration", "Source", "Cause"]


def describe_outages(records: Records) -> list[str]:
    """Return the overview's sentences on coverage. Overlapping outages count once."""
    sentences, total, covered_until = [], 0, records.start
    for period in records.conditions:
        start, end = _clip_period(period, records)
        if period.kind == "first_start":
            sentences.append(f"There is no record of monitoring before {format_minute(end)}.")
        elif period.kind in _OUTAGE_KINDS:
            total += max(end - max(start, covered_until), 0)
            covered_until = max(covered_until, end)
    if total:
        sentences.append(f"The daemon was down or impaired for {_format_span(total)}.")
    if any(item.kind in _GAP_KINDS[len(_OUTAGE_KINDS) :] for item in records.conditions):
        sentences.append("Some channels or sources were not fully monitored.")
    return sentences or ["No gap in monitoring was recorded."]


def build_condition_sections(records: Records) -> list[Section]:
    gaps = [period for period in records.conditions if period.kind in _GAP_KINDS]
    gaps.sort(key=lambda period: period.kind not in _OUTAGE_KINDS)
    problems = [item for item in records.conditions if item.kind not in (*_GAP_KINDS, "model")]
    has_outage = any(period.kind in ("downtime", "broker") for period in gaps)
    gap_rows, problem_rows = _build_rows(gaps, records), _build_rows(problems, records)
    note = _OUTAGE_NOTE if has_outage else ""
    return [
        build_section("Not monitored", _HEADERS, gap_rows, "No gap was recorded.", note),
        build_section("Other problems", _HEADERS, problem_rows, "None was recorded."),
    ]


def build_model_section(records: Records) -> Section:
    rows = [
        [format_minute(period.start), period.source, period.text]
        for period in records.conditions
        if period.kind == "model"
    ]
    return build_section("Model changes", ["Time", "Source", "Change"], rows, "None was recorded.")


def build_budget_section(records: Records, new_episodes: Iterable[EpisodeMessage]) -> Section:
    new_counts: dict[str, int] = defaultdict(int)
    for episode in new_episodes:
        new_counts[episode.source] += episode.detector not in (
            CONFIGURED_LIMITS,
            STALENESS,
            SILENCE,
        )
    rows = [
        [
            status.name,
            str(new_counts[status.name]),
            str(status.episodes_this_month),
            f"{status.budget:g}" + " (exceeded)" * (status.episodes_this_month > status.budget),
            (status.model or "none") + " (pinned)" * status.pinned,
        ]
        for status in sorted(
            records.statuses, key=lambda item: (item.budget - item.episodes_this_month, item.name)
        )
    ]
    headers = ["Source", "In this interval", "In the last 30 days", "Budget", "Model now"]
    note = (
        "Learned episodes, against the false alarms allowed in 30 days. The 30 days end at each "
        "source's latest sample, and leave out episodes that are marked as anomalies."
    )
    return build_section("Budget", headers, rows, "There is no source.", note)


def _clip_period(period: ConditionPeriod, records: Records) -> tuple[int, int]:
    start = records.start if period.kind == "first_start" else max(period.start, records.start)
    return start, records.end if period.end is None else min(period.end, records.end)


def _format_span(duration: int) -> str:
    return "under 1s" if duration < SECOND else format_duration(duration // SECOND * SECOND)


def _build_rows(periods: Sequence[ConditionPeriod], records: Records) -> list[list[str]]:
    """Repetitions of one condition become one row, with their total duration."""
    groups = defaultdict(list)
    for period in periods:
        # Each downtime keeps its own row.
        key = period.start if period.kind == "downtime" else None
        groups[period.source, period.text, key].append(period)
    rows = []
    for (source, text, _), group in groups.items():
        spans = [_clip_period(period, records) for period in group]
        duration = _format_span(sum(end - start for start, end in spans))
        if len(group) > 1:
            duration += f" in {format_count(len(group), 'period')}"
        continues = group[-1].end is None or group[-1].end > records.end
        end = "the end" if continues else format_minute(spans[-1][1])
        rows.append([format_minute(spans[0][0]), end, duration, source or "-", text])
    return rows
