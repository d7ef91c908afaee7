"""Conversion of a recording to column-oriented tables."""

import math
import os
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any

from sysmon.protocol.json_values import NON_FINITE_STRINGS, JsonObject
from sysmon.schema.records import get_event_name
from sysmon.store.reader import iterate_records

Table = dict[str, list[Any]]
# The launch's number in the file, the epoch and the step. A plain tuple, because one is built per row.
_SortKey = tuple[int, float, float]

TAG_FIELDS = ("time", "host", "run", "run_id", "launch_id", "step")


def columns(path: str | os.PathLike[str], skip: str | Collection[str] = ()) -> dict[str, Table]:
    """Return one table per record type: a dict of equal-length columns, as `pandas.DataFrame` accepts.

    `skip` names the tables to omit. Nested keys are joined with dots, and a missing value is None. The table
    `activity` has the means of the step metrics. Rows are sorted by run, then by epoch and step; a row
    without an epoch or step sorts with the preceding row of its run.
    """
    skipped_names = {skip} if isinstance(skip, str) else set(skip)
    tables: dict[str, Table] = defaultdict(lambda: defaultdict(list))
    sort_keys_by_table: dict[str, list[_SortKey]] = defaultdict(list)
    last_sort_key_by_run: dict[object, _SortKey] = {}
    launch_count = 0
    for record in iterate_records(path):
        fields: JsonObject = {**record}
        run_id = fields.get("run_id")
        if run_id not in last_sort_key_by_run or get_event_name(record) == "run_start":
            launch_count += 1
            last_sort_key_by_run[run_id] = (launch_count, -math.inf, -math.inf)
        for table_name, row in split_into_rows(fields):
            if run_id:
                last_sort_key_by_run[run_id] = _get_sort_key(row, last_sort_key_by_run[run_id])
            if table_name not in skipped_names:
                sort_keys = sort_keys_by_table[table_name]
                append_row(tables[table_name], len(sort_keys), row)
                sort_keys.append(last_sort_key_by_run[run_id])
    return {name: _sort_table(table, sort_keys_by_table[name]) for name, table in tables.items()}


def split_into_rows(record: JsonObject) -> Iterator[tuple[str, JsonObject]]:
    """Yield `(table_name, row)` for each `activity` entry, then for the rest. This modifies `record`."""
    for activity in record.pop("activity", ()):
        metric_means = {name: metric["mean"] for name, metric in activity["metrics"].items()}
        activity.pop("step_histogram", None)
        tags = {name: record.get(name) for name in TAG_FIELDS}
        yield "activity", tags | activity | {"metrics": metric_means}
    yield record.pop("type"), record


def append_row(table: Table, row_index: int, row: JsonObject, prefix: str = "") -> None:
    """Flatten `row` into `table` at `row_index`. `table` must create a missing column on access."""
    for key, value in row.items():
        value_type = type(value)
        if value_type is dict:
            append_row(table, row_index, value, f"{prefix}{key}.")
        elif value_type is list and (not value or type(value[0]) is dict):
            entries_by_index = {str(index): entry for index, entry in enumerate(value)}
            append_row(table, row_index, entries_by_index, f"{prefix}{key}.")
        else:
            column = table[prefix + key]
            if len(column) != row_index:
                column[row_index:] = [None] * (row_index - len(column))
            # A top-level string, such as a run named "NaN", is not a number.
            if value_type is str and prefix and value in NON_FINITE_STRINGS:
                value = float(value)
            column.append(value)


def _get_sort_key(row: JsonObject, previous_key: _SortKey) -> _SortKey:
    launch_number, previous_epoch, previous_step = previous_key
    epoch = row.get("epoch")
    step = row.get("step")
    return (
        launch_number,
        previous_epoch if epoch is None else epoch,
        previous_step if step is None else step,
    )


def _sort_table(table: Table, sort_keys: list[_SortKey]) -> Table:
    row_count = len(sort_keys)
    sorted_indexes = sorted(range(row_count), key=sort_keys.__getitem__)
    for name, column in table.items():
        column += [None] * (row_count - len(column))
        table[name] = list(map(column.__getitem__, sorted_indexes))
    return dict(table)
