import os
import shutil
import signal
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
from hypothesis import settings

from sysmon.collectors.host_name import get_host_name
from tests.support import nvml, recording_generator
from tests.support.browser import launch_chromium
from tests.support.cgroups import CgroupFactory
from tests.support.field_validation import find_unlisted_fields
from tests.support.sandbox import Sandbox

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
settings.load_profile("seeded")
# A shell's `&` ignores SIGINT, which the jobs under test would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not shutil.which("nvidia-smi"):
        pytest.skip("needs a real NVIDIA GPU")
    if item.get_closest_marker("slurm") and not shutil.which("slurmctld"):
        pytest.skip("needs Slurm: apt-get install slurm-wlm")
    if item.get_closest_marker("root") and os.geteuid() != 0 and not os.environ.get("CI"):
        pytest.skip("needs root")


@pytest.fixture(scope="session")
def cache_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@contextmanager
def create_sandbox(cache):
    # Not tmp_path: other users must be able to enter it, and its path must be short enough for a socket.
    with tempfile.TemporaryDirectory(prefix="lab-") as directory:
        os.chmod(directory, 0o755)
        created = Sandbox(Path(directory), cache)
        yield created
        created.close()
        local_records = [record for record in created.read_records() if record["host"] == get_host_name()]
        assert set().union(*map(find_unlisted_fields, local_records)) == set(), (
            "add these to sysmon/schema/fields.toml"
        )


@pytest.fixture
def sandbox(cache_directory):
    with create_sandbox(cache_directory) as created:
        yield created


@pytest.fixture(scope="module")
def module_sandbox(cache_directory):
    with create_sandbox(cache_directory) as created:
        yield created


@pytest.fixture
def cgroups(sandbox):
    created = CgroupFactory()
    yield created
    sandbox.close()
    created.close()


@pytest.fixture(scope="session")
def nvml_library(tmp_path_factory):
    return nvml.build_library(tmp_path_factory.mktemp("nvml"))


@pytest.fixture
def mock_gpus(sandbox, nvml_library):
    """Two mock GPUs, visible to every process that the sandbox starts."""
    mock_nvml = nvml.FakeNvml(nvml_library, sandbox.directory / "nvml")
    sandbox.env |= mock_nvml.environ
    return mock_nvml


@pytest.fixture(scope="session")
def recording_template(tmp_path_factory):
    return recording_generator.record_template(tmp_path_factory.mktemp("template") / "lab")


@pytest.fixture(scope="session")
def browser():
    with launch_chromium() as instance:
        yield instance
