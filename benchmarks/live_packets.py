"""Telemetry with slow faults, and its encoding as CCSDS packets, for the reliability benchmarks."""

import struct
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from support.synthetic_telemetry import SyntheticTelemetry
from support.xtce import format_integer_encoding, format_packet_system, make_packet

_FLOAT_ENCODING = '<FloatDataEncoding sizeInBits="64"/>'
_VOLTS_ALARM = (
    '<DefaultAlarm><StaticAlarmRanges><WarningRange minInclusive="24"/></StaticAlarmRanges>'
    "</DefaultAlarm>"
)
_FIRST_ONSET_DAY = 24  # Advisories need three weeks of history.
_ONSET_INTERVAL_DAYS = 9  # Closer onsets would share an advisory.
_DRIFT_PER_DAY = 0.1


def write_packet_database(directory: Path, names: Sequence[str]) -> dict:
    """Define a packet of `names` in XTCE, and return the settings that decode it.

    A channel named `volts` has a low limit of 24.
    """
    types = {"seconds": ("Integer", format_integer_encoding(32))}
    types |= {name: ("Float", _FLOAT_ENCODING + _VOLTS_ALARM * (name == "volts")) for name in names}
    (path := directory / "packets.xml").write_text(format_packet_system(types))
    packets = {"topic": "packets/{source}", "format": "ccsds", "time": {"fields": {"seconds": "s"}}}
    return {"database": {"xtce": str(path)}, "subscriptions": ["telemetry/#", packets]}


def encode_packet(seconds: int, values: Collection[float], sequence_count: int) -> bytes:
    return make_packet(struct.pack(f">I{len(values)}d", seconds, *values), 1, sequence_count)


@dataclass
class DriftingTelemetry(SyntheticTelemetry):
    """Every nine days another channel starts to drift, and returns to normal after twelve.

    With a `seed` of 0, the last channel drifts from the start, which only a fleet can show.
    """

    step: int = 300
    is_ccsds: bool = False

    @cached_property
    def values(self):
        values = SyntheticTelemetry.values.func(self)
        days = (self.timestamps - self.start) / 86_400
        onset_days = range(_FIRST_ONSET_DAY, int(days[-1]), _ONSET_INTERVAL_DAYS)
        for column, onset_day in enumerate(onset_days, 1 + 10 * self.seed):
            age = days - onset_day
            values[:, column] += _DRIFT_PER_DAY * np.where((age > 0) & (age < 12), age, 0)
        values[:, -1] += _DRIFT_PER_DAY * days * (self.seed == 0)
        return values.round(3)

    def generate_packets(self, start_index=0, end_index=None) -> Iterator[tuple[str, str | bytes]]:
        if not self.is_ccsds:
            yield from super().generate_packets(start_index, end_index)
            return
        timestamps = self.timestamps.tolist()
        for index in range(self.packet_count)[start_index:end_index]:
            packet = encode_packet(timestamps[index], self.values[index].tolist(), index)
            yield f"packets/{self.source}", packet
