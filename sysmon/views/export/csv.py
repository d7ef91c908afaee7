"""Writes a table as CSV."""

import codecs
import csv
from typing import BinaryIO

from sysmon.views.export.columnar_table import ColumnarTable

_FORMULA_PREFIXES = ("=", "+", "-", "@")


def write_csv(table: ColumnarTable, file: BinaryIO) -> None:
    writer = csv.writer(codecs.getwriter("utf-8")(file))
    writer.writerow(map(_escape_cell, table.column_types))
    for columns in table.iterate_batches():
        escaped_columns = [
            map(_escape_cell, column) if column_type is str else column
            for column, column_type in zip(columns, table.column_types.values(), strict=True)
        ]
        writer.writerows(zip(*escaped_columns, strict=True))


def _escape_cell(text: str | None) -> str | None:
    """Escape NUL characters, and prevent a spreadsheet from evaluating `text` as a formula."""
    if not text:
        return text
    text = text.replace("\0", "\\x00")
    if text[0] in "\t\r" or text.lstrip().startswith(_FORMULA_PREFIXES):
        return f"'{text}"
    return text
