"""Dispatches a finding: adds the stack traces of a stall, logs it, and runs the `on_finding` command."""

from __future__ import annotations

import logging
import os
import threading
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from subprocess import Popen
from typing import TYPE_CHECKING

import orjson

from sysmon.daemon.settings import Settings
from sysmon.errors import describe_error
from sysmon.tracking.run_state import RunState
from sysmon.worker_process import start_module

if TYPE_CHECKING:
    from sysmon.schema.record_types.finding import StackEvidence
    from sysmon.schema.record_types.records import FindingRecord

log = logging.getLogger("sysmon")

# Bounds the number of processes when findings arrive faster than the command exits.
_MAX_HOOK_PROCESSES = 32


@dataclass(slots=True)
class _PendingFinding:
    record: FindingRecord
    is_waiting_for_stacks: bool = False
    stack_evidence: StackEvidence | None = None


class FindingDispatcher:
    """Dispatches findings in order. `wake_loop` is called from another thread when one becomes ready."""

    def __init__(self, environ: Mapping[str, str], wake_loop: Callable[[], None]) -> None:
        self._environ = environ
        self._wake_loop = wake_loop
        self._hook_processes: list[Popen[bytes]] = []
        self._pending_findings: deque[_PendingFinding] = deque()

    def add_finding(self, finding: FindingRecord, run: RunState | None) -> None:
        pending = _PendingFinding(finding)
        is_active_stall = finding["kind"] == "stall" and finding["severity"] != "info"
        if is_active_stall and run and run.uid == os.geteuid():
            self._start_stack_dump(pending, run)
        self._pending_findings.append(pending)

    def dispatch_ready_findings(
        self, settings: Settings, *, include_pending: bool = False
    ) -> list[FindingRecord]:
        """Dispatch and return the findings that are ready. `include_pending` does not wait for stacks."""
        self._hook_processes = [process for process in self._hook_processes if process.poll() is None]
        findings = []
        while self._pending_findings:
            if self._pending_findings[0].is_waiting_for_stacks and not include_pending:
                break
            pending = self._pending_findings.popleft()
            finding = pending.record
            if pending.stack_evidence:
                finding = {**finding, "evidence": {**finding["evidence"], **pending.stack_evidence}}
            findings.append(finding)
            advice = "" if finding["severity"] == "info" else f" {finding['advice']}"
            heading = f"{finding['severity'].upper()} {finding['kind']}"
            log.warning("%s: %s: %s%s", finding["run"], heading, finding["message"], advice)
            if settings.on_finding:
                self._start_hook(settings, finding)
        return findings

    def _start_stack_dump(self, pending: _PendingFinding, run: RunState) -> None:
        pids_by_rank = {
            rank.number: rank.process.pid
            for rank in run.ranks.values()
            if rank.process and not rank.termination
        }
        thread = threading.Thread(
            target=self._dump_stacks, args=[pending, pids_by_rank], name="stacks", daemon=True
        )
        pending.is_waiting_for_stacks = True
        try:
            thread.start()
        except RuntimeError:  # The thread limit is reached.
            log.debug("Cannot start the thread that dumps stacks.", exc_info=True)
            pending.is_waiting_for_stacks = False

    def _dump_stacks(self, pending: _PendingFinding, pids_by_rank: dict[int, int]) -> None:
        from sysmon.collectors.stack_dump import dump_python_stacks

        try:
            pending.stack_evidence = dump_python_stacks(pids_by_rank, self._environ)
        finally:
            pending.is_waiting_for_stacks = False
            self._wake_loop()

    def _start_hook(self, settings: Settings, finding: FindingRecord) -> None:
        """Run the command through a separate process, which enforces the timeout after the daemon exits."""
        if len(self._hook_processes) >= _MAX_HOOK_PROCESSES:
            log.warning(
                "Skipped the on_finding command: %d instances are still running.", _MAX_HOOK_PROCESSES
            )
            return
        request = {
            "argv": settings.on_finding,
            "timeout_seconds": settings.on_finding_timeout,
            "finding": finding,
            "directory": os.path.dirname(settings.config or "/"),
            "python_path": self._environ.get("PYTHONPATH"),
        }
        try:
            request_data = orjson.dumps(request)
            process = start_module("sysmon.daemon.alerts.finding_hook", self._environ, stderr=None)
            self._hook_processes.append(process)
            assert process.stdin
            # This blocks at most briefly: only the stacks of many ranks exceed the pipe's buffer, and the
            # child reads the request first. The buffered file retries partial writes.
            with process.stdin, open(process.stdin.fileno(), "wb", closefd=False) as pipe:
                pipe.write(request_data)
        except (OSError, TypeError) as error:
            log.warning("The on_finding command could not be started: %s.", describe_error(error))
