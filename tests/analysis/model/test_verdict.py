"""Verdicts for real process terminations, under `sysmon run` and with a separate `sysmon serve` daemon."""

import re

import pytest

from tests.support.sandbox import SYSMON
from tests.support.training_scripts import PLAIN_LOOP_PRELUDE, build_script
from tests.support.workloads import MIB

TERMINATING_SCRIPT = """
    with sysmon.Run("r") as run, run.epoch(2), run.phase("validate"):
        run.step(step=345)
        run.emit("ready", wait=True)
        {}
"""
POSITION_TEXT = "in epoch 2, validate, step 345"


@pytest.fixture(params=["wrapped", "separate_daemon"])
def run_and_summarize(request, sandbox):
    """A function that runs a command and returns the summary of its run."""

    def run_command(*command):
        if request.param == "separate_daemon":
            sandbox.start_daemon()
        prefix = [*SYSMON, "run", "--"] if request.param == "wrapped" else []
        sandbox.run(*prefix, *command, status=None)
        live_summary = sandbox.wait_for_record("summary", scope="run")
        [summary] = sandbox.summarize_runs()
        first_line = sandbox.run_sysmon("summary").stdout.splitlines()[0]
        assert first_line == f"{live_summary['run']}: {live_summary['verdict']}"
        return summary

    return run_command


@pytest.mark.parametrize(
    ("code", "expected_status", "verdict_pattern"),
    [
        ("pass", "finished", "Finished after"),
        ("{}['s3cr3t']", "failed", f"Failed with KeyError( and exit code 1)? {POSITION_TEXT}.$"),
        (
            "raise RuntimeError('CUDA out of memory.')",
            "failed",
            f"{POSITION_TEXT}: the GPU ran out of memory.$",
        ),
        ("bytearray(1 << 60)", "failed", f"{POSITION_TEXT}: host memory ran out.$"),
        (
            "os.kill(os.getpid(), signal.SIGINT), signal.pause()",
            "killed",
            f"Killed by SIGINT {POSITION_TEXT}.$",
        ),
        (
            "os.kill(os.getpid(), 9)",
            "killed",
            f"Killed( by SIGKILL)? {POSITION_TEXT}. The cause is unknown. Memory usage was",
        ),
    ],
)
def test_verdict_distinguishes_termination_causes(
    sandbox, run_and_summarize, code, expected_status, verdict_pattern
):
    run = run_and_summarize(*sandbox.write_script(TERMINATING_SCRIPT.format(code)))
    assert run["status"] == expected_status, run["verdict"]
    assert re.search(verdict_pattern, run["verdict"]), run["verdict"]
    assert "s3cr3t" not in sandbox.recording_path.read_text()


def test_verdict_reports_signal_from_shell_exit_code(sandbox):
    command = sandbox.write_script(TERMINATING_SCRIPT.format("os.abort()"))
    sandbox.run(*SYSMON, "run", "--", "sh", "-c", '"$@"; exit $?', "-", *command, status=134)
    assert sandbox.summarize_runs()[0]["verdict"] == f"Killed by SIGABRT {POSITION_TEXT}."


@pytest.mark.root
@pytest.mark.parametrize(
    "shell_prefix", [[], ["sh", "-c", '"$@"; exit $?', "-"]], ids=["direct", "under a shell"]
)
def test_oom_kill_is_out_of_memory_with_memory_usage(sandbox, cgroups, run_and_summarize, shell_prefix):
    worker_code = """
        read_fd, write_fd = os.pipe()
        if not os.fork():
            buffer = bytearray(b"x") * (100 << 20)
            os.close(1)
            os.close(2)
            os.write(write_fd, b".")
            signal.alarm(5)
            signal.pause()
        os.read(read_fd, 1)
        run.emit("allocated", wait=True)
        bytearray(b"x") * (900 << 20)
    """
    run = run_and_summarize(
        *shell_prefix,
        *cgroups.create_cgroup(memory=400 * MIB),
        *sandbox.write_script(TERMINATING_SCRIPT.format(worker_code.strip())),
    )
    memory_pattern = r"(3[6-9]\d|400) MiB of 400 MiB, of which child processes used 10\d MiB"
    cause_pattern = r"Killed by the kernel's out-of-memory \(OOM\) killer"
    pattern = f"{cause_pattern} {POSITION_TEXT}. Memory usage was {memory_pattern}."
    assert run["status"] == "out_of_memory", run["verdict"]
    assert re.fullmatch(pattern, run["verdict"]), run["verdict"]


@pytest.mark.root
def test_external_kill_near_memory_limit_is_not_out_of_memory(sandbox, cgroups, run_and_summarize):
    code = "buffer = bytearray(b'x') * (280 << 20); run.emit('allocated', wait=True); os.kill(os.getpid(), 9)"
    run = run_and_summarize(
        *cgroups.create_cgroup(memory=300 * MIB), *sandbox.write_script(TERMINATING_SCRIPT.format(code))
    )
    assert run["status"] == "killed"
    assert "of 300 MiB" in run["verdict"]


@pytest.mark.root
def test_survived_oom_kill_in_cgroup_is_noted_but_not_cause(sandbox, cgroups, run_and_summarize):
    code = """os.system(sys.executable + " -c 'bytearray(1) * (900 << 20)'"); 1 / 0"""
    run = run_and_summarize(
        *cgroups.create_cgroup(memory=200 * MIB), *sandbox.write_script(TERMINATING_SCRIPT.format(code))
    )
    assert run["status"] == "failed"
    assert "(OOM) killer killed 1 of" in run["verdict"]


@pytest.mark.root
@pytest.mark.parametrize(("shm_size", "expected_kinds"), [("16m", ["shm_full"]), ("4g", [])])
def test_worker_bus_error_is_shm_full_only_if_shared_memory_is_small(sandbox, shm_size, expected_kinds):
    code = """
        def collate(rows):
            batch = torch.zeros(8 << 20).share_memory_()
            os.kill(os.getpid(), 7)
        for batch in train: step(batch)
        for batch in data(8, num_workers=1, collate_fn=collate): pass
    """
    mount_command = f'mount -t tmpfs -o size={shm_size} shm /dev/shm && exec "$@"'
    private_shm_prefix = ["unshare", "--mount", "sh", "-c", mount_command, "-"]
    sandbox.run(
        *SYSMON,
        "run",
        "--",
        *private_shm_prefix,
        *sandbox.write_script(build_script(PLAIN_LOOP_PRELUDE, code)),
        status=1,
    )
    [run] = sandbox.summarize_runs()
    assert [finding["kind"] for finding in run["findings"]] == expected_kinds
    assert re.search("a data loader worker crashed with a bus error|shared memory ran out", run["verdict"])


def test_verdict_reports_first_failed_rank(sandbox):
    sandbox.start_daemon()
    code = """
        run = sysmon.Run("r")
        print(run.emit("epoch_start", epoch=int(os.environ["RANK"]), wait=True))
        input()
    """
    ranks = [sandbox.start_trainer(code, env={"RANK": str(rank), "WORLD_SIZE": "3"}) for rank in range(3)]
    ranks[2].kill()
    ranks[2].wait()
    for rank in ranks[:2]:
        rank.communicate("")
    verdict = sandbox.wait_for_record("summary", scope="run")["verdict"]
    assert verdict.startswith("Killed in epoch 2.")
    assert verdict.endswith("Rank 2 was the first to exit.")


def test_sigkill_loses_at_most_last_50_ms_of_steps(sandbox):
    code = """
        end_times = []
        with sysmon.Run("r") as run, run.epoch(4), run.phase("train"):
            for step in range(333):
                time.sleep(0.001)
                end_times.append(time.monotonic())
                run.step()
            print(sum(end_time < end_times[-1] - 0.052 for end_time in end_times))
            os.kill(os.getpid(), 9)
    """
    min_step_count = int(sandbox.run(*SYSMON, "run", "--", *sandbox.write_script(code), status=-9).stdout)
    last_position = sandbox.summarize_runs()[0]["last"]
    assert last_position["epoch"] == 4
    assert last_position["phase"] == "train"
    assert min_step_count <= last_position["step"] <= 333


@pytest.mark.root
def test_reclaimable_page_cache_in_cgroup_causes_no_finding(sandbox, cgroups):
    code = """
        import tempfile
        with tempfile.TemporaryFile(dir="/var/tmp") as file:
            for _ in range(40): file.write(bytes(4 << 20)), os.fsync(file.fileno()), run.emit("x", wait=True)
    """
    sandbox.run(
        *SYSMON,
        "run",
        "--",
        *cgroups.create_cgroup(memory=100 * MIB),
        *sandbox.write_script(TERMINATING_SCRIPT.format(code.strip())),
    )
    assert sandbox.summarize_runs()[0]["findings"] == []
