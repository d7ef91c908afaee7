"""Real cgroups, created below the test process's cgroup. They use version 1 if the host's controllers do."""

import os
from contextlib import suppress
from pathlib import Path

from sysmon.collectors.job.cgroup import find_cgroup_directories
from tests.support.sandbox import wait_until


class CgroupFactory:
    def __init__(self):
        membership = Path("/proc/self/cgroup").read_bytes()
        locations = {
            name: find_cgroup_directories("/proc", "/proc/self", membership, name)
            for name in ("cpu", "memory")
        }
        self._is_v2 = locations["memory"][1] == 2
        name = f"sysmon-test-{os.urandom(4).hex()}"
        # In version 2, only a cgroup without processes can enable controllers for its children.
        parent_index = -1 if self._is_v2 else 0
        self._root_directories = {
            controller: Path(ancestry[parent_index], name) for controller, (ancestry, _) in locations.items()
        }

    def create_cgroup(self, path="job", *, cores=None, memory=None):
        """Create the cgroup `path`, and return a command prefix that starts a process in it."""
        directories = {controller: root / path for controller, root in self._root_directories.items()}
        for directory in directories.values():
            directory.mkdir(parents=True, exist_ok=True)
        if self._is_v2:
            for parent in reversed(directories["cpu"].parents[: path.count("/") + 2]):
                (parent / "cgroup.subtree_control").write_text("+cpu +memory")
        if cores:
            quota_file = "cpu.max" if self._is_v2 else "cpu.cfs_quota_us"
            (directories["cpu"] / quota_file).write_text(f"{cores * 1e5:.0f}")
        if memory:
            limit_file = "memory.max" if self._is_v2 else "memory.limit_in_bytes"
            swap_file = "memory.swap.max" if self._is_v2 else "memory.swappiness"
            (directories["memory"] / limit_file).write_text(str(memory))
            with suppress(OSError):
                (directories["memory"] / swap_file).write_text("0")
        script = 'echo $$ > "$1/cgroup.procs" && echo $$ > "$2/cgroup.procs" && shift 2 && exec "$@"'
        return ["sh", "-c", script, "-", *map(str, directories.values())]

    def read_memory_usage(self, path="job"):
        usage_file = "memory.current" if self._is_v2 else "memory.usage_in_bytes"
        return int((self._root_directories["memory"] / path / usage_file).read_text())

    def close(self):
        for root in self._root_directories.values():
            for directory, _, _ in os.walk(root, topdown=False):
                wait_until(lambda directory=directory: _try_remove_directory(directory))


def _try_remove_directory(directory):
    with suppress(OSError):
        os.rmdir(directory)
    return not os.path.exists(directory)
