"""AMD GPU metrics, read from a fake sysfs."""

import os
from time import monotonic

import pytest

from sysmon.collectors.gpu.amd import AmdCollector
from sysmon.collectors.gpu.collector import GpuCollector
from sysmon.collectors.gpu.device_info import GpuProcess, create_null_gpu_section
from sysmon.collectors.missing_fields import MissingFields
from tests.support import nvml
from tests.support.fake_procfs import FakeProcfs
from tests.support.sandbox import wait_until

KFD_DIRECTORY = "sys/class/kfd/kfd"
DEVICE_FILES = {
    "vendor": "0x1002\n",
    "product_name": "Instinct MI210\n",
    "power/runtime_status": "active\n",
    "gpu_busy_percent": "87\n",
    "mem_busy_percent": 12,
    "mem_info_vram_used": 2**30,
    "mem_info_vram_total": 2**36,
    "hwmon/hwmon4/power1_average": 250_500_000,
    "hwmon/hwmon4/power1_cap": 300_000_000,
    "hwmon/hwmon4/temp1_input": 54_000,
    "hwmon/hwmon4/freq1_input": 1_700_000_000,
    "hwmon/hwmon4/freq2_input": 1_600_000_000,
}
EXPECTED_METRICS = {
    "utilization_percent": 87,
    "memory_bus_busy_percent": 12,
    "memory_used_bytes": 2**30,
    "memory_total_bytes": 2**36,
    "power_watts": 250.5,
    "power_limit_watts": 300,
    "energy_joules": 0,
    "temperature_celsius": 54,
    "sm_clock_mhz": 1700,
    "memory_clock_mhz": 1600,
}


class FakeAmdHost(FakeProcfs):
    def __init__(self, directory, environ):
        super().__init__(directory)
        self.environ, self.missing_fields = environ, MissingFields()

    def add_gpu(self, number, node_index=None, properties=""):
        """Create the sysfs files of GPU `number`, and return its device directory."""
        directory = f"sys/devices/0000:0{number}:00.0"
        files = DEVICE_FILES | {"unique_id": f"{number}" * 15 + "a", f"drm/renderD90{number}/dev": ""}
        self.write_files({f"{directory}/{name}": text for name, text in files.items()})
        for name in (f"card{number}", f"card{number}-DP-1"):
            link = self.directory / f"sys/class/drm/{name}/device"
            link.parent.mkdir(parents=True)
            link.symlink_to(self.directory / directory)
        node_directory = f"{KFD_DIRECTORY}/topology/nodes/{node_index or number + 1}"
        self.write_files({f"{node_directory}/properties": f"drm_render_minor 90{number}\n{properties}"})
        self.write_files({f"{node_directory}/gpu_id": 500 + number})
        return self.directory / directory

    def start_collector(self, timeout=30):
        self.collector = GpuCollector(
            self.kernel_paths, self.environ, self.missing_fields, on_failure=lambda reason: None
        )
        self.collector.nvidia.wait_for_first_sample(timeout)

    def collect_metrics(self, timeout=30):
        self.collector.poll(monotonic(), timeout)
        return self.collector.get_latest_metrics(monotonic())

    def start_and_collect(self):
        self.start_collector()
        return self.collect_metrics()


@pytest.fixture
def amd_host(tmp_path, sandbox, mock_gpus):
    """The fake NVML reports no GPUs, so the host's real GPUs don't affect the test."""
    mock_gpus.set(count=0)
    fake_host = FakeAmdHost(tmp_path, sandbox.env)
    yield fake_host
    fake_host.collector.nvidia.close()


def select_metrics(gpu):
    return {key: gpu[key] for key in EXPECTED_METRICS}


def test_metrics_use_common_field_names_and_units(amd_host):
    amd_host.add_gpu(0)
    [gpu] = amd_host.start_and_collect()
    assert tuple(gpu) == tuple(create_null_gpu_section(None, 0))
    assert gpu["uuid"] == "GPU-000000000000000a"
    assert select_metrics(gpu) == EXPECTED_METRICS
    assert gpu["throttle_reasons"] is None


def test_energy_is_integral_of_power(tmp_path):
    amd_host = FakeAmdHost(tmp_path, {})
    power_path = amd_host.add_gpu(0) / "hwmon/hwmon4/power1_average"
    collector = AmdCollector(
        amd_host.kernel_paths, amd_host.missing_fields, clock=iter([10, 11, 13]).__next__
    )
    energies = []
    for watts in (100, 300, 300):
        power_path.write_text(str(watts * 10**6))
        collector.start_refresh(timeout=30)
        energies.append(collector.get_latest_samples(monotonic())[0].metrics["energy_joules"])
    assert energies == [0, 200, 800]


@pytest.mark.parametrize(("mode", "expected"), [("SPX", False), ("CPX", True)])
def test_compute_partitions_are_detected(amd_host, mode, expected):
    (amd_host.add_gpu(0) / "current_compute_partition").write_text(f"{mode}\n")
    amd_host.start_and_collect()
    assert amd_host.collector.gpu_infos[0].has_compute_partitions is expected


def test_inventory_lists_only_nvidia_and_amd_gpus(amd_host, mock_gpus):
    mock_gpus.install_gpus(1)
    amd_host.add_gpu(0)
    (amd_host.add_gpu(1) / "vendor").write_text("0x8086")
    assert [gpu["uuid"] for gpu in amd_host.start_and_collect()] == [
        nvml.get_gpu_uuid(0),
        "GPU-000000000000000a",
    ]
    entries = [
        (gpu["vendor"], gpu["name"], gpu["pci_bus_id"]) for gpu in amd_host.collector.inventory["gpus"]
    ]
    assert entries[1:] == [("AMD", "Instinct MI210", "0000:00:00.0")]


def test_gpu_list_for_jobs_is_empty_while_nvml_initializes(amd_host, mock_gpus):
    mock_gpus.set(nvmlInitWithFlags="hang")
    amd_host.add_gpu(0)
    amd_host.start_collector(timeout=0)
    assert (len(amd_host.collect_metrics()), amd_host.collector.gpu_infos) == (1, [])


def test_gpu_indexes_follow_kfd_node_order(amd_host):
    amd_host.add_gpu(0, node_index=10)
    amd_host.add_gpu(1, node_index=2)
    identities = [(gpu["index"], gpu["uuid"][:5]) for gpu in amd_host.start_and_collect()]
    assert identities == [(0, "GPU-1"), (1, "GPU-0")]


@pytest.mark.parametrize("unique_id", ["", "0000000000000000"])
def test_uuid_falls_back_to_pci_address(amd_host, unique_id):
    (amd_host.add_gpu(1) / "unique_id").write_text(unique_id)
    assert amd_host.start_and_collect()[0]["uuid"] == "GPU-0000:01:00.0"


@pytest.mark.parametrize("text", [None, "directory", "", "N/A", "65535"])
def test_missing_or_invalid_file_nulls_only_its_field(amd_host, text):
    path = amd_host.add_gpu(0) / "gpu_busy_percent"
    path.unlink()
    if text == "directory":
        path.mkdir()
    elif text is not None:
        path.write_text(text)
    assert select_metrics(amd_host.start_and_collect()[0]) == EXPECTED_METRICS | {"utilization_percent": None}
    assert "gpus.utilization_percent" in amd_host.missing_fields.reasons


def test_power_and_temperature_fall_back_to_alternative_sensors(amd_host):
    hwmon = amd_host.add_gpu(0) / "hwmon/hwmon4"
    (hwmon / "power1_average").rename(hwmon / "power1_input")
    (hwmon / "temp1_input").rename(hwmon / "temp2_input")
    assert select_metrics(amd_host.start_and_collect()[0]) == EXPECTED_METRICS


def test_suspended_gpu_is_not_queried_and_retains_uuid(amd_host):
    (amd_host.add_gpu(0, properties="unique_id 255\n") / "power/runtime_status").write_text("suspended\n")
    [gpu] = amd_host.start_and_collect()
    assert (gpu["uuid"], select_metrics(gpu)) == ("GPU-00000000000000ff", dict.fromkeys(EXPECTED_METRICS))


def test_hung_gpu_retains_index_and_does_not_block_next_gpu(amd_host):
    path = amd_host.add_gpu(0) / "gpu_busy_percent"
    path.unlink()
    os.mkfifo(path)
    amd_host.add_gpu(1)
    amd_host.start_collector()

    def collect_if_last_gpu_has_metrics():
        metrics = amd_host.collect_metrics(timeout=0.05)
        return metrics if metrics[-1]["power_watts"] else None

    hung_gpu, _ = wait_until(collect_if_last_gpu_has_metrics)
    path.write_text("1")
    assert (hung_gpu["index"], select_metrics(hung_gpu)) == (0, dict.fromkeys(EXPECTED_METRICS))


def test_malformed_topology_does_not_affect_metrics(amd_host):
    amd_host.add_gpu(0)
    amd_host.write_files(
        {f"{KFD_DIRECTORY}/topology/nodes/{name}/properties": "drm_render_minor \n" for name in ("1", "x")}
    )
    assert select_metrics(amd_host.start_and_collect()[0]) == EXPECTED_METRICS


def test_process_is_listed_only_on_gpus_where_it_has_memory(amd_host):
    amd_host.add_gpu(0)
    amd_host.add_gpu(1)
    amd_host.write_files({f"{KFD_DIRECTORY}/proc/77/vram_500": 0, f"{KFD_DIRECTORY}/proc/77/vram_501": 4096})
    uuid = amd_host.start_and_collect()[1]["uuid"]
    assert [gpu_info.processes for gpu_info in amd_host.collector.gpu_infos] == [
        (),
        (GpuProcess(uuid, 77, 4096),),
    ]


def test_unreadable_process_file_makes_process_list_unknown(amd_host):
    amd_host.add_gpu(0)
    amd_host.write_files(
        {f"{KFD_DIRECTORY}/proc/77/vram_500": 4096, f"{KFD_DIRECTORY}/proc/78/vram_500/file": ""}
    )
    amd_host.start_and_collect()
    assert amd_host.collector.gpu_infos[0].processes is None
