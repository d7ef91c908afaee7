"""Runs each injected fault and healthy job under `sysmon run`, and checks the verdict. It needs root.

Arguments select the cases whose names contain one of them. Run nothing else meanwhile.
SCORECARD_KEEP names an output directory for the recordings.
"""

import json
import os
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from tests.benchmarks import scorecard_cases
from tests.benchmarks.harness import get_script_path
from tests.support import nvml
from tests.support.cgroups import CgroupFactory
from tests.support.sandbox import SYSMON, Sandbox

TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node"]


def record_case(sandbox, cgroups, options, environment):
    (sandbox.directory / "scratch").mkdir()
    sysmon_prefix, job_prefix = [], []
    if "gpu" in environment:
        mock_nvml = nvml.FakeNvml(nvml.build_library(sandbox.directory), sandbox.directory / "nvml", count=1)
        mock_nvml.set(0, **{"reasons": 0, "event_types": 8} | environment["gpu"])
        sandbox.env |= mock_nvml.environ
    for name, mount_point in (("shm", "/dev/shm"), ("disk", "scratch")):
        if name in environment:
            mount_command = f'mount -t tmpfs -o size={environment[name]}m x {mount_point} && exec "$@"'
            sysmon_prefix = ["unshare", "--mount", "sh", "-c", mount_command, "-"]
    if "memory" in environment or "cores" in environment:
        job_prefix = cgroups.create_cgroup(
            cores=environment.get("cores"), memory=environment.get("memory", 0) << 20
        )
    if "timeout" in environment:  # PyTorch hangs when a worker can't send its batch.
        job_prefix = ["timeout", environment["timeout"]]
    if "files" in environment:
        job_prefix = ["prlimit", f"--nofile={environment['files']}"]
    for _ in range(environment.get("competing_processes", 0)):
        sandbox.spawn("sh", "-c", "while :; do :; done", start_new_session=True)
    launcher = [*TORCHRUN, environment["ranks"]] if "ranks" in environment else []
    job = [
        *job_prefix,
        sys.executable,
        *launcher,
        get_script_path("fault_injection_job.py"),
        json.dumps(options),
    ]
    sandbox.run(*sysmon_prefix, *SYSMON, "run", "--", *job, status=None)


def describe_mismatch(expected, run, live_findings):
    """Return the verdict and findings of `run` as text if they differ from `expected`, otherwise None."""
    warnings = [finding for finding in run["findings"] if finding["severity"] != "info"]
    first_warning = warnings[0] if warnings else {"kind": None, "evidence": {}}
    is_correct = (
        expected.get("status", run["status"]) == run["status"]
        and expected.get("end", {}).items() <= (run["end"] or {}).items()
        and expected.get("last", {}).items() <= run["last"].items()
        and expected.get("phrase", "") in run["verdict"]
        and expected.get("kind", first_warning["kind"]) == first_warning["kind"]
        and expected.get("evidence", {}).items() <= first_warning["evidence"].items()
        and {finding["kind"] for finding in live_findings} == {finding["kind"] for finding in run["findings"]}
    )
    if is_correct:
        return None
    messages = [f"[{finding['kind']}] {finding['message']}" for finding in run["findings"]]
    return " ".join([run["verdict"], *messages])


def main(names):
    all_cases = [*scorecard_cases.DEVELOPMENT_CASES, *scorecard_cases.HELD_OUT_CASES]
    selected_cases = [case for case in all_cases if not names or any(name in case[0] for name in names)]
    failure_count = 0
    for name, expected, options, environment in selected_cases:
        with (
            tempfile.TemporaryDirectory(dir="/var/tmp") as directory,
            closing(CgroupFactory()) as cgroups,
            closing(Sandbox(Path(directory), Path.home() / ".cache")) as sandbox,
        ):
            record_case(sandbox, cgroups, options, environment)
            [run] = sandbox.summarize_runs()
            mismatch = describe_mismatch(expected, run, sandbox.read_records("finding"))
            if output_directory := os.environ.get("SCORECARD_KEEP"):
                Path(output_directory, f"{name}.json").write_bytes(sandbox.recording_path.read_bytes())
        failure_count += bool(mismatch)
        kinds = ", ".join(finding["kind"] for finding in run["findings"])
        print(
            f"{'FAIL' if mismatch else 'pass'}  {name:52}{run['duration_seconds']:3.0f} s  "
            f"{mismatch or kinds or run['status']}",
            flush=True,
        )
    print(f"{len(selected_cases) - failure_count} of {len(selected_cases)} passed")
    sys.exit(bool(failure_count))


if __name__ == "__main__":
    main(sys.argv[1:])
