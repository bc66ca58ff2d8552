"""Converts a timestamp, numeric or text column to Unix nanoseconds."""

import re
import shlex
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import date, datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from midwatch.backtest.archives.dates import (
    AMBIGUOUS_DATE,
    COMPACT_DATE,
    Dates,
    is_date,
    parse_dates,
)
from midwatch.backtest.archives.diagnostics import Diagnostics, quote_text
from midwatch.backtest.archives.name_normalization import BRACKETED, fold_name
from midwatch.backtest.archives.options import ReadOptions
from midwatch.backtest.archives.raw_table import cast_or_none, cast_to_text
from midwatch.backtest.archives.time_formats import (
    compile_time_format,
    get_date_prefix_format,
    suggest_formats,
)
from midwatch.backtest.archives.time_units import (
    UNIT_NANOSECONDS,
    find_declared_unit,
    parse_elapsed_time,
)
from midwatch.detectors.protocol import Bools, Ints
from midwatch.engine.errors import InputError
from midwatch.engine.storage.arrow import to_numpy
from midwatch.engine.times import DAY, EARLIEST, LATEST, to_nanoseconds

INVALID_TIME = np.iinfo(np.int64).min
TIME_OF_DAY = r"(?i)^\d\d?:\d\d(:\d\d([.,]\d+)?)?\s?([ap]m)? ?(z|utc|gmt|[+-][\d:]+)?$"
_EXCEL_EPOCH = -25_569 * DAY
# A count is a Unix time if some unit puts it in 1990 or later; only one unit can. A smaller count
# is more probably elapsed time: 10**8 is both the year 1973 in seconds and 28 hours in ms.
MIN_UNIX_TIME = 7305 * DAY
_MAX_EXAMPLE_CELLS = 200  # The number of invalid cells from which a time format is suggested.
_NUMBER = r"^(?P<sign>[-+]?)(?P<integer>\d{1,19})(?:[.,](?P<fraction>\d*))?$"
_EXPONENT = r"^\d(\.\d{8,})[eE]\+?\d\d?$"  # With fewer digits, a spreadsheet has rounded it.
_COMPACT_DATETIME = rf"^{COMPACT_DATE}(\d{{4}}|\d{{6}})?$"
_NON_UTC_SUFFIXES = r"local|tai|gps|tt|tdb|[a-z]{1,2}[sd]t|[cew]et|jst|msk|(utc|gmt) ?[+-].*"


def is_timestamp(text: str) -> bool:
    """Return True if `text` is recognizable as a timestamp without any options."""
    return is_date(text) or bool(re.fullmatch(r"\d{9,10}(\d{3}){0,3}([.,]\d+)?", text))


class TimestampReader:
    """Reads one column in chunks, applying the same date order and time unit to all of them."""

    def __init__(
        self,
        location: str,
        header: str,
        options: ReadOptions,
        diagnostics: Diagnostics,
        reread_column: Callable[[], Iterable[pa.Array]],
        unit_cell: str = "",
    ) -> None:
        """`unit_cell` is the column's cell in the unit row."""
        self._location, self._options, self._diagnostics = location, options, diagnostics
        self._reread_column = reread_column
        self._date_order: str | None = options.date_order
        self._unit: str | None = options.time_unit
        self._declared = find_declared_unit(header) or find_declared_unit(unit_cell)
        self._epoch_text = options.epoch or (self._declared.epoch if self._declared else None)
        self._earliest = EARLIEST
        self.used_date_option = False  # True once a time of day has taken its date from --date.
        bracketed = BRACKETED.search(fold_name(header))
        suffix = bracketed[1] if bracketed else re.split(r"[_ ]", fold_name(header))[-1]
        if re.fullmatch(_NON_UTC_SUFFIXES, suffix) and not (options.timezone or options.epoch):
            diagnostics.add_note(
                "time_zone",
                f"{location}: {quote_text(header)} is read as UTC; see --timezone and --epoch",
            )

    def read(self, column: pa.Array) -> Ints:
        """Return Unix nanoseconds, or `INVALID_TIME` for blank, invalid and out-of-range cells."""
        if pa.types.is_date(column.type):
            column = column.cast(pa.timestamp("ms"))
        if pa.types.is_timestamp(column.type):
            time = self._convert_timestamps(column)
        elif self._options.time_format:
            time = self._parse_with_format(cast_to_text(column), self._options.time_format)
        elif pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
            time = self._convert_numbers(column)
        else:
            time = self._parse_text(cast_to_text(column))
        if len(time) and not EARLIEST <= time.min() <= time.max() <= LATEST:
            return np.where((time >= EARLIEST) & (time <= LATEST), time, INVALID_TIME)
        return time

    def diagnose_cells(self, cells: pa.Array, has_valid_cells: bool) -> tuple[str, str | None]:
        """Return why the first of the invalid `cells` is invalid, and an option that reads it."""
        texts = pc.utf8_trim_whitespace(cast_to_text(cells[:_MAX_EXAMPLE_CELLS]).fill_null(""))
        if not (text := texts[0].as_py()):
            return "the time is missing", None
        cell, date_option = quote_text(text), "--date YYYY-MM-DD, the date of the first row"
        if re.fullmatch(r"\d\d:\d\d\.\d", text):
            problem = f"{cell} has only minutes and seconds, as a spreadsheet shortens a time"
            return problem, "Use the original export, or format the column as a date and time"
        if parse_elapsed_time(text) is not None and not re.match(r"([01]?\d|2[0-3]):", text):
            return f"{cell} is an elapsed time", "Pass --epoch, the time from which it counts"
        if re.match(TIME_OF_DAY, text) and not self._options.date:
            return f"{cell} is a time of day without a date", f"Pass {date_option}"
        if re.match(_NUMBER, text) and self._unit:
            advice = None if has_valid_cells else "Pass the right --time-unit and --epoch"
            if self._earliest > EARLIEST:
                return f"{cell} is not a Unix time in {self._unit}, as the other rows are", advice
            return f"{cell} in {self._unit} is outside the years 1900 to 2150", advice
        if is_date(text):
            return f"{cell} is not a valid date and time from 1900 to 2150", None
        if formats := suggest_formats(texts):
            advice = "Pass " + " or ".join(f"--time-format {shlex.quote(f)}" for f in formats)
            if get_date_prefix_format(formats[0]):
                advice += f" and {date_option}"
            if re.search(r"(?<!%)[A-Z]{3}", formats[0]):
                advice += ", and name the zone with --timezone"
            return f"{cell} is in an unknown time format", advice
        if has_valid_cells or not re.search(r"\d", text):
            return f"{cell} is not a time", None
        return f"{cell} is in an unknown time format", (
            "Describe it with --time-format, such as '%d.%m.%Y %H:%M:%S', or select another "
            "column with --time-column"
        )

    def _convert_timestamps(self, column: pa.Array) -> Ints:
        counts = to_numpy(column.cast(pa.int64()), INVALID_TIME)
        time = _scale_counts(counts, UNIT_NANOSECONDS[column.type.unit], 0)
        return time if column.type.tz else self._convert_local_to_utc(time)

    def _parse_with_format(self, column: pa.Array, time_format: str) -> Ints:
        """Parse with `time_format`. Cells that do not match it, as in labels, parse as usual."""
        texts = pc.utf8_trim_whitespace(column.fill_null(""))
        pattern, prefix = compile_time_format(time_format), get_date_prefix_format(time_format)

        def parse_with_prefix(day: date) -> tuple[Bools, Ints]:
            prefixed = pc.binary_join_element_wise(day.strftime(prefix), texts, "")
            dates = parse_dates(prefixed, None, [pattern])
            return _match_pattern(prefixed, pattern.pattern), self._convert_dates(dates)

        first_day = self._get_first_day() if prefix else date.min
        matched, time = parse_with_prefix(first_day)
        if prefix == "%Y ":
            # A date without a year is its first occurrence from --date on, in any time zone.
            start = to_nanoseconds(datetime(first_day.year, first_day.month, first_day.day)) - DAY
            time = np.where(
                time < start, parse_with_prefix(date(first_day.year + 1, 1, 1))[1], time
            )
        elif prefix:
            self.used_date_option = True
        time[~matched] = self._parse_text(column.filter(~matched))
        return time

    def _get_first_day(self) -> date:
        with suppress(ValueError):
            if 1900 <= (day := date.fromisoformat(self._options.date or "")).year <= 2150:
                return day
        raise InputError(
            f"{self._location}: the times have no full date; pass --date in the form YYYY-MM-DD"
        )

    def _parse_text(self, column: pa.Array) -> Ints:
        for timestamp_type in (pa.timestamp("ns", "UTC"), pa.timestamp("ns")):
            if (timestamps := cast_or_none(column, timestamp_type)) is not None:
                return self._convert_timestamps(timestamps)
        encoded = column.fill_null("").dictionary_encode()
        texts = pc.utf8_trim_whitespace(encoded.dictionary)
        if self._options.date and (is_undated := _match_pattern(texts, TIME_OF_DAY)).any():
            dated = pc.binary_join_element_wise(self._get_first_day().isoformat(), texts, " ")
            texts, self.used_date_option = pc.if_else(is_undated, dated, texts), True
        is_numeric = _match_pattern(texts, f"{_NUMBER}|{_EXPONENT}")
        if (
            is_numeric.any()
            and not self._unit
            and _match_pattern(texts, _COMPACT_DATETIME)[is_numeric].all()
        ):
            is_numeric[:] = False
        time = np.full(len(texts), INVALID_TIME)
        if is_numeric.any():
            time[is_numeric] = self._parse_numeric_text(texts.filter(is_numeric))
        if not is_numeric.all():
            time[~is_numeric] = self._parse_dates(texts.filter(~is_numeric))
        for index in np.flatnonzero(time == INVALID_TIME).tolist() if self._epoch_text else ():
            if (elapsed := parse_elapsed_time(texts[index].as_py())) is not None:
                time[index] = max(EARLIEST - 1, min(self._get_epoch() + elapsed, LATEST + 1))
        return time.take(np.asarray(encoded.indices))

    def _parse_dates(self, texts: pa.Array) -> Ints:
        if not self._date_order and _match_pattern(texts, rf"^{AMBIGUOUS_DATE}\b").any():
            self._date_order = self._infer_date_order()
        return self._convert_dates(parse_dates(texts, self._date_order))

    def _convert_dates(self, dates: Dates) -> Ints:
        time = np.where(dates.valid, dates.time, INVALID_TIME)
        time[~dates.zoned] = self._convert_local_to_utc(time[~dates.zoned])
        return time

    def _infer_date_order(self) -> str:
        """Infer the date order from a day above 12, scanning the entire column if necessary."""
        example = None
        for column in self._reread_column():
            texts = pc.utf8_trim_whitespace(cast_to_text(column).unique())
            parts = pc.extract_regex(texts, rf"^{AMBIGUOUS_DATE}\b")
            if not len(matches := parts.drop_null()):
                continue
            example = example or texts.filter(parts.is_valid())[0].as_py()
            a, b, c = (np.asarray(matches.field(name).cast(pa.int64())) for name in "abc")
            day_first, month_first = (a[c > 99] > 12).any(), (b[c > 99] > 12).any()
            if day_first != month_first:
                return "dmy" if day_first else "mdy"
        raise InputError(
            f"{self._location}: the date order in {quote_text(example)} is ambiguous; "
            "pass --date-order dmy, mdy or ymd"
        )

    def _convert_local_to_utc(self, time: Ints) -> Ints:
        if not (zone := self._options.timezone):
            return time
        local = pa.array(time, pa.timestamp("ns"), mask=(time < EARLIEST) | (time > LATEST))
        try:
            zoned = pc.assume_timezone(local, zone)
        except pa.ArrowInvalid as error:
            raise InputError(
                f"{self._location}, with --timezone {zone}: {error}. Export the times in UTC, or "
                "pass a fixed offset such as --timezone +01:00"
            ) from None
        return np.asarray(zoned.cast(pa.int64()).fill_null(INVALID_TIME))

    def _convert_numbers(self, column: pa.Array) -> Ints:
        if pa.types.is_integer(column.type):
            counts = np.asarray(column.cast(pa.int64()).fill_null(INVALID_TIME))
            if not self._unit and re.match(_COMPACT_DATETIME, str(counts.max(initial=0))):
                return self._parse_text(cast_to_text(column))
            return self._convert_counts(counts, np.zeros(len(counts)))
        numbers = column.cast(pa.float64()).to_numpy(zero_copy_only=False)
        valid = np.abs(numbers) < 9e18
        integer, fraction = np.divmod(np.where(valid, numbers, 0), 1)
        time = self._convert_counts(
            np.where(valid, integer.astype(np.int64), INVALID_TIME), fraction
        )
        # A float64 Unix time has no precision below one microsecond.
        return np.where(time == INVALID_TIME, INVALID_TIME, (time + 500) // 1000 * 1000)

    def _parse_numeric_text(self, texts: pa.Array) -> Ints:
        """Parse the integer and fraction separately: a float64 would lose the nanoseconds."""
        if (integer := cast_or_none(texts, pa.int64())) is not None:
            return self._convert_counts(np.asarray(integer), np.zeros(len(texts)))
        parts = pc.extract_regex(texts, _NUMBER)
        integer = None if parts.null_count else cast_or_none(parts.field("integer"), pa.int64())
        if integer is None:
            return self._convert_numbers(pc.replace_substring(texts, ",", ".").cast(pa.float64()))
        decimals = pc.binary_join_element_wise("0.", parts.field("fraction"), "0", "")
        sign = np.where(np.asarray(pc.equal(parts.field("sign"), "-")), -1, 1)
        fraction = np.asarray(decimals.cast(pa.float64()))
        return self._convert_counts(sign * np.asarray(integer), sign * fraction)

    def _convert_counts(self, integer: Ints, fraction: np.ndarray) -> Ints:
        valid = integer != INVALID_TIME
        if not valid.any():
            return integer
        self._unit = self._unit or self._find_unit(integer[valid])
        unit = UNIT_NANOSECONDS[self._unit]
        time = _scale_counts(integer, unit, self._get_epoch())
        resolution = 10**6 if unit == DAY else 1  # Fractional days are rounded to milliseconds.
        fraction_nanoseconds = (
            np.rint(fraction * (unit // resolution)).astype(np.int64) * resolution
        )
        time = np.where(time < self._earliest, INVALID_TIME, time + fraction_nanoseconds)
        # A spreadsheet date is a local time. Other counts are from an instant.
        return self._convert_local_to_utc(time) if self._unit == "excel" else time

    def _find_unit(self, counts: Ints) -> str:
        """Return the unit that the file declares, or the one that makes `counts` Unix times."""
        median = int(np.sort(counts)[len(counts) // 2])
        if self._declared:
            unit = self._declared.unit
            if not self._epoch_text and median * UNIT_NANOSECONDS[unit] < MIN_UNIX_TIME:
                note = f"{self._location}: times are read as {unit} from 1970; see --epoch"
                self._diagnostics.add_note("epoch", note)
            return unit
        for unit in () if self._epoch_text else ("s", "ms", "us", "ns"):
            if MIN_UNIX_TIME <= median * UNIT_NANOSECONDS[unit] <= LATEST:
                self._earliest = MIN_UNIX_TIME // 50  # Rejects rows in a larger unit.
                return unit
        cells = (cell for column in self._reread_column() for cell in cast_to_text(column))
        example = next((cell for cell in cells if re.match(r"\s*[-+]?\d", str(cell))), median)
        raise InputError(
            f"{self._location}: the time {quote_text(example)} is a number, and the file does not "
            "state its unit. Pass --time-unit s, ms, us, ns, min, h, days or excel (spreadsheet "
            "dates), and --epoch if it does not count from 1970"
        )

    def _get_epoch(self) -> int:
        if not self._epoch_text:
            return _EXCEL_EPOCH if self._unit == "excel" else 0
        with suppress(ValueError):
            return to_nanoseconds(datetime.fromisoformat(self._epoch_text))
        raise InputError(f"--epoch must be like 2000-01-01T12:00:00Z, not {self._epoch_text!r}")


def _scale_counts(counts: Ints, unit: int, epoch: int) -> Ints:
    """Return `epoch + counts * unit`, or `INVALID_TIME` where that is out of range."""
    low, high = max((EARLIEST - epoch) // unit, INVALID_TIME + 1), (LATEST - epoch) // unit
    integer, remainder = divmod(epoch, unit)
    if abs(integer) >= 2**63:
        return np.full(len(counts), INVALID_TIME)
    time = counts + integer
    time *= unit
    time += remainder
    time[(counts < low) | (counts > high)] = INVALID_TIME
    return time


def _match_pattern(texts: pa.Array, pattern: str) -> Bools:
    return np.array(pc.match_substring_regex(texts, pattern), bool)
