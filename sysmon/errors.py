"""Exceptions whose messages are shown to the user, and helpers that format such messages."""

import os
import sys

# The optional dependencies in pyproject.toml that the commands import.
EXTRA_REQUIREMENTS = {
    "report": ["Jinja2>=3.1", "plotly>=6.3"],
    "export": ["crc32c>=2.3", "pyarrow>=16", "PyYAML>=6", "tensorboardX>=2.6"],
    "prometheus": ["prometheus-client>=0.20"],
}


class SysmonError(Exception):
    """An error that the user can fix. The message names the cause."""


class RecordingError(SysmonError):
    """A file cannot be read or written as a recording."""


class InvalidEventError(SysmonError):
    """The daemon rejects a message that it received on its socket."""


def describe_error(error: BaseException) -> str:
    """Return the message of `error`, without the `[Errno 2]` prefix of an OSError."""
    if isinstance(error, OSError) and error.strerror:
        if isinstance(error.filename, str):
            return f"{error.filename}: {error.strerror}"
        return error.strerror
    return str(error) or type(error).__name__


def format_missing_extra(extra: str) -> str:
    """Return a message with the command that installs the packages of `extra` for this interpreter."""
    import shlex

    if extra == "hdf5":
        return (
            f"h5py is not installed in the trainer's environment ({sys.executable}). "
            "Run `pip install h5py` in that environment."
        )
    # Naming the packages, not `sysmon-ml[extra]`, works whether sysmon came from a wheel, a path or a URL.
    command = shlex.join([*_get_install_command(), *EXTRA_REQUIREMENTS[extra]])
    return f"the extra sysmon-ml[{extra}] is not installed. Run: {command}"


def _get_install_command() -> list[str]:
    """Return the command that adds packages to this environment, using the tool that created it."""
    parent_directory, environment_name = os.path.split(sys.prefix)
    has_pipx_metadata = os.path.exists(os.path.join(sys.prefix, "pipx_metadata.json"))
    # `pipx inject` does not know the temporary environments of `pipx run`, which are elsewhere.
    if has_pipx_metadata and os.path.basename(parent_directory) == "venvs":
        return ["pipx", "inject", environment_name]
    if _is_uv_environment():  # It has no pip.
        return ["uv", "pip", "install", "--python", sys.executable]
    return [sys.executable, "-m", "pip", "install"]


def _is_uv_environment() -> bool:
    try:
        with open(os.path.join(sys.prefix, "pyvenv.cfg"), "rb") as config_file:
            return any(line.startswith(b"uv = ") for line in config_file)
    except OSError:
        return False
