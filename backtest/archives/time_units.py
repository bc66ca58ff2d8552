"""Time units that a header or a cell states: `time_ms`, `days since 2000-01-01`, `250 ms`."""

import re
from decimal import Decimal
from typing import NamedTuple

from midwatch.backtest.archives.name_normalization import fold_name
from midwatch.engine.times import DAY, HOUR, MINUTE, SECOND

UNIT_NANOSECONDS = {"s": SECOND, "ms": 10**6, "us": 10**3, "ns": 1}
UNIT_NANOSECONDS |= {"min": MINUTE, "h": HOUR, "days": DAY, "excel": DAY}
UNIT_PATTERNS = {
    "ms": "ms|msecs?|millis|millisecs?|milliseconds?",
    "us": "[u\u03bc]s|[u\u03bc]secs?|micros|microsecs?|microseconds?",
    "ns": "ns|nsecs?|nanos|nanosecs?|nanoseconds?",
    "s": "s|secs?|seconds?",
    "min": "mins?|minutes",
    "h": "h|hrs?|hours",
    "days": "days",
}
_EPOCH = re.compile(r"(?i)since (\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d[\d:.]*(?:Z|[+-][\d:]+)?)?)")
# A scaled unit such as `10 ms` or `1/256 s`, or a layout such as `h:m:s`, is not a plain unit.
_NOT_A_UNIT = re.compile(r"(?<![a-z\d])\d+ ?[a-z\u03bc]|:")


class DeclaredUnit(NamedTuple):
    unit: str
    epoch: str | None


def parse_elapsed_time(text: str) -> int | None:
    """Return the nanoseconds in a cell such as `250 ms` or `25:00:01.5`, or None."""
    if clock := re.fullmatch(r"(\d{1,6}):([0-5]\d):([0-5]\d(?:\.\d{1,9})?)", text):
        return int(clock[1]) * HOUR + int(clock[2]) * MINUTE + int(Decimal(clock[3]) * SECOND)
    if count := re.fullmatch(r"(-?\d{1,19}(?:\.\d{1,9})?) ?(\D{1,12})", text):
        for unit, pattern in UNIT_PATTERNS.items():
            if re.fullmatch(pattern, fold_name(count[2])):
                return int(Decimal(count[1]) * UNIT_NANOSECONDS[unit])
    return None


def find_declared_unit(header: str) -> DeclaredUnit | None:
    """Return the unit that `header` names, or None unless it names exactly one."""
    epoch = _EPOCH.search(header)
    text = fold_name(re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", _EPOCH.sub("", header)))
    text = re.sub(r"\b(milli|micro|nano)[ _-](?=sec)", r"\1", text.replace("_", " "))
    terms = re.findall(r"[^\W\d]+", text)
    units = [
        unit
        for unit, pattern in UNIT_PATTERNS.items()
        if any(re.fullmatch(f"(?:time|timestamp)?(?:{pattern})", term) for term in terms)
    ]
    # `times`, `timestamps` and `S/C time` do not mean seconds.
    if len(units) != 1 or _NOT_A_UNIT.search(text) or re.search(r"\b(time(stamp)?s|s/c)\b", text):
        return None
    return DeclaredUnit(units[0], epoch[1] if epoch else None)
