"""Determines whether and why Slurm is terminating this job."""

import os
import signal
import subprocess
import time
from collections.abc import Mapping
from contextlib import suppress

from sysmon.client.distributed import get_slurm_job_id
from sysmon.collectors.kernel_files import read_text

_SLURM_TERMINATION_CAUSES = {
    "TIMEOUT": "time_limit",
    "TimeLimit": "time_limit",
    "DEADLINE": "time_limit",
    "PREEMPTED": "preempted",
    "NODE_FAIL": "node_failure",
    "NodeDown": "node_failure",
}
_SQUEUE_FIELDS = ("JobID", "State", "Reason", "PreemptTime", "RestartCnt")
# Slurm sends SIGKILL 30 s after SIGTERM by default, and the cause must be recorded before that.
_QUERY_TIMEOUT_SECONDS = 2.0
# The node's clock may be behind the controller's.
_MAX_SECONDS_BEFORE_TIME_LIMIT = 10
# The controller checks time limits only periodically.
_MAX_SECONDS_AFTER_TIME_LIMIT = 120


def is_from_slurm(signal_info: signal.struct_siginfo, environ: Mapping[str, str]) -> bool:
    """Return whether `slurmstepd` sent the signal."""
    if get_slurm_job_id(environ) is None:
        return False
    if sender_name := read_text(f"/proc/{signal_info.si_pid}/comm"):
        return sender_name == "slurmstepd"
    # The name is unreadable inside a container, and where /proc hides root's processes.
    return signal_info.si_uid == 0


def get_slurm_termination_cause(environ: Mapping[str, str]) -> str | None:
    """Query Slurm's controller for the cause, because the signal is the same for every cause."""
    with suppress(OSError, ValueError, LookupError, subprocess.SubprocessError):
        return _query_cause(environ)
    return "time_limit" if _is_near_time_limit(environ) else None


def _is_near_time_limit(environ: Mapping[str, str]) -> bool:
    # The variable exists since Slurm 23.02. It is not updated if the limit is raised.
    end_time = environ.get("SLURM_JOB_END_TIME", "")
    if not end_time.isdecimal():
        return False
    return -_MAX_SECONDS_BEFORE_TIME_LIMIT < time.time() - float(end_time) < _MAX_SECONDS_AFTER_TIME_LIMIT


def _query_cause(environ: Mapping[str, str]) -> str | None:
    """While a job's processes are alive, `squeue` usually prints COMPLETING in place of its final state."""
    job_id = str(get_slurm_job_id(environ))
    columns = ",".join(f"{name}:|" for name in _SQUEUE_FIELDS)
    lines = _run_query(["squeue", "--states=all", f"--Format={columns}", f"--jobs={job_id}"], environ)
    # The id of a job array selects all of its jobs.
    rows = [line.split("|") for line in lines]
    fields_by_job_id = {row[0]: row[1 : len(_SQUEUE_FIELDS)] for row in rows}
    state, reason, preempt_time, restart_count = fields_by_job_id[job_id]
    if cause := _SLURM_TERMINATION_CAUSES.get(state) or _SLURM_TERMINATION_CAUSES.get(reason):
        return cause
    if preempt_time not in ("N/A", "None", "Unknown"):  # The job is still RUNNING during a grace time.
        return "preempted"
    if state == "RUNNING":  # Only this step is being terminated.
        return None
    if int(restart_count) <= int(environ.get("SLURM_RESTART_COUNT", "0")):
        return "cancelled"
    # Requeuing clears the reason and the node list, so only the nodes' own state shows a failure.
    node_list = environ["SLURM_JOB_NODELIST"]
    node_states = _run_query(["sinfo", f"--nodes={node_list}", "--format=%T"], environ)
    has_failed_node = any(node_state.startswith("down") for node_state in node_states)
    return "node_failure" if has_failed_node else "requeued"


def _run_query(argv: list[str], environ: Mapping[str, str]) -> list[str]:
    """Return the output lines of a Slurm command, unaffected by the user's default filters and formats."""
    output = subprocess.check_output(
        [*argv, "--noheader"],
        env={name: value for name, value in environ.items() if not name.startswith(("SQUEUE_", "SINFO_"))},
        stdin=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        timeout=_QUERY_TIMEOUT_SECONDS,
    )
    return os.fsdecode(output).splitlines()
