"""Value types and operations that several sections of the settings share."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, PlainSerializer

from midwatch.engine.times import SECOND, parse_duration

_BOOLEANS = {"true": "1", "false": "0"}


def _parse_positive_duration(text: object) -> int:
    if (duration := parse_duration(str(text))) <= 0:
        raise ValueError("must be longer than zero")
    return duration


# Written as text such as `6h`; stored as nanoseconds.
Duration = Annotated[
    int,
    BeforeValidator(_parse_positive_duration),
    PlainSerializer(lambda duration: f"{duration // SECOND}.{duration % SECOND:09d}s"),
]


def normalize_state(state: str | float) -> str:
    """Normalize a state name, so that `SAFE` equals `safe`, and `true` equals `1` and `1.0`."""
    text = str(state).strip().casefold()
    try:
        return repr(float(_BOOLEANS.get(text, text)) + 0.0)
    except ValueError:
        return text


def parse_state_number(state: str) -> float | None:
    """Return the number that `state` spells, or None if it is a name."""
    try:
        return float(normalize_state(state))
    except ValueError:
        return None


def get_configured_keys(section: BaseModel) -> dict[str, Any]:
    return {key: getattr(section, key) for key in section.model_fields_set}


def merge_values(base: Any, override: Any) -> Any:
    """Merge sections and mappings key by key. Any other `override` replaces `base`."""
    if isinstance(base, BaseModel) and type(base) is type(override):
        keys = merge_values(get_configured_keys(base), get_configured_keys(override))
        return base.model_copy(update=keys)
    if isinstance(base, dict) and isinstance(override, dict):
        return base | {key: merge_values(base.get(key), value) for key, value in override.items()}
    return override
