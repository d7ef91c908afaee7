"""Unmodified PyTorch loops. An epoch has 38 samples in 10 batches, and a validation 3 batches."""

import re

import pytest
from pytest import approx

from tests.support.forked_scripts import run_forked_scripts
from tests.support.sandbox import get_step_table
from tests.support.training_scripts import PLAIN_LOOP_PRELUDE, build_script

PYTORCH_WARNING_PATTERN = re.compile(r"Profiler record function|Guards may run slower|^ +warnings.warn\($")


def list_expected_steps(*phases, count=2):
    return [(epoch, *phase) for epoch in range(count) for phase in phases]


LOOP_CASES = {
    "gradient accumulation, with a last short step": (
        """
        for epoch in range(2):
            for index, batch in enumerate(train):
                loss_of(batch).backward()
                if index % 4 == 3: opt.step()
            opt.step()
        """,
        list_expected_steps(("train", 3)),
    ),
    "two optimizers": (
        """
        other = torch.optim.Adam(model.parameters())
        for epoch in range(2):
            for batch in train:
                step(batch)
                loss_of(batch).backward()
                other.step()
        """,
        list_expected_steps(("train", 10)),
    ),
    "validation in mid-epoch": (
        """
        for epoch in range(2):
            for index, batch in enumerate(train):
                step(batch)
                if index % 5 == 2: evaluate()
        """,
        list_expected_steps(("train", 10), ("validate", 6)),
    ),
    "no_grad inside the validation loop, and accuracy on the training data": (
        """
        for epoch in range(2):
            for batch in train: step(batch)
            for batch in data(20):
                with torch.no_grad(): loss_of(batch)
            evaluate(train)
        """,
        list_expected_steps(("train", 10), ("validate", 15)),
    ),
    "an infinite stream": (
        """
        class Stream(IterableDataset):
            def __iter__(self):
                while True: yield torch.randn(4), torch.randn(1)
        batches = iter(DataLoader(Stream(), batch_size=4))
        for index in range(25):
            step(next(batches))
            if index % 10 == 9: evaluate()
        """,
        [(None, "train", 25), (None, "validate", 6)],
    ),
    "a finite stream": (
        """
        class Stream(IterableDataset):
            def __iter__(self): return iter(train.dataset)
        for epoch in range(2):
            for batch in DataLoader(Stream(), batch_size=4): step(batch)
            evaluate()
        """,
        list_expected_steps(("train", 10), ("validate", 3)),
    ),
    "itertools.cycle": (
        "for batch in itertools.islice(itertools.cycle(train), 25): step(batch)",
        [(0, "train", 10), (None, "train", 15)],
    ),
    "gradients in validation": (
        """
        for epoch in range(2):
            for batch in train: step(batch)
            for batch in val: loss_of(batch).backward()
        """,
        list_expected_steps(("train", 10), ("validate", 3)),
    ),
    "two alternating loaders": (
        """
        for epoch in range(2):
            extra = itertools.cycle(val)
            for batch in train:
                step(batch)
                step(next(extra))
        """,
        list_expected_steps(("train", 20)),
    ),
    "no loader": ("for _ in range(7): step(train.dataset[:4])", [(None, "train", 7)]),
    "data inspection before and after training": (
        """
        preview = iter(val)
        next(preview)
        mean = sum(batch[0].mean() for batch in train)
        for epoch in range(2):
            for batch in train: step(batch)
        next(iter(train))
        """,
        list_expected_steps(("train", 10)),
    ),
    "two zipped loaders, and an early break": (
        """
        for epoch in range(2):
            for index, (extra, batch) in enumerate(zip(itertools.cycle(val), train)):
                step(batch)
                if index == 7: break
        """,
        list_expected_steps(("train", 8)),
    ),
    "a prefetcher, with persistent workers": (
        """
        train = data(38, num_workers=1, persistent_workers=True)
        for epoch in range(2):
            batches = iter(train)
            next_batch = next(batches)
            while (batch := next_batch) is not None:
                next_batch = next(batches, None)
                step(batch)
            evaluate()
        """,
        list_expected_steps(("train", 10), ("validate", 3)),
    ),
    "micro-batches fetched together": (
        """
        for _ in range(2):
            batches = iter(train)
            for _ in range(2):
                for batch in [next(batches) for _ in range(5)]: (loss_of(batch) / 5).backward()
                opt.step()
        """,
        list_expected_steps(("train", 2)),
    ),
    "resumed, with a final test set": (
        """
        test = data(80)
        def fit():
            for epoch in range(40, 42):
                for batch in train: step(batch)
                evaluate()
        fit()
        evaluate(test)
        """,
        [(40, "train", 10), (40, "validate", 3), (41, "train", 10), (41, "validate", 3), (None, "test", 20)],
    ),
    "a break before a validation batch is used, and one after": (
        """
        for epoch in range(2):
            for batch in train: step(batch)
            with torch.no_grad():
                for index, batch in enumerate(data(40)):
                    if index >= 3 and not epoch:
                        break
                    loss_of(batch)
                    if index >= 2 and epoch:
                        break
        """,
        list_expected_steps(("train", 10), ("validate", 3)),
    ),
    "the validation loader again after the loop": (
        """
        for epoch in range(2):
            for batch in train: step(batch)
            evaluate()
        evaluate()
        """,
        [*list_expected_steps(("train", 10), ("validate", 3)), (None, "validate", 3)],
    ),
    "a while loop, with a final test set": (
        """
        epoch_count = 0
        while epoch_count < 2:
            for batch in train: step(batch)
            epoch_count += 1
        evaluate()
        """,
        [*list_expected_steps(("train", 10)), (None, "test", 3)],
    ),
    "a variable named epoch that is the number of epochs": (
        """
        epoch = 2
        for index in range(epoch):
            for batch in train: step(batch)
        """,
        list_expected_steps(("train", 10)),
    ),
    "two loaders in each epoch": (
        """
        other = data(8)
        for epoch in range(2):
            for loader in (train, other):
                for batch in loader: step(batch)
        """,
        list_expected_steps(("train", 12)),
    ),
    "validation before each epoch": (
        """
        for epoch in range(2):
            evaluate()
            for batch in train: step(batch)
        """,
        list_expected_steps(("validate", 3), ("train", 10)),
    ),
    "phases as a loop": (
        """
        for _ in range(2):
            for is_training, loader in ((True, train), (False, val)):
                for batch in loader:
                    with torch.set_grad_enabled(is_training): (step if is_training else loss_of)(batch)
        """,
        list_expected_steps(("train", 10), ("validate", 3)),
    ),
    "one infinite iterator for all epochs": (
        """
        def repeat():
            while True: yield from train
        batches = repeat()
        for epoch in range(2):
            for batch in itertools.islice(batches, 15): step(batch)
        """,
        list_expected_steps(("train", 15)),
    ),
    "a new iterator for each step": (
        "for _ in range(7): step(next(iter(train)))",
        [(None, "train", 7)],
    ),
    "a new optimizer for each epoch": (
        """
        for _ in range(2):
            opt = torch.optim.SGD(model.parameters(), lr=0.01)
            for batch in train: step(batch)
            del opt
        """,
        list_expected_steps(("train", 10)),
    ),
    "an inner optimizer for each batch": (
        """
        for _ in range(2):
            for batch in train:
                weight = torch.zeros(4, requires_grad=True)
                inner = torch.optim.SGD([weight], lr=0.1)
                (batch[0] @ weight).sum().backward()
                inner.step()
                step(batch)
        """,
        list_expected_steps(("train", 10)),
    ),
    "an optimizer that wraps another": (
        """
        class Wrapper(torch.optim.Optimizer):
            def step(self): inner.step()
        inner, opt = opt, Wrapper(model.parameters(), {})
        for _ in range(7):
            for parameter, gradient in zip(model.parameters(), torch.autograd.grad(
                loss_of(train.dataset[:4]), list(model.parameters())
            )): parameter.grad = gradient
            opt.step()
        """,
        [(None, "train", 7)],
    ),
    "optimizers that step inside the backward pass": (
        """
        optimizers = [torch.optim.SGD([parameter], lr=0.01) for parameter in model.parameters()]
        for optimizer, parameter in zip(optimizers, model.parameters()):
            parameter.register_post_accumulate_grad_hook(lambda _, optimizer=optimizer: optimizer.step())
        for epoch in range(2):
            for batch in train: loss_of(batch).backward()
        """,
        list_expected_steps(("train", 10)),
    ),
    "a closure that runs many times": (
        """
        opt = torch.optim.LBFGS(model.parameters(), max_iter=3)
        def closure():
            opt.zero_grad()
            (loss := loss_of(batch)).backward()
            return loss
        for epoch in range(2):
            for batch in train: opt.step(closure)
        """,
        list_expected_steps(("train", 10)),
    ),
    "another thread for each epoch": (
        """
        import threading
        def run_epoch():
            for batch in train: step(batch)
        for _ in range(2):
            thread = threading.Thread(target=run_epoch)
            thread.start()
            thread.join()
        """,
        list_expected_steps(("train", 10)),
    ),
    "an epoch shorter than one accumulation": (
        """
        count = 0
        for _ in range(2):
            for batch in val:
                (loss_of(batch) / 6).backward()
                if (count := count + 1) % 6 == 0: opt.step()
        """,
        [(0, "train", 0), (1, "train", 1)],
    ),
    "torch.compile, of the model, the step and the whole loop": (
        """
        model = torch.compile(model, backend="aot_eager", fullgraph=True)
        step = torch.compile(step, backend="eager")
        def run_epoch():
            for batch in train: step(batch)
        run_epoch()
        torch.compile(run_epoch, backend="eager")()
        """,
        list_expected_steps(("train", 10)),
    ),
}


@pytest.fixture(scope="module")
def results(module_sandbox):
    sources = {
        case_name: build_script(PLAIN_LOOP_PRELUDE, code) for case_name, (code, _) in LOOP_CASES.items()
    }
    return run_forked_scripts(module_sandbox, sources)


@pytest.mark.parametrize("case_name", LOOP_CASES)
def test_epochs_phases_and_steps_are_inferred(results, case_name):
    result = results[case_name]
    assert [line for line in result.stderr.splitlines() if not PYTORCH_WARNING_PATTERN.search(line)] == []
    assert [get_step_table(run) for run in result.runs] == [LOOP_CASES[case_name][1]]


def test_standard_loop_records_samples_waits_losses_events_and_checkpoints(sandbox):
    code = """
        def collate_slowly(rows):
            time.sleep(0.02)
            return torch.utils.data.default_collate(rows)
        train, scaler = data(38, collate_fn=collate_slowly), torch.amp.GradScaler("cpu")
        for epoch in range(2):
            total = 0
            for batch in train:
                scaler.scale(loss := loss_of(batch)).backward()
                scaler.step(opt)
                scaler.update()
                opt.zero_grad()
                total += loss.item() * len(batch[0])
            print(total / 38)
            evaluate()
            __import__("pickle").dumps(model)
            torch.save(model, "model.pt")
    """
    means = map(float, sandbox.run_instrumented(build_script(PLAIN_LOOP_PRELUDE, code)).stdout.split())
    [run] = sandbox.summarize_runs()
    assert get_step_table(run) == list_expected_steps(("train", 10), ("validate", 3), ("checkpoint", 0))
    for epoch, mean in zip(run["epochs"], means, strict=True):
        phase = epoch["phases"][0]
        assert (phase["samples"], phase["metrics"]) == (38, {"loss": approx(mean)})
        assert 0.2 <= phase["data_wait_seconds"] <= phase["duration_seconds"] + 0.002
        counts = {
            phase["events"][name]["count"]
            for name in ("forward_pass", "backward_pass", "gradient_calculation")
        }
        assert counts == {10}
    assert sandbox.wait_for_record(trigger="phase_end", phase="train")["progress"]["batches"] == 10


def test_samples_and_losses_are_exact_with_prefetcher_partial_batch_and_break(sandbox):
    code = """
        train.collate_fn = list
        for epoch in range(2):
            batches = iter(train)
            for index, (batch, next_batch) in enumerate(itertools.pairwise(itertools.chain(batches, [None]))):
                (model.forward(batch[0][0]).sum() * 0 + index).backward()
                opt.step()
        for epoch in range(2, 4):
            for index, batch in enumerate(train):
                if index == 4: break
                model(batch[0][0]).sum().backward()
                opt.step()
    """
    sandbox.run_instrumented(build_script(PLAIN_LOOP_PRELUDE, code))
    phases = [epoch["phases"][0] for epoch in sandbox.summarize_runs()[0]["epochs"]]
    assert [phase["samples"] for phase in phases] == [38, 38, 16, 16]
    assert phases[0]["metrics"] == {"loss": approx((36 * 4 + 9 * 2) / 38)}


def test_setup_before_loop_without_loader_counts_as_startup(sandbox):
    code = """
        time.sleep(0.5)
        start_time = time.monotonic()
        for _ in range(3): step(train.dataset[:4])
        print(time.monotonic() - start_time)
    """
    loop_seconds = float(sandbox.run_instrumented(build_script(PLAIN_LOOP_PRELUDE, code)).stdout)
    assert sandbox.summarize_runs()[0]["phases"][0]["events"]["step"]["seconds"] <= loop_seconds


def test_sigkill_during_first_fetch_is_recorded_in_new_epoch(sandbox):
    code = """
        epoch = 0
        collate = train.collate_fn
        train.collate_fn = lambda rows: os.kill(os.getpid(), 9) if epoch else collate(rows)
        for epoch in range(2):
            for batch in train: step(batch)
    """
    sandbox.run_instrumented(build_script(PLAIN_LOOP_PRELUDE, code), status=-9)
    assert sandbox.summarize_runs()[0]["last"] == {"epoch": 1, "phase": "train", "step": 10}


def test_cuda_graph_replay_counts_as_step_and_capture_does_not(sandbox):
    mock_graph = """
import torch
class Graph:
    capture_begin = capture_end = replay = lambda self: None
torch.cuda.CUDAGraph = Graph
from sysmon.instrumentation.pytorch.cuda_graphs import patch_graphs
patch_graphs.__wrapped__()
"""
    code = """
        step(static := (torch.ones(4, 4), torch.ones(4, 1)))
        graph, other = Graph(), Graph()
        graph.capture_begin()
        (loss := loss_of(static)).backward()
        opt.step()
        graph.capture_end()
        other.capture_begin()
        other.capture_end()
        for epoch in range(2):
            for batch in train:
                loss.data.fill_(epoch)
                graph.replay()
                other.replay()
    """
    sandbox.run_instrumented(build_script(mock_graph + PLAIN_LOOP_PRELUDE, code))
    [run] = sandbox.summarize_runs()
    assert get_step_table(run) == [*list_expected_steps(("train", 10)), (None, "train", 1)]
    assert run["epochs"][1]["phases"][0]["metrics"] == {"loss": 1}
