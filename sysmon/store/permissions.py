"""Permissions for files and directories whose content is derived from other files."""

import os
import stat
from collections.abc import Sequence

SourceStatuses = Sequence[os.stat_result]

OWNER_ONLY_MODE = 0o600


def get_file_mode(path: str, sources: SourceStatuses) -> int:
    """Return the widest mode for a new file at `path` that grants no access that one of `sources` denies.

    The owner can always read and write. The parent directory of `path` must exist.
    """
    parent = os.stat(os.path.dirname(path) or ".")
    group_id = parent.st_gid if parent.st_mode & stat.S_ISGID else os.getegid()
    mode = 0o066  # Read and write for the group and for others.
    for source in sources:
        if source.st_gid == group_id:
            mode &= source.st_mode
        else:
            # With a different group, any user may move between the group class and the other class.
            common_bits = source.st_mode & (source.st_mode >> 3) & 0o007
            mode &= common_bits << 3 | common_bits
    return OWNER_ONLY_MODE | mode


def create_directories(path: str, sources: SourceStatuses) -> None:
    """Create the absolute `path` and its missing parents, accessible only to readers of all `sources`."""
    if os.path.isdir(path):
        return
    create_directories(os.path.dirname(path), sources)
    mode = get_file_mode(path, sources)
    search_bits = (mode & 0o444) >> 2  # Each class that can read may also enter the directory.
    os.makedirs(path, mode | search_bits, exist_ok=True)
