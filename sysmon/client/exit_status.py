"""Infers the process's exit status at the time that a run is closed."""

import sys
from importlib.machinery import SourceFileLoader
from inspect import currentframe

from sysmon.client.exception_info import describe_exception
from sysmon.protocol.json_values import JsonObject

_is_exit_handler_running = False


def set_exiting() -> None:
    global _is_exit_handler_running
    _is_exit_handler_running = True


def get_uncaught_exception() -> BaseException | None:
    """Return the exception that is ending the process. An interactive interpreter survives its exceptions."""
    if hasattr(sys, "ps1"):
        return None
    return sys.exc_info()[1] or getattr(sys, "last_value", None)


def describe_termination(error: BaseException | None) -> JsonObject:
    """Return the fields of `run_end` for a run that is closed with `error`."""
    if error is not None or not _is_exiting():
        return describe_exception(error)
    if uncaught_error := get_uncaught_exception():
        return describe_exception(uncaught_error)
    if _has_script_returned() or _has_process_target_returned():
        return {}
    return {"at_exit": True}


def _is_exiting() -> bool:
    """Return whether the interpreter is running exit handlers.

    This includes other modules' handlers, since `threading` marks the main thread as stopped before them.
    """
    if _is_exit_handler_running:
        return True
    threading = sys.modules.get("threading")
    if not threading:
        return False
    main_thread = threading.main_thread()
    return threading.get_ident() == main_thread.ident and not main_thread.is_alive()


def _has_process_target_returned() -> bool:
    """Return whether `multiprocessing` is finalizing a child process.

    It does so in a `finally` block, where `get_uncaught_exception` finds an exception of the target function.
    """
    frame = currentframe()
    while frame and frame.f_globals.get("__name__") != "multiprocessing.process":
        frame = frame.f_back
    return frame is not None


def _has_script_returned() -> bool:
    """Return whether the main script ran to its end, which gives exit status 0.

    CPython deletes `__main__.__file__` after it has run a script file. `SystemExit` finalizes the
    interpreter before that, and leaves no other trace. `python -m` and `python -c` never qualify.
    """
    namespace = getattr(sys.modules.get("__main__"), "__dict__", {})
    return isinstance(namespace.get("__loader__"), SourceFileLoader) and "__file__" not in namespace
