"""The default layout: a file of tables or messages, or a directory of such files."""

import shlex
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import PurePath

import numpy as np

from midwatch.backtest.archives import delimited, formats
from midwatch.backtest.archives.cells import ChannelValidator
from midwatch.backtest.archives.columns import (
    SOURCE_HEADERS,
    Columns,
    assign_columns,
    split_at_time_columns,
)
from midwatch.backtest.archives.diagnostics import Diagnostics, quote_text
from midwatch.backtest.archives.events import TimeRange
from midwatch.backtest.archives.exporters import cosmos, influx, yamcs
from midwatch.backtest.archives.file_names import (
    ArchiveFile,
    describe_duplicate_headers,
    get_channel_names,
    get_source_name,
    list_archive_files,
)
from midwatch.backtest.archives.files import InputPath, translate_read_errors
from midwatch.backtest.archives.headers import find_configured_column, find_header
from midwatch.backtest.archives.layout import ArchiveMetadata, SourceBlock
from midwatch.backtest.archives.messages import records
from midwatch.backtest.archives.messages.formats import (
    FORMATS_BY_SUFFIX,
    detect_text_format,
    has_packets,
)
from midwatch.backtest.archives.name_normalization import clean_text
from midwatch.backtest.archives.options import ReadOptions
from midwatch.backtest.archives.raw_table import Header, RawTable, Row
from midwatch.backtest.archives.series_detection import SeriesDetector, is_identifier_header
from midwatch.backtest.archives.telemetry import TelemetryTableReader
from midwatch.engine.errors import InputError
from midwatch.engine.telemetry.samples import NO_CATEGORY, Samples
lazy from midwatch.backtest.archives.messages.decoding import MessageFileReader

# Each has matches_headers, adapt_header and convert_table.
_EXPORTERS = (cosmos, yamcs, influx)
_SNIFFED_LINES = 20
_MAX_OPEN_DETECTORS = 32  # Each holds a sample of rows in memory.


def matches_layout(root: InputPath) -> bool:
    """This is the default layout, which accepts any path."""
    return True


def read_samples(
    root: InputPath, options: ReadOptions, diagnostics: Diagnostics, metadata: ArchiveMetadata
) -> Iterator[SourceBlock]:
    with ExitStack() as cleanup:
        entries = list_archive_files(root, options, diagnostics, cleanup)
        reader = _DirectoryReader(root, entries, options, diagnostics)
        for entry in entries:
            with translate_read_errors(entry.file.location):
                yield from reader.read_file(entry)
    with translate_read_errors(root.location):
        metadata.enumerations = reader.finish_validation()


class _DirectoryReader:
    """Reads files, and keeps the state for the checks that span several of them."""

    def __init__(
        self,
        root: InputPath,
        entries: list[ArchiveFile],
        options: ReadOptions,
        diagnostics: Diagnostics,
    ) -> None:
        self._root, self._options, self._diagnostics = root, options, diagnostics
        self._validator, self._overlaps = ChannelValidator(diagnostics), _OverlapDetector()
        self._detectors: dict[tuple[str, ...], SeriesDetector] = {}
        self._message_reader: MessageFileReader | None = None
        self._unmatched_arguments = {*options.tag_column, *options.skip_column}
        self._panels_by_header: dict[str, set[str]] = {}
        for entry in entries:
            if entry.panel and entry.file.suffix in formats.FORMATS:
                for table in _read_tables(entry.file, options, Diagnostics()):
                    for header in table.header.names:
                        self._panels_by_header.setdefault(header, set()).add(entry.panel)

    def read_file(self, entry: ArchiveFile) -> Iterator[SourceBlock]:
        file, options, diagnostics = entry.file, self._options, self._diagnostics
        format_name = options.format or (FORMATS_BY_SUFFIX | {".json": "json"}).get(file.suffix)
        lines = []
        if not format_name and formats.is_text(file) and has_packets(file, options):
            format_name = "ccsds"
        if not format_name and formats.is_text(file):
            lines = delimited.read_leading_lines(file, options, _SNIFFED_LINES)
            format_name = detect_text_format(lines)
        if format_name:
            reader = self._message_reader = self._message_reader or MessageFileReader(
                options, diagnostics
            )
            if subscription := reader.find_subscription(file, format_name):
                source = get_source_name(self._root, entry, None, options)
                for block in reader.read_samples(file, subscription, source):
                    if options.files_are == "channels":
                        block = _prefix_block(block, entry.stem)
                    self._add_time_ranges(entry, file.location, block, block.source != source)
                    yield block
                return
            tables = records.read_tables(file, options, diagnostics)
        elif influx.matches_lines(lines):
            tables = influx.read_tables(file, options, diagnostics)
        else:
            tables = _read_tables(file, options, diagnostics)
        has_table = False
        for table in tables:
            has_table = True
            yield from self._read_table(entry, table)
        if not has_table:
            self._report_missing_table(file)

    def finish_validation(self) -> dict[str, set[str]]:
        if self._unmatched_arguments and not self._message_reader:
            raise InputError(
                f"{self._root.location} has no column {quote_text(min(self._unmatched_arguments))} "
                "for --tag-column or --skip-column"
            )
        for detector in self._detectors.values():
            detector.check_candidates()
        self._overlaps.check_overlaps()
        return self._validator.finish_validation()

    def _read_table(self, entry: ArchiveFile, table: RawTable) -> Iterator[SourceBlock]:
        options, diagnostics = self._options, self._diagnostics
        # `source=` and `channel=` are default names. Other keys act as columns if they have a role.
        named_keys = (options.source_column, *options.tag_column, *SOURCE_HEADERS.split()[1:])
        if constants := {
            key: value
            for key, value in entry.partitions.items()
            if key in named_keys and key not in table.header.names
        }:
            table = table.append_constants(constants)
        self._unmatched_arguments = {
            argument
            for argument in self._unmatched_arguments
            if find_configured_column(table.header.names, argument) is None
        }
        columns = assign_columns(table, options)
        if columns.unused:
            headers = (quote_text(table.header.names[index]) for index in columns.unused[:8])
            diagnostics.add_note("unused", f"columns that are not read: {', '.join(headers)}")
        for note in describe_duplicate_headers(table, columns):
            diagnostics.add_note("duplicates", note)
        source = get_source_name(self._root, entry, table.sheet, options)
        channels = get_channel_names(entry, table, columns, options, self._panels_by_header)
        reader = TelemetryTableReader(table, columns, source, channels, options, diagnostics)
        detector = self._get_detector(table, columns, [source, *channels])
        for block in reader.read(self._validator, detector):
            _check_unnamed_columns(table, columns, channels, block.samples, options)
            self._add_time_ranges(entry, table.location, block, columns.source is not None)
            yield block

    def _get_detector(
        self, table: RawTable, columns: Columns, names: list[str]
    ) -> SeriesDetector | None:
        """Return the detector that tables with these headers and default `names` share."""
        if not columns.candidates:
            return None
        key = (*table.header.names, "", *names)
        if key not in self._detectors:
            if len(self._detectors) == _MAX_OPEN_DETECTORS:
                self._detectors.pop(next(iter(self._detectors))).check_candidates()
            self._detectors[key] = SeriesDetector(table.header.names, columns)
        return self._detectors[key]

    def _add_time_ranges(
        self, entry: ArchiveFile, location: str, block: SourceBlock, names_source: bool
    ) -> None:
        if self._options.files_are == "parts":
            return
        partitions = entry.partitions.copy()
        for key in ("source", "channel"):
            partitions.pop(key, None)
        # Files that name their source may overlap, as the daemon's history does.
        if partitions or not names_source:
            key = "/".join(entry.directories) if names_source else location
            self._overlaps.add(key, partitions, block)

    def _report_missing_table(self, file: InputPath) -> None:
        time_column = self._options.time_column
        detail = f" {quote_text(time_column)}" if time_column else ""
        problem = f"{file.location} has no table with a time column{detail} and a value column"
        if not file.path.stat().st_size:
            problem = f"{file.location} is empty"
        elif not time_column:
            problem += "; select the time column with --time-column, by header or by number"
        if file == self._root:
            raise InputError(problem)
        self._diagnostics.add_note("files", f"not read: {problem}")


def _read_tables(
    file: InputPath, options: ReadOptions, diagnostics: Diagnostics
) -> Iterator[RawTable]:
    for table in formats.read_tables(file, options, partial(_find_header, options), diagnostics):
        exporters = [entry for entry in _EXPORTERS if entry.matches_headers(table.header.names)]
        if exporters:
            yield from exporters[0].convert_table(table)
        else:
            yield from split_at_time_columns(table, options)


def _find_header(options: ReadOptions, leading_rows: list[Row]) -> Header | None:
    header = find_header(leading_rows, options)
    first_row = list(map(clean_text, leading_rows[0] if leading_rows else []))
    # A COSMOS export may have no column that is recognizable as the time.
    if not (header and cosmos.matches_headers(header.names)) and cosmos.matches_headers(first_row):
        header = Header(first_row, [], 1)
    for exporter in _EXPORTERS:
        if header and exporter.matches_headers(header.names):
            header = exporter.adapt_header(header)
    return header


def _prefix_block(block: SourceBlock, prefix: str) -> SourceBlock:
    names = [f"{prefix}/{name}" for name in block.samples.names]
    units = {f"{prefix}/{name}": unit for name, unit in block.samples.units.items()}
    return SourceBlock(block.source, replace(block.samples, names=names, units=units))


def _check_unnamed_columns(
    table: RawTable, columns: Columns, channels: list[str], samples: Samples, options: ReadOptions
) -> None:
    """Reject data in a column without a header: it may be shifted cells or channel names."""
    headers = table.header.names
    if columns.channel is not None or options.wide:
        return
    for name, index in zip(channels, columns.values, strict=True):
        is_only_column = (
            index == columns.values[0] and len(columns.values) - table.header.optional == 1
        )
        if headers[index] or is_only_column or name not in samples.names:
            continue
        in_channel = samples.channel == samples.names.index(name)
        if (any(headers) or index >= len(headers) - table.header.optional) and in_channel.any():
            raise InputError(
                f"{table.location}: column {index + 1} has values but no header. If numbers have a "
                "decimal comma, save the file with semicolons; otherwise pass --wide"
            )
        category = () if samples.category is None else samples.category[in_channel]
        if len(codes := np.extract(np.not_equal(category, NO_CATEGORY), category)):
            raise InputError(
                f"{table.location}: column {index + 1} has text such as "
                f"{quote_text(samples.categories[codes[0]])} and no header. Pass --channel-column "
                f"{index + 1} if it names the channel, or --wide if it is a channel"
            )


class _OverlapDetector:
    """Rejects files that have the same channel at the same times, such as two spacecraft's."""

    def __init__(self) -> None:
        # By (source, channel), then by location.
        self._time_ranges: dict[tuple[str, str], dict[str, TimeRange]] = {}
        self._partitions: dict[str, dict[str, str]] = {}  # By location.

    def add(self, location: str, partitions: dict[str, str], block: SourceBlock) -> None:
        if not len(samples := block.samples):
            return
        self._partitions[location] = partitions
        first, last = int(samples.time.min()), int(samples.time.max())
        for code in np.flatnonzero(np.bincount(samples.channel)).tolist():
            time_ranges = self._time_ranges.setdefault((block.source, samples.names[code]), {})
            start, end = time_ranges.get(location, (first, last))
            time_ranges[location] = TimeRange(min(start, first), max(end, last))

    def check_overlaps(self) -> None:
        for (_, channel), time_ranges in self._time_ranges.items():
            for earlier, later in pairwise(sorted(time_ranges, key=time_ranges.__getitem__)):
                (start, end), (later_start, later_end) = time_ranges[earlier], time_ranges[later]
                overlap = min(end, later_end) - later_start
                overlaps = overlap > min(end - start, later_end - later_start) / 2
                partitions = self._partitions[earlier].items() - self._partitions[later].items()
                keys = sorted(key for key, _ in partitions)
                identifiers = [key for key in keys if is_identifier_header(key, has_text=True)]
                if not overlaps and not identifiers:
                    continue
                problem = f"{earlier} and {later} both contain {quote_text(channel)}"
                problem += " for the same time" * overlaps
                if not keys and PurePath(earlier).name == PurePath(later).name:
                    raise InputError(
                        f"{problem}. Rename one and pass --files-are channels, or pass "
                        "--files-are parts to merge them"
                    )
                if not keys:
                    raise InputError(f"{problem}. Pass --files-are sources, channels or parts")
                key = shlex.quote((identifiers or keys)[0])
                raise InputError(
                    f"{problem}. Pass --source-column {key} if it names the spacecraft, "
                    f"--tag-column {key} if it names a component, or --files-are parts"
                )
