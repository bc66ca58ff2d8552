"""Helper threads, which let one source use several cores during a replay.

A task must be independent of whatever its caller does before `get_result`, so that no result
depends on the thread count. Outside `use_threads`, as in the daemon, tasks run in the caller.
"""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from functools import partial

_executor: ContextVar[ThreadPoolExecutor | None] = ContextVar("executor", default=None)


@contextmanager
def use_threads(thread_count: int) -> Iterator[None]:
    """Let the tasks of this context use `thread_count` threads, including the caller's."""
    executor = ThreadPoolExecutor(thread_count - 1) if thread_count > 1 else None
    token = _executor.set(executor)
    try:
        yield
    finally:
        _executor.reset(token)
        if executor:
            executor.shutdown(cancel_futures=True)


def has_helper_threads() -> bool:
    return _executor.get() is not None


class Task[ResultT]:
    """Calls `function` in a helper thread, or in `get_result` if none has started it by then."""

    def __init__(self, function: Callable[[], ResultT]) -> None:
        self._function, executor = function, _executor.get()
        self._future = executor.submit(copy_context().run, function) if executor else None

    def get_result(self) -> ResultT:
        """Return the result of `function`, or raise its exception. Call this only once."""
        if self._future is None or self._future.cancel():
            return self._function()
        return self._future.result()

    def discard_result(self) -> None:
        """Return when `function` is not running and will not start."""
        if self._future and not self._future.cancel():
            wait([self._future])


def map_in_threads[ItemT, ResultT](
    function: Callable[[ItemT], ResultT], items: Sequence[ItemT]
) -> list[ResultT]:
    if len(items) == 1:
        return [function(items[0])]
    tasks = [Task(partial(function, item)) for item in items]
    # Helper threads start at the first task and the caller at the last, until they meet.
    return [task.get_result() for task in reversed(tasks)][::-1]


def prefetch_items[ItemT](items: Iterable[ItemT]) -> Generator[ItemT]:
    """Yield `items`, none of which may be None, producing each while the previous is in use."""
    read_item = partial(next, iter(items), None)
    task = Task(read_item)
    try:
        while (item := task.get_result()) is not None:
            task = Task(read_item)
            yield item
    finally:
        task.discard_result()
