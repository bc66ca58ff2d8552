"""The search space: detectors, and their options that are annotated with `Search`."""

import math
from collections.abc import Mapping, Sequence
from typing import TypedDict

import optuna
from optuna.distributions import CategoricalChoiceType

from midwatch.backtest.threshold_choice import multiply_scale
from midwatch.detectors.options import Search
from midwatch.detectors.registry import AUTO, DETECTORS, get_detector
from midwatch.engine.settings.schema import EngineSettings

_AUTO_DETECTORS = [name for name, entry in DETECTORS.items() if entry.online or entry.multichannel]
_NEURAL_DETECTORS = (AUTO, "lstm-autoencoder", "telemanom")


class Overrides(TypedDict, total=False):
    """Settings that a trial changes, with the structure of a settings file."""

    detector: str
    detectors: dict[str, dict[str, CategoricalChoiceType]]
    threshold: dict[str, float]


class SearchSpace:
    """Parameter names (`detector`, and `DETECTOR.OPTION`) are stored in the study."""

    def __init__(self, base: EngineSettings, detectors: Sequence[str]) -> None:
        self._base = base
        # The current detector first and the slow ones last, so that a short budget covers more.
        self.detectors = sorted(
            dict.fromkeys(detectors),
            key=lambda name: (name != base.detector, name in _NEURAL_DETECTORS),
        )

    def get_choices(self, detector: str) -> dict[str, list[CategoricalChoiceType]]:
        """Return the choices by `DETECTOR.OPTION`. The first is always the current value."""
        return {
            f"{name}.{key}": list(
                dict.fromkeys(
                    [getattr(self._base.get_detector_options(name), key), *search.choices]
                )
            )
            for name in (_AUTO_DETECTORS if detector == AUTO else [detector])
            for key, option in get_detector(name).OPTIONS.model_fields.items()
            for search in option.metadata
            if isinstance(search, Search)
        }

    @property
    def size(self) -> int:
        return sum(math.prod(map(len, self.get_choices(name).values())) for name in self.detectors)

    def get_untuned_params(self, detector: str) -> dict[str, CategoricalChoiceType]:
        options = {key: choices[0] for key, choices in self.get_choices(detector).items()}
        return {"detector": detector, **options}

    def suggest_params(self, trial: optuna.Trial) -> None:
        detector = trial.suggest_categorical("detector", self.detectors)
        for key, choices in self.get_choices(detector).items():
            trial.suggest_categorical(key, choices)

    def build_overrides(
        self, params: Mapping[str, CategoricalChoiceType], scale: float = 1.0
    ) -> Overrides:
        """Convert `params` and a threshold `scale` to settings, omitting unchanged options."""
        detector = str(params["detector"])
        overrides: Overrides = {"detector": detector}
        for key, choices in self.get_choices(detector).items():
            if params[key] != choices[0]:
                name, option = key.split(".")
                overrides.setdefault("detectors", {}).setdefault(name, {})[option] = params[key]
        if scale != 1:
            overrides["threshold"] = {"scale": multiply_scale(self._base.threshold.scale, scale)}
        return overrides
