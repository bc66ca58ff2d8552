"""The search loop. Optuna selects detectors and options; one replay then sweeps the threshold."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import optuna
from optuna.trial import FrozenTrial, TrialState

from midwatch.backtest.pool import DeadlineExceededError
from midwatch.backtest.tuning.space import Overrides, SearchSpace
from midwatch.backtest.tuning.study import (
    DURATION_KEY,
    FAILURE_REASON_KEY,
    SCALE_KEY,
    TIMEOUT_BUDGET_KEY,
    compute_study_digest,
    open_study,
)
from midwatch.backtest.tuning.trials import TrialResult, TrialRunner
from midwatch.backtest.variants import apply_overrides
from midwatch.engine.errors import InputError
from midwatch.engine.settings.schema import EngineSettings

# A trial times out once it has used this fraction of the budget and this multiple of the first
# trial's duration, so that one slow detector cannot starve the others.
_TIMEOUT_BUDGET_FRACTION = 0.25
_TIMEOUT_DURATION_FACTOR = 2
_MAX_DUPLICATE_DRAWS = 50  # For one batch. If the batch is still empty, the search ends.


@dataclass(frozen=True)
class SearchBudget:
    seconds: float
    max_trials: int | None = None  # Includes the trials of earlier runs.
    parallel_trials: int = 2


@dataclass(frozen=True)
class TrialOutcome:
    """A finished trial has either `f05` and `scale`, or a `failure_reason`."""

    overrides: Overrides
    f05: float | None = None
    scale: float | None = None
    failure_reason: str | None = None


@dataclass(frozen=True)
class TuningResult:
    overrides: Overrides  # Empty if no trial improved on the current settings in the earlier part.
    current: TrialResult
    best: TrialResult
    trial_count: int


class SettingsSearch:
    def __init__(
        self,
        runner: TrialRunner,
        base: EngineSettings,
        space: SearchSpace,
        budget: SearchBudget,
        path: Path,
    ) -> None:
        self._budget = budget
        self._runner = runner
        self._base = base
        self._space = space
        self._study = open_study(path, compute_study_digest(runner, base, space))
        # Called when each trial finishes.
        self.on_trial: Callable[[TrialOutcome], None] = lambda outcome: None

    @property
    def finished_trials(self) -> list[FrozenTrial]:
        """The trials that were scored, were invalid, or timed out with at least this budget."""
        states = (TrialState.COMPLETE, TrialState.PRUNED)
        return [
            trial
            for trial in self._study.get_trials(deepcopy=False, states=states)
            if trial.user_attrs.get(TIMEOUT_BUDGET_KEY, math.inf) >= self._budget.seconds
        ]

    def run(self, start_time: float) -> TuningResult:
        """Search until the budget, counted from `start_time` in Unix seconds, is exhausted."""
        budget = self._budget
        max_trials = min(budget.max_trials or self._space.size, self._space.size)
        while (remaining_count := max_trials - len(self.finished_trials)) > 0:
            deadline = start_time + budget.seconds - self._estimate_confirmation_seconds()
            batch_size = min(budget.parallel_trials, remaining_count)
            if time.time() >= deadline or not (batch := self._draw_batch(batch_size)):
                break
            self._run_batch(batch, deadline)
        if not self._get_scored_trials():
            raise InputError(
                "the budget ran out before one replay of the earlier part was done; raise --budget"
            )
        return self._confirm_best_trial()

    def _get_scored_trials(self) -> list[FrozenTrial]:
        return [trial for trial in self.finished_trials if trial.state == TrialState.COMPLETE]

    def _get_best_trial(self) -> FrozenTrial:
        """Return the earliest among equal trials, so that the current settings win a tie."""
        return max(self._get_scored_trials(), key=lambda trial: trial.value or 0.0)

    def _estimate_confirmation_seconds(self) -> float:
        if not (scored := self._get_scored_trials()):
            return 0.0
        trials = [scored[0], *[self._get_best_trial()] * (len(self._list_finalists()) - 1)]
        seconds: float = sum(trial.user_attrs[DURATION_KEY] for trial in trials)
        return seconds / self._runner.earlier_fraction

    def _draw_batch(self, batch_size: int) -> list[optuna.Trial]:
        """Draw new trials: first each detector with its current options, then from the sampler."""
        # The seed is the trial count, so that a resumed search does not repeat its draws.
        self._study.sampler = optuna.samplers.TPESampler(
            seed=len(self._study.get_trials(deepcopy=False))
        )
        finished, scored = self.finished_trials, self._get_scored_trials()
        used_params = [trial.params for trial in finished]
        all_untuned = map(self._space.get_untuned_params, self._space.detectors)
        untuned = [params for params in all_untuned if params not in used_params]
        slow_detectors = {
            trial.params["detector"] for trial in finished if TIMEOUT_BUDGET_KEY in trial.user_attrs
        } - {trial.params["detector"] for trial in scored}
        if not scored:
            batch_size = 1  # The first trial runs alone, since its duration sets the timeout.
        batch: list[optuna.Trial] = []
        duplicate_count = 0
        while len(batch) < batch_size and duplicate_count < _MAX_DUPLICATE_DRAWS:
            if untuned:
                self._study.enqueue_trial(untuned.pop(0))
            self._space.suggest_params(trial := self._study.ask())
            if trial.params not in used_params and trial.params["detector"] not in slow_detectors:
                used_params.append(trial.params)
                batch.append(trial)
                continue
            duplicate_count += 1
            self._study.tell(trial, state=TrialState.FAIL)
            self._study.sampler = optuna.samplers.RandomSampler(seed=trial.number)
        return batch

    def _run_batch(self, batch: list[optuna.Trial], search_deadline: float) -> None:
        start_time, deadline = time.time(), search_deadline
        if scored := self._get_scored_trials():
            timeout = max(
                _TIMEOUT_BUDGET_FRACTION * self._budget.seconds,
                _TIMEOUT_DURATION_FACTOR * scored[0].user_attrs[DURATION_KEY],
            )
            deadline = min(search_deadline, start_time + timeout * len(batch))
        candidates: list[EngineSettings] = []
        unfinished: dict[int, optuna.Trial] = {}  # By index in `candidates`.
        for trial in batch:
            try:
                candidates.append(self._build_settings(self._space.build_overrides(trial.params)))
            except InputError as error:
                self._prune_trial(trial, str(error))
            else:
                unfinished[len(candidates) - 1] = trial
        with suppress(DeadlineExceededError):
            for completion in self._runner.run(candidates, full_replay=False, deadline=deadline):
                best = completion.result.find_best_scale()
                trial = unfinished.pop(completion.job_index)
                trial.set_user_attr(SCALE_KEY, best.scale)
                trial.set_user_attr(DURATION_KEY, time.time() - start_time)
                self._study.tell(trial, best.f05)
                overrides = self._space.build_overrides(trial.params)
                self.on_trial(TrialOutcome(overrides, best.f05, best.scale))
        for trial in unfinished.values():
            if deadline < search_deadline:
                trial.set_user_attr(TIMEOUT_BUDGET_KEY, self._budget.seconds)
                self._prune_trial(trial, "too slow for this budget")
            else:
                self._study.tell(trial, state=TrialState.FAIL)  # A resumed search may retry it.

    def _prune_trial(self, trial: optuna.Trial, reason: str) -> None:
        trial.set_user_attr(FAILURE_REASON_KEY, reason)
        self._study.tell(trial, state=TrialState.PRUNED)
        overrides = self._space.build_overrides(trial.params)
        self.on_trial(TrialOutcome(overrides, failure_reason=reason))

    def _build_settings(self, overrides: Overrides) -> EngineSettings:
        return apply_overrides(self._base, overrides, "not valid")

    def _list_finalists(self) -> list[Overrides]:
        """Return the current settings, and the best trial without and with its threshold scale.

        The scale is only an estimate. If it fails in a replay, the trial's options may still win.
        """
        trial, finalists = self._get_best_trial(), [Overrides()]
        for scale in dict.fromkeys([1, trial.user_attrs[SCALE_KEY]]):
            overrides = self._space.build_overrides(trial.params, scale)
            if overrides != {"detector": self._base.detector}:
                finalists.append(overrides)
        return finalists

    def _confirm_best_trial(self) -> TuningResult:
        """Replay the finalists in full, and select the first among the best."""
        finalists = self._list_finalists()
        candidates = list(map(self._build_settings, finalists))
        results = dict(self._runner.run(candidates, full_replay=True))
        best = max(range(len(finalists)), key=lambda index: results[index].earlier.f05)
        return TuningResult(finalists[best], results[0], results[best], len(self.finished_trials))
