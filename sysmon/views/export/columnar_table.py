"""Converts nested rows to flat, typed columns."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from itertools import islice
from typing import Any

import orjson

from sysmon.errors import SysmonError
from sysmon.protocol.json_values import JsonObject
from sysmon.protocol.limits import MAX_INTEGER
from sysmon.schema.fields import get_unit
from sysmon.store.columns import Table, append_row
from sysmon.store.spool import Spool, SpoolFile

# A batch has a cell for every row and column, so these two limits bound the memory use.
MAX_COLUMNS = 10_000
_BATCH_ROWS = 512
_LEADING_COLUMNS = ("type", "time", "host", "run", "trigger", "event", "epoch", "phase", "step", "rank")


class ColumnarTable:
    """Spools the rows to disk, because a column may first appear in the last row."""

    def __init__(self, rows: Iterable[JsonObject]) -> None:
        self._spool = Spool(SpoolFile(), batch_size=1)
        self._observed_types: defaultdict[str, set[type]] = defaultdict(set)
        remaining_rows = iter(rows)
        while self._add_batch(islice(remaining_rows, _BATCH_ROWS)):
            pass
        leading_names = [name for name in _LEADING_COLUMNS if name in self._observed_types]
        self.column_types = {
            name: _infer_column_type(name, self._observed_types[name])
            for name in (*leading_names, *self._observed_types)
        }

    def iterate_batches(self) -> Iterator[list[list[Any]]]:
        """Yield each batch as a list of all columns, in the order of `column_types`."""
        for row_count, batch in self._spool:
            null_column = [None] * row_count
            yield [
                self._convert_column(name, batch[name]) if name in batch else null_column
                for name in self.column_types
            ]

    def _convert_column(self, name: str, column: list[Any]) -> list[Any]:
        column_type = self.column_types[name]
        if self._observed_types[name] <= {column_type}:
            return column
        convert = float if column_type is float else _convert_to_text
        return [None if cell is None else convert(cell) for cell in column]

    def _add_batch(self, rows: Iterable[JsonObject]) -> int:
        """Spool `rows` as one batch, and return their count."""
        batch: Table = defaultdict(list)
        row_count = 0
        for row in rows:
            append_row(batch, row_count, row)
            row_count += 1
            _check_column_count(batch)
        for name in list(batch):
            batch[name] += [None] * (row_count - len(batch[name]))
            if name.endswith("per_core_percent"):
                _expand_list_column(batch, name)
        for name, column in batch.items():
            self._observed_types[name] |= set(map(type, column)) - {type(None)}
            # No numeric column type holds a very large integer exactly, such as a seed.
            if name.startswith(("config.", "evidence.")) and _has_oversized_integer(column):
                self._observed_types[name].add(str)
        _check_column_count(self._observed_types)
        if row_count:
            self._spool.append((row_count, dict(batch)))
        return row_count


def _check_column_count(names: Collection[str]) -> None:
    if len(names) > MAX_COLUMNS:
        raise SysmonError(
            f"The table has more than {MAX_COLUMNS:,} columns. Select fewer records with `--run`, `--epoch` "
            "or `--phase`, or use `--format jsonl`."
        )


def _has_oversized_integer(column: list[Any]) -> bool:
    return any(type(cell) is int and abs(cell) > MAX_INTEGER for cell in column)


def _expand_list_column(batch: Table, name: str) -> None:
    """Replace the column `name`, whose cells are lists, with one column per list index."""
    cells = [cell if type(cell) is list else () for cell in batch.pop(name)]
    for index in range(max(map(len, cells))):
        batch[f"{name}.{index}"] = [cell[index] if index < len(cell) else None for cell in cells]


def _infer_column_type(name: str, observed_types: set[type]) -> type:
    """Prefer the type that `name` implies, so that a field has the same type in every export."""
    if observed_types == {bool}:
        return bool
    if observed_types - {int, float}:
        return str
    field_name = name.rstrip(".0123456789").replace(".", "_")
    unit = None if name.startswith("config.") else get_unit(field_name)
    if float in observed_types or name.startswith("metrics.") or unit not in (None, "bytes"):
        return float
    if observed_types or unit or name in ("epoch", "step", "rank"):
        return int
    return str


def _convert_to_text(cell: object) -> str:
    return cell if type(cell) is str else orjson.dumps(cell).decode()
