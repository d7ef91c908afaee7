"""InfiniBand counters, read from a fake sysfs."""

from time import monotonic

import pytest

from sysmon.collectors.host.host import HostCollector
from sysmon.collectors.host.rdma import RdmaCollector
from sysmon.collectors.missing_fields import MissingFields
from tests.support.fake_procfs import FakeProcfs


@pytest.fixture
def procfs(tmp_path):
    return FakeProcfs(tmp_path)


def set_port_counters(procfs, received, sent, adapter="mlx5_0", port=1):
    directory = f"sys/class/infiniband/{adapter}/ports/{port}/counters"
    procfs.write_files(
        {f"{directory}/port_rcv_data": f"{received}\n", f"{directory}/port_xmit_data": f"{sent}\n"}
    )
    return procfs.directory / directory


def read_ports(collector):
    return [task() for task in collector.list_tasks().values()]


def collect_host_metrics(procfs):
    host_collector = HostCollector(procfs.kernel_paths, MissingFields())
    host_collector.refresh_if_due(monotonic(), timeout=30)
    return host_collector.collect_metrics(monotonic(), is_periodic=True)


def test_port_counters_are_converted_from_words_to_bytes(procfs):
    set_port_counters(procfs, 10, 20)
    set_port_counters(procfs, 30, 40, port=2)
    ports = [
        (port["port"], port["received_bytes"], port["sent_bytes"])
        for port in collect_host_metrics(procfs)["rdma"]
    ]
    assert ports == [("mlx5_0/1", 40, 80), ("mlx5_0/2", 120, 160)]


def test_efa_bytes_are_read_from_hw_counters(procfs):
    directory = "sys/class/infiniband/rdmap16s27/ports/1/hw_counters"
    procfs.write_files({f"{directory}/rx_bytes": "1001\n", f"{directory}/tx_bytes": f"{2**32 - 1}\n"})
    [port] = collect_host_metrics(procfs)["rdma"]
    assert (port["received_bytes"], port["sent_bytes"]) == (1001, 2**32 - 1)


def test_host_without_infiniband_has_no_ports(procfs):
    assert collect_host_metrics(procfs)["rdma"] == []


def test_ip_over_infiniband_is_counted_once(procfs):
    set_port_counters(procfs, 1000, 1000)
    for name in ("ib0", "ib0.8001"):
        procfs.write_files({f"sys/class/net/{name}/type": 32, f"sys/class/net/{name}/device/x": ""})
    procfs.set_network_counters(**{"eth0": (5, 5), "ib0": (3000, 3000), "ib0.8001": (1000, 1000)})
    metrics = collect_host_metrics(procfs)
    assert (metrics["network"]["sent_bytes"], metrics["rdma"][0]["sent_bytes"]) == (5, 4000)


def test_rate_is_null_at_first_sample_and_then_bytes_per_second(procfs):
    set_port_counters(procfs, 0, 0)
    collector = RdmaCollector(procfs.kernel_paths, MissingFields())
    start_time = monotonic()
    assert read_ports(collector)[0]["sent_bytes_per_second"] is None
    first_read_end_time = monotonic()
    set_port_counters(procfs, 0, 10**6)
    second_read_start_time = monotonic()
    [port] = read_ports(collector)
    max_seconds = monotonic() - start_time
    min_seconds = second_read_start_time - first_read_end_time
    assert 4e6 / max_seconds <= port["sent_bytes_per_second"] <= 4e6 / min_seconds
    assert port["received_bytes_per_second"] == 0


def test_decreasing_counter_has_null_rate(procfs):
    set_port_counters(procfs, 500, 500)
    collector = RdmaCollector(procfs.kernel_paths, MissingFields())
    read_ports(collector)
    set_port_counters(procfs, 500, 3)
    [port] = read_ports(collector)
    assert (port["received_bytes_per_second"], port["sent_bytes_per_second"]) == (0, None)


@pytest.mark.parametrize("text", [None, "N/A (no PMA)", 2**32 - 1, 2**64 - 1])
def test_invalid_or_saturated_counter_nulls_only_its_fields(procfs, text):
    set_port_counters(procfs, 5, 5)
    missing_fields = MissingFields()
    collector = RdmaCollector(procfs.kernel_paths, missing_fields)
    read_ports(collector)
    directory = set_port_counters(procfs, 5, text)
    if text is None:
        (directory / "port_xmit_data").unlink()
    [port] = read_ports(collector)
    assert (port["received_bytes"], port["sent_bytes"], port["sent_bytes_per_second"]) == (20, None, None)
    assert list(missing_fields.reasons) == ["rdma: mlx5_0/1"]


def test_adapter_is_discovered_after_startup(procfs):
    collector = RdmaCollector(procfs.kernel_paths, MissingFields())
    read_ports(collector)
    set_port_counters(procfs, 1, 1)
    assert [port["port"] for port in read_ports(collector)] == ["mlx5_0/1"]
