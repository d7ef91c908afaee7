"""Tests that require an NVIDIA GPU and a CUDA build of PyTorch. Run them with `make test-gpu`."""

import json
import subprocess

import pytest

from sysmon.collectors.job.gpu_processes import is_in_host_pid_namespace
from sysmon.collectors.kernel_files import KernelPaths
from sysmon.protocol.gpu_environment import ALLOCATOR_FIELDS
from tests.support.sandbox import SYSMON, wait_until

pytestmark = pytest.mark.gpu
MIB = 2**20


def query_nvidia_smi(*fields):
    query = ["nvidia-smi", f"--query-gpu={','.join(fields)}", "--format=csv,noheader,nounits"]
    return [row.split(", ") for row in subprocess.check_output(query, text=True).splitlines()]


def test_idle_gpu_metrics_match_nvidia_smi(sandbox):
    actual = json.loads(sandbox.run_sysmon("snapshot").stdout)["gpus"]
    expected = query_nvidia_smi("uuid", "memory.total", "memory.used", "temperature.gpu")
    assert [gpu["uuid"] for gpu in actual] == [row[0] for row in expected]
    for gpu, (_, total, used, celsius) in zip(actual, expected, strict=True):
        assert gpu["memory_total_bytes"] / MIB == pytest.approx(int(total), abs=1)
        assert gpu["memory_used_bytes"] / MIB == pytest.approx(int(used), abs=64)
        assert gpu["temperature_celsius"] == pytest.approx(int(celsius), abs=5)


def test_limits_clocks_and_ecc_counts_match_nvidia_smi(sandbox):
    actual = json.loads(sandbox.run_sysmon("snapshot").stdout)["gpus"]
    names = {
        "power_limit_watts": "enforced.power.limit",
        "memory_clock_mhz": "clocks.mem",
        "ecc_corrected_errors": "ecc.errors.corrected.volatile.total",
        "ecc_uncorrected_errors": "ecc.errors.uncorrected.volatile.total",
    }
    rows = query_nvidia_smi(*names.values())
    expected = [[None if "N/A" in cell else float(cell) for cell in row] for row in rows]
    assert [[gpu[name] for name in names] for gpu in actual] == expected


def test_known_load_is_reflected_in_utilization_memory_power_and_energy(sandbox):
    command = sandbox.write_script("""
        import torch
        tensor = torch.ones(2**30, dtype=torch.uint8, device="cuda")
        matrix = torch.randn(8192, 8192, device="cuda")
        with sysmon.Run("load") as run, run.phase("busy"):
            end_time = time.monotonic() + 10
            while time.monotonic() < end_time:
                run.step({"sum": (matrix @ matrix).sum()})
                torch.cuda.synchronize()
    """)
    sandbox.run(*SYSMON, "run", "--", *command)
    snapshots = sandbox.read_records(trigger="interval", phase="busy")[2:]
    busy_gpus = [max(snapshot["gpus"], key=lambda gpu: gpu["utilization_percent"]) for snapshot in snapshots]
    assert min(gpu["utilization_percent"] for gpu in busy_gpus) > 80
    assert min(gpu["memory_used_bytes"] for gpu in busy_gpus) > 2**30
    watts = sum(gpu["power_watts"] for gpu in busy_gpus) / len(busy_gpus)
    joules = busy_gpus[-1]["energy_joules"] - busy_gpus[0]["energy_joules"]
    assert joules / (len(busy_gpus) - 1) == pytest.approx(watts, rel=0.2)


def test_profiling_metrics_reflect_known_transfers_and_matmul(sandbox):
    if float(query_nvidia_smi("compute_cap")[0][0]) < 9:
        pytest.skip("needs a real NVIDIA GPU, Hopper or later")
    command = sandbox.write_script("""
        import torch
        host_tensor = torch.ones(2**28, dtype=torch.uint8).pin_memory()
        gpu_tensor = host_tensor.cuda()
        matrix = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
        loads = {
            "upload": lambda: gpu_tensor.copy_(host_tensor),
            "download": lambda: host_tensor.copy_(gpu_tensor),
            "matmul": lambda: matrix @ matrix,
        }
        with sysmon.Run("load") as run:
            for name, load in loads.items():
                with run.phase(name):
                    start_time, iteration_count = time.monotonic(), 0
                    while (seconds := time.monotonic() - start_time) < 3.5:
                        load()
                        torch.cuda.synchronize()
                        iteration_count += 1
                print(iteration_count * len(host_tensor) / seconds)
    """)
    upload_rate, download_rate, _ = map(float, sandbox.run(*SYSMON, "run", "--", *command).stdout.split())
    upload, download, matmul = (
        sandbox.read_records(trigger="interval", phase=phase)[-1]["gpus"][0]
        for phase in ("upload", "download", "matmul")
    )
    # PCIe counters include packet headers, so they can exceed the payload rate.
    assert 0.9 < upload["pcie_received_bytes_per_second"] / upload_rate < 1.3
    assert 0.9 < download["pcie_sent_bytes_per_second"] / download_rate < 1.3
    assert upload["tensor_active_percent"] < 5 < 60 < matmul["tensor_active_percent"]
    assert upload["sm_active_percent"] < 5 < 80 < matmul["sm_active_percent"]


def test_cuda_metric_does_not_synchronize_step(sandbox):
    sandbox.start_daemon()
    sandbox.run_python("""
        import torch
        loss = torch.full((), 2.0, device="cuda", requires_grad=True)
        with sysmon.Run("sync") as run:
            torch.cuda.set_sync_debug_mode("error")
            for _ in range(2000):
                run.step({"loss": loss * 1})
            torch.cuda.set_sync_debug_mode("default")
    """)
    entries = [entry for record in sandbox.read_records() for entry in record.get("activity", ())]
    losses = [entry["metrics"]["loss"] for entry in entries if entry["metrics"]]
    assert {loss["mean"] for loss in losses} == {2}
    assert sum(loss["weight"] for loss in losses) == 2000


ALLOCATION_SCRIPT = """
    import torch
    with sysmon.Run("holder") as run:
        tensor = torch.ones(2**30, dtype=torch.uint8, device="cuda")
        with run.phase("hold"):
            print("ready")
            input()
"""


def test_allocator_metrics_match_pytorch(sandbox):
    sandbox.start_daemon()
    result = sandbox.run_python("""
        import torch
        with sysmon.Run("allocator") as run, run.epoch(0):
            assert not torch.cuda.is_initialized()
            tensor = torch.ones(2**28, dtype=torch.uint8, device="cuda")
            torch.ones(2**29, dtype=torch.uint8, device="cuda")
        print(torch.cuda.memory_allocated(), torch.cuda.memory_reserved(), torch.cuda.max_memory_allocated())
    """)
    job = sandbox.wait_for_record(trigger="epoch_end")["job"]
    assert [job[name] for name in ALLOCATOR_FIELDS] == list(map(int, result.stdout.split()))


@pytest.mark.parametrize("is_assigned", [True, False])
def test_job_gpu_is_the_gpu_in_use(sandbox, is_assigned):
    uuids = [row[0] for row in query_nvidia_smi("uuid")]
    sandbox.start_daemon()
    sandbox.wait_for_record("hardware")
    env = {"CUDA_VISIBLE_DEVICES": uuids[-1] if is_assigned else None, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    sandbox.start_trainer(ALLOCATION_SCRIPT, env=env | {"NVIDIA_VISIBLE_DEVICES": None})
    job_uuids = [
        gpu["uuid"] for gpu in sandbox.wait_for_interval_snapshot(phase="hold")["gpus"] if gpu["in_job"]
    ]
    assert job_uuids == [uuids[-1 if is_assigned else 0]]


def test_job_gpu_memory_is_tensor_plus_context_or_null_in_container(sandbox):
    # The GPU memory of this unmonitored job must not be counted.
    sandbox.start_trainer(ALLOCATION_SCRIPT, env={"SYSMON_SOCKET": str(sandbox.directory / "none")})
    sandbox.spawn(*SYSMON, "run", "--", *sandbox.write_script(ALLOCATION_SCRIPT))
    job = sandbox.wait_for_interval_snapshot(phase="hold")["job"]
    if is_in_host_pid_namespace(KernelPaths()):
        wait_until(
            lambda: (
                (sandbox.wait_for_interval_snapshot(phase="hold")["job"]["gpu_memory_bytes"] or 0) >= 2**30
            )
        )
        assert sandbox.wait_for_interval_snapshot(phase="hold")["job"]["gpu_memory_bytes"] < 2 * 2**30
    else:
        assert job["gpu_memory_bytes"] is None


GPU_TOTAL_FIELDS = ("gpu_energy_joules", "gpu_utilization_percent", "gpu_memory_peak_bytes")
NO_ASSIGNMENT = {"CUDA_VISIBLE_DEVICES": None, "NVIDIA_VISIBLE_DEVICES": None}
MATMUL_LOOP = """
    import torch
    matrix = torch.randn(512, 512, device="{}")
    with sysmon.Run("matmul") as run, run.epoch(0):
        end_time = time.monotonic() + 8
        while time.monotonic() < end_time:
            (matrix @ matrix).sum().item(), run.step()
"""


def test_cpu_only_job_has_no_gpu_totals_and_no_gpu_finding(sandbox):
    sandbox.run(*SYSMON, "run", "--", *sandbox.write_script(MATMUL_LOOP.format("cpu")), env=NO_ASSIGNMENT)
    [run] = sandbox.summarize_runs()
    assert sandbox.wait_for_record(trigger="epoch_end")["job"]["gpu_count"] == 0
    assert [run[name] for name in GPU_TOTAL_FIELDS] == [None] * 3
    assert [finding for finding in run["findings"] if finding["kind"].startswith("gpu_")] == []


def test_job_alone_on_its_gpu_has_totals(sandbox):
    sandbox.run(*SYSMON, "run", "--", *sandbox.write_script(MATMUL_LOOP.format("cuda")), env=NO_ASSIGNMENT)
    [run] = sandbox.summarize_runs()
    assert {record["job"].get("gpu_null_reason") for record in sandbox.read_records("snapshot", epoch=0)} == {
        None
    }
    assert min(run[name] for name in GPU_TOTAL_FIELDS) > 0


def test_two_jobs_on_one_gpu_have_null_totals(sandbox):
    sandbox.start_daemon()
    sandbox.wait_for_record("hardware")
    sandbox.start_trainer(ALLOCATION_SCRIPT, env=NO_ASSIGNMENT)
    sandbox.run_python(MATMUL_LOOP.format("cuda"), env=NO_ASSIGNMENT)
    runs = {run["run"]: [run[name] for name in GPU_TOTAL_FIELDS] for run in sandbox.summarize_runs()}
    assert runs == {"holder": [None] * 3, "matmul": [None] * 3}
    for name in runs:
        assert "shared" in {
            record["job"].get("gpu_null_reason") for record in sandbox.read_records("snapshot", run=name)
        }
