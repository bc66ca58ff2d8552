"""The format-independent representation of a table whose cells are not yet parsed."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from midwatch.backtest.archives.diagnostics import Diagnostics
from midwatch.detectors.protocol import Ints

Row = list[str]


class Header(NamedTuple):
    names: Row  # One per column; empty for a column without a header.
    units: Row  # From the unit row below the names, if there is one.
    first_row: int  # The number of rows before the data.
    optional: int = 0  # The number of trailing cells that a row may omit.
    time: int | None = None  # The time column's index, used if no header identifies it.
    # Restores the cells that an exporter omits from the middle of a short row.
    realign: Callable[[Row], Row] | None = None


# Returns the header found in a table's leading rows, or None.
FindHeader = Callable[[list[Row]], Header | None]


class Chunk(NamedTuple):
    columns: Sequence[pa.Array]
    rows: Ints  # One-based row numbers, as a spreadsheet shows them.


class Roles(NamedTuple):
    """The column indices that an exporter's format defines. Options override them."""

    time: int | None = None
    source: int | None = None
    channel: int | None = None
    value: int | None = None
    groups: Sequence[int] = ()  # Each cell is a level of the channel name: `EPS/TEMP1`.
    tags: Sequence[int] = ()  # Each cell is a level with its header: `wheel=2/rpm`.
    skipped: Sequence[int] = ()  # Metadata that is not telemetry.


@dataclass(frozen=True)
class RawTable:
    location: str
    header: Header
    # Each call restarts at the first data row.
    read_chunks: Callable[[Diagnostics], Iterator[Chunk]]
    sheet: str | None = None  # The sheet name, if the workbook has several sheets.
    typed: bool = False  # The format has typed columns, so text is used without normalization.
    semicolons: bool = False  # Semicolon-separated, so `.` may be a thousands separator.
    roles: Roles | None = None

    @staticmethod
    def from_chunk(location: str, header: Header, chunk: Chunk) -> RawTable:
        return RawTable(location, header, lambda diagnostics: iter([chunk]))

    def map_columns(
        self, names: Row, transform: Callable[[Sequence[pa.Array]], Sequence[pa.Array]]
    ) -> RawTable:
        """Return a table with the headers `names`, whose columns `transform` computes per chunk."""

        def read_chunks(diagnostics: Diagnostics) -> Iterator[Chunk]:
            for chunk in self.read_chunks(diagnostics):
                yield Chunk(transform(chunk.columns), chunk.rows)

        header = Header(names, [], self.header.first_row, time=self.header.time)
        return replace(self, header=header, read_chunks=read_chunks)

    def select_columns(self, indices: Sequence[int]) -> RawTable:
        """Return a table of the columns at `indices`, of which the first is the time column."""
        names, units = self.header.names, self.header.units
        table = self.map_columns(
            [names[index] for index in indices],
            lambda columns: [columns[index] for index in indices],
        )
        units = [units[index] for index in indices if index < len(units)]
        return replace(table, header=table.header._replace(units=units, time=0))

    def append_constants(self, constants: dict[str, str]) -> RawTable:
        """Return the table with one more column for each header and value in `constants`."""
        table = self.map_columns(
            [*self.header.names, *constants],
            lambda columns: [
                *columns,
                *(pa.repeat(value, len(columns[0])) for value in constants.values()),
            ],
        )
        return replace(table, header=self.header._replace(names=table.header.names))

    def read_first_chunk(self) -> Sequence[pa.Array]:
        """Return the columns of the first chunk, or [] if the table has no rows."""
        chunks = self.read_chunks(Diagnostics(skip_bad_rows=True))
        return next((chunk.columns for chunk in chunks), [])


def cast_to_text(column: pa.Array) -> pa.Array:
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    return column.cast(pa.string())


def cast_or_none(texts: pa.Array, data_type: pa.DataType) -> pa.Array | None:
    """Fast path: parse `texts` with Arrow's cast. Return None if any cell is invalid."""
    try:
        # A failing cast is slow, so try a short prefix first.
        pc.cast((texts.drop_null() if texts.null_count else texts)[:16], data_type)
        return pc.cast(texts, data_type)
    except pa.ArrowInvalid:
        return None
