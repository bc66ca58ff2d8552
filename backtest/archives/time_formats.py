"""Compiles the patterns of --time-format, and suggests one for cells that were not recognized."""

import re
from datetime import date

import pyarrow as pa
import pyarrow.compute as pc

from midwatch.backtest.archives.dates import MONTH_NAME, MONTHS, ZONE, parse_dates
from midwatch.engine.errors import InputError

# The directives of strptime, and %L as in Ruby. Each maps to fields that `parse_dates` assembles.
_DIRECTIVES = {
    "Y": r"(?P<year>\d{4})",
    "y": r"(?P<year>\d\d)(?P<short_year>)",
    "m": r"(?P<month>\d\d?)",
    "d": r"(?P<day>\d\d?)",
    "j": r"(?P<ordinal>\d{1,3})",
    "M": r"(?P<minute>\d\d?)",
    "S": r"(?P<second>\d\d?)",
    "f": r"(?P<fraction>\d{1,9})\d*",
    "L": r"(?P<millisecond>\d{1,3})",
    "p": "(?P<meridiem>[ap]m)",
    "z": ZONE,
    "%": "%",
    **dict.fromkeys("HI", r"(?P<hour>\d\d?)"),
    **dict.fromkeys("bB", MONTH_NAME),
    **dict.fromkeys("aA", "[a-z]+"),
}
_DATE_ORDERS = ("Ymd", "Yj", "dmY", "mdY", "dmy", "mdy", "ymd")
# Replacements for the parts of a cell whose meaning does not depend on their position.
_KNOWN_PARTS = (
    (r"(?<=:\d\d) ?(Z|UTC|GMT|[+-]\d\d:?\d\d)(?= |$)|(?<=\d) ?(Z|UTC|GMT)$", "%z"),
    (r"(?<!\d)\d\d?:\d\d:\d\d(?!\d)", "%H:%M:%S"),
    (r"(?<![\d:])\d\d?:\d\d(?![\d:.,])", "%H:%M"),
    (rf"(?<![a-z%])({'|'.join(MONTHS)})[a-z]*", "%b"),
    (r"\b(mon|tue|wed|thu|fri|sat|sun)[a-z]*", "%a"),
    (r"(?<![a-z%])[ap]m\b", "%p"),
)
_COMPACT_FIELD_WIDTHS = {6: "222", 8: "422", 12: "42222", 14: "422222", 17: "4222223"}


def get_date_prefix_format(time_format: str) -> str:
    """Return the format of the part of the date that `time_format` lacks, which --date supplies."""
    if re.search("%[Yy]", time_format):
        return ""
    return "%Y " if re.search("%[mdjbB]", time_format) else "%Y-%m-%d "


def compile_time_format(time_format: str) -> re.Pattern[str]:
    """Return the regular expression for `time_format` after its date prefix."""
    try:
        expression = re.sub(
            r"(?s)%(.?)|( +)|.",
            lambda part: (
                " +" if part[2] else re.escape(part[0]) if part[1] is None else _DIRECTIVES[part[1]]
            ),
            get_date_prefix_format(time_format) + time_format,
        )
        pattern = re.compile(f"(?i)^{expression}$", re.ASCII)
    except KeyError, re.error:
        directives = " ".join(f"%{letter}" for letter in _DIRECTIVES)
        raise InputError(f"--time-format may use each of these once: {directives}") from None
    fields = set(pattern.groupindex)
    has_day = "ordinal" in fields or ("day" in fields and fields & {"month", "name"})
    if not has_day:
        raise InputError("--time-format needs a month and a day, or %j, or else no date field")
    return pattern


def suggest_formats(texts: pa.Array) -> list[str]:
    """Return the formats that parse the first of `texts` and the greatest number of the others."""
    template = texts[0].as_py()[:100].replace("%", "%%")
    for pattern, directives in _KNOWN_PARTS:
        template = re.sub(pattern, directives, template, count=1, flags=re.IGNORECASE)
    for orders in (_DATE_ORDERS, ("",), ("j", "md", "dm")):
        counts = {}
        for time_format in filter(None, (_fill_template(template, order) for order in orders)):
            try:
                if not (valid := _parse_cells(texts, time_format))[0]:
                    continue
            except InputError:
                continue
            counts[time_format] = sum(valid)
        if counts:
            return [name for name, count in counts.items() if count == max(counts.values())]
    return []


def _parse_cells(texts: pa.Array, time_format: str) -> list[bool]:
    prefix = date(2000, 1, 1).strftime(get_date_prefix_format(time_format))
    texts = pc.binary_join_element_wise(prefix, texts, "")
    return list(parse_dates(texts, None, [compile_time_format(time_format)]).valid)


def _fill_template(template: str, date_order: str) -> str | None:
    """Replace the digit runs of `template` with the date fields in order, then the time fields."""
    fields = [field for field in date_order if field != "m" or "%b" not in template]
    required_count = len(fields) if date_order or "%H" in template else 3
    fields += ([] if "%H" in template else list("HMS")) + ["f"]
    used_fields: list[str] = []

    def replace_digits(digits: re.Match[str]) -> str:
        is_fraction = fields[len(used_fields) :] == ["f"]
        field_count = 1 if is_fraction else len(_COMPACT_FIELD_WIDTHS.get(len(digits[0]), "1"))
        start = len(used_fields)
        used_fields.extend(fields[start : start + field_count] or "?")
        # A day of the year has three digits, and a week number (`W11`) has no directive.
        if (used_fields[-1] == "j" and len(digits[0]) != 3) or template[: digits.start()][
            -1:
        ] == "W":
            return "%?"
        # Without a decimal separator, a short last field is a count of milliseconds: 34 is .034.
        if is_fraction and len(digits[0]) <= 3 and template[digits.start() - 1] not in ".,":
            return "%L"
        return "".join(f"%{field}" for field in used_fields[start:])

    time_format = re.sub(r"\d+", replace_digits, template)
    if len(used_fields) < required_count:
        return None
    return time_format.replace("%H", "%I") if "%p" in time_format else time_format
