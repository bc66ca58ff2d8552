"""Telemanom's options. Those that appear in the paper default to its values."""

from typing import Annotated

from pydantic import Field

from midwatch.detectors.options import Options, Search


class TelemanomOptions(Options):
    hidden: Annotated[int, Search(32, 80)] = Field(80, ge=1, le=512)  # In each of two layers.
    dropout: float = Field(0.3, ge=0, lt=1)
    history: int = Field(250, ge=1, le=10_000)  # Steps in a training sequence.
    updates: int = Field(300, ge=1, le=100_000)  # Optimiser steps, each on 800 targets.
    span: Annotated[int, Search(10, 30, 105)] = Field(105, ge=1)  # Of the errors' moving average.
    # The threshold is recomputed from the last `errors` smoothed errors every `stride` steps.
    errors: int = Field(2100, ge=10, le=100_000)
    stride: int = Field(70, ge=1)
    buffer: int = Field(100, ge=1)  # Steps on either side of a high error that join its anomaly.
    # The margin of an anomaly over the highest nominal error, as a fraction of the anomaly's peak.
    prune: Annotated[float, Search(0.05, 0.13, 0.25, 0.4)] = Field(0.13, ge=0, lt=1)
    # The minimum smoothed error that can alarm, as a fraction of half the training range.
    min_error: Annotated[float, Search(0.025, 0.05, 0.1)] = Field(0.05, gt=0)
