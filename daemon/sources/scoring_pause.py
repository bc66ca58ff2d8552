"""Queues learned scoring, so that limit alarms do not wait for it.

That happens while the detector compiles, and when several sources' messages have accumulated, as
when a fleet's grid cells close or its models activate together.
"""

import time
from collections import deque
from collections.abc import Collection
from concurrent.futures import Future

from midwatch.daemon.runtime.problems import ProblemRegistry
from midwatch.daemon.runtime.status import COMPILATION_PROBLEM
from midwatch.daemon.sources.manager import SourceManager
from midwatch.daemon.store.journal import PauseScoring

_PROBLEM_KEY = "compilation"
_MIN_DEFERRED_SOURCES = 3  # In one batch. Scoring fewer delays a limit alarm little.
# Each iteration resumes sources for this long, plus a fraction of the time that its intake took,
# so that scoring advances during a backlog too. A higher ratio lets each batch outgrow the last.
_MIN_RESUME_SECONDS = 0.015
_RESUME_TO_INTAKE_RATIO = 0.5


class ScoringPause:
    def __init__(
        self, sources: SourceManager, problems: ProblemRegistry, max_backlog_samples: int
    ) -> None:
        self._sources, self._problems = sources, problems
        self._max_backlog_samples = max_backlog_samples
        self._compilation: Future[None] | None = None
        self._paused_names = self._list_paused_names()  # Those of the previous run.

    @property
    def is_compiling(self) -> bool:
        return self._compilation is not None

    def pause_until(self, compilation: Future[None]) -> None:
        self._compilation, self._sources.pauses_new_sources = compilation, True
        self._problems.report_problem("coverage", COMPILATION_PROBLEM, _PROBLEM_KEY)
        for managed in self._sources.values():
            self._sources.execute_command(PauseScoring(managed.name))

    def defer_scoring(self, names: Collection[str]) -> None:
        """Call this before a batch is applied, with the names of its sources."""
        if len(names) >= _MIN_DEFERRED_SOURCES:
            for name in names:
                if name in self._sources and not self._sources[name].source.is_paused:
                    self._sources.execute_command(PauseScoring(name))
                    self._paused_names.append(name)

    def resume_sources(self, intake_seconds: float = 0.0) -> bool:
        """Resume some sources, oldest first, and leave time for intake. Return True if any was."""
        if not (self._compilation or self._paused_names):
            return False
        backlog = sum(managed.source.backlog for managed in self._sources.values())
        is_full = backlog > self._max_backlog_samples
        if self._compilation:
            if not (self._compilation.done() or is_full):
                return False
            self._compilation, self._sources.pauses_new_sources = None, False
            self._paused_names = self._list_paused_names()
            self._problems.clear("coverage", _PROBLEM_KEY)
        deadline = time.monotonic() + _MIN_RESUME_SECONDS + _RESUME_TO_INTAKE_RATIO * intake_seconds
        has_paused_sources = bool(self._paused_names)
        while self._paused_names:
            self._sources.resume_scoring(self._paused_names.popleft())
            if time.monotonic() >= deadline and not is_full:
                break
        return has_paused_sources

    def _list_paused_names(self) -> deque[str]:
        return deque(managed.name for managed in self._sources.values() if managed.source.is_paused)
