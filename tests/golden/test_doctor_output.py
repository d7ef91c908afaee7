import json

from tests.golden.golden_files import assert_matches_golden


def test_doctor_keys_and_check_names(sandbox, mock_gpus):
    """The states, causes and limits depend on the host, so they aren't pinned."""
    without_daemon = json.loads(sandbox.run_sysmon("doctor", "--json").stdout)
    sandbox.start_daemon()
    report = json.loads(sandbox.run_sysmon("doctor", "--json").stdout)
    structure = {
        "keys": sorted(report),
        "limits": {"keys": sorted(report["limits"])},
        "daemon_running": {"keys": sorted(report["daemon"])},
        "daemon_absent": {"keys": sorted(without_daemon["daemon"])},
        "sources": [{"source": check["source"], "keys": sorted(check)} for check in report["sources"]],
    }
    assert_matches_golden("doctor", structure)
