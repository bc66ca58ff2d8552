"""Times and durations, which are integer nanoseconds everywhere inside Midwatch."""

import re
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from typing import Annotated

import msgspec

from midwatch.engine.errors import InputError

# Struct fields of these types are converted by the HTTP API: a `Timestamp` (Unix nanoseconds) to
# RFC 3339, and an `Interval` (a duration in nanoseconds) to seconds.
TIMESTAMP_META = {"midwatch.type": "timestamp"}
INTERVAL_META = {"midwatch.type": "interval"}
Timestamp = Annotated[int, msgspec.Meta(extra=TIMESTAMP_META)]
Interval = Annotated[int, msgspec.Meta(extra=INTERVAL_META)]

SECOND = 1_000_000_000
MINUTE = 60 * SECOND
HOUR = 60 * MINUTE
DAY = 24 * HOUR
MONTH = 30 * DAY
# Timestamps are in [EARLIEST, LATEST], the years 1900 to 2150, so that the difference of two
# timestamps, or a timestamp plus a duration of up to MAX_DURATION, fits in 64 bits.
EARLIEST = -2_208_988_800 * SECOND
LATEST = 5_680_281_600 * SECOND
MAX_DURATION = 36_500 * DAY
# Sentinels that compare below and above every valid timestamp.
NEVER = EARLIEST - DAY
FOREVER = LATEST + DAY

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_UNITS = {"w": 7 * DAY, "d": DAY, "h": HOUR, "m": MINUTE, "s": SECOND, "ms": SECOND // 1000}
_UNIT_ALIASES = {"week": "w", "day": "d", "hour": "h", "hr": "h", "minute": "m", "min": "m"}
_UNIT_ALIASES |= {"second": "s", "sec": "s"}
_DURATION_TERM = re.compile(r"(\d+(?:\.\d+)?)\s*([a-z]+)\s*")


def parse_duration(text: str) -> int:
    """Return the nanoseconds in a duration such as `6h`, `1h30m` or `90 seconds`."""
    if re.fullmatch(r"\s*[\d.]+\s*M\s*", text):
        raise ValueError(f"{text!r} could be minutes or months: write it like 15m or 30d")
    normalized = text.strip().lower()
    terms = [
        (float(count), _UNITS.get(_UNIT_ALIASES.get(unit.removesuffix("s"), unit)))
        for count, unit in _DURATION_TERM.findall(normalized)
    ]
    if not terms or _DURATION_TERM.sub("", normalized) or not all(unit for _, unit in terms):
        raise ValueError(f"{text!r} is not a duration: write it like 30s, 15m, 6h or 30d")
    total = sum(count * unit for count, unit in terms if unit)
    if total > MAX_DURATION:
        raise ValueError(f"{text!r} is longer than 100 years")
    return round(total)


def format_duration(duration: int) -> str:
    """Format `duration` to three significant digits, in the largest unit that fits."""
    unit = next((unit for unit in "dhm" if duration >= _UNITS[unit]), "s")
    return f"{float(f'{duration / _UNITS[unit]:.3g}'):g}{unit}"


@lru_cache(maxsize=4096)  # Every message and active list repeats the times of its episodes.
def format_time(timestamp: int) -> str:
    """Format `timestamp` as RFC 3339 in UTC, with the 0, 3, 6 or 9 decimals that it needs."""
    seconds, fraction = divmod(timestamp, SECOND)
    decimals = re.sub(r"(000)+$", "", f"{fraction:09d}")
    date_and_time = f"{_EPOCH + timedelta(seconds=seconds):%Y-%m-%dT%H:%M:%S}"
    return f"{date_and_time}.{decimals}Z" if decimals else f"{date_and_time}Z"


def to_nanoseconds(value: datetime) -> int:
    """Return `value` as Unix nanoseconds. A naive datetime is interpreted as UTC."""
    aware = value if value.tzinfo else value.replace(tzinfo=UTC)
    return (aware - _EPOCH) // timedelta(microseconds=1) * 1000


def parse_time(text: str) -> int:
    """Return an ISO 8601 time as Unix nanoseconds. It is in UTC unless it has an offset."""
    try:
        parsed = datetime.fromisoformat(text.strip().upper().removesuffix("UTC").strip())
    except ValueError:
        raise InputError(
            f"{text!r} is not a time: write it like 2030-03-17 18:00, in UTC"
        ) from None
    # A datetime has only microseconds.
    nanoseconds = re.search(r"[.,]\d{6}(\d{1,3})", text)
    timestamp = to_nanoseconds(parsed) + (int(nanoseconds[1].ljust(3, "0")) if nanoseconds else 0)
    if not EARLIEST <= timestamp <= LATEST:
        raise InputError(f"{text!r} is not in the years 1900 to 2150")
    return timestamp
