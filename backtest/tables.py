"""Formats a summary's tables and verdict, for both the terminal and the report."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from operator import attrgetter

from midwatch.backtest.summary_schema import (
    EsaMetrics,
    Metrics,
    PrecisionRecall,
    RecommendedThreshold,
    Summary,
    VariantSummary,
)
from midwatch.engine.times import SECOND, format_duration

_UNDEFINED = "-"
_MAX_LISTED_EPISODES = 20


@dataclass(frozen=True)
class TextTable:
    caption: str
    note: str
    headers: list[str]
    rows: list[list[str]]
    text_columns: tuple[int, ...] = (0,)  # The other columns are numeric.


type _Columns[RowT] = Mapping[str, Callable[[RowT], str]]  # A cell formatter for each header.

_UNLABELLED_COLUMNS: _Columns[Metrics] = {
    "Alarms": lambda metrics: f"{metrics['episodes']:,}",
    "Alarms a month": lambda metrics: _format_number(metrics["episodes_per_month"]),
    "Time in alarm": lambda metrics: f"{metrics['share_in_alarm']:.1%}",
}
_LABELLED_COLUMNS: _Columns[Metrics] = {
    "Caught": lambda metrics: f"{metrics['caught']:,}",
    "Missed": lambda metrics: f"{metrics['missed']:,}",
    "False": lambda metrics: f"{metrics['false']:,}",
    "False a month": lambda metrics: _format_number(metrics["false_per_month"]),
    "False a catch": lambda metrics: _format_number(metrics["false_per_catch"]),
    "Median delay": lambda metrics: _format_delay(metrics["median_delay_seconds"]),
    "Time in alarm": _UNLABELLED_COLUMNS["Time in alarm"],
    "F0.5": lambda metrics: _format_number(metrics["f05"], 3),
}
_THRESHOLD_COLUMNS: _Columns[RecommendedThreshold] = {
    "Threshold times": lambda point: f"{point['scale']:g}",
    **{name: _LABELLED_COLUMNS[name] for name in ("Caught", "False", "False a month", "F0.5")},
    "Set threshold.scale to": lambda point: f"{point['setting']:g}",
}
_ESA_COLUMNS: _Columns[EsaMetrics] = {
    "Event-wise F0.5": lambda metrics: _format_f05(metrics["event_wise"]),
    "Alarming precision": lambda metrics: _format_number(metrics["alarming_precision"], 3),
    "Channel F0.5": lambda metrics: _format_f05(metrics["channel"]),
    "Subsystem F0.5": lambda metrics: _format_f05(metrics["subsystem"]),
    "Timing": lambda metrics: _format_number(
        metrics["timing"]["quality"] if metrics["timing"] else None, 3
    ),
    "Affiliation F0.5": lambda metrics: _format_f05(metrics["affiliation"]),
}
_RATES_NOTE = "Rates are for one source in 30 days. Episodes that overlap are one alarm."


def build_metrics_table(
    caption: str, metrics_by_name: Mapping[str, Metrics], labelled: bool = True
) -> TextTable:
    columns = _LABELLED_COLUMNS if labelled else _UNLABELLED_COLUMNS
    return _build_table(caption, _RATES_NOTE, columns, metrics_by_name)


def build_overview_table(summary: Summary) -> TextTable:
    rows = summary["rows"]
    metrics = {_format_row_name(summary, row): row["figures"] for row in rows}
    table = build_metrics_table("What the shift would have seen", metrics, summary["labelled"])
    if summary["labelled"] and rows[0]["rare_events"]["events"]:
        table.headers.append("Rare events alarmed")
        for cells, row in zip(table.rows, rows, strict=True):
            cells.append("{caught} of {events}".format(**row["rare_events"]))
    if not summary["labelled"]:
        table.headers.append("Episodes")
        for cells, row in zip(table.rows, rows, strict=True):
            cells.append(f"{len(row['episodes']):,}")
    return table


def build_threshold_tables(summary: Summary) -> list[TextTable]:
    """Return a table of the recommended thresholds, unless there are no labels to choose by."""
    rows = [row for row in summary["rows"] if "recommended_threshold" in row]
    note = (
        "Each line is a full replay. A factor of 1 means that no other replay had a higher "
        "F0.5 and at least half as many anomalies caught. "
        "The choice uses hindsight: midwatch tune checks one on later data."
    )
    points = {row["name"]: row["recommended_threshold"] for row in rows}
    table = _build_table(
        "At the best threshold that was replayed", note, _THRESHOLD_COLUMNS, points
    )
    table.headers.append("Factors replayed")
    for cells, row in zip(table.rows, rows, strict=True):
        scales = sorted([1, *(point["scale"] for point in row["replayed_thresholds"])])
        cells.append(", ".join(f"{scale:g}" for scale in scales))
    return [table] if rows else []


def build_esa_tables(summary: Summary) -> list[TextTable]:
    if not summary["labelled"]:
        return []
    rows = summary["rows"]
    captions = {"anomalies": "ESA-ADB figures, on anomalies"}
    if rows[0]["rare_events"]["events"]:
        captions["anomalies_and_rare_events"] = "ESA-ADB figures, with rare events"
    note = "From 0 to 1; higher is better. A dash needs labels or subsystems that were not given."
    tables = []
    for selection, caption in captions.items():
        metrics = {row["name"]: row["esa_adb"][selection] for row in rows}
        tables.append(_build_table(caption, note, _ESA_COLUMNS, metrics))
    return tables


def build_review_table(summary: Summary) -> TextTable:
    """List the newest episodes of each variant."""
    rows = [
        [row["name"], episode.detected_at, episode.source, episode.severity, episode.summary]
        for row in summary["rows"]
        for episode in sorted(row["episodes"], key=attrgetter("detected_at"))[
            -_MAX_LISTED_EPISODES:
        ]
    ]
    note = f"At most the newest {_MAX_LISTED_EPISODES} per detector. --report and --json list all."
    headers = ["", "Detected", "Source", "Severity", "Summary"]
    return TextTable("Episodes to review", note, headers, rows, tuple(range(len(headers))))


def build_advisory_tables(summary: Summary) -> list[TextTable]:
    """Return a table of the newest advisories, unless there are none."""
    advisories = sorted(summary["advisories"], key=attrgetter("detected_at"))
    rows = [
        [advisory.detected_at[:10], advisory.source, advisory.summary]
        for advisory in advisories[-_MAX_LISTED_EPISODES:]
    ]
    note = (
        f"Slow changes, which count in no figure above: the newest {len(rows)} of "
        f"{len(advisories):,}, in their final state. --json lists all."
    )
    table = TextTable("Advisories", note, ["Detected", "Source", "Summary"], rows, (0, 1, 2))
    return [table] if rows else []


def format_verdict(summary: Summary) -> str:
    if not summary["labelled"]:
        return (
            "There are no labels, so nothing here is known to be caught or false. "
            "To make labels, mark the episodes in the report."
        )
    metrics = {row["name"]: row["figures"] for row in summary["rows"]}
    baseline = summary["baseline"]
    # The baseline wins a tie, since the team already uses limits.
    best = max(metrics, key=lambda name: (metrics[name]["f05"], name == baseline))
    if not metrics[best]["events"]:
        return "The scored window has no labelled anomaly, so only false alarms are counted."
    if not metrics[best]["caught"]:
        return f"Nothing here caught any of the {metrics[best]['events']:,} anomalies."
    text = f"Best by F0.5: {best}. {_format_outcome('It', metrics[best])}"
    if baseline is None or baseline == best:
        return text
    return f"{text} {_format_outcome(f'The baseline, {baseline},', metrics[baseline])}"


def _format_outcome(subject: str, metrics: Metrics) -> str:
    return (
        f"{subject} caught {metrics['caught']:,} of {metrics['events']:,} anomalies "
        f"with {metrics['false']:,} false alarm{'' if metrics['false'] == 1 else 's'}."
    )


def _build_table[RowT](
    caption: str, note: str, columns: _Columns[RowT], rows_by_name: Mapping[str, RowT]
) -> TextTable:
    rows = [
        [name, *(format_cell(row) for format_cell in columns.values())]
        for name, row in rows_by_name.items()
    ]
    return TextTable(caption, note, ["", *columns], rows)


def _format_row_name(summary: Summary, row: VariantSummary) -> str:
    return f"{row['name']} (baseline)" if row["name"] == summary["baseline"] else row["name"]


def _format_number(value: float | None, decimals: int = 2) -> str:
    return _UNDEFINED if value is None else f"{value:.{decimals}f}"


def _format_f05(scores: PrecisionRecall | None) -> str:
    return _format_number(scores["f05"] if scores else None, 3)


def _format_delay(seconds: float | None) -> str:
    return _UNDEFINED if seconds is None else format_duration(round(seconds * SECOND))
