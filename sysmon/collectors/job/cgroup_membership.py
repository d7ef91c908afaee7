"""Tracks which cgroups contain a job's trainers, and selects the limits that apply to them."""

import os
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from sysmon.collectors.job.cgroup import Cgroup, CgroupNotVisibleError, find_cgroup_directories
from sysmon.collectors.job.tracked_process import TrackedProcess
from sysmon.collectors.kernel_files import KernelFile, KernelPaths
from sysmon.collectors.missing_fields import MissingFields

LimitT = TypeVar("LimitT", int, float)
CgroupChain = list[Cgroup]  # A cgroup and its ancestors, innermost first.


class CgroupMembership:
    """Has one chain per distinct membership. A list of chains is None if a cgroup is not visible."""

    def __init__(self, kernel_paths: KernelPaths, missing_fields: MissingFields) -> None:
        self.cpu_chains: list[CgroupChain] | None = None
        self.memory_chains: list[CgroupChain] | None = None
        self.v2_directory: str | None = None  # Of the innermost non-root v2 cgroup with all the trainers.
        self._kernel_paths = kernel_paths
        self._missing_fields = missing_fields
        self._membership_files: dict[str, KernelFile] = {}  # By the trainer's directory in /proc.
        self._memberships: set[bytes] = set()  # The contents of those files.
        self._cgroups: dict[str, Cgroup] = {}  # By directory.

    def update_cgroups(self, trainers: list[TrackedProcess]) -> bool:
        """Return whether a trainer has changed its cgroup, as it does when a scheduler starts it."""
        directories_by_membership = self._read_memberships(trainers)
        if directories_by_membership.keys() <= self._memberships:
            return False
        # A process that exits during the read appears to move to the root cgroup.
        if not all(trainer.is_running() for trainer in trainers):
            return False
        self._memberships = set(directories_by_membership)
        self.cpu_chains = self._find_chains(directories_by_membership, "cpu", "job.cpu_limit_cores")
        memory_chains = self._find_chains(directories_by_membership, "memory", "job.memory_limit_bytes")
        if memory_chains:
            memory_chains = [list(filter(Cgroup.has_memory_controller, chain)) for chain in memory_chains]
        self.memory_chains = memory_chains
        v2_chains = self._find_chains(directories_by_membership, None, "job.pressure")
        common_cgroups = _find_common_cgroups(v2_chains) if v2_chains else []
        # The root cgroup's metrics are the host's, and only the root has no `cgroup.type`.
        is_below_root = common_cgroups and os.path.exists(f"{common_cgroups[0].directory}/cgroup.type")
        self.v2_directory = common_cgroups[0].directory if is_below_root else None
        return True

    def _read_memberships(self, trainers: list[TrackedProcess]) -> dict[bytes, str]:
        """Map each distinct content of /proc/PID/cgroup to the /proc directory of a trainer that has it."""
        previous_files, self._membership_files = self._membership_files, {}
        directories_by_membership = {}
        for trainer in trainers:
            directory = trainer.proc_directory
            file = previous_files.get(directory) or KernelFile(f"{directory}/cgroup")
            self._membership_files[directory] = file
            with suppress(OSError):
                directories_by_membership[file.read()] = directory
        return directories_by_membership

    def _find_chains(
        self, directories_by_membership: dict[bytes, str], controller: str | None, field: str
    ) -> list[CgroupChain] | None:
        try:
            locations = [
                find_cgroup_directories(self._kernel_paths.proc, process_directory, membership, controller)
                for membership, process_directory in directories_by_membership.items()
            ]
        except CgroupNotVisibleError as error:
            self._missing_fields.add_reason(field, error)
            return None
        return [
            [self._cgroups.setdefault(directory, Cgroup(directory, version)) for directory in directories]
            for directories, version in locations
        ]


def find_effective_limits(
    chains: list[CgroupChain], read_limit: Callable[[Cgroup], LimitT | None]
) -> dict[Cgroup, LimitT]:
    """Return each chain's lowest limit, or one common limit if that doesn't exceed their sum.

    The result is empty if any chain has no limit.
    """
    cgroups = {cgroup for chain in chains for cgroup in chain}
    limits = {cgroup: limit for cgroup in cgroups if (limit := read_limit(cgroup))}
    limited_chains = [[cgroup for cgroup in chain if cgroup in limits] for chain in chains]
    if not limited_chains or not all(limited_chains):
        return {}
    lowest_cgroups = {min(chain, key=limits.__getitem__) for chain in limited_chains}
    # A limit below another selected cgroup is already included in that cgroup's limit.
    lowest_cgroups -= {
        cgroup
        for chain in limited_chains
        for index, cgroup in enumerate(chain)
        if not lowest_cgroups.isdisjoint(chain[index + 1 :])
    }
    if common_cgroups := _find_common_cgroups(limited_chains):
        common_cgroup = min(common_cgroups, key=limits.__getitem__)
        if limits[common_cgroup] <= sum(limits[cgroup] for cgroup in lowest_cgroups):
            return {common_cgroup: limits[common_cgroup]}
    return {cgroup: limits[cgroup] for cgroup in lowest_cgroups}


def _find_common_cgroups(chains: list[CgroupChain]) -> list[Cgroup]:
    """Return the cgroups that are in all `chains`, innermost first."""
    return [cgroup for cgroup in chains[0] if all(cgroup in chain for chain in chains)]
