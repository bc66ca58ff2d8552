"""InfluxDB's CSV results, from Flux and InfluxQL. Channels are named as in live line protocol.

A file is a sequence of tables, each with its own header row and, from Flux, annotation rows.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from midwatch.backtest.archives import delimited
from midwatch.backtest.archives.columns import VALUE_HEADERS
from midwatch.backtest.archives.diagnostics import Diagnostics, quote_text
from midwatch.backtest.archives.files import InputPath
from midwatch.backtest.archives.headers import find_column_by_header
from midwatch.backtest.archives.name_normalization import clean_text
from midwatch.backtest.archives.options import ReadOptions
from midwatch.backtest.archives.raw_table import Header, RawTable, Roles, Row, cast_to_text
from midwatch.engine.errors import InputError

_FLUX_HEADER = r"(?=.*\b_time\b).*\b(table|_measurement|_field)\b"
_FIRST_ROWS = re.compile(
    rf"{_FLUX_HEADER}|name,tags,time,|name,time,.*\n[^,]*,(\d{{19}}|\d{{4}}-[-\dT:.]+Z),"
)
_HEADER_PREFIXES = ("name,time,", "name,tags,time,", ",result,table,", ",error,", "error\n")
_METADATA_HEADERS = ("", "Unnamed: 0", "__index_level_0__", "table", "_start", "_stop")
_TAG = re.compile(r"((?:[^\\,=]|\\.)+)=((?:[^\\,]|\\.)*)")


def matches_lines(lines: list[str]) -> bool:
    rows = [line for line in lines if line.strip() and not line.startswith("#")]
    return bool(rows) and "," in rows[0] and bool(_FIRST_ROWS.match("\n".join(rows[:2])))


def matches_headers(headers: Row) -> bool:
    """Recognize one Flux table that another program has saved, for instance as Parquet."""
    return "_time" in headers and ("_field" in headers or "_measurement" in headers)


def adapt_header(header: Header) -> Header:
    return header


def convert_table(table: RawTable) -> Iterator[RawTable]:
    yield _convert_flux_table(table, {}, [])


def read_tables(
    file: InputPath, options: ReadOptions, diagnostics: Diagnostics
) -> Iterator[RawTable]:
    """Yield the file's tables. A large one is yielded in several parts."""
    first_result: list[str] = []
    for annotations, header, text in _split_tables(file, options):
        if header.names[:2] in (["", "error"], ["error"]):
            raise InputError(f"{file.location}: the query failed with {quote_text(text.strip())}")
        chunk = delimited.parse_rows(
            text, ",", header, file.location, header.first_row, diagnostics
        )
        table = RawTable.from_chunk(file.location, header, chunk)
        if header.names[0] == "name" and "_time" not in header.names:
            yield _convert_influxql_table(table)
        else:
            yield _convert_flux_table(table, annotations, first_result)


def _split_tables(
    file: InputPath, options: ReadOptions
) -> Iterator[tuple[dict[str, Row], Header, str]]:
    """Yield the annotations, header and data rows of each table."""
    annotations: dict[str, Row] = {}
    names: Row = []
    lines: list[str] = []
    size = rows_before = 0
    with delimited.open_text(file, options) as stream:
        for row_index, line in enumerate(delimited.iterate_records(stream, file)):
            is_annotation = line.startswith(("#group,", "#datatype,", "#default,"))
            is_header = line.startswith(_HEADER_PREFIXES) or (
                not names and not line.startswith("#") and not line.isspace()
            )
            if is_annotation or is_header or size > delimited.CHUNK_CHARACTERS:
                if names and (text := "".join(lines).rstrip("\n")):
                    yield annotations, Header(names, [], rows_before), text
                lines, size = [], 0
            if is_annotation:
                row = delimited.split_line(line.rstrip("\n"), ",")
                annotations, names = ({} if names else annotations) | {row[0]: ["", *row[1:]]}, []
            elif is_header:
                names = list(map(clean_text, delimited.split_line(line.rstrip("\n"), ",")))
            else:
                rows_before = rows_before if lines else row_index
                lines.append(line)
                size += len(line)
    if names and (text := "".join(lines).rstrip("\n")):
        yield annotations, Header(names, [], rows_before), text


def _convert_flux_table(
    table: RawTable, annotations: dict[str, Row], first_result: list[str]
) -> RawTable:
    """`first_result` is filled with the name of the file's first result, which is not a tag."""
    names = table.header.names
    groups, datatypes, defaults = (
        dict(enumerate(annotations.get(name, []))) for name in ("#group", "#datatype", "#default")
    )

    def fill_defaults(columns: Sequence[pa.Array]) -> list[pa.Array]:
        filled = list(columns)
        is_data_row = columns[names.index("_time")].is_valid() if "_time" in names else True
        for index, column in enumerate(columns):
            if default := defaults.get(index):
                filled[index] = pc.if_else(is_data_row, column.fill_null(default), column)
            if names[index] == "result":
                filled[index] = cast_to_text(filled[index])
                first_result[:] = first_result or filled[index].drop_null()[:1].to_pylist()
                is_first = pc.is_in(filled[index], pa.array(first_result, pa.string()))
                filled[index] = pc.if_else(is_first, None, filled[index])
        return filled

    time, measurement, field, value = (
        names.index(name) if name in names else None
        for name in ("_time", "_measurement", "_field", "_value")
    )
    skipped = [index for index, name in enumerate(names) if name in _METADATA_HEADERS]
    # After pivot(), each field is a column, and only the group key identifies the tags.
    tags = [
        index
        for index, name in enumerate(names)
        if index not in (time, measurement, field, value, *skipped)
        and (
            name == "result"
            or groups.get(index) == "true"
            or (value is not None and datatypes.get(index, "string") == "string")
        )
    ]
    prefixes = [] if measurement is None else [measurement]
    roles = Roles(time, None, field, value, prefixes, tags, skipped)
    return replace(table.map_columns(names, fill_defaults), roles=roles)


def _convert_influxql_table(table: RawTable) -> RawTable:
    """Split the `tags` column, whose cells are like `sat=K7,wheel=2`, into a column per tag."""
    names = table.header.names
    if names[1] != "tags":
        # `name,time,value` is an ordinary long table.
        is_long = find_column_by_header(names, VALUE_HEADERS) is not None
        return table if is_long else replace(table, roles=Roles(time=1, groups=[0]))
    cells = table.read_first_chunk()[1].fill_null("").dictionary_encode()
    tag_sets = [
        dict([re.sub(r"\\([ ,=])", r"\1", text) for text in pair] for pair in _TAG.findall(cell))
        for cell in cells.dictionary.to_pylist()
    ]
    keys = sorted({key for tags in tag_sets for key in tags})
    tag_columns = [
        pa.array([tags.get(key) for tags in tag_sets], pa.string()).take(cells.indices)
        for key in keys
    ]
    table = table.map_columns(names + keys, lambda columns: [*columns, *tag_columns])
    tag_indices = range(len(names), len(names) + len(keys))
    return replace(table, roles=Roles(time=2, groups=[0], tags=tag_indices, skipped=[1]))
