"""Compression and deletion of rotated files, in a background thread."""

import gzip
import logging
import os
import threading
import time
from contextlib import suppress
from dataclasses import dataclass

from sysmon.errors import describe_error
from sysmon.store.permissions import OWNER_ONLY_MODE, get_file_mode
from sysmon.store.rotated_files import list_rotated_files

logger = logging.getLogger("sysmon")

TEMPORARY_SUFFIX = ".gz.tmp"  # Readers ignore a file with this suffix.
_COMPRESSION_LEVEL = 6  # zlib's default. The gzip module's default of 9 is slower for little gain.
_CHUNK_BYTES = 1 << 16  # Cancellation is checked once per chunk.
_CANCEL_TIMEOUT_SECONDS = 0.2  # Enough to finish one chunk and delete the temporary file.
_WORKER_NICENESS = 19  # The lowest priority, so that compression doesn't compete with training.
_SECONDS_PER_DAY = 86400


@dataclass(frozen=True)
class RotationPolicy:
    """The size at which the active file is rotated, and the retention limits. None means no limit."""

    size_bytes: int
    keep_parts: int | None = None
    keep_days: float | None = None


class Archiver:
    """Compresses and deletes the rotated files of the recording at `path`."""

    def __init__(self, path: str) -> None:
        # A rotated file that the writer still appends to. It is neither compressed nor deleted.
        self.open_rotated_path: str | None = None
        self._path = path
        self._lock = threading.Lock()
        self._requested_policy: RotationPolicy | None = None
        self._thread: threading.Thread | None = None
        self._is_cancelled = False

    def request_archiving(self, policy: RotationPolicy) -> None:
        """Schedule one pass over the rotated files, without waiting for it."""
        with self._lock:
            self._requested_policy = policy
            if self._thread is None:
                self._thread = threading.Thread(target=self._run_worker, name="archiver", daemon=True)
                self._thread.start()

    def close(self, timeout: float) -> None:
        """Wait up to `timeout` seconds for the current pass, then cancel it.

        A file that stays uncompressed is readable, and the next daemon compresses it.
        """
        thread = self._thread
        if thread:
            thread.join(timeout)
            self._is_cancelled = True
            thread.join(_CANCEL_TIMEOUT_SECONDS)

    def _run_worker(self) -> None:
        with suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), _WORKER_NICENESS)
        while True:
            with self._lock:
                policy = self._requested_policy
                self._requested_policy = None
                if policy is None:
                    self._thread = None
                    return
            try:
                self._delete_expired_files(policy)
                self._compress_rotated_files()
            except InterruptedError:
                return
            except OSError as error:
                logger.warning(
                    "Cannot compress or delete the rotated files of %s: %s", self._path, describe_error(error)
                )

    def _delete_expired_files(self, policy: RotationPolicy) -> None:
        for newer_file_count, rotated_file in enumerate(reversed(list_rotated_files(self._path))):
            if rotated_file.path == self.open_rotated_path:
                continue
            age_days = (time.time() - os.stat(rotated_file.path).st_mtime) / _SECONDS_PER_DAY
            exceeds_count = policy.keep_parts is not None and newer_file_count >= policy.keep_parts
            exceeds_age = policy.keep_days is not None and age_days > policy.keep_days
            if exceeds_count or exceeds_age:
                os.unlink(rotated_file.path)

    def _compress_rotated_files(self) -> None:
        for rotated_file in list_rotated_files(self._path):
            if not rotated_file.path.endswith(".gz") and rotated_file.path != self.open_rotated_path:
                self._compress_file(rotated_file.path)

    def _compress_file(self, path: str) -> None:
        """Replace `path` with `PATH.gz`. Raise InterruptedError if `close` cancels the pass."""
        # `path` is deleted only after the copy is synced, so a crash at any point loses no data.
        temporary_path = path + TEMPORARY_SUFFIX
        try:
            with open(path, "rb") as source, open(temporary_path, "wb", opener=_open_owner_only) as target:
                source_status = os.fstat(source.fileno())
                with suppress(OSError):
                    mode = source_status.st_mode & get_file_mode(temporary_path, [source_status])
                    os.fchmod(target.fileno(), mode)
                # Without an empty `filename`, the gzip header would store the temporary name.
                with gzip.GzipFile(
                    filename="", mode="wb", compresslevel=_COMPRESSION_LEVEL, fileobj=target, mtime=0
                ) as compressor:
                    while chunk := source.read(_CHUNK_BYTES):
                        if self._is_cancelled:
                            raise InterruptedError
                        compressor.write(chunk)
                target.flush()
                os.fsync(target.fileno())
            os.utime(temporary_path, (source_status.st_atime, source_status.st_mtime))
            os.rename(temporary_path, path + ".gz")
            os.unlink(path)
        finally:
            with suppress(FileNotFoundError):
                os.unlink(temporary_path)


def _open_owner_only(path: str, flags: int) -> int:
    return os.open(path, flags, OWNER_ONLY_MODE)
