"""The arguments that the example batch scripts pass to a mock `srun`."""

import pytest

from tests.support.sandbox import ROOT


@pytest.mark.parametrize(("cpus_per_task", "expected"), [("8", ["--cpus-per-task=8"]), (None, [])])
def test_many_nodes_script_passes_cpus_per_task_to_srun(sandbox, cpus_per_task, expected):
    for name, body in (("srun", 'printf "%s\\n" "$@"'), ("scontrol", "echo node0")):
        (sandbox.directory / name).write_text(f"#!/bin/sh\n{body}\n")
        (sandbox.directory / name).chmod(0o755)
    env = {
        "PATH": f"{sandbox.directory}:{sandbox.env['PATH']}",
        "SLURM_JOB_ID": "7",
        "SLURM_CPUS_PER_TASK": cpus_per_task,
    }
    script = ROOT / "service/slurm/many-nodes.sbatch"
    arguments = sandbox.run("bash", script, "train.py", env=env).stdout.splitlines()
    assert arguments == [*expected, "sysmon", "run", "-o", "runs/7/{host}.json", "--", "python", "train.py"]
