"""Forwards signals to the command, so that it receives each one exactly once."""

import os
import re
import signal
import subprocess
import time
from contextlib import suppress

from sysmon.collectors.kernel_files import read_text

FORWARDED_SIGNALS = frozenset(
    {
        signal.SIGINT,
        signal.SIGTERM,
        signal.SIGHUP,
        signal.SIGQUIT,
        signal.SIGUSR1,
        signal.SIGUSR2,
        signal.SIGALRM,
    }
)
_SI_KERNEL = 0x80
# Slurm and systemd signal a job's processes one at a time.
_GROUP_DELIVERY_DELAY_SECONDS = 0.02


class SignalForwarder:
    """Must be created while `FORWARDED_SIGNALS` are blocked.

    The command is in the launcher's process group, so Ctrl-C, `kill -- -PGID` and a scheduler reach it
    directly. A signal does not identify its other recipients, so the group also contains a sentinel: an
    idle `cat` with the same signals blocked. If a signal is pending there, the command has received it.
    """

    def __init__(self, command_pid: int) -> None:
        self._command_pid = command_pid
        self._sentinel_process = _start_sentinel_process()
        self._sentinel_signals: set[int] = set()

    def forward_signal(self, signal_info: signal.struct_siginfo) -> None:
        """Send the signal to the command, unless the command has received it directly."""
        number = signal_info.si_signo
        is_from_kernel = signal_info.si_code == _SI_KERNEL
        if not is_from_kernel:
            time.sleep(_GROUP_DELIVERY_DELAY_SECONDS)
        if self._sentinel_process:
            is_group_signal = self._consume_sentinel_signal(self._sentinel_process.pid, number)
        else:
            # The terminal sends these two to the whole foreground process group.
            is_group_signal = is_from_kernel and number in (signal.SIGINT, signal.SIGQUIT)
        with suppress(OSError):
            if not is_group_signal or os.getpgid(self._command_pid) != os.getpgrp():
                os.kill(self._command_pid, number)

    def close(self) -> None:
        if self._sentinel_process:
            with self._sentinel_process:
                self._sentinel_process.kill()

    def _consume_sentinel_signal(self, sentinel_pid: int, number: int) -> bool:
        """Return whether the sentinel has received signal `number`, and clear that state."""
        match = re.search(r"ShdPnd:\s*(\w+)", read_text(f"/proc/{sentinel_pid}/status") or "")
        pending_mask = int(match[1], 16) if match else 0
        for forwarded_signal in FORWARDED_SIGNALS:
            if pending_mask & (1 << (forwarded_signal - 1)):
                self._sentinel_signals.add(forwarded_signal)
        if pending_mask:  # Another process's pending signals cannot be cleared, so the sentinel is replaced.
            new_sentinel = _start_sentinel_process()
            self.close()
            self._sentinel_process = new_sentinel
        if number not in self._sentinel_signals:
            return False
        # `timeout` signals its child and then the group. Without the launcher, those would merge into one.
        signal.sigtimedwait([number], 0)
        self._sentinel_signals.discard(number)
        return True


def _start_sentinel_process() -> "subprocess.Popen[bytes] | None":
    with suppress(OSError):
        return subprocess.Popen(
            ["cat"], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
    return None
