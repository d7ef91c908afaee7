"""Host metrics, mostly read from a fake procfs and sysfs."""

import mmap
import threading

import pytest

from sysmon.collectors.background import BackgroundCollector, start_refresh_thread
from sysmon.collectors.host.filesystems import select_storage_mounts
from sysmon.collectors.host.host import HostCollector
from sysmon.collectors.kernel_files import KernelFile, KernelPaths
from sysmon.collectors.missing_fields import MissingFields
from sysmon.collectors.mounts import parse_mountinfo
from tests.support.fake_procfs import FakeProcfs
from tests.support.sandbox import wait_until


@pytest.fixture
def procfs(tmp_path):
    return FakeProcfs(tmp_path)


@pytest.fixture
def missing_fields():
    return MissingFields()


@pytest.fixture
def host_collector(procfs, missing_fields):
    return HostCollector(procfs.kernel_paths, missing_fields)


def test_rates_are_null_without_baseline(host_collector):
    first_sample = host_collector.collect_metrics(10.0, is_periodic=True)
    assert first_sample["cpu"]["percent"] is first_sample["cpu"]["per_core_percent"] is None
    assert first_sample["disk"]["read_bytes_per_second"] is None
    assert first_sample["network"]["sent_bytes_per_second"] is None
    assert first_sample["memory"]["total_bytes"] == 16_000_000 * 1024


def test_cpu_percentages_are_computed_from_tick_deltas(procfs, host_collector):
    host_collector.collect_metrics(10.0, is_periodic=True)
    procfs.set_cpu_ticks([100, 20, 30, 50, 0, 0, 0, 0], [10, 0, 0, 130, 40, 0, 0, 20])
    procfs.set_pressure(500_000)
    cpu = host_collector.collect_metrics(12.0, is_periodic=True)["cpu"]
    assert (cpu["percent"], cpu["iowait_percent"], cpu["steal_percent"]) == (40, 10, 5)
    assert cpu["per_core_percent"] == [75, 5]
    assert (cpu["load_1m"], cpu["pressure_percent"], cpu["busy_seconds"]) == (1.5, 25, 1.6)


def test_used_memory_is_total_minus_available(host_collector):
    memory = host_collector.collect_metrics(10.0, is_periodic=True)["memory"]
    assert (memory["used_bytes"], memory["swap_used_bytes"]) == (6_000_000 * 1024, 500_000 * 1024)


def test_event_samples_do_not_change_periodic_baseline(procfs, host_collector):
    host_collector.collect_metrics(10.0, is_periodic=True)
    procfs.set_network_counters(eth0=(900, 0))
    host_collector.collect_metrics(10.900, is_periodic=False)
    assert host_collector.collect_metrics(10.901, is_periodic=False)["window_seconds"] == 0.901
    procfs.set_network_counters(eth0=(1000, 0))
    periodic_sample = host_collector.collect_metrics(11.0, is_periodic=True)
    assert periodic_sample["window_seconds"] == 1
    assert periodic_sample["network"]["received_bytes_per_second"] == 1000


def test_event_right_after_first_sample_has_null_rates(host_collector):
    host_collector.collect_metrics(10.0, is_periodic=True)
    assert (
        host_collector.collect_metrics(10.001, is_periodic=False)["network"]["received_bytes_per_second"]
        is None
    )


def test_decreasing_counter_has_null_rate(procfs, host_collector):
    procfs.set_network_counters(eth0=(5000, 5000))
    host_collector.collect_metrics(10.0, is_periodic=True)
    procfs.set_network_counters(eth0=(10, 6000))
    network = host_collector.collect_metrics(11.0, is_periodic=True)["network"]
    assert (network["received_bytes_per_second"], network["sent_bytes_per_second"]) == (None, 1000)


def test_new_disk_causes_no_rate_spike(procfs, host_collector):
    host_collector.collect_metrics(10.0, is_periodic=True)
    procfs.write_files({"sys/block/sdb/size": 1})
    procfs.set_disk_counters(sda=(2, 0, 0), sdb=(10**9, 0, 0))
    assert host_collector.collect_metrics(11.0, is_periodic=True)["disk"]["read_bytes_per_second"] == 1024


def test_partitions_and_stacked_devices_are_counted_once(procfs, host_collector):
    procfs.write_files({"sys/block/dm0/slaves/sda1": "", "sys/block/loop0/size": 1})
    names = ("sda", "sda1", "dm0", "loop0")
    procfs.set_disk_counters(**dict.fromkeys(names, (0, 0, 0)))
    host_collector.collect_metrics(10.0, is_periodic=True)
    procfs.set_disk_counters(**dict.fromkeys(names, (2000, 4000, 500)))
    disk = host_collector.collect_metrics(11.0, is_periodic=True)["disk"]
    assert (disk["read_bytes_per_second"], disk["write_bytes_per_second"]) == (1_024_000, 2_048_000)
    assert disk["busy_percent"] == 50


def test_bonded_interfaces_are_counted_once(procfs, host_collector):
    procfs.write_files({"sys/class/net/eth1/device/x": "", "sys/class/net/bond0/lower_eth0": ""})
    procfs.set_network_counters(lo=(7, 7), eth0=(100, 10), eth1=(200, 20), bond0=(300, 30), docker0=(50, 5))
    network = host_collector.collect_metrics(10.0, is_periodic=True)["network"]
    assert (network["received_bytes"], network["sent_bytes"]) == (300, 30)


@pytest.mark.parametrize(
    ("file", "section"),
    [("stat", "cpu"), ("meminfo", "memory"), ("diskstats", "disk"), ("net/dev", "network")],
)
def test_collector_failure_is_isolated_and_reported_once(
    procfs, host_collector, missing_fields, file, section
):
    (procfs.directory / "proc" / file).unlink()
    sample = host_collector.collect_metrics(10.0, is_periodic=True)
    assert [name for name in ("cpu", "memory", "disk", "network") if sample[name] is None] == [section]
    assert "No such file" in missing_fields.drain_reasons()[section]
    host_collector.collect_metrics(11.0, is_periodic=True)
    assert missing_fields.drain_reasons() == {}


def test_missing_pressure_file_does_not_affect_other_metrics(procfs, host_collector):
    (procfs.directory / "proc/pressure/cpu").unlink()
    cpu = host_collector.collect_metrics(10.0, is_periodic=True)["cpu"]
    assert (cpu["pressure_seconds"], cpu["cores"]) == (None, 2)


def test_temperature_is_maximum_of_chip_sensors(procfs, host_collector):
    chip = "sys/class/hwmon/hwmon0"
    procfs.write_files(
        {f"{chip}/name": "k10temp\n", f"{chip}/temp1_input": 45500, f"{chip}/temp3_input": 71250}
    )
    host_collector.refresh_if_due(10.0, timeout=30)
    [temperature] = host_collector.collect_metrics(10.0, is_periodic=True)["temperatures"]
    assert (temperature["sensor"], temperature["celsius"]) == ("k10temp", 71.2)


def test_free_space_is_read_for_each_storage_mount(procfs, host_collector):
    procfs.write_files({"proc/self/mountinfo": f"1 0 8:1 / {procfs.directory} rw - ext4 /dev/sda1 rw\n"})
    host_collector.refresh_if_due(10.0, timeout=30)
    [usage] = host_collector.collect_metrics(10.0, is_periodic=True)["filesystems"]
    assert usage["mount"] == str(procfs.directory)
    assert 0 < usage["free_bytes"] <= usage["total_bytes"]


def test_storage_mounts_exclude_duplicates_and_pseudo_filesystems():
    mountinfo = (
        b"1 0 0:50 / / rw - overlay overlay rw\n"
        b"2 1 0:4 / /proc rw - proc proc rw\n"
        b"3 1 8:1 / /my\\040data rw shared:1 - ext4 /dev/sda1 rw\n"
        b"4 1 8:1 /sub /mnt/bound/again rw - ext4 /dev/sda1 rw\n"
    )
    assert [mount.mount_point for mount in select_storage_mounts(parse_mountinfo(mountinfo))] == [
        "/",
        "/my data",
    ]


def test_hung_task_blocks_one_thread_and_no_other_task(missing_fields):
    release = threading.Event()
    hung_calls = []

    def hang_until_released():
        hung_calls.append(1)
        release.wait()

    tasks = {"nfs": hang_until_released, "local": lambda: {"free_bytes": 1}}
    collector = BackgroundCollector("filesystems", lambda: tasks, missing_fields)
    start_refresh_thread([collector])
    wait_until(lambda: hung_calls)
    for _ in range(3):
        start_refresh_thread([collector]).join()
    release.set()
    assert len(hung_calls) == 1
    assert [result["free_bytes"] for result, _ in collector.get_latest_results(0)] == [1]
    assert missing_fields.drain_reasons() == {"filesystems: nfs": "the previous read has not returned"}


def test_multi_page_kernel_file_is_read_completely():
    lines = KernelFile("/proc/self/smaps").read().splitlines()
    assert len(lines) > 500
    assert lines[-1].startswith(b"VmFlags")


def test_shared_memory_counts_as_used_memory(missing_fields):
    collector = HostCollector(KernelPaths(), missing_fields)

    def measure_increase():
        baseline_bytes = collector.collect_metrics(0, is_periodic=True)["memory"]["used_bytes"]
        with mmap.mmap(-1, 2**30, flags=mmap.MAP_SHARED | mmap.MAP_POPULATE):
            return collector.collect_metrics(0, is_periodic=True)["memory"]["used_bytes"] - baseline_bytes

    # Retried, because other processes also change the host's used memory.
    assert wait_until(lambda: measure_increase() == pytest.approx(2**30, rel=0.2))
