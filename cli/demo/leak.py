"""A second spacecraft, with enough history for an advisory: its tank has begun to leak."""

import json
from collections.abc import Iterator

import numpy as np

from midwatch.engine.times import DAY, HOUR, SECOND

SOURCE = "Skua"
CHANNELS = {"tank_pressure": {"limits": {"low": 18}}}
DURATION_DAYS = 42
_LEAK_DAYS, _LEAK_BAR_PER_DAY = 8, 0.02
_STEP = 2 * HOUR


def generate_packets(end: int) -> Iterator[str]:
    times = np.arange(end - DURATION_DAYS * DAY, end, _STEP)
    days = (times - end) / DAY
    generator = np.random.default_rng(0)
    temperatures = 18 + 2 * np.sin(days / 2) + generator.normal(0, 0.1, len(days))
    pressures = 22 * (temperatures + 273) / 291 + generator.normal(0, 0.01, len(days))
    pressures -= _LEAK_BAR_PER_DAY * np.maximum(days + _LEAK_DAYS, 0)
    for timestamp, temperature, pressure in zip(
        times.tolist(), temperatures, pressures, strict=True
    ):
        values = {"tank_temp": round(temperature, 2), "tank_pressure": round(pressure, 3)}
        yield json.dumps({"time": timestamp // SECOND, "values": values})
