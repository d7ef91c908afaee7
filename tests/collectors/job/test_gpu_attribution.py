"""GPU totals of jobs that use no GPU, share one, or have one that the daemon cannot open."""

import os

import pytest

from sysmon.collectors.gpu.device_info import NVIDIA, GpuInfo, GpuProcess
from sysmon.collectors.job.gpu_processes import ProcessMatcher
from sysmon.collectors.kernel_files import KernelPaths
from tests.collectors.job.test_gpus_end_to_end import create_device_prefix, wait_for_job_snapshot
from tests.support import nvml
from tests.support.nvml import GIB
from tests.support.sandbox import SYSMON, wait_until

GPU_TOTAL_FIELDS = ("gpu_energy_joules", "gpu_utilization_percent", "gpu_memory_peak_bytes")
NO_ASSIGNMENT = {"CUDA_VISIBLE_DEVICES": None, "NVIDIA_VISIBLE_DEVICES": None}
FIRST_GPU = {"CUDA_VISIBLE_DEVICES": "0"}
PID_NAMESPACE = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child"]
TRAINING = """
    with sysmon.Run("job") as run, run.epoch(0):
        for _ in range(50):
            run.step(), time.sleep(0.1)
"""
# Opens the device that CUDA opens, and forks a worker that inherits the descriptor.
CUDA_CLIENT = """
    device = open("/dev/nvidia-uvm", "w")
    if not os.fork():
        signal.pause()
    with sysmon.Run("job"):
        print("ready")
        input()
"""


def set_gpu_processes(gpus, *pids):
    gpus.set(0, processes=" ".join(f"{pid} {GIB}" for pid in pids), used=(20 + len(pids)) * GIB)


def start_in_container(sandbox, code, env):
    command = [*SYSMON, "run", "--interval", 0.1, "--", *sandbox.write_script(code)]
    process = sandbox.spawn(*PID_NAMESPACE, *create_device_prefix(0, 1), *command, env=NO_ASSIGNMENT | env)
    assert process.stdout.readline(), process.stderr.read()
    return process


@pytest.fixture
def gpus_with_nodes(mock_gpus):
    for index in range(2):
        mock_gpus.set(index, minor=index)
    return mock_gpus


def test_cpu_only_job_with_free_gpus_has_no_totals_and_no_finding(sandbox, mock_gpus):
    for index in range(2):
        mock_gpus.set(index, utilization=0)
    sandbox.run(*SYSMON, "run", "--", *sandbox.write_script(TRAINING), env=NO_ASSIGNMENT)
    [run] = sandbox.summarize_runs()
    assert ([run[name] for name in GPU_TOTAL_FIELDS], run["findings"]) == ([None] * 3, [])
    assert sandbox.wait_for_record(trigger="epoch_end")["job"]["gpu_count"] == 0


@pytest.mark.parametrize("assignment", [FIRST_GPU, {"NVIDIA_VISIBLE_DEVICES": nvml.get_gpu_uuid(0)}])
def test_assigned_idle_gpu_triggers_gpu_idle(sandbox, mock_gpus, assignment):
    mock_gpus.set(count=1)
    mock_gpus.set(0, utilization=0)
    sandbox.run(*SYSMON, "run", "--", *sandbox.write_script(TRAINING), env=NO_ASSIGNMENT | assignment)
    [finding] = sandbox.summarize_runs()[0]["findings"]
    assert finding["message"].startswith("Mean utilization of GPU 0 is 0% (threshold: 15%). Measured over")


def test_two_jobs_on_one_gpu_have_null_totals_with_reason(sandbox, mock_gpus):
    code = "print(os.getpid())\ninput()\nwith sysmon.Run(str(os.getpid())): input()"
    trainers = [sandbox.start_trainer(code, env=FIRST_GPU) for _ in range(2)]
    set_gpu_processes(mock_gpus, *(trainer.pid for trainer in trainers))
    sandbox.start_daemon("--interval", 0.1)
    sandbox.wait_for_record("hardware")
    for trainer in trainers:
        print(file=trainer.stdin, flush=True)
        assert (
            sandbox.wait_for_interval_snapshot(run=trainer.first_line)["job"]["gpu_null_reason"] == "shared"
        )
    for trainer in trainers:
        trainer.communicate("\n")
        reasons = [record.get("missing", {}) for record in sandbox.read_records(run=trainer.first_line)]
        assert any("outside the job" in reason.get("job.gpu_energy_joules", "") for reason in reasons)
    assert [[run[name] for name in GPU_TOTAL_FIELDS] for run in sandbox.summarize_runs()] == [[None] * 3] * 2


@pytest.mark.root
@pytest.mark.parametrize("assignment", [FIRST_GPU, {}], ids=["assigned", "unassigned"])
def test_containerized_job_has_totals_until_second_process_is_listed(sandbox, gpus_with_nodes, assignment):
    start_in_container(sandbox, CUDA_CLIENT, assignment)
    wait_for_job_snapshot(sandbox, lambda job: job.get("gpu_count") is not None)
    set_gpu_processes(gpus_with_nodes, 70001)
    gpus_with_nodes.set(0, energy=5_010_000)
    wait_for_job_snapshot(sandbox, lambda job: job.get("gpu_count") == 1)
    gpus_with_nodes.set(0, energy=5_030_000)
    job = wait_for_job_snapshot(sandbox, lambda job: (job.get("gpu_energy_joules") or 0) >= 20)["job"]
    assert (job["gpu_count"], job["gpu_power_watts"]) == (1, 312.5)
    set_gpu_processes(gpus_with_nodes, 70001, 70002)
    job = wait_for_job_snapshot(sandbox, lambda job: job.get("gpu_null_reason") == "shared")["job"]
    assert (job["gpu_count"], job["gpu_power_watts"], job["gpu_energy_joules"]) == (1, None, None)


@pytest.mark.root
@pytest.mark.parametrize(("assignment", "expected"), [(FIRST_GPU, (1, "shared")), ({}, (0, None))])
def test_containerized_cpu_only_job_has_no_totals_for_busy_gpu(
    sandbox, gpus_with_nodes, assignment, expected
):
    set_gpu_processes(gpus_with_nodes, 70001)
    start_in_container(sandbox, "print('ready')\ninput()", assignment)
    job = wait_for_job_snapshot(sandbox, lambda job: job.get("gpu_count") is not None)["job"]
    assert ((job["gpu_count"], job.get("gpu_null_reason")), job["gpu_power_watts"]) == (expected, None)


@pytest.mark.parametrize(("pids", "expected"), [((7,), False), ((7, 8), True), ((1, 1), True)])
def test_process_count_is_limited_to_rank_count_outside_pid_namespace(tmp_path, pids, expected):
    gpu_info = GpuInfo(
        "GPU-a", NVIDIA, "H100", "nvidia0", processes=tuple(GpuProcess("GPU-a", pid, 1) for pid in pids)
    )
    match = ProcessMatcher(KernelPaths(str(tmp_path))).match_processes([gpu_info], (), 1, {"GPU-a"}, set())
    assert match.has_excess_processes is expected


@pytest.mark.root
@pytest.mark.parametrize("code", ["input()", "with sysmon.Run('job'): input()"], ids=["no client", "client"])
def test_tasks_with_one_accessible_gpu_each_have_null_totals_with_reason(sandbox, gpus_with_nodes, code):
    """As under `srun --gpus-per-task=1` with constrained devices: NVML lists only the first task's GPU."""
    gpus_with_nodes.set(count=1)
    step = {"SLURM_JOB_ID": str(os.getpid()), "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2", **FIRST_GPU}
    for index, task_code in enumerate(("with sysmon.Run('job'): input()", code)):
        command = [*SYSMON, "run", "--interval", 0.1, "--", *sandbox.write_script(task_code)]
        sandbox.spawn(*create_device_prefix(index), *command, env=step | {"SLURM_PROCID": str(index)})
        wait_for_job_snapshot(sandbox, lambda job: job.get("gpu_count") == 1)
    job = wait_for_job_snapshot(sandbox, lambda job: job.get("gpu_null_reason") == "inaccessible")["job"]
    assert (job["gpu_count"], job["gpu_energy_joules"], job["gpu_power_watts"]) == (None, None, None)
    reasons = [record.get("missing", {}).get("job.gpu_power_watts", "") for record in sandbox.read_records()]
    assert any("--gpus-per-task" in reason for reason in reasons)
    wait_until(lambda: sandbox.summarize_runs()[0]["gpu_energy_joules"] is None)
