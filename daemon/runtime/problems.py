"""The daemon's current problems. Any thread may report or read them."""

import time
from typing import NamedTuple

import structlog

from midwatch.daemon.runtime.status import Problem, ProblemKind
from midwatch.engine.times import MAX_DURATION

log = structlog.get_logger()


class _Entry(NamedTuple):
    problem: Problem
    expires_at: int


class ProblemRegistry:
    """Holds at most one problem for each pair of `kind` and `key`."""

    def __init__(self) -> None:
        self._entries: dict[tuple[ProblemKind, str], _Entry] = {}

    def report_problem(
        self,
        kind: ProblemKind,
        text: str,
        key: str = "",
        duration: int = MAX_DURATION,
        *,
        quiet: bool = False,
    ) -> None:
        """Record a problem until it is cleared or `duration` nanoseconds pass.

        It is logged only if it is new or its `text` has changed, and never if `quiet`.
        """
        now = time.time_ns()
        entry = self._entries.get((kind, key))
        previous = entry.problem if entry and entry.expires_at > now else None
        if not quiet and (previous is None or previous.text != text):
            log.warning("problem", kind=kind, detail=text)
        problem = Problem(kind, text, previous.since if previous else now)
        self._entries[kind, key] = _Entry(problem, now + duration)

    def clear(self, kind: ProblemKind, key: str = "", *, quiet: bool = False) -> None:
        if (entry := self._entries.pop((kind, key), None)) and not quiet:
            log.info("problem over", kind=kind, detail=entry.problem.text)

    def has_problem(self, kind: ProblemKind) -> bool:
        return any(problem.kind == kind for problem in self.get_problems())

    def get_problems(self) -> list[Problem]:
        now = time.time_ns()
        return [entry.problem for entry in self._entries.copy().values() if entry.expires_at > now]
