"""Lists an archive's files, and derives source and channel names from their paths."""

import filecmp
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path, PurePath
from urllib.parse import unquote

from midwatch.backtest.archives.columns import VALUE_HEADERS, Columns
from midwatch.backtest.archives.diagnostics import Diagnostics, quote_text
from midwatch.backtest.archives.files import (
    CONTAINER_SUFFIXES,
    InputPath,
    check_expansion,
    unpack_path,
)
from midwatch.backtest.archives.formats import FORMATS
from midwatch.backtest.archives.headers import find_column_by_header
from midwatch.backtest.archives.messages.formats import FORMATS_BY_SUFFIX
from midwatch.backtest.archives.name_normalization import clean_text
from midwatch.backtest.archives.options import ReadOptions
from midwatch.backtest.archives.raw_table import RawTable
from midwatch.backtest.archives.values import find_text_error
from midwatch.engine.errors import InputError

# Grafana names an export after its panel and the date. Browsers replace the colons differently.
_GRAFANA_EXPORT = re.compile(
    r"(?P<panel>.+)-data-(as-\w+-)?((?P<standard>\d{4}-\d\d-\d\d[ _]\d\d_\d\d_\d\d)"
    r"|\d{1,4}[-_. ]\d\d?[-_. ]\d{2,4}\D{1,2}\d\d?\D?\d\d).*"
)
_NOT_TELEMETRY = re.compile(r"(?i)labels|scored|readme.*|licen[cs]e.*")
_PARTITION = re.compile(r"[\d_-]+|.*=.*")


@dataclass(frozen=True)
class ArchiveFile:
    file: InputPath
    directories: tuple[str, ...]  # Between the archive's root and the file.
    stem: str

    @property
    def partitions(self) -> dict[str, str]:
        """The keys and values of directories such as `source=K7`."""
        pairs = (directory.partition("=") for directory in reversed(self.directories))
        return {key: unquote(value) for key, _, value in pairs if key and value}

    @property
    def panel(self) -> str | None:
        """The panel's name, if this is a Grafana export."""
        return export["panel"] if (export := _GRAFANA_EXPORT.fullmatch(self.stem)) else None


def list_archive_files(
    root: InputPath, options: ReadOptions, diagnostics: Diagnostics, cleanup: ExitStack
) -> list[ArchiveFile]:
    """List the files to read. Zips and tars are unpacked until `cleanup` closes."""
    if not root.path.is_dir():
        return [ArchiveFile(root, (), root.stem)]
    if (root / "history").path.is_dir() and any(root.path.glob("*.sqlite*")):
        root /= "history"  # The daemon's state directory.
    entries = list(_list_directory(root, ()))
    paths_by_name: dict[str, list[Path]] = defaultdict(list)
    for entry in entries:
        paths_by_name[entry.file.path.name].append(entry.file.path)

    def has_unpacked_copy(member: ArchiveFile) -> bool:
        path = member.file.path
        return any(filecmp.cmp(path, copy, shallow=False) for copy in paths_by_name[path.name])

    files, packed_size, unpacked_size = [], 0, 0
    for entry in entries:
        members = [entry]
        if entry.file.suffix in CONTAINER_SUFFIXES:
            members = _unpack_container(entry, cleanup)
            packed_size += entry.file.path.stat().st_size
            unpacked_size += sum(member.file.path.stat().st_size for member in members)
            check_expansion(root.location, packed_size, unpacked_size)
            if all(map(has_unpacked_copy, members)):
                note = f"{entry.file.location} is not read: its files are also present unpacked"
                diagnostics.add_note("files", note)
                continue
        for member in members:
            if options.format or member.file.suffix in FORMATS | FORMATS_BY_SUFFIX:
                files.append(member)
            else:
                note = f"{member.file.location} is not read: its suffix is not a supported format's"
                diagnostics.add_note("files", note)
    return files


def _list_directory(root: InputPath, directories: tuple[str, ...]) -> Iterator[ArchiveFile]:
    for file in root.list_files():
        is_container = file.suffix in CONTAINER_SUFFIXES
        has_inner_suffix = PurePath(file.stem).suffix.lower() in FORMATS | FORMATS_BY_SUFFIX
        stem = PurePath(file.stem).stem if is_container and has_inner_suffix else file.stem
        if not _NOT_TELEMETRY.fullmatch(stem) and file.suffix != ".md":
            yield ArchiveFile(file, directories + file.path.relative_to(root.path).parts[:-1], stem)


def _unpack_container(entry: ArchiveFile, cleanup: ExitStack) -> list[ArchiveFile]:
    """Treat `a.csv.zip`, or an `a.zip` of only `a.csv`, as a file, and any other as a directory."""
    content = cleanup.enter_context(unpack_path(entry.file.path, entry.file.location))
    if content.path.is_dir():
        return list(_list_directory(content, (*entry.directories, entry.stem)))
    if entry.stem != entry.file.stem or entry.stem == content.stem:
        return [ArchiveFile(content, entry.directories, entry.stem)]
    return [ArchiveFile(content, (*entry.directories, entry.stem), content.stem)]


def get_source_name(
    root: InputPath, entry: ArchiveFile, sheet: str | None, options: ReadOptions
) -> str:
    """Return the source of samples for which the file's content names none."""
    if options.files_are == "sources":
        return clean_text(sheet or entry.panel or entry.stem)
    directories = [name for name in entry.directories if not _PARTITION.fullmatch(name)]
    if directories and options.files_are != "parts":
        default_name = directories[0].encode(errors="replace").decode()
    else:
        default_name = ArchiveFile(root, (), root.stem).panel or root.stem
    return options.name or entry.partitions.get("source") or clean_text(default_name) or "archive"


def get_channel_names(
    entry: ArchiveFile,
    table: RawTable,
    columns: Columns,
    options: ReadOptions,
    panels_by_header: Mapping[str, set[str]],
) -> list[str]:
    """Return the channel name of each value column, or [] if a column holds the names."""
    if columns.channel is not None:
        return []
    headers = [table.header.names[index] for index in columns.values]
    for header in headers:
        if problem := find_text_error(header):
            raise InputError(f"{table.location}: the header {problem}")
    file_channel = entry.partitions.get("channel") or clean_text(
        table.sheet or entry.panel or entry.stem
    )
    names = _number_duplicates(
        [
            header or f"{file_channel} {index + 1}"
            for header, index in zip(headers, columns.values, strict=True)
        ]
    )
    is_shared = bool(entry.panel) and any(len(panels_by_header.get(h, ())) > 1 for h in headers)
    if (table.roles and not entry.panel) or len(headers) - table.header.optional != 1:
        has_prefix = options.files_are == "channels" if options.files_are else is_shared
        return [f"{file_channel}/{name}" for name in names] if has_prefix else names
    is_generic = not headers[0] or find_column_by_header(headers, VALUE_HEADERS) is not None
    export = _GRAFANA_EXPORT.fullmatch(entry.stem)
    # A panel's name is often more accurate than its header.
    is_named_by_file = (
        (is_generic and columns.source is None) or is_shared or bool(export and export["standard"])
    )
    if options.files_are:
        is_named_by_file = options.files_are == "channels"
    return [file_channel if is_named_by_file else headers[0] or "value", *names[1:]]


def _number_duplicates(names: list[str]) -> list[str]:
    """Rename the second `altitude` to `altitude (2)`, skipping names that are in use."""
    counts, used_names, unique_names = Counter[str](), set(names), []
    for name in names:
        counts[name] += 1
        while counts[name] > 1 and f"{name} ({counts[name]})" in used_names:
            counts[name] += 1
        unique_names.append(name if counts[name] == 1 else f"{name} ({counts[name]})")
    return unique_names


def describe_duplicate_headers(table: RawTable, columns: Columns) -> Iterator[str]:
    for header, count in Counter(table.header.names[index] for index in columns.values).items():
        if header and count > 1:
            yield (
                f"{table.location} has {count} columns named {quote_text(header)}; they are read "
                "as separate channels, numbered from the second"
            )
