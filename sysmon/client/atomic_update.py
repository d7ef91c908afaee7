"""Updates a large file atomically, at a cost that is independent of its size.

The update is applied to a spare copy, which then replaces the file by a rename. The replaced file gets the
same update and becomes the next spare copy. So the file's path never refers to a partly written file.
"""

import errno
import fcntl
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from sysmon.client.once_logger import is_from_signal_handler

T = TypeVar("T")

# The wait for a lock whose holder writes nothing to the staging directory, and so has probably hung.
_LOCK_TIMEOUT_SECONDS = 30
_LOCK_POLL_SECONDS = 0.02  # `flock` has no timeout, so the lock is polled.
_OWNER_ONLY_MODE = 0o600
# The files in the staging directory.
_LOCK_NAME = "lock"
_WORKING_NAME = "working"
_REPLACED_NAME = "replaced"
_SPARE_PREFIX = "spare-"


def update_file(path: Path, apply_update: Callable[[Path], T]) -> T:
    """Call `apply_update` on each copy of `path`, and return the result of the first call.

    If `path` doesn't exist, `apply_update` must create the file that it is given.
    """
    staging_directory = path.with_name(f"{path.name}.staging")
    staging_directory.mkdir(exist_ok=True)
    lock_path = staging_directory / _LOCK_NAME
    working_path = staging_directory / _WORKING_NAME
    replaced_path = staging_directory / _REPLACED_NAME
    lock_path.touch()
    with _lock_file(lock_path, fcntl.LOCK_EX, staging_directory), ExitStack() as cleanup:
        cleanup.callback(working_path.unlink, missing_ok=True)
        cleanup.callback(replaced_path.unlink, missing_ok=True)
        with ExitStack() as read_lock:
            is_new = not path.exists()
            if not is_new:  # HDF5 holds an exclusive lock while a program has the file open for writing.
                read_lock.enter_context(_lock_file(path, fcntl.LOCK_SH, staging_directory))
            _prepare_working_copy(path, staging_directory)
            result = apply_update(working_path)
            with suppress(OSError):  # The file is new, or its file system has no hard links.
                os.link(path, replaced_path)
            working_path.replace(path)
        spare_path = staging_directory / _get_spare_name(path)
        # `path` is up to date. If preparing the spare copy fails, for example because a reader holds a lock,
        # the next update copies the whole file.
        try:
            if not is_new:
                replaced_path.rename(working_path)
            if apply_update(working_path) == result:
                # The user may restrict the permissions of `path` before the next update.
                working_path.chmod(_OWNER_ONLY_MODE)
                working_path.rename(spare_path)
        except Exception as error:
            if is_from_signal_handler(error):
                raise
        return result


def _get_spare_name(path: Path) -> str:
    """Return a name that differs by user, and changes when any program modifies or replaces `path`."""
    status = path.stat()
    return f"{_SPARE_PREFIX}{os.geteuid()}-{status.st_ino}-{status.st_size}-{status.st_mtime_ns}"


def _prepare_working_copy(path: Path, staging_directory: Path) -> None:
    """Remove outdated and partly written copies, and make the working file a copy of `path`, if it exists."""
    spare_name = _get_spare_name(path) if path.exists() else None
    for entry in staging_directory.iterdir():
        if entry.name.startswith((_WORKING_NAME, _REPLACED_NAME, _SPARE_PREFIX)) and entry.name != spare_name:
            entry.unlink()
    if spare_name is None:
        return
    spare_path = staging_directory / spare_name
    working_path = staging_directory / _WORKING_NAME
    if spare_path.exists():
        spare_path.rename(working_path)
    else:
        working_path.touch(_OWNER_ONLY_MODE)
        shutil.copyfile(path, working_path)
    shutil.copymode(path, working_path)


@contextmanager
def _lock_file(path: Path, operation: int, staging_directory: Path) -> Iterator[None]:
    """Hold a `flock` on `path`, which must be writable. The timeout restarts whenever another rank writes."""
    with path.open("r+b") as file:
        deadline = 0.0
        previous_write_times = None
        while not _try_flock(file.fileno(), operation):
            write_times = _get_write_times(staging_directory)
            if write_times != previous_write_times:
                deadline = time.monotonic() + _LOCK_TIMEOUT_SECONDS
                previous_write_times = write_times
            if time.monotonic() > deadline:
                raise TimeoutError(
                    f"timed out after {_LOCK_TIMEOUT_SECONDS} s waiting for a lock on {path}; "
                    "close the program that is writing to it"
                )
            time.sleep(_LOCK_POLL_SECONDS)
        try:
            yield
        finally:
            _try_flock(file.fileno(), fcntl.LOCK_UN)  # A forked child may have inherited the descriptor.


def _try_flock(descriptor: int, operation: int) -> bool:
    try:
        fcntl.flock(descriptor, operation | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        if error.errno != errno.ENOSYS:  # HDF5 also proceeds on a file system that is mounted without locks.
            raise
    return True


def _get_write_times(staging_directory: Path) -> list[int]:
    write_times = [staging_directory.stat().st_mtime_ns]
    with suppress(FileNotFoundError):
        write_times.append((staging_directory / _WORKING_NAME).stat().st_mtime_ns)
    return write_times
