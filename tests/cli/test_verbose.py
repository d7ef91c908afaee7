"""`sysmon -v` and SYSMON_LOG_LEVEL."""

import os
import re
import sys

import psutil
import pytest

from tests.support.sandbox import wait_until

TRACEBACK_HEADER = "Traceback (most recent call last):"
SECRET = "zebra-4711"


@pytest.mark.parametrize(
    ("options", "level", "has_traceback"),
    [
        ([], None, False),
        ([], "", False),
        ([], "Info", False),
        ([], "ERROR", False),
        ([], "debug", True),
        (["-v"], None, True),
        (["--verbose"], "ERROR", True),
    ],
)
def test_command_error_has_traceback_only_at_debug_level(sandbox, options, level, has_traceback):
    result = sandbox.run_sysmon(
        *options, "summary", "missing.json", status=1, env={"SYSMON_LOG_LEVEL": level}
    )
    assert (TRACEBACK_HEADER in result.stderr) == has_traceback
    assert re.match(r"sysmon: .*missing\.json", result.stderr.splitlines()[-1])
    assert result.stdout == ""


def test_verbose_status_keeps_exit_status_without_daemon(sandbox):
    assert "DaemonUnreachableError" in sandbox.run_sysmon("-v", "status", status=3).stderr


def test_invalid_log_level_is_reported_once_and_job_is_recorded(sandbox):
    result = sandbox.run_sysmon("run", "-q", "--", "touch", "started", env={"SYSMON_LOG_LEVEL": "loud"})
    expected_warning = "Ignoring SYSMON_LOG_LEVEL: expected DEBUG, INFO, WARNING or ERROR, not 'loud'"
    assert result.stderr == f"sysmon: {expected_warning}\n"
    assert (sandbox.directory / "started").exists()
    assert [run["status"] for run in sandbox.summarize_runs()] == ["finished"]


def test_verbose_quiet_run_logs_settings_connections_and_snapshot_durations(sandbox):
    script = sandbox.write_script("with sysmon.Run('r') as run: print(os.getpid()); run.emit('x', wait=True)")
    result = sandbox.run_sysmon("-v", "run", "-q", "--interval", 7, "--", *script)
    trainer_pid = int(result.stdout)
    assert re.search(
        r"^sysmon: DEBUG [\d:.]+ Starting .* interval=7\.0, on=\['default'\]", result.stderr, re.M
    )
    assert f"Accepted a connection from pid {trainer_pid} " in result.stderr
    assert f"Closed the connection from pid {trainer_pid}." in result.stderr
    logged_triggers = re.findall(r"Snapshot took \d+\.\d\d ms \(trigger (\w+),", result.stderr)
    assert "x" in logged_triggers
    assert logged_triggers == [record["trigger"] for record in sandbox.read_records("snapshot")]


def test_verbose_run_leaves_trainer_stdout_and_logging_unchanged(sandbox):
    script = sandbox.write_script("""
        import logging
        with sysmon.Run("r") as run:
            run.step()
        for logger in (logging.getLogger(), logging.getLogger("sysmon")):
            print(logger.level, logger.handlers, logger.propagate)
    """)
    assert sandbox.run_sysmon("-v", "run", "--", *script).stdout == "30 [] True\n0 [] True\n"


def test_debug_log_omits_job_values_and_hook_arguments(sandbox):
    (sandbox.directory / "c.toml").write_text(
        f'on_finding = ["sh", "-c", "sleep 600", "{SECRET}"]\non_finding_timeout = 0.1\n'
    )
    script = sandbox.write_script("""
        with sysmon.Run("r", config={"model": sys.argv[1]}) as run:
            run.step({"loss": float("nan")})
    """)
    result = sandbox.run_sysmon(
        "-v", "run", "--config", "c.toml", "--", *script, SECRET, env={"MODEL": SECRET}
    )
    assert "on_finding=<redacted>" in result.stderr
    assert "on_finding command was killed" in result.stderr
    assert SECRET not in result.stderr


def test_debug_log_escapes_names(sandbox):
    daemon = sandbox.start_daemon(env={"SYSMON_LOG_LEVEL": "DEBUG"})
    sandbox.connect_client().send_and_confirm("\x1b[2Jx", run="a\nb")
    sandbox.stop_daemon(daemon)
    assert "(trigger \\x1b[2Jx, run a\\nb)" in sandbox.daemon_log
    assert sandbox.daemon_log.replace("\n", "").isprintable()


def test_traceback_escapes_exception_message(sandbox):
    stderr = sandbox.run_sysmon("-v", "summary", "a\x1b[2J\nforged.json", status=1).stderr
    assert TRACEBACK_HEADER in stderr
    assert stderr.replace("\n", "").isprintable()
    assert "\nforged" not in stderr


@pytest.mark.parametrize(("options", "level"), [(["-v"], None), ([], "debug")])
def test_verbose_start_logs_to_file_and_passes_level_to_workers(sandbox, mock_gpus, options, level):
    # This returns only if no background process keeps the command's stderr open.
    result = sandbox.run_sysmon(*options, "start", env={"SYSMON_LOG_LEVEL": level})
    client = sandbox.connect_client()
    daemon = psutil.Process(sandbox.register_process(client.send_request(ask="status")["pid"]))
    client.send_and_confirm("mark")
    log_text = sandbox.socket_path.with_suffix(".log").read_text()
    assert result.stderr == ""
    assert "with settings: output=None" in log_text
    assert "(trigger mark," in log_text
    wait_until(lambda: sandbox.read_records("hardware"))
    [worker] = wait_until(lambda: [child for child in daemon.children() if is_nvml_worker(child)])
    assert worker.environ()["SYSMON_LOG_LEVEL"] == "DEBUG"


def is_nvml_worker(process):
    return process.status() != psutil.STATUS_ZOMBIE and process.cmdline()[-1].endswith("nvml_worker")


def test_verbose_start_prints_traceback_of_daemon_startup_error(sandbox):
    stderr = sandbox.run_sysmon("-v", "start", "--config", "missing.toml", status=1).stderr
    assert "FileNotFoundError" in stderr


@pytest.mark.parametrize(("level", "has_traceback"), [("DEBUG", True), ("INFO", False)])
def test_handled_daemon_errors_have_traceback_only_at_debug_level(sandbox, level, has_traceback):
    config_path = sandbox.directory / "c.toml"
    config_path.write_text("")
    sandbox.start_daemon("--config", config_path, env={"SYSMON_LOG_LEVEL": level})
    assert not sandbox.connect_client().send_request("x", epoch="three")["ok"]
    config_path.write_text("interval = ")
    wait_until(lambda: "Config reload failed" in sandbox.daemon_log)
    assert ("InvalidEventError" in sandbox.daemon_log) == has_traceback
    assert ("TOMLDecodeError" in sandbox.daemon_log) == has_traceback


@pytest.mark.parametrize(("level", "has_warning"), [("warning", True), ("error", False)])
def test_log_level_filters_daemon_warnings(sandbox, level, has_warning):
    arguments = ["run", "--on", "epoch-end", "--", sys.executable, os.devnull]
    stderr = sandbox.run_sysmon(*arguments, env={"SYSMON_LOG_LEVEL": level}).stderr
    assert ("Did you mean 'epoch_end'" in stderr) == has_warning
    assert "DEBUG" not in stderr
