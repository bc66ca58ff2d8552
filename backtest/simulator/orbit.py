"""Illumination and ground contact, as functions of seconds since the start of the mission."""

import numpy as np

from midwatch.detectors.protocol import Bools, Floats

ORBIT_SECONDS = 5_676.0  # The period of a circular orbit at an altitude of about 500 km.
YEAR_SECONDS = 365.25 * 86_400
_EARTH_OVER_ORBIT_RADIUS = 6_378 / 6_878


def compute_beta_angle(seconds: Floats) -> Floats:
    """Return the Sun's angle to the orbit plane, which varies annually and with precession."""
    yearly, precession = (
        np.sin(2 * np.pi * seconds / YEAR_SECONDS),
        np.sin(2 * np.pi * seconds / 6.3e6),
    )
    degrees: Floats = 30 + 20 * yearly + 6 * precession
    return np.radians(degrees)


def compute_solar_flux(seconds: Floats) -> Floats:
    return 1 + 0.034 * np.cos(2 * np.pi * seconds / YEAR_SECONDS)


def compute_sunlit_fraction(seconds: Floats) -> Floats:
    """Return the fraction of the orbit outside the Earth's shadow. An orbit starts at sunrise."""
    horizon = np.sqrt(1 - _EARTH_OVER_ORBIT_RADIUS**2)
    shadow: Floats = np.arccos(horizon / np.cos(compute_beta_angle(seconds))) / np.pi
    return 1 - shadow


def compute_lagged_sunlight(phase: Floats, sunlit_fraction: Floats, lag: Floats) -> Floats:
    """Return the response, from 0 to 1, of a first-order lag to the day and night cycle.

    `lag` is the time constant in orbits. The periodic solution is stateless, so any `phase` can
    be evaluated.
    """
    at_sunset = np.expm1(-sunlit_fraction / lag) / np.expm1(-1 / lag)
    at_sunrise = at_sunset * np.exp((sunlit_fraction - 1) / lag)
    is_sunlit = phase < sunlit_fraction
    decay = np.exp(-np.where(is_sunlit, phase, phase - sunlit_fraction) / lag)
    return np.where(is_sunlit, 1 - (1 - at_sunrise) * decay, at_sunset * decay)


def is_in_contact(seconds: Floats) -> Bools:
    """Return True during passes, which last up to 12 minutes and come in two clusters a day."""
    orbit, offset = np.divmod(seconds, ORBIT_SECONDS)
    off_track = np.sin(2 * np.pi * orbit * ORBIT_SECONDS / 86_400) / 0.6
    half_duration = 360 * np.sqrt(np.clip(1 - off_track**2, 0, None))
    # The pass's position in the orbit drifts, so that passes occur in sunlight and in eclipse.
    pass_centre = ORBIT_SECONDS * (0.5 + 0.4 * np.sin(orbit / 41))
    return np.abs(offset - pass_centre) < half_duration
