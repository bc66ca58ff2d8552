"""Seeded telemetry with faults, and the episode messages that a replay of it produces."""

import json
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import msgspec
import numpy as np
import pandas as pd

from midwatch.engine.offline import replay_blocks
from midwatch.engine.settings.schema import EngineSettings
from midwatch.engine.source import Source
from midwatch.engine.storage.memory_history import MemoryHistory
from midwatch.engine.telemetry.samples import Samples
from midwatch.engine.times import SECOND

START_SECONDS = 1_600_000_020
LIMITED_CHANNELS = {"volts": {"limits": {"low": 24}}}
# At one packet a minute: the first model after 200 packets, then one at least every 600.
FAST_TRAINING_SETTINGS = {
    "detector": "novelty",
    "channels": LIMITED_CHANNELS,
    "group_within": "20m",
    "training": {"first_after": "200m", "every": "600m", "window": "600m", "swap_delay": "10m"},
}


class HistoryAudit(NamedTuple):
    missing_count: int
    duplicate_count: int


@dataclass
class SyntheticTelemetry:
    """`volts` violates its limit every 150 packets, and another channel steps every 330."""

    packet_count: int
    channel_count: int = 4
    source: str = "K7"
    step: int = 60
    start: int = START_SECONDS
    seed: int = 0

    @cached_property
    def channel_names(self):
        return ["volts", *(f"sensor_{number}" for number in range(1, self.channel_count))]

    @cached_property
    def values(self):
        generator, row = np.random.default_rng(self.seed), np.arange(self.packet_count)
        phases = row[:, None] * 2 * np.pi / 45 + np.arange(self.channel_count)
        values = 28 + np.sin(phases) + generator.normal(0, 0.05, phases.shape)
        values[row % 150 == 120, 0] = 19
        for fault_row in range(300, self.packet_count, 330):
            values[fault_row : fault_row + 5, generator.integers(1, self.channel_count)] += 30
        return values.round(3)

    @property
    def timestamps(self):
        return self.start + self.step * np.arange(self.packet_count)

    def generate_packets(self, start_index=0, end_index=None):
        for time, row in zip(
            self.timestamps[start_index:end_index].tolist(),
            self.values[start_index:end_index],
            strict=True,
        ):
            values = dict(zip(self.channel_names, row.tolist(), strict=True))
            yield f"telemetry/{self.source}", json.dumps({"time": time, "values": values})

    def to_dataframe(self):
        """Return the samples in the archive layout."""
        columns = {
            "source": self.source,
            "time": pd.to_datetime(self.timestamps.repeat(self.channel_count), unit="s", utc=True),
            "channel": self.channel_names * self.packet_count,
            "value": self.values.ravel(),
        }
        return pd.DataFrame(columns)

    def replay_messages(self, settings):
        """Return the messages that the engine produces from all the samples in one block."""
        history = MemoryHistory(None)
        source = Source(self.source, EngineSettings.model_validate(settings), history)
        blocks = [Samples.from_table(self.channel_names, self.timestamps * SECOND, self.values)]
        reports = replay_blocks(source, history, blocks)
        return [msgspec.to_builtins(message) for report in reports for message in report.messages]

    def audit_history(self, state_directory):
        """Count the samples that the stored history is missing, and those that it duplicates."""
        stored = pd.read_parquet(
            state_directory / "history", columns=["source", "time", "channel", "value"]
        )
        stored = stored[stored["source"] == self.source]
        row = (stored["time"].astype("int64").to_numpy() // SECOND - self.start) // self.step
        column = pd.Index(self.channel_names).get_indexer(stored["channel"])
        intact = self.values[row, column] == stored["value"].to_numpy()
        copies = np.bincount(
            (row * self.channel_count + column)[intact], minlength=self.values.size
        )
        return HistoryAudit(int((copies == 0).sum()), int((copies - 1).clip(0).sum()))


def index_by_message_id(messages):
    """Map each message id to its main fields. Scores are omitted: rounding depends on batching."""
    keys = ("episode_id", "state", "severity", "start", "detected_at", "end", "channels", "model")
    indexed = {}
    for message in messages:
        fields = {key: message[key] for key in keys}
        assert indexed.setdefault(message["message_id"], fields) == fields
    return indexed
