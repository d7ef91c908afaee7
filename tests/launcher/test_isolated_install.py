"""`sysmon run`, installed by `uv tool install`, records trainers whose environments lack sysmon."""

import os
import shutil
import sys
import textwrap
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.integrations.test_attach import DISTRIBUTED_SCRIPT
from tests.support.installation import create_source_repository, install_sysmon
from tests.support.sandbox import ROOT, get_step_table
from tests.support.training_scripts import LIGHTNING_PRELUDE, PLAIN_LOOP_PRELUDE, build_script

SUPPORTED_VERSIONS = ["3.10", "3.11", "3.12", "3.13", "3.14"]
OLD_VERSIONS = ["2.7", "3.6", "3.9"]
DEPENDENCY_MODULES = ("click", "cpuinfo", "orjson", "psutil", "pynvml", "rich", "watchdog")
ENVIRONMENT_PROBE = f"""
import importlib.metadata, importlib.util, sys
print(sys.path, sorted(distribution.name for distribution in importlib.metadata.distributions()))
print([name for name in {DEPENDENCY_MODULES} if importlib.util.find_spec(name)])
"""
SPAWNING_SCRIPT = f"""
import multiprocessing, sys

def report_from_worker(run):
    run.log({{"from_worker": 1}})
    run.close()

if __name__ == "__main__":
    if sys.argv[1:] == ["train"]:
        import sysmon
        with sysmon.Run("isolated") as run:
            for epoch in range(2):
                with run.epoch(epoch), run.phase("train"):
                    for batch in run.batches(range(3)):
                        run.step({{"loss": 0.5}})
            worker = multiprocessing.get_context("spawn").Process(target=report_from_worker, args=(run,))
            worker.start()
            worker.join()
            assert worker.exitcode == 0
    exec({ENVIRONMENT_PROBE!r})
"""
RUN_API_SCRIPT = """
    import sysmon
    with sysmon.Run("isolated") as run, run.epoch(0), run.phase("train"):
        run.step()
"""


class Installation(NamedTuple):
    command: Path
    directory: Path


@pytest.fixture(scope="module")
def installation(module_sandbox):
    module_sandbox.run(
        "uv", "build", "--wheel", "--out-dir", "dist", create_source_repository(module_sandbox)
    )
    [wheel] = module_sandbox.directory.glob("dist/*.whl")
    command, python = install_sysmon(module_sandbox, "uv", wheel)
    return Installation(command, python.parents[1])


@pytest.fixture
def run_isolated(sandbox, installation):
    """A function that writes `code` to train.py and runs `sysmon run OPTIONS -- ARGV`."""

    def run_command(code, *argv, options=(), prefix=(), **spawn_options):
        (sandbox.directory / "train.py").write_text(textwrap.dedent(code))
        return sandbox.run(*prefix, installation.command, "run", *options, "--", *argv, **spawn_options)

    return run_command


@pytest.fixture
def bare_python(sandbox):
    """The interpreter of an empty virtual environment."""
    sandbox.run(sys.executable, "-m", "venv", "--without-pip", "trainer")
    return sandbox.directory / "trainer/bin/python"


@pytest.fixture
def framework_python(bare_python):
    """An interpreter with the test environment's packages, except sysmon and its dependencies."""
    excluded_prefixes = ("sysmon", "__editable__", "nvidia_ml_py", "py_cpuinfo", *DEPENDENCY_MODULES)
    for path in Path(find_spec("torch").origin).parents[1].iterdir():
        if not path.name.startswith(excluded_prefixes):
            (get_site_packages(bare_python) / path.name).symlink_to(path)
    return bare_python


def get_site_packages(python):
    [site_packages] = python.parents[1].glob("lib/python*/site-packages")
    return site_packages


def get_conda_python(version):
    python = Path(sys.prefix, "interpreters", version, "bin/python")
    if not python.exists() and not os.environ.get("CI"):
        pytest.skip("needs `make interpreters`")
    return python


def install_other_version(python):
    """Install a copy of the package that has another version number and prints a line when imported."""
    package = get_site_packages(python) / "sysmon"
    shutil.copytree(ROOT / "sysmon", package, ignore=shutil.ignore_patterns("__pycache__"))
    for path in package.rglob("*.py"):
        path.write_text(path.read_text() + "\nprint('other version:', __name__)\n")
    (package / "__main__.py").write_text("print('other command')\n")
    (metadata := package.with_name("sysmon_ml-0.0.1.dist-info")).mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: sysmon-ml\nVersion: 0.0.1\n")


@pytest.mark.parametrize("manager", ["venv", "uv", "conda"])
@pytest.mark.parametrize("version", SUPPORTED_VERSIONS)
def test_run_api_works_in_bare_trainer_and_spawned_worker(sandbox, run_isolated, version, manager):
    conda_python = get_conda_python(version)
    if manager == "venv":
        sandbox.run(conda_python, "-m", "venv", "--without-pip", "trainer")
        python_command = ["trainer/bin/python"]
    elif manager == "uv":
        sandbox.run("uv", "venv", "--python", conda_python)
        python_command = ["uv", "run", "--no-project", "python"]
    else:
        python_command = [conda_python]
    result = run_isolated(SPAWNING_SCRIPT, *python_command, "train.py", "train")
    assert result.stdout == sandbox.run(*python_command, "train.py").stdout
    assert result.stdout.endswith("\n[]\n")
    [run] = sandbox.summarize_runs()
    assert (run["run"], run["status"]) == ("isolated", "finished")
    assert get_step_table(run) == [(0, "train", 3), (1, "train", 3)]
    assert sandbox.read_records("metrics", run="isolated", metrics={"from_worker": 1})


@pytest.mark.parametrize("version", OLD_VERSIONS)
def test_old_python_records_resources_with_one_warning(sandbox, run_isolated, version):
    (sandbox.directory / "site").mkdir()
    (sandbox.directory / "site/sitecustomize.py").write_text("IS_USER_MODULE = True\n")
    code = """
        import sitecustomize, subprocess, sys
        for rank in range(2):
            assert subprocess.check_output([sys.executable, "-c", ""], stderr=subprocess.STDOUT) == b""
        print(sitecustomize.IS_USER_MODULE and "/boot" not in str(sys.path))
    """
    python = get_conda_python(version)
    result = run_isolated(code, "sh", "-c", f"'{python}' train.py; exit", env={"PYTHONPATH": "site"})
    [warning] = result.stderr.splitlines()
    assert warning.startswith(f"sysmon: {python} is Python {version}, so only its resource usage is recorded")
    assert result.stdout == "True\n"
    [run] = sandbox.summarize_runs()
    assert (run["status"], run["cpu_seconds"] > 0) == ("finished", True)


def test_old_python_warning_precedes_exit_and_newer_child_is_instrumented(sandbox, installation):
    (sandbox.directory / "train.py").write_text(
        PLAIN_LOOP_PRELUDE + "for batch in train: step(batch)",
    )
    code = f"import subprocess; input(); subprocess.check_call([{sys.executable!r}, 'train.py'])"
    launcher = sandbox.spawn(installation.command, "run", "--", get_conda_python("3.9"), "-c", code)
    assert "is Python 3.9" in launcher.stderr.readline()
    launcher.communicate("\n")
    assert [run["steps"] for run in sandbox.summarize_runs()] == [10]


def test_old_python_is_silent_without_instrumentation(run_isolated):
    assert run_isolated("", get_conda_python("2.7"), "train.py", options=["--no-attach"]).stderr == ""


@pytest.mark.parametrize("has_callback", [False, True], ids=["unmodified", "callback"])
def test_lightning_uses_only_the_launchers_version(sandbox, run_isolated, framework_python, has_callback):
    install_other_version(framework_python)
    code = f"""
        callbacks = []
        if {has_callback}:
            from sysmon.integrations.lightning import SysmonCallback
            callbacks = [SysmonCallback()]
        trainer(max_epochs=2, callbacks=callbacks).fit(Model(), train, val)
    """
    script = build_script(LIGHTNING_PRELUDE, code) + ENVIRONMENT_PROBE
    stdout = run_isolated(script, framework_python, "train.py").stdout
    assert "other version" not in stdout
    assert stdout.endswith("\n[]\n")
    [run] = sandbox.summarize_runs()
    phases = [("train", 10), ("validate", 3), ("checkpoint", 0)]
    assert get_step_table(run) == [(epoch, *phase) for epoch in range(2) for phase in phases]
    assert run["epochs"][1]["phases"][1]["metrics"] == {"val_score": 11}


@pytest.mark.parametrize(
    "arguments",
    [
        "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2 train.py",
        "train.py spawn",
    ],
    ids=["torchrun", "spawn"],
)
def test_two_ranks_without_sysmon_form_one_run(sandbox, run_isolated, framework_python, arguments):
    run_isolated(build_script(PLAIN_LOOP_PRELUDE, DISTRIBUTED_SCRIPT), framework_python, *arguments.split())
    [run] = sandbox.summarize_runs()
    assert (get_step_table(run), run["samples"]) == ([(0, "train", 5), (1, "train", 5)], 76)


def test_other_version_serves_only_its_own_command(sandbox, run_isolated, bare_python):
    install_other_version(bare_python)
    assert run_isolated(RUN_API_SCRIPT, bare_python, "train.py").stdout == ""
    assert [get_step_table(run) for run in sandbox.summarize_runs()] == [[(0, "train", 1)]]
    assert run_isolated("", bare_python, "-m", "sysmon").stdout == "other version: sysmon\nother command\n"


@pytest.mark.parametrize("path", ["sysmon.py", "sysmon/__init__.py", "sysmon/tools.py"])
def test_scripts_own_sysmon_module_takes_precedence(sandbox, run_isolated, bare_python, path):
    (sandbox.directory / path).parent.mkdir(exist_ok=True)
    (sandbox.directory / path).write_text("print('user module')\n")
    module_name = "sysmon.tools" if "tools" in path else "sysmon"
    assert run_isolated(f"import {module_name}", bare_python, "train.py").stdout == "user module\n"


@pytest.mark.parametrize(
    "options", [["--no-attach"], ["-o", "/proc/nowhere/x.json"], ["-o", "sysmon/out.json"]], ids=" ".join
)
def test_import_works_with_any_launcher_options(sandbox, run_isolated, bare_python, options):
    (sandbox.directory / "sysmon").mkdir()
    result = run_isolated(RUN_API_SCRIPT + "    print('trained')", bare_python, "train.py", options=options)
    assert result.stdout == "trained\n"


def test_missing_dependency_names_the_trainers_environment(sandbox, run_isolated, bare_python):
    code = """
        import sysmon
        print(sysmon.Run().save_arrays({"weights": [1.0]}))
        sysmon.read("sysmon.json")
    """
    result = run_isolated(code, bare_python, "train.py", status=1)
    assert result.stdout == "False\n"
    assert f"the trainer's environment ({bare_python}). Run `pip install h5py`" in result.stderr
    assert f"sysmon.read requires orjson, which is not installed for {bare_python}" in result.stderr

    sandbox.run("uv", "pip", "install", "--python", bare_python, "orjson")
    code = "from sysmon import columns, find, read\nprint(next(iter(read('sysmon.json')))['type'])"
    assert run_isolated(code, bare_python, "train.py").stdout == sandbox.read_records()[0]["type"] + "\n"


def test_package_is_inspectable_without_dependencies(run_isolated, bare_python):
    code = "import inspect, sysmon\nprint(*dict(inspect.getmembers(sysmon)))"
    assert run_isolated(code, bare_python, "train.py").stdout == "RecordingError Run\n"


def test_module_command_without_dependencies_names_the_sysmon_command(run_isolated, bare_python):
    result = run_isolated("", bare_python, "-m", "sysmon", "emit", "upload", status=1)
    assert f"click is not installed for {bare_python}. Use the `sysmon` command" in result.stderr


@pytest.mark.root
def test_read_only_installation_records_steps(sandbox, run_isolated, installation):
    mount_command = 'mount --bind -o ro "$0" "$0" && ! touch "$0/probe" && exec "$@"'
    prefix = ["unshare", "--mount", "sh", "-c", mount_command, installation.directory]
    run_isolated(RUN_API_SCRIPT, get_conda_python("3.14"), "train.py", prefix=prefix)
    assert [get_step_table(run) for run in sandbox.summarize_runs()] == [[(0, "train", 1)]]


@pytest.mark.parametrize("is_module", [False, True], ids=["script", "module"])
def test_trainers_modules_do_not_shadow_dependencies(sandbox, installation, bare_python, is_module):
    (sandbox.directory / "site").mkdir()
    for name in DEPENDENCY_MODULES:
        for directory in (sandbox.directory, sandbox.directory / "site"):
            (directory / f"{name}.py").write_text("raise SystemExit('trainer module')\n")
    command = [installation.directory / "bin/python", "-m", "sysmon"] if is_module else [installation.command]
    result = sandbox.run(
        *command, "run", "--", bare_python, "-c", "", env={"PYTHONPATH": str(sandbox.directory / "site")}
    )
    assert result.stderr == ""
    assert sandbox.wait_for_record("hardware")["cpu"]["logical_cores"]
    assert sandbox.wait_for_record(trigger="run_end")["end"]["status"] == "finished"
