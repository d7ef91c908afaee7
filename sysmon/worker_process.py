"""Child processes for work that may crash or hang. They exchange JSON lines with their parent."""

import faulthandler
import logging
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress

import orjson

from sysmon.protocol.json_values import JsonObject

log = logging.getLogger("sysmon")

PIPE_READ_BYTES = 1 << 16  # The default capacity of a pipe.
_STDOUT_DESCRIPTOR = 1
_LOG_LEVEL_VARIABLE = "SYSMON_LOG_LEVEL"


def start_module(module: str, environ: Mapping[str, str], stderr: int | None) -> "subprocess.Popen[bytes]":
    """Run a sysmon module in a new session, so that it receives no signals from the terminal."""
    # The child imports from this process's `sys.path`, and not from the user's working directory.
    python_path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    return subprocess.Popen(
        [sys.executable, "-m", module],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=stderr,
        bufsize=0,
        cwd="/",
        env={**environ, "PYTHONPATH": python_path},
        start_new_session=True,
    )


def create_report_function() -> Callable[[Mapping[str, object]], None]:
    """In the child, return a function that sends a message to the parent, or exits if the pipe is closed."""
    pipe = os.fdopen(os.dup(_STDOUT_DESCRIPTOR), "wb")
    os.dup2(os.open(os.devnull, os.O_WRONLY), _STDOUT_DESCRIPTOR)  # Libraries print banners.

    def send_message(message: Mapping[str, object]) -> None:
        try:
            pipe.write(orjson.dumps(message, option=orjson.OPT_APPEND_NEWLINE))
            pipe.flush()
        except BrokenPipeError:
            os._exit(0)

    return send_message


def configure_worker_logging() -> None:
    """In the child, write debug messages and the traceback of a fatal signal to stderr, if requested."""
    if os.environ.get(_LOG_LEVEL_VARIABLE) == "DEBUG":
        log.addHandler(logging.StreamHandler())
        log.setLevel(logging.DEBUG)
        faulthandler.enable()


@contextmanager
def dump_traceback_if_slow(timeout: float) -> Iterator[None]:
    """In the child at level DEBUG, write the traceback to stderr if the block exceeds `timeout` seconds."""
    if not log.isEnabledFor(logging.DEBUG):
        yield
        return
    faulthandler.dump_traceback_later(timeout)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()


class WorkerProcess:
    """The parent's handle to a child process. No method blocks.

    At level DEBUG, the child's stderr is forwarded to the parent's log. It is not inherited, because the
    daemon redirects its own stderr after startup, and a worker may outlive the daemon.
    """

    def __init__(self, module: str, environ: Mapping[str, str]) -> None:
        if log.isEnabledFor(logging.DEBUG):
            self.process = start_module(module, {**environ, _LOG_LEVEL_VARIABLE: "DEBUG"}, subprocess.PIPE)
        else:
            self.process = start_module(module, environ, subprocess.DEVNULL)
        self._name = module.rpartition(".")[2]
        assert self.process.stdin and self.process.stdout
        self._input = self.process.stdin
        self.output = self.process.stdout
        os.set_blocking(self._input.fileno(), False)
        os.set_blocking(self.output.fileno(), False)
        if self.process.stderr:
            os.set_blocking(self.process.stderr.fileno(), False)
        self.is_at_eof = False
        self._partial_line = b""
        self._partial_stderr_line = b""

    def send(self, message: Mapping[str, object]) -> None:
        with suppress(OSError):
            self._input.write(orjson.dumps(message, option=orjson.OPT_APPEND_NEWLINE))

    def receive(self) -> list[JsonObject]:
        """Return the complete messages that have arrived, and update `is_at_eof`."""
        while chunk := self.output.read(PIPE_READ_BYTES):
            self._partial_line += chunk
        self.is_at_eof = chunk is not None  # A read that would block returns None.
        self._forward_stderr()
        *lines, self._partial_line = self._partial_line.split(b"\n")
        return list(map(orjson.loads, lines))

    def close_pipes(self) -> None:
        """Close the pipes, and let the child exit by itself."""
        self._input.close()
        self.output.close()
        if self.process.stderr:
            self._forward_stderr()
            self.process.stderr.close()

    def kill(self) -> None:
        self.close_pipes()
        if self.process.poll() is None:
            with suppress(OSError):
                os.killpg(self.process.pid, signal.SIGKILL)

    def _forward_stderr(self) -> None:
        stderr = self.process.stderr
        if not stderr or stderr.closed:
            return
        while chunk := stderr.read(PIPE_READ_BYTES):
            self._partial_stderr_line += chunk
        *lines, self._partial_stderr_line = self._partial_stderr_line.split(b"\n")
        for line in filter(None, lines):
            log.debug("%s: %s", self._name, line.decode(errors="replace"))
