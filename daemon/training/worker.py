"""The low-priority process that fits models, and the daemon's handle to it."""

import os
import socket
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

from midwatch.daemon.runtime.child_process import start_child, watch_parent
lazy from midwatch.daemon.store.segments import HistoryView
lazy from midwatch.engine.models.bundle import FitFailure
lazy from midwatch.engine.models.schedule import FitRequest
lazy from midwatch.engine.models.training import fit_bundle

_NICENESS = 10


class WorkerLostError(Exception):
    """The worker died or timed out, so the fit may succeed in a new process."""


class TrainingWorker:
    def __init__(self) -> None:
        parent_socket, child_socket = socket.socketpair()
        with child_socket:
            self._process = start_child(__name__, [child_socket.fileno()])
        self._pipe = Connection(parent_socket.detach())

    def fit(
        self, request: FitRequest, history: HistoryView, timeout_seconds: float
    ) -> bytes | FitFailure:
        """Block until the worker returns a serialized bundle or a failure."""
        watchdog = threading.Timer(timeout_seconds, self._process.kill)
        watchdog.daemon = True
        watchdog.start()
        try:
            self._pipe.send((request, history))
            result: bytes | FitFailure = self._pipe.recv()
        except EOFError, OSError:
            cause = "was killed after trainer.timeout" if watchdog.finished.is_set() else "died"
            raise WorkerLostError(f"the trainer process {cause}") from None
        finally:
            watchdog.cancel()
        return result

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()


def _serve_requests(pipe: Connection) -> None:
    watch_parent()
    os.nice(_NICENESS)
    with suppress(OSError):  # The OOM killer should choose the worker, not the daemon.
        Path("/proc/self/oom_score_adj").write_text("1000")
    with suppress(EOFError, ConnectionError):
        while True:
            result = fit_bundle(*pipe.recv())
            pipe.send(result if isinstance(result, FitFailure) else result.to_bytes())


if __name__ == "__main__":
    _serve_requests(Connection(int(sys.argv[1])))
