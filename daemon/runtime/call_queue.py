"""Lets other threads run a function in the main loop, which owns the engines and the database."""

import time
from collections.abc import Callable, Generator
from concurrent.futures import Future, wait
from functools import partial
from queue import SimpleQueue

from midwatch.daemon.runtime.wakeup import Waker, resolve_future

# Long work returns to the main loop this often, so that it does not delay alarms.
_SLICE_SECONDS = 0.02

# Steps may be suspended at each `yield`. Yielding WAIT suspends them until the loop next wakes.
type Steps[ResultT] = Generator[bool, None, ResultT]
CONTINUE, WAIT = False, True


class CallQueue:
    def __init__(self, waker: Waker) -> None:
        self._waker = waker
        self._calls: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._polled_at = time.monotonic()

    @property
    def seconds_since_poll(self) -> float:
        return time.monotonic() - self._polled_at

    def run_pending(self) -> None:
        """Run the queued calls. The main loop calls this in every iteration."""
        self._polled_at = time.monotonic()
        for _ in range(self._calls.qsize()):
            self._calls.get()()

    def call_and_wait[ResultT](
        self, function: Callable[[], ResultT], timeout_seconds: float
    ) -> ResultT:
        """Return the result of `function`, or raise its exception.

        Raises TimeoutError, and cancels the call, if it does not start within `timeout_seconds`.
        """
        future: Future[ResultT] = Future()
        self._enqueue_call(partial(resolve_future, future, function))
        return _wait_for_result(future, timeout_seconds)

    def run_steps_and_wait[ResultT](self, steps: Steps[ResultT], timeout_seconds: float) -> ResultT:
        """Like `call_and_wait`, but spread `steps` over iterations of the main loop."""
        future: Future[ResultT] = Future()
        self._enqueue_call(partial(self._run_slice, steps, future))
        return _wait_for_result(future, timeout_seconds)

    def _run_slice[ResultT](self, steps: Steps[ResultT], future: Future[ResultT]) -> None:
        if not (future.running() or future.set_running_or_notify_cancel()):
            return
        deadline = time.monotonic() + _SLICE_SECONDS
        try:
            while not (is_waiting := next(steps)) and time.monotonic() < deadline:
                pass
        except StopIteration as end:
            future.set_result(end.value)
        except Exception as error:
            future.set_exception(error)
        else:
            self._calls.put(partial(self._run_slice, steps, future))
            if not is_waiting:
                self._waker.wake_loop()

    def _enqueue_call(self, call: Callable[[], None]) -> None:
        self._calls.put(call)
        self._waker.wake_loop()


def _wait_for_result[ResultT](future: Future[ResultT], timeout_seconds: float) -> ResultT:
    if not wait([future], timeout_seconds).done and future.cancel():
        raise TimeoutError(
            f"request cancelled: the daemon did not start it within {timeout_seconds:g} s"
        )
    if not wait([future], timeout_seconds).done:
        raise TimeoutError(f"the request is still in progress after {2 * timeout_seconds:g} s")
    return future.result()
