"""Installs the package outside the checkout, with only its declared dependencies."""

import shutil
import sys

import pytest

from sysmon.errors import EXTRA_REQUIREMENTS
from tests.support.installation import create_source_repository, install_sysmon
from tests.support.sandbox import ROOT

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("installer", "origin"), [("pip", "wheel"), ("pip", "git"), ("pipx", "path"), ("uv", "git")]
)
def test_installed_package_records_reports_and_installs_service(sandbox, installer, origin):
    source_repository = create_source_repository(sandbox)
    if origin == "wheel":
        sandbox.run(sys.executable, "-m", "build", "--outdir", "dist", source_repository)
        [requirement] = sandbox.directory.glob("dist/*.whl")
    elif origin == "git":
        requirement = f"git+file://localhost{source_repository}"
    else:
        requirement = source_repository
    sysmon, python = install_sysmon(sandbox, installer, requirement)
    shutil.rmtree(source_repository)
    shutil.rmtree(sandbox.directory / "dist", ignore_errors=True)

    sandbox.run(sys.executable, "-m", "venv", "--without-pip", "trainer")
    _, script = sandbox.write_script("with sysmon.Run('r') as run, run.epoch(0): run.step({'loss': 0.5})")
    sandbox.run(sysmon, "run", "--", "trainer/bin/python", script)
    assert "loss=0.5" in sandbox.run(sysmon, "tail", "--all", "--no-follow").stdout
    assert sandbox.wait_for_record("hardware")["cpu"]["logical_cores"]

    _, install_command = sandbox.run(sysmon, "report", "-o", "-", status=1).stderr.split("Run: ")
    assert installer in install_command.split()
    sandbox.run_shell(install_command)
    assert "Wall time breakdown" in sandbox.run(sysmon, "report", "-o", "-").stdout
    sandbox.run(sysmon, "service", "install", "--root", "root")
    unit = (sandbox.directory / "root/etc/systemd/system/sysmon.service").read_text()
    assert f'ExecStart="{python}" -m sysmon serve' in unit
    assert "sysmon, version" in sandbox.run(python, "-m", "sysmon", "--version", cwd="/").stdout


def test_install_commands_name_the_requirements_of_pyproject():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert extras.keys() - EXTRA_REQUIREMENTS.keys() == {"all", "hdf5", "lint", "test"}
    assert {name: extras[name] for name in EXTRA_REQUIREMENTS} == EXTRA_REQUIREMENTS
