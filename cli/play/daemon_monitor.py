"""Observes the daemon for `play`: which sources it receives live, and how far it has read."""

import http.client
import time
from collections.abc import Collection
from contextlib import closing, suppress

from prometheus_client.parser import text_string_to_metric_families

from midwatch.backtest.archives.diagnostics import quote_text
from midwatch.cli.options import print_notes
from midwatch.daemon.mqtt.discovery import find_online_daemons
from midwatch.daemon.settings.schema import Settings
from midwatch.daemon.web.discovery import (
    get_daemon_address,
    get_token_file,
    open_connection,
    read_token,
)
from midwatch.engine.errors import InputError

_TIMEOUT_SECONDS = 30.0
_POLL_SECONDS = 0.05
_RECENT_SECONDS = 30.0
_OBSERVATION_SECONDS = 3.0

# Each metric's values by source label, with "" for a metric that has no such label.
Metrics = dict[str, dict[str, float]]


class DaemonMonitor:
    def __init__(self, settings: Settings) -> None:
        self._heartbeats = find_online_daemons(settings)
        self._address = get_daemon_address(settings)
        self._headers = {}
        with suppress(InputError):  # Reads on loopback need no token.
            self._headers["Authorization"] = f"Bearer {read_token(get_token_file(settings))}"
        is_online = any(
            heartbeat.client_id == settings.mqtt.client_id for heartbeat in self._heartbeats
        )
        self._metrics = self._scrape_metrics() if is_online else None
        if not self._heartbeats:
            print_notes(["no daemon is on this broker now"])
        elif not self.is_reachable:
            print_notes(
                [f"no daemon responds at {self._address.url}, so play cannot match its rate"]
            )

    @property
    def is_reachable(self) -> bool:
        return self._metrics is not None

    def reject_live_sources(self, sources: Collection[str]) -> None:
        """Raise if any of `sources` is live: old timestamps would be learned as a recorder dump."""
        live = {
            name for heartbeat in self._heartbeats for name in heartbeat.live_sources
        }.intersection(sources)
        if live := live or self._find_sending_sources(sources):
            raise InputError(
                f"the daemon is receiving {quote_text(min(live))} live, and would mix the archive "
                "into its history. Play to another broker, or pass --force"
            )

    def _find_sending_sources(self, sources: Collection[str]) -> set[str]:
        """Return the `sources` whose samples keep arriving, unlike those of an earlier play.

        The heartbeat omits a live source whose clock is far from the wall clock.
        """
        before = self._metrics or {}
        recent = [
            name for name in sources if time.time() - _get_last_seen(before, name) < _RECENT_SECONDS
        ]
        deadline = time.monotonic() + _OBSERVATION_SECONDS
        while recent and time.monotonic() < deadline:
            time.sleep(5 * _POLL_SECONDS)
            current = self._scrape_metrics() or {}
            if sending := {
                name
                for name in recent
                if _get_last_seen(current, name) > _get_last_seen(before, name)
            }:
                return sending
        return set()

    def wait_for_messages(self, count: int, source: str) -> None:
        """Wait until the daemon has received `count` more messages and has no broker backlog.

        Other publishers' messages count too, so samples of `source` must also have stopped.
        """
        if (before := self._metrics) is None:
            return
        received_count, last_progress_time = 0.0, time.monotonic()
        current: Metrics | None = None
        while time.monotonic() - last_progress_time < _TIMEOUT_SECONDS:
            if (current := self._scrape_metrics()) and _sum_metric(current, "connected"):
                new_count = _sum_metric(current, "messages_total") - _sum_metric(
                    before, "messages_total"
                )
                restarted = new_count < 0 or _sum_metric(current, "started") != _sum_metric(
                    before, "started"
                )
                has_lag = _sum_metric(current, "lag_seconds") > 0
                if (new_count >= count or restarted) and not has_lag:
                    self._metrics = self._wait_until_idle(source, current)
                    self._report_rejects(before, self._metrics)
                    return
                if new_count > received_count or has_lag or _sum_metric(current, "backlog_samples"):
                    received_count, last_progress_time = new_count, time.monotonic()
            time.sleep(_POLL_SECONDS)
        if current and _sum_metric(current, "connected"):
            raise InputError(
                f"the daemon received only {received_count:,.0f} of the last {count:,} messages; "
                "check that it runs with these settings, and the broker's queue and access rules"
            )
        self._metrics = None
        print_notes(["the daemon is no longer reachable, so play cannot match its rate"])

    def _wait_until_idle(self, source: str, metrics: Metrics) -> Metrics:
        # With --force, the source may stay live.
        deadline = time.monotonic() + _OBSERVATION_SECONDS
        while time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS / 2)
            earlier, metrics = metrics, self._scrape_metrics() or metrics
            if _get_last_seen(earlier, source) == _get_last_seen(metrics, source):
                break
        return metrics

    def _report_rejects(self, before: Metrics, current: Metrics) -> None:
        name = "messages_rejected_total"
        if (rejected := _sum_metric(current, name) - _sum_metric(before, name)) > 0:
            print_notes(
                [f"the daemon rejected all or part of {rejected:,.0f} messages; its log says why"]
            )

    def _scrape_metrics(self) -> Metrics | None:
        url, _, certificate_file = self._address
        metrics: Metrics = {}
        try:
            with closing(open_connection(url, certificate_file, _TIMEOUT_SECONDS)) as connection:
                connection.request("GET", "/metrics", headers=self._headers)
                text = connection.getresponse().read().decode()
            for family in text_string_to_metric_families(text):
                for sample in family.samples:
                    name = sample.name.replace("process_start_time_seconds", "started")
                    values = metrics.setdefault(name.removeprefix("midwatch_"), {})
                    source = sample.labels.get("source", "")
                    values[source] = values.get(source, 0) + sample.value
        except OSError, ValueError, http.client.HTTPException:
            return None
        return metrics if "messages_total" in metrics else None


def _get_last_seen(metrics: Metrics, source: str) -> float:
    return metrics.get("last_heard_timestamp_seconds", {}).get(source, 0)


def _sum_metric(metrics: Metrics, name: str) -> float:
    return sum(metrics.get(name, {}).values())
