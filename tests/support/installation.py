"""Installs a copy of the working tree as a user would, with pip, pipx or uv."""

import shutil
import subprocess
import sys

from tests.support.sandbox import ROOT


def create_source_repository(sandbox):
    """Return a git repository with a copy of the current working tree."""
    file_list = subprocess.check_output(
        ["git", "ls-files", "-zco", "--exclude-standard"], cwd=ROOT, text=True
    )
    repository = sandbox.directory / "source"
    for name in (name for name in file_list.split("\0") if (ROOT / name).is_file()):
        (repository / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, repository / name, follow_symlinks=False)
    commit_command = (
        "git init -q && git add . && git -c user.name=test -c user.email=test@localhost commit -qm all"
    )
    sandbox.run("sh", "-c", commit_command, cwd=repository)
    return repository


def install_sysmon(sandbox, installer, requirement):
    """Install `requirement` inside the sandbox. Return the paths of `sysmon` and of its interpreter."""
    bin_directory = sandbox.directory / "bin"
    if installer == "pip":
        environment = sandbox.directory / "my env"
        bin_directory = environment / "bin"
        sandbox.run(sys.executable, "-m", "venv", environment)
        sandbox.run(bin_directory / "python", "-m", "pip", "install", requirement)
    elif installer == "pipx":
        environment = sandbox.directory / "pipx/venvs/sysmon-ml"
        sandbox.env |= {
            "PIPX_HOME": str(sandbox.directory / "pipx"),
            "PIPX_BIN_DIR": str(bin_directory),
            "PIPX_MAN_DIR": str(sandbox.directory / "man"),
        }
        sandbox.run("pipx", "install", "--python", sys.executable, requirement)
    else:
        environment = sandbox.directory / "uv tools/sysmon-ml"
        sandbox.env |= {"UV_TOOL_DIR": str(environment.parent), "UV_TOOL_BIN_DIR": str(bin_directory)}
        sandbox.run("uv", "tool", "install", "--python", sys.executable, requirement)
    return bin_directory / "sysmon", environment / "bin/python"
