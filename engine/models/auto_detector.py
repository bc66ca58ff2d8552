"""The detectors that `auto` runs, and the division of a source's false-alarm budget."""

from collections.abc import Collection

from midwatch.detectors.registry import AUTO, DETECTORS, get_detector
from midwatch.engine.settings.schema import EngineSettings

NOVELTY = "novelty"
# A companion of `novelty` is only needed for broken relations between channels, which are rarer.
# Its budget is additional, so that its presence never raises the threshold of `novelty`.
_COMPANION_BUDGET_FRACTION = 0.1
_COMPANION_FLOOR_FACTOR = 1.5


def list_configured_detectors(settings: EngineSettings) -> list[str]:
    return [settings.detector, *(group.detector for group in settings.groups.values())]


def resolve_online_detector(configured: str, settings: EngineSettings) -> str | None:
    """Return the online detector that the `configured` name implies, if any."""
    if configured == AUTO:
        return NOVELTY if settings.auto_novelty else None
    return configured if DETECTORS[configured].online else None


def has_fitted_models(settings: EngineSettings) -> bool:
    names = list_configured_detectors(settings)
    return any(name == AUTO or not DETECTORS[name].online for name in names)


def is_companion(name: str, settings: EngineSettings) -> bool:
    """Return True if the detector runs only because `auto` selected it alongside `novelty`."""
    return settings.auto_novelty and name not in (NOVELTY, *list_configured_detectors(settings))


def compute_alarm_budget(name: str, detectors: Collection[str], settings: EngineSettings) -> float:
    """Return the false alarms per month allotted to `name`, one of the running `detectors`."""
    is_extra = is_companion(name, settings)
    peer_count = sum(is_companion(detector, settings) == is_extra for detector in detectors)
    fraction = _COMPANION_BUDGET_FRACTION if is_extra else 1.0
    return settings.false_alarms_per_month * fraction / peer_count


def get_threshold_floor(name: str, settings: EngineSettings) -> float:
    factor = _COMPANION_FLOOR_FACTOR if is_companion(name, settings) else 1.0
    return get_detector(name).FLOOR * factor
