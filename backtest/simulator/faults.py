"""Schedules random faults, and computes the effect of each kind on a channel."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from midwatch.backtest.simulator import orbit
from midwatch.backtest.simulator.mission import Fault, FaultKind, Mission
from midwatch.backtest.simulator.spacecraft import FRAMES_PER_SECOND, SAFE, SENSORS
from midwatch.detectors.protocol import Floats, Ints
from midwatch.engine.times import DAY, HOUR, MINUTE, MONTH, SECOND

_ORBIT_DURATION = round(orbit.ORBIT_SECONDS * SECOND)
_ANALOGUE_SENSORS = tuple(sensor.name for sensor in SENSORS if sensor.amplitude)
_PERIODIC_SENSORS = ("array_amps", "battery_temp", "panel_temp")


class FaultSpec(NamedTuple):
    sensors: Sequence[str]
    min_duration: int
    max_duration: int


FAULT_SPECS: dict[FaultKind, FaultSpec] = {
    "spike": FaultSpec(_ANALOGUE_SENSORS, 0, 0),
    "step": FaultSpec(_ANALOGUE_SENSORS, HOUR, 6 * HOUR),
    "ramp": FaultSpec(_ANALOGUE_SENSORS, 8 * HOUR, 20 * HOUR),
    "noise": FaultSpec(_ANALOGUE_SENSORS, 2 * HOUR, 6 * HOUR),
    "period": FaultSpec(_PERIODIC_SENSORS, 4 * HOUR, 8 * HOUR),
    "stuck": FaultSpec(_ANALOGUE_SENSORS, 3 * HOUR, 8 * HOUR),
    "quiet": FaultSpec(_PERIODIC_SENSORS, 4 * HOUR, 8 * HOUR),
    "new_state": FaultSpec(("mode",), 30 * MINUTE, 4 * HOUR),
    "rate": FaultSpec(("frame_count",), 2 * HOUR, 6 * HOUR),
    "relation": FaultSpec(("wheel_amps", "wheel_rpm"), 3 * HOUR, 8 * HOUR),
    "new_level": FaultSpec(_ANALOGUE_SENSORS, DAY, DAY),
}
# The offset of these remains after the fault's end. A counter keeps what it has accumulated.
PERSISTENT_KINDS: tuple[FaultKind, ...] = ("new_level", "rate")


def schedule_faults(
    mission: Mission, names: Sequence[str], get_sample_times: Callable[[int, int], Ints]
) -> list[Fault]:
    """Draw one fault in each equal time slot. The kinds are used in shuffled rounds.

    A fault is trimmed to the times that `get_sample_times` returns, so that each label starts and
    ends on a sample.
    """
    if not mission.faults_per_month:
        return []
    generator = np.random.default_rng([mission.seed, 4])
    slot_duration = round(min(MONTH / mission.faults_per_month, 36_500 * DAY))
    faults: list[Fault] = []
    kinds: list[FaultKind] = []
    for slot_start in range(
        mission.start + round(mission.clean_days * DAY), mission.end, slot_duration
    ):
        order = [] if kinds else generator.permutation(len(mission.fault_kinds)).tolist()
        kinds += [mission.fault_kinds[index] for index in order]
        kind = kinds.pop()
        spec = FAULT_SPECS[kind]
        columns = [
            column
            for column in range(len(names))
            if SENSORS[column % len(SENSORS)].name in spec.sensors
        ]
        channel = names[int(generator.choice(columns))]
        size = generator.uniform(0.5, 2) * generator.choice([-1, 1])
        duration = round(generator.uniform(spec.min_duration, spec.max_duration))
        # The last 12 hours of a slot have no fault, so that two faults are rarely one episode.
        start = slot_start + round(
            generator.random() * max(0, slot_duration - duration - 12 * HOUR)
        )
        if len(
            next_times := get_sample_times(start, start + (DAY if mission.passes else mission.step))
        ):
            times = get_sample_times(int(next_times[0]), int(next_times[0]) + duration)
            faults.append(Fault(kind, channel, int(times[0]), int(times[-1]), float(size)))
    return faults


def compute_fault_offset(
    fault: Fault,
    time: Ints,
    noise: Floats,
    amplitude: float,
    read_nominal: Callable[[Ints], Floats],
) -> Floats:
    """Return the offset that `fault` adds to a channel with values `read_nominal` + `noise`."""
    elapsed: Ints = np.minimum(time, fault.end) - fault.start
    progress: Floats = (elapsed + 1) / (fault.end - fault.start + 1)
    match fault.kind:
        case "spike":
            return np.full(len(time), 2 * fault.size * amplitude)
        case "step" | "new_level":
            return np.full(len(time), fault.size * amplitude)
        case "ramp":
            return 1.5 * fault.size * amplitude * progress
        case "noise":
            return 8 * abs(fault.size) * noise
        case "period":
            speed_factor = (1.5 + abs(fault.size) / 2) ** np.sign(fault.size)
            return read_nominal(
                fault.start + (elapsed * speed_factor).astype(np.int64)
            ) - read_nominal(time)
        case "stuck":
            return read_nominal(np.array([fault.start])) - read_nominal(time) - noise
        case "quiet":
            last_orbit = fault.start - np.arange(0, _ORBIT_DURATION, _ORBIT_DURATION // 64)
            return float(read_nominal(last_orbit).mean()) - read_nominal(time)
        case "new_state":
            return SAFE - read_nominal(time)
        case "rate":
            rate_change = fault.size if fault.size > 0 else fault.size / (1 - fault.size)
            return np.floor(rate_change * FRAMES_PER_SECOND * elapsed / SECOND)
        case "relation":
            # Cross-fade to the channel's values 9 orbits earlier, which are nominal in isolation.
            fade: Floats = np.clip(np.minimum(elapsed, fault.end - time) / (20 * MINUTE), 0, 1)
            return fade * (read_nominal(time - 9 * _ORBIT_DURATION) - read_nominal(time))
