"""Writing of a recording: headers, rotation, and `gap` records for the records that were lost."""

from __future__ import annotations

import errno
import logging
import math
import os
import threading
import time
from contextlib import suppress
from typing import TYPE_CHECKING

import orjson

from sysmon.errors import RecordingError, describe_error
from sysmon.protocol.json_values import JsonObject, to_json_text
from sysmon.schema.records import FORMAT_VERSION, VERSION, format_timestamp
from sysmon.store.active_file import ActiveFile
from sysmon.store.archiver import TEMPORARY_SUFFIX, Archiver, RotationPolicy
from sysmon.store.codec import get_encoder_options
from sysmon.store.permissions import OWNER_ONLY_MODE
from sysmon.store.rotated_files import get_rotated_path, list_all_rotated_paths, list_rotated_files

if TYPE_CHECKING:
    from sysmon.schema.record_types.records import GapRecord, HardwareRecord, HeaderRecord, Record

logger = logging.getLogger("sysmon")

_ARCHIVE_INTERVAL_SECONDS = 3600  # Enforces `keep_days` when rotations are rare.


class RecordingWriter:
    """Appends records to `path`. Calls may block on the disk, so the daemon uses `BackgroundWriter`."""

    def __init__(self, path: str, host: str, rotation_policy: RotationPolicy) -> None:
        self.path = os.path.realpath(path)
        self.rotation_policy = rotation_policy
        self.header_fields: JsonObject = {}  # Additional fields of each header record.
        # Repeated in each new file, so that a rotated file is self-contained.
        self.hardware_record: HardwareRecord | None = None
        self.write_error: str | None = None
        self._host = host
        self._encoder_options = get_encoder_options(path)
        self._archiver = Archiver(self.path)
        self._archived_policy = rotation_policy
        self._next_archive_time = -math.inf
        self._file: ActiveFile | None = None
        self._predecessors: list[os.stat_result] = []  # The status of the previous active file, if any.
        self._needs_header = True
        self._torn_bytes = 0
        self._file_record_count = 0  # Records that this writer appended to the active file.
        self._total_record_count = 0  # Records that this writer appended to any file.
        self._is_rotation_postponed = False  # The active file is full, and a new one can't be created.
        self._loss_lock = threading.Lock()
        self._lost_count = 0
        self._first_loss_time = 0.0
        try:
            self._open_active_file()
        except OSError as error:
            # A full disk may recover, and `append` retries.
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise RecordingError(f"Cannot record to {describe_error(error)}") from error

    def encode_record(self, record: Record) -> bytes:
        return orjson.dumps(record, option=self._encoder_options)

    def append(self, records: list[bytes]) -> str | None:
        """Write the encoded `records`. On failure, count the unwritten ones as lost and return the cause."""
        written_count = 0
        try:
            while True:
                file = self._prepare_active_file()
                batch = self._select_fitting_records(file, records[written_count:])
                self._write_records(file, batch)
                self._file_record_count += len(batch)
                self._total_record_count += len(batch)
                written_count += len(batch)
                if written_count == len(records):
                    return None
                self._rotate_file(file)
        except (OSError, RecordingError) as error:
            cause = describe_error(error)
            self.add_lost_records(len(records) - written_count, cause)
            return cause

    def add_lost_records(self, count: int, cause: str) -> None:
        """Add `count` lost records to the next `gap` record. Thread-safe."""
        with self._loss_lock:
            is_first_loss = self.write_error is None
            if is_first_loss:
                self._first_loss_time = time.time()
            self._lost_count += count
            self.write_error = cause
        if is_first_loss:
            logger.warning(
                "Cannot write to %s: %s. Recording resumes automatically when a write succeeds.",
                self.path,
                cause,
            )

    def close(self, timeout: float) -> None:
        """Close the active file, and wait up to `timeout` seconds for compression to finish."""
        if self._file:
            self._file.close()
        self._archiver.close(timeout)

    def _select_fitting_records(self, file: ActiveFile, records: list[bytes]) -> list[bytes]:
        """Return the leading `records` that fit in `file`. The first is included whatever its size."""
        if self._is_rotation_postponed:
            return records
        free_bytes = self.rotation_policy.size_bytes - file.size_bytes
        for index, record in enumerate(records):
            if index > 0 and len(record) > free_bytes:
                return records[:index]
            free_bytes -= len(record)
        return records

    def _open_active_file(self, successor: ActiveFile | None = None) -> ActiveFile:
        """Close the active file, and replace it with `successor` or with a newly opened file."""
        self._archiver.open_rotated_path = None
        if self._file:
            self._count_deleted_records(self._file)
            with suppress(OSError):  # The handle is stale if another NFS client deleted the file.
                self._predecessors = [self._file.get_status()]
            self._file.close()
            self._file = None
            self._file_record_count = 0
        self._file = successor or ActiveFile(self.path, self._predecessors)
        self._needs_header = True
        self._is_rotation_postponed = False
        self._torn_bytes += self._file.torn_bytes
        return self._file

    def _prepare_active_file(self) -> ActiveFile:
        """Return the file to append to, after reopening or rotating it if necessary."""
        if self._file and self._archiver.open_rotated_path and not self._file.is_deleted():
            file = self._finish_rotation(self._file)
        else:
            file = self._file if self._file and self._file.is_current() else self._open_active_file()
            if file.size_bytes >= self.rotation_policy.size_bytes:
                file = self._rotate_file(file)
        if self._archived_policy != self.rotation_policy or time.monotonic() > self._next_archive_time:
            self._request_archiving()
        return file

    def _count_deleted_records(self, file: ActiveFile) -> None:
        if not file.is_deleted():
            return
        # logrotate also deletes the file, but only after it has made a copy.
        has_logrotate_files = len(list_all_rotated_paths(self.path)) != len(list_rotated_files(self.path))
        if has_logrotate_files:
            return
        directory_exists = os.path.isdir(os.path.dirname(self.path))
        lost_count = self._file_record_count if directory_exists else self._total_record_count
        self._total_record_count -= lost_count
        if lost_count:
            self.add_lost_records(lost_count, "the file was deleted")

    def _rotate_file(self, file: ActiveFile) -> ActiveFile:
        """Return the new active file or, if the rotation fails, `file`."""
        rotated_files = list_rotated_files(self.path)
        next_number = rotated_files[-1].number + 1 if rotated_files else 1
        rotated_path = get_rotated_path(self.path, next_number)
        probe_path = rotated_path + TEMPORARY_SUFFIX
        try:
            # An exhausted inode quota would allow the rename, but not the creation of the new file.
            os.close(os.open(probe_path, os.O_CREAT | os.O_NOFOLLOW, OWNER_ONLY_MODE))
            os.unlink(probe_path)
            self._archiver.open_rotated_path = rotated_path
            os.rename(self.path, rotated_path)
        except OSError as error:
            self._archiver.open_rotated_path = None
            self._postpone_rotation(error.strerror)
            return file
        return self._finish_rotation(file)

    def _finish_rotation(self, renamed_file: ActiveFile) -> ActiveFile:
        """Return the new active file or, while that can't be created, `renamed_file`."""
        try:
            successor = ActiveFile(self.path, [renamed_file.get_status()])
        except (OSError, RecordingError) as error:
            self._postpone_rotation(describe_error(error))
            return renamed_file
        self._open_active_file(successor)
        self._request_archiving()
        return successor

    def _postpone_rotation(self, reason: str | None) -> None:
        """Exceed `rotation_policy.size_bytes` rather than lose records."""
        if not self._is_rotation_postponed:
            logger.warning("Cannot rotate %s: %s. The file will exceed `--rotate-size`.", self.path, reason)
        self._is_rotation_postponed = True

    def _request_archiving(self) -> None:
        self._archived_policy = self.rotation_policy
        self._next_archive_time = time.monotonic() + _ARCHIVE_INTERVAL_SECONDS
        self._archiver.request_archiving(self.rotation_policy)

    def _write_records(self, file: ActiveFile, records: list[bytes]) -> None:
        """Append any pending header and `gap` records, then `records`, in one all-or-nothing write."""
        with self._loss_lock:
            lost_count = self._lost_count
            first_loss_time = self._first_loss_time
            write_error = self.write_error
        pending_records = []
        if self._needs_header:
            pending_records.append(self._encode_header())
            if self.hardware_record and not file.size_bytes:
                pending_records.append(self.encode_record(self.hardware_record))
        if self._torn_bytes:
            torn_file_name = f"{os.path.basename(self.path)}.torn"
            reason = f"an incomplete record of {self._torn_bytes} bytes was moved to {torn_file_name}"
            pending_records.append(self.encode_record(self._create_gap_record(1, reason)))
        if lost_count:
            gap = self._create_gap_record(lost_count, write_error or "")
            gap["since"] = format_timestamp(first_loss_time)
            pending_records.append(self.encode_record(gap))
        file.append(b"".join(pending_records + records))
        self._needs_header = False
        self._torn_bytes = 0
        if write_error:
            with self._loss_lock:
                self._lost_count -= lost_count
                if not self._lost_count:  # Another thread may have lost more records during the write.
                    self.write_error = None
            logger.warning("Resumed recording to %s. Lost records: %d.", self.path, lost_count)

    def _encode_header(self) -> bytes:
        record: HeaderRecord = {
            "type": "header",
            "time": format_timestamp(time.time()),
            "host": self._host,
            "format": FORMAT_VERSION,
            "version": VERSION,
        }
        return orjson.dumps({**record, **self.header_fields}, option=self._encoder_options)

    def _create_gap_record(self, lost_count: int, reason: str) -> GapRecord:
        return {
            "type": "gap",
            "time": format_timestamp(time.time()),
            "host": self._host,
            "lost": "records",
            "count": lost_count,
            "reason": to_json_text(reason),
        }
