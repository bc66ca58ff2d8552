"""Parses a value column: numbers in regional formats, units, categories and blanks."""

import re
import unicodedata
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from midwatch.backtest.archives import limits
from midwatch.backtest.archives.diagnostics import quote_text
from midwatch.backtest.archives.name_normalization import clean_text
from midwatch.backtest.archives.options import ReadOptions
from midwatch.backtest.archives.raw_table import RawTable, cast_or_none, cast_to_text
from midwatch.backtest.archives.units import is_unit
from midwatch.detectors.protocol import Bools, Floats
from midwatch.engine.errors import InputError
from midwatch.engine.storage.arrow import to_numpy
from midwatch.engine.telemetry.samples import NO_CATEGORY, Codes

_BLANK = re.compile(r"|(?i:n/a|#n/a|<na>|nat)|null|undefined|[-\u2013\u2014?]+|#[A-Z/0]+[!?]")
_NAMED_NUMBERS = {"true": 1.0, "false": 0.0, "nan": np.nan}
_NAMED_NUMBERS |= dict.fromkeys(("inf", "infinity", "\u221e"), np.inf)
_EXPONENT = r"(?:[eE][-+]?\d+)?"
# The number pattern for each decimal separator, with optional digit grouping.
_NUMBERS = {
    "point": rf"(?:[1-9]\d{{0,2}}(?:[, ']\d{{3}})+(?:\.\d*)?|\d+\.?\d*|\.\d+){_EXPONENT}",
    "comma": rf"(?:[1-9]\d{{0,2}}(?:[. ']\d{{3}})+(?:,\d*)?|\d+,?\d*|,\d+){_EXPONENT}",
}
_UNIT = r" ?(?P<unit>(?:[^-+\d\s.,:/_()].{0,23})?)"
_CELLS = {
    separator: f"^(?P<number>[-+]?{number}){_UNIT}$" for separator, number in _NUMBERS.items()
}
_GROUPING = {"point": "[, ']", "comma": "[. ']"}
_ACCOUNTING_NEGATIVE = r"^\(([\d.,' ]+)\)$|^([\d.,' ]+)-$"


class CellError(Exception):
    def __init__(self, index: int, problem: str) -> None:
        self.index, self.problem = index, problem


@dataclass
class Values:
    number: Floats  # NaN where the cell is blank, categorical or NaN.
    is_nan: Bools  # True where the cell itself is NaN, which is a sample.
    category: Codes | None = None
    categories: list[str] = field(default_factory=list)
    unit: Codes | None = None
    units: list[str] = field(default_factory=list)


class ValueReader:
    """Reads the value columns of one table, which share one decimal separator."""

    def __init__(
        self,
        table: RawTable,
        options: ReadOptions,
        reread_columns: Callable[[], Iterable[pa.Array]],
    ) -> None:
        self._table, self._reread_columns = table, reread_columns
        self._decimal_separator: str | None = options.decimal
        self._has_assumed_point = False  # A `.` was read as decimal while the separator was unset.

    def read(self, column: pa.Array) -> Values:
        data_type = column.type
        if (
            pa.types.is_integer(data_type)
            or pa.types.is_floating(data_type)
            or pa.types.is_boolean(data_type)
        ):
            return _convert_numeric_column(column)
        if not pa.types.is_dictionary(data_type):
            column = cast_to_text(column)
            if (numbers := self._parse_plain_numbers(column)) is not None:
                self._record_assumption(column)
                return _convert_numeric_column(numbers)
            column = column.dictionary_encode()
        dictionary_indices = np.asarray(
            column.indices.cast(pa.int32()).fill_null(len(column.dictionary))
        )
        texts = pa.concat_arrays([cast_to_text(column.dictionary).fill_null(""), pa.array([""])])
        try:
            distinct = self._parse_distinct_texts(texts)
        except CellError as error:
            raise CellError(
                int(np.argmax(dictionary_indices == error.index)), error.problem
            ) from None
        category, unit = (
            None if codes is None else codes[dictionary_indices]
            for codes in (distinct.category, distinct.unit)
        )
        number, is_nan = distinct.number[dictionary_indices], distinct.is_nan[dictionary_indices]
        return Values(number, is_nan, category, distinct.categories, unit, distinct.units)

    def _record_assumption(self, numbers: pa.Array) -> None:
        if self._decimal_separator is None and not self._has_assumed_point:
            self._has_assumed_point = _any_contains(numbers, ".")

    def _parse_plain_numbers(self, texts: pa.Array) -> pa.Array | None:
        """Fast path for a column of plain numbers. Return None if any cell is something else."""
        if self._decimal_separator == "comma":
            if _any_contains(texts, "."):
                return None
            return cast_or_none(pc.replace_substring(texts, ",", "."), pa.float64())
        if self._decimal_separator is None and self._table.semicolons and _any_contains(texts, "."):
            return None
        return cast_or_none(texts, pa.float64())

    def _parse_distinct_texts(self, cells: pa.Array) -> Values:
        texts = _normalize_numbers(cells)
        if self._decimal_separator is None and (
            _any_contains(texts, ",") or self._table.semicolons
        ):
            self._decimal_separator = (
                self._infer_decimal_separator() if _find_separator_examples(texts) else None
            )
        separator = self._decimal_separator or "point"
        parts = pc.extract_regex(texts, _CELLS[separator])
        suffix = parts.field("unit").fill_null("").dictionary_encode()
        units, unit = suffix.dictionary.to_pylist(), np.array(suffix.indices)
        is_number = np.array(parts.is_valid())
        # `3 rpm` is a number with a unit, while `3AXIS` is a category.
        spaced = np.asarray(pc.match_substring_regex(texts, r"\d [^\d]"))
        valid_attached, valid_spaced = (
            np.array([not text or is_unit(text, after_space) for text in units])
            for after_space in (False, True)
        )
        is_number &= np.where(spaced, valid_spaced[unit], valid_attached[unit])
        digits = pc.replace_substring_regex(
            parts.field("number").filter(is_number), _GROUPING[separator], ""
        )
        self._record_assumption(digits)
        number = np.full(len(texts), np.nan)
        number[is_number] = _to_floats(pc.replace_substring(digits, ",", "."))
        unit[~is_number | np.array([not text for text in units])[unit]] = NO_CATEGORY
        values = Values(number, np.zeros(len(texts), bool), units=units)
        values.unit = unit if unit.max() != NO_CATEGORY else None

        non_numeric = np.flatnonzero(~is_number)
        category = np.full(len(texts), NO_CATEGORY, np.int32)
        for index, cell in zip(
            non_numeric.tolist(), cells.take(non_numeric).to_pylist(), strict=True
        ):
            parsed = self._parse_special_cell(index, cell)
            if isinstance(parsed, str):
                category[index] = len(values.categories)
                values.categories.append(parsed)
            elif parsed is not None:
                number[index], values.is_nan[index] = parsed, np.isnan(parsed)
        values.category = category if values.categories else None
        return values

    def _parse_special_cell(self, index: int, cell: str) -> float | str | None:
        """Parse a cell that is not a decimal number. Return None if it is blank."""
        text = clean_text(cell)
        if problem := find_text_error(text):
            raise CellError(index, problem)
        if _BLANK.fullmatch(text):
            return None
        # COSMOS writes non-finite numbers between apostrophes.
        name = text.lower().strip("'").replace("\u2212", "-")
        if (named := _NAMED_NUMBERS.get(name.lstrip("+-"))) is not None:
            return -named if name.startswith("-") else named
        if re.fullmatch(r"0[xX][0-9a-fA-F]{1,16}", text):
            return float(int(text, 16))
        normalized = unicodedata.normalize("NFKC", text)
        if any(
            re.fullmatch(f"[-+]?{number}", normalized, re.ASCII) for number in _NUMBERS.values()
        ):
            separator = self._decimal_separator or "point"
            raise CellError(
                index,
                f"{quote_text(text)} is not a number with a decimal {separator}. Use one decimal "
                "separator in the whole file, and name it with --decimal",
            )
        return cell if self._table.typed else text

    def _infer_decimal_separator(self) -> str:
        """Infer the decimal separator from the first unambiguous number in the table."""
        example = ""
        for column in self._reread_columns():
            if pa.types.is_floating(column.type):
                continue
            examples = _find_separator_examples(
                _normalize_numbers(cast_to_text(column).unique().drop_null())
            )
            if unambiguous := [separator for separator in _NUMBERS if separator in examples]:
                if unambiguous[0] == "comma" and self._has_assumed_point:
                    raise InputError(
                        f"{self._table.location}: {quote_text(examples['comma'])} has a decimal "
                        "comma, and earlier numbers have a point; pass --decimal comma if the "
                        "point separates thousands"
                    )
                return unambiguous[0]
            example = example or examples.get("either", "")
        raise InputError(
            f"{self._table.location}: the separator in {quote_text(example)} may be decimal or "
            "thousands; pass --decimal point or --decimal comma"
        )


def find_text_error(text: str) -> str | None:
    """Return an error message if `text` is not a valid name or category, or else None."""
    if len(text) > limits.MAX_CELL_LENGTH:
        return f"{quote_text(text)} is longer than {limits.MAX_CELL_LENGTH:,} characters"
    return None


def _find_separator_examples(texts: pa.Array) -> dict[str, str]:
    """Return an example number for each separator that occurs: point, comma and either."""
    candidates = texts.filter(pc.match_substring_regex(texts, r"^[-+]?[\d ']*[.,]\d"))
    point, comma = (
        np.asarray(pc.match_substring_regex(candidates, _CELLS[separator]))
        for separator in _NUMBERS
    )
    kinds = {"point": point & ~comma, "comma": comma & ~point, "either": point & comma}
    return {
        kind: candidates[matches.argmax()].as_py()
        for kind, matches in kinds.items()
        if matches.any()
    }


def _normalize_numbers(texts: pa.Array) -> pa.Array:
    """Normalize digits, whitespace and negative signs to ASCII forms."""
    if not pc.all(pc.string_is_ascii(texts), min_count=0).as_py():
        texts = pc.replace_substring(pc.utf8_normalize(texts, "NFKC"), "\u2212", "-")
    texts = pc.utf8_trim(texts, " \t\n\0")
    if _any_contains(texts, "(") or pc.any(pc.ends_with(texts, "-")).as_py():
        return pc.replace_substring_regex(texts, _ACCOUNTING_NEGATIVE, r"-\1\2")
    return texts


def _any_contains(texts: pa.Array, substring: str) -> bool:
    return bool(pc.any(pc.match_substring(texts, substring)).as_py())


def _convert_numeric_column(column: pa.Array) -> Values:
    is_nan = np.isnan(number := _to_floats(column))
    if column.null_count:
        is_nan &= np.asarray(column.is_valid())
    return Values(number, is_nan)


def _to_floats(column: pa.Array) -> Floats:
    return to_numpy(column.cast(pa.float64(), safe=False), np.nan)
