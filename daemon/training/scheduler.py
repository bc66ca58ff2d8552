"""Runs one fit at a time in a worker process, while the previous model continues to score."""

import time
from collections import Counter
from concurrent.futures import Future
from typing import NamedTuple

import structlog

from midwatch.daemon.monitoring.metrics import Metrics
from midwatch.daemon.runtime.problems import ProblemRegistry
from midwatch.daemon.runtime.wakeup import Waker
from midwatch.daemon.sources.managed_source import ManagedSource
from midwatch.daemon.sources.manager import SourceManager
from midwatch.daemon.store.journal import StopWaiting
from midwatch.daemon.training.worker import TrainingWorker, WorkerLostError
from midwatch.detectors.registry import get_detector
from midwatch.engine.models.bundle import Bundle, FitFailure
from midwatch.engine.models.schedule import FitRequest
from midwatch.engine.times import MINUTE, SECOND

log = structlog.get_logger()
MAX_ATTEMPTS = 3
# A source whose activation time is this near the wall clock is live, so it does not wait for a fit.
_LIVE_TOLERANCE = 10 * MINUTE
_IDLE_TIMEOUT_SECONDS = 30.0  # An idle worker is then stopped, to release its memory.
_OS_ERROR_RETRY_DELAY_SECONDS = 30.0


class _Job(NamedTuple):
    managed: ManagedSource
    request: FitRequest
    started_at: float
    result: Future[Bundle | FitFailure]


class TrainingScheduler:
    def __init__(
        self, sources: SourceManager, metrics: Metrics, problems: ProblemRegistry, waker: Waker
    ) -> None:
        self._sources, self._waker = sources, waker
        self._metrics, self._problems = metrics, problems
        self._worker: TrainingWorker | None = None
        self._job: _Job | None = None
        self._crash_counts: Counter[str] = Counter()  # Consecutive worker crashes, by source.
        self._last_finished_at = self._resume_at = 0.0

    @property
    def training_source(self) -> str | None:
        """The source whose model is being fitted."""
        return self._job.managed.name if self._job else None

    def collect_result(self) -> None:
        """Deliver a finished fit, and let live sources continue without one that is late."""
        if self._job and self._job.result.done():
            job, self._job, self._last_finished_at = self._job, None, time.monotonic()
            self._finish_job(job)
        for managed in list(self._sources.fit_queue):
            request = managed.source.pending_fit
            is_live = request and abs(time.time_ns() - request.activation_time) < _LIVE_TOLERANCE
            if is_live and managed.source.is_waiting and not managed.source.is_paused:
                self._sources.execute_command(StopWaiting(managed.name))

    def start_next_job(self) -> None:
        now = time.monotonic()
        if self._job or now < self._resume_at:
            return
        for managed in self._sources.fit_queue:
            if request := managed.source.pending_fit:
                self._start_job(managed, request)
                return
        if now - self._last_finished_at > _IDLE_TIMEOUT_SECONDS:
            self.close()

    def close(self) -> None:
        if worker := self._worker:
            self._worker = None
            worker.close()

    def _start_job(self, managed: ManagedSource, request: FitRequest) -> None:
        history = managed.history.get_view()
        timeout = self._sources.settings.trainer.timeout / SECOND

        def fit_and_save() -> Bundle | FitFailure:
            self._worker = worker = self._worker or TrainingWorker()
            result = worker.fit(request, history, timeout)
            if isinstance(result, FitFailure):
                return result
            managed.models.save(request.model_id, result)
            bundle = Bundle.from_bytes(result)
            for group in bundle.manifest.groups:
                get_detector(group.detector)  # Its import can take a second: not in the main loop.
            return bundle

        log.info("retraining", source=managed.name, model=request.model_id)
        self._job = _Job(
            managed, request, time.monotonic(), self._waker.run_in_background(fit_and_save)
        )

    def _finish_job(self, job: _Job) -> None:
        managed, model_id = job.managed, job.request.model_id
        seconds = self._last_finished_at - job.started_at
        self._metrics.retraining_seconds.observe(seconds)
        try:
            result = job.result.result()
        except OSError as error:  # The model could not be saved, or the worker not started.
            self._metrics.retrainings.labels("crashed").inc()
            self._problems.report_problem("trainer", f"{managed.name!r}: {error}", managed.name)
            self._resume_at = self._last_finished_at + _OS_ERROR_RETRY_DELAY_SECONDS
            return
        except Exception as error:
            self.close()
            self._metrics.retrainings.labels("crashed").inc()
            cause = str(error) if isinstance(error, WorkerLostError) else repr(error)
            self._problems.report_problem("trainer", f"{managed.name!r}: {cause}", managed.name)
            self._crash_counts[managed.name] += 1
            if self._crash_counts[managed.name] < MAX_ATTEMPTS:
                return
            result = FitFailure(model_id, f"{cause} ({MAX_ATTEMPTS} attempts)")
        else:
            failed = isinstance(result, FitFailure)
            self._metrics.retrainings.labels("failed" if failed else "fitted").inc()
            self._problems.clear("trainer", managed.name)
        del self._crash_counts[managed.name]
        pending_request = managed.source.pending_fit
        if not pending_request or pending_request.model_id != model_id:
            return  # A pin or a reload cancelled the request.
        if isinstance(result, Bundle):
            log.info("model fitted", source=managed.name, model=model_id, seconds=round(seconds, 1))
        self._sources.deliver_fit_result(managed.name, model_id, result)
