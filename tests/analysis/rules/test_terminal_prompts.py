"""A prompt at the trainer's terminal is a pause without py-spy, and a hang at a terminal is a stall."""

import os
import shlex
import sys

import pytest

from tests.analysis.rules.test_pauses import assert_only_later_hang_is_stall, wait_during_pause
from tests.support.sandbox import SYSMON
from tests.support.terminal import Terminal

STALL_TIMEOUT_SECONDS = 4
DAEMON_OPTIONS = ["--stall-after", STALL_TIMEOUT_SECONDS, "--interval", 0.3]
CONTROLLING_TERMINAL_PREFIX = ["setsid", "--ctty", "--wait"]
TRAINER_SCRIPT = """
    import select, socket, subprocess, threading, tty
    {imports}
    def train(step_count):
        for _ in range(step_count):
            time.sleep(0.01)
            run.step()
    def read_tcp_socket():
        with socket.create_server(("127.0.0.1", 0)) as server:
            socket.create_connection(server.getsockname()).recv(1)
    run = sysmon.Run("r")
    train(30)
    {statement}
    train(30)
    run.emit("trained")
    select.select([], [], [])
"""
KEY_LISTENER_CODE = "threading.Thread(target=os.read, args=[0, 1]).start()"


@pytest.fixture(autouse=True)
def disable_py_spy(sandbox):
    """The daemon searches its interpreter's directory first, so it is started from one without py-spy."""
    bin_directory = sandbox.directory / "venv/bin"
    bin_directory.mkdir(parents=True)
    for name in ("pyvenv.cfg", "lib"):
        (bin_directory.parent / name).symlink_to(os.path.join(sys.prefix, name))
    (bin_directory / "python").symlink_to(sys.executable)
    sandbox.env |= {
        "PATH": os.defpath,
        "IPYTHONDIR": str(sandbox.directory / "ipython"),
        "PROMPT_TOOLKIT_NO_CPR": "1",
    }


def build_sysmon_command(sandbox, *arguments):
    return [sandbox.directory / "venv/bin/python", *SYSMON[1:], *arguments]


def build_trainer_command(sandbox, statement, imports=""):
    return sandbox.write_script(TRAINER_SCRIPT.format(statement=statement, imports=imports))


def start_wrapped_trainer(sandbox, statement, imports=""):
    command = build_sysmon_command(
        sandbox, "run", *DAEMON_OPTIONS, "--", *build_trainer_command(sandbox, statement, imports)
    )
    return Terminal(sandbox, *CONTROLLING_TERMINAL_PREFIX, *command)


def start_daemon(sandbox):
    sandbox.spawn(*build_sysmon_command(sandbox, "serve", *DAEMON_OPTIONS))
    sandbox.wait_for_record(trigger="interval")


def assert_stall_without_pause(sandbox):
    stall = sandbox.wait_for_record("finding", kind="stall")
    assert "stacks" not in stall["evidence"]
    assert sandbox.read_records("event", event="pause_start", pause="debugger") == []


@pytest.mark.parametrize(
    ("imports", "statement", "prompt"),
    [
        ("", "breakpoint()", "(Pdb)"),
        ("", "input('Continue?')", "Continue?"),
        (
            "from IPython.terminal.debugger import TerminalPdb; ipdb = TerminalPdb()",
            "ipdb.set_trace()",
            "ipdb>",
        ),
    ],
    ids=["pdb", "input", "ipdb"],
)
def test_prompt_under_sysmon_run_is_pause(sandbox, imports, statement, prompt):
    terminal = start_wrapped_trainer(sandbox, statement, imports)
    terminal.wait_for_text(prompt)
    wait_during_pause(sandbox, "debugger", STALL_TIMEOUT_SECONDS)
    terminal.send_keys("continue\r")
    assert_only_later_hang_is_stall(sandbox)


@pytest.mark.parametrize("shell_command", ["{}", "{} | cat", "setsid --wait {}; true"])
def test_pdb_under_separate_daemon_is_pause(sandbox, shell_command):
    start_daemon(sandbox)
    command = shell_command.format(shlex.join(build_trainer_command(sandbox, "breakpoint()")))
    terminal = Terminal(sandbox, *CONTROLLING_TERMINAL_PREFIX, "sh", "-c", command)
    wait_during_pause(sandbox, "debugger", STALL_TIMEOUT_SECONDS)
    terminal.send_keys("continue\r")
    assert_only_later_hang_is_stall(sandbox)


@pytest.mark.parametrize(
    "statement",
    [
        "read_tcp_socket()",
        f"tty.setcbreak(0), {KEY_LISTENER_CODE}, select.select([], [], [])",
        "import readline; threading.Timer(0.1, lambda: [(train(10), time.sleep(0.2)) for _ in range(12)])"
        ".start(); input()",
    ],
    ids=["tcp_read", "key_listener", "training_thread"],
)
def test_hang_at_terminal_is_stall(sandbox, statement):
    start_wrapped_trainer(sandbox, statement)
    assert_stall_without_pause(sandbox)


def test_shell_prompt_does_not_pause_hung_background_job(sandbox):
    start_daemon(sandbox)
    terminal = Terminal(sandbox, *CONTROLLING_TERMINAL_PREFIX, "bash", "--norc", "+o", "history", "-i")
    terminal.send_keys(shlex.join(build_trainer_command(sandbox, "pass")) + " &\r")
    assert_stall_without_pause(sandbox)
