"""What a backtest can observe of the live stream's scoring."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from midwatch.detectors.protocol import Rows
from midwatch.engine.episodes.registry import EpisodeRegistry
from midwatch.engine.models.scoring import ModelScores
from midwatch.engine.telemetry.channels import Channels


@dataclass(frozen=True)
class ScoreObservation:
    """The inputs of the alarm tracker for one block of rows. An observer must not modify them."""

    channels: Channels
    registry: EpisodeRegistry
    rows: Rows
    results: Sequence[ModelScores]
    thresholds: Mapping[str, float]
    step: int
    epoch: int
    model_id: str | None
