"""Assigns a role to each column of a telemetry table."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from midwatch.backtest.archives.diagnostics import quote_text
from midwatch.backtest.archives.headers import (
    find_column_by_header,
    find_configured_column,
    find_time_column,
)
from midwatch.backtest.archives.name_normalization import normalize_header
from midwatch.backtest.archives.options import ReadOptions
from midwatch.backtest.archives.raw_table import RawTable, Roles
from midwatch.engine.errors import InputError
from midwatch.engine.storage.arrow import FLAG_COLUMNS

# Normalized headers for each role, space-separated, in order of precedence.
SOURCE_HEADERS = "source spacecraft satellite"
CHANNEL_HEADERS = "channel parameter mnemonic channelname parametername channelid"
VALUE_HEADERS = "value engvalue engineeringvalue val reading"
# These identify the channel column only if the table also has a value column.
_FALLBACK_CHANNEL_HEADERS = "param field metric sensor signal variable tag name item"
_FREE_TEXT_HEADER = re.compile(r"(remark|comment|note|description)s?")
_ROW_COUNTER = re.compile(r"|Unnamed: 0|__index_level_0__|index")


@dataclass(frozen=True)
class Columns:
    """The column index of each role in a table."""

    time: int
    date: int | None  # Set if the date and the time of day are separate columns.
    source: int | None
    channel: int | None  # None in a wide table.
    # The columns whose cells are leading levels of the channel name, each with its label.
    prefixes: dict[int, str]
    values: list[int]  # One in a long table, and one for each channel in a wide one.
    extras: dict[str, int]  # The optional columns of the archive layout, by name.
    unused: list[int]
    candidates: list[int]  # The columns that might distinguish series, although no role says so.

    @property
    def keys(self) -> list[int]:
        """The columns that are known to distinguish series."""
        return [index for index in (self.source, self.channel, *self.prefixes) if index is not None]


def split_at_time_columns(table: RawTable, options: ReadOptions) -> Iterator[RawTable]:
    """Split `time,a,time,b` into two tables, since each series has its own timestamps."""
    headers = table.header.names
    time = None if table.roles else find_time_column(headers, options)
    starts = [
        index
        for index, header in enumerate(headers)
        if time is not None and header and header == headers[time]
    ]
    if len(starts) < 2 or starts[1] - starts[0] == 1 or starts[-1] == len(headers) - 1:
        yield table
        return
    for start, end in zip(starts, [*starts[1:], len(headers)], strict=True):
        own_columns = [index for index in range(start, end) if headers[index]]
        yield table.select_columns([*own_columns, *range(starts[0])])


class _UnassignedColumns:
    """Tracks which columns have no role yet, so that no column gets two."""

    def __init__(self, table: RawTable) -> None:
        self._table = table
        self.indices = list(range(len(table.header.names)))
        self._headers = list(table.header.names)

    def claim_index(self, index: int | None) -> int | None:
        """Remove `index` and return it. Return None if it has a role already."""
        if index is None or index not in self.indices:
            return None
        self.indices.remove(index)
        self._headers[index] = ""
        return index

    def find_header(self, known_headers: str) -> int | None:
        return find_column_by_header(self._headers, known_headers)

    def claim_configured(self, role: str, argument: str | None) -> int | None:
        if not argument:
            return None
        if (index := self.claim_index(find_configured_column(self._headers, argument))) is None:
            headers = ", ".join(map(quote_text, [*filter(None, self._headers)][:8]))
            raise InputError(
                f"{self._table.location} has no column {quote_text(argument)} for --{role}-column; "
                f"pass a column number{headers and f', or a header such as {headers}'}"
            )
        return index


def assign_columns(table: RawTable, options: ReadOptions) -> Columns:
    """Assign roles by the options, then by the exporter's format, then by the headers."""
    headers, roles = table.header.names, table.roles or Roles()
    unassigned = _UnassignedColumns(table)
    claim, find = unassigned.claim_index, unassigned.find_header

    def claim_first(*indices: int | None) -> int | None:
        return next((index for index in indices if claim(index) is not None), None)

    time, source, channel, value = (
        unassigned.claim_configured(role, getattr(options, f"{role}_column"))
        for role in ("time", "source", "channel", "value")
    )
    # The files of a directory may differ, so these options apply to the tables with the column.
    _, tags = (
        [
            index
            for name in names
            if (index := claim(find_configured_column(headers, name))) is not None
        ]
        for names in (options.skip_column, options.tag_column)
    )
    if time is None:
        time = claim_first(roles.time, find_time_column(headers, options), table.header.time)
    if time is None:
        raise InputError(f"{table.location} has no time column; name it with --time-column")
    if source is None:
        source = claim_first(roles.source, find(SOURCE_HEADERS))
    groups = [index for index in (roles.source, *roles.groups) if index is not None]
    prefixes = {index: "" for index in groups if claim(index) is not None}
    tags += [index for index in roles.tags if claim(index) is not None]
    for index in sorted(tags, key=headers.__getitem__):
        prefixes[index] = f"{headers[index] or index + 1}="
    for index in () if options.wide else roles.skipped:
        claim(index)
    # In an exporter's format, `date`, `value` or `channel` is the name of a parameter.
    if table.roles:
        date = None
        channel = claim(roles.channel) if channel is None else channel
        value = claim(roles.value) if value is None else value
    else:
        date = claim(find("date"))
        if channel is None and not options.wide:
            has_value = value is not None or find(VALUE_HEADERS) is not None
            channel = claim(find(f"{CHANNEL_HEADERS} {_FALLBACK_CHANNEL_HEADERS * has_value}"))
        if channel is not None and value is None:
            value = claim(find(VALUE_HEADERS))
    optional = {} if table.roles else {"playback": "playback", "received": "received"}
    if not table.roles and (value, channel, find(VALUE_HEADERS)) != (None, None, None):
        optional |= {name: name for name in ("text", *FLAG_COLUMNS)} | {"unit": "unit units"}
    extras = {
        name: index for name, known in optional.items() if (index := claim(find(known))) is not None
    }
    if channel is not None and value is None:
        value = extras.pop("text", None)
        if value is None and options.channel_column and len(unassigned.indices) == 1:
            value = claim(unassigned.indices[0])
        if value is None:
            raise InputError(
                f"{table.location} has a column {quote_text(headers[channel])} but no value "
                "column; name it with --value-column, or pass --tag-column in place of "
                "--channel-column for several value columns, or --wide if each column is a channel"
            )
    if value is not None:
        values, unused = [value], [index for index in unassigned.indices if headers[index]]
        candidates = list(unassigned.indices)
        if "unit" in extras and "text" not in extras:
            candidates.append(extras["unit"])
    else:
        unread = [index for index in unassigned.indices if _is_unread(table, index, time, options)]
        values = sorted(set(unassigned.indices) - set(unread))
        unused = [index for index in unread if headers[index]]
        is_kept = ReadOptions(skip_channel=options.skip_channel).includes_channel
        candidates = [index for index in values if len(values) > 1 and is_kept(headers[index])]
    if options.wide:
        candidates = []
    return Columns(time, date, source, channel, prefixes, values, extras, unused, candidates)


def _is_unread(table: RawTable, index: int, time: int, options: ReadOptions) -> bool:
    """Return True for a wide table's row counter, repeated time column or free text."""
    headers = table.header.names
    if any(headers) and _ROW_COUNTER.fullmatch(headers[index]) and (index < time or table.typed):
        return True
    # If a free-text column were a channel, each new text would raise a new-state alarm.
    is_free_text = not options.wide and _FREE_TEXT_HEADER.fullmatch(
        normalize_header(headers[index])
    )
    return bool(is_free_text) or headers[index] == headers[time] != ""
