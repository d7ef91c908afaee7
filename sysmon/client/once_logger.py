"""Logs each kind of warning once, and identifies exceptions that must propagate to the trainer."""

import os
import sys
from collections import Counter

# Bounds the output if the trainer generates names, as in "metric NAME". Other categories are unaffected.
_MAX_WARNINGS_PER_CATEGORY = 32


def is_from_signal_handler(error: BaseException) -> bool:
    """Return whether a signal handler raised `error`.

    Such an exception belongs to the trainer even if it is raised inside a sysmon call, so it must propagate.
    """
    import signal
    from traceback import walk_tb

    handler_codes = set()
    for signal_number in signal.valid_signals():
        handler = signal.getsignal(signal_number)
        function = getattr(handler, "func", handler)  # Unwraps a `functools.partial`.
        handler_codes.add(getattr(function, "__code__", None))
        handler_codes.add(getattr(type(function).__call__, "__code__", None))  # For a callable object.
    return any(frame.f_code in handler_codes for frame, _ in walk_tb(error.__traceback__))


class OnceLogger:
    def __init__(self) -> None:
        self._logged_kinds: set[str] = set()
        self._category_counts: Counter[str] = Counter()

    def warn_once(self, kind: str, message: str) -> None:
        """Log `message` unless `kind` was logged before. The first word of `kind` is its category.

        With debug logging, the traceback of the exception that is being handled follows.
        """
        if kind in self._logged_kinds:
            return
        category = kind.partition(" ")[0]
        if self._category_counts[category] < _MAX_WARNINGS_PER_CATEGORY:
            self._category_counts[category] += 1
            self._logged_kinds.add(kind)
            # Not `warnings`: under `-W error` that would raise into the trainer.
            import logging

            # `sysmon -v run` sets the variable. The trainer's own logging configuration stays as it is.
            is_verbose = os.environ.get("SYSMON_LOG_LEVEL", "").upper() == "DEBUG"
            error = sys.exc_info()[1] if is_verbose else None
            logging.getLogger("sysmon").warning("sysmon: %s", message, exc_info=error)

    def suppress_warning(self, kind: str) -> None:
        """Never log warnings of `kind`."""
        self._logged_kinds.add(kind)
