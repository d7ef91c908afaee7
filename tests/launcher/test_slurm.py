"""The example batch scripts on a real single-node Slurm cluster, in a private network namespace."""

import os
import shutil

import pytest

from tests.support.nodes import create_namespaces
from tests.support.sandbox import ROOT, wait_until

pytestmark = [pytest.mark.slurm, pytest.mark.root]

SLURM_CONFIG_TEMPLATE = """
ClusterName=test
SlurmctldHost=node0(10.0.0.1)
SlurmUser=root
AuthInfo=socket={directory}/munge.sock
StateSaveLocation={directory}/state
SlurmdSpoolDir={directory}/spool
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/slurmd.pid
ProctrackType=proctrack/pgid
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0
SlurmdParameters=config_overrides
KillWait=2
NodeName=node0 NodeAddr=10.0.0.1 CPUs=4
PartitionName=all Nodes=node0 Default=YES
PartitionName=urgent Nodes=node0 PriorityTier=2
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
"""
TRAINING_SCRIPT = """
    if sys.argv[1] == "ignore_sigterm":
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if sys.argv[1] == "exit_on_sigterm":
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    with sysmon.Run("net") as run, run.epoch(7), run.phase("train"):
        for step in range(20 if sys.argv[1] == "short" else 10**6):
            run.step(samples=1)
            time.sleep(0.05)
"""


class SlurmCluster:
    def __init__(self, sandbox):
        self.sandbox = sandbox
        directory = sandbox.directory
        _, self.namespace_prefix = create_namespaces(sandbox, "--net", "--uts")
        sandbox.run(*self.namespace_prefix, "sh", "-c", "hostname node0 && ip address add 10.0.0.1/24 dev lo")
        (directory / "slurm.conf").write_text(SLURM_CONFIG_TEMPLATE.format(directory=directory))
        (directory / "munge.key").write_bytes(os.urandom(64))
        sandbox.env["SLURM_CONF"] = str(directory / "slurm.conf")
        munge_options = [
            f"--{file_type}-file={directory}/munge.{file_type}" for file_type in ("key", "pid", "seed")
        ]
        with open(directory / "slurm.log", "w") as log_file:
            sandbox.spawn(
                "munged",
                "--foreground",
                "--force",
                f"--socket={directory}/munge.sock",
                *munge_options,
                stderr=log_file,
            )
            wait_until((directory / "munge.sock").exists)
            for daemon in ("slurmctld", "slurmd"):
                sandbox.spawn(*self.namespace_prefix, shutil.which(daemon), "-D", stderr=log_file)
        wait_until(lambda: self.run_command("sinfo", "-h", "-o", "%t", status=None) == "idle")

    def run_command(self, *command, **options):
        return self.sandbox.run(*self.namespace_prefix, *command, **options).stdout.strip()

    def submit_job(self, example, trainer_mode, *options):
        allocation_options = ["--nodes=1", f"--ntasks-per-node={3 if example == 'many-nodes' else 1}"]
        script = ROOT / f"service/slurm/{example}.sbatch"
        job_id = self.run_command(
            "sbatch",
            "--parsable",
            *allocation_options,
            *options,
            script,
            self.sandbox.write_script(TRAINING_SCRIPT)[1],
            trainer_mode,
        )
        file = f"runs/{job_id}/{'node0' if example == 'many-nodes' else 'sysmon'}.json"
        wait_until(
            lambda: (
                self.sandbox.read_records(file=file, trigger="interval", phase="train")
                or trainer_mode == "short"
            )
        )
        return job_id

    def wait_for_summary(self, job_id):
        wait_until(lambda: not self.run_command("squeue", "-h"), timeout=120)
        wait_until(lambda: self.sandbox.summarize_runs(f"runs/{job_id}")[0]["status"] != "running")
        result = self.sandbox.run_sysmon("summary", f"runs/{job_id}")
        [run] = self.sandbox.summarize_runs(f"runs/{job_id}")
        assert (result.stderr, run["slurm_job_id"]) == ("", int(job_id))
        return run


@pytest.fixture
def slurm(sandbox):
    cluster = SlurmCluster(sandbox)
    yield cluster
    cluster.run_command("scancel", "--partition=all")
    wait_until(lambda: not cluster.run_command("squeue", "-h"))


def test_srun_tasks_form_one_run_and_scancel_is_reported(slurm):
    run = slurm.wait_for_summary(slurm.submit_job("many-nodes", "short"))
    assert (run["status"], run["samples"], len(run["ranks"]), len(run["nodes"])) == ("finished", 60, 3, 1)
    for example in ("one-node", "many-nodes"):
        for trainer_mode in ("default", "ignore_sigterm", "exit_on_sigterm"):
            job_id = slurm.submit_job(example, trainer_mode)
            slurm.run_command("scancel", job_id)
            run = slurm.wait_for_summary(job_id)
            assert run["status"] == "killed"
            assert run["verdict"].startswith("The Slurm job was cancelled in epoch 7, train")


def test_time_limit_is_reported_in_verdict(slurm):
    job_ids = [slurm.submit_job("one-node", "ignore_sigterm"), slurm.submit_job("many-nodes", "default")]
    for job_id in job_ids:
        slurm.run_command("scontrol", "update", f"JobId={job_id}", "EndTime=now+2")
    for job_id in job_ids:
        assert slurm.wait_for_summary(job_id)["verdict"].startswith(
            "The Slurm job reached its time limit in epoch 7, train"
        )


@pytest.mark.parametrize(
    ("action", "requeue_option", "expected_verdict"),
    [
        ("preempt", "--requeue", "The Slurm job was preempted"),
        ("preempt", "--no-requeue", "The Slurm job was preempted"),
        ("fail_node", "--requeue", "A node failure ended the Slurm job"),
        ("fail_node", "--no-requeue", "A node failure ended the Slurm job"),
        ("requeue", "--requeue", "The Slurm job was requeued"),
    ],
)
def test_preemption_node_failure_and_requeue_are_distinguished(
    slurm, action, requeue_option, expected_verdict
):
    job_id = slurm.submit_job("one-node", "default", requeue_option)
    commands = {
        "preempt": ["sbatch", "--partition=urgent", "--cpus-per-task=4", "--wrap=true"],
        "fail_node": ["scontrol", "update", "NodeName=node0", "State=DOWN", "Reason=test"],
        "requeue": ["scontrol", "requeue", job_id],
    }
    slurm.run_command(*commands[action])
    slurm.sandbox.wait_for_record("summary", scope="run", file=f"runs/{job_id}/sysmon.json")
    assert slurm.sandbox.summarize_runs(f"runs/{job_id}")[0]["verdict"].startswith(
        f"{expected_verdict} in epoch 7, train"
    )
