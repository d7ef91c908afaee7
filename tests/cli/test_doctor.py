import json

import pytest

from tests.support import nvml
from tests.support.sandbox import SYSMON


def get_sources(sandbox, *options):
    report = json.loads(sandbox.run_sysmon("doctor", "--json", *options).stdout)
    return {row["source"]: row for row in report["sources"]}


def test_doctor_gives_cause_and_remedy_for_unavailable_sources(sandbox):
    sources = get_sources(sandbox)
    assert {sources[name]["state"] for name in ("CPU", "memory", "job's CPU time", "job's I/O")} == {
        "working"
    }
    assert all(row["cause"] and row["remedy"] for row in sources.values() if row["state"] != "working")


def test_doctor_distinguishes_working_absent_and_denied_gpu_sources(sandbox, mock_gpus):
    mock_gpus.set(nvmlDeviceGetTotalEnergyConsumption=nvml.NO_PERMISSION)
    mock_gpus.set(nvmlDeviceGetUtilizationRates=nvml.NOT_SUPPORTED)
    sources = get_sources(sandbox)
    states = [sources[name]["state"] for name in ("GPU memory", "GPU utilisation", "GPU energy")]
    assert states == ["working", "absent", "denied"]


@pytest.mark.root
def test_doctor_reports_denied_sources_for_other_users_job(sandbox):
    job = sandbox.start_trainer("os.setuid(61001)\nprint('ready')\nsys.stdin.read()")
    drop_capabilities_prefix = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"]
    stdout = sandbox.run(*drop_capabilities_prefix, *SYSMON, "doctor", "--pid", job.pid).stdout
    states = {line[:24].strip(): line[25:33].strip() for line in stdout.splitlines()}
    expected = {"job's CPU time": "working", "job's I/O": "denied", "job's shared pages": "denied"}
    assert {name: states[name] for name in expected} == expected
    assert "as the job's own user" in stdout


def test_doctor_reports_reachable_daemon(sandbox):
    assert f"no daemon is listening at {sandbox.socket_path}" in sandbox.run_sysmon("doctor").stdout
    sandbox.start_daemon()
    assert (
        f"listening at {sandbox.socket_path}, recording to {sandbox.recording_path}"
        in sandbox.run_sysmon("doctor").stdout
    )


def test_doctor_reports_nonexistent_pid(sandbox):
    result = sandbox.run_sysmon("doctor", "--pid", 2**22 + 1, status=1)
    assert result.stderr == "sysmon: --pid: process 4194305 does not exist; pass the PID of a running job\n"
