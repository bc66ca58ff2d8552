"""Queues the sources' advisory messages for publication, and runs their fleet comparisons."""

from collections.abc import Collection, Iterator

import msgspec
import structlog

from midwatch.daemon.monitoring.metrics import Metrics
from midwatch.daemon.store.journal import DeliverFleetResult
from midwatch.daemon.store.store import Store
from midwatch.engine.advisories.fleet import compare_fleet, find_ready_day
from midwatch.engine.advisories.message import AdvisoryMessage
from midwatch.engine.advisories.tracker import AdvisoryTracker

log = structlog.get_logger()
_QUEUED_COUNTS_NOTE = "advisory_counts"


class AdvisoryCoordinator:
    def __init__(self, store: Store, metrics: Metrics) -> None:
        self._store, self._metrics = store, metrics
        # By source: how many of its messages have been queued. A restart generates some again.
        self._queued_counts = store.database.get_note(_QUEUED_COUNTS_NOTE, dict[str, int], {})
        self._last_days: dict[str, int | None] = {}
        self._has_new_day = False

    def collect_messages(
        self, tracker: AdvisoryTracker, messages: list[AdvisoryMessage], recovering: bool
    ) -> None:
        """Queue `messages`, which were just drained from `tracker`."""
        if self._last_days.get(tracker.source) != tracker.last_day:
            self._last_days[tracker.source], self._has_new_day = tracker.last_day, True
        if recovering:
            new_count = tracker.message_count - self._queued_counts.get(tracker.source, 0)
            messages = messages[-new_count:] if new_count > 0 else []
        for message in messages:
            self._store.outbox.add(message)
            if message.state == "opened":
                self._metrics.advisories.labels(message.source).inc()
            log.info(
                f"advisory {message.state}",
                source=message.source,
                advisory_id=message.advisory_id,
                summary=message.summary,
            )
        if messages:
            self._queued_counts[tracker.source] = tracker.message_count
            self._store.database.set_note(_QUEUED_COUNTS_NOTE, self._queued_counts)

    def queue_open_advisories(self, tracker: AdvisoryTracker) -> None:
        """Announce the advisories that a seeded archive left open."""
        for message in tracker.list_messages():
            if message.state != "closed":
                self._store.outbox.add(msgspec.structs.replace(message, state="opened"))

    def withdraw_advisories(self, tracker: AdvisoryTracker) -> None:
        """Close the open advisories of a source that is being removed."""
        for message in tracker.list_messages():
            if message.state != "closed":
                closing_message = msgspec.structs.replace(
                    message,
                    message_id=f"{message.message_id}-withdrawn",
                    state="closed",
                    close_reason="no_data",
                    summary="Withdrawn, not recovered: the source was removed.",
                )
                self._store.outbox.add(closing_message)

    @property
    def has_new_day(self) -> bool:
        """True if a source has completed a day since the last call to `compare_sources`."""
        return self._has_new_day

    def compare_sources(
        self, trackers: Collection[AdvisoryTracker]
    ) -> Iterator[DeliverFleetResult]:
        """Yield the commands that are due. Each must be executed before the next is requested."""
        self._has_new_day = False
        while (day := find_ready_day(trackers)) is not None:
            for source, result in compare_fleet(trackers, day).items():
                yield DeliverFleetResult(source, result)
