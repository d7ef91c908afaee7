"""The command line. Each command is a lazily imported module, and errors become exit statuses here."""

import atexit
import gc
import os
import signal
import sys
import warnings
from importlib import import_module

import click

from sysmon.errors import SysmonError, describe_error
from sysmon.formatting import escape_unprintable
from sysmon.schema.records import VERSION

_LOG_LEVEL_VARIABLE = "SYSMON_LOG_LEVEL"
_STDOUT_DESCRIPTOR = 1
_INTERRUPTED_EXIT_STATUS = 128 + signal.SIGINT  # The convention of shells.
_COMMAND_NAMES = [
    "run",
    "top",
    "tail",
    "summary",
    "report",
    "compare",
    "export",
    "import",
    "snapshot",
    "doctor",
    "start",
    "status",
    "stop",
    "serve",
    "service",
    "emit",
    "completion",
]


def discard_stdout() -> None:
    """Redirect stdout to /dev/null after a broken pipe, as with `| head`, so that the last flush succeeds."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), _STDOUT_DESCRIPTOR)


def print_notice(message: str) -> None:
    """Print `message` to stderr, with control characters escaped."""
    click.echo(f"sysmon: {escape_unprintable(message)}", err=True)


def print_error(error: Exception) -> None:
    """Print the error that ends a command. At DEBUG level, its traceback is logged first."""
    if os.environ.get(_LOG_LEVEL_VARIABLE):
        import logging

        logging.getLogger("sysmon").debug("The command failed.", exc_info=error)
    print_notice(describe_error(error))


class _LazyGroup(click.Group):
    """Imports only the module of the invoked command, which keeps the startup short."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return _COMMAND_NAMES

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return import_module(f"sysmon.cli.{cmd_name}").command if cmd_name in _COMMAND_NAMES else None

    def invoke(self, ctx: click.Context) -> object:
        # The interpreter's final collections would take a tenth of a short command's time.
        atexit.register(gc.freeze)
        warnings.formatwarning = lambda message, *_: f"sysmon: {escape_unprintable(message)}\n"
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            discard_stdout()
        except KeyboardInterrupt:
            sys.exit(_INTERRUPTED_EXIT_STATUS)
        except (SysmonError, OSError) as error:
            print_error(error)
            sys.exit(1)
        return None


@click.group("sysmon", cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(VERSION, prog_name="sysmon")
@click.option(
    "-v",
    "--verbose",
    is_flag=True,
    help="Log debug messages and tracebacks, including those of a daemon that the command starts. The same "
    "as SYSMON_LOG_LEVEL=DEBUG; the other levels are INFO, WARNING and ERROR.",
)
def main(verbose: bool) -> None:
    """Record the CPU, GPU, memory and I/O usage of a training job, and diagnose its bottlenecks.

    \b
    Example:
      sysmon run -- python train.py
      sysmon summary
    """
    if verbose:
        os.environ[_LOG_LEVEL_VARIABLE] = "DEBUG"  # The daemon and its workers inherit the variable.
    # Without the variable, `logging` is not imported, which keeps the startup of `sysmon emit` short.
    if os.environ.get(_LOG_LEVEL_VARIABLE):
        from sysmon.log_setup import LEVEL_NAMES, configure_logging

        configure_logging(os.environ)
        # Child processes get the level in one spelling, and don't repeat the warning about an invalid one.
        level_name = os.environ[_LOG_LEVEL_VARIABLE].upper()
        os.environ[_LOG_LEVEL_VARIABLE] = level_name if level_name in LEVEL_NAMES else ""
