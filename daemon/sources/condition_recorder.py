"""Records the daemon's downtime and problems, unscored channels and model changes."""

import time
from collections.abc import Collection, Iterable

from midwatch.daemon.runtime.status import Problem
from midwatch.daemon.sources.managed_source import ManagedSource
from midwatch.daemon.sources.manager import SourceManager
from midwatch.daemon.store.condition_log import ALL_SOURCES, Condition, ConditionLog, LastSeen
from midwatch.daemon.store.store import Store
from midwatch.engine.status import SourceStatus
from midwatch.engine.times import HOUR, SECOND, format_time

# Each record of being alive is a disk write. Downtime after a crash is overstated by up to this.
_LAST_SEEN_INTERVAL = 30 * SECOND
_STALL_DURATION = 30 * SECOND  # As for the health check.
_SOURCE_POLL_INTERVAL = 10 * SECOND
_POLL_BUDGET_SECONDS = 0.01  # For each call, so that a large fleet does not delay the main loop.
_MAX_LISTED_NAMES = 10
_UNSCORED_REASONS = {
    "warming_up": "warming up, so only configured limits applied",
    "stale": "stale",
    "excluded": "excluded from learned detection",
}


class ConditionRecorder:
    def __init__(self, store: Store) -> None:
        """Construct this before the journal is replayed, which may add messages."""
        self._store, self._log = store, ConditionLog(store.database)
        self._open_conditions: dict[str, set[Condition]] = {}  # By source.
        self._statuses: dict[str, SourceStatus] = {}
        self._poll_times: dict[str, int] = {}
        self._dated_sequence_number = -1
        self._last_seen_at = self._next_prune_at = self._recorded_at = 0
        self._log.date_new_messages(None)  # Those of a seeded or imported source.

    def record_start(self, sources: SourceManager) -> None:
        now = self._recorded_at = time.time_ns()
        if last_seen := self._log.get_last_seen():
            cause = "was stopped" if last_seen.is_orderly_stop else "ended unexpectedly"
            text = f"the daemon was not running: it {cause}"
            self._log.end_all_conditions(last_seen.time)
            self._log.add_condition(Condition(ALL_SOURCES, "downtime", text), last_seen.time, now)
        else:
            text = "there is no record of monitoring before this time"
            self._log.add_condition(Condition(ALL_SOURCES, "first_start", text), 0, now)
        self._log.set_last_seen(LastSeen(now, is_orderly_stop=False))
        for managed in sources.values():
            self._statuses[managed.name] = managed.source.get_status()

    def record_conditions(self, sources: SourceManager, problems: Iterable[Problem]) -> None:
        """The main loop calls this about once a second."""
        now, deadline = time.time_ns(), time.monotonic() + _POLL_BUDGET_SECONDS
        if now - self._recorded_at > _STALL_DURATION:
            text = "the daemon made no progress, or its host was suspended"
            self._log.add_condition(Condition(ALL_SOURCES, "stuck", text), self._recorded_at, now)
        self._recorded_at = now
        current = {Condition(ALL_SOURCES, problem.kind, problem.text) for problem in problems}
        self._replace_conditions(ALL_SOURCES, current, now)
        for managed in sorted(sources.values(), key=self._get_poll_time):
            is_due = abs(now - self._get_poll_time(managed)) >= _SOURCE_POLL_INTERVAL
            if not is_due or time.monotonic() > deadline:
                break
            self._poll_source(managed, now)
        self._date_messages(now)
        if abs(now - self._last_seen_at) >= _LAST_SEEN_INTERVAL:
            self._last_seen_at = now
            self._log.set_last_seen(LastSeen(now, is_orderly_stop=False))
        if now >= self._next_prune_at:
            self._next_prune_at = now + HOUR
            self._log.prune_rows()

    def record_stop(self, sources: SourceManager) -> None:
        now = time.time_ns()
        for managed in sources.values():
            self._poll_source(managed, now)
        self._date_messages(now)
        self._log.set_last_seen(LastSeen(now, is_orderly_stop=True))

    def _get_poll_time(self, managed: ManagedSource) -> int:
        return self._poll_times.get(managed.name, 0)

    def _date_messages(self, now: int) -> None:
        if (number := self._store.outbox.last_sequence_number) != self._dated_sequence_number:
            self._dated_sequence_number = number
            self._log.date_new_messages(now)

    def _poll_source(self, managed: ManagedSource, now: int) -> None:
        name, status = managed.name, managed.source.get_status()
        previous = self._statuses.get(name)
        if status.model and status.model != (previous and previous.model):
            replaced = (
                f"replaced {previous.model}" if previous and previous.model else "is the first"
            )
            data_end = format_time(status.model_data_end or 0)
            text = f"model {status.model} {replaced}; it was fitted on data up to {data_end}"
            self._log.add_condition(Condition(name, "model", text), now, now)
        # Listing the channels is slow, so it is done only when their counts change.
        if name not in self._poll_times or not previous or previous.coverage != status.coverage:
            channels = managed.source.get_status(include_channels=True).channels
            current = {
                Condition(name, kind, _describe_channels(names, _UNSCORED_REASONS[kind]))
                for kind in ("warming_up", "stale", "excluded")
                if (names := [channel.name for channel in channels if channel.coverage == kind])
            }
            self._replace_conditions(name, current, now)
        self._statuses[name], self._poll_times[name] = status, now

    def _replace_conditions(self, source: str, current: set[Condition], now: int) -> None:
        previous = self._open_conditions.get(source, set())
        for condition in previous - current:
            self._log.end_condition(condition, now)
        for condition in sorted(current - previous):
            self._log.add_condition(condition, now)
        self._open_conditions[source] = current


def _describe_channels(names: Collection[str], reason: str) -> str:
    subject = "1 channel was" if len(names) == 1 else f"{len(names):,} channels were"
    listed = ", ".join(sorted(names)[:_MAX_LISTED_NAMES])
    return f"{subject} {reason}: {listed}{', ...' if len(names) > _MAX_LISTED_NAMES else ''}"
