"""Selection of a job's GPUs and computation of its totals, from synthetic samples."""

from uuid import UUID

import pytest

from sysmon.collectors.gpu.device_info import AMD, NVIDIA, GpuInfo, GpuProcess, create_null_gpu_section
from sysmon.collectors.job.gpus import JobGpuCollector
from sysmon.collectors.kernel_files import KernelPaths
from sysmon.collectors.missing_fields import MissingFields
from sysmon.protocol.gpu_environment import GpuEnvironment

GPU_A, GPU_B, GPU_C = "GPU-aa", "GPU-bb", "GPU-cc"
TRAINER_PID, WORKER_PID, FOREIGN_PID = 10, 11, 99
FIRST_TWO_GPUS = GpuEnvironment("0,1")


class FakeGpuNode:
    def __init__(self, proc_directory, namespace=4026531836):
        (proc_directory / "self/ns").mkdir(parents=True)
        (proc_directory / "self/ns/pid").symlink_to(f"pid:[{namespace}]")
        self.missing_fields = MissingFields()
        self.collector = JobGpuCollector(KernelPaths(str(proc_directory)), self.missing_fields)
        self.gpu_infos = {}
        self.metrics = {}
        for number, uuid in enumerate((GPU_A, GPU_B, GPU_C), 1):
            self.add_gpu(GpuInfo(uuid, NVIDIA, "H100", processes=()), number)

    def add_gpu(self, gpu_info, number=1):
        self.gpu_infos[gpu_info.uuid] = gpu_info
        self.metrics[gpu_info.uuid] = create_null_gpu_section(gpu_info.uuid, number) | {
            "ecc_uncorrected_errors": 0,
            "utilization_percent": 10 * number,
            "power_watts": 100 * number,
            "energy_joules": 5000,
        }

    def update_gpu_info(self, uuid, **changes):
        self.gpu_infos[uuid] = self.gpu_infos[uuid]._replace(**changes)

    def set_processes(self, uuid, *processes):
        self.update_gpu_info(uuid, processes=tuple(GpuProcess(uuid, *process) for process in processes))

    def enable_mig(self, uuid, *instances):
        self.update_gpu_info(uuid, mig_uuids=instances)
        self.metrics[uuid]["mig_instances"] = [{"uuid": instance} for instance in instances]

    def read_totals(self, *environments):
        return self.collector.read(
            [*self.gpu_infos.values()], [*self.metrics.values()], environments, {TRAINER_PID, WORKER_PID}
        )

    def read_in_job_flags(self, *environments):
        self.read_totals(*environments)
        return [self.collector.annotate_in_job(gpu)["in_job"] for gpu in self.metrics.values()]

    def get_instance_in_job_flags(self, uuid):
        return [
            instance["in_job"]
            for instance in self.collector.annotate_in_job(self.metrics[uuid])["mig_instances"]
        ]


@pytest.fixture
def node(tmp_path):
    return FakeGpuNode(tmp_path)


def test_totals_cover_gpus_of_all_ranks(node):
    totals = node.read_totals(GpuEnvironment("0"), GpuEnvironment("1"), GpuEnvironment("1"))
    assert (totals["gpu_count"], totals["gpu_utilization_percent"], totals["gpu_power_watts"]) == (2, 15, 300)


def test_job_without_gpu_has_no_totals(node):
    totals = node.read_totals(GpuEnvironment(""))
    assert {key: value for key, value in totals.items() if value is not None} == {"gpu_count": 0}


def test_assigned_gpu_is_in_job_while_idle(node):
    assert node.read_in_job_flags(GpuEnvironment("0,1", used=("aa",))) == [True, True, False]


def test_unassigned_gpu_counts_only_after_use(node):
    node.set_processes(GPU_A, (FOREIGN_PID, 1))
    assert node.read_in_job_flags(GpuEnvironment()) == [False, False, False]
    node.set_processes(GPU_C, (WORKER_PID, 1))
    assert node.read_in_job_flags(GpuEnvironment()) == [False, False, True]


def test_gpu_count_is_null_while_process_list_of_visible_gpu_is_unknown(node):
    node.update_gpu_info(GPU_B, processes=None)
    assert node.read_totals(GpuEnvironment())["gpu_count"] is None


def test_gpus_assigned_by_container_runtime_count_while_idle(node):
    assert node.read_in_job_flags(GpuEnvironment(assigned=True)) == [True, True, True]


def test_shared_gpu_has_null_totals_and_its_energy_is_excluded_afterwards(node):
    results = []
    for joules, other_processes in ((0, []), (10, []), (110, [(FOREIGN_PID, 9)]), (210, []), (215, [])):
        node.metrics[GPU_A]["energy_joules"] = joules
        node.set_processes(GPU_A, (TRAINER_PID, 100), *other_processes)
        totals = node.read_totals(GpuEnvironment("0"))
        results.append((totals["gpu_energy_joules"], totals["gpu_power_watts"], totals["gpu_memory_bytes"]))
    assert results == [(0, 100, 100), (10, 100, 100), (None, None, 100), (10, 100, 100), (15, 100, 100)]
    assert "outside the job" in node.missing_fields.reasons["job.gpu_energy_joules"]


def test_foreign_process_on_other_gpu_does_not_affect_totals(node):
    node.set_processes(GPU_B, (FOREIGN_PID, 1))
    assert node.read_totals(GpuEnvironment("0"))["gpu_power_watts"] == 100


def test_exited_process_in_stale_process_list_is_not_foreign(node):
    node.set_processes(GPU_A, (WORKER_PID, 1))
    node.read_totals(GpuEnvironment("0"))
    for _ in range(2):
        totals = node.collector.read(
            [*node.gpu_infos.values()], [*node.metrics.values()], [GpuEnvironment("0")], {TRAINER_PID}
        )
    assert totals["gpu_power_watts"] == 100


def test_energy_before_first_use_of_gpu_is_excluded(node):
    for joules, used in ((0, ("aa",)), (900, ("aa",)), (905, ("aa", "bb"))):
        node.metrics[GPU_B]["energy_joules"] = joules
        totals = node.read_totals(GpuEnvironment(used=used))
    assert totals["gpu_energy_joules"] == 5


def test_gpu_remains_in_job_after_its_process_exits(node):
    node.set_processes(GPU_B, (TRAINER_PID, 1))
    node.read_totals(GpuEnvironment())
    node.set_processes(GPU_B)
    assert node.read_in_job_flags(GpuEnvironment()) == [False, True, False]


def test_totals_are_null_while_gpu_of_one_rank_is_undetermined(node):
    node.update_gpu_info(GPU_A, name="T400")
    assert set(node.read_totals(GpuEnvironment(GPU_B), GpuEnvironment("0")).values()) == {None}
    assert node.read_in_job_flags(GpuEnvironment(GPU_B), GpuEnvironment("0")) == [None] * 3


def test_job_without_gpu_environment_has_no_totals(node):
    assert set(node.read_totals().values()) == {None}


def test_gpu_without_uuid_has_null_in_job(node):
    node.read_totals(GpuEnvironment(GPU_A))
    assert node.collector.annotate_in_job({"uuid": None})["in_job"] is None


def test_rocm_uuid_in_use_selects_amd_vendor(node):
    node.add_gpu(GpuInfo("GPU-0123456789abcdef", AMD, "MI210"))
    environment = GpuEnvironment("0", used=(str(UUID(bytes=b"0123456789abcdef")),))
    assert node.read_in_job_flags(environment) == [False, False, False, True]


def test_gpu_memory_includes_only_job_processes(node):
    node.set_processes(GPU_A, (TRAINER_PID, 100), (FOREIGN_PID, 5000))
    node.set_processes(GPU_B, (WORKER_PID, 20))
    assert node.read_totals(FIRST_TWO_GPUS)["gpu_memory_bytes"] == 120


@pytest.mark.parametrize("processes", [None, (GpuProcess(GPU_B, WORKER_PID, None),)])
def test_gpu_memory_is_null_if_any_component_is_unknown(node, processes):
    node.set_processes(GPU_A, (TRAINER_PID, 100))
    node.update_gpu_info(GPU_B, processes=processes)
    assert node.read_totals(FIRST_TWO_GPUS)["gpu_memory_bytes"] is None


def test_driver_pids_are_not_matched_in_container(tmp_path):
    node = FakeGpuNode(tmp_path, namespace=4026532999)
    node.set_processes(GPU_C, (TRAINER_PID, 100))
    assert node.read_totals(FIRST_TWO_GPUS)["gpu_memory_bytes"] is None
    assert node.read_in_job_flags(FIRST_TWO_GPUS) == [True, True, False]
    assert "container" in node.missing_fields.reasons["job.gpu_memory_bytes"]


@pytest.mark.parametrize("field", ["utilization_percent", "power_watts", "energy_joules"])
def test_total_is_null_while_metric_of_one_gpu_is_null(node, field):
    node.read_totals(FIRST_TWO_GPUS)
    node.metrics[GPU_B][field] = None
    assert node.read_totals(FIRST_TWO_GPUS)[f"gpu_{field}"] is None


def test_energy_accumulates_across_missing_samples(node):
    for joules in (5000, None, 5070):
        node.metrics[GPU_A]["energy_joules"] = joules
        totals = node.read_totals(FIRST_TWO_GPUS)
    assert totals["gpu_energy_joules"] == 70


def test_energy_counts_from_run_start_for_gpu_identified_later(node):
    node.read_totals()
    node.metrics[GPU_C]["energy_joules"] += 40
    assert node.read_totals(GpuEnvironment(used=("cc",)))["gpu_energy_joules"] == 40


@pytest.mark.parametrize(("counts", "expected"), [((5, 5), 0), ((5, 7), 2), ((5, 6, 0, 2), 3)])
def test_ecc_errors_count_from_run_start_and_across_reset(node, counts, expected):
    for count in counts:
        node.metrics[GPU_A]["ecc_uncorrected_errors"] = count
        totals = node.read_totals(FIRST_TWO_GPUS)
    assert totals["gpu_ecc_uncorrected_errors"] == expected


def test_job_with_mig_instance_has_null_power_and_energy(node):
    node.enable_mig(GPU_A, "MIG-11", "MIG-22")
    totals = node.read_totals(GpuEnvironment("MIG-22"), GpuEnvironment(GPU_B))
    assert [totals[f"gpu_{name}"] for name in ("count", "power_watts", "energy_joules")] == [2, None, None]


def test_mig_instance_membership_is_null_when_only_parent_gpu_is_known(node):
    node.enable_mig(GPU_A, "MIG-11", "MIG-22")
    node.read_totals(GpuEnvironment(GPU_A))
    assert node.get_instance_in_job_flags(GPU_A) == [None, None]


def test_other_mig_instance_causes_neither_sharing_nor_ecc_errors(node):
    node.enable_mig(GPU_A, "MIG-11", "MIG-22")
    node.update_gpu_info(GPU_A, processes=(GpuProcess("MIG-11", FOREIGN_PID, 1),))
    node.read_totals(GpuEnvironment("MIG-22"))
    node.metrics[GPU_A]["ecc_uncorrected_errors"] = 1
    totals = node.read_totals(GpuEnvironment("MIG-22"))
    assert (totals.get("gpu_null_reason"), totals["gpu_ecc_uncorrected_errors"]) == (None, None)
