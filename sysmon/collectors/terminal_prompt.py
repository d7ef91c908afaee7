"""Detects a process that waits for input at its terminal, without ptrace and without its cooperation."""

import os
import re
import signal
import termios
from contextlib import suppress

from sysmon.collectors.kernel_files import KernelPaths, list_directory, read_text
from sysmon.collectors.process import ProcessTable

_TERMINAL_PATH = re.compile(r"/dev/(pts/\d+|tty[A-Za-z]*\d+|console)$")
_EPOLL_STDIN_ENTRY = re.compile(r"^tfd:\s+0 ", re.MULTILINE)
# Kernel functions in /proc/PID/wchan. A TCP read sleeps in `wait_woken` too. Some kernels report only 0.
_READ_WAIT_CHANNEL = re.compile(r"wait_woken|n_tty_read")
_SELECT_WAIT_CHANNEL = re.compile(r"select|poll_schedule_timeout|^0$")
_DISABLED_CHARACTER = b"\0"


def is_waiting_at_prompt(pid: int, kernel_paths: KernelPaths) -> bool:
    """Return whether `pid` waits for its stdin, which must be a terminal that has it in the foreground."""
    directory = f"{kernel_paths.proc}/{pid}"
    stdin_path = f"{directory}/fd/0"
    with suppress(OSError, termios.error):
        # The link is checked first, because `stat` can block on a network mount.
        if not _TERMINAL_PATH.match(os.readlink(stdin_path)):
            return False
        if not _is_in_foreground(pid, os.stat(stdin_path).st_rdev, kernel_paths):
            return False
        descriptor = os.open(stdin_path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        try:
            return _is_reading_terminal(directory, descriptor)
        finally:
            os.close(descriptor)
    return False


def _is_in_foreground(pid: int, device: int, kernel_paths: KernelPaths) -> bool:
    """The prompt at a background job's terminal is the shell's.

    A launcher may start each rank in a new session, so the nearest ancestor attached to `device` decides.
    """
    for process in ProcessTable(kernel_paths).list_ancestry(pid):
        stat = read_text(f"{kernel_paths.proc}/{process.pid}/stat") or ""
        _, _, after_command_name = stat.rpartition(")")
        if fields := after_command_name.split():
            process_group, _, terminal_device, foreground_group = map(int, fields[2:6])
            if terminal_device == device:
                return process_group == foreground_group
    return False


def _is_reading_terminal(directory: str, descriptor: int) -> bool:
    wait_channel = read_text(f"{directory}/wchan") or "0"
    # `input()` without a line editor, and pdb whose stdout is redirected.
    if _READ_WAIT_CHANNEL.search(wait_channel):
        return _has_blocked_reader(descriptor)
    _, _, _, local_modes, _, _, control_characters = termios.tcgetattr(descriptor)
    if local_modes & termios.ICANON:
        return False
    # readline disables VLNEXT while it reads a line. A key listener in cbreak or raw mode does not.
    if control_characters[termios.VLNEXT] == _DISABLED_CHARACTER:
        has_terminal_output = os.readlink(f"{directory}/fd/1") == os.readlink(f"{directory}/fd/0")
        return has_terminal_output and bool(_SELECT_WAIT_CHANNEL.search(wait_channel))
    return _has_stdin_in_epoll(directory)


def _has_blocked_reader(descriptor: int) -> bool:
    """A zero-length read consumes no input, and fails with EAGAIN while another read holds the read lock."""
    # Reading the daemon's own controlling terminal from the background would otherwise stop the daemon.
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTTIN})
    try:
        os.read(descriptor, 0)
    except BlockingIOError:
        return True
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
    return False


def _has_stdin_in_epoll(directory: str) -> bool:
    """prompt_toolkit, which ipdb and IPython use, registers stdin only while it shows a prompt."""
    for name in list_directory(f"{directory}/fd"):
        with suppress(FileNotFoundError):
            is_epoll = os.readlink(f"{directory}/fd/{name}") == "anon_inode:[eventpoll]"
            if is_epoll and _EPOLL_STDIN_ENTRY.search(read_text(f"{directory}/fdinfo/{name}") or ""):
                return True
    return False
