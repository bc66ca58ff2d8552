"""Persists the sources' state: commits, checkpoints and history compaction.

A checkpoint round handles one source at a time. The main loop only captures its snapshot and
commits; a background thread writes the files, so that alarms are delayed little.
"""

import threading
import time
from concurrent.futures import Future, wait
from pathlib import Path
from typing import NamedTuple

from midwatch.daemon.monitoring.metrics import Metrics
from midwatch.daemon.runtime.problems import ProblemRegistry
from midwatch.daemon.runtime.wakeup import Waker
from midwatch.daemon.sources.managed_source import ManagedSource, PreparedCheckpoint
from midwatch.daemon.sources.manager import SourceManager
from midwatch.daemon.store import compaction
from midwatch.daemon.store.directory import lock_data_files
from midwatch.daemon.store.history import ParquetHistory
from midwatch.daemon.store.journal import Baseline
from midwatch.daemon.store.segments import Segment
from midwatch.daemon.store.store import Store
from midwatch.engine.times import DAY, SECOND

_MIN_JOURNAL_LIMIT_BYTES = 32 * 2**20  # The journal limit bounds the duration of a restart.
_USABLE_CAP_FRACTION = 7 / 8  # The rest of history.max_size is for the next flush and for a merge.
_RETRY_DELAY_SECONDS = 1.0
# While messages are waiting, a round advances only this often.
_BUSY_STEP_INTERVAL_SECONDS = 0.25
# A round writes at most this many bytes of snapshots for each byte of the journal.
_MAX_WRITE_AMPLIFICATION = 8


class _WriteJob(NamedTuple):
    managed: ManagedSource
    prepared: PreparedCheckpoint
    result: Future[None]


class _MergeJob(NamedTuple):
    history: ParquetHistory
    segments: list[Segment]
    result: Future[Path | None]


class Checkpointer:
    def __init__(
        self,
        sources: SourceManager,
        store: Store,
        metrics: Metrics,
        problems: ProblemRegistry,
        waker: Waker,
        *,
        deletes_history: bool = True,
    ) -> None:
        """Unless `deletes_history`, `history.retention` and `history.max_size` are not applied."""
        self._deletes_history = deletes_history
        self._sources, self._store = sources, store
        self._metrics, self._problems, self._waker = metrics, problems, waker
        self._baseline: Baseline | None = None  # Set while a checkpoint round is in progress.
        self._dirty_sources: list[ManagedSource] = []
        self._write: _WriteJob | None = None
        self._has_obsolete_entries = True  # A crash may have interrupted their deletion.
        self._round_started_at = self._stepped_at = time.monotonic()
        self._retry_commit_at = self._retry_step_at = 0.0  # Retry times after a failure.
        self._merge_candidates: set[ParquetHistory] = set()
        self._merge: _MergeJob | None = None
        self._closing = threading.Event()
        self.journal_limit_bytes = self._compute_journal_limit()  # Exceeding it starts a round.

    @property
    def has_work(self) -> bool:
        """True if `step` should be called again without waiting."""
        if self._write and not self._write.result.done():
            return False
        return not self.is_idle and time.monotonic() >= self._retry_step_at

    @property
    def is_idle(self) -> bool:
        """False during a round, and until the journal entries that it covers are deleted."""
        return self._baseline is None and not self._has_obsolete_entries

    def commit(self) -> bool:
        """Commit pending writes. Return True if every applied journal entry is on disk."""
        database = self._store.database
        if database.has_pending_writes and time.monotonic() >= self._retry_commit_at:
            try:
                database.commit()
            except OSError as error:
                self._retry_commit_at = time.monotonic() + _RETRY_DELAY_SECONDS
                self._report_write_error("journal", error)
        if not database.has_pending_writes:
            self._problems.clear("disk", "journal")
        return not database.has_pending_writes

    def step(self, training_source: str | None, *, is_busy: bool = False) -> None:
        """Do one unit of pending work. No merge replaces the files of `training_source`.

        `is_busy` means that messages or scoring are waiting, which then have priority.
        """
        now = time.monotonic()
        if is_busy and now - self._stepped_at < _BUSY_STEP_INTERVAL_SECONDS:
            return
        interval_seconds = self._sources.settings.history.flush_every / SECOND
        overdue = (
            now - self._round_started_at >= interval_seconds
            or self._store.journal.size_bytes >= self.journal_limit_bytes
        )
        if self.is_idle and overdue:
            self._begin_round()
        can_finish_merge = (
            self._merge is not None
            and self._merge.result.done()
            and self._merge.history.source != training_source
        )
        if self.has_work or (can_finish_merge and now >= self._retry_step_at):
            self._stepped_at = now
            try:
                with lock_data_files(self._store.root, wait=False):
                    if can_finish_merge:
                        self._finish_merge()
                    else:
                        self._advance_round()
            except OSError as error:
                self._retry_step_at = now + _RETRY_DELAY_SECONDS
                if not isinstance(error, BlockingIOError):  # A backup has the lock.
                    self._report_write_error("history", error)
        if self._merge is None and self._merge_candidates:
            self._start_merge(self._merge_candidates.pop())

    def checkpoint_all(self) -> bool:
        """Run a complete round. If a write fails, return False; `step` then retries."""
        self._begin_round()
        try:
            with lock_data_files(self._store.root, wait=True):
                while not self.is_idle:
                    self._advance_round()
        except OSError as error:
            self._report_write_error("history", error)
        return self._baseline is None

    def close(self) -> None:
        self._closing.set()
        if self._write:
            wait([self._write.result])
        if self._merge:
            wait([self._merge.result])

    def _compute_journal_limit(self) -> int:
        """Scale with checkpoint size: a fixed limit makes the cost quadratic in source count."""
        checkpoint_bytes = sum(managed.checkpoint_bytes for managed in self._sources.values())
        return max(_MIN_JOURNAL_LIMIT_BYTES, checkpoint_bytes // _MAX_WRITE_AMPLIFICATION)

    def _report_write_error(self, component: str, error: OSError) -> None:
        text = f"cannot write the {component} in {self._store.root}: {error.strerror or error}"
        self._problems.report_problem("disk", text, component)

    def _begin_round(self) -> None:
        self._round_started_at = time.monotonic()
        baseline = self._sources.create_baseline()
        self._dirty_sources = [managed for managed in self._sources.values() if managed.is_dirty]
        if self._dirty_sources or baseline != self._store.journal.baseline:
            self._baseline = baseline

    def _advance_round(self) -> None:
        """Block if files are being written."""
        if self._write:
            self._finish_write(self._write)
        elif self._dirty_sources:
            managed = self._dirty_sources.pop()
            prepared = managed.prepare_checkpoint()
            result = self._waker.run_in_background(prepared.write_files)
            self._write = _WriteJob(managed, prepared, result)
        elif self._baseline:
            self._store.journal.truncate_to_baseline(self._baseline)
            self._baseline, self.journal_limit_bytes = None, self._compute_journal_limit()
            self._has_obsolete_entries = True
            self._store.event_log.flush_and_prune()
            self._store.database.commit()
            self._problems.clear("disk", "history")
            self._enforce_cap()
        else:
            self._has_obsolete_entries = self._store.journal.delete_obsolete_entries()
            self._problems.clear("disk", "history")

    def _finish_write(self, job: _WriteJob) -> None:
        if job.result.exception():  # The next step captures the source again.
            self._write, job.managed.is_dirty = None, True
            if job.managed not in self._dirty_sources:
                self._dirty_sources.append(job.managed)
        try:
            job.result.result()
            job.managed.commit_checkpoint(job.prepared)
        except OSError:
            self._enforce_cap()  # So that reloading a lower cap frees disk space.
            raise
        self._write = None
        self._compact_history(job.managed)

    def _enforce_cap(self) -> None:
        if not self._deletes_history:
            return
        histories = [
            history
            for managed in self._sources.values()
            for history in (managed.history, managed.scores)
        ]
        max_bytes = int(_USABLE_CAP_FRACTION * self._sources.settings.history.max_size)
        previous_segments = {
            managed: list(managed.history.segments) for managed in self._sources.values()
        }
        # A segment's time range is read from its file, so it must be read before the deletion.
        is_over_cap = sum(history.size_bytes for history in histories) > max_bytes
        end_times = {
            segment.path: segment.max_time
            for segments in previous_segments.values()
            for segment in segments
            if is_over_cap
        }
        self._metrics.capped_history_bytes.inc(compaction.enforce_cap(histories, max_bytes))
        for managed, segments in previous_segments.items():
            if deleted := segments[: len(segments) - len(managed.history.segments)]:
                deleted_until = max(end_times[segment.path] for segment in deleted)
                managed.source.record_capped_history(deleted_until)
                managed.is_dirty = True

    def _compact_history(self, managed: ManagedSource) -> None:
        retention = self._sources.settings.history.retention
        source_time = managed.source.clock_time
        if source_time is not None and (fit_request := managed.source.pending_fit):
            # During a backlog the source's clock is far ahead of the pending training window.
            source_time = min(source_time, fit_request.start + retention)
        for history in (managed.history, managed.scores):
            if source_time is not None and self._deletes_history:
                compaction.delete_expired(history, retention, source_time, time.time_ns())
            for path in compaction.quarantine_damaged(history):
                text = f"the history file {path} was unreadable, and has been renamed"
                self._problems.report_problem("state", text, "history", DAY)
            self._merge_candidates.add(history)

    def _start_merge(self, history: ParquetHistory) -> None:
        if segments := compaction.select_merge(history, self._sources.settings.history):
            result = self._waker.run_in_background(
                lambda: compaction.merge_segments(
                    history, segments, lambda: not self._closing.is_set()
                )
            )
            self._merge = _MergeJob(history, segments, result)

    def _finish_merge(self) -> None:
        merge, self._merge = self._merge, None
        # A failed merge changes nothing, and is retried after the next checkpoint.
        if merge and not merge.result.exception() and (hidden_path := merge.result.result()):
            if all(segment in merge.history.segments for segment in merge.segments):
                merge.history.replace_segments(merge.segments, hidden_path)
                self._merge_candidates.add(merge.history)
            else:
                hidden_path.unlink()
