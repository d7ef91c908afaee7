"""Limits, in real cgroups and mount namespaces. The daemon is outside them."""

import os
import tempfile

import psutil
import pytest
from pytest import approx

from tests.support.sandbox import SYSMON, wait_until
from tests.support.workloads import MIB, Workload

pytestmark = pytest.mark.root


@pytest.fixture(autouse=True)
def daemon(sandbox):
    sandbox.start_daemon("--interval", 0)


def test_limits_are_lowest_among_trainer_cgroup_ancestors(sandbox, cgroups):
    cgroups.create_cgroup("job", cores=0.5, memory=2048 * MIB)
    cgroups.create_cgroup("job/step", memory=4096 * MIB)
    metrics = Workload(sandbox, cgroups.create_cgroup("job/step/task")).sample_metrics()
    assert (metrics["cpu_limit_cores"], metrics["memory_limit_bytes"]) == (0.5, 2048 * MIB)
    assert metrics["memory_limit_source"] == "cgroup"


def test_throttling_is_read_from_cgroup_with_quota(sandbox, cgroups):
    cgroups.create_cgroup("job", cores=0.2)
    job = Workload(sandbox, cgroups.create_cgroup("job/task"))
    job.sample_metrics()
    job.run_code("burn(0.2)")
    metrics = job.sample_metrics()
    assert metrics["cpu_throttled_percent"] > 50
    assert metrics["cpu_cores"] == approx(0.2, abs=0.06)


def test_cpu_affinity_limits_cores(sandbox):
    metrics = Workload(sandbox, ["taskset", "-c", min(os.sched_getaffinity(0))]).sample_metrics()
    assert (metrics["cpu_limit_cores"], metrics["cpu_allowed_cores"]) == (1, 1)


def test_memory_limit_is_capped_at_host_memory(sandbox, cgroups):
    total_bytes = psutil.virtual_memory().total
    metrics = Workload(sandbox, cgroups.create_cgroup(memory=2 * total_bytes)).sample_metrics()
    assert metrics["memory_limit_bytes"] <= total_bytes


def test_inactive_cache_counts_as_available(sandbox, cgroups):
    job = Workload(sandbox, cgroups.create_cgroup(memory=100 * MIB))
    with tempfile.NamedTemporaryFile(dir="/var/tmp") as file:  # /tmp may be a tmpfs.
        job.run_code(f"""
            with open({file.name!r}, "wb") as file:
                for _ in range(40): file.write(bytes(4 << 20)), os.fsync(file.fileno())
        """)
        metrics = job.sample_metrics()
        assert cgroups.read_memory_usage() > 85 * MIB
    assert metrics["memory_working_set_bytes"] < 40 * MIB < metrics["memory_available_bytes"]
    assert metrics["memory_peak_bytes"] < 40 * MIB


def test_reclaimable_slab_counts_as_available(sandbox, cgroups):
    job = Workload(sandbox, cgroups.create_cgroup(memory=64 * MIB))
    with tempfile.TemporaryDirectory(dir="/var/tmp") as directory:  # tmpfs keeps no negative dentries.
        lookups = f"for _ in range(5000): os.access('{directory}/' + os.urandom(8).hex(), os.F_OK)"
        wait_until(lambda: job.run_code(lookups) or cgroups.read_memory_usage() > 60 * MIB)
        metrics = job.sample_metrics()
    assert metrics["memory_available_bytes"] > 40 * MIB
    assert sandbox.summarize_runs()[0]["findings"] == []


def test_page_tables_do_not_count_as_available(sandbox, cgroups):
    job = Workload(sandbox, cgroups.create_cgroup(memory=100 * MIB))
    baseline_bytes = job.sample_metrics()["memory_available_bytes"]
    # Reading one byte per 2 MiB maps the zero page, and allocates a page table each time.
    job.run_code("""
        mapping = mmap.mmap(-1, 20 << 30, flags=mmap.MAP_PRIVATE, prot=mmap.PROT_READ)
        mapping.madvise(mmap.MADV_NOHUGEPAGE)
        mapping[:: 2 << 20]
    """)
    assert baseline_bytes - job.sample_metrics()["memory_available_bytes"] == approx(40 * MIB, rel=0.1)


def test_oom_kill_is_counted(sandbox, cgroups):
    cgroups.create_cgroup("job", memory=100 * MIB)
    job = Workload(sandbox, cgroups.create_cgroup("job/task"))
    assert job.sample_metrics()["oom_kills"] == 0
    job.submit_code("hold(300)")
    assert sandbox.wait_for_record(trigger="run_end")["job"]["oom_kills"] == 1


def test_oom_killed_job_peak_equals_limit_in_previously_full_cgroup(sandbox, cgroups):
    cgroup_prefix = cgroups.create_cgroup(memory=200 * MIB)
    sandbox.run(*cgroup_prefix, *sandbox.write_script("bytearray(b'x') * (300 << 20)"), status=-9)
    job = Workload(sandbox, cgroup_prefix)
    job.sample_metrics()
    job.submit_code("hold(300)")
    sandbox.wait_for_record(trigger="run_end")
    peaks = [record["job"]["memory_peak_bytes"] for record in sandbox.read_records("snapshot")]
    assert max(peaks) == approx(200 * MIB, rel=0.1)


def test_limits_are_updated_when_trainer_changes_cgroup(sandbox, cgroups):
    job = Workload(sandbox)
    job.sample_metrics()
    for directory in cgroups.create_cgroup(memory=512 * MIB)[-2:]:
        job.run_code(f"open('{directory}/cgroup.procs', 'w').write('0')")
    assert job.sample_metrics()["memory_limit_bytes"] == 512 * MIB


def test_shm_usage_is_read_from_trainer_mount(sandbox):
    prefix = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o size=64m shm /dev/shm && exec "$@"', "-"]
    job = Workload(sandbox, prefix)
    job.run_code("open('/dev/shm/batch', 'wb').write(bytes(48 << 20))")
    metrics = job.sample_metrics()
    assert (metrics["shm_used_bytes"], metrics["shm_total_bytes"]) == (48 * MIB, 64 * MIB)


def test_short_lived_neighbor_is_excluded_from_peak(sandbox, cgroups):
    cgroup_prefix = cgroups.create_cgroup()
    launcher = sandbox.spawn(*cgroup_prefix, *SYSMON, "run", "-o", "job.json", "--interval", 0, "--", "cat")
    sandbox.wait_for_record(file="job.json", trigger="run_start")
    sandbox.run(*cgroup_prefix, *sandbox.write_script("buffer = b'x' * (200 << 20)"))
    launcher.communicate("")
    assert sandbox.summarize_runs("job.json")[0]["memory_peak_bytes"] < 50 * MIB
