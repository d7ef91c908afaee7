"""Runs a script with and without `sysmon run`, and compares the two executions.

To add a case, add a function `case_NAME(step_count)` to a module scripts/*_cases.py. It must perform
exactly `step_count` optimizer steps in one training, and return a dict of the values to compare. Each case
of a module gets a different `step_count`, which identifies its run in the summary. scripts/runner.py adds
the values that all cases share. A case that needs its own process calls `execute_both`.
"""

import ast
import json
import re
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

SCRIPT_DIRECTORY = Path(__file__).parent / "scripts"
CASE_DELIMITER = re.compile(r"^=== case (\w+)\n", re.MULTILINE)
# The daemon shares the script's stderr. Its findings depend on the machine's load.
FINDING_LINE = re.compile(r"sysmon: [^\n]*: (info|warning|critical): [^\n]*\n")
# The time, and the process ID if present, at the start of a framework's log line.
LOG_PREFIX = re.compile(r"^([IWE]\d{4} [\d:.]+ \d+|\[\d{4}-[\d :,-]+\]) ", re.MULTILINE)
TIMEOUT_SECONDS = 400  # Includes a C++ compilation by inductor on a loaded machine.


@dataclass
class Execution:
    exit_status: int
    stdout: str
    stderr: str
    directory: Path  # The working directory's contents at exit.


@dataclass
class Comparison:
    baseline: Execution
    monitored: Execution
    runs: list

    @property
    def train_step_counts(self):
        return [phase["steps"] for run in self.runs for phase in run["phases"] if phase["phase"] == "train"]


def execute_both(sandbox, *arguments, files=None, environment=None):
    """Run `python ARGUMENTS` under sysmon and then without it, in a directory that holds `files`."""
    environment = {"PYTHONHASHSEED": "0", "TOKENIZERS_PARALLELISM": "false"} | (environment or {})
    # Not `python -m sysmon`, which would import a sysmon.py in the working directory.
    wrapper = [Path(sys.executable).with_name("sysmon"), "run", "--output", sandbox.recording_path, "--"]
    executions = {}
    for name, prefix in (("monitored", wrapper), ("baseline", [])):
        # Both use the same path, because tracebacks and pickles contain it.
        (directory := sandbox.directory / "work").mkdir()
        for file_name, text in (files or {}).items():
            (directory / file_name).write_text(text)
        process = sandbox.spawn(*prefix, sys.executable, *arguments, cwd=directory, env=environment)
        stdout, stderr = process.communicate(timeout=TIMEOUT_SECONDS)
        shutil.move(directory, sandbox.directory / name)
        stdout, stderr = LOG_PREFIX.sub("", stdout), LOG_PREFIX.sub("", FINDING_LINE.sub("", stderr))
        executions[name] = Execution(process.returncode, stdout, stderr, sandbox.directory / name)
    return Comparison(**executions, runs=sandbox.summarize_runs())


def assert_same_output(comparison):
    assert comparison.monitored.stderr == comparison.baseline.stderr
    assert comparison.monitored.stdout == comparison.baseline.stdout
    assert comparison.monitored.exit_status == comparison.baseline.exit_status


def list_case_names(module_name):
    """Parse the module, because importing it would import its framework."""
    tree = ast.parse((SCRIPT_DIRECTORY / f"{module_name}.py").read_text())
    names = [node.name for node in tree.body if isinstance(node, ast.FunctionDef)]
    return [name.removeprefix("case_") for name in names if name.startswith("case_")]


def execute_case_module(sandbox, module_name):
    """Return the results of the module's cases as a JSON value."""
    environment = {
        # The executions share compiled C++, but each must trace and lower its own graphs.
        "TORCHINDUCTOR_CACHE_DIR": str(Path(sandbox.env["XDG_CACHE_HOME"]) / "inductor"),
        "TORCHINDUCTOR_FX_GRAPH_CACHE": "0",
        "TORCHINDUCTOR_AUTOGRAD_CACHE": "0",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
    }
    arguments = (SCRIPT_DIRECTORY / "runner.py", module_name, sandbox.directory / "monitored")
    comparison = execute_both(sandbox, *arguments, environment=environment)
    baseline = comparison.baseline
    assert baseline.exit_status == 0, f"{module_name} fails without sysmon:\n{baseline.stderr}"
    return {
        "baseline": _read_observations(baseline),
        "monitored": _read_observations(comparison.monitored),
        "pickle_errors": json.loads((baseline.directory / "pickle_errors.json").read_text()),
        "train_step_counts": comparison.train_step_counts,
    }


def _read_observations(execution):
    """Return observations by case name. The key "process" has the output outside the cases."""
    paths = execution.directory.glob("*.observations.json")
    observations = {path.name.split(".")[0]: json.loads(path.read_text()) for path in paths}
    observations["process"] = {"exit_status": execution.exit_status}
    for stream in ("stdout", "stderr"):
        parts = ["process", *CASE_DELIMITER.split(getattr(execution, stream))]
        for name, text in zip(parts[::2], parts[1::2], strict=True):
            case = observations.setdefault(name, {})
            case[stream] = case.get(stream, "") + text
    return observations


def list_differences(baseline, monitored, path=""):
    """Yield one message for each leaf at which two JSON values differ."""
    if isinstance(baseline, dict) and isinstance(monitored, dict):
        for key in baseline | monitored:
            values = baseline.get(key, "<absent>"), monitored.get(key, "<absent>")
            yield from list_differences(*values, f"{path}/{key}")
    elif json.dumps(baseline) != json.dumps(monitored):  # As text, so that NaN equals NaN.
        yield f"{path}\n  without sysmon: {baseline!r}\n  with sysmon:    {monitored!r}"


def assert_case_is_transparent(results, case_name):
    """Return the case's observations, which are equal in both executions."""
    baseline, monitored = results["baseline"][case_name], results["monitored"].get(case_name, {})
    assert "exception" not in baseline, f"{case_name} fails without sysmon:\n{baseline['exception']}"
    assert "exception" not in monitored, f"{case_name} fails only with sysmon:\n{monitored['exception']}"
    errors = list(list_differences(baseline, monitored))
    errors += [
        f"{name} doesn't load with sysmon blocked: {error}"
        for name, error in results["pickle_errors"].items()
        if name.startswith(f"{case_name}.")
    ]
    if baseline["step_count"] not in results["train_step_counts"]:
        errors.append(f"no run has {baseline['step_count']} train steps: {results['train_step_counts']}")
    if errors:
        raise AssertionError("\n".join(errors))
    return monitored
