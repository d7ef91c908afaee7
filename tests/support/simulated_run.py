"""A run on a simulated clock. It uses the daemon's run tracking, so its records have the real structure."""

from contextlib import contextmanager
from functools import reduce

import orjson

from sysmon.analysis.live_analyzer import LiveAnalyzer
from sysmon.analysis.stream_analyzer import StreamAnalyzer
from sysmon.analysis.summary import summarize_run
from sysmon.collectors.kernel_files import KernelPaths
from sysmon.collectors.process import ProcessTable
from sysmon.protocol.event_names import COUNTED_EVENTS
from sysmon.protocol.step_stats import StepStats
from sysmon.schema.event import Event
from sysmon.tracking.peer import Peer
from sysmon.tracking.run_state import RunEvent
from sysmon.tracking.run_tracker import RunTracker

GIB = 2**30


def create_job_metrics():
    group_metrics = {
        "processes": 1,
        "memory_bytes": GIB,
        "memory_file_bytes": 0,
        "cpu_seconds": 0.0,
        "cpu_wait_seconds": 0.0,
    }
    return group_metrics | {
        "threads": 4,
        "memory_peak_bytes": GIB,
        "memory_limit_bytes": 16 * GIB,
        "memory_limit_source": "cgroup",
        "memory_available_bytes": 15 * GIB,
        "oom_kills": 0,
        "cpu_limit_cores": 8,
        "cpu_throttled_percent": 0,
        "cpu_throttled_seconds": 0.0,
        "shm_used_bytes": 0,
        "shm_total_bytes": 64 * GIB,
        "trainer": dict(group_metrics),
        "workers": group_metrics | {"processes": 0, "memory_bytes": 0},
        "ranks": [],
    }


def create_gpu_metrics(**overrides):
    defaults = {
        "uuid": "GPU-1",
        "index": 0,
        "in_job": True,
        "utilization_percent": 95,
        "throttle_reasons": [],
    }
    memory = {"memory_used_bytes": 20 * GIB, "memory_total_bytes": 80 * GIB}
    health = {"xid_errors": {}, "fault": None, "temperature_celsius": 60, "sm_clock_mhz": 1900}
    return defaults | memory | health | overrides


def _copy_as_json(value):
    return orjson.loads(orjson.dumps(value))


class SimulatedRun:
    """Changes to `job`, `host`, `cores` or `rates` appear in the subsequent snapshots."""

    def __init__(self, interval_seconds=1.0, retain_records=True, **start_fields):
        self.now = self._last_interval_time = 1_800_000_000.0
        self.interval_seconds = interval_seconds
        self.cores = 1.0
        self._last_event_time = self.now
        self.job = create_job_metrics()
        self.host = {"gpus": [], "cpu": {"busy_seconds": 0.0, "steal_seconds": 0.0}, "filesystems": []}
        self.rates = {}  # Each counter's increase per second, by its key path in a snapshot.
        self.records = []
        self._retain_records = retain_records
        self.live_analyzer = LiveAnalyzer()
        self._tracker = RunTracker(ProcessTable(KernelPaths()))
        self._peer = Peer(0, 0, [])
        self.emit("run_start", run="story", **start_fields)

    def emit(self, event, **fields):
        self._last_event_time = self.now
        message = Event(event, **{"time": self.now, "rank": 0} | fields)
        for run_event in self._tracker.apply_event(self._peer, message):
            if event not in COUNTED_EVENTS:
                self._record_event(run_event)

    def record_pause_event(self, event):
        """Record `pause_start` or `pause_end`."""
        run = self._tracker.runs[0]
        self._last_event_time = self.now
        self._record_event(RunEvent(event, run, run.position, {"pause": "stopped"}, skip_snapshot=True))

    def advance_time(self, seconds):
        end_time = self.now + seconds
        while self.now < end_time:
            next_time = min(end_time, self._last_interval_time + self.interval_seconds)
            self.job["cpu_seconds"] += self.cores * (next_time - self.now)
            for (*path, name), rate in self.rates.items():
                section = reduce(dict.get, path, self.host | {"job": self.job})
                section[name] += rate * (next_time - self.now)
            self.now = next_time
            if next_time == self._last_interval_time + self.interval_seconds:
                self._last_interval_time = next_time
                for run in self._tracker.runs:
                    self._record_event(RunEvent("interval", run, run.position, {}))

    def run_steps(self, count, seconds, data_wait_seconds=None, samples=8, **metrics):
        for _ in range(count):
            self.advance_time(seconds)
            if data_wait_seconds is not None:
                self.emit("data_wait", seconds=data_wait_seconds)
            self.emit("step", seconds=seconds, samples=samples, metrics=metrics)

    def emit_timed_event(self, event, seconds):
        position = self._tracker.runs[0].position
        self.emit("tally", tally=StepStats(position.epoch, position.phase, events={event: (1, seconds)}))

    @contextmanager
    def open_span(self, kind, value, **fields):
        self.emit(f"{kind}_start", **{kind: value}, **fields)
        yield
        self.emit(f"{kind}_end", **{kind: value})

    def run_epochs(self, epoch_numbers, steps=30, seconds=0.1, **options):
        for number in epoch_numbers:
            with self.open_span("epoch", number), self.open_span("phase", "train"):
                self.run_steps(steps, seconds, **options)
        return self

    def collect_findings(self, end=True, **end_fields):
        """Return the non-info findings by kind, most severe first. Assert that the live findings match."""
        if end:
            self.emit("run_end", **end_fields)
        findings_by_kind = {finding["kind"]: finding for finding in self.summarize_run()["findings"]}
        assert {record["kind"] for record in self.records if record["type"] == "finding"} == set(
            findings_by_kind
        )
        return {kind: finding for kind, finding in findings_by_kind.items() if finding["severity"] != "info"}

    def summarize_run(self):
        analysis = StreamAnalyzer(live=False)
        for record in self.records:
            analysis.process_record(record)
        return summarize_run(analysis.runs[-1])

    def _record_event(self, run_event):
        record = run_event.build_record("node", self.now)
        if not run_event.skip_snapshot:
            record |= {"type": "snapshot", "trigger": record.pop("event"), "job": self.job, **self.host}
            record["progress"]["silent_seconds"] = self.now - self._last_event_time
        enriched_records = _copy_as_json(self.live_analyzer.enrich_record(_copy_as_json(record)))
        self.last_record = enriched_records[0]
        if self._retain_records:
            self.records += enriched_records
