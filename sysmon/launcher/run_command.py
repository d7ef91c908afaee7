"""`sysmon run`: runs one command and records it. A recording failure never stops the command."""

import ctypes
import os
import signal
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NoReturn

from sysmon.client.distributed import RankInfo, compute_digest, detect_rank, get_slurm_job_id, is_multi_node
from sysmon.client.gpu_environment import read_gpu_environment
from sysmon.collectors.kernel_files import KernelPaths
from sysmon.collectors.process import ProcessTable
from sysmon.launcher.child_process import (
    ChildProcess,
    check_executable,
    get_command_label,
    get_signal_name,
    propagate_exit_status,
)
from sysmon.launcher.cluster_environment import get_slurm_termination_cause, is_from_slurm
from sysmon.launcher.daemon_handle import DaemonHandle
from sysmon.launcher.signal_forwarder import FORWARDED_SIGNALS, SignalForwarder
from sysmon.launcher.version_warning import VersionWarning
from sysmon.tracking.orphans import wait_for_orphans

_PR_SET_CHILD_SUBREAPER = 36
_BOOT_DIRECTORY = os.path.join(os.path.dirname(os.path.dirname(__file__)), "integrations", "boot")
_AWAITED_SIGNALS = FORWARDED_SIGNALS | {signal.SIGCHLD, signal.SIGIO}
# Slurm signals a job's processes one at a time, so the launcher's SIGTERM may follow the command's exit.
_SLURM_SIGTERM_TIMEOUT_SECONDS = 0.05


def run_command(argv: list[str], flags: Mapping[str, str | None], environ: Mapping[str, str]) -> NoReturn:
    """Run `argv` with a daemon configured by `flags`, and exit with the command's exit status."""
    rank_info = detect_rank(environ)
    label = get_command_label(argv)
    if error_status := check_executable(argv[0]):
        if not rank_info.launch_key:
            sys.exit(error_status)
        # The failure must be recorded in the run that this task shares with the others.
        argv = ["/bin/sh", "-c", f"exit {error_status}"]
        label = ["unknown"]

    ignored_signals: set[int] = {
        number for number in (signal.SIGINT, signal.SIGCHLD) if signal.getsignal(number) == signal.SIG_IGN
    }
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    daemon_flags = {**flags, "nodes": "several" if is_multi_node(environ, argv) else None}
    daemon = DaemonHandle(daemon_flags, environ, rank_info.launch_key)
    original_mask = signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED_SIGNALS)
    # The job's orphans are reparented to this process, where the daemon can find them.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)

    version_warning = VersionWarning()
    child_environment = _build_child_environment(environ, daemon, version_warning, rank_info)
    command = ChildProcess(argv, child_environment, set(original_mask), ignored_signals)
    forwarder = SignalForwarder(command.pid)
    daemon.report_command_start(_build_start_event(label, command.pid, rank_info, environ))
    command.release_exec()

    while not (exit_status := command.poll_exit_status()):
        signal_info = signal.sigwaitinfo(_AWAITED_SIGNALS)
        if signal_info.si_signo in FORWARDED_SIGNALS:
            forwarder.forward_signal(signal_info)
            _report_signal(signal_info, daemon, environ)
        else:
            version_warning.print_if_reported()
            daemon.restart_if_disconnected()
            _reap_orphans(command.pid)
    forwarder.close()
    version_warning.print_if_reported()
    _finish_recording(command, exit_status, daemon, environ)
    propagate_exit_status(exit_status)


def _build_child_environment(
    environ: Mapping[str, str], daemon: DaemonHandle, version_warning: VersionWarning, rank_info: RankInfo
) -> dict[str, str]:
    child_environment = {
        **environ,
        "SYSMON_WRAPPED": "1",
        # Without a daemon, an unusable path keeps clients from connecting to an unrelated one.
        "SYSMON_SOCKET": daemon.socket_path or os.devnull,
        "SYSMON_ATTACH": "1" if daemon.is_attach_enabled else "0",
        "SYSMON_VERSION_SOCKET": "",
        # It is set without instrumentation too, so that `import sysmon` works in the script.
        "PYTHONPATH": os.pathsep.join(filter(None, (_BOOT_DIRECTORY, environ.get("PYTHONPATH")))),
    }
    # The tasks of a launch run the same program, so only rank 0 warns.
    if daemon.is_attach_enabled and not rank_info.rank:
        with suppress(OSError):
            child_environment["SYSMON_VERSION_SOCKET"] = version_warning.open_socket()
    return child_environment


def _build_start_event(
    label: list[str], command_pid: int, rank_info: RankInfo, environ: Mapping[str, str]
) -> dict[str, Any]:
    return {
        "event": "run_start",
        "run": label[-1],
        "command": " ".join(label),
        "pid": command_pid,
        "rank": rank_info.rank,
        "tasks": rank_info.world_size,
        "run_id": compute_digest(rank_info.launch_key) if rank_info.launch_key else None,
        "slurm_job_id": get_slurm_job_id(environ),
        "gpus": read_gpu_environment(environ),
    }


def _finish_recording(
    command: ChildProcess, exit_status: os.waitid_result, daemon: DaemonHandle, environ: Mapping[str, str]
) -> None:
    """Have the daemon sample the exited command, then reap it and report its `run_end`."""
    has_failed = exit_status.si_status != 0
    timeout = _SLURM_SIGTERM_TIMEOUT_SECONDS if has_failed and get_slurm_job_id(environ) else 0
    if late_signal := signal.sigtimedwait([signal.SIGTERM], timeout):
        _report_signal(late_signal, daemon, environ)
    daemon.request_job_sample()
    if not has_failed and daemon.pid is not None:
        wait_for_orphans(ProcessTable(KernelPaths()), command.pid, daemon.pid)
    end_event = {"event": "run_end", "largest_process_bytes": command.reap_and_get_peak_rss()}
    if exit_status.si_code == os.CLD_EXITED:
        end_event["exit_code"] = exit_status.si_status
    else:
        end_event["signal"] = get_signal_name(exit_status.si_status)
    daemon.report_command_end(end_event)


def _report_signal(
    signal_info: signal.struct_siginfo, daemon: DaemonHandle, environ: Mapping[str, str]
) -> None:
    """Record a SIGTERM immediately, because a SIGKILL for the whole job may follow."""
    if signal_info.si_signo != signal.SIGTERM:
        return
    is_sent_by_slurm = is_from_slurm(signal_info, environ)
    event = {"event": "signal", "signal": "SIGTERM", "cause": "slurm" if is_sent_by_slurm else None}
    daemon.request_job_sample(event)
    if is_sent_by_slurm and (cause := get_slurm_termination_cause(environ)):
        daemon.request_job_sample(event | {"cause": cause})


def _reap_orphans(command_pid: int) -> None:
    """Reap the exited children, except the command."""
    while child := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
        if child.si_pid == command_pid:
            return
        os.waitpid(child.si_pid, 0)
