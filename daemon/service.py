"""The main loop. Each iteration receives, evaluates, commits, publishes and acknowledges."""

import hashlib
import select
import shutil
import socket
import time
from collections.abc import Callable
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Literal

import msgspec
import structlog

from midwatch.daemon.bridges.dispatcher import BridgeDispatcher
from midwatch.daemon.monitoring.metrics import Metrics
from midwatch.daemon.mqtt.connection import wait_until_readable
from midwatch.daemon.mqtt.heartbeat import Heartbeat
from midwatch.daemon.mqtt.liveness import IntakeMonitor
from midwatch.daemon.mqtt.publisher import Publisher
from midwatch.daemon.mqtt.session import MqttSession
from midwatch.daemon.payloads.messages import RawMessage, RebirthRequest
from midwatch.daemon.runtime import systemd
from midwatch.daemon.runtime.call_queue import CallQueue
from midwatch.daemon.runtime.problems import ProblemRegistry
from midwatch.daemon.runtime.status import FAILING_KINDS, AuditRecord, DaemonStatus, Health, Problem
from midwatch.daemon.runtime.wakeup import Waker
from midwatch.daemon.settings.schema import Settings
from midwatch.daemon.sources.checkpointer import Checkpointer
from midwatch.daemon.sources.condition_recorder import ConditionRecorder
from midwatch.daemon.sources.coverage_monitor import CoverageMonitor
from midwatch.daemon.sources.manager import SourceManager
from midwatch.daemon.sources.scoring_pause import ScoringPause
from midwatch.daemon.store.journal import Command
from midwatch.daemon.store.outbox import MQTT_RECEIVER
from midwatch.daemon.store.store import Store
from midwatch.daemon.training.scheduler import TrainingScheduler
from midwatch.engine.errors import InputError
from midwatch.engine.status import SourceStatus
from midwatch.engine.times import MINUTE, SECOND

log = structlog.get_logger()
# Above either limit, intake pauses and telemetry queues at the broker.
MAX_BACKLOG_SAMPLES = 2_000_000
_MAX_JOURNAL_RATIO = 4  # Journal size divided by the size that triggers a checkpoint round.
_TICK_INTERVAL_SECONDS = 0.25
_MAINTENANCE_INTERVAL_SECONDS = 1.0
_DRAIN_TIMEOUT_SECONDS = 2.0  # For each publishing step of a shutdown.
_REBIRTH_INTERVAL_SECONDS = 60.0  # So that an unstable connection does not flood the nodes.
_OVERLOAD_LAG_SECONDS = 60.0
_STALL_TIMEOUT_SECONDS = 30.0
_LIVE_SOURCE_TOLERANCE = 10 * MINUTE  # Of a source's clock and last arrival, from the wall clock.
_MAX_SYSTEMD_STATUS_LENGTH = 500


class Service:
    def __init__(self, settings: Settings, store: Store, waker: Waker) -> None:
        self.store, self._waker = store, waker
        self.metrics, self.problems = Metrics(), ProblemRegistry()
        self._version, self._started_at = version("midwatch"), time.time_ns()
        location = f"{socket.gethostname()}:{store.root.resolve()}"
        self._instance_id = hashlib.sha256(location.encode(errors="replace")).hexdigest()[:16]
        self._dispatcher = BridgeDispatcher(store.outbox, self.metrics, self.problems, waker)
        self._dispatcher.configure_bridges(settings.bridges)
        self._recorder = ConditionRecorder(store)
        self.sources = SourceManager(settings, store, self.metrics, self.problems)
        self._checkpointer = Checkpointer(self.sources, store, self.metrics, self.problems, waker)
        self._recorder.record_start(self.sources)
        self._coverage = CoverageMonitor(self.sources, self.problems)
        self.scoring_pause = ScoringPause(self.sources, self.problems, MAX_BACKLOG_SAMPLES)
        self._scheduler = TrainingScheduler(self.sources, self.metrics, self.problems, waker)
        self._session = MqttSession(
            settings,
            self._instance_id,
            self._build_will_payload,
            store.database,
            self.problems,
            waker,
        )
        self._publisher = Publisher(self._session, self.sources, store.outbox, self.problems)
        self._intake_monitor = IntakeMonitor(settings, self.problems)
        self._session.on_subscribed = self._on_subscribed
        self._next_tick_at = self._next_maintenance_at = self._next_heartbeat_at = 0.0
        self._stopping = self._needs_rebirths = False
        self._next_rebirths_at = 0.0
        # The problem texts and the source count at the last heartbeat.
        self._published_summary: tuple[list[str], int] | None = None
        self._checkpoint_if_settings_changed()
        self.calls = CallQueue(waker)

    def run_iteration(self) -> None:
        if paused := self._is_intake_paused():
            self._session.lag.record_backlog()
        is_readable, intake_started_at = self._wait_for_events(not paused), time.monotonic()
        if is_readable:
            self._ingest_messages(self._session.receive_batch())
        elif paused:
            self._ingest_messages(self._session.receive_for_keepalive())
        intake_seconds = time.monotonic() - intake_started_at
        self._session.poll_connection()
        self.calls.run_pending()
        if is_resuming := self.scoring_pause.resume_sources(intake_seconds):
            self._waker.wake_loop()
        if not self.scoring_pause.is_compiling:
            self._scheduler.collect_result()
        if time.monotonic() >= self._next_tick_at:
            self._advance_wall_clock()
        if time.monotonic() >= self._next_maintenance_at:
            self._run_maintenance()
        committed = self._checkpointer.commit()
        self._publisher.publish_pending()
        self._dispatcher.poll_bridges(self.sources.get_active_episodes)
        if committed:
            self._session.acknowledge()
        client = self._session.client
        has_messages = not paused and client is not None and wait_until_readable(client, 0)
        is_busy = has_messages or is_resuming
        self._checkpointer.step(self._scheduler.training_source, is_busy=is_busy)
        self._scheduler.start_next_job()

    def execute_command(self, command: Command, record: AuditRecord) -> None:
        """Execute an operator's `command`, and commit it together with its audit `record`."""
        self.stage_command(command, record)
        log.info("action", **msgspec.to_builtins(record))
        self.commit_commands()

    def stage_command(self, command: Command, record: AuditRecord) -> None:
        """Execute `command`, and queue it and `record` for the next commit."""
        self.sources.execute_command(command)
        self.sources.invalidate_active_list(command.source)
        self.store.event_log.add_audit_record(record)

    def commit_commands(self) -> None:
        if not self._checkpointer.commit():
            raise InputError("it took effect, but a restart may undo it: the disk write failed")

    def apply_settings(self, settings: Settings) -> None:
        """Raises InputError, with nothing changed, if a bridge cannot be opened."""
        self._dispatcher.configure_bridges(settings.bridges)
        self.sources.apply_settings(settings)
        self._session.apply_settings(settings)
        self._intake_monitor.apply_settings(settings)
        self._checkpoint_if_settings_changed()

    def get_health(self) -> Health:
        """Thread-safe, so that it can report a stalled main loop."""
        problems = self.problems.get_problems()
        if (stalled_seconds := self.calls.seconds_since_poll) > _STALL_TIMEOUT_SECONDS:
            since = time.time_ns() - round(stalled_seconds * SECOND)
            problems.append(Problem("stuck", "the main loop is making no progress", since))
        return Health(not any(problem.kind in FAILING_KINDS for problem in problems), problems)

    def get_status(self, source_statuses: list[SourceStatus] | None = None) -> DaemonStatus:
        """`source_statuses` are those of every source, if the caller already has them."""
        sources = self.sources.values()
        return DaemonStatus(
            version=self._version,
            client_id=self.sources.settings.mqtt.client_id,
            started_at=self._started_at,
            now=time.time_ns(),
            health=self.get_health(),
            connected=self._session.is_receiving,
            behind=self._session.lag.seconds if self._session.subscribed else 0.0,
            training=self._scheduler.training_source,
            outbox=self.store.outbox.count_pending(),
            journal_bytes=self.store.journal.size_bytes,
            history_bytes=sum(
                managed.history.size_bytes + managed.scores.size_bytes for managed in sources
            ),
            history_cap=int(self.sources.settings.history.max_size),
            disk_free=shutil.disk_usage(self.store.root).free,
            sources=source_statuses or [managed.source.get_status() for managed in sources],
            sources_over_cap=list(self.sources.names_over_cap),
        )

    def count_unpublished_messages(self) -> int:
        """Return zero while the broker cannot take any."""
        is_connected = self._session.is_receiving
        return self.store.outbox.count_pending()[MQTT_RECEIVER] if is_connected else 0

    def shut_down(self) -> bool:
        """Publish pending messages and an offline heartbeat, then checkpoint every source.

        Returns False if the checkpoint could not be written.
        """
        self._publisher.flush_active_lists()
        self._run_until(lambda: self._publisher.is_idle and not self.scoring_pause.resume_sources())
        self._stopping = True
        self._publisher.publish_heartbeat(self._build_heartbeat("offline"))
        self._run_until(lambda: self._publisher.is_idle)
        self._session.close()
        self._dispatcher.close()
        self._recorder.record_stop(self.sources)
        self.store.outbox.save_cursors()
        return self._checkpointer.checkpoint_all() and self._checkpointer.commit()

    def close(self) -> None:
        self._scheduler.close()
        self._checkpointer.close()

    def _run_until(self, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + _DRAIN_TIMEOUT_SECONDS
        while self._session.connection and not condition() and time.monotonic() < deadline:
            self.run_iteration()

    def _is_intake_paused(self) -> bool:
        backlog = sum(managed.source.backlog for managed in self.sources.fit_queue)
        journal_ratio = self.store.journal.size_bytes / self._checkpointer.journal_limit_bytes
        return backlog > MAX_BACKLOG_SAMPLES or journal_ratio > _MAX_JOURNAL_RATIO

    def _wait_for_events(self, receiving: bool) -> bool:
        """Block until there is work. Return True if `receiving` and the MQTT socket is ready."""
        client, started_at = self._session.client, time.monotonic()
        next_timer_at = min(self._next_tick_at, self._next_maintenance_at)
        timeout_seconds = min(next_timer_at - started_at, self._session.seconds_until_retry)
        poller = select.poll()
        poller.register(self._waker.reader, select.POLLIN)
        if client and (client_socket := client.socket()):
            if receiving and wait_until_readable(client, 0):
                return True
            if event_mask := select.POLLIN * receiving | select.POLLOUT * client.want_write():
                poller.register(client_socket.fileno(), event_mask)
        timeout_ms = 0 if self._checkpointer.has_work else max(timeout_seconds, 0) * 1000
        ready_events = dict(poller.poll(timeout_ms))
        if ready_events.pop(self._waker.reader.fileno(), None):
            self._waker.reset()
        if receiving and self._session.subscribed and not self.store.database.has_pending_writes:
            self._session.lag.record_idle_time(time.monotonic() - started_at)
        return receiving and bool(ready_events)

    def _ingest_messages(self, messages: list[RawMessage]) -> None:
        if messages:
            self._intake_monitor.record_messages(messages)
            requests = self.sources.ingest_messages(
                messages, time.time_ns(), self.scoring_pause.defer_scoring
            )
            self._send_rebirth_requests(requests)

    def _send_rebirth_requests(self, requests: list[RebirthRequest]) -> None:
        if client := self._session.client:
            for request in requests:
                client.publish(request.topic, request.payload)

    def _advance_wall_clock(self) -> None:
        now, session = time.monotonic(), self._session
        self._next_tick_at = now + _TICK_INTERVAL_SECONDS
        # Silence is not evaluated while the daemon cannot receive, nor just after it connects,
        # when the publishers may still be reconnecting.
        grace_seconds = self.sources.settings.mqtt.keepalive / SECOND / 6
        if not session.is_receiving or session.lag.seconds or self.problems.has_problem("disk"):
            return
        self._intake_monitor.check_silence(session.receiving_since, bool(self.sources))
        if now - session.receiving_since > grace_seconds:
            self.sources.advance_wall_clock(time.time_ns())

    def _run_maintenance(self) -> None:
        now, session = time.monotonic(), self._session
        self._next_maintenance_at = now + _MAINTENANCE_INTERVAL_SECONDS
        systemd.send_notification("WATCHDOG=1")
        if session.subscribed and session.lag.seconds > _OVERLOAD_LAG_SECONDS:
            text = "telemetry arrives faster than it is processed"
            self.problems.report_problem("overload", text)
        else:
            self.problems.clear("overload")
        self._coverage.update_problems()
        self._dispatcher.report_removed_receivers()
        if self._needs_rebirths and session.subscribed and now >= self._next_rebirths_at:
            self._needs_rebirths, self._next_rebirths_at = False, now + _REBIRTH_INTERVAL_SECONDS
            self._send_rebirth_requests(self.sources.decoder.list_rebirth_requests(time.time_ns()))
        if not self.store.database.has_pending_writes:
            self.store.outbox.save_cursors()
        problems = self.get_health().problems
        self._recorder.record_conditions(self.sources, problems)
        problem_texts = [problem.text for problem in problems]
        summary = (problem_texts, len(self.sources))
        heartbeat_due = summary != self._published_summary or now >= self._next_heartbeat_at
        if heartbeat_due and not self._stopping:
            self._published_summary = summary
            self._next_heartbeat_at = now + self.sources.settings.alerts.heartbeat / SECOND
            self._publisher.publish_heartbeat(self._build_heartbeat("online"))
            text = "; ".join(problem_texts) or f"watching {len(self.sources)} sources"
            status_line = " ".join(text.split())[:_MAX_SYSTEMD_STATUS_LENGTH]
            systemd.send_notification(f"STATUS={status_line}")

    def _on_subscribed(self) -> None:
        self.metrics.connections.inc()
        self._publisher.reset()
        self._next_heartbeat_at = self._next_maintenance_at = 0.0
        self._needs_rebirths = True

    def _build_heartbeat(self, state: Literal["online", "offline"]) -> Heartbeat:
        settings = self.sources.settings
        heartbeat = Heartbeat(
            state=state,
            client_id=settings.mqtt.client_id,
            instance=self._instance_id,
            time=datetime.now(UTC),
            every=settings.alerts.heartbeat / SECOND,
        )
        if state == "offline":
            return heartbeat
        health, now = self.get_health(), time.time_ns()
        live_sources = [
            managed.name
            for managed in self.sources.values()
            if all(
                abs(now - (timestamp or 0)) < _LIVE_SOURCE_TOLERANCE
                for timestamp in (managed.source.clock_time, managed.source.last_received)
            )
        ]
        problem_texts = [problem.text for problem in health.problems]
        return msgspec.structs.replace(
            heartbeat, healthy=health.ok, problems=problem_texts, live_sources=live_sources
        )

    def _build_will_payload(self) -> bytes:
        return msgspec.json.encode(self._build_heartbeat("offline"))

    def _checkpoint_if_settings_changed(self) -> None:
        """The journal is replayed with its baseline's settings, so a change needs a new one."""
        if self.sources.create_baseline().settings != self.store.journal.baseline.settings:
            self._checkpointer.checkpoint_all()
