"""Runs a command on a real pseudo-terminal, and renders its output with a terminal emulator."""

import fcntl
import os
import select
import struct
import termios

import pyte

from tests.support.sandbox import wait_until


class Terminal:
    def __init__(self, sandbox, *argv, columns=80, lines=24, env=None):
        self.master, self.slave = os.openpty()
        fcntl.ioctl(self.slave, termios.TIOCSWINSZ, struct.pack("HHHH", lines, columns, 0, 0))
        self.screen = pyte.Screen(columns, lines)
        self.output = b""
        self._stream = pyte.ByteStream(self.screen)
        terminal_env = {
            "TERM": "xterm",
            "LC_ALL": "C.UTF-8",
            "COLUMNS": None,
            "LINES": None,
            "NO_COLOR": None,
        }
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), self.slave)
        self.process = sandbox.spawn(*argv, env=terminal_env | (env or {}), **streams)

    @property
    def text(self):
        while select.select([self.master], [], [], 0)[0]:
            chunk = os.read(self.master, 1 << 16)
            self.output += chunk
            self._stream.feed(chunk)
        return "\n".join(line.rstrip() for line in self.screen.display)

    def wait_for_text(self, *substrings):
        """Wait until the screen contains all of `substrings`, and return its text."""
        try:
            return wait_until(
                lambda: (text := self.text) and all(substring in text for substring in substrings) and text
            )
        except AssertionError:
            raise AssertionError(f"{substrings} did not appear on the screen:\n{self.text}") from None

    def send_keys(self, keys):
        os.write(self.master, keys.encode())

    def wait_for_exit(self):
        def is_finished():
            _ = self.text  # Drain the output, or the command blocks on a full terminal buffer.
            return self.process.poll() is not None

        wait_until(is_finished)
        return self.process.returncode
