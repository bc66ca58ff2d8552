"""Logs: JSON lines for a service, plain lines on a terminal."""

import sys
import time
from collections import Counter
from contextlib import suppress

import structlog
from structlog.typing import Processor


class _StderrLogger:
    """Ignores write errors: a full disk or a closed pipe must not stop monitoring."""

    def write(self, line: str) -> None:
        with suppress(OSError):
            print(line, file=sys.stderr, flush=True)

    debug = info = warning = error = exception = write


def configure_logging(level: str, as_json: bool) -> None:
    """Both formats escape control characters, so a name cannot inject lines or terminal codes."""
    renderer: Processor = structlog.processors.JSONRenderer()
    if not as_json:
        renderer = structlog.dev.ConsoleRenderer(
            colors=sys.stderr.isatty(), repr_native_str=True, sort_keys=False
        )
    structlog.configure(
        [
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper("iso"),
            structlog.processors.format_exc_info,  # No local variables: they may hold secrets.
            renderer,
        ],
        structlog.make_filtering_bound_logger(level),
        logger_factory=lambda *names: _StderrLogger(),
    )


class LogRateLimiter:
    """Limits log lines per minute for each kind of event. Metrics still count every event."""

    def __init__(self) -> None:
        self._minute = 0.0
        self._counts: Counter[str] = Counter()

    def try_acquire(self, kind: str, max_per_minute: int = 5) -> bool:
        if (minute := time.monotonic() // 60) != self._minute:
            self._minute, self._counts = minute, Counter()
        self._counts[kind] += 1
        return self._counts[kind] <= max_per_minute
