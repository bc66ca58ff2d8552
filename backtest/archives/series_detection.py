"""Detects a column that distinguishes several series which would otherwise be read as one.

Such a column names a spacecraft, a packet or a wheel under a header that has no known role. The
evidence is taken from a bounded sample of rows: whole time windows, spread over the entire table.
"""

import re
import shlex
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from midwatch.backtest.archives.columns import Columns
from midwatch.backtest.archives.diagnostics import quote_text
from midwatch.backtest.archives.name_normalization import normalize_header
from midwatch.backtest.archives.raw_table import Chunk, Row, cast_to_text
from midwatch.detectors.protocol import Bools, Floats, Ints
from midwatch.engine.errors import InputError

_MAX_SAMPLE_CELLS = 2**17
_MIN_SAMPLE_ROWS = 512
_TIMESTAMPS_PER_WINDOW = 32
_MAX_COMPARED_COLUMNS = 8
# Headers that identify a series whatever the timestamps are. The second kind only if it has text,
# since `target` may be a setpoint and `packet` a counter.
_IDENTIFIER_HEADER = re.compile(
    r"(sat|sc|craft|vehicle|norad(cat)?|host|satellite|spacecraft)(id|name)?|apid"
    r"|(device|node|sensor|source)(id|name)"
)
_TEXT_IDENTIFIER_HEADER = re.compile(
    r"(target|packet|device|node|sensor|subsystem|source|(iox)?measurement|series|metric|topic)"
    r"(name)?"
)
# Headers of real channels, which may alternate from row to row.
_STATE_HEADER = re.compile(r".*(mode|state|status|flag|quality|phase|limit|alarm|monitoring|raw).*")
_BLANK = r"(?i)^(nan|n/a|null|-)?$"
_INTEGER = r"(?i)^([-+]?\d+(\.0+)?|true|false)$"
# A fraction, a number with a unit, a hexadecimal number or a timestamp.
_MEASUREMENT = r"^\W?\d*[.,]\d|^\W?\d+ \S|^0x|\d:\d\d|^\d+-\d+-\d"


def is_identifier_header(header: str, has_text: bool) -> bool:
    key = normalize_header(header)
    return bool(
        _IDENTIFIER_HEADER.fullmatch(key) or (has_text and _TEXT_IDENTIFIER_HEADER.fullmatch(key))
    )


class _Piece(NamedTuple):
    location: str
    time: Ints
    chunk: Chunk

    def select_rows(self, selected: Bools) -> _Piece:
        indices = pa.array(np.flatnonzero(selected))
        columns = [column.take(indices) for column in self.chunk.columns]
        return _Piece(self.location, self.time[selected], Chunk(columns, self.chunk.rows[selected]))


class SeriesDetector:
    """Checks tables that have the same headers, source and channels."""

    def __init__(self, headers: Row, columns: Columns) -> None:
        self._headers, self._columns = headers, columns
        self._max_row_count = max(_MAX_SAMPLE_CELLS // len(headers), _MIN_SAMPLE_ROWS)
        self._pieces: list[_Piece] = []
        self._row_count = 0
        # The sample has the rows in every `_stride`th time window, counted from `_origin`.
        self._origin, self._window, self._stride = 0, 1, 1

    def add(self, location: str, time: Ints, chunk: Chunk) -> None:
        piece = _Piece(location, time, chunk)
        if self._stride > 1:
            piece = piece.select_rows(self._is_sampled(time))
        if len(piece.time):
            self._pieces.append(piece)
            self._row_count += len(piece.time)
        if self._row_count > self._max_row_count:
            self._thin_sample()

    def check_candidates(self) -> None:
        """Raise InputError if a candidate column distinguishes series."""
        if self._row_count < 2:
            return
        time = np.concatenate([piece.time for piece in self._pieces])
        series = np.zeros(len(time), np.int64)
        for index in self._columns.keys:
            codes, labels = _encode_texts(self._read_texts(index))
            series = np.unique(series * (len(labels) + 1) + codes + 1, return_inverse=True)[1]
        candidates = []
        for index in self._columns.candidates:
            if _is_measurement(cast_to_text(self._pieces[0].chunk.columns[index][:16])):
                continue
            key, labels = _encode_texts(self._read_texts(index))
            if len(labels) > 1 and not _is_measurement(labels):
                has_text = _get_match_fraction(labels, _INTEGER) < 0.5
                is_identifier = is_identifier_header(self._headers[index], has_text)
                candidates.append((not is_identifier, not has_text, index, key, labels))
        for _, is_numeric, index, key, labels in sorted(candidates, key=lambda entry: entry[:3]):
            others = [values for other, values in self._values.items() if other != index]
            # In a sparse table, only rows that fill the same column can be merged.
            for filled in {filled.tobytes(): filled for filled, _ in others}.values():
                rows = np.flatnonzero(filled & (key >= 0))
                grouping = _Grouping(rows, series, time, key, [number for _, number in others])
                is_read = index in self._columns.values
                if evidence := grouping.find_evidence(self._headers[index], is_numeric, is_read):
                    first, second = grouping.get_example_rows()
                    cells = (quote_text(labels[key[row]].as_py()) for row in (second, first))
                    raise self._make_error(index, second, *cells, evidence=evidence)

    def _is_sampled(self, time: Ints) -> Bools:
        return np.asarray((time - self._origin) // self._window & (self._stride - 1) == 0)

    def _thin_sample(self) -> None:
        time = np.concatenate([piece.time for piece in self._pieces])
        if self._stride == 1:
            steps = np.diff(np.unique(time[: self._max_row_count]))
            self._origin = int(time[0])
            self._window = int(np.median(steps)) if len(steps) else 1
            self._window = min(self._window * _TIMESTAMPS_PER_WINDOW, 2**62)
        selected = np.ones(len(time), bool)
        while selected.sum() > self._max_row_count and self._stride < 2**40:
            self._stride *= 2
            selected[selected] = self._is_sampled(time[selected])
        selected &= selected.cumsum() <= self._max_row_count
        masks = np.split(selected, np.cumsum([len(piece.time) for piece in self._pieces])[:-1])
        pairs = zip(self._pieces, masks, strict=True)
        self._pieces = [piece.select_rows(mask) for piece, mask in pairs if mask.any()]
        self._row_count = int(selected.sum())

    def _read_texts(self, index: int) -> pa.Array:
        columns = [cast_to_text(piece.chunk.columns[index]) for piece in self._pieces]
        return pc.utf8_trim_whitespace(pa.concat_arrays(columns))

    @cached_property
    def _values(self) -> dict[int, tuple[Bools, Floats]]:
        """For some value columns, which cells are filled and their leading numbers."""
        indices, values = self._columns.values, {}
        for index in indices[:: -(-len(indices) // _MAX_COMPARED_COLUMNS)]:
            codes, labels = _encode_texts(self._read_texts(index))
            texts = pc.replace_substring(labels, ",", ".")
            digits = pc.struct_field(pc.extract_regex(texts, r"^(?P<number>-?\d+\.?\d*)"), 0)
            numbers = digits.cast(pa.float64()).to_numpy(zero_copy_only=False)
            # Distinct categories count as distinct numbers.
            numbers = np.where(np.isfinite(numbers), numbers, np.arange(len(labels)))
            values[index] = codes >= 0, np.append(numbers, np.nan)[codes]
        return values

    def _make_error(self, index: int, sample_row: int, *cells: str, evidence: str) -> InputError:
        for piece in self._pieces:
            if sample_row < len(piece.time):
                break
            sample_row -= len(piece.time)
        header = self._headers[index] or str(index + 1)
        argument, is_read = shlex.quote(header), index in self._columns.values
        options = [f"--tag-column {argument} if it names a packet or a component"]
        if self._columns.source is None:
            options.insert(0, f"--source-column {argument} if it names the spacecraft")
        if is_read and len(self._columns.values) == 2:
            options.append(f"--channel-column {argument} if it names the channel")
        last = "--wide if it is a channel" if is_read else f"--skip-column {argument} to merge them"
        return InputError(
            f"{piece.location}, row {piece.chunk.rows[sample_row]}: column {quote_text(header)} "
            f"has {' as well as '.join(cells)} and {evidence}, so it distinguishes several series. "
            f"Pass {', '.join(options)}, or {last}"
        )


class _Grouping:
    """Statistics of a candidate `key` column, over the series in which it varies."""

    def __init__(
        self, rows: Ints, series: Ints, time: Ints, key: Ints, values: Sequence[Floats]
    ) -> None:
        self._series, self._time, self._key, self._values = series, time, key, values
        rows = rows[series[rows].argsort(kind="stable")]
        varying = series[rows[1:]][self._find_changes(rows)]
        self._in_file_order = rows = rows[np.isin(series[rows], varying)]
        self._in_time_order = rows[np.lexsort((key[rows], time[rows], series[rows]))]
        self._in_key_order = rows[np.lexsort((time[rows], key[rows], series[rows]))]

    def get_example_rows(self) -> Ints:
        start = int(self._find_changes(self._in_file_order).argmax())
        return self._in_file_order[start : start + 2]

    def find_evidence(self, header: str, is_numeric: bool, is_read: bool) -> str | None:
        """Return the reason to believe that `key` distinguishes series, or None."""
        if not (row_count := len(self._in_file_order)):
            return None
        if is_identifier_header(header, not is_numeric):
            return "its header is an identifier's"
        group_starts = _find_starts(self._in_key_order, self._series, self._key)
        group_sizes = np.diff(group_starts, append=row_count)
        series_starts = _find_starts(self._in_key_order[group_starts], self._series)
        # The rows that do not have their series' most common key.
        minority_count = row_count - np.maximum.reduceat(group_sizes, series_starts).sum()
        has_one_time = np.ptp(self._time[self._in_file_order]) == 0
        if len(group_starts) > 0.6 * row_count and (is_numeric or not has_one_time):
            return None  # The keys do not recur.
        rows = self._in_time_order
        collides = self._find_changes(rows) & (np.diff(self._time[rows]) == 0)
        # An unread column that differs between equal samples, such as a station, hides nothing.
        has_conflict = any(np.diff(value[rows])[collides].any() for value in self._values)
        if collides.any() and not has_conflict and not is_read:
            return None
        if self._shares_timestamps(collides, minority_count, is_numeric):
            return "differs between rows that share a time"
        change_count = self._find_changes(self._in_time_order).sum()
        block_count = self._find_changes(self._in_file_order).sum()
        if change_count > 2 * block_count and block_count < 2 * len(group_starts):
            return "time restarts where it changes"
        if (
            change_count < 0.8 * minority_count
            or len(group_starts) > row_count / 2
            or _STATE_HEADER.fullmatch(normalize_header(header))
        ):
            return None
        # Each sign alone is common in a real channel, and two are in a numeric one (a counter).
        signs = (
            int(change_count) >= 0.3 * row_count,
            self._is_periodic(),
            self._separates_values(),
        )
        return "its rows are interleaved" if sum(signs) >= (3 if is_numeric else 2) else None

    def _find_changes(self, rows: Ints) -> Bools:
        return np.asarray((np.diff(self._series[rows]) == 0) & (np.diff(self._key[rows]) != 0))

    def _shares_timestamps(self, collides: Bools, minority_count: int, is_numeric: bool) -> bool:
        rows = self._in_time_order
        time_count = len(_find_starts(rows, self._series, self._time))
        repeats = np.diff(_find_starts(rows, self._series, self._time, self._key), append=len(rows))
        is_frequent = collides.sum() >= 0.4 * time_count
        if is_numeric:
            # Any numeric channel differs within coarse timestamps, but not with the same few keys.
            keys_per_series = len(_find_starts(self._in_key_order, self._series, self._key)) / len(
                _find_starts(rows, self._series)
            )
            is_complete = len(repeats) >= 0.7 * keys_per_series * time_count
            is_balanced = np.bincount(repeats).max() >= 0.8 * len(repeats)
            return bool(is_frequent and is_complete and is_balanced)
        is_unique = len(repeats) >= 0.9 * len(rows)
        return bool(is_frequent or (is_unique and collides.sum() >= max(0.3 * minority_count, 2)))

    def _is_periodic(self) -> bool:
        """Return True if, averaged over the keys, most of a key's rows are evenly spaced."""
        rows = self._in_key_order
        group = np.zeros(len(rows), np.int64)
        group[_find_starts(rows, self._series, self._key)[1:]] = 1
        group = group.cumsum()
        steps, in_group = np.diff(self._time[rows]).astype(float), group[2:] == group[:-2]
        is_even = (np.abs(np.diff(steps)) <= 0.25 * steps[1:])[in_group]
        counts = np.maximum(np.bincount(group[2:][in_group], minlength=group[-1] + 1), 1)
        even_counts = np.bincount(group[2:][in_group], is_even, len(counts))
        return bool((even_counts / counts).mean() >= 0.7)

    def _separates_values(self) -> bool:
        """Return True if half the value columns are far smoother once they are split by key."""
        by_time, by_key = self._in_time_order, self._in_key_order
        same_series = np.diff(self._series[by_time]) == 0
        same_key = same_series & (np.diff(self._key[by_key]) == 0)
        smoother = [
            np.nansum(np.abs(np.diff(value[by_key]))[same_key])
            < 0.25 * np.nansum(np.abs(np.diff(value[by_time]))[same_series])
            for value in self._values
        ]
        return bool(np.mean(smoother) >= 0.5)


def _find_starts(rows: Ints, *columns: Ints) -> Ints:
    """Return the indices in `rows` at which a run of equal `columns` starts."""
    changed = np.any([np.diff(column[rows]) != 0 for column in columns], axis=0)
    return np.flatnonzero(np.append(True, changed))


def _encode_texts(texts: pa.Array) -> tuple[Ints, pa.Array]:
    """Return each cell's index among the distinct non-blank `texts` (-1 if blank), and those."""
    encoded = texts.fill_null("").dictionary_encode()
    is_filled = ~np.asarray(pc.match_substring_regex(encoded.dictionary, _BLANK))
    codes = np.where(is_filled, is_filled.cumsum() - 1, -1)[np.asarray(encoded.indices)]
    return codes, encoded.dictionary.filter(is_filled)


def _get_match_fraction(texts: pa.Array, pattern: str) -> float:
    return float(pc.mean(pc.match_substring_regex(texts, pattern)).as_py() or 0)


def _is_measurement(texts: pa.Array) -> bool:
    fractional = texts.filter(pc.invert(pc.match_substring_regex(texts, _INTEGER)))
    return _get_match_fraction(fractional, _MEASUREMENT) >= 0.5
