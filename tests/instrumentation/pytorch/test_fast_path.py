"""The loop detector's fast path gives the same results as its general path."""

import re

from tests.support.training_scripts import PLAIN_LOOP_PRELUDE, build_script

IRREGULAR_LOOP = """
    import os, random
    from sysmon.instrumentation.pytorch.loop_detector import TrainingLoopDetector as Detector
    general_steps = []
    original_update = Detector._update_fast_path
    def count_and_update(*arguments):
        general_steps.append(None)
        if os.environ["FAST"]:
            original_update(*arguments)
    Detector._update_fast_path = count_and_update
    generator = random.Random(5)
    other_optimizer = torch.optim.SGD(model.parameters(), lr=0)
    scaler = torch.amp.GradScaler("cpu")
    def backward(batch):
        (model(batch[0]).sum() * 0 + generator.random()).backward()
    irregular_steps = [
        lambda batch: None,
        backward,
        lambda batch: (backward(batch), backward(batch), opt.step()),
        lambda batch: (backward(batch), opt.step(), other_optimizer.step()),
        lambda batch: (backward(batch), other_optimizer.step(), opt.step()),
        lambda batch: (backward(batch), opt.step(), opt.step()),
        lambda batch: (backward(batch), evaluate(), opt.step()),
        lambda batch: (evaluate(), backward(batch), opt.step()),
        lambda batch: (torch.save(1, "one.pt"), backward(batch), opt.step()),
        lambda batch: (backward(next(iter(val))), opt.step()),
        lambda batch: opt.step(lambda: torch.enable_grad()(backward)(batch)),
        lambda batch: (scaler.scale(loss_of(batch) * 0 + 3).backward(), scaler.step(opt), scaler.update()),
    ]
    streamed = DataLoader(list(train), batch_size=None)
    for epoch in range(60):
        for batch in streamed if epoch >= 40 else train:
            if generator.random() < 0.15:
                generator.choice(irregular_steps)(batch)
            elif generator.random() < 0.03:
                break
            else:
                backward(batch)
                opt.step()
    print(len(general_steps))
"""


def list_counts(run):
    return [
        (
            [epoch["epoch"], *map(phase.get, ("phase", "steps", "samples"))],
            {name: round(mean, 9) for name, mean in phase["metrics"].items()},
            {name: event["count"] for name, event in phase["events"].items()},
        )
        for epoch in run["epochs"]
        for phase in epoch["phases"]
    ]


def test_irregular_loop_is_recorded_identically_on_both_paths(sandbox):
    fast_result = sandbox.run_instrumented(
        build_script(PLAIN_LOOP_PRELUDE, IRREGULAR_LOOP), env={"FAST": "1"}
    )
    general_result = sandbox.run_instrumented(
        build_script(PLAIN_LOOP_PRELUDE, IRREGULAR_LOOP), env={"FAST": ""}
    )
    fast_run, general_run = sandbox.summarize_runs()
    assert list_counts(fast_run) == list_counts(general_run)
    assert 60 <= int(fast_result.stdout) < int(general_result.stdout) / 2
    assert fast_result.stderr == ""


def test_step_components_are_timed(sandbox):
    code = """
        import time
        def sleep_and_return(seconds, result=None):
            time.sleep(seconds)
            return result
        collate = train.collate_fn
        train.collate_fn = lambda rows: sleep_and_return(0.01, collate(rows))
        model[0].weight.register_hook(lambda _: sleep_and_return(0.04))
        for batch in train:
            sleep_and_return(0.02, loss_of(batch)).backward()
            sleep_and_return(0.08)
            opt.step()
    """
    sandbox.run_instrumented(build_script(PLAIN_LOOP_PRELUDE, code))
    [phase] = sandbox.summarize_runs()[0]["epochs"][0]["phases"]
    min_seconds = {"data_wait": 0.1, "forward_pass": 0.18, "backward_pass": 0.4, "gradient_calculation": 0.8}
    seconds = {name: phase["events"][name]["seconds"] for name in min_seconds}
    assert all(seconds[name] >= min_seconds[name] for name in min_seconds)
    assert sum(seconds.values()) <= phase["duration_seconds"] + 0.002


def test_compiler_traces_no_sysmon_frame(sandbox):
    code = """
        train = DataLoader(list(train), batch_size=None)
        def run_epoch():
            batches = iter(train)
            for _ in range(10): step(next(batches))
        torch.compile(run_epoch, backend="eager")()
    """
    stderr = sandbox.run_instrumented(
        build_script(PLAIN_LOOP_PRELUDE, code), env={"TORCH_LOGS": "dynamo"}
    ).stderr
    assert "start tracing run_epoch" in stderr
    assert set(re.findall(r"start tracing \S+ \S*/sysmon/(\S+):", stderr)) == set()
    assert sandbox.summarize_runs()[0]["phases"][0]["samples"] == 38


def test_abandoned_loader_iterator_is_freed(sandbox):
    code = """
        import weakref
        batches = iter(train)
        for _ in range(5): step(next(batches))
        reference = weakref.ref(batches)
        del batches
        print(reference())
    """
    assert sandbox.run_instrumented(build_script(PLAIN_LOOP_PRELUDE, code)).stdout == "None\n"
