"""The cgroup v2 layouts of Docker, Kubernetes and Slurm, as fake hierarchies with real processes."""

import pytest

from sysmon.collectors.job.collector import JobCollector
from sysmon.collectors.missing_fields import MissingFields
from sysmon.collectors.process import ProcessTable
from tests.support.fake_procfs import FakeProcfs

GIB = 2**30
HOST_MEMORY = {"total_bytes": 512 * GIB, "used_bytes": 12 * GIB, "available_bytes": 500 * GIB}
POD_CGROUP = "kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod1f.slice"
SLURM_CGROUP = "system.slice/slurmstepd.scope/job_7"


class FakeNode(FakeProcfs):
    def __init__(self, sandbox):
        super().__init__(sandbox.directory / "node")
        self.sandbox = sandbox
        self.missing_fields = MissingFields()
        self.trainers = []
        self.now = 0
        self.collector = JobCollector(self.kernel_paths, self.missing_fields)
        self.mount_cgroups("/")
        self.write_files({"proc/thread-self/children": ""})

    def mount_cgroups(self, root):
        self.write_files(
            {"proc/self/mountinfo": f"1 0 0:1 {root} {self.directory}/cgroup rw - cgroup2 cgroup2 rw\n"}
        )

    def write_cgroup(
        self,
        path,
        cores=None,
        memory="max",
        used=GIB,
        inactive_cache=0,
        periods=(0, 0),
        oom_kills=0,
        pressure_usec=0,
    ):
        period_count, throttled_count = periods
        files = {
            "cpu.max": f"{cores * 100000 if cores else 'max'} 100000",
            "cpu.stat": (
                f"usage_usec 9\nnr_periods {period_count}\nnr_throttled {throttled_count}\n"
                "throttled_usec 1500000\n"
            ),
            "cgroup.type": "domain",
            "memory.max": memory,
            "memory.current": used,
            "memory.stat": f"anon {used - inactive_cache}\nactive_file 0\ninactive_file {inactive_cache}\n",
            "memory.events": f"oom 9\noom_kill {oom_kills}\n",
            **{
                f"{name}.pressure": f"some avg10=0.00 total={pressure_usec}\n"
                for name in ("cpu", "memory", "io")
            },
        }
        self.write_files({f"cgroup/{path}/{name}": text for name, text in files.items()})

    def start_trainer(self, path):
        pid = self.sandbox.spawn("sleep", 600).pid
        self.write_files({f"proc/{pid}/cgroup": f"0::/{path}\n"})
        for name in ("stat", "status", "io", "limits", "fd", "task"):
            (self.directory / f"proc/{pid}/{name}").symlink_to(f"/proc/{pid}/{name}")
        self.trainers.append(ProcessTable(self.kernel_paths).find_process(pid))

    def read_metrics(self, *names):
        self.now += 1
        metrics = self.collector.read(
            self.trainers, self.trainers, HOST_MEMORY, self.now, is_periodic=True
        ).job
        return tuple(metrics[name] for name in names)


@pytest.fixture
def node(sandbox):
    return FakeNode(sandbox)


LIMIT_FIELDS = ("cpu_quota_cores", "memory_limit_bytes", "memory_working_set_bytes")


@pytest.mark.parametrize("path", ["", "system.slice/docker-4f.scope"], ids=["container_view", "host_view"])
def test_docker_container_limits_are_read(node, path):
    node.write_cgroup(path, cores=2, memory=2 * GIB, used=2 * GIB, inactive_cache=GIB // 2)
    node.start_trainer(path)
    assert node.read_metrics(*LIMIT_FIELDS) == (2, 2 * GIB, 1.5 * GIB)


def test_memory_high_headroom_is_read_from_limiting_ancestor(node):
    node.write_cgroup("user.slice", used=7 * GIB, inactive_cache=2 * GIB)
    node.write_cgroup("user.slice/session.scope")
    node.write_files({"cgroup/user.slice/memory.high": 8 * GIB})
    node.start_trainer("user.slice/session.scope")
    assert node.read_metrics("memory_high_bytes", "memory_high_available_bytes") == (8 * GIB, 3 * GIB)


def test_only_reclaimable_slab_counts_as_available(node):
    node.write_cgroup("job", memory=8 * GIB, used=8 * GIB)
    slab = f"slab_reclaimable {5 * GIB}\nslab_unreclaimable {2 * GIB}\nslab {7 * GIB}\n"
    node.write_files({"cgroup/job/memory.stat": f"anon {GIB}\n{slab}", "cgroup/job/memory.high": 7 * GIB})
    node.start_trainer("job")
    assert node.read_metrics("memory_available_bytes", "memory_high_available_bytes") == (5 * GIB, 4 * GIB)


def test_limits_are_read_when_only_container_subtree_is_mounted(node):
    node.mount_cgroups("/docker/4f")
    node.write_cgroup("", cores=2, memory=2 * GIB)
    node.start_trainer("docker/4f")
    assert node.read_metrics(*LIMIT_FIELDS) == (2, 2 * GIB, GIB)


def test_kubernetes_container_uses_lower_pod_limit(node):
    node.write_cgroup("kubepods.slice", memory=500 * GIB, used=300 * GIB)
    node.write_cgroup(POD_CGROUP, cores=8, memory=16 * GIB, used=3 * GIB)
    node.write_cgroup(f"{POD_CGROUP}/cri-containerd-9c.scope", cores=4, memory=32 * GIB)
    node.start_trainer(f"{POD_CGROUP}/cri-containerd-9c.scope")
    assert node.read_metrics(*LIMIT_FIELDS) == (4, 16 * GIB, 3 * GIB)


def test_slurm_tasks_share_job_limit(node):
    node.write_cgroup(SLURM_CGROUP, memory=64 * GIB, used=5 * GIB)
    for task in range(2):
        node.write_cgroup(f"{SLURM_CGROUP}/step_0/user/task_{task}")
        node.start_trainer(f"{SLURM_CGROUP}/step_0/user/task_{task}")
    assert node.read_metrics(*LIMIT_FIELDS) == (None, 64 * GIB, 5 * GIB)


def test_per_rank_limits_are_summed(node):
    for name in "ab":
        node.write_cgroup(name, cores=2, memory=4 * GIB)
        node.start_trainer(name)
    assert node.read_metrics(*LIMIT_FIELDS) == (4, 8 * GIB, 2 * GIB)


def test_memory_limit_defaults_to_host_memory(node):
    node.write_cgroup("user.slice")
    node.start_trainer("user.slice")
    assert node.read_metrics(*LIMIT_FIELDS, "memory_limit_source") == (None, 512 * GIB, 12 * GIB, "host")


COUNTER_FIELDS = ("cpu_throttled_percent", "oom_kills", "memory_pressure_percent")


def test_throttling_oom_kills_and_pressure_are_relative_to_run_start(node):
    node.write_cgroup("job", cores=1, periods=(100, 10), oom_kills=5, pressure_usec=10**6)
    node.start_trainer("job")
    assert node.read_metrics(*COUNTER_FIELDS) == (None, 0, None)
    node.write_cgroup("job", cores=1, periods=(110, 18), oom_kills=6, pressure_usec=1_250_000)
    assert node.read_metrics(*COUNTER_FIELDS) == (80, 1, 25)


@pytest.mark.parametrize(
    ("sample_count", "expected_peak"), [(2, 8 * GIB), (30, 0)], ids=["victim_memory", "neighbor_memory"]
)
def test_oom_kill_sets_peak_only_if_untracked_memory_is_freed_soon(node, sample_count, expected_peak):
    node.write_cgroup("job", memory=8 * GIB, used=0)
    node.start_trainer("job")
    node.write_files({"cgroup/job/memory.peak": 8 * GIB})
    node.read_metrics()
    for used in (*[7 * GIB] * sample_count, 0):
        node.write_cgroup("job", memory=8 * GIB, used=used, oom_kills=1)
        node.read_metrics()
    assert node.collector.peak_estimator.pop_peak_bytes() == pytest.approx(expected_peak, abs=GIB / 10)


def test_decreasing_counters_have_null_rates(node):
    node.write_cgroup("job", cores=1, periods=(100, 10), oom_kills=5, pressure_usec=10**6)
    node.start_trainer("job")
    node.read_metrics()
    node.write_cgroup("job", cores=1, periods=(3, 1))
    assert node.read_metrics(*COUNTER_FIELDS) == (None, 0, None)


def test_invisible_cgroup_has_null_limits(node):
    node.write_cgroup("")
    node.start_trainer("../sibling")
    assert node.read_metrics("cpu_limit_cores", "memory_limit_bytes") == (None, None)
    assert "is not mounted" in node.missing_fields.reasons["job.memory_limit_bytes"]


def test_cgroup_without_memory_controller_uses_parent(node):
    node.write_cgroup("job", memory=8 * GIB)
    node.write_files({"cgroup/job/leaf/cgroup.procs": ""})
    node.start_trainer("job/leaf")
    assert node.read_metrics("memory_limit_bytes", "oom_kills") == (8 * GIB, 0)
