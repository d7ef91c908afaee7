"""Recognition of the reports and exports that sysmon wrote."""

import os
import re
from typing import BinaryIO

from sysmon.store.file_format import SIGNATURE_BYTES, FileFormat, detect_file_format

PARQUET_METADATA_KEY = b"sysmon.export.version"

_PARQUET_FOOTER_LENGTH_BYTES = 4
_PARQUET_TRAILER_BYTES = 8  # The footer's length, then the magic number.
_EVENT_FILE_NAME_PATTERN = re.compile(r"events\.out\.tfevents\.\d+\.sysmon")
_TEXT_OUTPUT_FORMATS = (
    FileFormat.HTML_REPORT,
    FileFormat.JSON_EXPORT,
    FileFormat.TRACE_EXPORT,
    FileFormat.CSV_EXPORT,
)


def is_sysmon_output(path: str) -> bool:
    """Return whether the regular file at `path` has the signature of a report or an export."""
    if _EVENT_FILE_NAME_PATTERN.fullmatch(os.path.basename(path)):
        return True
    try:
        with open(path, "rb") as file:
            file_format = detect_file_format(file.read(SIGNATURE_BYTES))
            if file_format is FileFormat.PARQUET:
                return PARQUET_METADATA_KEY in _read_parquet_footer(file)
    except OSError:
        return False
    return file_format in _TEXT_OUTPUT_FORMATS


def _read_parquet_footer(file: BinaryIO) -> bytes:
    file.seek(-_PARQUET_TRAILER_BYTES, os.SEEK_END)
    footer_bytes = int.from_bytes(file.read(_PARQUET_FOOTER_LENGTH_BYTES), "little")
    file.seek(-_PARQUET_TRAILER_BYTES - footer_bytes, os.SEEK_END)
    return file.read(footer_bytes)
