"""Finds the processes that a launcher's command leaves running."""

import os
import time

from sysmon.collectors.process import ProcessId, ProcessTable

# A launch script exits soon after it starts the trainer. An older process without a run is a service,
# such as TensorBoard, that ran alongside the foreground work and may never exit.
MAX_LAUNCH_SECONDS = 60.0
# Helpers such as the resource tracker of `multiprocessing` exit within milliseconds of their parent.
_EXIT_GRACE_SECONDS = 0.5
_POLL_INTERVAL_SECONDS = 0.02


def get_process_age(process: ProcessId) -> float:
    """Return the seconds since `process` started."""
    return time.clock_gettime(time.CLOCK_BOOTTIME) - process.start_ticks / os.sysconf("SC_CLK_TCK")


def find_orphans(
    process_table: ProcessTable, launcher_pid: int, command: ProcessId, daemon_pid: int
) -> list[ProcessId]:
    """Return the live descendants of `command` that were reparented to the launcher, its subreaper."""
    child_pids = process_table.group_pids_by_parent().get(launcher_pid, [])
    children = filter(None, map(process_table.find_process, child_pids))
    return [
        child
        for child in children
        if child.pid != daemon_pid
        and child.start_ticks >= command.start_ticks
        and process_table.is_alive(child)
    ]


def wait_for_orphans(process_table: ProcessTable, command_pid: int, daemon_pid: int) -> None:
    """Wait briefly for the command's orphans to exit, so that no helper counts as a background job."""
    command = process_table.find_process(command_pid)
    deadline = time.monotonic() + _EXIT_GRACE_SECONDS
    while command and time.monotonic() < deadline:
        orphans = find_orphans(process_table, os.getpid(), command, daemon_pid)
        if all(get_process_age(orphan) >= MAX_LAUNCH_SECONDS for orphan in orphans):
            return
        time.sleep(_POLL_INTERVAL_SECONDS)
