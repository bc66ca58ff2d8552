"""Renders the report: one HTML file with its data, scripts and styles inline."""

import base64
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import fields
from datetime import UTC, datetime
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path

import jinja2
import msgspec

from midwatch import charts
from midwatch.backtest.archives import ReadOptions
from midwatch.backtest.evaluation import VariantResult
from midwatch.backtest.plan import EvaluationPlan
from midwatch.backtest.pool import WorkerPool
from midwatch.backtest.report.page_data import build_page_data
from midwatch.backtest.summary_schema import Summary
from midwatch.backtest.tables import (
    build_advisory_tables,
    build_esa_tables,
    build_overview_table,
    build_threshold_tables,
    format_verdict,
)
from midwatch.backtest.variants import format_settings_yaml
from midwatch.engine.settings.schema import EngineSettings
from midwatch.engine.times import format_duration

# Concatenated in this order after the chart component, as one module.
_SCRIPTS = (
    "common.js",
    "strips.js",
    "cases.js",
    "marks.js",
    "comparison.js",
    "print.js",
    "report.js",
)
_MAX_SOURCES_IN_TITLE = 3


def render_report(
    plan: EvaluationPlan,
    results: Sequence[VariantResult],
    summary: Summary,
    pool: WorkerPool,
    labels_path: Path | None,
) -> str:
    page_data = build_page_data(plan, results, summary, pool)
    library = charts.read_library_script()
    script = "\n".join([charts.read_component_file("chart.js"), *map(_read_asset, _SCRIPTS)])
    template = jinja2.Template(
        _read_asset("page.html"), autoescape=True, undefined=jinja2.StrictUndefined
    )
    page: str = template.render(
        summary=summary,
        subject=_format_subject(plan),
        created_at=f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
        facts=_list_facts(plan, labels_path),
        settings={
            result.variant.name: format_settings_yaml(
                result.variant.settings, set(EngineSettings.model_fields)
            )
            for result in results
        },
        verdict=format_verdict(summary),
        overview_table=build_overview_table(summary),
        threshold_tables=build_threshold_tables(summary),
        detail_tables=[*build_esa_tables(summary), *build_advisory_tables(summary)],
        # "<" is escaped so that a name in the data cannot close the script element.
        data=msgspec.json.encode(page_data).decode().replace("<", r"\u003c"),
        style=charts.read_component_file("chart.css") + _read_asset("report.css"),
        library=library,
        script=script,
        script_hashes=[
            base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
            for text in (library, script)
        ],
    )
    return page


def _read_asset(name: str) -> str:
    return files(__package__).joinpath(name).read_text("utf-8")


def _format_path(path: Path) -> str:
    """Keep the last directory, which tells equal file names apart, and omit the private rest."""
    path = path.resolve()
    return Path(path.parent.name, path.name).as_posix()


def _format_subject(plan: EvaluationPlan) -> str:
    names = [source.name for source in plan.sources]
    sources = ", ".join(names) if len(names) <= _MAX_SOURCES_IN_TITLE else f"{len(names)} sources"
    return f"{sources} in {_format_path(plan.archive.path)}"


def _list_facts(plan: EvaluationPlan, labels_path: Path | None) -> Mapping[str, str]:
    options, read_options = plan.options, plan.archive.options
    own_labels = "the archive's own" if plan.labelled else "none"
    training = [
        f"once, on the data before {options.split}"
        if options.split
        else "retrained on schedule, as by the daemon",
        options.leave_out_events and "labelled events left out",
        options.marks_every
        and f"episodes marked from the labels every {format_duration(options.marks_every)}",
        options.score_from and f"scored from {options.score_from}",
    ]
    arguments = [
        f"--{field.name.replace('_', '-')}{'' if item is True else f' {item}'}"
        for field in fields(ReadOptions)
        if field.name != "config" and (value := getattr(read_options, field.name)) != field.default
        for item in (value if isinstance(value, tuple) else [value])
    ]
    return {
        "Archive": " ".join([_format_path(plan.archive.path), *arguments]),
        "Labels": _format_path(labels_path) if labels_path else own_labels,
        "Settings": _format_path(read_options.config) if read_options.config else "the defaults",
        "Training": "; ".join(part for part in training if isinstance(part, str)),
        "Version": f"Midwatch {version('midwatch')}",
    }
