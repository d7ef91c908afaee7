"""Writes a table as Parquet."""

from typing import BinaryIO

import pyarrow
import pyarrow.parquet

from sysmon.schema.records import VERSION
from sysmon.store.signatures import PARQUET_METADATA_KEY
from sysmon.views.export.columnar_table import ColumnarTable

_ARROW_TYPES = {int: pyarrow.int64(), float: pyarrow.float64(), bool: pyarrow.bool_(), str: pyarrow.string()}
_TIMESTAMP_COLUMNS = ("time", "event_time")
_ROW_GROUP_BYTES = 48 << 20  # A row group stays in memory until it is written.


def write_parquet(table: ColumnarTable, file: BinaryIO) -> None:
    input_types = {name: _ARROW_TYPES[column_type] for name, column_type in table.column_types.items()}
    output_types = {
        name: pyarrow.timestamp("ms", "UTC") if name in _TIMESTAMP_COLUMNS else input_type
        for name, input_type in input_types.items()
    }
    schema = pyarrow.schema(output_types, metadata={PARQUET_METADATA_KEY: VERSION})
    with pyarrow.parquet.ParquetWriter(file, schema, compression="zstd") as writer:
        pending_batches = []
        pending_bytes = 0
        for columns in table.iterate_batches():
            arrays = [
                pyarrow.array(column, input_type)
                for column, input_type in zip(columns, input_types.values(), strict=True)
            ]
            batch = pyarrow.record_batch(arrays, list(input_types)).cast(schema)
            pending_batches.append(batch)
            pending_bytes += batch.nbytes
            if pending_bytes >= _ROW_GROUP_BYTES:
                writer.write_table(pyarrow.Table.from_batches(pending_batches))
                pending_batches = []
                pending_bytes = 0
        writer.write_table(pyarrow.Table.from_batches(pending_batches, schema))
