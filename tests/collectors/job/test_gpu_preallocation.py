"""`gpu_memory_full` for a full mock GPU, by the framework libraries that the trainer has loaded."""

import shutil

import pytest

from tests.support.nvml import GIB
from tests.support.sandbox import ROOT, SYSMON, wait_until

TENSORFLOW, JAX, PYTORCH = "libtensorflow_framework.so.2", "xla_cuda_plugin.so", "libtorch_cuda.so"
UNCONNECTED = "print('ready'), input()"
CONNECTED = "with sysmon.Run() as run, run.epoch(0): run.emit('mark', wait=True), print('ready'), input()"
TORCH_ALLOCATION = f"""
sys.path.append({str(ROOT)!r})
from tests.client.test_gpu_environment import Cuda
sys.modules["torch.cuda"] = Cuda((76 << 30, 77 << 30, 76 << 30))
"""


@pytest.fixture
def run_on_full_gpu(sandbox, mock_gpus, nvml_library):
    def run_job(libraries, code, expected):
        """Return the run's summary, once snapshots have `expected` as `gpu_memory_preallocated`."""
        for name in libraries:
            shutil.copy(nvml_library / "libnvidia-ml.so.1", sandbox.directory / name)
        script = sandbox.write_script(
            f"import ctypes\nfor name in {libraries}: ctypes.CDLL('./' + name)\n{code}"
        )
        launcher = sandbox.spawn(
            *SYSMON, "run", "--interval", 0.1, "--", *script, env={"CUDA_VISIBLE_DEVICES": "0"}
        )
        assert launcher.stdout.readline() == "ready\n"
        mock_gpus.set(0, used=78 * GIB)
        wait_until(
            lambda: (
                sandbox.wait_for_interval_snapshot()["job"].get("gpu_memory_preallocated", "absent")
                is expected
            )
        )
        start_seconds = sandbox.wait_for_interval_snapshot()["progress"]["elapsed_seconds"]
        wait_until(
            lambda: sandbox.wait_for_interval_snapshot()["progress"]["elapsed_seconds"] > start_seconds + 1
        )
        launcher.communicate("\n")
        return sandbox.summarize_runs()[0]

    return run_job


@pytest.mark.parametrize(
    ("libraries", "code", "expected"),
    [
        pytest.param([TENSORFLOW], UNCONNECTED, True, id="tensorflow"),
        pytest.param([TENSORFLOW, PYTORCH], CONNECTED, True, id="tensorflow_importing_pytorch"),
        pytest.param([JAX, PYTORCH], UNCONNECTED, True, id="jax_importing_pytorch"),
        pytest.param([TENSORFLOW, PYTORCH], UNCONNECTED, None, id="ambiguous"),
        pytest.param([PYTORCH], UNCONNECTED, False, id="pytorch"),
        pytest.param(
            [TENSORFLOW, PYTORCH], TORCH_ALLOCATION + CONNECTED, False, id="pytorch_importing_tensorflow"
        ),
    ],
)
def test_finding_is_reported_only_without_preallocation(sandbox, run_on_full_gpu, libraries, code, expected):
    kinds = [finding["kind"] for finding in run_on_full_gpu(libraries, code, expected)["findings"]]
    assert ("gpu_memory_full" in kinds) == (expected is False)
    assert bool(sandbox.read_records("finding", kind="gpu_memory_full")) == (expected is False)


def test_tensorflow_out_of_memory_error_is_critical_finding(run_on_full_gpu):
    code = CONNECTED + "; raise RuntimeError('OOM when allocating tensor by allocator GPU_0_bfc')"
    finding = run_on_full_gpu([TENSORFLOW], code, True)["findings"][0]
    assert (finding["kind"], finding["severity"]) == ("gpu_memory_full", "critical")
