"""Detection of a file's format from its first bytes."""

import codecs
import re
from enum import Enum, auto

# Covers a report's title, which contains an escaped run name.
SIGNATURE_BYTES = 1 << 14

_GZIP_MAGIC = b"\x1f\x8b"
_PARQUET_MAGIC = b"PAR1"
_HEADER_PREFIXES = (b'{\n  "type": "header",\n  "time": "', b'{"type":"header","time":"')
_UTF16_HEADER_TYPE = '"type": "header"'.encode("utf-16-le")
_UTF16_SEARCH_BYTES = 256  # `type` is the first key of the first record.


class FileFormat(Enum):
    RECORDING = auto()  # Starts as sysmon writes a header. An edited or damaged recording may not.
    UTF16_RECORDING = auto()
    UTF16_TEXT = auto()
    GZIP = auto()
    PARQUET = auto()
    HTML_REPORT = auto()
    JSON_EXPORT = auto()
    TRACE_EXPORT = auto()
    CSV_EXPORT = auto()
    JSON_ARRAY = auto()  # Any array other than a JSON export.
    UNKNOWN = auto()


# Not compiled here, because reading a recording doesn't need them.
_OUTPUT_PATTERNS = {
    FileFormat.HTML_REPORT: (
        rb'<!doctype html>\n<html lang="en">\n<head>\n(<.*\n)*<title>.* \xc2\xb7 sysmon</title>\n'
    ),
    FileFormat.JSON_EXPORT: rb'\[\n  \{"type":"header","time":"[^"]*","host":',
    FileFormat.TRACE_EXPORT: (
        rb'\{"displayTimeUnit": "ms", "traceEvents": \[\n\{"ph":"M","name":"process_name",'
    ),
    FileFormat.CSV_EXPORT: (
        rb"(type,)?time,host,run,(trigger,)?(event,)?epoch,phase,step,"  # One row per record or rank.
        rb"|run,epoch,phase,run_id,status,"  # One row per epoch and phase.
    ),
}


def detect_file_format(head: bytes) -> FileFormat:
    """Return the format of the file that starts with `head`.

    An empty file counts as a recording, and trailing NUL bytes are ignored: a crash can leave both.
    """
    if _UTF16_HEADER_TYPE in head[:_UTF16_SEARCH_BYTES]:
        return FileFormat.UTF16_RECORDING
    content = head.rstrip(b"\0")
    if any(prefix.startswith(content[: len(prefix)]) for prefix in _HEADER_PREFIXES):
        return FileFormat.RECORDING
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return FileFormat.UTF16_TEXT
    if head.startswith(_GZIP_MAGIC):
        return FileFormat.GZIP
    if head.startswith(_PARQUET_MAGIC):
        return FileFormat.PARQUET
    for file_format, pattern in _OUTPUT_PATTERNS.items():
        if re.match(pattern, head):
            return file_format
    if head.lstrip().startswith(b"["):
        return FileFormat.JSON_ARRAY
    return FileFormat.UNKNOWN


def is_torn_header(head: bytes) -> bool:
    """Return whether `head`, which contains no complete record, is a partially written header."""
    return b"\n}" not in head and detect_file_format(head) is FileFormat.RECORDING
