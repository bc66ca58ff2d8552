"""Prometheus metrics. Cardinality is bounded: sources are capped, and no label is a channel."""

import collections
from collections.abc import Iterator
from typing import get_args, override

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
)
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from midwatch.daemon.payloads.rejects import REJECT_REASONS
from midwatch.daemon.runtime.status import DaemonStatus, ProblemKind
from midwatch.daemon.topics import NO_SUBSYSTEM
from midwatch.engine.message import SEVERITIES, EpisodeMessage
from midwatch.engine.status import Coverage
from midwatch.engine.telemetry.admission import OUTCOMES
from midwatch.engine.times import SECOND

TOO_MANY_SOURCES = "too_many_sources"
RETRAINING_OUTCOMES = ("fitted", "failed", "crashed")
# The name without `midwatch_`, mapped to the help text and the label names.
GAUGES: dict[str, tuple[str, tuple[str, ...]]] = {
    "healthy": ("1 while /healthz answers 200.", ()),
    "connected": ("1 while subscribed at the broker.", ()),
    "problems": ("Problems that status lists now.", ("kind",)),
    "lag_seconds": ("For how long the broker has had a backlog for the daemon.", ()),
    "training": ("1 while a model is being fitted.", ()),
    "outbox_pending": ("Episode and advisory messages not yet delivered.", ("receiver",)),
    "journal_bytes": ("Size of the journal entries that a restart would replay.", ()),
    "history_bytes": ("Size of history and stored scores.", ()),
    "history_cap_bytes": ("history.max_size.", ()),
    "disk_free_bytes": ("Free space under state_dir.", ()),
    "last_heard_timestamp_seconds": ("Wall clock at the newest sample's receipt.", ("source",)),
    "telemetry_timestamp_seconds": ("The source's newest live timestamp.", ("source",)),
    "backlog_samples": ("Samples waiting for a model.", ("source",)),
    "channels": ("Channels by whether they are watched.", ("source", "coverage")),
    "open_episodes": ("Episodes open now.", ("source", "severity")),
    "subsystem_open_episodes": (
        "Episodes open now, for each subsystem that has any.",
        ("source", "subsystem", "severity"),
    ),
    "open_advisories": ("Advisories open now.", ("source", "acknowledged")),
    "score": ("The newest score.", ("source", "detector")),
    "threshold": ("The score above which an episode opens.", ("source", "detector")),
    "model_age_seconds": ("Telemetry time since the end of the model's data.", ("source",)),
    "fit_problem": ("1 if the newest fit was not activated.", ("source",)),
    "budget_episodes": ("False alarms allowed in 30 days.", ("source",)),
    "budget_spent_episodes": ("Learned episodes in the last 30 days.", ("source",)),
}


class Metrics:
    """Counters, which restart from zero with the process. Gauges are computed from a status."""

    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = CollectorRegistry()
        ProcessCollector(registry=self._registry)
        self.messages = self._create_counter("messages", "MQTT messages received.")
        self.rejected_messages = self._create_counter(
            "messages_rejected", "Messages rejected entirely or in part.", "reason"
        )
        self.samples = self._create_counter("samples", "Samples accepted and stored.")
        self.source_samples = self._create_counter(
            "source_samples", "Samples accepted and stored, by source.", "source"
        )
        self.sample_outcomes = self._create_counter(
            "sample_outcomes", "Samples that were discarded or handled specially.", "outcome"
        )
        self.episodes = self._create_counter("episodes", "Episodes opened.")
        self.source_episodes = self._create_counter(
            "source_episodes",
            "Episodes opened, by source and initial severity.",
            "source",
            "severity",
        )
        self.advisories = self._create_counter("advisories", "Advisories opened.", "source")
        self.model_swaps = self._create_counter("model_swaps", "Models activated.")
        self.retrainings = self._create_counter(
            "retrainings", "Attempts to fit a model.", "outcome"
        )
        self.connections = self._create_counter("connections", "Connections made to the broker.")
        self.engine_errors = self._create_counter(
            "engine_errors", "Faults in Midwatch's own engine."
        )
        self.undeliverable = self._create_counter(
            "messages_undeliverable", "Episode messages that a bridge's receiver refused."
        )
        self.capped_history_bytes = self._create_counter(
            "history_capped_bytes", "History dropped to meet the cap."
        )
        self.retraining_seconds = Histogram(
            "midwatch_retraining_seconds",
            "Wall time of each attempt to fit a model.",
            buckets=(1, 10, 60, 180, 600, 3600),
            registry=self._registry,
        )
        for reason in (*REJECT_REASONS, TOO_MANY_SOURCES):
            self.rejected_messages.labels(reason)
        for outcome in OUTCOMES:
            self.sample_outcomes.labels(outcome)
        for outcome in RETRAINING_OUTCOMES:
            self.retrainings.labels(outcome)

    def declare_source(self, name: str) -> None:
        """Export the source's counters at zero, so that Prometheus sees their first increase."""
        self.source_samples.labels(name)
        self.advisories.labels(name)
        for severity in SEVERITIES:
            self.source_episodes.labels(name, severity)

    def render_text(self, status: DaemonStatus, active_episodes: list[EpisodeMessage]) -> bytes:
        return generate_latest(self._registry) + generate_latest(
            _GaugeCollector(status, active_episodes)
        )

    def _create_counter(self, name: str, help_text: str, *labels: str) -> Counter:
        return Counter(f"midwatch_{name}", help_text, labels, registry=self._registry)


class _GaugeCollector(Collector):
    def __init__(self, status: DaemonStatus, active_episodes: list[EpisodeMessage]) -> None:
        self._status, self._active_episodes = status, active_episodes

    @override
    def collect(self) -> list[GaugeMetricFamily]:
        families = {
            name: GaugeMetricFamily(f"midwatch_{name}", help_text, labels=labels)
            for name, (help_text, labels) in GAUGES.items()
        }
        for name, labels, value in self._iterate_values():
            if value is not None:
                families[name].add_metric(labels, value)
        return list(families.values())

    def _iterate_values(self) -> Iterator[tuple[str, list[str], float | None]]:
        status = self._status
        yield "healthy", [], status.health.ok
        yield "connected", [], status.connected
        for kind in get_args(ProblemKind):
            yield (
                "problems",
                [kind],
                sum(problem.kind == kind for problem in status.health.problems),
            )
        yield "lag_seconds", [], status.behind
        yield "training", [], status.training is not None
        for receiver, count in status.outbox.items():
            yield "outbox_pending", [receiver], count
        yield "journal_bytes", [], status.journal_bytes
        yield "history_bytes", [], status.history_bytes
        yield "history_cap_bytes", [], status.history_cap
        yield "disk_free_bytes", [], status.disk_free
        open_episodes = [episode for episode in self._active_episodes if episode.state != "closed"]
        open_counts = collections.Counter((item.source, item.severity) for item in open_episodes)
        subsystem_counts = collections.Counter(
            (item.source, item.subsystem or NO_SUBSYSTEM, item.severity) for item in open_episodes
        )
        for labels, count in subsystem_counts.items():
            yield "subsystem_open_episodes", list(labels), count
        for source in status.sources:
            name = source.name
            yield "last_heard_timestamp_seconds", [name], _to_seconds(source.heard_at)
            yield "telemetry_timestamp_seconds", [name], _to_seconds(source.time)
            yield "backlog_samples", [name], source.backlog
            for coverage in get_args(Coverage):
                yield "channels", [name, coverage], source.coverage.get(coverage, 0)
            for severity in SEVERITIES:
                yield "open_episodes", [name, severity], open_counts[name, severity]
            unanswered_count = source.open_advisories - source.acknowledged_advisories
            yield "open_advisories", [name, "false"], unanswered_count
            yield "open_advisories", [name, "true"], source.acknowledged_advisories
            for detector in source.detectors:
                yield "score", [name, detector.name], detector.score
                yield "threshold", [name, detector.name], detector.threshold
            if source.time is not None and source.model_data_end is not None:
                yield "model_age_seconds", [name], _to_seconds(source.time - source.model_data_end)
            yield "fit_problem", [name], source.fit_problem is not None
            yield "budget_episodes", [name], source.budget
            yield "budget_spent_episodes", [name], source.episodes_this_month


def _to_seconds(nanoseconds: int | None) -> float | None:
    return None if nanoseconds is None else nanoseconds / SECOND
