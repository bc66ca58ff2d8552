"""The options of `lstm-autoencoder`."""

from typing import Annotated, Literal

from pydantic import Field

from midwatch.detectors.options import Options, Search

MIN_WINDOW = 4


class AutoencoderOptions(Options):
    window: Annotated[int, Search(16, 32, 64)] = Field(64, ge=MIN_WINDOW, le=1024)
    hidden: int = Field(64, ge=2, le=512)
    latent: Annotated[int, Search(4, 16)] = Field(16, ge=1, le=512)
    epochs: int = Field(30, ge=1, le=1000)
    # An epoch samples this fraction of the training windows, up to `epoch_windows`.
    epoch_share: float = Field(0.04, gt=0, le=1)
    epoch_windows: int = Field(3072, ge=1)
    patience: int = Field(5, ge=1)
    optimiser: Literal["muon", "adam"] = "muon"
    score: Literal["worst-channel", "mean-square", "raw-mean-square"] = "worst-channel"
    score_every: int | None = Field(None, ge=1, le=1024)
    relations: bool = True
