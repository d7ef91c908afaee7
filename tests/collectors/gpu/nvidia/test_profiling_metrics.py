"""SM and tensor activity, and PCIe and NVLink traffic, through the real pynvml."""

import pytest

from tests.support import nvml

MIB = 2**20
PCIE_SENT_FIELD = "pcie_sent_bytes_per_second"
TRAFFIC_FIELDS = [
    f"{link}_{direction}_bytes_per_second"
    for link in ("pcie", "nvlink")
    for direction in ("sent", "received")
]


@pytest.fixture
def harness(sandbox, mock_gpus):
    mock_gpus.install_gpus(1)
    with nvml.NvidiaCollectorHarness(sandbox.env) as instance:
        yield instance


def wait_for_field(harness, field):
    return harness.wait_for_metrics(lambda metrics: metrics[0].get(field) is not None)[0]


def test_profiling_metrics_have_schema_units_and_directions(mock_gpus, harness):
    mock_gpus.set(0, gpm=1, gpm_2=71.26, gpm_5=33, gpm_20=1, gpm_21=2, gpm_61=3, gpm_60=4)
    gpu = wait_for_field(harness, "sm_active_percent")
    assert (gpu["sm_active_percent"], gpu["tensor_active_percent"]) == (71.3, 33)
    assert [gpu[field] / MIB for field in TRAFFIC_FIELDS] == [1, 2, 3, 4]
    assert not any(f"gpus.{field}" in harness.missing.reasons for field in TRAFFIC_FIELDS)


@pytest.mark.parametrize("value", [None, "nan", "inf", -1])
def test_invalid_profiling_metric_is_null(mock_gpus, harness, value):
    mock_gpus.set(0, gpm=1, gpm_2=50, gpm_5=value)
    assert wait_for_field(harness, "sm_active_percent").get("tensor_active_percent") is None


def test_profiling_recovers_after_failed_sample(mock_gpus, harness):
    mock_gpus.set(0, gpm=1, gpm_2=50)
    wait_for_field(harness, "sm_active_percent")
    mock_gpus.set(nvmlGpmSampleGet=nvml.UNKNOWN)
    harness.wait_for_metrics(lambda metrics: metrics[0].get("sm_active_percent") is None)
    mock_gpus.set(nvmlGpmSampleGet=None)
    assert wait_for_field(harness, "sm_active_percent")["sm_active_percent"] == 50


def test_gpu_without_profiling_reports_traffic_from_counters_of_all_links(mock_gpus, harness):
    for field, rate in {197: 1_024_000, 198: 2_048_000, 138: 3000, 139: 4000}.items():
        mock_gpus.set(0, **{f"field_{field}": 0, f"field_{field}_rate": rate})
    expected = pytest.approx([1_024_000, 2_048_000, 3_072_000, 4_096_000], rel=0.05)
    [gpu] = harness.wait_for_metrics(
        lambda metrics: [metrics[0].get(field) or 0 for field in TRAFFIC_FIELDS] == expected
    )
    assert gpu.get("sm_active_percent") is None
    assert "Hopper" in harness.missing.reasons["gpus.sm_active_percent"]


def test_traffic_falls_back_to_counters_when_profiling_fails(mock_gpus, harness):
    mock_gpus.set(0, gpm=1, nvmlGpmSampleGet=nvml.NO_PERMISSION, field_197=5)
    assert wait_for_field(harness, PCIE_SENT_FIELD)[PCIE_SENT_FIELD] == 0


def test_slow_call_does_not_distort_rate(mock_gpus, harness):
    mock_gpus.set(0, field_197=0, field_197_rate=10**6, nvmlDeviceGetPowerUsage="slow")
    rates = set()

    def record_rate(metrics):
        rates.add(metrics[0][PCIE_SENT_FIELD])
        return len(mock_gpus.list_caller_pids("nvmlDeviceGetFieldValues")) > 6

    harness.wait_for_metrics(record_rate)
    assert all(0.6e6 < rate < 1.6e6 for rate in rates - {None})
    assert rates - {None}


def test_failed_field_value_is_null(mock_gpus, harness):
    mock_gpus.set(0, field_197=5)
    rates = [wait_for_field(harness, PCIE_SENT_FIELD).get(field) for field in TRAFFIC_FIELDS]
    assert rates == [0, None, None, None]


def test_counter_with_32_bits_has_null_rate(mock_gpus, harness):
    mock_gpus.set(0, field_197=5, field_198=5, field_198_type=1)
    assert wait_for_field(harness, PCIE_SENT_FIELD).get("pcie_received_bytes_per_second") is None
    assert "32 bits" in harness.missing.reasons["gpus.pcie_received_bytes_per_second"]


def test_decreasing_counter_has_null_rate(mock_gpus, harness):
    mock_gpus.set(0, field_197=10**15)
    wait_for_field(harness, PCIE_SENT_FIELD)
    counts = iter(range(10**14, 0, -1))

    def decrease_counter(metrics):
        mock_gpus.set(0, field_197=next(counts))
        return metrics[0][PCIE_SENT_FIELD] != 0

    [gpu] = harness.wait_for_metrics(decrease_counter)
    assert gpu[PCIE_SENT_FIELD] is None
