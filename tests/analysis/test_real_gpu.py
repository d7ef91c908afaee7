"""Findings and verdicts on a real GPU that no other process uses. Run with `make test-gpu`."""

import pytest

pytestmark = pytest.mark.gpu

TRAINER_SCRIPT = """
import time, torch
from torch import nn
from torch.utils.data import DataLoader

device, width, retained_tensors = "cuda", 4096, []
on_load = on_step = on_epoch = lambda: None
{}
class IndexDataset:
    def __len__(self): return 10**6
    def __getitem__(self, index):
        on_load()
        return index

model = nn.Sequential(*(nn.Linear(width, width) for _ in range(2))).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
inputs = torch.randn(width, width, device=device)
loader = DataLoader(IndexDataset())
for epoch in range(6):
    on_epoch()
    deadline = time.monotonic() + 1.5
    for _ in loader:
        optimizer.zero_grad()
        loss = model(inputs).square().mean()
        loss.backward()
        optimizer.step()
        loss.item()
        on_step()
        if time.monotonic() > deadline: break
"""
ALLOCATE_CODE = "lambda: retained_tensors.append(torch.empty({}, dtype=torch.uint8, device=device))"
FAULT_CODE_BY_KIND = {
    None: "",
    "input_bound": "on_load = lambda: time.sleep(0.05)",
    "gpu_idle": "device, width = 'cpu', 512",
    "memory_leak": f"on_step = {ALLOCATE_CODE.format(2**24)}",
    "gpu_memory_full": f"({ALLOCATE_CODE.format('torch.cuda.mem_get_info()[0] - 3 * 2**29')})()",
}


@pytest.mark.parametrize("kind", FAULT_CODE_BY_KIND)
def test_injected_fault_is_first_finding(sandbox, kind):
    sandbox.run_instrumented(
        TRAINER_SCRIPT.format(FAULT_CODE_BY_KIND[kind]), env={"CUDA_VISIBLE_DEVICES": "0"}
    )
    [run] = sandbox.summarize_runs()
    assert [finding["kind"] for finding in run["findings"][:1]] == ([kind] if kind else [])


def test_gpu_out_of_memory_is_reported_as_failure_cause(sandbox):
    sandbox.run_instrumented(TRAINER_SCRIPT.format(f"on_step = {ALLOCATE_CODE.format(2**30)}"), status=1)
    [run] = sandbox.summarize_runs()
    assert run["verdict"].endswith("the GPU ran out of memory.")
    assert run["findings"][0]["kind"] == "gpu_memory_full"


def test_device_assert_is_reported_as_application_error(sandbox):
    fault_code = "on_step = lambda: epoch and inputs[torch.tensor([width], device=device)].sum().item()"
    sandbox.run_instrumented(TRAINER_SCRIPT.format(fault_code), status=None)
    [run] = sandbox.summarize_runs()
    assert run["status"] == "failed"
    findings = [(finding["kind"], finding["severity"]) for finding in run["findings"]]
    assert findings == [("gpu_error", "warning")]
