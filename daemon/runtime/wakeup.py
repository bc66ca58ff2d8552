"""A socket pair through which threads and signals interrupt the main loop's poll."""

import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress


class Waker:
    def __init__(self) -> None:
        self.reader, self.writer = socket.socketpair()
        self.reader.setblocking(False)
        self.writer.setblocking(False)

    def wake_loop(self) -> None:
        with suppress(OSError):  # If the buffer is full, a wakeup is already pending.
            self.writer.send(b"\0")

    def reset(self) -> None:
        with suppress(BlockingIOError):
            self.reader.recv(65536)

    def run_in_background[ResultT](self, function: Callable[[], ResultT]) -> Future[ResultT]:
        """Run `function` in a daemon thread, and wake the main loop when it finishes."""
        future: Future[ResultT] = Future()
        future.add_done_callback(lambda _: self.wake_loop())
        threading.Thread(target=resolve_future, args=(future, function), daemon=True).start()
        return future


def resolve_future[ResultT](future: Future[ResultT], function: Callable[[], ResultT]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)
