"""What is retained about each channel of a learned episode, so that a mark can match it."""

import math

import msgspec

from midwatch.engine.alarms.attribution import Finding
from midwatch.engine.telemetry.encoded_batch import Record


class BaselineBand(msgspec.Struct, frozen=True):
    """A channel's range before an episode."""

    low: float
    high: float
    typical_amplitude: float


class ChannelStatistics(msgspec.Struct):
    column: int
    onset_residual: float  # Value minus expected value at onset.
    onset_change: str  # The change type at onset.
    baseline: BaselineBand | None
    min_value: float
    max_value: float
    peak_ratio: float  # The highest score, as a multiple of the threshold.

    @staticmethod
    def from_onset(finding: Finding, baseline: Record) -> ChannelStatistics:
        band = BaselineBand(*(float(baseline[name]) for name in BaselineBand.__struct_fields__))
        return ChannelStatistics(
            column=finding.column,
            onset_residual=finding.residual,
            onset_change=finding.change.name.lower(),
            baseline=None if math.isnan(band.low) else band,
            min_value=finding.value,
            max_value=finding.value,
            peak_ratio=finding.ratio,
        )

    def add_extremes(self, min_value: float, max_value: float, peak_ratio: float) -> None:
        self.min_value = min(self.min_value, min_value)
        self.max_value = max(self.max_value, max_value)
        self.peak_ratio = max(self.peak_ratio, peak_ratio)


# By episode id, then by channel. The live and playback streams share it, because a mark can name
# an episode of either.
EpisodeStatistics = dict[str, dict[str, ChannelStatistics]]
