"""Builds records from run events and samples, and passes them to the analysis and the listeners."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from time import monotonic, time
from typing import TYPE_CHECKING

from sysmon.analysis.live_analyzer import LiveAnalyzer
from sysmon.collectors.host.inventory import InventoryCollector
from sysmon.collectors.host_name import get_host_name
from sysmon.collectors.kernel_files import KernelPaths
from sysmon.daemon.alerts.finding_dispatcher import FindingDispatcher
from sysmon.daemon.settings import Settings
from sysmon.protocol.event_names import triggers_snapshot
from sysmon.protocol.position import Position
from sysmon.sampling.snapshot_sampler import SnapshotSampler
from sysmon.schema.records import format_timestamp
from sysmon.store.background_writer import BackgroundWriter
from sysmon.tracking.run_state import RunEvent, RunState

if TYPE_CHECKING:
    from sysmon.schema.record_types.gpu import GpuInventory
    from sysmon.schema.record_types.hardware import Inventory
    from sysmon.schema.record_types.literals import LostData
    from sysmon.schema.record_types.records import (
        GapRecord,
        HardwareRecord,
        Record,
        TimelineRecord,
    )

log = logging.getLogger("sysmon")

# After this time, the hardware record is written with the sections that have arrived.
_INVENTORY_TIMEOUT_SECONDS = 5.0
# Lets the inventory of a very short command complete, without a long delay of its exit.
_INVENTORY_CLOSE_TIMEOUT_SECONDS = 1.0
# A smaller change of the wall clock is jitter or slewing, and is not recorded.
_MIN_CLOCK_JUMP_SECONDS = 1.0
# Longer than the default interval, whose snapshots already cover coalesced boundaries.
_COALESCED_SNAPSHOT_SECONDS = 1.5

_IDLE_INTERVAL_EVENT = RunEvent("interval", None, Position(), {})


class Recorder:
    """Passes each record to `record_listeners`. `wake_loop` interrupts the main loop's wait."""

    def __init__(
        self,
        settings: Settings,
        writer: BackgroundWriter,
        kernel_paths: KernelPaths,
        environ: Mapping[str, str],
        wake_loop: Callable[[], None],
    ) -> None:
        self.settings = settings
        self._host_name = get_host_name()
        self.sampler = SnapshotSampler(self._host_name, kernel_paths, environ, self._handle_gpu_failure)
        self.analyzer = LiveAnalyzer()
        self.record_count = 0
        self.record_listeners: list[Callable[[Record], None]] = [writer.write]
        self._finding_dispatcher = FindingDispatcher(environ, wake_loop)
        self._writer = writer
        self._inventory_collector = InventoryCollector(environ)
        self._inventory_deadline = monotonic() + _INVENTORY_TIMEOUT_SECONDS
        self._recorded_inventory: Inventory | None = None
        self._initial_clock_offset = time() - monotonic()
        self._clock_shift_seconds = 0.0
        self._stale_gpu_snapshot_count = 0  # Consecutive interval snapshots that lack a GPU's metrics.

    def record_interval_snapshots(self, runs: list[RunState]) -> None:
        """Sample the host once, and record a snapshot for each run, or one without a run."""
        start_time = monotonic()
        self.sampler.sample_host(is_interval=True)
        host_sample_seconds = monotonic() - start_time
        if self.sampler.gpu_collector.is_stale:
            self._stale_gpu_snapshot_count += 1
        elif self._stale_gpu_snapshot_count:
            self._record_stale_gpu_gap()
        run_events = [RunEvent("interval", run, run.position, {}) for run in runs]
        for run_event in run_events or [_IDLE_INTERVAL_EVENT]:
            self._record_snapshot(run_event, host_sample_seconds)

    def sample_due_jobs(self, runs: list[RunState], now: float) -> None:
        """Sample the jobs that are due between snapshots.

        A job gets an additional snapshot when it is near its memory limit, and after an OOM kill.
        """
        for run in runs:
            if now < self.sampler.get_next_sample_time(run):
                continue
            job_sampler = self.sampler.sample_job(run)
            if not job_sampler:
                continue
            if job_sampler.needs_memory_snapshot and self.settings.interval:
                self._record_snapshot(RunEvent("interval", run, run.position, {"near_memory_limit": True}))
            elif job_sampler.has_new_oom_kill:
                self._record_snapshot(RunEvent("oom_kill", run, run.position, {}))

    def check_stalls(self, runs: list[RunState]) -> None:
        """Record a snapshot when a run exceeds its stall timeout.

        The analysis detects a stall only in a snapshot, and interval snapshots may be rare or disabled.
        """
        for run in runs:
            step_count = sum(rank.step_count for rank in run.ranks.values())
            timeout = self.analyzer.get_stall_timeout(
                self._host_name, run.id, self.settings.stall_after, step_count
            )
            if timeout and run.recorded_inactive_seconds < timeout <= (run.inactive_seconds or 0):
                self._record_snapshot(RunEvent("silence", run, run.position, {}))

    def record_coalesced_boundaries(self, runs: list[RunState], now: float) -> None:
        """Record one `activity` event for the coalesced boundaries that no interval snapshot has covered."""
        for run in runs:
            if run.is_snapshot_pending and now - run.last_snapshot_time >= _COALESCED_SNAPSHOT_SECONDS:
                run.is_snapshot_pending = False
                self.record_events([RunEvent("activity", run, run.position, {})])

    def record_events(self, run_events: list[RunEvent]) -> None:
        for run_event in run_events:
            if run_event.name == "run_resume":
                self.record_gap("snapshots", None, "no daemon was recording this run", run_event.run)
            is_trigger = not run_event.skip_snapshot and triggers_snapshot(run_event.name, self.settings.on)
            if is_trigger or run_event.force_snapshot:
                self._record_snapshot(run_event)
            elif run_event.always_record:
                self._publish_timeline_record(run_event.build_record(self._host_name), run_event.run)

    def flush_findings(self, *, include_pending: bool = False) -> None:
        """Publish the findings that are ready. `include_pending` does not wait for a stall's stacks."""
        dispatcher = self._finding_dispatcher
        for finding in dispatcher.dispatch_ready_findings(self.settings, include_pending=include_pending):
            self.analyzer.process_finding(finding)
            self._publish_record(finding)

    def record_gap(self, lost: LostData, count: int | None, reason: str, run: RunState | None = None) -> None:
        """Record that `count` items of the kind `lost` are missing. `count` is None if it is unknown."""
        record: GapRecord = {
            "type": "gap",
            "time": format_timestamp(time()),
            "host": self._host_name,
            "lost": lost,
            "count": count,
            "reason": reason,
        }
        if run:
            record["run"] = run.name
            record["run_id"] = run.id
        self._analyze_and_publish(record)

    def poll_collectors(self, now: float) -> None:
        self.sampler.poll_collectors(now)
        self._inventory_collector.poll()
        is_inventory_complete = self._inventory_collector.is_complete and self.sampler.gpu_collector.inventory
        if is_inventory_complete or now > self._inventory_deadline:
            self._write_hardware_record()

    def close(self) -> None:
        self.flush_findings(include_pending=True)
        if self._stale_gpu_snapshot_count:
            self._record_stale_gpu_gap()
        self._inventory_collector.close(timeout=_INVENTORY_CLOSE_TIMEOUT_SECONDS)
        self.sampler.gpu_collector.nvidia.poll(monotonic())
        self._write_hardware_record()
        self.sampler.gpu_collector.nvidia.close()

    def _write_hardware_record(self) -> None:
        """Write the inventory once, and again only if a section arrived late or changed."""
        gpu_inventory: GpuInventory = self.sampler.gpu_collector.inventory or {"gpus": None}
        inventory: Inventory = {**self._inventory_collector.sections, **gpu_inventory}
        if inventory == self._recorded_inventory:
            return
        self._recorded_inventory = inventory
        record: HardwareRecord = {
            "type": "hardware",
            "time": format_timestamp(time()),
            "host": self._host_name,
            **inventory,
        }
        self._analyze_and_publish(record)

        def store_for_rotation(write_error: str | None) -> None:
            self._writer.recording_writer.hardware_record = record

        # Stored only after the write, so that a file that starts with this record doesn't get it twice.
        self._writer.add_callback(store_for_rotation)

    def _handle_gpu_failure(self, reason: str) -> None:
        log.warning("GPU metrics are unavailable: %s. The daemon will retry.", reason)
        self.record_gap("gpu_readings", None, reason)

    def _record_stale_gpu_gap(self) -> None:
        count = self._stale_gpu_snapshot_count
        self._stale_gpu_snapshot_count = 0
        self.record_gap(
            "gpu_readings", count, "the GPU driver returned no metrics for these interval snapshots"
        )

    def _record_snapshot(self, run_event: RunEvent, host_sample_seconds: float = 0.0) -> None:
        """`host_sample_seconds` is the duration of a host sample that the caller took for this snapshot."""
        start_time = monotonic()
        record = self.sampler.build_snapshot(run_event)
        run = run_event.run
        if run:
            inactive_seconds = run.inactive_seconds
            record["progress"]["silent_seconds"] = inactive_seconds
            run.recorded_inactive_seconds = inactive_seconds or 0
            run.is_snapshot_pending = False
            run.last_snapshot_time = monotonic()
            if self.settings.stall_after is not None:
                record["stall_after_seconds"] = self.settings.stall_after
        self._publish_timeline_record(record, run)
        duration_ms = 1000 * (host_sample_seconds + monotonic() - start_time)
        log.debug("Snapshot took %.2f ms (trigger %s, run %s).", duration_ms, run_event.name, record["run"])

    def _publish_timeline_record(self, record: TimelineRecord, run: RunState | None) -> None:
        if run:
            self._update_clock_shift()
            if self._clock_shift_seconds:
                record["clock_shift_seconds"] = self._clock_shift_seconds
        self._analyze_and_publish(record, run)

    def _analyze_and_publish(self, record: Record, run: RunState | None = None) -> None:
        for output_record in self.analyzer.enrich_record(record):
            if output_record["type"] == "finding":
                self._finding_dispatcher.add_finding(output_record, run)
                self.flush_findings()
            else:
                self._publish_record(output_record)

    def _update_clock_shift(self) -> None:
        """Track how far the wall clock has jumped since the daemon started."""
        shift_seconds = time() - monotonic() - self._initial_clock_offset
        if abs(shift_seconds - self._clock_shift_seconds) > _MIN_CLOCK_JUMP_SECONDS:
            self._clock_shift_seconds = round(shift_seconds, 3)

    def _publish_record(self, record: Record) -> None:
        self.record_count += 1
        for listener in self.record_listeners:
            listener(record)
