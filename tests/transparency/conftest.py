import fcntl
import json
import os
import tempfile
from pathlib import Path

import pytest

from tests.support.sandbox import Sandbox
from tests.transparency.comparison import execute_case_module


@pytest.fixture(scope="session")
def get_case_results(cache_directory, tmp_path_factory):
    """A function that executes a module of cases at most once, also across xdist workers."""
    result_directory = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        result_directory = result_directory.parent

    def get_results(module_name):
        with open(result_directory / f"transparency_{module_name}.json", "a+") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            file.seek(0)
            if text := file.read():
                return json.loads(text)
            with tempfile.TemporaryDirectory(prefix="lab-") as directory:
                sandbox = Sandbox(Path(directory), cache_directory)
                try:
                    results = execute_case_module(sandbox, module_name)
                finally:
                    sandbox.close()
            json.dump(results, file)
            return results

    return get_results
