"""Builds grafana-dashboard.json with Grafana's SDK. Run it after changing a panel."""

from pathlib import Path

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import common as styles
from grafana_foundation_sdk.models import dashboard as models

PROMETHEUS = models.DataSourceRef(type_val="prometheus", uid="${datasource}")
DAEMON = 'job="midwatch",instance=~"$instance"'
SOURCE = f'{DAEMON},source=~"$source"'


def build_stat_panel(title, unit, query, alert_threshold=None, alert_color="red"):
    steps = [models.Threshold(value=None, color="text")]
    if alert_threshold is not None:
        steps.append(models.Threshold(value=alert_threshold, color=alert_color))
    return (
        stat.Panel()
        .title(title)
        .datasource(PROMETHEUS)
        .with_target(prometheus.Dataquery().expr(query).instant().ref_id("A"))
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .graph_mode(styles.BigValueGraphMode.NONE)
        .thresholds(_build_thresholds(steps))
        .unit(unit)
        .span(4)
        .height(4)
    )


def build_graph_panel(title, unit, queries, description=""):
    """Build a time-series panel. `queries` maps each legend to its query."""
    panel = timeseries.Panel().title(title).description(description).datasource(PROMETHEUS)
    for ref_id, (legend, query) in zip("ABC", queries.items(), strict=False):
        target = prometheus.Dataquery().expr(query).range().legend_format(legend)
        panel.with_target(target.ref_id(ref_id))
    legend = common.VizLegendOptions().show_legend(True).placement(styles.LegendPlacement.BOTTOM)
    return panel.legend(legend).unit(unit).min(0).span(8).height(8)


def _build_thresholds(steps):
    return dashboard.ThresholdsConfig().mode(models.ThresholdsMode.ABSOLUTE).steps(steps)


def _build_variable(name, query):
    return (
        dashboard.QueryVariable(name)
        .datasource(PROMETHEUS)
        .query(query)
        .refresh(models.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .multi(True)
        .include_all(True)
        .all_value(".*")
        .current(models.VariableOption(text="All", value="$__all"))
    )


def _format_rate(metric, group_by, selector=DAEMON):
    return f"sum by ({group_by}) (rate(midwatch_{metric}_total{{{selector}}}[$__rate_interval]))"


def _format_daily_count(metric, group_by, selector=DAEMON):
    return f"round(sum by ({group_by}) (increase(midwatch_{metric}_total{{{selector}}}[1d])))"


def _format_gauge(metric, selector=SOURCE):
    return f"midwatch_{metric}{{{selector}}}"


def build_rows():
    unwatched = _format_gauge("channels", f'{SOURCE},coverage=~"stale|warming_up"')
    watched = _format_gauge("channels", f'{SOURCE},coverage="watched"')
    down = f"count(up{{{DAEMON}}}) - (sum({_format_gauge('healthy', DAEMON)}) or vector(0))"
    unanswered = _format_gauge("open_advisories", f'{SOURCE},acknowledged="false"')
    idle_time = f"time() - {_format_gauge('last_heard_timestamp_seconds')}"
    score = f"{_format_gauge('score')} / {_format_gauge('threshold')}"
    budget_spent = f"{_format_gauge('budget_spent_episodes')} / {_format_gauge('budget_episodes')}"
    mean_fit_time = f"{_format_gauge('retraining_seconds_sum', DAEMON)}"
    mean_fit_time += f" / {_format_gauge('retraining_seconds_count', DAEMON)}"
    return {
        "Fleet": [
            build_stat_panel("Daemons down or unhealthy", "none", down, 1),
            build_stat_panel("Sources", "none", f"count({_format_gauge('budget_episodes')})"),
            build_stat_panel("Open episodes", "none", f"sum({_format_gauge('open_episodes')})", 1),
            build_stat_panel("Channels watched", "none", f"sum({watched})"),
            build_stat_panel("Channels not watched", "none", f"sum({unwatched})", 1, "orange"),
            build_stat_panel(
                "Lag", "s", f"max({_format_gauge('lag_seconds', DAEMON)})", 60, "orange"
            ),
        ],
        "Episodes": [
            build_graph_panel(
                "Score against threshold",
                "none",
                {"{{source}} {{detector}}": score, "threshold": "vector(1)"},
                "Each score as a multiple of its threshold, sampled at each scrape.",
            ),
            build_graph_panel(
                "Open episodes",
                "none",
                {"{{severity}}": f"sum by (severity) ({_format_gauge('open_episodes')})"},
            ),
            build_graph_panel(
                "False-alarm budget spent",
                "percentunit",
                {"{{source}}": budget_spent},
                "Learned episodes in 30 days, excluding marked anomalies, divided by the budget.",
            ),
        ],
        "Advisories": [
            build_graph_panel(
                "Open advisories",
                "none",
                {"{{source}}": f"sum by (source) ({_format_gauge('open_advisories')})"},
                "Slow changes, for the daily review. `midwatch advisories` lists them.",
            ),
            build_graph_panel("Advisories not acknowledged", "none", {"{{source}}": unanswered}),
            build_graph_panel(
                "Advisories opened in the last day",
                "none",
                {"{{source}}": _format_daily_count("advisories", "source", SOURCE)},
            ),
        ],
        "Coverage": [
            build_graph_panel(
                "Channels",
                "none",
                {"{{coverage}}": f"sum by (coverage) ({_format_gauge('channels')})"},
            ),
            build_graph_panel("Time since the last sample", "s", {"{{source}}": idle_time}),
            build_graph_panel(
                "Episodes opened in the last day",
                "none",
                {"{{source}}": _format_daily_count("source_episodes", "source", SOURCE)},
            ),
        ],
        "Intake": [
            build_graph_panel(
                "Samples", "cps", {"{{source}}": _format_rate("source_samples", "source", SOURCE)}
            ),
            build_graph_panel(
                "Rejected messages",
                "cps",
                {"{{reason}}": _format_rate("messages_rejected", "reason")},
            ),
            build_graph_panel("Lag", "s", {"{{instance}}": _format_gauge("lag_seconds", DAEMON)}),
        ],
        "Models": [
            build_graph_panel(
                "Model age",
                "s",
                {"{{source}}": _format_gauge("model_age_seconds")},
                "Telemetry time.",
            ),
            build_graph_panel(
                "Retrainings and swaps in the last day",
                "none",
                {
                    "{{outcome}}": _format_daily_count("retrainings", "outcome"),
                    "swaps": _format_daily_count("model_swaps", ""),
                },
            ),
            build_graph_panel("Mean retraining time", "s", {"{{instance}}": mean_fit_time}),
        ],
        "Daemon": [
            build_graph_panel(
                "Undelivered messages",
                "none",
                {"{{receiver}}": _format_gauge("outbox_pending", DAEMON)},
            ),
            build_graph_panel(
                "Disk",
                "bytes",
                {
                    "history {{instance}}": _format_gauge("history_bytes", DAEMON),
                    "cap {{instance}}": _format_gauge("history_cap_bytes", DAEMON),
                    "free {{instance}}": _format_gauge("disk_free_bytes", DAEMON),
                },
            ),
            build_graph_panel(
                "Memory", "bytes", {"{{instance}}": f"process_resident_memory_bytes{{{DAEMON}}}"}
            ),
        ],
    }


def build_dashboard():
    builder = (
        dashboard.Dashboard("Midwatch")
        .uid("midwatch")
        .timezone("utc")
        .time("now-6h", "now")
        .refresh("30s")
        .tooltip(models.DashboardCursorSync.CROSSHAIR)
        .with_variable(dashboard.DatasourceVariable("datasource").type("prometheus"))
        .with_variable(_build_variable("instance", 'label_values(up{job="midwatch"}, instance)'))
        .with_variable(
            _build_variable(
                "source", f"label_values({_format_gauge('budget_episodes', DAEMON)}, source)"
            )
        )
    )
    for title, panels in build_rows().items():
        builder.with_row(dashboard.Row(title))
        for panel in panels:
            builder.with_panel(panel)
    model = builder.build()
    for panel_id, panel in enumerate(model.panels, 1):
        panel.id_val = panel_id
    return JSONEncoder(sort_keys=True, indent=1).encode(model) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("grafana-dashboard.json").write_text(build_dashboard())
