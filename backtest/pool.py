"""Runs independent jobs: in this process, in local processes, or on a Dask cluster.

A job is a function of one picklable value and a callback, to which it reports the completed
fraction of its work. A job's result does not depend on where it runs.
"""

import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Executor, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack, contextmanager
from functools import partial
from multiprocessing.queues import SimpleQueue as ProcessQueue
from queue import SimpleQueue
from typing import Any, NamedTuple

from threadpoolctl import threadpool_limits

from midwatch.detectors.common.compilation import notify_observers, observe_compilation
from midwatch.detectors.common.threads import use_threads
from midwatch.engine.errors import InputError

ProgressCallback = Callable[[float], None]
_ProgressSender = Callable[[int, float], None]  # Takes a job's id and its completed fraction.
type _ProgressQueue = SimpleQueue[tuple[int, float]] | ProcessQueue[tuple[int, float]]

_THREADED_LIBRARIES = ("OMP", "OPENBLAS", "MKL", "NUMBA")
_POLL_SECONDS = 0.2
_COMPILATION_ID = -1  # In place of a job id: a worker is compiling.
_CONNECT_TIMEOUT_SECONDS = 30
# Thread limits and random seeds are global to a process, and a Dask worker may run threads.
_PROCESS_JOB_LOCK = threading.Lock()


class DeadlineExceededError(Exception):
    """The deadline passed before all jobs were complete."""


class Completion[ResultT](NamedTuple):
    job_index: int
    result: ResultT


class _Workers(NamedTuple):
    executor: Executor
    send_progress: _ProgressSender
    progress_queue: _ProgressQueue


class WorkerPool:
    """A context manager. Workers start on first use and stop on exit."""

    def __init__(self, core_count: int | None = None, cluster_address: str | None = None) -> None:
        self.core_count = core_count or os.process_cpu_count() or 1
        self._cluster_address = cluster_address
        self._workers: _Workers | None = None
        self._resources = ExitStack()
        self._next_job_id = 0
        # Called with the completed fraction of the current run.
        self.on_progress: ProgressCallback = lambda fraction: None

    def __enter__(self) -> WorkerPool:
        return self

    def __exit__(self, *error: object) -> None:
        self._stop_workers()

    def map_jobs[JobT, ResultT](
        self,
        function: Callable[[JobT, ProgressCallback], ResultT],
        jobs: Sequence[JobT],
        sizes: Sequence[int],
    ) -> list[ResultT]:
        """Return the results in the order of `jobs`. Jobs start in descending order of `sizes`."""
        order = sorted(range(len(jobs)), key=lambda index: -sizes[index])
        completions = self.run(
            function, [jobs[index] for index in order], [sizes[index] for index in order]
        )
        results = {order[rank]: result for rank, result in completions}
        return [results[index] for index in range(len(jobs))]

    def run[JobT, ResultT](
        self,
        function: Callable[[JobT, ProgressCallback], ResultT],
        jobs: Sequence[JobT],
        sizes: Sequence[int],
        deadline: float | None = None,
    ) -> Iterator[Completion[ResultT]]:
        """Yield each job's index and result as it completes. `deadline` is in Unix seconds."""
        fractions = [0.0] * len(jobs)
        completed_size, total_size = 0.0, sum(sizes) or 1

        def update_progress(index: int, fraction: float) -> None:
            nonlocal completed_size
            # An update may arrive late from an earlier run, or twice from a job that was retried.
            if index >= 0 and fraction > fractions[index]:
                completed_size += (fraction - fractions[index]) * sizes[index]
                fractions[index] = fraction
                self.on_progress(completed_size / total_size)

        self.on_progress(0.0)
        # Only a separate process can be interrupted during a long fit.
        is_serial = self._cluster_address is None and min(self.core_count, len(jobs)) <= 1
        if is_serial and deadline is None:
            for index, job in enumerate(jobs):
                result = _run_job(function, job, index, update_progress, None, self.core_count)
                update_progress(index, 1.0)
                yield Completion(index, result)
            return

        executor, send_progress, progress_queue = self._start_workers()
        first_job_id, self._next_job_id = self._next_job_id, self._next_job_id + len(jobs)
        # Cores that have no job of their own help with the others. A Dask worker has no spare one.
        thread_count = 1 if self._cluster_address else self.core_count // max(len(jobs), 1)
        pending = {
            executor.submit(
                _run_job, function, job, first_job_id + index, send_progress, deadline, thread_count
            ): index
            for index, job in enumerate(jobs)
        }
        try:
            while pending:
                completed, _ = wait(pending, _POLL_SECONDS, FIRST_COMPLETED)
                while not progress_queue.empty():
                    job_id, fraction = progress_queue.get()
                    if job_id == _COMPILATION_ID:
                        notify_observers()
                    update_progress(job_id - first_job_id, fraction)
                for future in completed:
                    result = future.result()
                    update_progress(pending[future], 1.0)
                    yield Completion(pending.pop(future), result)
                if pending:
                    _check_deadline(deadline)
        except BrokenProcessPool as error:
            raise InputError(
                "a worker process was killed, probably for lack of memory; try a lower --jobs"
            ) from error
        finally:
            if pending:
                self._stop_workers()

    def _start_workers(self) -> _Workers:
        if self._workers is None:
            address = self._cluster_address
            workers = _connect_to_cluster(address) if address else _start_processes(self.core_count)
            self._workers = self._resources.enter_context(workers)
        return self._workers

    def _stop_workers(self) -> None:
        self._workers = None
        self._resources.close()


def _check_deadline(deadline: float | None) -> None:
    if deadline is not None and time.time() > deadline:
        raise DeadlineExceededError


def _run_job[JobT, ResultT](
    function: Callable[[JobT, ProgressCallback], ResultT],
    job: JobT,
    job_id: int,
    send_progress: _ProgressSender,
    deadline: float | None,
    thread_count: int,
) -> ResultT:
    """Run `job` with one BLAS/OpenMP thread, so that summation order is reproducible."""

    def report_progress(fraction: float) -> None:
        _check_deadline(deadline)
        send_progress(job_id, fraction)

    # The variables apply to libraries that load later, threadpool_limits to those already loaded.
    os.environ.update({f"{library}_NUM_THREADS": "1" for library in _THREADED_LIBRARIES})
    report_compilation = partial(send_progress, _COMPILATION_ID, 0.0)
    with (
        _PROCESS_JOB_LOCK,
        threadpool_limits(1),
        use_threads(thread_count),
        observe_compilation(report_compilation),
    ):
        return function(job, report_progress)


_parent_queue: Any = None


def _initialize_worker(progress_queue: _ProgressQueue) -> None:
    global _parent_queue
    _parent_queue = progress_queue
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent process handles Ctrl-C.
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _send_to_parent(job_id: int, fraction: float) -> None:
    _parent_queue.put((job_id, fraction))


@contextmanager
def _start_processes(process_count: int) -> Iterator[_Workers]:
    context = multiprocessing.get_context("spawn")  # A fork would copy locks that threads hold.
    progress_queue = context.SimpleQueue()
    with ProcessPoolExecutor(
        process_count, context, _initialize_worker, (progress_queue,)
    ) as executor:
        try:
            yield _Workers(executor, _send_to_parent, progress_queue)
        finally:
            executor.kill_workers()


def _send_to_scheduler(topic: str, job_id: int, fraction: float) -> None:
    from distributed import get_worker

    get_worker().log_event(topic, (job_id, fraction))


@contextmanager
def _connect_to_cluster(address: str) -> Iterator[_Workers]:
    try:
        from distributed import Client
    except ImportError as error:
        raise InputError("--cluster needs Dask: pip install 'midwatch[cluster]'") from error
    try:
        client = Client(address, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"no Dask scheduler answers at {address}: {error}") from error
    progress_queue: SimpleQueue[tuple[int, float]] = SimpleQueue()
    with client:
        try:
            client.wait_for_workers(1, _CONNECT_TIMEOUT_SECONDS)
        except TimeoutError as error:
            raise InputError(f"the Dask scheduler at {address} has no workers") from error
        topic = f"midwatch-{client.id}"
        client.subscribe_topic(topic, lambda event: progress_queue.put(event[1]))
        send_progress = partial(_send_to_scheduler, topic)
        yield _Workers(client.get_executor(pure=False), send_progress, progress_queue)
