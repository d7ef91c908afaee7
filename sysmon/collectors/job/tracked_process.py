"""One process of a job, with the metrics that are cheap to read from /proc/PID."""

import os
from contextlib import suppress
from operator import add, sub
from typing import NamedTuple

from sysmon.collectors.kernel_files import KIBIBYTE, KernelFile, list_directory, parse_keyed_int
from sysmon.collectors.missing_fields import MissingFields
from sysmon.collectors.process import ProcessId, ProcStat, parse_proc_stat


class UsageCounters(NamedTuple):
    """Cumulative resource usage."""

    read_bytes: int = 0
    write_bytes: int = 0
    disk_read_bytes: int = 0
    disk_write_bytes: int = 0
    cpu_ticks: int = 0
    major_faults: int = 0
    wait_nanoseconds: int = 0

    def add(self, other: "UsageCounters") -> "UsageCounters":
        return UsageCounters._make(map(add, self, other))

    def subtract_clamped(self, other: "UsageCounters") -> "UsageCounters":
        return UsageCounters._make([max(0, difference) for difference in map(sub, self, other)])


class ResidentMemory(NamedTuple):
    """Bytes in RAM, including those shared with other processes."""

    anonymous: int = 0
    shared: int = 0
    file: int = 0

    @property
    def non_file(self) -> int:
        return self.anonymous + self.shared


def parse_memory_status(data: bytes) -> tuple[ResidentMemory, int]:
    """Return the resident memory and the peak RSS in /proc/PID/status. For a zombie, both are 0."""
    anonymous_bytes, shared_bytes, file_bytes, peak_bytes = (
        (parse_keyed_int(data, key) or 0) * KIBIBYTE
        for key in (b"RssAnon:", b"RssShmem:", b"RssFile:", b"VmHWM:")
    )
    if not anonymous_bytes:  # Sandboxes such as gVisor report only the total.
        anonymous_bytes = (parse_keyed_int(data, b"VmRSS:") or 0) * KIBIBYTE - shared_bytes - file_bytes
    return ResidentMemory(anonymous_bytes, shared_bytes, file_bytes), peak_bytes


def _parse_io_counters(data: bytes) -> UsageCounters:
    """Parse `rchar`, `wchar`, `read_bytes` and `write_bytes`: lines 0, 1, 4 and 5 of /proc/PID/io."""
    values = data.split()[1::2]
    return UsageCounters(int(values[0]), int(values[1]), int(values[4]), int(values[5]))


class TrackedProcess:
    """The constructor raises OSError or ValueError if there is no process `pid`."""

    def __init__(self, proc_root: str, pid: int, missing_fields: MissingFields) -> None:
        self.proc_directory = f"{proc_root}/{pid}"
        self._missing_fields = missing_fields
        self._stat_file = KernelFile(f"{self.proc_directory}/stat")
        self._status_file = KernelFile(f"{self.proc_directory}/status")
        self._io_file = KernelFile(f"{self.proc_directory}/io")
        self._main_thread_io_file = KernelFile(f"{self.proc_directory}/task/{pid}/io")
        self._limits_file = KernelFile(f"{self.proc_directory}/limits")
        self.stat: ProcStat = parse_proc_stat(self._stat_file.read())
        self.process_id = ProcessId(pid, self.stat.start_ticks)
        self.trainer_id: ProcessId | None = None  # Its own id for a trainer, or its trainer's for a worker.
        self.self_usage = UsageCounters()
        self.reaped_usage = UsageCounters()  # The usage of its reaped children that no sample had counted.
        self.resident = ResidentMemory()
        self.peak_rss_bytes = 0
        self.page_table_bytes = 0
        self.memory_bytes = 0  # Its part of the job's memory.
        self.non_file_bytes = 0  # `memory_bytes` without mapped files.
        self.open_files: int | None = None
        self.open_files_limit: int | None = None
        self.has_io_counters = True
        self.has_wait_counters = True
        self.schedstat_files: dict[int, KernelFile] = {}  # By thread id.
        self._wait_nanoseconds_by_thread: dict[int, int] = {}
        self._current_io = UsageCounters()
        self._previous_io = UsageCounters()
        self._previous_main_thread_io: UsageCounters | None = UsageCounters()
        self._previous_children_usage = UsageCounters()
        self._previous_children_minor_faults = 0

    @property
    def is_trainer(self) -> bool:
        return self.trainer_id == self.process_id

    @property
    def inheritable_usage(self) -> UsageCounters:
        """The usage counted so far that the kernel adds to the parent when it reaps this process."""
        cpu_usage = UsageCounters(
            cpu_ticks=self.self_usage.cpu_ticks, major_faults=self.self_usage.major_faults
        )
        return self._previous_io.add(self._previous_children_usage).add(cpu_usage)

    def poll(self) -> bool:
        """Read the counters that a parent inherits. Return False if the process has been reaped."""
        try:
            stat = parse_proc_stat(self._stat_file.read())
        except (FileNotFoundError, ProcessLookupError, ValueError):
            return False
        if stat.start_ticks != self.process_id.start_ticks or stat.is_reaped:
            return False
        self.stat = stat
        try:
            self._current_io = _parse_io_counters(self._io_file.read())
            self.has_io_counters = True
        except (OSError, ValueError, IndexError) as error:
            if self.is_running():
                self.has_io_counters = False
                self._missing_fields.add_reason("job.read_bytes", error)
        return True

    def accumulate_usage(self, counted_usage: UsageCounters | None) -> None:
        """Add the increase since the previous call to `self_usage` and `reaped_usage`.

        `counted_usage` is the `inheritable_usage` of the descendants that were reaped since then.
        """
        stat = self.stat
        children_usage = UsageCounters(
            cpu_ticks=stat.children_cpu_ticks, major_faults=stat.children_major_faults
        )
        io_increase = self._current_io.subtract_clamped(self._previous_io)
        self_io_increase = io_increase
        main_thread_io = self._read_main_thread_io() if self.is_trainer else None
        if counted_usage or stat.children_minor_faults != self._previous_children_minor_faults:
            # The kernel adds a reaped child's I/O to its parent's, but not to that of the parent's threads.
            self_io_increase = UsageCounters()
            if main_thread_io and self._previous_main_thread_io:
                self_io_increase = main_thread_io.subtract_clamped(self._previous_main_thread_io)
            children_increase = children_usage.subtract_clamped(self._previous_children_usage)
            inherited_usage = io_increase.subtract_clamped(self_io_increase).add(children_increase)
            uncounted_usage = inherited_usage.subtract_clamped(counted_usage or UsageCounters())
            self.reaped_usage = self.reaped_usage.add(uncounted_usage)
        usage = self.self_usage
        self.self_usage = UsageCounters(
            usage.read_bytes + self_io_increase.read_bytes,
            usage.write_bytes + self_io_increase.write_bytes,
            usage.disk_read_bytes + self_io_increase.disk_read_bytes,
            usage.disk_write_bytes + self_io_increase.disk_write_bytes,
            stat.cpu_ticks,
            stat.major_faults,
            usage.wait_nanoseconds + self._read_wait_increase(),
        )
        self._previous_io = self._current_io
        self._previous_main_thread_io = main_thread_io
        self._previous_children_usage = children_usage
        self._previous_children_minor_faults = stat.children_minor_faults

    def update_gauges(self, *, is_full_refresh: bool) -> None:
        self.resident = ResidentMemory()
        self.open_files = None
        if not self.stat.is_alive:
            return
        try:
            status = self._status_file.read()
            self.resident, self.peak_rss_bytes = parse_memory_status(status)
            self.page_table_bytes = (parse_keyed_int(status, b"VmPTE:") or 0) * KIBIBYTE
            # Since Linux 6.2, the size of this directory is the number of descriptors.
            fd_directory = f"{self.proc_directory}/fd"
            self.open_files = os.stat(fd_directory).st_size or len(os.listdir(fd_directory))
            if is_full_refresh or self.is_trainer or self.open_files_limit is None:
                self.open_files_limit = parse_keyed_int(self._limits_file.read(), b"Max open files")
        except (OSError, ValueError) as error:
            if self.is_running():
                self._missing_fields.add_reason("job.open_files", error)
        if not any(self.resident) and not self.is_running():  # It has exited since `poll`.
            self.stat = self.stat._replace(is_alive=False)

    def update_threads(self) -> None:
        pid = self.process_id.pid
        task_directory = f"{self.proc_directory}/task"
        is_single_threaded = self.stat.thread_count == 1 and self.schedstat_files.keys() <= {pid}
        thread_ids = [pid] if is_single_threaded else map(int, list_directory(task_directory))
        self.schedstat_files = {
            tid: self.schedstat_files.get(tid) or KernelFile(f"{task_directory}/{tid}/schedstat")
            for tid in thread_ids
        }

    def list_child_pids(self) -> list[int]:
        child_pids: list[int] = []
        for tid in self.schedstat_files:
            with suppress(OSError):
                children = KernelFile(f"{self.proc_directory}/task/{tid}/children").read()
                child_pids.extend(map(int, children.split()))
        return child_pids

    def is_running(self) -> bool:
        """Reread the state. An exiting process's files fail as denied or missing, which is no real error."""
        with suppress(OSError, ValueError):
            return parse_proc_stat(self._stat_file.read()).is_alive
        return False

    def _read_wait_increase(self) -> int:
        """Return the increase in run queue wait, in nanoseconds. The kernel tracks it only per thread."""
        previous_waits, self._wait_nanoseconds_by_thread = self._wait_nanoseconds_by_thread, {}
        increase = 0
        for tid, file in self.schedstat_files.items():
            previous_wait = previous_waits.get(tid, 0)
            try:
                wait = int(file.read().split()[1])
            except (OSError, ValueError, IndexError) as error:
                wait = previous_wait
                if tid == self.process_id.pid and self.is_running():
                    self.has_wait_counters = False
                    self._missing_fields.add_reason("job.cpu_wait_seconds", error)
            self._wait_nanoseconds_by_thread[tid] = wait
            increase += max(0, wait - previous_wait)
        return increase

    def _read_main_thread_io(self) -> UsageCounters | None:
        with suppress(OSError, ValueError, IndexError):
            return _parse_io_counters(self._main_thread_io_file.read())
        return None
