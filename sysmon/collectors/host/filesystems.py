"""The free space of each file system. A network mount can hang, so this runs in the background."""

from __future__ import annotations

import os
import re
from functools import partial
from typing import TYPE_CHECKING

from sysmon.collectors.background import CollectTask
from sysmon.collectors.kernel_files import KernelPaths
from sysmon.collectors.mounts import Mount, parse_mountinfo
from sysmon.protocol.json_values import to_json_text

if TYPE_CHECKING:
    from sysmon.schema.record_types.host import FilesystemSection, FilesystemSpace

MAX_FILESYSTEMS = 32  # Bounds the size of a snapshot on a host with many mounts.
_PSEUDO_FILESYSTEM_PATTERN = re.compile(
    "autofs|binfmt_misc|bpf|cgroup2?|configfs|debugfs|devpts|devtmpfs|efivarfs|erofs|fusectl|hugetlbfs"
    "|iso9660|mqueue|nfsd|nsfs|overlay|proc|pstore|ramfs|rootfs|rpc_pipefs|securityfs|selinuxfs|squashfs"
    r"|sysfs|tmpfs|tracefs|fuse\.(gvfsd-fuse|lxcfs|portal|snapfuse)"
)
_SYSTEM_PATH_PATTERN = re.compile(r"/(dev|proc|run|sys|etc|usr|var/(lib|run))(/|$)")
# Jobs write here, so these are recorded regardless of the file system type.
_REQUIRED_MOUNT_POINTS = ("/", "/tmp", "/dev/shm")


def select_storage_mounts(mounts: list[Mount]) -> list[Mount]:
    """Return one mount for each file system that stores data."""
    visible_mounts = {mount.mount_point: mount for mount in mounts}  # A later mount hides an earlier one.
    mounts_by_device: dict[str, Mount] = {}
    for mount in sorted(visible_mounts.values(), key=_get_mount_sort_key):
        if _is_storage_mount(mount):
            mounts_by_device.setdefault(mount.device, mount)
    return list(mounts_by_device.values())[:MAX_FILESYSTEMS]


def _get_mount_sort_key(mount: Mount) -> tuple[bool, int]:
    """Sort the required mount points first, and then shorter paths before longer ones."""
    return mount.mount_point not in _REQUIRED_MOUNT_POINTS, len(mount.mount_point)


def _is_storage_mount(mount: Mount) -> bool:
    if mount.mount_point in _REQUIRED_MOUNT_POINTS:
        return True
    if mount.type == "tmpfs":
        return mount.is_writable and not _SYSTEM_PATH_PATTERN.match(mount.mount_point)
    return not _PSEUDO_FILESYSTEM_PATTERN.fullmatch(mount.type)


def read_filesystem_usage(path: str) -> FilesystemSpace:
    stats = os.statvfs(path)
    return {
        "total_bytes": stats.f_blocks * stats.f_frsize,
        "used_bytes": (stats.f_blocks - stats.f_bfree) * stats.f_frsize,
        "free_bytes": stats.f_bavail * stats.f_frsize,
    }


class FilesystemCollector:
    def __init__(self, kernel_paths: KernelPaths) -> None:
        self._mountinfo_path = f"{kernel_paths.proc}/self/mountinfo"
        self._mountinfo = b""
        self._tasks: dict[str, CollectTask[FilesystemSection]] = {}

    def list_tasks(self) -> dict[str, CollectTask[FilesystemSection]]:
        with open(self._mountinfo_path, "rb") as file:
            mountinfo = file.read()
        if mountinfo != self._mountinfo:
            self._mountinfo = mountinfo
            self._tasks = {
                mount.mount_point: partial(_read_mount_metrics, mount.mount_point)
                for mount in select_storage_mounts(parse_mountinfo(mountinfo))
            }
        return self._tasks


def _read_mount_metrics(mount_point: str) -> FilesystemSection | None:
    usage = read_filesystem_usage(mount_point)
    if not usage["total_bytes"]:
        return None
    return {"mount": to_json_text(mount_point), **usage, "age_seconds": 0.0}
