"""Synthetic missions with one slow fault, on backgrounds that differ from seed to seed."""

from typing import NamedTuple

import numpy as np
from scipy.signal import lfilter

from midwatch.engine.telemetry.samples import Samples
from midwatch.engine.times import DAY, SECOND

START = 22_000 * DAY
# The channel on which each fault must be reported.
FAULT_CHANNELS = {
    "capacity": "battery_volts",
    "friction": "wheel_2_amps",
    "leak": "tank_pressure",
    "sensor_drift": "plate_temp_2",
    "duty_cycle": "heater",
    "noise": "gyro_rate",
    "counter_rate": "memory_errors",
    "amplitude": "panel_temp",
}


class Background(NamedTuple):
    orbit_minutes: float
    season_days: float
    step_seconds: int
    noise: float  # A factor on every sensor's noise.
    weather: float  # The standard deviation of a slow, shared temperature disturbance.
    contact_fraction: float
    onset_day: int
    severity: float  # A factor on the fault's rate.


def draw_background(seed):
    generator = np.random.default_rng([seed, 1])
    return Background(
        orbit_minutes=generator.choice([91.3, 98.6, 112.4, 718, 1436]),
        season_days=generator.choice([36, 52, 73, 120, 182.6, 365.25]),
        step_seconds=int(generator.choice([150, 200, 300])),
        noise=generator.choice([0.5, 1, 3]),
        weather=generator.choice([0, 0.15, 0.4]),
        contact_fraction=generator.choice([1, 1, 1, 0.1]),
        onset_day=int(generator.integers(35, 160)),
        severity=generator.choice([0.5, 1, 2]),
    )


def generate_mission(fault, background, seed, days_after_onset=60):
    """Return the samples. `fault` is a key of FAULT_CHANNELS, or None."""
    generator = np.random.default_rng([seed, 2])
    step = background.step_seconds
    seconds = np.arange(0, (background.onset_day + days_after_onset) * 86_400, step)
    days = seconds / 86_400
    growth = dict.fromkeys(FAULT_CHANNELS, 0)
    growth[fault] = background.severity * np.maximum(days - background.onset_day, 0) / 50

    def draw_noise(deviation):
        return generator.normal(0, deviation * background.noise, len(days))

    def filter_low_pass(values, time_constant_seconds):
        decay = np.exp(-step / time_constant_seconds)
        return lfilter([1 - decay], [1, -decay], values)

    phase = seconds / (60 * background.orbit_minutes) % 1
    season = np.sin(2 * np.pi * (days / background.season_days + generator.random()))
    shadow_fraction = 0.32 + 0.04 * season
    is_sunlit = phase >= shadow_fraction
    discharge = np.maximum(np.minimum(phase, 2.2 * shadow_fraction - 1.2 * phase), 0)
    heating = filter_low_pass(is_sunlit - 0.68, 15 * background.orbit_minutes)
    weather = filter_low_pass(generator.normal(size=len(days)), 3 * 86_400)
    weather *= background.weather / weather.std()
    plate = 10 + 9 * heating + weather + 0.002 * days
    channels = {
        "sunlit": is_sunlit * 1.0,
        "array_amps": is_sunlit * (5 - 3e-4 * days + draw_noise(0.04)),
        "battery_volts": 29 - 4 * discharge * (1 + 0.5 * growth["capacity"]) + draw_noise(0.02),
        "plate_temp_1": plate + draw_noise(0.1),
        "plate_temp_2": plate - 0.5 - 4 * growth["sensor_drift"] + draw_noise(0.1),
        "panel_temp": 60 * heating * (1 + growth["amplitude"]) + 2 * weather + draw_noise(0.4),
        "tank_pressure": 18 + 0.02 * plate - 0.001 * days - 2 * growth["leak"] + draw_noise(0.02),
        "heater": 1.0 * (seconds / 2111 % 1 < 0.3 - 0.02 * season + 0.4 * growth["duty_cycle"]),
        "gyro_rate": draw_noise(0.01) * (1 + 4 * growth["noise"]),
        "memory_errors": np.cumsum(
            generator.poisson(step / 300 * (1 + 2 * growth["counter_rate"] + 0 * days))
        )
        % 4096,
    }
    for index in range(1, 4):
        speed = 3000 + 700 * np.sin(2 * np.pi * phase + 2 * index)
        speed += (
            4000 * filter_low_pass(generator.normal(size=len(days)), 86_400) * background.weather
        )
        friction = 1 + 0.8 * growth["friction"] * (index == 2)
        channels[f"wheel_{index}_rpm"] = speed + draw_noise(4)
        channels[f"wheel_{index}_amps"] = 0.04 + 4e-5 * speed * friction + draw_noise(0.003)
    in_contact = seconds / 6733 % 1 < background.contact_fraction
    table = np.column_stack(list(channels.values())).round(3)[in_contact]
    return Samples.from_table(list(channels), START + seconds[in_contact] * SECOND, table)
