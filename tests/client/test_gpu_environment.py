"""The GPU environment that a trainer reports, with the real PyTorch and with a mock of `torch.cuda`."""

import sys
from types import SimpleNamespace

import pytest

from sysmon.client.gpu_environment import read_gpu_environment
from sysmon.protocol.gpu_environment import ALLOCATOR_FIELDS
from tests.support import nvml
from tests.support.sandbox import ROOT


class Cuda:
    """A mock of `torch.cuda`. Each device is a tuple of allocated, reserved and peak allocated bytes."""

    def __init__(self, *devices):
        self.devices = list(devices)
        self.query_count = 0

    def is_initialized(self):
        return bool(self.devices)

    def device_count(self):
        self.query_count += 1
        return len(self.devices)

    def memory_stats_as_nested_dict(self, index):
        allocated, reserved, peak = self.devices[index]
        return {
            "allocated_bytes": {"all": {"current": allocated, "peak": peak}},
            "reserved_bytes": {"all": {"current": reserved, "peak": reserved}},
        }

    def get_device_properties(self, index):
        return SimpleNamespace(uuid=nvml.get_gpu_uuid(index).removeprefix("GPU-"))


def read_environment_with_cuda(monkeypatch, cuda):
    monkeypatch.setitem(sys.modules, "torch.cuda", cuda)
    return read_gpu_environment({})


def run_trainer(sandbox, code, **options):
    prelude = (
        "from tests.client.test_gpu_environment import Cuda\ncuda = sys.modules['torch.cuda'] = Cuda()\n"
    )
    sandbox.start_daemon("--interval", 0)
    sandbox.wait_for_record("hardware")
    sandbox.run_python(f"sys.path.append({str(ROOT)!r})\n{prelude}{code}", **options)
    return {record["trigger"]: record for record in sandbox.read_event_snapshots()}


def test_visible_devices_variable_is_sent_if_empty_and_omitted_if_unset():
    environment = read_gpu_environment(
        {"CUDA_VISIBLE_DEVICES": "", "ROCR_VISIBLE_DEVICES": "1", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    )
    assert (environment["cuda"], environment["rocr"], environment["pci_order"]) == ("", "1", True)
    assert "hip" not in environment


@pytest.mark.parametrize(
    ("devices", "expected"), [(nvml.get_gpu_uuid(0), True), ("0,1", True), ("all", None)]
)
def test_container_device_list_marks_gpus_as_assigned(devices, expected):
    assert read_gpu_environment({"NVIDIA_VISIBLE_DEVICES": devices}).get("assigned") is expected


def test_undecodable_device_list_is_converted_to_valid_utf8():
    assert (
        read_gpu_environment({"CUDA_VISIBLE_DEVICES": "0,\udcff" * 9000})["cuda"].encode().startswith(b"0,")
    )


def test_allocator_stats_are_summed_and_only_used_gpus_are_listed(monkeypatch):
    environment = read_environment_with_cuda(monkeypatch, Cuda((1, 20, 3), (0, 0, 0), (4, 50, 6)))
    assert environment["allocator"] == (5, 70, 9)
    assert environment["used"] == (nvml.get_gpu_uuid(0)[4:], nvml.get_gpu_uuid(2)[4:])


def test_allocator_is_not_queried_before_cuda_initialization(monkeypatch):
    cuda = Cuda()
    assert "allocator" not in read_environment_with_cuda(monkeypatch, cuda)
    assert cuda.query_count == 0


def test_allocator_stats_are_summed_without_device_uuids(monkeypatch):
    cuda = Cuda((1, 2, 3), (1, 2, 3))
    cuda.get_device_properties = lambda index: SimpleNamespace()
    environment = read_environment_with_cuda(monkeypatch, cuda)
    assert (environment["allocator"], environment.get("used")) == ((2, 4, 6), None)


@pytest.mark.parametrize("device_stats", [(None, None, None), ()])
def test_allocator_stats_are_omitted_if_one_gpu_fails(monkeypatch, device_stats):
    assert "allocator" not in read_environment_with_cuda(monkeypatch, Cuda((1, 2, 3), device_stats))


def test_allocator_stats_are_recorded_at_boundaries_after_cuda_initialization(sandbox):
    code = "with sysmon.Run() as run, run.epoch(0):\n    cuda.devices = [(1, 20, 3)]"
    records = run_trainer(sandbox, code)
    job = records["epoch_end"]["job"]
    assert records["epoch_start"]["job"].get("torch_allocated_bytes") is None
    assert [job[name] for name in ALLOCATOR_FIELDS] == [1, 20, 3]
    assert [job["ranks"][0][name] for name in ALLOCATOR_FIELDS] == [1, 20, 3]


def test_steps_do_not_query_allocator(sandbox):
    code = """
cuda.devices = [(1, 2, 3)]
with sysmon.Run() as run:
    initial_count = cuda.query_count
    for _ in range(100):
        run.step()
    run.emit("queries", metrics={"query_count": cuda.query_count - initial_count})
"""
    assert run_trainer(sandbox, code)["queries"]["activity"][0]["metrics"]["query_count"]["mean"] == 0


def test_pytorch_uuid_identifies_job_gpu_among_mixed_models(sandbox, mock_gpus):
    mock_gpus.set(0, name="Fake T400")
    code = "with sysmon.Run():\n    cuda.devices = [(0, 0, 0), (1, 2, 3)]"
    records = run_trainer(sandbox, code, env={"CUDA_VISIBLE_DEVICES": "0", "CUDA_DEVICE_ORDER": None})
    in_job_flags = [[gpu["in_job"] for gpu in records[event]["gpus"]] for event in ("run_start", "run_end")]
    assert in_job_flags == [[None, None], [False, True]]


def test_client_does_not_import_pytorch(sandbox):
    assert sandbox.run_python("sysmon.Run().close(); print('torch' in sys.modules)").stdout == "False\n"


def test_client_does_not_initialize_cuda_in_real_pytorch(sandbox):
    sandbox.start_daemon()
    result = sandbox.run_python("""
        import torch
        calls = []
        torch.cuda._lazy_init = torch.cuda.device_count = lambda: calls.append(1)
        with sysmon.Run() as run, run.epoch(0), run.phase("train"):
            run.step({"loss": torch.ones(())})
        print(calls, torch.cuda.is_initialized())
    """)
    assert result.stdout == "[] False\n"


def test_allocator_stats_match_real_pytorch_api(sandbox):
    result = sandbox.run_python(f"""
        sys.path.append({str(ROOT)!r})
        import torch
        from sysmon.client.gpu_environment import read_gpu_environment
        from tests.client.test_gpu_environment import Cuda
        native = Cuda((1, 20, 3))
        torch.cuda._initialized, torch.cuda._is_compiled = True, lambda: True
        torch._C._cuda_getDeviceCount = native.device_count
        torch._C._cuda_memoryStats = native.memory_stats_as_nested_dict
        torch.cuda._get_device_properties = native.get_device_properties
        environment, cuda = read_gpu_environment({{}}), torch.cuda
        print(*environment["used"], *environment["allocator"])
        print(cuda.memory_allocated(0), cuda.memory_reserved(0), cuda.max_memory_allocated(0))
    """)
    assert result.stdout.splitlines() == [f"{nvml.get_gpu_uuid(0)[4:]} 1 20 3", "1 20 3"]
