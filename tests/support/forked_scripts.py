"""Runs many scripts under one `sysmon run`, each in a forked process, so that PyTorch is imported once."""

import sys
from types import SimpleNamespace

DRIVER = """
import multiprocessing, os, runpy, sys
import torch, torch._dynamo

def run_script(path):
    for descriptor, suffix in ((1, ".out"), (2, ".err")):
        os.dup2(os.open(path + suffix, os.O_WRONLY | os.O_CREAT), descriptor)
    sys.argv = [path]
    runpy.run_path(path, run_name="__main__")

for path in sys.argv[1:]:
    process = multiprocessing.get_context("fork").Process(target=run_script, args=(path,))
    process.start()
    process.join()
"""


def run_forked_scripts(sandbox, sources):
    """Return each script's `stdout`, `stderr` and summarized `runs`, under its key in `sources`."""
    paths = {key: sandbox.directory / f"script_{index}.py" for index, key in enumerate(sources)}
    for key, path in paths.items():
        path.write_text(sources[key])
    (sandbox.directory / "driver.py").write_text(DRIVER)
    sandbox.run_sysmon("run", "--", sys.executable, "driver.py", *paths.values())
    runs = sandbox.summarize_runs()
    return {
        key: SimpleNamespace(
            stdout=path.with_suffix(".py.out").read_text(),
            stderr=path.with_suffix(".py.err").read_text(),
            runs=[run for run in runs if run["run"] == path.name],
        )
        for key, path in paths.items()
    }
