"""Converts timestamps in any unit and time scale to Unix nanoseconds."""

import re
from bisect import bisect_right
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from functools import cache, lru_cache
from importlib.resources import files

from midwatch.daemon.payloads.rejects import PayloadError, format_excerpt
from midwatch.daemon.settings.subscriptions import TimeScale, TimestampSettings, TimeUnit
from midwatch.engine.times import DAY, EARLIEST, LATEST, SECOND, format_time, to_nanoseconds

_NANOSECONDS_PER_UNIT: dict[TimeUnit, int] = {"s": SECOND, "ms": 10**6, "us": 1000, "ns": 1}
# Each scale's epoch on its own clock, and the offset from that clock to TAI.
_TIME_SCALES: dict[TimeScale, tuple[str, int | None]] = {
    "unix": ("1970-01-01", None),
    "gps": ("1980-01-06", 19 * SECOND),
    "tai": ("1958-01-01", 0),
    "j2000": ("2000-01-01T12:00:00", -32_184_000_000),
}
_MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")
_TAI_OFFSET_IN_1972 = 10 * SECOND
_RECENT_RANGE = range(to_nanoseconds(datetime(1990, 1, 1)), to_nanoseconds(datetime(2100, 1, 1)))
# A recent time that is parsed in too fine a unit falls this close to the epoch.
_NEAR_EPOCH_INTERVAL = 60 * DAY
_MAX_TEXT_LENGTH = 64
_NUMBER_PATTERN = re.compile(r"-?\d+(\.\d*)?([eE][+-]?\d{1,2})?", re.ASCII)
_DATE_TIME_PATTERN = re.compile(
    r"(\d{4})-(\d\d-\d\d|\d{3})[Tt ](\d\d:\d\d):(\d\d)(?:[.,](\d+))? ?([Zz]|UTC|[+-][\d:]{2,5})?",
    re.ASCII,
)


class TimestampParser:
    """Parses one subscription's timestamps. `settings.unit` overrides the format's unit."""

    def __init__(self, settings: TimestampSettings, default_unit: TimeUnit = "s") -> None:
        self._unit = settings.unit or default_unit
        self._unit_nanoseconds = _NANOSECONDS_PER_UNIT[self._unit]
        epoch, self._tai_offset = _TIME_SCALES[settings.scale]
        self._epoch = to_nanoseconds(datetime.fromisoformat(settings.epoch or epoch))
        self._min_plausible_elapsed = (
            _NEAR_EPOCH_INTERVAL if self._unit != "s" and not settings.epoch else 0
        )

    def parse_value(self, value: object) -> int:
        if type(value) is int:
            elapsed = value * self._unit_nanoseconds
        elif type(value) is float and -1e30 < value < 1e30:
            # A double holds a recent time to a quarter of a microsecond; finer digits are noise.
            elapsed = (
                round(value * (self._unit_nanoseconds / 1000)) * 1000
                if self._unit_nanoseconds > 1
                else int(value)
            )
        elif type(value) is not str or len(value) > _MAX_TEXT_LENGTH:
            raise PayloadError("bad_time", f"{format_excerpt(value)} is not a time")
        elif ":" in value or not _NUMBER_PATTERN.fullmatch(value):
            return _parse_date_time(value)
        else:
            elapsed = int(Decimal(value) * self._unit_nanoseconds)
        timestamp = self._add_epoch(elapsed)
        if not EARLIEST <= timestamp <= LATEST:
            detail = f"{format_excerpt(value)} in {self._unit} is outside the years 1900 to 2150"
            raise PayloadError("bad_time", detail + self._suggest_unit(elapsed))
        if 0 < elapsed < self._min_plausible_elapsed and (hint := self._suggest_unit(elapsed)):
            detail = f"{format_excerpt(value)} in {self._unit} is {format_time(timestamp)}"
            raise PayloadError("bad_time", detail + hint)
        return timestamp

    def convert_elapsed_time(self, elapsed: int) -> int:
        """Return the timestamp that is `elapsed` nanoseconds after the epoch."""
        if not EARLIEST <= (timestamp := self._add_epoch(elapsed)) <= LATEST:
            raise PayloadError("bad_time", "has a time outside the years 1900 to 2150")
        return timestamp

    def _add_epoch(self, elapsed: int) -> int:
        if self._tai_offset is None:
            return self._epoch + elapsed
        return _convert_tai_to_unix(self._epoch + elapsed + self._tai_offset)

    def _suggest_unit(self, elapsed: int) -> str:
        for unit, unit_nanoseconds in _NANOSECONDS_PER_UNIT.items():
            timestamp = self._epoch + elapsed * unit_nanoseconds // self._unit_nanoseconds
            if timestamp in _RECENT_RANGE and abs(timestamp - self._epoch) > _NEAR_EPOCH_INTERVAL:
                return (
                    f"; with `time: {{unit: {unit}}}` it would be in {format_time(timestamp)[:7]}"
                )
        return ""


@lru_cache(maxsize=256)
def _parse_date_time(text: str) -> int:
    """Parse RFC 3339, or the same with a day of the year. The default zone is UTC."""
    try:
        if not (match := _DATE_TIME_PATTERN.fullmatch(text)):
            raise ValueError
        year, day, minute, second, decimals, zone = match.groups("")
        if (seconds := int(second)) > 60:
            raise ValueError
        timestamp = _parse_minute(year, day, minute, zone)
    except ValueError, OverflowError:
        detail = f"{format_excerpt(text)} is not a time; write it like 2030-03-17T17:46:40Z"
        raise PayloadError("bad_time", detail) from None
    fraction = int(decimals[:9].ljust(9, "0"))
    timestamp += (
        seconds * SECOND + fraction if seconds < 60 else _map_inserted_second(60 * SECOND, fraction)
    )
    if not EARLIEST <= timestamp <= LATEST:
        raise PayloadError("bad_time", f"{format_excerpt(text)} is outside the years 1900 to 2150")
    return timestamp


@lru_cache(maxsize=256)
def _parse_minute(year: str, day: str, minute: str, zone: str) -> int:
    if len(day) == 3:
        ordinal_date = date(int(year), 1, 1) + timedelta(int(day) - 1)
        if ordinal_date.year != int(year):
            raise ValueError
        day = f"{ordinal_date:%m-%d}"
    offset = "" if zone.isalpha() else zone
    return to_nanoseconds(datetime.fromisoformat(f"{year}-{day}T{minute}{offset}"))


def _map_inserted_second(midnight: int, fraction: int) -> int:
    """Map a leap second, which Unix time lacks, into the day's last microsecond, in order."""
    return midnight - 1000 + fraction // 10**6


def _convert_tai_to_unix(tai: int) -> int:
    insertion_times = _load_inserted_seconds()
    inserted_count = bisect_right(insertion_times, tai)
    unix = tai - _TAI_OFFSET_IN_1972 - inserted_count * SECOND
    if inserted_count and (fraction := tai - insertion_times[inserted_count - 1]) < SECOND:
        return _map_inserted_second(unix - fraction + SECOND, fraction)
    return unix


@cache
def _load_inserted_seconds() -> list[int]:
    """Return the TAI start of each leap second. All leap seconds so far have been positive."""
    table_text = files("tzdata").joinpath("zoneinfo/leapseconds").read_text(encoding="utf-8")
    days = re.findall(r"^Leap\s+(\d+)\s+(\w+)\s+(\d+)\s+23:59:60", table_text, re.MULTILINE)
    return [
        to_nanoseconds(datetime(int(year), _MONTHS.index(month) + 1, int(day), tzinfo=UTC))
        + DAY
        + _TAI_OFFSET_IN_1972
        + earlier_count * SECOND
        for earlier_count, (year, month, day) in enumerate(days)
    ]


def guess_time_scale(timestamp: int, received_at: int) -> TimeScale | None:
    """Return the scale that puts `timestamp`, parsed as Unix time, near `received_at`."""
    for scale in _TIME_SCALES:
        parser = TimestampParser(
            TimestampSettings.model_construct(scale=scale, epoch=_TIME_SCALES[scale][0]), "ns"
        )
        try:
            if abs(parser.parse_value(timestamp) - received_at) < DAY:
                return None if scale == "unix" else scale
        except PayloadError:
            continue
    return None
