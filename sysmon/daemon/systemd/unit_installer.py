"""Writes the systemd unit and the sample config for this installation."""

import os
import re
import stat
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from sysmon.errors import SysmonError, describe_error

_UNITS_DIRECTORY = Path(__file__).with_name("units")
_TEMPLATE_INTERPRETER = "/opt/sysmon/bin/python"
_SYSTEM_OUTPUT_SETTING = 'output = "/var/log/sysmon/sysmon.json"'
_INTERPRETER_PATTERN = re.compile(r"^ExecStart=.*? -m sysmon ", re.MULTILINE)


class InstallResult(NamedTuple):
    written_paths: list[Path]
    preserved_paths: list[Path]
    next_steps: list[str]
    warning: str | None = None


def install_system_service(root: Path, *, force: bool = False) -> InstallResult:
    """Write the files under `root`.

    systemd is not reloaded, because a reload can revoke running containers' access to their GPUs.
    """
    files = {
        root / "etc/systemd/system/sysmon.service": _render_unit("sysmon.service"),
        root / "etc/sysusers.d/sysmon.conf": _read_template("sysmon.sysusers"),
    }
    next_steps = [
        "sudo systemd-sysusers",
        "sudo systemctl daemon-reload",
        "sudo systemctl enable --now sysmon",
        "sudo usermod -aG sysmon USER   # for each user who runs jobs; effective at their next login",
    ]
    warning = None
    required_paths = [Path(sys.executable), Path(sys.executable).resolve(), Path(__file__)]
    inaccessible_directory = _find_inaccessible_directory(required_paths)
    if inaccessible_directory:
        warning = (
            f"The service will not start from this installation: its user cannot access "
            f"{inaccessible_directory}. Install sysmon under /opt with the system Python, "
            "or use `sysmon service install --user`."
        )
    config_path = root / "etc/sysmon/sysmon.toml"
    written_paths, preserved_paths = _write_files(
        files, config_path, _read_template("sysmon.toml"), force=force
    )
    return InstallResult(written_paths, preserved_paths, next_steps, warning)


def install_user_service(environ: Mapping[str, str], *, force: bool = False) -> InstallResult:
    config_home = Path(environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    state_home = Path(environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")
    output_path = state_home / "sysmon/sysmon-{host}.json"
    escaped_path = str(output_path).replace("\\", "\\\\").replace('"', '\\"')
    config_text = _read_template("sysmon.toml").replace(_SYSTEM_OUTPUT_SETTING, f'output = "{escaped_path}"')
    files = {config_home / "systemd/user/sysmon.service": _render_unit("sysmon-user.service")}
    next_steps = [
        "systemctl --user daemon-reload",
        "systemctl --user enable --now sysmon",
        "loginctl enable-linger   # to keep it running after you log out",
    ]
    config_path = config_home / "sysmon/sysmon.toml"
    written_paths, preserved_paths = _write_files(files, config_path, config_text, force=force)
    return InstallResult(written_paths, preserved_paths, next_steps)


def _read_template(name: str) -> str:
    return (_UNITS_DIRECTORY / name).read_text(encoding="utf-8")


def _render_unit(name: str) -> str:
    if any(character in "\"'\\" or character < " " for character in sys.executable):
        raise SysmonError(
            f"systemd cannot run {sys.executable!r}: the path contains a quote, backslash or control "
            "character. Install sysmon in a different directory."
        )
    quoted_interpreter = '"' + sys.executable.replace("%", "%%") + '"'  # "%" starts a systemd specifier.
    return _read_template(name).replace(_TEMPLATE_INTERPRETER, quoted_interpreter)


def _write_files(
    files: dict[Path, str], config_path: Path, config_text: str, *, force: bool
) -> tuple[list[Path], list[Path]]:
    """Return the written and the preserved paths. An existing config is the user's, and is preserved."""
    previous_umask = os.umask(0o022)  # The service's user must be able to read the files.
    preserved_paths = []
    try:
        if not force:
            _check_unmodified(files)
        if config_path.exists():
            preserved_paths.append(config_path)
        else:
            files = {**files, config_path: config_text}
        for path, text in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8")
    except OSError as error:
        hint = ""
        if isinstance(error, PermissionError):
            hint = ". Use sudo, or pass `--user` to install a user service."
        raise SysmonError(f"Cannot write {describe_error(error)}{hint}") from error
    finally:
        os.umask(previous_umask)
    return list(files), preserved_paths


def _check_unmodified(files: dict[Path, str]) -> None:
    """Raise SysmonError if an existing file differs from its new text in more than the interpreter path."""
    for path, text in files.items():
        if not path.exists():
            continue
        existing_text = path.read_text(encoding="utf-8", errors="replace")
        if _INTERPRETER_PATTERN.sub("", existing_text) != _INTERPRETER_PATTERN.sub("", text):
            raise SysmonError(
                f"{path} was edited, or belongs to another program or another version of sysmon. "
                "No file was written. Pass `--force` to overwrite it."
            )


def _find_inaccessible_directory(paths: list[Path]) -> Path | None:
    """Return the first ancestor of `paths` that other users cannot enter."""
    for path in paths:
        for directory in path.parents:
            if not directory.stat().st_mode & stat.S_IXOTH:
                return directory
    return None
