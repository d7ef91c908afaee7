"""Unmodified trainings on a GPU: `make test-gpu`. An epoch has 10 batches."""

import sys

import pytest
from pytest import approx

from tests.support.sandbox import get_step_table
from tests.support.training_scripts import LIGHTNING_PRELUDE, PLAIN_LOOP_PRELUDE, build_script

pytestmark = pytest.mark.gpu

GPU_SCRIPT_PREFIX = build_script(
    PLAIN_LOOP_PRELUDE,
    """
    model.cuda()
    train, losses = data(40, pin_memory=True), []

    def loss_of(batch):
        x, y = (tensor.cuda(non_blocking=True) for tensor in batch)
        return nn.functional.mse_loss(model(x), y)

    def step(batch):
        opt.zero_grad()
        (loss := loss_of(batch)).backward()
        opt.step()
        return loss
    """,
)
TRAINING_LOOP = """
for epoch in range(2):
    for batch in train:
        losses.append(step(batch).detach().clone())
print(torch.stack(losses[-10:]).double().mean().item(), sum(p.sum() for p in model.parameters()).item())
"""
GRAPH_SETUP = """
    x, y = torch.ones(4, 4, device="cuda"), torch.ones(4, 1, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3): step((x, y))
    opt.zero_grad()
    graph = torch.cuda.CUDAGraph()
"""
STEP_VARIANTS = {
    "plain": "",
    "mixed precision": """
    scaler = torch.amp.GradScaler(init_scale=4)
    def step(batch):
        opt.zero_grad()
        with torch.autocast("cuda"):
            loss = loss_of(batch)
        scaler.scale(loss).backward()
        scaler.step(opt)
        scaler.update()
        return loss
    """,
    "NCCL": """
    import atexit
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("nccl", f"file://{os.getcwd()}/{os.getpid()}", rank=0, world_size=1)
    atexit.register(torch.distributed.destroy_process_group)
    model = nn.parallel.DistributedDataParallel(model)
    """,
    "compiled into graphs": """
    model = torch.compile(model, mode="reduce-overhead")
    """,
    "a captured step": GRAPH_SETUP
    + """
    with torch.cuda.graph(graph):
        time.sleep(0.6)  # Capturing a large model takes longer than the send interval.
        loss = step((x, y))
    def step(batch):
        x.copy_(batch[0])
        y.copy_(batch[1])
        graph.replay()
        return loss
    """,
    "a captured backward pass": GRAPH_SETUP
    + """
    with torch.cuda.graph(graph):
        time.sleep(0.6)
        (loss := loss_of((x, y))).backward()
    def step(batch):
        x.copy_(batch[0])
        y.copy_(batch[1])
        graph.replay()
        opt.step()
        return loss
    """,
}


@pytest.mark.parametrize("variant", STEP_VARIANTS)
def test_gpu_training_is_unchanged_and_steps_and_loss_are_recorded(sandbox, variant):
    result = sandbox.run_instrumented(build_script(GPU_SCRIPT_PREFIX, STEP_VARIANTS[variant]) + TRAINING_LOOP)
    assert "sysmon:" not in result.stderr
    assert result.stdout == sandbox.run(sys.executable, "train.py").stdout
    [run] = sandbox.summarize_runs()
    assert [row for row in get_step_table(run) if row[0] is not None] == [(0, "train", 10), (1, "train", 10)]
    [train_phase] = run["epochs"][1]["phases"]
    assert train_phase["samples"] == 40
    assert train_phase["metrics"]["loss"] == approx(float(result.stdout.split()[0]))


def test_steps_do_not_wait_for_queued_gpu_work(sandbox):
    code = """
        batches = iter(data(400, pin_memory=True))
        for _ in range(3): step(next(batches))
        torch.cuda._sleep(10**10)
        sleep_end_event = torch.cuda.current_stream().record_event()
        for _ in range(10):
            step(next(batches))
            time.sleep(0.06)  # Exceeds the send interval, so that each step is sent.
        assert not sleep_end_event.query()
    """
    sandbox.run_instrumented(build_script(GPU_SCRIPT_PREFIX, code))
    [run] = sandbox.summarize_runs()
    assert get_step_table(run) == [(0, "train", 13)]


def test_script_run_does_not_invalidate_graph_capture(sandbox):
    sandbox.start_daemon()
    code = """
    from sysmon.integrations.pytorch import Listener
    with sysmon.Run("explicit") as run, Listener(run, model), run.phase("train"):
        run.step()
        run.step({"loss": torch.full((), 2.0, device="cuda")})
        with torch.cuda.graph(graph):
            time.sleep(0.6)
            run.step({"loss": step((x, y))})
        graph.replay()
    """
    sandbox.run_python(build_script(GPU_SCRIPT_PREFIX, GRAPH_SETUP + code))
    assert sandbox.summarize_runs()[0]["phases"][0]["metrics"] == {"loss": 2}


def test_lightning_records_metrics_from_gpu(sandbox):
    code = """
        # Lightning's cluster detection raises where mpi4py is installed without an MPI library.
        from lightning.pytorch.plugins.environments import LightningEnvironment
        plugins = [LightningEnvironment()]
        trainer(accelerator="gpu", devices=1, max_epochs=2, plugins=plugins).fit(Model(), train, val)
    """
    sandbox.run_instrumented(build_script(LIGHTNING_PRELUDE, code))
    [run] = sandbox.summarize_runs()
    train_phase, validate_phase, _ = run["epochs"][1]["phases"]
    assert (train_phase["steps"], train_phase["metrics"]["by_epoch"]) == (10, 1)
    assert train_phase["metrics"]["size"] == approx((36 * 4 + 2 * 2) / 38)
    assert (validate_phase["steps"], validate_phase["metrics"]) == (3, {"val_score": 11})
