"""Vectorized parsing of dates and times in text form."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from midwatch.detectors.protocol import Bools, Ints
from midwatch.engine.times import DAY, HOUR, MINUTE, SECOND

MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
MONTH_NAME = f"(?P<name>{'|'.join(MONTHS)})[a-z]*\\.?"
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
ZONE = r" ?(?P<utc>z|utc|gmt)? ?(?:(?P<sign>[+-])(?P<zone_hour>\d\d?):?(?P<zone_minute>\d\d)?)?"
_FRACTION = r"(?:[.,](?P<fraction>\d{1,9})\d*)?"
_TIME_OF_DAY = (
    rf"(?:(?:[t_:/-]|,? +(?:@ |at )?)(?P<hour>\d\d?):(?P<minute>\d\d)"
    rf"(?::(?P<second>\d\d){_FRACTION})?[ \xa0]?(?P<meridiem>[ap]m)?{ZONE})?"
)
_COMPACT_TIME_OF_DAY = (
    rf"(?:[t_ ]?(?P<hour>\d\d)(?P<minute>\d\d)(?P<second>\d\d)?{_FRACTION}{ZONE})?"
)
# A date whose order of day, month and year is ambiguous.
AMBIGUOUS_DATE = r"(?P<a>\d\d?)[-/.](?P<b>\d\d?)[-/.](?P<c>\d{4}|\d\d)"
COMPACT_DATE = r"(?P<year>(?:19|20|21)\d\d)(?P<month>0[1-9]|1[0-2])(?P<day>[0-2]\d|3[01])"
_PATTERN_TEXTS = [
    f"(?i)^{pattern}$"
    for pattern in (
        r"(?P<year>\d{4})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)" + _TIME_OF_DAY,
        AMBIGUOUS_DATE + _TIME_OF_DAY,
        r"(?P<year>\d{4})[-/:](?P<ordinal>\d{3})" + _TIME_OF_DAY,
        rf"{_WEEKDAY}(?P<day>\d\d?)[- /]?{MONTH_NAME}[- /,]*(?P<year>\d{{4}}){_TIME_OF_DAY}",
        rf"{_WEEKDAY}{MONTH_NAME} (?P<day>\d\d?),? (?P<year>\d{{4}}){_TIME_OF_DAY}",
        rf"(?P<year>\d{{4}})[- /]{MONTH_NAME}[- /](?P<day>\d\d?){_TIME_OF_DAY}",
        COMPACT_DATE + _COMPACT_TIME_OF_DAY,
    )
]
_PATTERNS = [re.compile(pattern, re.ASCII) for pattern in _PATTERN_TEXTS]
_OPTIONAL_FIELDS = "hour minute second fraction meridiem utc sign zone_hour zone_minute"


class Dates(NamedTuple):
    time: Ints
    valid: Bools
    zoned: Bools  # False where the text has no time zone, so that `time` is local time.


def is_date(text: str) -> bool:
    return any(pattern.match(text) for pattern in _PATTERNS)


def parse_dates(
    texts: pa.Array, order: str | None, patterns: Sequence[re.Pattern[str]] = _PATTERNS
) -> Dates:
    """Parse `texts`. `order` is dmy, mdy or ymd; if it is None, ambiguous dates are invalid."""
    dates = Dates(np.zeros(len(texts), np.int64), *np.zeros((2, len(texts)), bool))
    unmatched = np.arange(len(texts))
    first_text = texts[0].as_py() or "" if len(texts) else ""
    for pattern in sorted(patterns, key=lambda pattern: not pattern.match(first_text)):
        if not len(unmatched):
            break
        matches = pc.extract_regex(texts.take(unmatched), pattern.pattern)
        matched = matches.is_valid().to_numpy(zero_copy_only=False)
        if matched.any():
            matches = matches.drop_null()
            parts = dict.fromkeys(_OPTIONAL_FIELDS.split(), pa.repeat("", len(matches)))
            parts |= {field.name: matches.field(field.name) for field in matches.type}
            for output, part in zip(dates, _assemble_dates(parts, order), strict=True):
                output[unmatched[matched]] = part
            unmatched = unmatched[~matched]
    return dates


def _assemble_dates(parts: dict[str, pa.Array], order: str | None) -> Dates:
    def has_field(name: str) -> Bools:
        return np.asarray(pc.binary_length(parts[name])) > 0

    def parse_field(name: str) -> Ints:
        if not has_field(name).any():
            return np.zeros(len(parts[name]), np.int64)
        return np.asarray(pc.ascii_lpad(parts[name], 1, "0").cast(pa.int64()))

    if "a" in parts:
        fields = dict(zip(order or "dmy", map(parse_field, "abc"), strict=True))
        year, month, day = fields["y"], fields["m"], fields["d"]
    elif "ordinal" in parts:
        year, day = parse_field("year"), parse_field("ordinal")
        month = np.ones_like(year)
    elif "name" in parts:
        year, day = parse_field("year"), parse_field("day")
        month = np.asarray(pc.index_in(pc.ascii_lower(parts["name"]), pa.array(MONTHS))) + 1
    else:
        year, month, day = parse_field("year"), parse_field("month"), parse_field("day")
    if "a" in parts or "short_year" in parts:
        year = np.where(year < 100, year + np.where(year < 69, 2000, 1900), year)
    months = (year - 1970) * 12 + month - 1
    days = _get_first_day(months) + day - 1
    valid = (year >= 1900) & (year <= 2150) & (month >= 1) & (month <= 12) & (day >= 1)
    valid &= days < _get_first_day(months + (12 if "ordinal" in parts else 1))
    valid &= "a" not in parts or order is not None

    hour, minute, second = parse_field("hour"), parse_field("minute"), parse_field("second")
    if has_field("meridiem").any():
        valid &= ~has_field("meridiem") | (hour <= 12)
        afternoon = np.asarray(pc.equal(pc.ascii_lower(parts["meridiem"]), "pm"))
        hour = np.where(has_field("meridiem"), hour % 12 + 12 * afternoon, hour)
    if "millisecond" in parts:
        parts["fraction"] = pc.ascii_lpad(parts["millisecond"], 3, "0")
    parts["fraction"] = pc.ascii_rpad(parts["fraction"], 9, "0")
    fraction = parse_field("fraction")
    # Unix time has no leap second, so it is mapped into the minute's last microsecond.
    compressed_second = MINUTE - 1000 + fraction // 10**6
    within_minute = np.where(second == 60, compressed_second, second * SECOND + fraction)
    time_of_day = hour * HOUR + minute * MINUTE + within_minute
    valid &= (time_of_day <= DAY) & (minute < 60) & (second <= 60)
    valid &= (parse_field("zone_hour") < 24) & (parse_field("zone_minute") < 60)
    offset = parse_field("zone_hour") * HOUR + parse_field("zone_minute") * MINUTE
    offset[np.asarray(pc.equal(parts["sign"], "-"))] *= -1
    return Dates(days * DAY + time_of_day - offset, valid, has_field("utc") | has_field("sign"))


def _get_first_day(months: Ints) -> Ints:
    return months.astype("datetime64[M]").astype("datetime64[D]").astype(np.int64)
