"""The units, as `sysmon service install` writes them, under a real systemd."""

import os
import re
import shutil

import pytest

from tests.support.sandbox import SYSMON, wait_until
from tests.support.systemd import Systemd, write_targets


def test_install_writes_files_without_calling_systemctl(sandbox):
    mock_systemctl = sandbox.directory / "systemctl"
    mock_systemctl.write_text("#!/bin/sh\ntouch reloaded\n")
    mock_systemctl.chmod(0o755)
    env = {
        "PATH": f"{sandbox.directory}:{os.environ['PATH']}",
        "XDG_CONFIG_HOME": str(sandbox.directory / "config"),
    }
    for scope_options in (["--root", sandbox.directory], ["--user"]):
        assert "daemon-reload" in sandbox.run_sysmon("service", "install", *scope_options, env=env).stdout
    assert not (sandbox.directory / "reloaded").exists()
    assert (
        sandbox.run(
            "systemd-analyze", "verify", sandbox.directory / "etc/systemd/system/sysmon.service"
        ).stdout
        == ""
    )


def test_install_preserves_edited_config(sandbox):
    sandbox.run_sysmon("service", "install", "--root", sandbox.directory)
    config = sandbox.directory / "etc/sysmon/sysmon.toml"
    config.write_text("interval = 9\n")
    assert f"Kept {config}" in sandbox.run_sysmon("service", "install", "--root", sandbox.directory).stdout
    assert config.read_text() == "interval = 9\n"


@pytest.fixture
def systemd(sandbox, nvml_library):
    del sandbox.env["SYSMON_SOCKET"]
    instance = Systemd(sandbox, nvml_library)
    yield instance
    instance.close()


class Service:
    """An installed sysmon unit. `manager` is the `systemctl` command prefix for its service manager."""

    def __init__(self, systemd, manager, user, file):
        self.systemd = systemd
        self.manager = manager
        self.user = user
        self.file = systemd.root / file.lstrip("/")

    def run_systemctl(self, *arguments):
        return self.systemd.run(*self.manager, *arguments, "sysmon").stdout.strip()

    def get_property(self, name):
        return self.run_systemctl("show", "--value", "-p", name)

    def emit_event(self, event):
        self.systemd.run(*SYSMON, "emit", event, "--wait", user=self.user)

    def read_records(self, record_type=None, **expected_fields):
        # Read a copy: resolving /proc/PID/root as a symlink gives a path outside the mount namespace.
        shutil.copy(self.file, self.systemd.sandbox.recording_path)
        return self.systemd.sandbox.read_records(record_type, **expected_fields)


@pytest.fixture
def system_service(sandbox, systemd, mock_gpus):
    systemd.run(*SYSMON, "service", "install")
    systemd.run("systemd-sysusers")
    systemd.run("usermod", "-aG", "sysmon", "nobody")
    unit = (systemd.root / "etc/systemd/system/sysmon.service").read_text()
    mock_gpu_variables = " ".join(map("=".join, mock_gpus.environ.items()))
    (systemd.unit_directory / "sysmon.service").write_text(
        f"{unit}[Service]\nEnvironment={mock_gpu_variables}\nWatchdogSec=5\n"
    )
    systemd.run("chmod", "o+rx", mock_gpus.environ["LD_LIBRARY_PATH"])
    systemd.run("systemctl", "daemon-reload")
    return Service(systemd, ["systemctl"], "nobody", "/var/log/sysmon/sysmon.json")


@pytest.fixture
def user_service(sandbox, systemd):
    home = sandbox.directory / "home"
    units_directory = home / ".config/systemd/user"
    write_targets(units_directory)
    sandbox.env |= {"HOME": str(home), "XDG_CONFIG_HOME": None, "XDG_STATE_HOME": None}
    systemd.run("chown", "-R", "nobody", home, sandbox.env["XDG_RUNTIME_DIR"])
    systemd.run(*SYSMON, "service", "install", "--user", user="nobody")
    (systemd.unit_directory / "manager.service").write_text(
        "[Service]\nType=notify\nUser=nobody\nDelegate=yes\nExecStart=/lib/systemd/systemd --user\n"
        f"Environment=HOME={home} XDG_RUNTIME_DIR={sandbox.env['XDG_RUNTIME_DIR']} "
        f"SYSTEMD_UNIT_PATH={units_directory}\n"
    )
    systemd.run("systemctl", "daemon-reload")
    systemd.run("systemctl", "start", "manager")
    manager = ["setpriv", "--reuid=nobody", "systemctl", "--user"]
    return Service(
        systemd, manager, "nobody", f"{home}/.local/state/sysmon/sysmon-{os.uname().nodename}.json"
    )


@pytest.mark.root
@pytest.mark.parametrize("fixture_name", ["system_service", "user_service"])
def test_service_records_after_start_and_after_kill(request, fixture_name):
    service = request.getfixturevalue(fixture_name)
    service.run_systemctl("start")
    service.emit_event("first")
    initial_pid = service.get_property("MainPID")
    service.run_systemctl("kill", "--signal=KILL", "--kill-who=main")
    wait_until(
        lambda: (
            service.get_property("MainPID") not in (initial_pid, "0")
            and service.get_property("SubState") == "running"
        )
    )
    service.emit_event("second")
    service.run_systemctl("reload")
    service.run_systemctl("stop")
    assert (service.get_property("Result"), service.get_property("ActiveState")) == ("success", "inactive")
    triggers = [record["trigger"] for record in service.read_records("snapshot")]
    assert [trigger for trigger in triggers if trigger != "interval"] == ["first", "second"]


@pytest.mark.root
def test_log_level_in_unit_sends_debug_messages_to_service_stderr(sandbox, systemd, system_service):
    unit_path = systemd.unit_directory / "sysmon.service"
    log_path = sandbox.directory / "service.log"
    unit = unit_path.read_text().replace("#Environment=SYSMON_LOG_LEVEL", "Environment=SYSMON_LOG_LEVEL")
    unit_path.write_text(f"{unit}StandardError=append:{log_path}\n")  # The test's systemd has no journal.
    systemd.run("systemctl", "daemon-reload")
    system_service.run_systemctl("start")
    system_service.emit_event("mark")
    assert "(trigger mark," in systemd.run("cat", log_path).stdout


@pytest.mark.root
def test_watchdog_restarts_hung_daemon(system_service):
    system_service.run_systemctl("start")
    system_service.run_systemctl("kill", "--signal=STOP", "--kill-who=main")
    wait_until(
        lambda: (
            system_service.get_property("NRestarts") == "1"
            and system_service.get_property("SubState") == "running"
        )
    )
    system_service.emit_event("again")
    assert system_service.read_records(trigger="again")


@pytest.mark.root
def test_system_service_measures_gpus_and_trainers_with_one_capability(sandbox, systemd, system_service):
    system_service.run_systemctl("start")
    pid = system_service.get_property("MainPID")
    status = dict(re.findall(r"(\w+):\s+(\w+)", systemd.run("cat", f"/proc/{pid}/status").stdout))
    assert status["Uid"] != "0"
    assert int(status["CapEff"], 16) == 1 << 19  # CAP_SYS_PTRACE
    assert status["Seccomp"] == "2"  # SECCOMP_MODE_FILTER
    allowed_syscalls = set(system_service.get_property("SystemCallFilter").split())
    assert not {"ptrace", "process_vm_readv", "pidfd_getfd"} & allowed_syscalls
    assert system_service.get_property("DevicePolicy") == "auto"
    systemd.run("test", "-c", f"/proc/{pid}/root/dev/nvidiactl")
    wait_until(lambda: system_service.read_records("hardware"))
    trainer = sandbox.write_script(
        "with sysmon.Run('r') as run: print(os.getpid()); run.emit('x', wait=True)"
    )
    trainer_pid = int(systemd.run(*trainer, user="nobody").stdout)
    [record] = system_service.read_records(trigger="x")
    assert (record["job"]["ranks"][0]["pid"], record["gpus"][0]["power_watts"]) == (trainer_pid, 312.5)
    assert system_service.read_records("hardware")[0]["network"]


@pytest.mark.root
def test_user_outside_group_cannot_send_or_read(systemd, system_service):
    system_service.run_systemctl("start")
    assert "join the sysmon group" in systemd.run(*SYSMON, "emit", "x", user="daemon", status=1).stderr
    systemd.run("cat", "/var/log/sysmon/sysmon.json", user="daemon", status=1)
    assert systemd.run("cat", "/var/log/sysmon/sysmon.json", user="nobody").stdout


def test_install_rejects_user_option_with_root_option(sandbox):
    env = {"XDG_CONFIG_HOME": str(sandbox.directory / "home")}
    result = sandbox.run_sysmon("service", "install", "--user", "--root", "x", status=2, env=env)
    assert "XDG_CONFIG_HOME" in result.stderr
    assert not (sandbox.directory / "home").exists()
