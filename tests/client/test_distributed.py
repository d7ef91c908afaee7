"""The ranks of one launch form one run, identified by their launcher's environment variables."""

import pytest

RANK_SCRIPT = "run = sysmon.Run('r')\nprint(run.emit('mark', wait=True)), input()"
LAUNCHER_VARIABLES = {
    "torchrun": ("RANK", "WORLD_SIZE", "MASTER_PORT"),
    "Slurm": ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_ID"),
    "Open MPI": ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "PMIX_NAMESPACE"),
    "Lightning": ("LOCAL_RANK", "WORLD_SIZE", "MASTER_PORT"),
}


def list_ranks_by_run(sandbox):
    runs = sandbox.connect_client().send_request(ask="status")["runs"]
    return [[rank["rank"] for rank in run["ranks"]] for run in runs]


@pytest.mark.parametrize("launcher", LAUNCHER_VARIABLES)
def test_two_launches_of_two_ranks_form_two_runs(sandbox, launcher):
    sandbox.start_daemon()
    rank_variable, size_variable, launch_variable = LAUNCHER_VARIABLES[launcher]
    for launch_id in ("1", "2"):
        for rank in ("1", "0"):
            env = {rank_variable: rank, size_variable: "2", launch_variable: launch_id}
            sandbox.start_trainer(RANK_SCRIPT, env=env)
    assert list_ranks_by_run(sandbox) == [[0, 1], [0, 1]]


def test_child_rank_joins_run_that_parent_created_earlier(sandbox):
    sandbox.start_daemon()
    sandbox.start_trainer("""
        run = sysmon.Run("r")
        run.emit("mark", wait=True)
        if "LOCAL_RANK" in os.environ:
            print("joined")
            input()
        else:
            import subprocess
            os.environ |= {"LOCAL_RANK": "1", "WORLD_SIZE": "2"}
            subprocess.run([sys.executable, __file__])
    """)
    assert list_ranks_by_run(sandbox) == [[0, 1]]
