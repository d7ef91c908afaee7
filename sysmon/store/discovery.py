"""Discovery of recordings in directories, and checks of whether a file is one."""

from __future__ import annotations

import os
import re
import socket
from collections.abc import Iterable
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path

from sysmon.errors import RecordingError
from sysmon.store.codec import is_sysmon_record
from sysmon.store.file_format import SIGNATURE_BYTES, FileFormat, detect_file_format
from sysmon.store.rotated_files import read_first_records

_FILE_NAME_PATTERN = re.compile(r"(?P<recording_name>.*\.jsonl?(\.gz)?)(\.part\d{6,}(\.gz)?)?", re.IGNORECASE)
# Large enough to find a record after a corrupt start, so that such a recording is never overwritten.
_RECORD_SEARCH_BYTES = 1 << 20


def find(folder: str | os.PathLike[str], name: str = "*") -> list[Path]:
    """Return the sorted paths of the recordings at any depth under `folder`, without their rotated files.

    `name` is a shell pattern or a substring that the path relative to `folder` must contain.
    """
    if not os.path.isdir(folder):
        raise RecordingError(f"Cannot search for recordings: {os.fspath(folder)} is not a directory.")
    paths: list[Path] = []
    for directory, _, file_names in os.walk(folder):
        paths += find_recordings_in_directory(directory, file_names)
    return sorted(path for path in paths if fnmatch(str(path.relative_to(folder)), f"*{name}*"))


def find_recordings_in_directory(directory: str, file_names: Iterable[str]) -> set[Path]:
    """Return the paths of the recordings that the files `file_names` in `directory` belong to."""
    recording_paths = set()
    for file_name in file_names:
        match = _FILE_NAME_PATTERN.fullmatch(file_name)
        if match is None:
            continue
        recording_path = Path(directory, match["recording_name"])
        if recording_path not in recording_paths and _starts_with_record(os.path.join(directory, file_name)):
            recording_paths.add(recording_path)
    return recording_paths


def expand_recording_paths(paths: Iterable[str]) -> list[str]:
    """Return `paths` without duplicates, with each directory replaced by the recordings under it."""
    expanded_paths: list[str] = []
    for path in paths:
        if not os.path.isdir(path):
            expanded_paths.append(path)
            continue
        recording_paths = find(path)
        if not recording_paths:
            raise RecordingError(f"No recording found in the directory {path} or its subdirectories.")
        expanded_paths += map(str, recording_paths)
    return list({os.path.realpath(path): path for path in expanded_paths}.values())


def contains_records(path: str) -> bool:
    """Return whether `path` has records, even if its start is corrupt or it was saved as UTF-16."""
    if not os.path.isfile(path):
        return False
    with suppress(OSError), open(path, "rb") as file:
        if detect_file_format(file.read(SIGNATURE_BYTES)) is FileFormat.UTF16_RECORDING:
            return True
    return any(map(is_sysmon_record, read_first_records(path, _RECORD_SEARCH_BYTES)))


def is_being_written(path: str, host: str, *, is_recent: bool) -> bool:
    """Return whether a daemon on `host` holds the lock of `path`, or `is_recent` if that is unknown."""
    if host != socket.gethostname():
        return is_recent
    try:
        inode = os.stat(path).st_ino
        # Testing the lock by acquiring it could make a starting daemon fail.
        locks = Path("/proc/locks").read_text()
    except OSError:
        return is_recent
    return re.search(rf"FLOCK .* WRITE .*:{inode} ", locks) is not None


def _starts_with_record(path: str) -> bool:
    if not os.path.isfile(path):  # Opening a FIFO would block.
        return False
    records = read_first_records(path)
    return bool(records) and is_sysmon_record(records[0])
