"""Workloads with a known resource usage, for the tests and the accuracy benchmark."""

import json
import textwrap
from pathlib import Path

import psutil

from tests.support.sandbox import wait_until

MIB = 2**20

_WORKLOAD_SCRIPT = """
import json, mmap, resource

def burn(seconds):
    end = time.process_time() + seconds
    while time.process_time() < end:
        sum(range(1000))

def hold(mebibytes):
    return bytearray(b"x") * (mebibytes << 20)

def fork(function, stay=True):
    "Call `function` in a forked child. Return the child's pid once the call has returned."
    read_fd, write_fd = os.pipe()
    if not (pid := os.fork()):
        retained = function()
        os.write(write_fd, b".")
        if stay:
            signal.pause()
        else:
            os._exit(0)
    os.read(read_fd, 1)
    os.close(read_fd)
    os.close(write_fd)
    return pid

def cpu_seconds():
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)

run = sysmon.Run("job")
print(os.getpid())
for line in sys.stdin:
    answer = None
    exec(json.loads(line))
    print(json.dumps(answer))
"""


class Workload:
    """A trainer process that executes the code that it receives on stdin."""

    def __init__(self, sandbox, prefix=(), **spawn_options):
        self.sandbox = sandbox
        self.process = sandbox.spawn(*prefix, *sandbox.write_script(_WORKLOAD_SCRIPT), **spawn_options)
        self.pid = int(self.process.stdout.readline() or self.process.stderr.read())
        self._snapshot_count = 0

    def submit_code(self, code):
        print(json.dumps(textwrap.dedent(code)), file=self.process.stdin, flush=True)

    def run_code(self, code):
        """Execute `code` in the trainer, and return the value that it assigned to `answer`."""
        self.submit_code(code)
        return json.loads(self.process.stdout.readline() or self.process.stderr.read())

    def take_snapshot(self):
        self._snapshot_count += 1
        name = f"mark {self.process.pid} {self._snapshot_count}"
        self.run_code(f"run.emit({name!r})")
        return self.sandbox.wait_for_record(trigger=name)

    def sample_metrics(self):
        return self.take_snapshot()["job"]

    def wait_for_metrics(self, condition):
        return wait_until(lambda: condition(metrics := self.sample_metrics()) and metrics)

    def measure_true_memory(self):
        """Return the job's bytes, counting each page once: the sum of PSS, but mapped files in full."""
        root = psutil.Process(self.process.pid)
        rollups = [_read_smaps_rollup(process.pid) for process in (root, *root.children(recursive=True))]
        trainer_file_bytes = _read_memory_fields(f"/proc/{self.process.pid}/status")["RssFile:"]
        file_bytes = max(trainer_file_bytes, sum(rollup["Pss_File:"] for rollup in rollups))
        return file_bytes + sum(rollup["Pss_Anon:"] + rollup["Pss_Shmem:"] for rollup in rollups)


def _read_smaps_rollup(pid):
    return _read_memory_fields(f"/proc/{pid}/smaps_rollup")


def _read_memory_fields(path):
    rows = map(str.split, Path(path).read_text().splitlines())
    return {row[0]: int(row[1]) * 1024 for row in rows if row[-1] == "kB"}
