"""Parses a process's mount table, /proc/PID/mountinfo."""

import os
import re
from typing import NamedTuple


class Mount(NamedTuple):
    device: str  # major:minor
    root: str  # The directory of the file system that is mounted.
    mount_point: str
    is_writable: bool
    type: str
    source: str
    options: list[str]


def parse_mountinfo(data: bytes) -> list[Mount]:
    mounts = []
    for line in os.fsdecode(data).split("\n")[:-1]:
        mount_fields, _, filesystem_fields = line.partition(" - ")
        _, _, device, root, mount_point, mount_options, *_ = mount_fields.split(" ")
        filesystem_type, source, filesystem_options = filesystem_fields.split(" ", 2)
        mounts.append(
            Mount(
                device=device,
                root=_unescape_path(root),
                mount_point=_unescape_path(mount_point),
                is_writable=mount_options.startswith("rw"),
                type=filesystem_type,
                source=source,
                options=filesystem_options.split(","),
            )
        )
    return mounts


def _unescape_path(path: str) -> str:
    """Decode the octal escapes that the kernel writes for whitespace and backslashes."""
    if "\\" not in path:
        return path
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path)
