"""The command's process, which must behave as it would without the launcher."""

import errno
import os
import re
import resource
import shutil
import signal
from collections.abc import Mapping
from contextlib import suppress
from itertools import pairwise
from typing import NoReturn

from sysmon.collectors.kernel_files import read_text
from sysmon.formatting import escape_unprintable
from sysmon.protocol.json_values import to_json_text

_SCRIPT_SUFFIXES = (".py", ".sh", ".bash", ".ipynb", ".jl", ".r", ".lua")
# The program's and the script's name together must fit the protocol's limit on a name's length.
_MAX_LABEL_WORD_LENGTH = 120
# The exit statuses that a shell uses.
_STATUS_NOT_EXECUTABLE = 126
_STATUS_NOT_FOUND = 127
_STATUS_SIGNAL_OFFSET = 128
# Python or the launcher changes the dispositions of these signals.
_RESTORED_SIGNALS = (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGINT, signal.SIGCHLD)


def get_command_label(argv: list[str]) -> list[str]:
    """Return the names of the program and of its script, if any. Other arguments may be secrets."""
    names = [os.path.basename(argv[0])]
    if script := _find_script(argv):
        names.append(os.path.basename(script))
    return [to_json_text(name)[:_MAX_LABEL_WORD_LENGTH] for name in names]


def _find_script(argv: list[str]) -> str | None:
    """Return the first argument that is a script file, or the module of `python -m`."""
    is_python = os.path.basename(argv[0]).startswith("python")
    for previous, argument in pairwise(argv):
        if is_python and previous == "-m" and argument.replace(".", "_").isidentifier():
            return argument
        if argument.lower().endswith(_SCRIPT_SUFFIXES) and os.path.isfile(argument):
            return argument
        if is_python and (argument == "-c" or not argument.startswith("-")):
            break
    return None


def check_executable(program: str) -> int:
    """Return 0 if `program` can be run. Otherwise print the cause, and return a shell's exit status."""
    if shutil.which(program):
        return 0
    exists = "/" in program and os.path.exists(program)
    # A quoted command line or a variable assignment may contain a secret.
    displayed_name = program if exists else program.replace("=", " ").partition(" ")[0]
    message = f"{displayed_name}: {'not executable' if exists else 'command not found'}"
    if displayed_name.endswith(".py") and os.path.isfile(displayed_name):
        message += f" (try `sysmon run -- python {displayed_name}`)"
    elif displayed_name != program:
        message += " (do not quote the whole command, and set environment variables before `sysmon`)"
    print_warning(message)
    return _STATUS_NOT_EXECUTABLE if exists else _STATUS_NOT_FOUND


def print_warning(message: str) -> None:
    with suppress(OSError):
        os.write(2, f"sysmon: {escape_unprintable(message)}\n".encode())


class ChildProcess:
    """Forks immediately, so that the pid is known, and delays the `exec` until `release_exec`."""

    def __init__(
        self, argv: list[str], environ: Mapping[str, str], signal_mask: set[int], ignored_signals: set[int]
    ) -> None:
        wait_descriptor, self._release_descriptor = os.pipe()
        self.pid = os.fork()
        if self.pid == 0:
            try:
                os.close(self._release_descriptor)
                for number in _RESTORED_SIGNALS:
                    signal.signal(number, signal.SIG_IGN if number in ignored_signals else signal.SIG_DFL)
                signal.pthread_sigmask(signal.SIG_SETMASK, signal_mask)
                os.read(wait_descriptor, 1)
                _exec_command(argv, environ)
            finally:
                os._exit(_STATUS_NOT_EXECUTABLE)
        os.close(wait_descriptor)

    def release_exec(self) -> None:
        os.close(self._release_descriptor)

    def poll_exit_status(self) -> os.waitid_result | None:
        """Return the exit status, or None. The process stays a zombie, so its counters can still be read."""
        return os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)

    def reap_and_get_peak_rss(self) -> int | None:
        """Return the peak RSS in bytes of the process or of any descendant that it reaped, if known."""
        _, _, usage = os.wait4(self.pid, 0)
        # The peak survives `exec`, so a value no higher than the launcher's may date from the fork. The
        # launcher's own `ru_maxrss` is unsuitable for that test: it may be its parent's peak.
        launcher_peak_match = re.search(r"VmHWM:\s*(\d+)", read_text("/proc/self/status") or "")
        if launcher_peak_match and usage.ru_maxrss > int(launcher_peak_match[1]):
            return usage.ru_maxrss * 1024  # Both are in KiB.
        return None


def _exec_command(argv: list[str], environ: Mapping[str, str]) -> None:
    try:
        os.execvpe(argv[0], argv, environ)
    except OSError as error:
        if error.errno == errno.ENOEXEC:  # A script with no #! line.
            os.execve("/bin/sh", ["sh", shutil.which(argv[0]) or argv[0], *argv[1:]], environ)
        print_warning(f"cannot run {argv[0]}: {error.strerror}")
        os._exit(_STATUS_NOT_FOUND if error.errno == errno.ENOENT else _STATUS_NOT_EXECUTABLE)


def propagate_exit_status(exit_status: os.waitid_result) -> NoReturn:
    """Terminate this process with the command's exit code or signal."""
    if exit_status.si_code == os.CLD_EXITED:
        os._exit(exit_status.si_status)
    signal_number = exit_status.si_status
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # This core file would overwrite the command's.
    with suppress(OSError, ValueError):
        signal.signal(signal_number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal_number])
    os.kill(os.getpid(), signal_number)
    os._exit(_STATUS_SIGNAL_OFFSET + signal_number)  # PID 1 of a container cannot kill itself.


def get_signal_name(number: int) -> str:
    with suppress(ValueError):
        return signal.Signals(number).name
    return f"signal {number}"
