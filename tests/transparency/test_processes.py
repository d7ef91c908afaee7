"""Scripts whose start or exit is under test, so that each needs its own process."""

from tests.transparency.comparison import assert_same_output, execute_both

TRAINING = """
import torch
from torch.utils.data import DataLoader

torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
loader = DataLoader(torch.randn(12, 4), batch_size=4, shuffle=True)
for epoch in range(2):
    for index, inputs in enumerate(loader):
        {statement}
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()
        print(model.weight.tolist())
"""


def test_uncaught_exception_has_same_traceback_and_exit_status(sandbox):
    script = "import atexit\natexit.register(print, 'exit handler')\n" + TRAINING.format(
        statement="if (epoch, index) == (1, 2): raise ValueError('invalid batch')"
    )
    comparison = execute_both(
        sandbox, "train.py", files={"train.py": script}, environment={"SYSMON_QUIET": None}
    )
    comparison.monitored.stderr, _, summary = comparison.monitored.stderr.partition("\nsysmon: train.py: ")
    assert_same_output(comparison)
    assert "ValueError" in summary
    assert comparison.baseline.exit_status == 1
    assert comparison.baseline.stderr.endswith("ValueError: invalid batch\n")
    assert comparison.train_step_counts == [5]


def test_users_own_sysmon_module_runs_only_when_the_script_imports_it(sandbox):
    files = {
        "sysmon.py": "print('user module executed')\nOWNER = 'user'\n",
        "train.py": TRAINING.format(statement="")
        + "import sysmon\nprint(sysmon.OWNER)\nraise SystemExit(3)\n",
    }
    comparison = execute_both(sandbox, "train.py", files=files)
    assert_same_output(comparison)
    assert comparison.baseline.stdout.endswith("]]\nuser module executed\nuser\n")
    assert comparison.baseline.exit_status == 3
    assert comparison.train_step_counts == [6]
