"""CSV responses in which a spreadsheet shows text as text."""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence

from flask import Response

# A spreadsheet evaluates a cell that starts with one of these, or converts it to a number or a
# date (`007`, `1e5`, `3-4`). A leading apostrophe prevents both, and is itself escaped so that a
# program can remove exactly one.
_CONVERTIBLE_TEXT = re.compile(
    r"\s*[=+\-@'\uff1d\uff0b\uff0d\uff20]|[\t\r\n]|\s*\.?\d[\d.,:/eE%\s-]*\Z"
)


def make_csv_response(
    file_name: str, columns: Sequence[str], documents: Iterable[Mapping[str, object]]
) -> Response:
    stream = io.StringIO()
    writer = csv.writer(stream, quoting=csv.QUOTE_STRINGS)
    writer.writerow(columns)
    writer.writerows([_format_cell(row.get(column)) for column in columns] for row in documents)
    # Without the byte order mark, Excel does not read the file as UTF-8.
    response = Response(stream.getvalue().encode("utf-8-sig"), mimetype="text/csv")
    response.headers.set("Content-Disposition", "attachment", filename=file_name)
    return response


def _format_cell(value: object) -> object:
    if isinstance(value, list | tuple):
        value = ", ".join(value)
    return f"'{value}" if isinstance(value, str) and _CONVERTIBLE_TEXT.match(value) else value
