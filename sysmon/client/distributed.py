"""Detects this process's rank and launch from the environment variables that its launcher set."""

import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from inspect import currentframe
from itertools import pairwise
from typing import NamedTuple

_ID_LENGTH = 12  # Hexadecimal digits of a run id or a digest.
_MAX_JOB_ID_DIGITS = 15  # Keeps the id below the wire's MAX_INTEGER.


class RankInfo(NamedTuple):
    rank: int | None = None
    world_size: int | None = None
    launch_key: str | None = None  # Equal in all ranks of a launch. None if the process is not distributed.


class _LauncherVariables(NamedTuple):
    """Names of a launcher's environment variables."""

    rank: str
    world_size: str
    identity: tuple[str, ...]  # Together, their values distinguish one launch from another.


# torchrun comes first: under srun, its workers all inherit one SLURM_PROCID.
_LAUNCHERS = (
    # TORCHELASTIC_RESTART_COUNT differs between nodes: an agent counts only its own workers' failures.
    _LauncherVariables(
        "RANK", "WORLD_SIZE", ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "SLURM_JOB_ID")
    ),
    _LauncherVariables(
        "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid")
    ),
    _LauncherVariables("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", ("SLURM_JOB_ID", "SLURM_STEP_ID")),
)


# Maps the variable for a job-wide count to the variable for this node's part of it. None marks a node count.
_GLOBAL_TO_LOCAL_COUNT_VARIABLES = {
    "GROUP_WORLD_SIZE": None,
    "PET_NNODES": None,
    "SLURM_JOB_NUM_NODES": None,
    "SLURM_STEP_NUM_NODES": None,
    "WORLD_SIZE": "LOCAL_WORLD_SIZE",
    "OMPI_COMM_WORLD_SIZE": "OMPI_COMM_WORLD_LOCAL_SIZE",
}
# Excludes --num_nodes, which is as likely to be the size of a graph or a layer.
_NODE_COUNT_OPTIONS = ("--nnodes", "--num_machines", "--num-machines", "--trainer.num_nodes")

_run_counts: dict[tuple[str, str], int] = {}  # By launch key and run name.


def detect_rank(environ: Mapping[str, str]) -> RankInfo:
    """Return this process's rank. All fields are None if it is not part of a distributed launch."""
    for launcher in _LAUNCHERS:
        rank = environ.get(launcher.rank, "")
        world_size = environ.get(launcher.world_size, "")
        if _is_distributed(rank, world_size):
            launch_key = repr([world_size, *map(environ.get, launcher.identity)])
            return RankInfo(int(rank), int(world_size), launch_key)
    return _detect_pytorch_rank(environ)


def _is_distributed(rank: str, world_size: str) -> bool:
    return rank.isdecimal() and world_size.isdecimal() and int(world_size) > 1


def _detect_pytorch_rank(environ: Mapping[str, str]) -> RankInfo:
    """Detect the rank under Lightning's launcher or `torch.multiprocessing.spawn`, which don't set RANK."""
    launch_key = repr([environ.get("MASTER_ADDR"), environ.get("MASTER_PORT") or os.getppid()])
    with suppress(AttributeError, KeyError):
        torch_distributed = sys.modules["torch.distributed"]
        if torch_distributed.is_initialized() and torch_distributed.get_world_size() > 1:
            return RankInfo(torch_distributed.get_rank(), torch_distributed.get_world_size(), launch_key)
    local_rank = environ.get("LOCAL_RANK", "")
    world_size = environ.get("WORLD_SIZE", "")
    # The local rank equals the global rank only on the first node.
    if _is_distributed(local_rank, world_size) and environ.get("NODE_RANK", "0") == "0":
        return RankInfo(int(local_rank), int(world_size), launch_key)
    return _detect_spawned_rank()


def _detect_spawned_rank() -> RankInfo:
    """Read the process index from the stack frame of the entry function of `torch.multiprocessing.spawn`."""
    frame = currentframe()
    while frame:
        if frame.f_code.co_name == "_wrap" and frame.f_globals["__name__"] == "torch.multiprocessing.spawn":
            return RankInfo(frame.f_locals.get("i"), None, repr(os.getppid()))
        frame = frame.f_back
    return RankInfo()


def create_run_id(rank_info: RankInfo, run_name: str) -> str:
    """Return a new run id that is equal in all ranks of a launch.

    The ranks need no communication for this, since they create the same runs in the same order.
    """
    if rank_info.launch_key is None:
        return os.urandom(_ID_LENGTH // 2).hex()
    key = (rank_info.launch_key, run_name)
    ordinal = _run_counts.get(key, 0) + 1
    _run_counts[key] = ordinal
    return compute_digest(rank_info.launch_key, run_name, ordinal)


def compute_digest(*values: object) -> str:
    """Return a short hexadecimal hash of the `repr` of `values`."""
    import hashlib

    return hashlib.sha256(ascii(values).encode()).hexdigest()[:_ID_LENGTH]


def get_slurm_job_id(environ: Mapping[str, str]) -> int | None:
    job_id = environ.get("SLURM_JOB_ID", "")
    return int(job_id) if job_id.isdecimal() and len(job_id) <= _MAX_JOB_ID_DIGITS else None


def is_multi_node(environ: Mapping[str, str], argv: Sequence[str] = ()) -> bool:
    """Return whether `environ`, or `argv` of a launcher that hasn't started yet, specifies several nodes."""
    if "NODE_RANK" in environ:
        return True
    arguments = [part for argument in argv for part in argument.split("=", 1)]
    for option, value in pairwise(arguments):
        if option in _NODE_COUNT_OPTIONS and _exceeds_local_count(value, "1"):
            return True
    for global_name, local_name in _GLOBAL_TO_LOCAL_COUNT_VARIABLES.items():
        local_count = environ.get(local_name, "") if local_name else "1"
        if _exceeds_local_count(environ.get(global_name, ""), local_count):
            return True
    return False


def _exceeds_local_count(global_count: str, local_count: str) -> bool:
    max_count = global_count.rpartition(":")[2]  # An elastic job specifies a range, MIN:MAX.
    # `float`, because `int` raises ValueError for a very long digit string.
    return max_count.isdecimal() and local_count.isdecimal() and float(max_count) > float(local_count)
