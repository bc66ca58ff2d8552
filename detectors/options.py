"""Detector and threshold settings. Imports no NumPy, so that `midwatch check` starts quickly."""

from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

ThresholdMethod = Literal["budget", "evt", "highest", "percentile", "fixed"]


class Options(BaseModel):
    """A section of the settings: immutable, and an unknown key is an error."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        defer_build=True,
    )


@dataclass(frozen=True)
class Search:
    """Marks an option for `tune`, as in `window: Annotated[int, Search(16, 32, 64)] = 64`."""

    choices: tuple[float, ...]

    def __init__(self, *choices: float) -> None:
        object.__setattr__(self, "choices", choices)


class ThresholdRule(Options):
    """How scores become a threshold. The `evt` defaults are those of Alcarria et al."""

    method: ThresholdMethod | None = None  # None selects the detector's default in the registry.
    # Whose scores of the training window are used: the new model's, or the outgoing model's.
    calibration: Literal["in-sample", "out-of-sample"] = "in-sample"
    alpha: float = Field(0.01, gt=0, lt=1)  # `evt`: the fraction of nominal rows flagged.
    tail_quantile: float = Field(0.98, gt=0, lt=1)
    min_excesses: int = Field(30, ge=3)
    smoothing: float = Field(0.05, gt=0, le=1)
    clamp: float = Field(0.05, gt=0)
    percentile: float = Field(99.99, gt=0, le=100)
    value: float | None = Field(None, gt=0)  # `fixed`: None takes the detector's floor.
    scale: float = Field(1.0, gt=0)  # Multiplies the result of any method.
