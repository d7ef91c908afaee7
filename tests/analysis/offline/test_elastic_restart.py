"""An elastic job has one run for each attempt, although its nodes count restarts differently."""

import sys

import pytest

from tests.support.nodes import create_two_nodes
from tests.support.sandbox import SYSMON

TRAINER_SCRIPT = """
    is_first_attempt = not os.path.exists("failed")
    with sysmon.Run("r") as run, run.epoch(0), run.phase("train"):
        run.step()
        run.emit("ready", wait=True)
        if is_first_attempt and os.environ["RANK"] == "0":
            open("waiting", "w").close()
            signal.pause()
        elif is_first_attempt:
            while not os.path.exists("waiting"):
                time.sleep(0.01)
            open("failed", "w").close()
            raise ValueError
"""


@pytest.mark.root
def test_each_attempt_is_one_run_and_failed_rank_is_named(sandbox):
    torchrun_command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=2"]
    torchrun_command += ["--rdzv-backend=c10d", "--rdzv-endpoint=10.0.0.1:29400", "--rdzv-id=job"]
    script_path = sandbox.write_script(TRAINER_SCRIPT)[1]
    wrappers = []
    for index, node_prefix in enumerate(create_two_nodes(sandbox)):
        options = [f"--local-addr=10.0.0.{index + 1}", f"--rdzv-conf=is_host={index == 0}"]
        wrappers.append(
            sandbox.spawn(*node_prefix, *SYSMON, "run", "--", *torchrun_command, *options, script_path)
        )
    for wrapper in wrappers:
        stderr = wrapper.communicate(timeout=150)[1]
        assert wrapper.returncode == 0, stderr
    runs = sandbox.summarize_runs()
    first, second = runs
    assert [[rank["rank"] for rank in run["ranks"]] for run in runs] == [[0, 1], [0, 1]]
    assert first["status"] == "failed"
    assert first["end"]["error"] == "ValueError"
    assert first["end"]["rank"] == 1
    assert second["status"] == "finished"


def test_restart_with_another_rank_is_new_run(sandbox):
    script_command = sandbox.write_script(
        "with sysmon.Run('r') as run:\n run.step()\n assert os.environ['RANK'] == '0'"
    )
    commands = 'RANK=1 "$@"; sleep 0.1; RANK=0 "$@"'
    sandbox.run(*SYSMON, "run", "--", "sh", "-c", f"export WORLD_SIZE=2; {commands}", "-", *script_command)
    assert [record["status"] for record in sandbox.read_records("summary", scope="run")] == [
        "failed",
        "finished",
    ]
    assert [run["status"] for run in sandbox.summarize_runs()] == ["failed", "finished"]
