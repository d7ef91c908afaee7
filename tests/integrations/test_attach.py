"""Automatic instrumentation under `sysmon run`, and the interpreter state that it must preserve."""

import sys

import pytest

from tests.support.sandbox import get_step_table
from tests.support.training_scripts import PLAIN_LOOP_PRELUDE, build_script

TRAINING_LOOP = "for epoch in range(2):\n for batch in train: step(batch)\n"
DISTRIBUTED_SCRIPT = """
    def train_rank(**group_options):
        global model
        torch.distributed.init_process_group("gloo", **group_options)
        model = nn.parallel.DistributedDataParallel(model)
        loader = DataLoader(train.dataset, 4, sampler=torch.utils.data.DistributedSampler(train.dataset))
        for epoch in range(2):
            for batch in loader: step(batch)
        torch.distributed.destroy_process_group()

    def run_spawned_rank(rank):
        train_rank(init_method=f"file://{os.getcwd()}/rendezvous", rank=rank, world_size=2)

    if __name__ == "__main__" and "RANK" in os.environ:
        train_rank()
    elif __name__ == "__main__":
        torch.multiprocessing.start_processes(run_spawned_rank, nprocs=2, start_method=sys.argv[1])
"""
TORCHRUN = f"{sys.executable} -m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"


def test_attach_imports_lazily_and_runs_user_sitecustomize(sandbox):
    (sandbox.directory / "site").mkdir()
    (sandbox.directory / "site/sitecustomize.py").write_text("IS_USER_MODULE = True\n")
    code = """
        import sys, sitecustomize
        imported = [name for name in sys.modules if name.split(".")[0] in ("torch", "sysmon")]
        print(sitecustomize.IS_USER_MODULE, imported)
        import torch
        print("torch._dynamo" in sys.modules, type(torch.__loader__).__name__, "/boot" in str(sys.path))
    """
    result = sandbox.run_instrumented(code, env={"PYTHONPATH": str(sandbox.directory / "site")})
    assert (result.stdout, result.stderr) == ("True []\nFalse SourceFileLoader False\n", "")


def test_attach_keeps_results_bit_identical_and_adds_no_thread_or_handler(sandbox):
    code = """
        import random, signal, threading
        class ShufflingSampler:
            def __iter__(self): return iter(random.sample(range(38), 38))
            def __len__(self): return len(list(iter(self)))
        random.seed(0)
        for loader in (data(38, shuffle=True), data(38, sampler=ShufflingSampler())) * 2:
            for batch in loader: step(batch)
            evaluate()
        print([p.tolist() for p in model.parameters()], torch.rand(1).item(), random.random())
        print(threading.active_count(), [callable(signal.getsignal(n)) for n in range(1, 32)])
    """
    attached_stdout = sandbox.run_instrumented(build_script(PLAIN_LOOP_PRELUDE, code)).stdout
    assert attached_stdout == sandbox.run(sys.executable, "train.py").stdout
    assert sandbox.summarize_runs()[0]["phases"][0]["steps"] == 40


@pytest.mark.parametrize(("options", "env"), [(["--no-attach"], {}), ([], {"SYSMON_ATTACH": "0"})])
def test_attach_is_disabled_by_flag_or_variable(sandbox, options, env):
    result = sandbox.run_instrumented(
        build_script(PLAIN_LOOP_PRELUDE, TRAINING_LOOP + "print('sysmon' in sys.modules)"), *options, env=env
    )
    assert (result.stdout, get_step_table(sandbox.summarize_runs()[0])) == ("False\n", [])


def test_script_run_disables_automatic_instrumentation(sandbox):
    code = """
        import sysmon
        for batch in train: pass
        with sysmon.Run("explicit") as run, run.epoch(5), run.phase("fit"):
            for batch in train:
                step(batch)
                run.step()
        for batch in train: step(batch)
    """
    sandbox.run_instrumented(build_script(PLAIN_LOOP_PRELUDE, code))
    assert [(run["run"], get_step_table(run)) for run in sandbox.summarize_runs()] == [
        ("explicit", [(5, "fit", 10)])
    ]


@pytest.mark.parametrize("batch", [0, 5])
def test_hook_failure_warns_once_and_training_continues(sandbox, batch):
    code = f"""
        from sysmon.instrumentation.pytorch import loader_iteration
        calls = itertools.count()
        loader_iteration.count_samples = lambda _: next(calls) < {batch} or 1 / 0
        train = DataLoader(list(train), batch_size=None, collate_fn=tuple)
    """
    result = sandbox.run_instrumented(
        build_script(PLAIN_LOOP_PRELUDE, code) + TRAINING_LOOP + "print('done')"
    )
    assert (result.stdout, result.stderr.count("a hook failed with ZeroDivisionError")) == ("done\n", 1)
    assert sandbox.summarize_runs()[0]["memory_peak_bytes"] > 10**8


@pytest.mark.parametrize("level", ["INFO", "DEBUG"])
def test_hook_failure_has_traceback_only_with_debug_logging(sandbox, level):
    code = """
        from sysmon.instrumentation.pytorch.loop_detector import TrainingLoopDetector
        TrainingLoopDetector.on_optimizer_end = lambda self, optimizer: 1 / 0
        step(train.dataset[:4])
    """
    result = sandbox.run_instrumented(build_script(PLAIN_LOOP_PRELUDE, code), env={"SYSMON_LOG_LEVEL": level})
    assert "a hook failed with ZeroDivisionError" in result.stderr
    assert ("in <lambda>" in result.stderr) == (level == "DEBUG")


def test_checkpoint_hook_failure_does_not_propagate_to_save(sandbox):
    code = """
        from sysmon.instrumentation.pytorch.loop_detector import TrainingLoopDetector
        TrainingLoopDetector.on_checkpoint = lambda self: 1 / 0
        step(train.dataset[:4])
        torch.save(7, "saved.pt")
        print(torch.load("saved.pt"))
    """
    result = sandbox.run_instrumented(build_script(PLAIN_LOOP_PRELUDE, code))
    assert (result.stdout, result.stderr.count("a hook failed with ZeroDivisionError")) == ("7\n", 1)


def test_signal_handler_exception_propagates_through_hook(sandbox):
    code = """
        import signal
        from sysmon.instrumentation.pytorch import loader_iteration
        def raise_timeout(*_): raise TimeoutError
        signal.signal(signal.SIGUSR1, raise_timeout)
        loader_iteration.count_samples = lambda _: signal.raise_signal(signal.SIGUSR1)
        next(iter(DataLoader([[1]], batch_size=None)))
    """
    assert (
        "TimeoutError"
        in sandbox.run_instrumented(build_script(PLAIN_LOOP_PRELUDE, code), status=1).stderr.splitlines()
    )


def test_pytorch_without_device_independent_grad_scaler_is_instrumented(sandbox):
    """PyTorch 2.1 has only `torch.cuda.amp.GradScaler`."""
    code = """
        from sysmon.instrumentation.pytorch.installation import attach
        del torch.amp.GradScaler
        attach()
    """
    result = sandbox.run_instrumented(build_script(PLAIN_LOOP_PRELUDE, code) + TRAINING_LOOP, "--no-attach")
    assert "hook failed" not in result.stderr
    assert sandbox.summarize_runs()[0]["steps"] == 20


def test_unsupported_framework_warns_once_and_only_if_it_trains(sandbox):
    sandbox.run(sys.executable, "-m", "venv", "--without-pip", "bare")
    (sandbox.directory / "torch.py").write_text(
        "class optim:\n class Optimizer:\n  def _patch_step_function(self): pass"
    )
    (sandbox.directory / "helper.py").write_text("import torch")
    (sandbox.directory / "train.py").write_text(
        "import os, sys, torch\ntorch.optim.Optimizer()._patch_step_function()\n"
        "sys.argv[1:] or os.system(f'{sys.executable} train.py child')"
    )
    results = [
        sandbox.run_sysmon("run", "--", "bare/bin/python", name, env={"PYTHONPATH": None})
        for name in ("helper.py", "train.py")
    ]
    assert [result.stderr.count("cannot instrument torch") for result in results] == [0, 1]
    assert sandbox.summarize_runs()[1]["cpu_seconds"] is not None


@pytest.mark.parametrize(
    "command",
    [f"{TORCHRUN} train.py", f"{sys.executable} train.py spawn", f"{sys.executable} train.py fork"],
    ids=["torchrun", "spawn", "fork"],
)
def test_two_gloo_ranks_form_one_run_with_one_record_per_boundary(sandbox, command):
    (sandbox.directory / "train.py").write_text(build_script(PLAIN_LOOP_PRELUDE, DISTRIBUTED_SCRIPT))
    (sandbox.directory / "launch.sh").write_text(f"{command} && echo done\n")
    sandbox.run_sysmon("run", "--", "sh", "launch.sh")
    [run] = sandbox.summarize_runs()
    assert (run["status"], get_step_table(run), run["samples"]) == (
        "finished",
        [(0, "train", 5), (1, "train", 5)],
        76,
    )
    assert [record["epoch"] for record in sandbox.read_records(trigger="epoch_start")] == [0, 1]
    assert [record["samples"] for record in sandbox.read_records("summary", scope="phase")] == [38, 38]


def test_listener_emits_pass_events_to_script_run(sandbox):
    sandbox.start_daemon("--interval", 0, "--on", "default,backward_pass")
    code = """
        import copy, pickle
        from sysmon.integrations.pytorch import Listener
        with sysmon.Run("r") as run, run.phase("train"):
            with Listener(run, model):
                run.emit("ready", wait=True)
                for batch in run.batches(train):
                    step(batch)
                    run.step()
                assert b"sysmon" not in pickle.dumps(model)
                copy.deepcopy(model)(batch[0])
            step(batch)
    """
    sandbox.run_python(build_script(PLAIN_LOOP_PRELUDE, code))
    events = sandbox.summarize_runs()[0]["phases"][0]["events"]
    names = ("forward_pass", "backward_pass", "gradient_calculation", "data_wait", "step")
    assert [events[name]["count"] for name in names] == [10] * 5
    assert len(sandbox.read_records(trigger="backward_pass")) == 10
