"""Each training in a process is recorded as a separate run."""

import pytest

from sysmon.protocol import note_codes
from tests.support.sandbox import get_step_table
from tests.support.training_scripts import PYTORCH_PRELUDE, build_script

SCRIPT_PREFIX = build_script(
    PYTORCH_PRELUDE,
    """
    def run_trial(width, epoch_count=3, loader=data(400)):
        model = nn.Sequential(nn.Linear(4, width), nn.Linear(width, width), nn.Linear(width, 1))
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
        for epoch in range(epoch_count):
            for inputs, targets in loader:
                optimizer.zero_grad()
                (loss := nn.functional.mse_loss(model(inputs), targets)).backward()
                optimizer.step()
        return loss.item()
    WIDTHS = (16, 16, 256, 256)
    """,
)
SWEEPS = {
    "sequential": "list(map(run_trial, WIDTHS))",
    "threads": """
        from concurrent.futures import ThreadPoolExecutor
        with ThreadPoolExecutor(2) as executor: list(executor.map(run_trial, WIDTHS))
    """,
    "processes": """
        from concurrent.futures import ProcessPoolExecutor
        if __name__ == "__main__":
            with ProcessPoolExecutor(2, torch.multiprocessing.get_context("spawn")) as executor:
                list(executor.map(run_trial, WIDTHS))
    """,
    "optuna": """
        import optuna
        study = optuna.create_study()
        study.optimize(lambda trial: run_trial(trial.suggest_int("width", 4, 64)), n_trials=4, n_jobs=2)
    """,
}


@pytest.mark.parametrize("name", SWEEPS)
def test_four_trials_form_four_runs_without_slowdown_finding(sandbox, name):
    sandbox.run_instrumented(build_script(SCRIPT_PREFIX, SWEEPS[name]))
    runs = sandbox.summarize_runs()
    assert [get_step_table(run) for run in runs] == [[(epoch, "train", 100) for epoch in range(3)]] * 4
    assert {run["status"] for run in runs} == {"finished"}
    assert all(run["cpu_seconds"] is not None for run in runs)
    kinds = {finding["kind"] for run in runs for finding in run["findings"]}
    assert kinds <= {"cpu_contention"}  # Other tests may be using the CPUs.


def test_many_short_trainings_share_run_with_exact_totals(sandbox):
    sandbox.run_instrumented(build_script(SCRIPT_PREFIX, "for _ in range(100): run_trial(2, 1, val)"))
    runs = sandbox.summarize_runs()
    assert len(runs) < 100
    assert sum(run["steps"] for run in runs) == 300
    assert note_codes.TRAININGS_MERGED in runs[-1]["note_codes"]


def test_finished_trial_is_closed_while_another_thread_trains(sandbox):
    code = """
        import sysmon, threading
        def count_finished_runs():
            return sum(record.get("trigger") == "run_end" for record in sysmon.read("sysmon.json"))
        class WaitingLoader:
            def __iter__(self):
                while not count_finished_runs():
                    yield from itertools.islice(itertools.cycle([train.dataset[:4]]), 200)
        thread = threading.Thread(target=run_trial, args=(4,))
        thread.start()
        thread.join()
        run_trial(4, 1, WaitingLoader())
    """
    sandbox.run_instrumented(build_script(SCRIPT_PREFIX, code), env={"PYTHONWARNINGS": "ignore"})
    first, _ = sandbox.summarize_runs()
    assert (first["status"], first["steps"]) == ("finished", 300)


def test_worker_thread_training_with_main_thread_optimizer_is_recorded(sandbox):
    code = """
        from concurrent.futures import ThreadPoolExecutor
        model = nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        def train_model():
            for epoch in range(4):
                for inputs, _ in train:
                    (model(inputs).mean() * float("nan")).backward()
                    optimizer.step()
        ThreadPoolExecutor(1).submit(train_model).result()
    """
    sandbox.run_instrumented(build_script(PYTORCH_PRELUDE, code))
    [run] = sandbox.summarize_runs()
    assert (run["steps"], run["phases"][0]["metrics"]) == (40, {"loss": "NaN"})
