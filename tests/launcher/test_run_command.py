"""`sysmon run` is transparent: the command behaves as it does without the launcher."""

import fcntl
import os
import pty
import signal
import sys
import termios

import psutil
import pytest

from tests.support.sandbox import ROOT, SYSMON, count_events, has_exited, wait_until

RUN_PREFIX = [*SYSMON, "run", "--"]
PRINT_SIGNALS_SCRIPT = """
    blocked_signals = [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2]
    signal.pthread_sigmask(signal.SIG_BLOCK, blocked_signals)
    print("ready")
    while (number := signal.sigwait(blocked_signals)) != signal.SIGUSR2:
        print(signal.Signals(number).name)
    with sysmon.Run("saving"):
        print("end", list(signal.sigpending()))
"""


def start_wrapped_script(sandbox, code, *options, **spawn_options):
    process = sandbox.spawn(*SYSMON, "run", *options, "--", *sandbox.write_script(code), **spawn_options)
    assert process.stdout.readline() == "ready\n"
    return process


def find_child(process, command_substring):
    children = psutil.Process(process.pid).children()
    [matching_child] = [
        candidate for candidate in children if command_substring in " ".join(candidate.cmdline())
    ]
    return matching_child


def test_standard_streams_and_exit_code_pass_through(sandbox):
    result = sandbox.run(*RUN_PREFIX, "sh", "-c", "cat; echo err >&2; exit 7", input="in\0put", status=7)
    assert (result.stdout, result.stderr.splitlines()[0]) == ("in\0put", "err")
    end = sandbox.wait_for_record(trigger="run_end")["end"]
    assert (end["status"], end["exit_code"]) == ("failed", 7)


@pytest.mark.parametrize("signal_name", ["SIGKILL", "SIGSEGV", "SIGTERM", "SIGINT", "SIGPIPE"])
def test_fatal_signal_is_propagated_to_launcher(sandbox, signal_name):
    sandbox.run(*RUN_PREFIX, "sh", "-c", f"kill -{signal_name[3:]} $$", status=-signal.Signals[signal_name])
    end = sandbox.wait_for_record(trigger="run_end")["end"]
    assert (end["status"], end["signal"]) == ("killed", signal_name)


@pytest.mark.parametrize("prefix", [[], ["nohup"]])
def test_signal_masks_limits_and_descriptors_are_inherited_unchanged(sandbox, prefix):
    probe_command = [
        "sh",
        "-c",
        "grep -E 'Sig(Blk|Ign)|Umask' /proc/self/status; cat /proc/self/limits; ls /proc/self/fd",
    ]
    assert (
        sandbox.run(*prefix, *RUN_PREFIX, *probe_command).stdout
        == sandbox.run(*prefix, *probe_command).stdout
    )


@pytest.mark.parametrize(("program", "status"), [("no-such-program", 127), ("/etc/passwd", 126)])
def test_unrunnable_command_returns_shell_exit_status(sandbox, program, status):
    assert program in sandbox.run(*RUN_PREFIX, program, status=status).stderr
    assert not sandbox.recording_path.exists()


def test_foreground_command_receives_each_ctrl_c_once(sandbox):
    master_descriptor, terminal_descriptor = pty.openpty()
    code = "\n    assert os.tcgetpgrp(0) == os.getpgrp()" + PRINT_SIGNALS_SCRIPT
    process = start_wrapped_script(
        sandbox, code, stdin=terminal_descriptor, preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0)
    )
    for _ in range(3):
        os.write(master_descriptor, b"\x03")
        assert process.stdout.readline() == "SIGINT\n"
        process.send_signal(signal.SIGUSR1)  # The launcher forwards it after handling the SIGINT.
        assert process.stdout.readline() == "SIGUSR1\n"
    process.send_signal(signal.SIGUSR2)
    assert (process.communicate()[0], process.returncode) == ("end []\n", 0)
    os.close(master_descriptor)
    os.close(terminal_descriptor)


@pytest.mark.parametrize("send_signal", [os.kill, os.killpg])
@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGUSR1])
def test_signal_is_delivered_once_and_recording_continues(sandbox, signal_number, send_signal):
    process = start_wrapped_script(sandbox, PRINT_SIGNALS_SCRIPT)
    send_signal(process.pid, signal_number)
    assert process.stdout.readline() == f"{signal_number.name}\n"
    process.send_signal(signal.SIGUSR2)
    assert process.communicate()[0] == "end []\n"
    assert sandbox.wait_for_record(trigger="run_end", run="saving")["end"]["status"] == "finished"


def test_sigterm_to_daemon_does_not_stop_recording(sandbox):
    process = start_wrapped_script(sandbox, PRINT_SIGNALS_SCRIPT)
    find_child(process, "sysmon.daemon").terminate()
    process.send_signal(signal.SIGUSR2)
    assert process.wait() == 0
    assert sandbox.read_records(trigger="run_end", run="saving")


def test_short_command_records_start_and_end_and_removes_temporary_files(sandbox):
    sandbox.run(
        *RUN_PREFIX, "sleep", 0.2, env={"SYSMON_SOCKET": None, "TMPDIR": str(sandbox.directory / "runtime")}
    )
    assert [record["trigger"] for record in sandbox.read_event_snapshots()] == ["run_start", "run_end"]
    assert sandbox.read_records("hardware")
    assert os.listdir(sandbox.directory / "runtime") == []


def test_first_run_adopts_command_run_and_later_runs_are_separate(sandbox):
    sandbox.run(
        *RUN_PREFIX,
        *sandbox.write_script("for name in 'ab':\n with sysmon.Run(name) as run: run.step()", "train.py"),
    )
    starts = sandbox.read_records(trigger="run_start")
    ends = sandbox.read_records(trigger="run_end")
    assert [record["run"] for record in starts + ends] == ["train.py", "b", "a", "b"]
    assert [record["run_id"] for record in starts] == [record["run_id"] for record in ends]
    assert ends[-1]["end"]["exit_code"] == 0


def test_emit_in_shell_script_tags_command_run(sandbox):
    sandbox.run(*RUN_PREFIX, "sh", "-c", '"$@" emit epoch_start --epoch 5; true', "-", *SYSMON)
    assert [(record["run"], record["epoch"]) for record in sandbox.read_event_snapshots()] == [
        ("sh", None),
        ("sh", 5),
        ("sh", 5),
    ]


@pytest.mark.parametrize(
    "options", [["-o", "/proc/nowhere/x.json"], ["-o", "notes.txt"], ["--config", "notes.txt"]]
)
def test_recording_failure_runs_command_with_one_warning(sandbox, options):
    (sandbox.directory / "notes.txt").write_text("my notes")
    code = "with sysmon.Run('r') as run: run.step(); print('trained')"
    result = sandbox.run_sysmon("run", *options, "--", *sandbox.write_script(code))
    [warning] = result.stderr.splitlines()
    assert result.stdout == "trained\n"
    assert warning.startswith("sysmon: not recording")


def test_daemon_finishes_recording_and_exits_after_launcher_is_killed(sandbox):
    process = start_wrapped_script(sandbox, "with sysmon.Run('r'):\n print('ready')\n input()")
    daemon_pid = sandbox.register_process(find_child(process, "sysmon.daemon").pid)
    process.kill()
    process.communicate("\n")
    wait_until(lambda: has_exited(daemon_pid))
    assert sandbox.wait_for_record(trigger="run_end", run="r")["end"]["status"] == "finished"


def test_concurrent_commands_record_to_separate_files(sandbox):
    first_launcher = start_wrapped_script(sandbox, "print('ready'); input()")
    assert "recording to sysmon.2.json" in sandbox.run(*RUN_PREFIX, "true").stderr
    first_launcher.communicate("\n")
    assert [len(sandbox.read_event_snapshots(file=name)) for name in ("sysmon.json", "sysmon.2.json")] == [
        2,
        2,
    ]


@pytest.mark.parametrize("arguments", [["train.py", "--token", "hf_s3cr3t"], ["-c", "'hf_s3cr3t'"]])
def test_token_in_arguments_or_environment_appears_in_no_output(sandbox, arguments):
    sandbox.write_script("sysmon.Run().step()", "train.py")
    result = sandbox.run(*RUN_PREFIX, sys.executable, *arguments, env={"HF_TOKEN": "hf_s3cr3t"})
    assert (
        "s3cr3t"
        not in sandbox.recording_path.read_text()
        + result.stderr
        + sandbox.run_sysmon("tail", "--no-follow").stdout
    )
    assert sandbox.wait_for_record(trigger="run_start")["command"].startswith("python")


@pytest.mark.parametrize("subcommand", ["run", "start"])
def test_pytorch_training_with_loader_workers_is_recorded(sandbox, subcommand):
    training_command = [sys.executable, ROOT / "docs/examples/train.py", "--epochs", 2]
    if subcommand == "run":
        sandbox.run_sysmon("run", "--interval", 0.05, "--", *training_command)
    else:
        sandbox.start_background_daemon("--interval", 0.05)
        sandbox.run(*training_command)
        sandbox.run_sysmon("stop")
    ends = [
        (record["epoch"], record["phase"], record["step"])
        for record in sandbox.read_event_snapshots(trigger="phase_end")
    ]
    assert ends == [(0, "train", 200), (0, "validate", 200), (1, "train", 400), (1, "validate", 400)]
    assert sandbox.read_records(trigger="interval", run="quarters", epoch=1, phase="train")
    assert count_events(sandbox.read_records()) == 400
    assert sandbox.wait_for_record(trigger="run_end")["end"]["status"] == "finished"
    assert len(sandbox.read_types_with_jq()) == len(sandbox.read_records())
