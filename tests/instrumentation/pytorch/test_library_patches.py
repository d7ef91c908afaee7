"""Hand-written loops over the real accelerate, DeepSpeed, torchdata, FSDP2 and safetensors."""

import json
import sys

import pytest
from pytest import approx

from tests.support.sandbox import get_step_table
from tests.support.training_scripts import PLAIN_LOOP_PRELUDE, build_script

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]


def run_ranks(sandbox, code, rank_count):
    (sandbox.directory / "train.py").write_text(build_script(PLAIN_LOOP_PRELUDE, code))
    result = sandbox.run_sysmon("run", "--", *TORCHRUN, "--nproc-per-node", rank_count, "train.py")
    assert "a hook failed" not in result.stderr
    return result.stdout


def get_phases(run, name):
    return [phase for epoch in run["epochs"] for phase in epoch["phases"] if phase["phase"] == name]


def test_accelerate_records_undivided_loss_and_complete_validation(sandbox):
    code = """
        from accelerate import Accelerator
        accelerator = Accelerator(gradient_accumulation_steps=4, cpu=True)
        model, opt, train, val = accelerator.prepare(model, opt, train, val)
        for epoch in range(2):
            for batch in train:
                with accelerator.accumulate(model):
                    accelerator.backward(loss_of(batch) * 0 + 8)
                    opt.step()
                    opt.zero_grad()
            for batch in val: time.sleep(0.2)
            accelerator.save_state("state")
    """
    sandbox.run_instrumented(build_script(PLAIN_LOOP_PRELUDE, code))
    [run] = sandbox.summarize_runs()
    phases = [("train", 3), ("validate", 3), ("checkpoint", 0)]
    assert get_step_table(run) == [(epoch, *phase) for epoch in range(2) for phase in phases]
    totals = [(phase["samples"], phase["metrics"]) for phase in get_phases(run, "train")]
    assert totals == [(38, {"loss": 8})] * 2
    assert all(phase["duration_seconds"] >= 0.6 for phase in get_phases(run, "validate"))
    assert len(sandbox.read_records(trigger="phase_start", phase="checkpoint")) == 2


def test_prefetched_validation_includes_last_batch(sandbox):
    code = """
        def prefetch(loader):
            batches = iter(loader)
            previous = next(batches)
            for batch in batches:
                yield previous
                previous = batch
            yield previous
        for epoch in range(2):
            for batch in train: step(batch)
            for batch in prefetch(val): time.sleep(0.2)
    """
    sandbox.run_instrumented(build_script(PLAIN_LOOP_PRELUDE, code))
    validations = get_phases(sandbox.summarize_runs()[0], "validate")
    assert [(phase["steps"], phase["duration_seconds"] >= 0.6) for phase in validations] == [(3, True)] * 2


def test_accelerate_dispatcher_records_epochs_on_each_rank(sandbox):
    code = """
        from accelerate import Accelerator
        class Stream(IterableDataset):
            def __iter__(self): return iter(data(160).dataset)
        accelerator = Accelerator(cpu=True)
        model, opt, loader = accelerator.prepare(model, opt, DataLoader(Stream(), batch_size=8))
        assert type(loader).__name__ == "DataLoaderDispatcher"
        for _ in range(3):
            for batch in loader:
                accelerator.backward(loss_of(batch))
                opt.step()
                opt.zero_grad()
    """
    run_ranks(sandbox, code, 2)
    [run] = sandbox.summarize_runs()
    assert get_step_table(run) == [(epoch, "train", 10) for epoch in range(3)]
    assert [phase["samples"] for phase in get_phases(run, "train")] == [160] * 3


@pytest.mark.parametrize("accumulation_count", [1, 2])
def test_deepspeed_zero_records_exact_steps_and_unscaled_loss(sandbox, accumulation_count):
    code = f"""
        import json, deepspeed, deepspeed.comm.torch
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # Avoids compiling a C++ extension.
        deepspeed.comm.torch.build_shm_op = lambda: None
        type(deepspeed.get_accelerator()).is_fp16_supported = lambda self: True
        groups = [{{"params": list(model[0].parameters())}}, {{"params": list(model[3].parameters())}}]
        config = {{
            "train_micro_batch_size_per_gpu": 4, "gradient_accumulation_steps": {accumulation_count},
            "zero_optimization": {{"stage": 2, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000}},
            "fp16": {{"enabled": True, "initial_scale_power": 17, "hysteresis": 1}},
        }}
        engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(groups), config=config)
        train, means = data(40), []
        for epoch in range(2):
            losses = []
            for inputs, targets in train:
                loss = nn.functional.mse_loss(engine(inputs.half()).float(), targets)
                engine.backward(loss)
                engine.step()
                losses.append(loss.item())
            means.append(sum(losses) / len(losses))
        engine.save_checkpoint("checkpoint")
        print("RESULT", json.dumps([engine.global_steps, engine.skipped_steps, means]))
    """
    stdout = run_ranks(sandbox, code, 1)
    step_count, skipped_count, means = json.loads(stdout.partition("RESULT")[2].splitlines()[0])
    [run] = sandbox.summarize_runs()
    assert run["steps"] == step_count == 20 // accumulation_count
    assert skipped_count > 0
    expected = [{"loss": approx(mean)} for mean in means]
    assert [phase["metrics"] for phase in get_phases(run, "train")] == expected
    assert len(sandbox.read_records(trigger="phase_start", phase="checkpoint")) == 1


def test_fsdp2_records_steps_loss_and_one_checkpoint_per_save(sandbox):
    code = """
        import torch.distributed.checkpoint as dcp
        from torch.distributed.fsdp import fully_shard
        torch.distributed.init_process_group("gloo")
        model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 2))
        fully_shard(model, mesh=torch.distributed.init_device_mesh("cpu", (2,)))
        opt = torch.optim.AdamW(model.parameters())
        for epoch in range(2):
            for index, batch in enumerate(train):
                ((model(batch[0]).sum() * 0 + 8) / 2).backward()
                if index % 2:
                    opt.step()
                    opt.zero_grad()
            dcp.save(model.state_dict(), checkpoint_id=f"epoch_{epoch}")
        torch.distributed.destroy_process_group()
    """
    run_ranks(sandbox, code, 2)
    [run] = sandbox.summarize_runs()
    assert get_step_table(run) == [
        (0, "train", 5),
        (0, "checkpoint", 0),
        (1, "train", 5),
        (1, "checkpoint", 0),
    ]
    totals = [(phase["samples"], phase["metrics"]) for phase in get_phases(run, "train")]
    assert totals == [(76, {"loss": 8})] * 2
    assert len(sandbox.read_records(trigger="phase_start", phase="checkpoint")) == 2


def test_each_checkpoint_format_records_one_phase_per_save(sandbox):
    code = """
        import io, torch.distributed.checkpoint as dcp
        from safetensors.torch import save_file, save_model
        def save_to_file_object(state):
            with open("object.pt", "wb") as file: torch.save(state, file)
        saves = [
            lambda state: dcp.save_state_dict(state, dcp.FileSystemWriter("distributed"), no_dist=True),
            lambda state: save_file(state, "state.safetensors"),
            lambda state: save_model(model, "model.safetensors"),
            lambda state: torch.save(state, "model.pt"),
            lambda state: torch.save(state, "legacy.pt", _use_new_zipfile_serialization=False),
            save_to_file_object,
            lambda state: torch.save(state, io.BytesIO()),
        ]
        for save in saves:
            for batch in train: step(batch)
            save(model.state_dict())
    """
    sandbox.run_instrumented(build_script(PLAIN_LOOP_PRELUDE, code), "--on", "default,phase_start")
    checkpoints = sandbox.read_records(trigger="phase_start", phase="checkpoint")
    assert [record["epoch"] for record in checkpoints] == list(range(6))


def test_sharded_grad_scaler_records_unscaled_loss(sandbox):
    code = """
        from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
        scaler = ShardedGradScaler("cpu")
        for batch in train:
            scaler.scale(loss_of(batch) * 0 + 8).backward()
            opt.step()
    """
    sandbox.run_instrumented(build_script(PLAIN_LOOP_PRELUDE, code))
    assert sandbox.summarize_runs()[0]["phases"][0]["metrics"] == {"loss": 8}


def test_stateful_data_loader_records_epochs_and_data_wait_after_resume(sandbox):
    code = """
        from torchdata.stateful_dataloader import StatefulDataLoader
        first, resumed = (StatefulDataLoader(train.dataset, 4) for _ in range(2))
        list(itertools.islice(first, 6))
        resumed.load_state_dict(first.state_dict())
        for epoch in range(3, 5):
            for batch in resumed: step(batch)
    """
    sandbox.run_instrumented(build_script(PLAIN_LOOP_PRELUDE, code))
    [run] = sandbox.summarize_runs()
    assert get_step_table(run) == [(3, "train", 4), (4, "train", 10)]
    counts = [(phase["samples"], phase["events"]["data_wait"]["count"]) for phase in get_phases(run, "train")]
    assert counts == [(14, 4), (38, 10)]
