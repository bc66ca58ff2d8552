"""Python processes that never outlive the daemon."""

import os
import select
import subprocess
import sys
import threading
from collections.abc import Sequence

# One compute thread leaves the other cores for intake, and keeps replay's order of summation.
_SINGLE_THREAD_ENVIRONMENT = {
    f"{library}_NUM_THREADS": "1" for library in ("OMP", "OPENBLAS", "MKL", "NUMBA")
}


def start_child(module_name: str, descriptors: Sequence[int] = ()) -> subprocess.Popen[bytes]:
    """Run a module that calls `watch_parent`. Its arguments are the inherited `descriptors`."""
    return subprocess.Popen(
        [sys.executable, "-P", "-m", module_name, *map(str, descriptors)],
        stdin=subprocess.PIPE,
        pass_fds=descriptors,
        env=os.environ | _SINGLE_THREAD_ENVIRONMENT,
        process_group=0,  # Ctrl-C goes only to the daemon.
    )


def watch_parent() -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """Exit when standard input closes, which happens however the daemon terminates."""
    select.select([0], [], [])
    os._exit(1)
