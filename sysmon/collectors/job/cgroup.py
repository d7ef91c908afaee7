"""Finds a process's cgroups, and reads cgroup v1 and v2 through one interface."""

import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from sysmon.collectors.kernel_files import KernelFile, parse_keyed_int, read_text
from sysmon.collectors.mounts import Mount, parse_mountinfo

_UNLIMITED_THRESHOLD_BYTES = 2**62  # cgroup v1 reports "no limit" as a number close to 2**63.
_V1_MEMORY_STAT_KEYS = (b"total_rss ", b"total_active_file ", b"total_inactive_file ", b"total_pgfault ")
_V2_MEMORY_STAT_KEYS = (b"anon ", b"active_file ", b"inactive_file ", b"pgfault ")
_V2_CONTROLLER_NAME = ""  # The controller list of the v2 row in /proc/PID/cgroup is empty.


class CgroupMemoryUsage(NamedTuple):
    """The memory usage of a cgroup, including its descendants."""

    usage_bytes: int
    peak_bytes: int  # 0 if the kernel doesn't track it.
    anonymous_bytes: int
    cache_bytes: int
    inactive_cache_bytes: int
    # Mostly dentries and inodes. cgroup v1 reports only an upper bound: all kernel memory.
    reclaimable_slab_bytes: int
    page_faults: int  # A cumulative count.


class CpuThrottling(NamedTuple):
    periods: int = 0
    throttled_periods: int = 0
    throttled_seconds: float = 0.0


class Cgroup:
    """One cgroup directory. Its files stay open, so they remain readable after the trainer has exited."""

    def __init__(self, directory: str, version: int) -> None:
        self.directory = directory
        self.version = version
        self._is_v2 = version == 2
        self._usage_file_name = "memory.current" if self._is_v2 else "memory.usage_in_bytes"
        self._files: dict[str, KernelFile] = {}
        self._has_peak = True
        self._has_kernel_usage = True

    def has_memory_controller(self) -> bool:
        """In cgroup v2, a parent may disable the controller for its children."""
        return os.path.exists(f"{self.directory}/{self._usage_file_name}")

    def read_quota_cores(self) -> float | None:
        names = ["cpu.max"] if self._is_v2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        values = " ".join(read_text(f"{self.directory}/{name}") or "" for name in names).split()
        if len(values) != 2:
            return None
        quota, period = values
        return int(quota) / int(period) if quota.isdigit() else None

    def read_memory_limit(self) -> int | None:
        name = "memory.max" if self._is_v2 else "memory.limit_in_bytes"
        return _parse_limit(read_text(f"{self.directory}/{name}"))

    def read_memory_high(self) -> int | None:
        return _parse_limit(read_text(f"{self.directory}/memory.high")) if self._is_v2 else None

    def read_hierarchical_memory_limit(self) -> int | None:
        """cgroup v1 also reports the limits of ancestors that are not visible in a container."""
        if not self._is_v2:
            with suppress(OSError):
                limit = parse_keyed_int(self._read_file("memory.stat"), b"hierarchical_memory_limit ")
                return _parse_limit(str(limit))
        return self.read_memory_limit()

    def read_memory_usage(self) -> CgroupMemoryUsage:
        stat = self._read_file("memory.stat")
        keys = _V2_MEMORY_STAT_KEYS if self._is_v2 else _V1_MEMORY_STAT_KEYS
        anonymous_bytes, active_bytes, inactive_bytes, page_faults = (
            parse_keyed_int(stat, key) or 0 for key in keys
        )
        if self._is_v2:
            slab_bytes = parse_keyed_int(stat, b"slab_reclaimable ") or 0
        else:
            slab_bytes = self._read_kernel_usage()
        return CgroupMemoryUsage(
            usage_bytes=int(self._read_file(self._usage_file_name)),
            peak_bytes=self._read_peak_bytes(),
            anonymous_bytes=anonymous_bytes,
            cache_bytes=active_bytes + inactive_bytes,
            inactive_cache_bytes=inactive_bytes,
            reclaimable_slab_bytes=slab_bytes,
            page_faults=page_faults,
        )

    def read_oom_kill_count(self) -> int | None:
        name = "memory.events" if self._is_v2 else "memory.oom_control"
        return parse_keyed_int(self._read_file(name), b"oom_kill ")

    def read_cpu_throttling(self) -> CpuThrottling:
        stat = self._read_file("cpu.stat")
        if self._is_v2:
            throttled_seconds = (parse_keyed_int(stat, b"throttled_usec ") or 0) / 1e6
        else:
            throttled_seconds = (parse_keyed_int(stat, b"throttled_time ") or 0) / 1e9
        return CpuThrottling(
            periods=parse_keyed_int(stat, b"nr_periods ") or 0,
            throttled_periods=parse_keyed_int(stat, b"nr_throttled ") or 0,
            throttled_seconds=throttled_seconds,
        )

    def _read_peak_bytes(self) -> int:
        if self._has_peak:
            try:
                return int(self._read_file("memory.peak" if self._is_v2 else "memory.max_usage_in_bytes"))
            except FileNotFoundError:  # Before Linux 5.19.
                self._has_peak = False
        return 0

    def _read_kernel_usage(self) -> int:
        if self._has_kernel_usage:
            try:
                return int(self._read_file("memory.kmem.usage_in_bytes"))
            except FileNotFoundError:  # The kernel was built without kernel memory accounting.
                self._has_kernel_usage = False
        return 0

    def _read_file(self, name: str) -> bytes:
        if name not in self._files:
            self._files[name] = KernelFile(f"{self.directory}/{name}")
        return self._files[name].read()


def _parse_limit(text: str | None) -> int | None:
    if text and text.isdigit() and int(text) < _UNLIMITED_THRESHOLD_BYTES:
        return int(text)
    return None


class CgroupNotVisibleError(Exception):
    """The process is in a cgroup that is not mounted for the daemon, so its limits are unknown."""


def find_cgroup_directories(
    proc_root: str, process_directory: str, membership: bytes, controller: str | None
) -> tuple[list[str], int]:
    """Return the directories of a process's cgroup and its ancestors, innermost first, and their version.

    `process_directory` is the process's directory under `proc_root`, and `membership` is the content of
    its `cgroup` file. A `controller` of None selects the v2 hierarchy.
    """
    rows = [line.split(":", 2) for line in os.fsdecode(membership).splitlines()]
    paths_by_controller = {name: path for _, names, path in rows for name in names.split(",")}
    v1_controller = controller if controller in paths_by_controller else None
    version = 1 if v1_controller else 2
    cgroup_path = paths_by_controller.get(v1_controller or _V2_CONTROLLER_NAME)
    if cgroup_path is None:
        return [], version
    # The daemon's own mounts show the most ancestors. A sidecar container can reach the trainer's cgroup
    # only through the trainer's root directory.
    for viewer, root in ((f"{proc_root}/self", ""), (process_directory, f"{process_directory}/root")):
        with suppress(OSError):
            mounts = parse_mountinfo(Path(f"{viewer}/mountinfo").read_bytes())
            cgroup_mounts = [mount for mount in mounts if _is_cgroup_mount(mount, v1_controller)]
            if directories := _find_mounted_directories(cgroup_mounts, root, cgroup_path):
                return directories, version
    if cgroup_path == "/":
        return [], version
    raise CgroupNotVisibleError(
        f"the job's {controller or 'v2'} cgroup is not mounted where the daemon can read it"
    )


def _is_cgroup_mount(mount: Mount, v1_controller: str | None) -> bool:
    if v1_controller:
        return mount.type == "cgroup" and v1_controller in mount.options
    return mount.type == "cgroup2"


def _find_mounted_directories(mounts: list[Mount], root: str, cgroup_path: str) -> list[str]:
    """Return the directories of `cgroup_path` and its ancestors, in the mount that shows the most."""
    for mount in sorted(mounts, key=lambda mount: len(mount.root)):
        components = _split_relative_path(mount.root, cgroup_path)
        if components is None:
            continue
        directories = [
            "/".join([root + mount.mount_point, *components[:depth]])
            for depth in range(len(components), -1, -1)
        ]
        if os.path.isdir(directories[0]):
            return directories
    return []


def _split_relative_path(root: str, path: str) -> list[str] | None:
    """Return the components of `path` below `root`, or None if it is not below `root`."""
    root_components = list(filter(None, root.split("/")))
    components = list(filter(None, path.split("/")))
    depth = len(root_components)
    if components[:depth] != root_components or ".." in components[depth:]:
        return None
    return components[depth:]
