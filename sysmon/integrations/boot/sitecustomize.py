"""Runs at the start of every Python interpreter under `sysmon run`, so it must be valid Python 2.7."""

import os
import sys

# `requires-python` in pyproject.toml.
_MIN_PYTHON_VERSION = (3, 10)

if sys.version_info >= _MIN_PYTHON_VERSION:
    __import__("sysmon_import_hooks").install_hooks()
elif os.environ.get("SYSMON_VERSION_SOCKET"):
    # The launcher prints the warning: once for all workers, and never into output that a script captures.
    import socket
    from contextlib import closing

    _encode_path = getattr(os, "fsencode", lambda path: path)  # In Python 2, paths are bytes.
    _report = repr(sys.version_info[0]) + "." + repr(sys.version_info[1]) + " " + (sys.executable or "python")
    try:
        with closing(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)) as _sender:
            _sender.sendto(
                _encode_path(_report),
                socket.MSG_DONTWAIT,
                "\0" + os.environ["SYSMON_VERSION_SOCKET"],
            )
    except EnvironmentError:  # noqa: UP024 (in Python 2, `socket.error` is not an OSError)
        pass  # The launcher has exited, or is in another network namespace.

# A nested `sysmon run` may have left the directory of another installation on the path too.
sys.path[:] = [
    entry
    for entry in sys.path
    if entry != os.path.dirname(__file__) and not entry.endswith("/sysmon/integrations/boot")
]

# Run the `sitecustomize` that this module shadows, if there is one.
_this_module = sys.modules.pop("sitecustomize")
try:
    __import__("sitecustomize")
except ImportError as error:
    # In Python 2, only the message has the module's name.
    if getattr(error, "name", str(error).rpartition(" ")[2]) != "sitecustomize":
        raise
finally:
    sys.modules.setdefault("sitecustomize", _this_module)
