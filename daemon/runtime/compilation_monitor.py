"""Serves the watchdog and stop requests while the main thread is blocked in Numba's compiler.

With an empty cache, the first batch, a journal replay and a model's activation each block the main
thread for tens of seconds, or for minutes on a loaded machine. A main thread that is blocked
anywhere else is hung, so nothing is sent for it, and the watchdog expires.
"""

import os
import threading
import time
from typing import NoReturn, Self, override

import structlog
from numba.core import event

from midwatch.daemon.runtime import systemd

log = structlog.get_logger()
# Broadcast in the calling thread, before it waits for the lock and after it releases it.
_COMPILER_LOCK_EVENT = "numba:compiler_lock"
_POLL_INTERVAL_SECONDS = 0.5
# One function takes seconds to compile. After this long, the compiler itself counts as hung.
MAX_COMPILATION_SECONDS = 600.0
# Long enough to load functions from the cache, so that only a real compilation is abandoned.
STOP_TIMEOUT_SECONDS = 5.0
_TIMEOUT_EXTENSION_SECONDS = 60  # For what remains of a startup after its last compilation.


class CompilationMonitor(event.Listener):
    def __init__(self) -> None:
        # When the main thread began each of its nested acquisitions of the compiler lock.
        self._lock_request_times: list[float] = []
        self._stop_requested_at: float | None = None
        self._closed = threading.Event()

    def __enter__(self) -> Self:
        event.register(_COMPILER_LOCK_EVENT, self)
        threading.Thread(target=self._poll_until_closed, daemon=True).start()
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._closed.set()
        event.unregister(_COMPILER_LOCK_EVENT, self)

    @override
    def on_start(self, event: event.Event) -> None:
        if threading.current_thread() is threading.main_thread():
            self._lock_request_times.append(time.monotonic())

    @override
    def on_end(self, event: event.Event) -> None:
        if threading.current_thread() is threading.main_thread():
            self._lock_request_times.pop()

    def record_stop_request(self) -> None:
        """Takes no lock, so a signal handler can call it."""
        self._stop_requested_at = self._stop_requested_at or time.monotonic()

    def poll_main_thread(self, now: float) -> None:
        """Act for the main thread if it is in the compiler at the monotonic time `now`."""
        if not (outermost := self._lock_request_times[:1]):
            return
        if self._stop_requested_at and now - self._stop_requested_at > STOP_TIMEOUT_SECONDS:
            # The batch in progress is unacknowledged, and the broker publishes the last will.
            systemd.send_notification("STOPPING=1")
            log.info("stopped during compilation; the next start resumes from the journal")
            exit_during_compilation()
        if now - outermost[0] < MAX_COMPILATION_SECONDS:
            extension = f"EXTEND_TIMEOUT_USEC={_TIMEOUT_EXTENSION_SECONDS * 1_000_000}"
            systemd.send_notification("WATCHDOG=1", extension)

    def _poll_until_closed(self) -> None:
        while not self._closed.wait(_POLL_INTERVAL_SECONDS):
            self.poll_main_thread(time.monotonic())


def exit_during_compilation() -> NoReturn:
    """A compilation cannot be cancelled, and a normal exit would destroy LLVM's state under it."""
    os._exit(0)
