"""Configures the `sysmon` logger in sysmon's own processes. A trainer's logging is never configured."""

import logging
import sys
import time
import traceback
from collections.abc import Mapping

from sysmon.formatting import escape_unprintable

LEVEL_NAMES = ("DEBUG", "INFO", "WARNING", "ERROR")

log = logging.getLogger("sysmon")


class _EscapingFormatter(logging.Formatter):
    """Escapes control characters, so that a user's text can neither control a terminal nor forge a line."""

    def format(self, record: logging.LogRecord) -> str:
        prefix = "sysmon:"
        if record.levelno == logging.DEBUG:
            clock_time = time.strftime("%H:%M:%S", time.localtime(record.created))
            prefix += f" DEBUG {clock_time}.{int(record.msecs):03d}"
        lines = [f"{prefix} {record.getMessage()}"]
        error = _get_reported_exception(record)
        if error is not None:
            lines += _format_traceback(error)
        return "\n".join(map(escape_unprintable, lines))


def configure_logging(environ: Mapping[str, str], default_level: int = logging.WARNING) -> None:
    """Log to stderr at the level in SYSMON_LOG_LEVEL or, if that is unset or empty, at `default_level`.

    An invalid value is reported and ignored, since it must not keep a job from starting. A later call
    replaces the configuration.
    """
    level_name = environ.get("SYSMON_LOG_LEVEL", "")
    is_valid = level_name.upper() in LEVEL_NAMES
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_EscapingFormatter())
    log.handlers = [handler]
    log.setLevel(level_name.upper() if is_valid else default_level)
    if level_name and not is_valid:
        log.warning("Ignoring SYSMON_LOG_LEVEL: expected DEBUG, INFO, WARNING or ERROR, not %r", level_name)


def _get_reported_exception(record: logging.LogRecord) -> BaseException | None:
    """Return the exception whose traceback follows `record`.

    At DEBUG level, that includes the exception that is being handled when a warning is logged, so that no
    `except` block has to pass `exc_info`.
    """
    if record.exc_info:
        return record.exc_info[1]
    if record.levelno >= logging.WARNING and log.isEnabledFor(logging.DEBUG):
        return sys.exc_info()[1]
    return None


def _format_traceback(error: BaseException) -> list[str]:
    """Return the traceback's lines. An exception message stays one line: it may hold a user's text."""
    lines = []
    for entry in traceback.format_exception(error):
        is_stack_frame = entry.startswith(" ")
        lines += entry.splitlines() if is_stack_frame else [entry.strip("\n")]
    return lines
