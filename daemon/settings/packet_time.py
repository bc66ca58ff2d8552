"""The syntax of `time.fields`, which locates the time in a space packet."""

import re
from fractions import Fraction

_UNIT_SECONDS = {
    **dict.fromkeys(("d", "day", "days"), Fraction(86_400)),
    **{unit: Fraction(1, 1000**index) for index, unit in enumerate(("s", "ms", "us", "ns", "ps"))},
}
_SECONDS = re.compile(r"\d{1,20}(\.\d{1,20}|/[1-9]\d{0,19})?", re.ASCII)
_BIT_RANGE = re.compile(r"bits (\d{1,6})-(\d{1,6})", re.ASCII)
_MAX_FIELD_BITS = 64


def parse_time_unit(text: str) -> Fraction | None:
    """Return the seconds per count, or None for `fraction`, which depends on the field's size."""
    if text == "fraction" or text in _UNIT_SECONDS:
        return _UNIT_SECONDS.get(text)
    if _SECONDS.fullmatch(text) and (seconds := Fraction(text)):
        return seconds
    raise ValueError(
        f"{text[:40]!r} is none of days, s, ms, us, ns, ps, fraction, or seconds such as 1/256"
    )


def parse_bit_range(key: str) -> tuple[int, int] | None:
    """Return the position and size for a key like `bits 48-79`, or None for a parameter's name."""
    if not (match := _BIT_RANGE.fullmatch(key)):
        return None
    first, last = map(int, match.groups())
    if not 0 <= last - first < _MAX_FIELD_BITS:
        raise ValueError(f"{key} must cover 1 to {_MAX_FIELD_BITS} bits")
    return first, last - first + 1
