"""Converts a long or wide table to samples."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from midwatch.backtest.archives.cells import Cells, ChannelValidator, interleave_columns
from midwatch.backtest.archives.columns import Columns
from midwatch.backtest.archives.diagnostics import Diagnostics, quote_text
from midwatch.backtest.archives.layout import SourceBlock
from midwatch.backtest.archives.name_normalization import clean_text, fold_name
from midwatch.backtest.archives.options import ReadOptions
from midwatch.backtest.archives.raw_table import Chunk, RawTable, cast_to_text
from midwatch.backtest.archives.series_detection import SeriesDetector
from midwatch.backtest.archives.timestamps import INVALID_TIME, TimestampReader, is_timestamp
from midwatch.backtest.archives.values import CellError, ValueReader, Values, find_text_error
from midwatch.detectors.protocol import Bools, Ints
from midwatch.engine.errors import InputError
from midwatch.engine.storage.arrow import FLAG_COLUMNS, decode_names
from midwatch.engine.telemetry.samples import INVALID, NO_CATEGORY, STALE, Codes, Samples
from midwatch.engine.times import DAY

_TRUE_TEXTS = ("true", "1", "1.0", "yes", "y", "t")
_FALSE_TEXTS = ("false", "0", "0.0", "no", "n", "f")
# These mean "no sample" in a numeric channel, and are categories (error code NONE) otherwise.
_PLACEHOLDERS = ("null", "none", "na", "nil")
# NaN is the padding of a slow channel in a wide table if it follows at least this fraction of the
# channel's numbers, and this many. A failed sensor's NaN follows only its last number.
_MIN_PADDED_FRACTION = 0.5
_MIN_PADDED_COUNT = 3


class TelemetryTableReader:
    """Reads one table. `source` and `channels` apply if it has no source or channel column."""

    def __init__(
        self,
        table: RawTable,
        columns: Columns,
        source: str,
        channels: list[str],
        options: ReadOptions,
        diagnostics: Diagnostics,
    ) -> None:
        # An exporter's format leaves a missing sample blank, so its NaN is always a sample.
        self._may_have_padding = len(columns.values) > 1 and not table.roles
        if columns.channel is None and not columns.prefixes:
            requested = [
                index for index, name in enumerate(channels) if options.includes_channel(name)
            ]
            columns = replace(columns, values=[columns.values[index] for index in requested])
            channels = [channels[index] for index in requested]
        self._table, self._columns, self._options = table, columns, options
        self._source, self._channels, self._diagnostics = source, channels, diagnostics
        self._last_time: int | None = None  # With --date: the last time read, before `_day_offset`.
        self._day_offset = 0
        # By value column: the count of its numbers, and of those that NaN follows.
        self._padding_counts = np.zeros((2, len(columns.values)), np.int64)
        self._time_reader = TimestampReader(
            table.location,
            table.header.names[columns.time],
            options,
            diagnostics,
            lambda: map(self._get_time_cells, self._reread_chunks()),
            "".join(table.header.units[columns.time :][:1]),
        )
        self._receipt_time_reader = TimestampReader(
            table.location,
            table.header.names[columns.extras.get("received", columns.time)],
            options,
            diagnostics,
            lambda: (chunk.columns[columns.extras["received"]] for chunk in self._reread_chunks()),
        )
        self._value_reader = ValueReader(
            table,
            options,
            lambda: (
                chunk.columns[index] for chunk in self._reread_chunks() for index in columns.values
            ),
        )

    def read(
        self, validator: ChannelValidator, detector: SeriesDetector | None
    ) -> Iterator[SourceBlock]:
        has_text_column = "text" in self._columns.extras
        for chunk in self._table.read_chunks(self._diagnostics) if self._columns.values else ():
            for source, cells in self._parse_chunk(chunk, detector):
                cells = self._drop_placeholders(source, cells)
                yield SourceBlock(
                    source, validator.validate_cells(self._table, source, cells, has_text_column)
                )

    def _reread_chunks(self) -> Iterator[Chunk]:
        """Read the table again for look-ahead. Bad rows are skipped; the main pass reports them."""
        return self._table.read_chunks(Diagnostics(skip_bad_rows=True))

    def _parse_chunk(
        self, chunk: Chunk, detector: SeriesDetector | None = None
    ) -> Iterator[tuple[str, Cells]]:
        columns, options = self._columns, self._options
        time = self._time_reader.read(self._get_time_cells(chunk))
        if (invalid := time == INVALID_TIME).any():
            self._report_invalid_times(chunk, invalid)
            chunk = Chunk(
                [column.filter(~invalid) for column in chunk.columns], chunk.rows[~invalid]
            )
            time = time[~invalid]
        if not len(time):
            return
        if self._time_reader.used_date_option:
            time = self._advance_days(time, chunk.rows)
        if detector:
            detector.add(self._table.location, time, chunk)
        cells, keep = self._flatten_chunk(chunk, time)
        sources, source = [self._source], np.zeros(len(keep), np.int32)
        if columns.source is not None:
            sources, source = self._decode_text_column(chunk, columns.source)
            source = _repeat_per_column(source, len(columns.values))
        for kind, codes in (("source", source), ("channel", cells.samples.channel)):
            if (unnamed := keep & (codes == NO_CATEGORY)).any():
                rows = np.unique(cells.rows[unnamed])
                self._diagnostics.report_bad_rows(
                    self._table.location, rows[0], f"no {kind} name", len(rows)
                )
                keep &= ~unnamed
        if not keep.all():
            cells, source = cells[keep], source[keep]
        for index in reversed(columns.prefixes):
            levels, level = self._decode_text_column(chunk, index)
            level = _repeat_per_column(level, len(columns.values))[keep]
            levels = [f"{columns.prefixes[index]}{text}/" for text in levels]
            cells = replace(cells, samples=_prefix_channels(cells.samples, levels, level))
        if options.channel or options.skip_channel:
            is_requested = np.array([*map(options.includes_channel, cells.samples.names), False])
            keep = is_requested[cells.samples.channel]
            cells, source = cells[keep], source[keep]
        if (source[1:] < source[:-1]).any():
            order = source.argsort(kind="stable")
            cells, source = cells[order], source[order]
        boundaries = source.searchsorted(np.arange(len(sources) + 1, dtype=np.int32))
        for name, start, end in zip(sources, boundaries, boundaries[1:], strict=False):
            if start < end and options.includes_source(name):
                yield name, cells[start:end]

    def _advance_days(self, time: Ints, rows: Ints) -> Ints:
        """Start a new day wherever the time of day falls by more than half a day."""
        previous = time[0] if self._last_time is None else self._last_time
        is_midnight = np.diff(time, prepend=previous) < -DAY // 2
        if is_midnight.any():
            problem = f"{self._table.location}, row {rows[is_midnight.argmax()]}: the time of day"
            if self._columns.keys:
                raise InputError(
                    f"{problem} restarts, which may be midnight or the start of another series. "
                    "Add a column named `date`"
                )
            self._diagnostics.add_note("midnight", f"{problem} restarts, so a new day begins")
        offsets = self._day_offset + is_midnight.cumsum() * DAY
        self._last_time, self._day_offset = int(time[-1]), int(offsets[-1])
        return np.asarray(time + offsets)

    def _clear_nan_padding(self, parsed_columns: list[Values]) -> None:
        """Treat NaN as blank in the columns where it only fills the rows of faster channels."""
        for name, values, counts in zip(
            self._channels, parsed_columns, self._padding_counts.T, strict=True
        ):
            is_filled = ~np.isnan(values.number)
            if values.category is not None:
                is_filled |= values.category != NO_CATEGORY
            padded_count = np.count_nonzero(is_filled[:-1] & values.is_nan[1:])
            counts[:] += np.count_nonzero(is_filled), padded_count
            if counts[1] >= max(_MIN_PADDED_FRACTION * counts[0], _MIN_PADDED_COUNT):
                values.is_nan = np.zeros_like(values.is_nan)
                note = f"NaN follows most values of {quote_text(name)}, so it is read as no sample"
                self._diagnostics.add_note("padding", note)

    def _flatten_chunk(self, chunk: Chunk, time: Ints) -> tuple[Cells, Bools]:
        """Return one entry per value cell, in row-major order, and which of them are samples."""
        columns, width = self._columns, len(self._columns.values)
        parsed_columns = [self._read_values(chunk, index) for index in columns.values]
        if columns.channel is None:
            names, channel = self._channels, np.tile(np.arange(width, dtype=np.int32), len(time))
            if self._may_have_padding:
                self._clear_nan_padding(parsed_columns)
        else:
            names, channel = self._decode_text_column(chunk, columns.channel)
        values = interleave_columns(parsed_columns)
        if (index := self._find_optional_column(chunk, "text")) is not None and width == 1:
            categories, category = self._decode_text_column(chunk, index)
            if values.category is not None:
                category = np.where(
                    category == NO_CATEGORY, values.category, category + len(values.categories)
                )
            values.category, values.categories = category, values.categories + categories
        flags = np.zeros(len(time), np.uint8)
        for name, (bit, value_when_set) in FLAG_COLUMNS.items():
            if (index := self._find_optional_column(chunk, name)) is not None:
                flags |= self._parse_flag_column(chunk, index, value_when_set) * np.uint8(bit)
        received = None
        if (index := self._find_optional_column(chunk, "received")) is not None:
            received = self._receipt_time_reader.read(chunk.columns[index])
            if (invalid := received == INVALID_TIME).any():
                self._reject_nonblank(chunk, index, invalid, "is not a time of receipt")
            received = _repeat_per_column(np.where(invalid, time, received), width)
        header_units: dict[str, str] = {}
        if columns.channel is None and (units := self._table.header.units):
            pairs = zip(names, columns.values, strict=True)
            header_units = {
                name: units[index] for name, index in pairs if index < len(units) and units[index]
            }
        time, flags, rows = (
            _repeat_per_column(array, width) for array in (time, flags, chunk.rows)
        )
        samples = Samples(
            names,
            channel,
            time,
            values.number,
            flags,
            values.categories,
            values.category,
            received,
            header_units,
        )
        is_sample = ~np.isnan(values.number) | values.is_nan | (flags & (INVALID | STALE) != 0)
        if values.category is not None:
            is_sample |= values.category != NO_CATEGORY
        if (index := self._find_optional_column(chunk, "unit")) is not None and width == 1:
            values.units, values.unit = self._decode_text_column(chunk, index)
            return Cells(samples, rows, values.units, values.unit, rescale=False), is_sample
        return Cells(samples, rows, values.units, values.unit), is_sample

    def _find_optional_column(self, chunk: Chunk, column_name: str) -> int | None:
        """Return the index of column `column_name`, or None if it is absent or all null."""
        index = self._columns.extras.get(column_name)
        return (
            None if index is None or chunk.columns[index].null_count == len(chunk.rows) else index
        )

    def _read_values(self, chunk: Chunk, column_index: int) -> Values:
        try:
            return self._value_reader.read(chunk.columns[column_index])
        except CellError as error:
            raise self._make_cell_error(chunk, error.index, column_index, error.problem) from None

    def _make_cell_error(
        self, chunk: Chunk, row_index: int, column_index: int, problem: str
    ) -> InputError:
        column = (
            quote_text(header)
            if (header := self._table.header.names[column_index])
            else column_index + 1
        )
        return InputError(
            f"{self._table.location}, row {chunk.rows[row_index]}, column {column}: {problem}"
        )

    def _get_time_cells(self, chunk: Chunk) -> pa.Array:
        time = chunk.columns[self._columns.time]
        if self._columns.date is None or pa.types.is_timestamp(time.type):
            return time
        time_of_day = pc.utf8_trim_whitespace(cast_to_text(time))
        if any(is_timestamp(cell) for cell in time_of_day.drop_null()[:3].to_pylist()):
            return time
        date = pc.utf8_trim_whitespace(cast_to_text(chunk.columns[self._columns.date]))
        date = pc.replace_substring_regex(date, r"[T ]00:00:00(\.0+)?$", "")
        return pc.binary_join_element_wise(date, time_of_day, " ")

    def _report_invalid_times(self, chunk: Chunk, invalid: Bools) -> None:
        """Report rows without a timestamp, except blank rows, comments and repeated headers."""
        texts = [cast_to_text(column.filter(invalid)).fill_null("") for column in chunk.columns]
        lines = pc.binary_join_element_wise(*map(pc.utf8_trim_whitespace, texts), ",")
        header_line = ",".join(self._table.header.names)
        ignorable = pc.or_(
            pc.match_substring_regex(lines, r"^,*$|^#[^A-Z]|^```"),
            pc.equal(pc.utf8_ltrim(lines, "\ufeff"), header_line),
        )
        if len(bad_rows := np.flatnonzero(invalid)[~np.asarray(ignorable)]):
            cells = self._get_time_cells(chunk).take(bad_rows)
            problem, advice = self._time_reader.diagnose_cells(cells, not invalid.all())
            self._diagnostics.report_bad_rows(
                self._table.location, chunk.rows[bad_rows[0]], problem, len(bad_rows), advice
            )

    def _reject_nonblank(
        self, chunk: Chunk, column_index: int, invalid: Bools, problem: str
    ) -> None:
        """Raise InputError for the first non-blank cell selected by `invalid`."""
        texts = pc.utf8_trim_whitespace(
            cast_to_text(chunk.columns[column_index].filter(invalid))
        ).fill_null("")
        if (first := pc.index(pc.not_equal(texts, ""), True).as_py()) >= 0:
            row_index = int(np.flatnonzero(invalid)[first])
            raise self._make_cell_error(
                chunk, row_index, column_index, f"{quote_text(texts[first])} {problem}"
            )

    def _decode_text_column(self, chunk: Chunk, column_index: int) -> tuple[list[str], Codes]:
        column = chunk.columns[column_index]
        if not pa.types.is_dictionary(column.type) or column.type.value_type != pa.string():
            column = cast_to_text(column)
        raw_names, codes = decode_names(column)
        names: dict[str, int] = {}
        lookup = np.full(len(raw_names) + 1, NO_CATEGORY, np.int32)
        for code, raw_name in enumerate(raw_names):
            if name := raw_name if self._table.typed else clean_text(raw_name):
                if problem := find_text_error(name):
                    raise self._make_cell_error(
                        chunk, int(np.argmax(codes == code)), column_index, problem
                    )
                lookup[code] = names.setdefault(name, len(names))
        return list(names), lookup[codes]

    def _parse_flag_column(self, chunk: Chunk, column_index: int, value_when_set: bool) -> Bools:
        if pa.types.is_boolean((column := chunk.columns[column_index]).type):
            return np.asarray(np.asarray(column.fill_null(not value_when_set)) == value_when_set)
        cell_texts, codes = self._decode_text_column(chunk, column_index)
        is_true, is_false = (
            np.array([*(fold_name(text) in texts for text in cell_texts), False])
            for texts in (_TRUE_TEXTS, _FALSE_TEXTS)
        )
        self._reject_nonblank(
            chunk,
            column_index,
            ~(is_true | is_false)[codes],
            "is neither true nor false; see --skip-column",
        )
        return (is_true if value_when_set else is_false)[codes]

    def _drop_placeholders(self, source: str, cells: Cells) -> Cells:
        """Drop placeholder cells from channels that have no other categories."""
        samples = cells.samples
        if (
            self._columns.extras.get("text") is not None
            or not (is_placeholder := _find_placeholders(samples)).any()
        ):
            return cells
        categorical = np.array(
            [(source, name) in self._categorical_channels for name in samples.names]
        )
        return cells[~is_placeholder | categorical[samples.channel]]

    @cached_property
    def _categorical_channels(self) -> set[tuple[str, str]]:
        # A second reader, so that the look-ahead does not change this one's state.
        diagnostics = Diagnostics(skip_bad_rows=True)
        reader = TelemetryTableReader(
            self._table, self._columns, self._source, self._channels, self._options, diagnostics
        )
        categorical = set()
        for chunk in self._reread_chunks():
            for source, cells in reader._parse_chunk(chunk):
                if (samples := cells.samples).category is not None:
                    channels = samples.channel[
                        (samples.category != NO_CATEGORY) & ~_find_placeholders(samples)
                    ]
                    categorical |= {(source, samples.names[code]) for code in np.unique(channels)}
        return categorical


def _prefix_channels(samples: Samples, prefixes: list[str], prefix: Codes) -> Samples:
    """Prepend `prefixes[prefix]` to each sample's channel name, unless `prefix` is NO_CATEGORY."""
    name_count = len(samples.names)
    pairs = pa.array(prefix.astype(np.int64) * name_count + samples.channel).dictionary_encode()
    names, units, prefixes = [], {}, [*prefixes, ""]
    for pair in pairs.dictionary.to_pylist():
        name = samples.names[pair % name_count]
        names.append(prefixes[pair // name_count] + name)
        if name in samples.units:
            units[names[-1]] = samples.units[name]
    return replace(samples, names=names, channel=np.asarray(pairs.indices), units=units)


def _find_placeholders(samples: Samples) -> Bools:
    if samples.category is None:
        return np.zeros(len(samples), bool)
    placeholder = [category.lower() in _PLACEHOLDERS for category in samples.categories]
    return np.array([*placeholder, False])[samples.category]


def _repeat_per_column(column: np.ndarray, width: int) -> np.ndarray:
    return column if width == 1 else column.repeat(width)
