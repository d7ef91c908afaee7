"""Atomic writing of reports, exports and imports, without data loss and with their sources' permissions."""

import os
import stat
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

from sysmon.errors import SysmonError, describe_error
from sysmon.store.discovery import contains_records
from sysmon.store.permissions import create_directories, get_file_mode
from sysmon.store.rotated_files import list_all_rotated_paths
from sysmon.store.signatures import is_sysmon_output

STDOUT = "-"
_STDOUT_PATHS = (STDOUT, "/dev/stdout")
_TEMPORARY_NAME_RANDOM_BYTES = 6  # Makes a collision between concurrent commands negligible.


class OutputWriter:
    """Writes files derived from the files `source_paths` and their rotated files.

    `force` allows replacing a file that sysmon did not write, or a write-protected one. It never allows
    replacing a source, or a recording for which `is_protected_recording` returns True.
    """

    def __init__(
        self,
        source_paths: Iterable[str],
        *,
        force: bool,
        is_protected_recording: Callable[[str], bool] = contains_records,
    ) -> None:
        self._force = force
        self._is_protected_recording = is_protected_recording
        self._source_statuses: list[os.stat_result] = []
        for path in source_paths:
            for file_path in (path, *list_all_rotated_paths(os.path.realpath(path))):
                with suppress(FileNotFoundError):  # The reader reports a missing source.
                    self._source_statuses.append(os.stat(file_path))

    def check_file(self, path: str) -> None:
        """Raise SysmonError if `path` must not be replaced. Call it early, to fail before a long read."""
        if path in _STDOUT_PATHS or not os.path.exists(path):
            return
        status = os.stat(path)
        if stat.S_ISREG(status.st_mode):
            if self._is_protected_recording(path):
                raise SysmonError(
                    f"{path} is a recording, which is never overwritten. Pass a different path to `--output`."
                )
            if any(os.path.samestat(status, source) for source in self._source_statuses):
                raise SysmonError(f"{path} is an input of this command. Pass a different path to `--output`.")
        if self._force:
            return
        reason = _get_refusal_reason(path, status)
        if reason:
            raise SysmonError(
                f"{path} {reason}. Pass a different path to `--output`, or `--force` to overwrite it."
            )

    def check_directory(self, path: str, *, must_be_empty: bool) -> None:
        """Raise SysmonError if `path` can't be used as an output directory."""
        if os.path.exists(path) and not os.path.isdir(path):
            file_kind = "recording" if contains_records(path) else "file"
            raise SysmonError(
                f"{path} is a {file_kind}, but this format requires a directory. "
                "Pass a directory to `--output`."
            )
        if must_be_empty and not self._force and os.path.isdir(path) and os.listdir(path):
            raise SysmonError(
                f"{path} is not empty. "
                "Pass a new directory to `--output`, or `--force` to overwrite files in it."
            )

    @contextmanager
    def open_file(self, path: str) -> Iterator[BinaryIO]:
        """Yield a file that becomes `path` if the block succeeds. Pipes and devices are written directly."""
        if path in _STDOUT_PATHS:
            yield sys.stdout.buffer
            sys.stdout.buffer.flush()
            return
        if os.path.exists(path) and not os.path.isfile(path):
            self.check_file(path)
            with open(path, "wb") as stream:
                yield stream
            return
        target_path = os.path.realpath(path)
        directory = os.path.dirname(target_path)
        random_id = os.urandom(_TEMPORARY_NAME_RANDOM_BYTES).hex()
        temporary_path = os.path.join(directory, f".sysmon-{random_id}.tmp")
        try:
            create_directories(directory, self._source_statuses)
            replaced_statuses = [os.stat(target_path)] if os.path.exists(target_path) else []
            mode = get_file_mode(target_path, self._source_statuses + replaced_statuses)
            with open(os.open(temporary_path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
                yield file
            self.check_file(path)
            os.replace(temporary_path, target_path)
        except OSError as error:
            raise SysmonError(f"Cannot write {path}: {error.strerror or describe_error(error)}") from error
        finally:
            with suppress(OSError):
                os.unlink(temporary_path)


def _get_refusal_reason(path: str, status: os.stat_result) -> str | None:
    """Return why replacing `path` requires `--force`, or None if it doesn't."""
    if stat.S_ISBLK(status.st_mode):
        return "is a block device"
    if not stat.S_ISREG(status.st_mode):
        return None
    # os.access alone is not enough: it succeeds for root whatever the mode.
    if not status.st_mode & stat.S_IWUSR or not os.access(path, os.W_OK):
        return "is write-protected"
    if status.st_size and not is_sysmon_output(path):
        return "already exists and is not a sysmon report or export"
    return None
