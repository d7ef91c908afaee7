"""The usage of the trainers' /dev/shm, through which data loader workers pass their batches."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from sysmon.collectors.host.filesystems import read_filesystem_usage
from sysmon.collectors.job.tracked_process import TrackedProcess
from sysmon.collectors.kernel_files import KernelPaths
from sysmon.collectors.missing_fields import MissingFields
from sysmon.collectors.mounts import parse_mountinfo

if TYPE_CHECKING:
    from sysmon.schema.record_types.host import FilesystemSpace
    from sysmon.schema.record_types.job import JobSection

_SHM_PATH = "/dev/shm"


class ShmCollector:
    def __init__(self, kernel_paths: KernelPaths, missing_fields: MissingFields) -> None:
        self._kernel_paths = kernel_paths
        self._missing_fields = missing_fields
        self._has_daemon_mount_by_directory: dict[str, bool] = {}

    def read(self, trainers: list[TrackedProcess]) -> JobSection:
        """If the ranks have separate mounts, return the one with the highest used fraction."""
        usages = [
            usage for usage in map(self._read_usage_or_none, trainers) if usage and usage["total_bytes"]
        ]
        if not usages:
            return {"shm_used_bytes": None, "shm_total_bytes": None}
        fullest = max(usages, key=lambda usage: usage["used_bytes"] / usage["total_bytes"])
        return {"shm_used_bytes": fullest["used_bytes"], "shm_total_bytes": fullest["total_bytes"]}

    def _read_usage_or_none(self, trainer: TrackedProcess) -> FilesystemSpace | None:
        try:
            return self._read_usage(trainer.proc_directory)
        except OSError as error:
            if trainer.is_running():
                self._missing_fields.add_reason("job.shm_used_bytes", error)
            return None

    def _read_usage(self, proc_directory: str) -> FilesystemSpace:
        try:
            return read_filesystem_usage(f"{proc_directory}/root{_SHM_PATH}")
        except PermissionError:
            # The root directory of another user's process is inaccessible, but its mount table is readable.
            if self._has_daemon_mount(proc_directory):
                return read_filesystem_usage(_SHM_PATH)
            raise

    def _has_daemon_mount(self, proc_directory: str) -> bool:
        """Return whether the process has the same /dev/shm as the daemon."""
        if proc_directory not in self._has_daemon_mount_by_directory:
            device = _find_shm_device(proc_directory)
            daemon_device = _find_shm_device(f"{self._kernel_paths.proc}/self")
            self._has_daemon_mount_by_directory[proc_directory] = (
                device is not None and device == daemon_device
            )
        return self._has_daemon_mount_by_directory[proc_directory]


def _find_shm_device(proc_directory: str) -> str | None:
    mounts = parse_mountinfo(Path(f"{proc_directory}/mountinfo").read_bytes())
    # A later mount hides an earlier one.
    return next((mount.device for mount in reversed(mounts) if mount.mount_point == _SHM_PATH), None)
