"""Several tasks on one host, each under its own `sysmon run`, as `srun` starts them."""

import os
import signal
from contextlib import suppress

import psutil
import pytest

from sysmon.client.distributed import is_multi_node
from sysmon.collectors.host_name import get_host_name
from tests.support.sandbox import SYSMON, get_step_table, wait_until

TASK_SCRIPT = """
    buffer = bytearray(b"x") * (100 << 20)
    for name in sys.argv[1:]:
        with sysmon.Run(name.format(**os.environ)) as run, run.epoch(0), run.phase("train"):
            run.step(samples=2)
            print(run.emit("mark", wait=True))
            input()
"""


def start_tasks(sandbox, task_count, *run_names, options=(), step_id=0, **env):
    env |= {"SLURM_JOB_ID": "77", "SLURM_STEP_ID": str(step_id), "SLURM_STEP_NUM_TASKS": str(task_count)}
    command = [
        *SYSMON,
        "run",
        "--interval",
        "0.1",
        *options,
        "--",
        *sandbox.write_script(TASK_SCRIPT),
        *(run_names or ["net"]),
    ]
    tasks = []
    for index in range(task_count):
        argv = [argument.replace("{task}", str(index)) for argument in command]
        tasks.append(sandbox.spawn(*argv, env=env | {"SLURM_PROCID": str(index)}))
    assert [task.stdout.readline() for task in tasks] == ["True\n"] * task_count
    return tasks


def finish_task(task):
    """Let `task` exit and return its status. `communicate` could block: the daemon shares its stderr."""
    task.stdin.write("\n")
    task.stdin.flush()
    return task.wait(60)


def is_daemon(process):
    return "sysmon.daemon" in " ".join(process.cmdline())


def test_tasks_share_one_daemon_until_last_task_exits(sandbox):
    tasks = start_tasks(sandbox, 4)
    job = sandbox.wait_for_interval_snapshot()["job"]
    assert (job["processes"], len(job["ranks"])) == (4, 4)
    assert job["memory_bytes"] > 400 << 20
    has_daemon = {task: any(map(is_daemon, psutil.Process(task.pid).children())) for task in tasks}
    assert sum(has_daemon.values()) == 1
    *other_tasks, last_task = sorted(tasks, key=has_daemon.get, reverse=True)
    assert list(map(finish_task, other_tasks)) == [0, 0, 0]
    assert sandbox.wait_for_interval_snapshot()["job"]["processes"] == 1
    assert finish_task(last_task) == 0
    [run] = sandbox.summarize_runs(sandbox.directory)
    assert (run["status"], run["samples"], run["slurm_job_id"]) == ("finished", 8, 77)
    assert get_step_table(run) == [(0, "train", 1)]
    assert len(sandbox.read_records("header")) == 1
    assert [task.stderr.read() for task in tasks] == [""] * 4
    assert os.listdir(sandbox.directory / "runtime/sysmon") == []


def test_verdict_names_first_killed_task_and_signal(sandbox):
    tasks = start_tasks(sandbox, 3)
    os.kill(sandbox.wait_for_interval_snapshot()["job"]["ranks"][1]["pid"], signal.SIGSEGV)
    assert tasks[1].wait(60) == -signal.SIGSEGV
    tasks[0].terminate()
    tasks[0].wait(60)
    finish_task(tasks[2])
    assert (
        sandbox.summarize_runs()[0]["verdict"]
        == "Killed by SIGSEGV in epoch 0, train, step 1. Rank 1 was the first to exit."
    )
    assert all(rank["memory_peak_bytes"] > 100 << 20 for rank in sandbox.summarize_runs()[0]["ranks"])


def test_tasks_start_second_run_independently(sandbox):
    tasks = start_tasks(sandbox, 2, "first", "second")
    for task in tasks:
        task.stdin.write("\n")
        task.stdin.flush()
        task.stdout.readline()
    assert list(map(finish_task, tasks)) == [0, 0]
    assert [(run["run"], run["status"], len(run["ranks"])) for run in sandbox.summarize_runs()] == [
        (name, "finished", 2) for name in ("first", "second")
    ]


def test_tasks_with_separate_runs_are_measured_separately(sandbox):
    tasks = start_tasks(sandbox, 2, "trial{SLURM_PROCID}")
    assert [
        sandbox.wait_for_interval_snapshot(run=f"trial{index}")["job"]["processes"] for index in range(2)
    ] == [1, 1]
    assert list(map(finish_task, tasks)) == [0, 0]
    assert sorted((run["run"], run["end"]["exit_code"]) for run in sandbox.summarize_runs()) == [
        ("trial0", 0),
        ("trial1", 0),
    ]


def test_different_launch_or_output_gets_separate_daemon(sandbox):
    tasks = [
        *start_tasks(sandbox, 2),
        *start_tasks(sandbox, 2, step_id=1),
        *start_tasks(sandbox, 2, step_id=2, options=["-o", "task{task}.json"]),
    ]
    assert list(map(finish_task, tasks)) == [0] * 6
    assert sorted(path.name for path in sandbox.directory.glob("*.json")) == [
        "sysmon.2.json",
        "sysmon.json",
        "task0.json",
        "task1.json",
    ]
    assert [len(run["ranks"]) for run in sandbox.summarize_runs(sandbox.directory)] == [2, 2, 2]


def test_multi_node_output_name_includes_host_name(sandbox):
    default_output_tasks = start_tasks(sandbox, 2, SLURM_STEP_NUM_NODES="2")
    explicit_output_tasks = [
        start_tasks(sandbox, 2, step_id=step_id, options=["-o", "x.jsonl"], SLURM_STEP_NUM_NODES="2")
        for step_id in (1, 2)
    ]
    assert (
        list(map(finish_task, default_output_tasks + explicit_output_tasks[0] + explicit_output_tasks[1]))
        == [0] * 6
    )
    file_names = {path.name for path in sandbox.directory.glob("*.json*")}
    assert file_names == {f"sysmon.{get_host_name()}.json", "x.jsonl", f"x.{get_host_name()}.jsonl"}


@pytest.mark.parametrize(
    ("environ", "command_line", "expected"),
    [
        ({}, "torchrun --nnodes 2 train.py", True),
        ({}, "torchrun --nnodes=1:4 train.py", True),
        ({}, "accelerate launch --num_machines 3 train.py", True),
        ({}, "torchrun --nnodes=1 --nproc-per-node 8 train.py --nnodes", False),
        ({}, "python gnn.py --num_nodes 500", False),
        ({"NODE_RANK": "0"}, "", True),
        ({"WORLD_SIZE": "16", "LOCAL_WORLD_SIZE": "8"}, "", True),
        ({"WORLD_SIZE": "8", "LOCAL_WORLD_SIZE": "8"}, "", False),
        ({"WORLD_SIZE": "8"}, "", False),
        ({"OMPI_COMM_WORLD_SIZE": "4", "OMPI_COMM_WORLD_LOCAL_SIZE": "2"}, "", True),
        ({"SLURM_JOB_NUM_NODES": "many"}, "", False),
    ],
)
def test_multi_node_launch_is_detected(environ, command_line, expected):
    assert is_multi_node(environ, command_line.split()) == expected


def test_sigterm_is_recorded_before_subsequent_sigkill(sandbox):
    code = """
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        run = sysmon.Run("r")
        print(run.emit("mark", epoch=4, wait=True))
        input()
    """
    launcher = sandbox.spawn(*SYSMON, "run", "--", *sandbox.write_script(code))
    launcher.stdout.readline()
    launcher.terminate()
    sandbox.wait_for_record(trigger="signal")
    children = psutil.Process(launcher.pid).children()
    for process in sorted(children, key=lambda process: not is_daemon(process)):
        with suppress(
            psutil.NoSuchProcess
        ):  # The launcher kills its sentinel process after the command exits.
            process.kill()
    wait_until(
        lambda: sandbox.summarize_runs()[0]["verdict"].endswith("The job received SIGTERM in epoch 4.")
    )


@pytest.mark.parametrize(("command", "status"), [(["sh", "-c", "exit 3"], 3), (["no-such-program"], 127)])
def test_summary_reports_failed_and_missing_tasks_without_trainer(sandbox, command, status):
    sandbox.env |= {"SLURM_JOB_ID": "1", "SLURM_STEP_NUM_TASKS": "4"}
    first_task = sandbox.spawn(*SYSMON, "run", "--", "cat", env={"SLURM_PROCID": "0"})
    sandbox.wait_for_record(trigger="run_start")
    sandbox.run_sysmon("run", "--", *command, env={"SLURM_PROCID": "1"}, status=status)
    first_task.communicate("")
    [run] = sandbox.summarize_runs()
    assert run["verdict"] == f"Failed with exit code {status}. Task 1 was the first to exit."
    assert run["notes"][0].startswith("Missing: tasks 2-3 of 4.")
