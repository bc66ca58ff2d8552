"""Generates a mission's samples in blocks, so that memory use is independent of its length."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from midwatch.backtest.archives.events import TimeRange
from midwatch.backtest.simulator import faults, orbit
from midwatch.backtest.simulator.mission import Fault, Mission
from midwatch.backtest.simulator.spacecraft import (
    COUNTER_WRAP,
    MODES,
    SENSORS,
    Spacecraft,
    build_channel_names,
)
from midwatch.detectors.protocol import Floats, Ints
from midwatch.engine.errors import InputError
from midwatch.engine.telemetry.samples import NO_CATEGORY, Samples
from midwatch.engine.times import SECOND

_BLOCK_SAMPLES = 250_000


class ValueTable(NamedTuple):
    time: Ints
    values: Floats  # A row for each time. A mode is stored as its index in `MODES`.


class Simulation:
    def __init__(self, mission: Mission) -> None:
        self.mission = mission
        self.names = build_channel_names(mission.channels)
        self._sensors = [SENSORS[column % len(SENSORS)] for column in range(mission.channels)]
        sensors_by_name = zip(self.names, self._sensors, strict=True)
        self.units = {name: sensor.unit for name, sensor in sensors_by_name if sensor.unit}
        self.is_categorical = np.array([sensor.name == "mode" for sensor in self._sensors])
        self._columns = {name: column for column, name in enumerate(self.names)}
        if unknown := {fault.channel for fault in mission.scripted_faults} - set(self.names):
            raise InputError(f"the simulated spacecraft has no channel {min(unknown)!r}")
        self._spacecraft = Spacecraft(mission)
        random_faults = faults.schedule_faults(mission, self.names, self.get_sample_times)
        self.faults = sorted(
            [*random_faults, *mission.scripted_faults], key=lambda fault: fault.start
        )
        # Manoeuvres are planned events, not faults. Each is trimmed to its first and last sample.
        sampled = (
            self.get_sample_times(start, end) for start, end in self._spacecraft.list_manoeuvres()
        )
        self.manoeuvres = [
            TimeRange(int(times[0]), int(times[-1])) for times in sampled if len(times)
        ]

    def get_sample_times(self, start: int, end: int) -> Ints:
        """Return the sample times from `start` to `end` inclusive."""
        mission = self.mission
        first = max(0, -((mission.start - start) // mission.step))
        last = (min(end, mission.end) - mission.start) // mission.step
        offset = np.arange(first, last + 1) * mission.step
        if mission.passes:
            offset = offset[orbit.is_in_contact(offset / SECOND)]
        return mission.start + offset

    def generate_tables(self) -> Iterator[ValueTable]:
        mission = self.mission
        block_duration = max(1, _BLOCK_SAMPLES // mission.channels) * mission.step
        noise_scale = np.array([sensor.noise for sensor in self._sensors])
        counts_per_unit = np.array([sensor.counts_per_unit for sensor in self._sensors])
        is_counter = np.array([sensor.name == "frame_count" for sensor in self._sensors])
        for block_index, start in enumerate(range(mission.start, mission.end + 1, block_duration)):
            if not len(time := self.get_sample_times(start, start + block_duration - 1)):
                continue
            generator = np.random.default_rng([mission.seed, 5, block_index])
            noise = generator.standard_normal((len(time), mission.channels)) * noise_scale
            nominal = self._spacecraft.read(time, self._spacecraft.assemblies)
            values = nominal[:, : mission.channels] + noise
            for fault in self.faults:
                if fault.start < start + block_duration:
                    self._apply_fault(fault, time, noise, values)
            values = np.rint(values * counts_per_unit) / counts_per_unit
            values[:, is_counter] %= COUNTER_WRAP
            yield ValueTable(time, values)

    def generate_blocks(self) -> Iterator[Samples]:
        """Yield all samples in time order. Every call yields the same samples."""
        for time, values in self.generate_tables():
            category = np.where(self.is_categorical, values, NO_CATEGORY).astype(np.int32).ravel()
            samples = Samples.from_table(self.names, time, values)
            yield replace(samples, categories=MODES, category=category, units=self.units)

    def _apply_fault(self, fault: Fault, time: Ints, noise: Floats, values: Floats) -> None:
        is_persistent = fault.kind in faults.PERSISTENT_KINDS
        if not is_persistent and fault.end < time[0]:
            return
        rows = (time >= fault.start) & (is_persistent | (time <= fault.end))
        if not rows.any():
            return
        column = self._columns[fault.channel]
        assembly, sensor = divmod(column, len(SENSORS))
        values[rows, column] += faults.compute_fault_offset(
            fault,
            time[rows],
            noise[rows, column],
            SENSORS[sensor].amplitude,
            lambda times: self._spacecraft.read(times, np.array([assembly]))[:, sensor],
        )
