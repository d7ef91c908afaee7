"""Fixtures of the fault suite. `make faults` sets FAULTS_LONG, which selects more iterations."""

import os
import subprocess

import pytest

from tests.support.sandbox import ROOT


@pytest.fixture(scope="session")
def is_long_suite():
    return bool(os.environ.get("FAULTS_LONG"))


@pytest.fixture(scope="session")
def fault_injection_library(tmp_path_factory):
    library = tmp_path_factory.mktemp("fault_injection") / "faults.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, ROOT / "tests/support/faults.c"], check=True)
    return library
