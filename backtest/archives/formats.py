"""Selects the table reader for a file's suffix."""

from collections.abc import Iterator

from midwatch.backtest.archives import limits
from midwatch.backtest.archives.diagnostics import Diagnostics
from midwatch.backtest.archives.files import InputPath
from midwatch.backtest.archives.options import ReadOptions
from midwatch.backtest.archives.raw_table import FindHeader, RawTable
from midwatch.engine.errors import InputError
lazy from midwatch.backtest.archives import delimited, excel, parquet

# The format of each suffix.
FORMATS = {
    **dict.fromkeys((".csv", ".tsv", ".tab", ".txt", ".dat"), "delimited"),
    **dict.fromkeys((".parquet", ".pq", ".parq"), "parquet"),
    **dict.fromkeys((".xlsx", ".xlsm", ".xls"), "excel"),
}
_UNSUPPORTED_SUFFIXES = (
    ".ods",
    ".xlsb",
    ".json",
    ".jsonl",
    ".npy",
    ".h5",
    ".hdf5",
    ".pkl",
    ".feather",
    ".nc",
)


def read_tables(
    file: InputPath, options: ReadOptions, find_header: FindHeader, diagnostics: Diagnostics
) -> Iterator[RawTable]:
    """Yield the tables in `file`, each valid until the next. An unknown suffix is read as text."""
    if file.suffix in _UNSUPPORTED_SUFFIXES:
        raise InputError(
            f"{file.location}: {file.suffix} is not supported; save it as CSV or Parquet"
        )
    # Only the selected reader, and so its library, is imported.
    match FORMATS.get(file.suffix):
        case "parquet":
            read_file = parquet.read_tables
        case "excel":
            read_file = excel.read_tables
        case _:
            read_file = delimited.read_tables
    for table in read_file(file, options, find_header, diagnostics):
        if len(table.header.names) > limits.MAX_COLUMNS:
            raise InputError(
                f"{table.location} has more than {limits.MAX_COLUMNS:,} columns, the limit"
            )
        yield table


def is_text(file: InputPath) -> bool:
    """Return True if `file` is read as text, as one with an unknown suffix is."""
    is_supported = file.suffix not in _UNSUPPORTED_SUFFIXES
    return is_supported and FORMATS.get(file.suffix, "delimited") == "delimited"
