"""Distinguishes malformed input from programming errors, for code that processes records from a file."""

from collections.abc import Callable, Iterable
from typing import TypeVar

from sysmon.errors import RecordingError, SysmonError

RecordT = TypeVar("RecordT")
ResultT = TypeVar("ResultT")


class MalformedRecordError(RecordingError):
    """Processing failed, and a record doesn't match its type. The message names the field."""


class RecordGuard:
    """Validates records only after their processing has raised an exception.

    Validating a record costs more than analyzing it. An exception becomes MalformedRecordError if an input
    is invalid, and otherwise propagates unchanged. A consumer may store an invalid value and fail on it
    later, so `read_inputs` returns all the records that it was given, typically by reading the file again.
    """

    def __init__(self, read_inputs: Callable[[], Iterable[object]] = tuple) -> None:
        self._read_inputs = read_inputs
        self._first_violation: str | None = None

    def process_record(self, process: Callable[[RecordT], ResultT], record: RecordT) -> ResultT:
        """Return `process(record)`."""
        try:
            return process(record)
        except Exception as error:
            self.raise_if_malformed(error, [record])
            raise

    def compute_result(self, compute: Callable[[], ResultT]) -> ResultT:
        """Return `compute()`, which uses the state that earlier records have built."""
        try:
            return compute()
        except Exception as error:
            self.raise_if_malformed(error)
            raise

    def raise_if_malformed(self, error: Exception, current_records: Iterable[object] = ()) -> None:
        """Raise MalformedRecordError from `error` if `current_records` or an input has an invalid field."""
        if isinstance(error, OSError | MemoryError | SysmonError):  # No field value causes these.
            return
        # Imported here because creating the record types would add to the start time.
        from sysmon.schema.record_validation import find_first_violation

        violation = (
            find_first_violation(current_records)
            or self._first_violation
            or find_first_violation(self._read_inputs())
        )
        if violation:
            self._first_violation = self._first_violation or violation
            raise MalformedRecordError(violation) from error
