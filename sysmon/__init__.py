"""A flight recorder for training jobs. `Run` reports a training run; `read` opens a recording."""

import os
import sys
from importlib import import_module

TYPE_CHECKING = False  # Avoids importing `typing` in every command.
if TYPE_CHECKING:
    from sysmon.client.run import Run
    from sysmon.errors import RecordingError
    from sysmon.store.columns import columns
    from sysmon.store.discovery import find
    from sysmon.store.reader import read

__all__ = ["RecordingError", "Run", "columns", "find", "read"]

_MODULE_BY_NAME = {
    "Run": "sysmon.client.run",
    "RecordingError": "sysmon.errors",
    "columns": "sysmon.store.columns",
    "find": "sysmon.store.discovery",
    "read": "sysmon.store.reader",
}


def __getattr__(name: str) -> object:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'sysmon' has no attribute {name!r}")
    try:
        module = import_module(_MODULE_BY_NAME[name])
    except ModuleNotFoundError as error:
        # Under `sysmon run`, a script can import this package without its dependencies.
        raise ModuleNotFoundError(
            f"sysmon.{name} requires {error.name}, which is not installed for {sys.executable}. "
            f"Run `pip install {error.name}` in that environment.",
            name=error.name,
        ) from error
    return getattr(module, name)


def __dir__() -> list[str]:
    """Omit what cannot be imported, because `inspect.getmembers` would raise for it."""
    from importlib.util import find_spec

    return __all__ if find_spec("orjson") else ["RecordingError", "Run"]


def _is_sysmon_command() -> bool:
    """Return whether this process is `sysmon ...` or `python -m sysmon ...`."""
    if sys.argv[:1] == ["-m"]:  # Its value while Python imports the package.
        return sys.orig_argv[-len(sys.argv) :][:1] == ["sysmon"]
    return bool(sys.argv) and os.path.basename(sys.argv[0]) == "sysmon"


def _isolate_import_path() -> None:
    """Keep the trainer's modules from shadowing sysmon's dependencies, here and in child processes.

    PYTHONPATH moves to the end of `sys.path` and is not removed, because it may provide a dependency.
    """
    installation_directory = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    # `python -m` puts the working directory first.
    if sys.argv[0] == "-m" and sys.path[0] != installation_directory and not _has_safe_path():
        del sys.path[0]
    python_path = "" if sys.flags.ignore_environment else os.environ.get("PYTHONPATH", "")
    entries = set(map(os.path.abspath, python_path.split(os.pathsep))) if python_path else set()
    if installation_directory not in entries:
        sys.path.sort(key=lambda entry: entry in entries)


def _has_safe_path() -> bool:
    return bool(sys.flags.isolated or getattr(sys.flags, "safe_path", False))  # Since Python 3.11.


# This must precede the imports of `sysmon.cli`, which is the entry point.
if _is_sysmon_command():
    _isolate_import_path()
