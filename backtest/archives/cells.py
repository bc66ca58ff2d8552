"""Samples with their row numbers and units, and validation across a channel's samples."""

import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from midwatch.backtest.archives.diagnostics import Diagnostics, quote_text
from midwatch.backtest.archives.name_normalization import find_similar_names
from midwatch.backtest.archives.raw_table import RawTable
from midwatch.backtest.archives.units import MULTIPLIERS, get_conversion_factor
from midwatch.backtest.archives.values import Values
from midwatch.detectors.protocol import Bools, Ints
from midwatch.engine.errors import InputError
from midwatch.engine.telemetry.samples import NO_CATEGORY, Codes, Samples


class _ChannelKey(NamedTuple):
    source: str
    name: str


@dataclass(frozen=True)
class Cells:
    samples: Samples
    rows: Ints
    units: Sequence[str]
    unit: Codes | None
    # False if the units come from a unit column, which records what was sent: values stay as is.
    rescale: bool = True

    def __getitem__(self, index: slice | Ints | Bools) -> Cells:
        unit = None if self.unit is None else self.unit[index]
        return replace(self, samples=self.samples[index], rows=self.rows[index], unit=unit)


def interleave_columns(columns: Sequence[Values]) -> Values:
    """Interleave `columns` into one column, in row-major order."""
    if len(columns) == 1:
        return columns[0]
    number = np.stack([column.number for column in columns], axis=1)

    def merge_codes(
        encoded_columns: list[tuple[Codes | None, list[str]]],
    ) -> tuple[Codes | None, list[str]]:
        if all(column is None for column, _ in encoded_columns):
            return None, []
        merged: dict[str, int] = {}
        stacked = np.full(number.shape, NO_CATEGORY, np.int32)
        for index, (column, texts) in enumerate(encoded_columns):
            if column is not None:
                lookup = [merged.setdefault(text, len(merged)) for text in texts]
                stacked[:, index] = np.array([*lookup, NO_CATEGORY])[column]
        return stacked.ravel(), list(merged)

    categories = merge_codes([(column.category, column.categories) for column in columns])
    units = merge_codes([(column.unit, column.units) for column in columns])
    is_nan = np.stack([column.is_nan for column in columns], axis=1)
    return Values(number.ravel(), is_nan.ravel(), *categories, *units)


class ChannelValidator:
    """Converts each channel to one unit, and reports probable data entry errors."""

    def __init__(self, diagnostics: Diagnostics) -> None:
        self._diagnostics = diagnostics
        self._units: dict[_ChannelKey, str] = {}
        self._unitless_counts: Counter[_ChannelKey] = Counter()  # Numbers without a unit.
        self._categorical_counts: Counter[_ChannelKey] = Counter()  # Categories in a value column.
        # For channels with a suffix such as `K`: the error to raise if they have unitless numbers.
        self._multiplier_errors: dict[_ChannelKey, str] = {}
        self._categories: dict[_ChannelKey, dict[str, None]] = {}

    def validate_cells(
        self, table: RawTable, source: str, cells: Cells, has_text_column: bool
    ) -> Samples:
        """Return the samples of `cells`, in one unit per channel.

        `has_text_column` is True if categories have their own column, as in the daemon's history.
        """
        samples = cells.samples if cells.unit is None else self._convert_units(table, source, cells)
        numeric = ~np.isnan(samples.value)
        if samples.category is not None:
            numeric &= samples.category == NO_CATEGORY
            for channel, category, _ in _find_distinct_pairs(samples.channel, samples.category):
                seen = self._categories.setdefault(_ChannelKey(source, samples.names[channel]), {})
                seen[samples.categories[category]] = None
        unitless = numeric if cells.unit is None else numeric & (cells.unit == NO_CATEGORY)
        _count_by_channel(self._unitless_counts, source, samples, unitless)
        if samples.category is not None and not has_text_column:
            _count_by_channel(
                self._categorical_counts, source, samples, samples.category != NO_CATEGORY
            )
        return samples

    def finish_validation(self) -> dict[str, set[str]]:
        """Return, by source, the channels with some numeric samples but more categorical ones."""
        enumerations: dict[str, set[str]] = {}
        for channel, message in self._multiplier_errors.items():
            if channel in self._unitless_counts:
                raise InputError(message)
        for key, categories in self._categories.items():
            source, name = key
            if 0 < self._unitless_counts[key] < self._categorical_counts[key]:
                enumerations.setdefault(source, set()).add(name)
                self._diagnostics.add_note(
                    "mixed",
                    f"{quote_text(name)} is mostly text, so its numbers are read as text too",
                )
            elif key in self._unitless_counts or key in self._units:
                example = quote_text(next(iter(categories)))
                note = f"{quote_text(name)} has text among its numbers, such as {example}"
                note += "; if it is an enumeration, give it `kind: state` in the settings"
                self._diagnostics.add_note("mixed", note)
            for first, second in find_similar_names(categories):
                pair = f"{quote_text(first)} and {quote_text(second)}"
                note = f"{pair} are read as two categories of {quote_text(name)}"
                self._diagnostics.add_note("similar_names", note)
        return enumerations

    def _convert_units(self, table: RawTable, source: str, cells: Cells) -> Samples:
        assert cells.unit is not None
        samples = cells.samples
        value, units = samples.value.copy(), dict(samples.units)
        for channel, code, first in _find_distinct_pairs(samples.channel, cells.unit):
            name, unit = samples.names[channel], cells.units[code]
            key = _ChannelKey(source, name)
            channel_unit = units[name] = self._units.setdefault(key, units.get(name, unit))
            subject = f"{table.location}, row {cells.rows[first]}: {quote_text(name)}"
            if unit in MULTIPLIERS and cells.rescale:
                self._multiplier_errors.setdefault(
                    key,
                    f"{subject} has {quote_text(unit)} here and unitless numbers elsewhere. "
                    f"Export plain numbers, or pass --skip-channel {shlex.quote(name)}",
                )
            if unit == channel_unit:
                continue
            change = (
                f"{subject} is in {quote_text(unit)} "
                f"here and in {quote_text(channel_unit)} elsewhere"
            )
            if not cells.rescale:
                self._diagnostics.add_note(f"unit of {name}", f"{change}; values are not converted")
            elif factor := get_conversion_factor(unit, channel_unit):
                rows = (samples.channel == channel) & (cells.unit == code)
                value[rows] = _rescale_values(value[rows], factor)
            else:
                raise InputError(
                    f"{change}. Export plain numbers, or pass --skip-channel {shlex.quote(name)}"
                )
        return replace(samples, value=value, units=units)


def _count_by_channel(
    counts: Counter[_ChannelKey], source: str, samples: Samples, selected: Bools
) -> None:
    channel_counts = np.bincount(samples.channel[selected])
    for code in np.flatnonzero(channel_counts).tolist():
        counts[_ChannelKey(source, samples.names[code])] += int(channel_counts[code])


def _rescale_values(value: np.ndarray, factor: float) -> np.ndarray:
    """Multiply by `factor` and round to 15 digits, so that 1.07 A is exactly 1070 mA."""
    distinct, inverse = np.unique(value, return_inverse=True)
    return np.array([float(f"{number * factor:.15g}") for number in distinct.tolist()])[inverse]


def _find_distinct_pairs(channel: Codes, code: Codes) -> list[tuple[int, int, int]]:
    """Return (channel, code, first index) for each distinct pair, in order of first occurrence."""
    indices = np.flatnonzero(code != NO_CATEGORY)
    if not len(indices):
        return []
    keys = channel[indices].astype(np.int64) * (int(code.max()) + 1) + code[indices]
    first_indices = indices[
        np.sort(np.unique(keys.astype(np.min_scalar_type(keys.max())), True)[1])
    ]
    return list(
        zip(
            channel[first_indices].tolist(),
            code[first_indices].tolist(),
            first_indices.tolist(),
            strict=True,
        )
    )
