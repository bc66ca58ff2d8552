"""The nominal readings of the simulated spacecraft at any time, before sensor noise.

The spacecraft consists of assemblies of ten channels. They have one orbit, and each has its own
gain, thermal mass, mode schedule and disturbances. The model is stateless, so a fault can use a
channel's readings from another time.
"""

from typing import NamedTuple

import numpy as np

from midwatch.backtest.archives.events import TimeRange
from midwatch.backtest.simulator import orbit
from midwatch.backtest.simulator.mission import Mission
from midwatch.detectors.protocol import Floats, Ints
from midwatch.engine.times import MONTH, SECOND


class Sensor(NamedTuple):
    name: str
    unit: str | None
    amplitude: float  # The approximate peak-to-peak range on a nominal day.
    noise: float
    counts_per_unit: float  # The converter's resolution.


SENSORS = (
    Sensor("mode", None, 0, 0, 1),
    Sensor("array_amps", "A", 8, 0.04, 100),
    Sensor("bus_volts", "V", 1.5, 0.02, 200),
    Sensor("load_amps", "A", 2.5, 0.04, 100),
    Sensor("battery_temp", "degC", 4, 0.05, 50),
    Sensor("panel_temp", "degC", 70, 0.4, 10),
    Sensor("wheel_rpm", "rpm", 1400, 6, 1),
    Sensor("wheel_amps", "A", 0.2, 0.002, 2000),
    Sensor("tank_pressure", "bar", 0.2, 0.02, 200),
    Sensor("frame_count", None, 0, 0, 1),
)
MODES = ("IDLE", "SCIENCE", "DOWNLINK", "MANOEUVRE", "SAFE")
IDLE, SCIENCE, DOWNLINK, MANOEUVRE, SAFE = range(len(MODES))
FRAMES_PER_SECOND = 0.25
COUNTER_WRAP = 65_536
MANOEUVRE_SECONDS = 2_400
MANOEUVRE_CHANNELS = ("mode", "load_amps", "bus_volts", "wheel_rpm", "wheel_amps")
_MODE_AMPS = np.array([2.0, 3.6, 4.2, 5.5])
_KNOTS_PER_PAGE = 128  # Seeding a generator costs as much as thousands of draws.


def build_channel_names(channel_count: int) -> list[str]:
    """Return `bus_volts` for the first assembly, `bus_volts_2` for the second, and so on."""
    indices = (divmod(column, len(SENSORS)) for column in range(channel_count))
    return [
        SENSORS[sensor].name + (f"_{assembly + 1}" if assembly else "")
        for assembly, sensor in indices
    ]


class Spacecraft:
    def __init__(self, mission: Mission) -> None:
        self.assemblies = np.arange(-(-mission.channels // len(SENSORS)))
        self._mission = mission
        parameters = np.random.default_rng([mission.seed, 0]).random((len(self.assemblies), 3))
        self._gain = 0.8 + 0.4 * parameters[:, 0]
        self._lag = 0.15 + 0.15 * parameters[:, 1]
        self._wheel_phase = 2 * np.pi * parameters[:, 2]
        # The first entry lies before the mission, so that every time has a latest manoeuvre.
        self._manoeuvre_starts = np.array([-1e12])
        if mission.manoeuvres_per_month:
            period = MONTH / SECOND / mission.manoeuvres_per_month
            starts = np.arange(0.75 * period, (mission.end - mission.start) / SECOND, period)
            self._manoeuvre_starts = np.append(
                self._manoeuvre_starts, starts // orbit.ORBIT_SECONDS * orbit.ORBIT_SECONDS
            )

    def list_manoeuvres(self) -> list[TimeRange]:
        starts = [
            self._mission.start + int(seconds) * SECOND for seconds in self._manoeuvre_starts[1:]
        ]
        return [TimeRange(start, start + MANOEUVRE_SECONDS * SECOND - 1) for start in starts]

    def read(self, time: Ints, assemblies: Ints) -> Floats:
        """Return a row for each of `time`, with ten columns for each of `assemblies`."""
        seconds = ((time - self._mission.start) / SECOND)[:, None]
        years = seconds / orbit.YEAR_SECONDS
        orbit_number, phase = np.divmod(seconds / orbit.ORBIT_SECONDS, 1)
        sunlit_fraction, flux = (
            orbit.compute_sunlit_fraction(seconds),
            orbit.compute_solar_flux(seconds),
        )
        gain, lag = self._gain[assemblies], self._lag[assemblies]
        heating = orbit.compute_lagged_sunlight(phase, sunlit_fraction, lag)
        charge = orbit.compute_lagged_sunlight(phase, sunlit_fraction, 4 * lag)

        manoeuvre_start = self._manoeuvre_starts[
            np.searchsorted(self._manoeuvre_starts, seconds, "right") - 1
        ]
        progress = (seconds - manoeuvre_start) / MANOEUVRE_SECONDS
        is_slewing = (progress < 1) & (assemblies == 0)
        slew = np.where(is_slewing, np.sin(np.pi * progress), 0)

        mode_draw = self._draw_uniform(orbit_number, assemblies, 1)
        mode = np.where((mode_draw < 0.6) & (phase > 0.1) & (phase < 0.5), SCIENCE, IDLE)
        mode = np.where((mode_draw > 0.4) & (phase > 0.75) & (phase < 0.87), DOWNLINK, mode)
        mode = np.where(is_slewing, MANOEUVRE, mode)
        load = gain * _MODE_AMPS[mode] + 0.15 * self._compute_value_noise(
            seconds / 1_800, assemblies, 2
        )
        momentum = 250 * np.sin(4 * np.pi * phase + self._wheel_phase[assemblies])
        rpm = 3_000 + gain * (
            momentum + 500 * self._compute_value_noise(seconds / 3_000, assemblies, 3)
        )
        rpm += 1_800 * slew
        sun = np.where(
            phase < sunlit_fraction, 0.85 + 0.15 * np.sin(np.pi * phase / sunlit_fraction), 0
        )

        readings = {
            "mode": mode,
            "array_amps": 8 * gain * sun * flux * 0.975**years,
            "bus_volts": 26.8 + 4 * charge - 0.2 * load - 0.08 * years,
            "load_amps": load,
            "battery_temp": 4 + 14 * charge * flux + 0.5 * years,
            "panel_temp": -35 + 80 * heating * flux + 1.2 * years,
            "wheel_rpm": rpm,
            "wheel_amps": 0.05 + 1.4e-4 * rpm * (1 + 0.02 * years),
            "tank_pressure": 22 * gain * 0.97**years,
            "frame_count": np.floor(seconds * FRAMES_PER_SECOND) + 7_919 * assemblies,
        }
        table = np.empty((len(time), len(assemblies), len(SENSORS)))
        for column, sensor in enumerate(SENSORS):
            table[:, :, column] = readings[sensor.name]
        return table.reshape(len(time), len(assemblies) * len(SENSORS))

    def _draw_uniform(self, knot: Floats, assemblies: Ints, stream: int) -> Floats:
        """Return a uniform number that depends only on the seed, `knot`, assembly and `stream`."""
        knots, row = np.unique(knot.astype(np.int64), return_inverse=True)
        pages, offset = np.divmod(knots, _KNOTS_PER_PAGE)
        values = np.empty((len(knots), len(assemblies)))
        for page in np.unique(pages).tolist():
            generator = np.random.default_rng([self._mission.seed, stream, page % 2**63])
            table = generator.random((assemblies.max() + 1, _KNOTS_PER_PAGE))[assemblies]
            values[pages == page] = table.T[offset[pages == page]]
        return values[row.ravel()]

    def _compute_value_noise(self, position: Floats, assemblies: Ints, stream: int) -> Floats:
        """Return smooth, aperiodic value noise from -1 to 1, with knots at integer `position`."""
        knot, fraction = np.divmod(position, 1)
        before, after = np.split(
            self._draw_uniform(np.vstack([knot, knot + 1]), assemblies, stream), 2
        )
        interpolated: Floats = before + (after - before) * fraction**2 * (3 - 2 * fraction)
        return 2 * interpolated - 1
