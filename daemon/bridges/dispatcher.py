"""Delivers the outbox to the bridges, with one thread each, so that a failure delays no other."""

import hashlib
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from midwatch.daemon.bridges.protocol import Bridge, RejectedError, UnreachableError
from midwatch.daemon.monitoring.metrics import Metrics
from midwatch.daemon.runtime.backoff import ExponentialBackoff
from midwatch.daemon.runtime.problems import ProblemRegistry
from midwatch.daemon.runtime.wakeup import Waker
from midwatch.daemon.settings.schema import BridgeSettings
from midwatch.daemon.store.outbox import (
    MQTT_RECEIVER,
    REMOVED_RECEIVER_RETENTION,
    Outbox,
    OutboxEntry,
    get_bridge_receiver,
)
from midwatch.engine.errors import InputError
from midwatch.engine.message import EpisodeMessage
from midwatch.engine.times import HOUR, format_duration
lazy from midwatch.daemon.bridges.registry import open_bridge

_ENTRIES_PER_READ = 200
_INITIAL_RETRY_SECONDS, _MAX_RETRY_SECONDS = 0.25, 30.0


class BridgeDispatcher:
    def __init__(
        self, outbox: Outbox, metrics: Metrics, problems: ProblemRegistry, waker: Waker
    ) -> None:
        self._outbox, self._metrics, self._problems, self._waker = outbox, metrics, problems, waker
        self._workers: dict[str, _BridgeWorker] = {}
        self._reported_receivers: set[str] = set()

    def configure_bridges(self, configured: dict[str, BridgeSettings]) -> None:
        """Replace all bridges. If one cannot be opened, raises InputError and changes nothing."""
        bridges = {name: open_bridge(settings) for name, settings in configured.items()}
        self.close()
        destinations = {
            get_bridge_receiver(name): _digest_destination(settings)
            for name, settings in configured.items()
        }
        self._outbox.set_receivers({MQTT_RECEIVER: MQTT_RECEIVER} | destinations)
        for name, bridge in bridges.items():
            cursor = self._outbox.get_cursor(get_bridge_receiver(name))
            self._workers[name] = _BridgeWorker(
                name, bridge, cursor, self._metrics, self._problems, self._waker
            )

    def report_removed_receivers(self) -> None:
        """List a problem for each removed bridge whose undelivered messages are still kept."""
        self._outbox.expire_removed_receivers(time.time_ns())
        removed = self._outbox.removed_receivers
        for name in self._reported_receivers - removed.keys():
            self._problems.clear("bridge", f"{name}/removed")
        for name, receiver in removed.items():
            text = (
                f"{name} was removed with {receiver.pending_count} undelivered messages; restore "
                f"its name or url within {format_duration(REMOVED_RECEIVER_RETENTION)} of the "
                "removal to deliver them"
            )
            self._problems.report_problem("bridge", text, f"{name}/removed")
        self._reported_receivers = set(removed)

    def poll_bridges(self, get_active_episodes: Callable[[], list[EpisodeMessage]]) -> None:
        """Advance each bridge's cursor and refill its queue. Called from the main loop."""
        for name, worker in self._workers.items():
            self._outbox.advance_cursor(get_bridge_receiver(name), worker.last_delivered)
            if worker.queue:
                continue
            if entries := self._outbox.read_after(worker.last_enqueued, _ENTRIES_PER_READ):
                worker.enqueue_entries(entries)
            elif worker.is_refresh_due():
                worker.enqueue_refresh(get_active_episodes())

    def close(self) -> None:
        for name, worker in self._workers.items():
            worker.stop()
            self._outbox.advance_cursor(get_bridge_receiver(name), worker.last_delivered)
            self._problems.clear("bridge", get_bridge_receiver(name), quiet=True)
        self._workers = {}


def _digest_destination(settings: BridgeSettings) -> str:
    """The URL may contain a secret, so only its digest is stored."""
    address = f"{settings.type} {settings.url} {settings.instance}"
    return hashlib.sha256(address.encode()).hexdigest()


@dataclass(frozen=True)
class _Refresh:
    active: list[EpisodeMessage]


class _BridgeWorker:
    """The main loop appends to `queue` only when it is empty; only the thread removes from it."""

    def __init__(
        self,
        name: str,
        bridge: Bridge,
        cursor: int,
        metrics: Metrics,
        problems: ProblemRegistry,
        waker: Waker,
    ) -> None:
        self.last_enqueued = self.last_delivered = cursor  # Outbox sequence numbers.
        self.queue: deque[OutboxEntry | _Refresh] = deque()
        self._name, self._bridge = name, bridge
        self._metrics, self._problems, self._waker = metrics, problems, waker
        self._next_refresh = 0.0  # On the monotonic clock.
        self._work_available, self._stopped = threading.Event(), threading.Event()
        threading.Thread(target=self._process_queue, name=f"bridge {name}", daemon=True).start()

    def enqueue_entries(self, entries: list[OutboxEntry]) -> None:
        self.last_enqueued = entries[-1].sequence_number
        self.queue.extend(entries)
        self._work_available.set()

    def is_refresh_due(self) -> bool:
        interval = self._bridge.refresh_interval_seconds
        return interval is not None and time.monotonic() >= self._next_refresh

    def enqueue_refresh(self, active: list[EpisodeMessage]) -> None:
        self._next_refresh = time.monotonic() + (self._bridge.refresh_interval_seconds or 0)
        self.queue.append(_Refresh(active))
        self._work_available.set()

    def stop(self) -> None:
        self._stopped.set()
        self._work_available.set()

    def _process_queue(self) -> None:
        backoff = ExponentialBackoff(_INITIAL_RETRY_SECONDS, _MAX_RETRY_SECONDS)
        while not self._stopped.is_set():
            if not self.queue:
                self._waker.wake_loop()
                self._work_available.wait()
                self._work_available.clear()
            elif self._deliver_item(self.queue[0]):
                self.queue.popleft()
                backoff.reset()
            else:
                if isinstance(self.queue[0], _Refresh):  # It would be outdated by the next retry.
                    self.queue.popleft()
                    self._next_refresh = 0.0
                self._stopped.wait(backoff.next_delay())
        self._bridge.close()

    def _deliver_item(self, item: OutboxEntry | _Refresh) -> bool:
        """Return True if `item` was delivered or dropped, and False if it must be retried."""
        receiver = get_bridge_receiver(self._name)
        try:
            if isinstance(item, _Refresh):
                self._bridge.refresh_active(item.active)
            elif isinstance(item.message, EpisodeMessage):
                self._bridge.send(item.message)
            else:  # An advisory pages nobody, and says nothing about the receiver's health.
                self.last_delivered = item.sequence_number
                return True
            self._problems.clear("bridge", receiver)
        except (UnreachableError, InputError) as error:
            if not self._stopped.is_set():
                self._problems.report_problem("bridge", f"bridge {self._name!r}: {error}", receiver)
            return False
        except Exception as error:  # Whatever the cause, one message must not block the rest.
            self._metrics.undeliverable.inc()
            cause = error if isinstance(error, RejectedError) else type(error).__name__
            text = f"bridge {self._name!r} dropped a message: {cause}"
            self._problems.report_problem("bridge", text, f"{receiver}/dropped", HOUR)
        if isinstance(item, OutboxEntry):
            self.last_delivered = item.sequence_number
        return True
