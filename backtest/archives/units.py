"""Units inside value cells. Dashboards change the prefix from row to row: 980 mA, then 1.07 A."""

import re

_PREFIXES = {"": 1.0, "p": 1e-12, "n": 1e-9, "u": 1e-6, "\u03bc": 1e-6, "m": 1e-3, "c": 1e-2}
_PREFIXES |= {"k": 1e3, "M": 1e6, "G": 1e9, "Ki": 2.0**10, "Mi": 2.0**20, "Gi": 2.0**30}
_SCALABLE = "V A W Wh Ah J Hz Pa bar m g s T F N Nm K B b bit bps B/s b/s m/s rad rad/s \u03a9 ohm"
# The base unit and scale factor of each unit symbol.
_SCALES = {
    prefix + unit: (unit, scale)
    for unit in _SCALABLE.split()
    for prefix, scale in _PREFIXES.items()
}
_SCALES |= {
    name + plural: ("s", scale)
    for name, scale in {"min": 60.0, "hour": 3600.0, "day": 86400.0, "week": 604800.0}.items()
    for plural in ("", "s")
}
_UNSCALABLE = re.compile(r"%|\u00b0[CF]?(/s)?|C|degC|deg(/s)?|dB[a-zA-Z]{0,2}|(?i:rpm)|psi|h")
# Suffixes that mean thousands, millions or billions if the channel's other cells have no unit.
MULTIPLIERS = ("K", "k", "M", "Mil", "Bil")


def is_unit(text: str, after_space: bool) -> bool:
    """Return True if `text`, which follows a number, is a unit."""
    if text in _SCALES or _UNSCALABLE.fullmatch(text):
        return True
    return after_space and " " not in text and (len(text) == 1 or not text.isupper())


def get_conversion_factor(unit: str, target_unit: str) -> float | None:
    """Return the factor from `unit` to `target_unit`, or None if their base units differ."""
    base, scale = _SCALES.get(unit, (unit, 1.0))
    target_base, target_scale = _SCALES.get(target_unit, (target_unit, 1.0))
    return scale / target_scale if base == target_base else None
