"""A job's GPUs as a real daemon records them for real trainers."""

import pytest

from sysmon.collectors.job.gpu_processes import is_in_host_pid_namespace
from sysmon.collectors.kernel_files import KernelPaths
from tests.support import nvml
from tests.support.nvml import GIB
from tests.support.sandbox import SYSMON, wait_until

VISIBLE_DEVICES = "CUDA_VISIBLE_DEVICES"
# Waits after printing its pid, so that the fake NVML can list it before the daemon's first sample.
TRAINER_SCRIPT = """
    print(os.getpid())
    input()
    with sysmon.Run("job"):
        input()
"""
requires_host_pids = pytest.mark.skipif(
    not is_in_host_pid_namespace(KernelPaths()), reason="needs the host's pid namespace"
)


def record_job(sandbox, *trainers, **serve_options):
    sandbox.start_daemon("--interval", 0.1, **serve_options)
    sandbox.wait_for_record("hardware")
    for trainer in trainers:
        print(file=trainer.stdin, flush=True)
    return wait_for_job_snapshot(
        sandbox, lambda job: len(job["ranks"]) == len(trainers) and job.get("gpu_count")
    )


def wait_for_job_snapshot(sandbox, condition):
    def list_matching_snapshots():
        snapshots = sandbox.read_records(trigger="interval")
        return [snapshot for snapshot in snapshots if snapshot["job"] and condition(snapshot["job"])]

    return wait_until(list_matching_snapshots)[-1]


def list_job_gpu_uuids(record):
    return [gpu["uuid"] for gpu in record["gpus"] if gpu["in_job"]]


def create_device_prefix(*minors):
    """Return a command prefix that mounts a private /dev, with a regular file for each of `minors`."""
    files = " ".join(f"/dev/nvidia{minor}" for minor in minors)
    script = f'mount -t tmpfs none /dev && touch /dev/null {files} && exec "$@"'
    return ["unshare", "-m", "sh", "-c", script, "-"]


def test_job_gpu_is_selected_by_trainer_environment(sandbox, mock_gpus):
    mock_gpus.install_gpus(8)
    snapshot = record_job(
        sandbox,
        sandbox.start_trainer(TRAINER_SCRIPT, env={VISIBLE_DEVICES: "5"}),
        env={VISIBLE_DEVICES: "0,1"},
    )
    assert [gpu["in_job"] for gpu in snapshot["gpus"]] == [index == 5 for index in range(8)]
    assert (snapshot["job"]["gpu_utilization_percent"], snapshot["job"]["gpu_power_watts"]) == (95, 312.5)


@pytest.mark.root
def test_container_gpu_is_selected_by_device_node_not_index(sandbox, mock_gpus):
    mock_gpus.set(0, minor=1)
    mock_gpus.set(1, minor=0)
    trainer = sandbox.spawn(
        *create_device_prefix(0), *sandbox.write_script(TRAINER_SCRIPT), env={VISIBLE_DEVICES: "0"}
    )
    assert list_job_gpu_uuids(record_job(sandbox, trainer, prefix=create_device_prefix(0, 1))) == [
        nvml.get_gpu_uuid(1)
    ]


def test_launched_command_has_gpu_without_client(sandbox, mock_gpus):
    command = sandbox.write_script("input()")
    sandbox.spawn(
        *SYSMON, "run", "--interval", 0.1, "--", *command, env={VISIBLE_DEVICES: nvml.get_gpu_uuid(1)[:8]}
    )
    snapshot = wait_for_job_snapshot(sandbox, lambda job: job.get("gpu_count"))
    assert list_job_gpu_uuids(snapshot) == [nvml.get_gpu_uuid(1)]


def test_concurrent_jobs_have_separate_gpus(sandbox, mock_gpus):
    sandbox.start_daemon("--interval", 0.1)
    sandbox.wait_for_record("hardware")
    for index in (0, 1):
        sandbox.start_trainer(
            f"run = sysmon.Run('job{index}'); print(1); input()", env={VISIBLE_DEVICES: str(index)}
        )
    uuids_by_job = [
        list_job_gpu_uuids(sandbox.wait_for_interval_snapshot(run=f"job{index}")) for index in (0, 1)
    ]
    assert uuids_by_job == [[nvml.get_gpu_uuid(0)], [nvml.get_gpu_uuid(1)]]


def test_eight_ranks_share_one_worker_and_count_energy_once(sandbox, mock_gpus):
    mock_gpus.install_gpus(8)
    env = {"WORLD_SIZE": "8", VISIBLE_DEVICES: "0,1,2,3,4,5,6,7"}
    record_job(
        sandbox, *(sandbox.start_trainer(TRAINER_SCRIPT, env=env | {"RANK": str(rank)}) for rank in range(8))
    )
    for index in range(8):
        mock_gpus.set(index, energy=5_010_000)
    job = wait_for_job_snapshot(sandbox, lambda job: (job.get("gpu_energy_joules") or 0) >= 80)["job"]
    assert (job["gpu_count"], job["gpu_energy_joules"], job["gpu_power_watts"]) == (8, 80, 2500)
    assert len(set(mock_gpus.list_caller_pids("nvmlDeviceGetTotalEnergyConsumption"))) == 1


def test_earlier_ecc_errors_count_for_gpu_but_not_for_job(sandbox, mock_gpus):
    mock_gpus.set(0, ecc_uncorrected=3)
    snapshot = record_job(sandbox, sandbox.start_trainer(TRAINER_SCRIPT, env={VISIBLE_DEVICES: "0"}))
    assert snapshot["gpus"][0]["ecc_uncorrected_errors"] == 3
    assert snapshot["job"]["gpu_ecc_uncorrected_errors"] == 0


@requires_host_pids
def test_job_gpu_among_mixed_models_is_selected_by_process_list(sandbox, mock_gpus):
    trainer = sandbox.start_trainer(TRAINER_SCRIPT, env={VISIBLE_DEVICES: "0", "CUDA_DEVICE_ORDER": None})
    mock_gpus.set(0, name="Fake T400")
    mock_gpus.set(1, processes=f"1 {5 * GIB} {trainer.pid} {GIB}")
    snapshot = record_job(sandbox, trainer)
    assert (list_job_gpu_uuids(snapshot), snapshot["job"]["gpu_memory_bytes"]) == (
        [nvml.get_gpu_uuid(1)],
        GIB,
    )


@requires_host_pids
def test_job_on_mig_instance_has_memory_and_null_utilization(sandbox, mock_gpus):
    trainer = sandbox.start_trainer(TRAINER_SCRIPT, env={VISIBLE_DEVICES: nvml.get_mig_uuid(0, 1)})
    mock_gpus.enable_mig(0, 0, 1)
    mock_gpus.set(nvml.get_mig_device_number(0, 1), processes=f"{trainer.pid} {GIB}")
    snapshot = record_job(sandbox, trainer)
    assert [instance["in_job"] for instance in snapshot["gpus"][0]["mig_instances"]] == [False, True]
    assert (snapshot["job"]["gpu_memory_bytes"], snapshot["job"]["gpu_utilization_percent"]) == (GIB, None)


@requires_host_pids
def test_unified_memory_is_not_added_to_job_memory(sandbox, mock_gpus):
    trainer = sandbox.start_trainer(TRAINER_SCRIPT, env={VISIBLE_DEVICES: "0"})
    mock_gpus.set(0, total=None, processes=f"{trainer.pid} {50 * GIB}")
    job = record_job(sandbox, trainer)["job"]
    assert job["gpu_memory_bytes"] == 50 * GIB
    assert job["memory_bytes"] < GIB


@pytest.mark.root
def test_host_pid_is_not_matched_to_trainer_in_container(sandbox, mock_gpus):
    mock_gpus.set(1, processes=" ".join(f"{pid} {GIB}" for pid in range(1, 200)))
    namespace_prefix = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child"]
    command = sandbox.write_script("with sysmon.Run('job'): input()")
    sandbox.spawn(
        *namespace_prefix, *SYSMON, "run", "--interval", 0.1, "--", *command, env={VISIBLE_DEVICES: "0"}
    )
    snapshot = wait_for_job_snapshot(sandbox, lambda job: job.get("gpu_count"))
    assert (list_job_gpu_uuids(snapshot), snapshot["job"]["gpu_memory_bytes"]) == (
        [nvml.get_gpu_uuid(0)],
        None,
    )
