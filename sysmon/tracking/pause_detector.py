"""Detects deliberate pauses: a stopped job, an interactive prompt, or a notebook between training cells."""

from __future__ import annotations

import logging
import os
import re
import threading
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from time import monotonic
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakKeyDictionary

from sysmon.collectors.host.cpu import TICKS_PER_SECOND
from sysmon.collectors.kernel_files import KernelPaths, read_text
from sysmon.collectors.process import ProcessId, ProcessTable
from sysmon.collectors.terminal_prompt import is_waiting_at_prompt
from sysmon.schema.event import Event
from sysmon.schema.stack_frame import StackFrame
from sysmon.tracking.run_state import RunEvent, RunState

if TYPE_CHECKING:
    from sysmon.schema.record_types.literals import PauseReason

log = logging.getLogger("sysmon")

# Limits the cost at short snapshot intervals.
MIN_CHECK_INTERVAL_SECONDS = 0.25
# The daemon checks every second, so after a gap this long it was suspended itself.
SUSPENSION_SECONDS = 5.0
# A process at a prompt uses no CPU. The margin allows for background threads.
MAX_IDLE_CORES = 0.1
# A prompt that is answered sooner is not worth a pair of records.
MIN_PROMPT_SECONDS = 2.0
# One batch of steps may arrive after the main thread has blocked. A second one is from another thread.
MIN_BACKGROUND_UPDATES = 2
# A stack dump starts a py-spy process. Several fit within the shortest default stall timeout, 10 s.
STACK_DUMP_INTERVAL_SECONDS = 2.0
# The frames in which pdb, ipdb, pudb, debugpy, PyCharm and `code.interact` wait for the user.
_PROMPT_FILE_BY_FUNCTION = {
    "interaction": re.compile(r"\b(pdb|debugger)\.py$"),
    "do_wait_suspend": re.compile(r"\bpydevd"),
    "_do_wait_suspend": re.compile(r"\bpydevd"),
    "raw_input": re.compile(r"\bcode\.py$"),
}
_STATE_PATTERN = re.compile(r"^State:\s*(\w)", re.MULTILINE)
_CONTEXT_SWITCH_PATTERN = re.compile(r"ctxt_switches:\s*(\d+)")


class _ProcessSample(NamedTuple):
    state: str  # The main thread's state letter in /proc.
    context_switch_count: int  # Of the main thread. While it is constant, so is that thread's stack.
    cpu_seconds: float


@dataclass
class _MainThreadWait:
    """An interval in which a trainer's main thread has not run."""

    context_switch_count: int
    step_count: int
    update_count: int = 0  # The number of checks that found a new `step_count`.


@dataclass
class _PauseState:
    reason: PauseReason | None = None  # None unless the run is paused.
    is_between_cells: bool = False
    samples: dict[ProcessId, _ProcessSample] = field(default_factory=dict)
    waits: dict[ProcessId, _MainThreadWait] = field(default_factory=dict)
    is_at_terminal_prompt: bool = False
    has_prompt_frame: bool = False  # According to the last stack dump.
    stack_dump: Future[bool] | None = None
    dumped_at: float = 0.0
    dumped_switch_counts: dict[ProcessId, int] = field(default_factory=dict)


class PauseDetector:
    def __init__(self, process_table: ProcessTable, kernel_paths: KernelPaths | None = None) -> None:
        self._process_table = process_table
        self._kernel_paths = kernel_paths or KernelPaths()
        self._states: WeakKeyDictionary[RunState, _PauseState] = WeakKeyDictionary()
        self._checked_at = monotonic()

    @property
    def is_overdue(self) -> bool:
        """Whether `check_runs` must precede the next event, which may be the step that spans a suspension."""
        return monotonic() - self._checked_at >= SUSPENSION_SECONDS

    def observe_event(self, run: RunState, event: Event) -> None:
        """Discard the evidence of a pause in `run`: `event` shows that the trainer is active."""
        if event.event != "run_resume":
            state = self._get_state(run)
            state.is_between_cells = event.cell_ended
            state.has_prompt_frame = False
            state.stack_dump = None
            state.is_at_terminal_prompt = False

    def check_runs(self, runs: list[RunState]) -> list[RunEvent]:
        """Return an event for each pause that started or ended, and exclude pauses from inactive time."""
        now = monotonic()
        elapsed_seconds = now - self._checked_at
        if elapsed_seconds < MIN_CHECK_INTERVAL_SECONDS:
            return []
        self._checked_at = now
        run_events = []
        for run in runs:
            state = self._get_state(run)
            reason = self._get_pause_reason(run, state, elapsed_seconds)
            if reason == "suspended" and run.last_event_time:
                # A daemon that is merely starved of CPU must not reset the inactive time of a hung run.
                run.last_event_time = min(now, run.last_event_time + elapsed_seconds)
            elif reason and run.last_event_time:
                run.last_event_time = now
            if reason and not state.reason:
                run_events.append(
                    RunEvent("pause_start", run, run.position, {"pause": reason}, skip_snapshot=True)
                )
            elif state.reason and not reason:
                run_events.append(
                    RunEvent("pause_end", run, run.position, {"pause": state.reason}, skip_snapshot=True)
                )
            state.reason = reason
        return run_events

    def _get_state(self, run: RunState) -> _PauseState:
        if run not in self._states:
            self._states[run] = _PauseState()
        return self._states[run]

    def _get_pause_reason(
        self, run: RunState, state: _PauseState, elapsed_seconds: float
    ) -> PauseReason | None:
        trainers = [rank.process for rank in run.ranks.values() if rank.process and not rank.termination]
        previous = state.samples
        state.samples = {process: sample for process in trainers if (sample := self._sample_process(process))}
        if not state.samples:
            return None
        _update_waits(run, state)
        # One stopped rank among running ones is a fault, and the others' wait is a stall.
        if all(_is_stopped(sample, previous.get(process)) for process, sample in state.samples.items()):
            return "stopped"
        idle_samples = {
            process: sample
            for process, sample in state.samples.items()
            if process in previous
            and sample.cpu_seconds - previous[process].cpu_seconds <= MAX_IDLE_CORES * elapsed_seconds
        }
        if state.is_between_cells:
            return "notebook"
        if elapsed_seconds >= SUSPENSION_SECONDS and len(idle_samples) == len(state.samples):
            return "suspended"
        if state.is_at_terminal_prompt or (run.inactive_seconds or 0) >= MIN_PROMPT_SECONDS:
            state.is_at_terminal_prompt = any(
                wait.update_count < MIN_BACKGROUND_UPDATES
                and is_waiting_at_prompt(process.pid, self._kernel_paths)
                for process, wait in state.waits.items()
            )
        if state.is_at_terminal_prompt:
            state.has_prompt_frame = False
            state.stack_dump = None
            return "debugger"
        if run.uid == os.geteuid():
            _check_for_prompt(state, idle_samples, run.inactive_seconds or 0)
        return "debugger" if state.has_prompt_frame else None

    def _sample_process(self, process: ProcessId) -> _ProcessSample | None:
        with suppress(OSError):
            stat = self._process_table.read_stat(process.pid)
            status = read_text(f"{self._kernel_paths.proc}/{process.pid}/status") or ""
            if stat and (state_match := _STATE_PATTERN.search(status)):
                switch_count = sum(map(int, _CONTEXT_SWITCH_PATTERN.findall(status)))
                return _ProcessSample(state_match[1], switch_count, stat.cpu_ticks / TICKS_PER_SECOND)
        return None


def _is_stopped(sample: _ProcessSample, previous: _ProcessSample | None) -> bool:
    # State `t` is a ptrace stop. A profiler causes brief ones, so it must span two samples, as under gdb.
    return sample.state == "T" or (sample.state == "t" and sample == previous)


def _update_waits(run: RunState, state: _PauseState) -> None:
    """Count step updates while each main thread is blocked: a prompt does not pause other threads."""
    previous_waits = state.waits
    state.waits = {}
    for process, sample in state.samples.items():
        step_count = sum(rank.step_count for rank in run.ranks.values() if rank.process == process)
        wait = previous_waits.get(process)
        if not wait or wait.context_switch_count != sample.context_switch_count:
            wait = _MainThreadWait(sample.context_switch_count, step_count)
        if step_count != wait.step_count:
            wait.update_count += 1
            wait.step_count = step_count
        state.waits[process] = wait


def _check_for_prompt(
    state: _PauseState, idle_samples: dict[ProcessId, _ProcessSample], inactive_seconds: float
) -> None:
    """Collect a finished stack dump, or start one if an idle trainer has run since the last dump."""
    if state.stack_dump:
        if state.stack_dump.done():
            state.has_prompt_frame = state.stack_dump.result()
            state.stack_dump = None
        return
    switch_counts = {process: sample.context_switch_count for process, sample in idle_samples.items()}
    if not switch_counts:
        state.has_prompt_frame = False
        state.dumped_switch_counts = {}
    elif (
        switch_counts != state.dumped_switch_counts
        and (state.has_prompt_frame or inactive_seconds >= STACK_DUMP_INTERVAL_SECONDS)
        and monotonic() - state.dumped_at >= STACK_DUMP_INTERVAL_SECONDS
    ):
        result: Future[bool] = Future()
        pids = [process.pid for process in switch_counts]
        try:
            threading.Thread(target=_find_prompt, args=[pids, result], name="prompt", daemon=True).start()
        except RuntimeError:  # The thread limit is reached.
            log.debug("cannot start the thread that dumps stacks", exc_info=True)
        else:
            state.stack_dump = result
            state.dumped_at = monotonic()
            state.dumped_switch_counts = switch_counts


def _find_prompt(pids: list[int], result: Future[bool]) -> None:
    """Set `result` to whether any thread of `pids` is in a debugger or console prompt."""
    from sysmon.collectors.stack_dump import dump_stacks

    stacks = dump_stacks(dict(enumerate(pids)), os.environ).stacks
    frames = (frame for threads in stacks.values() for thread in threads.values() for frame in thread)
    result.set_result(any(map(_is_prompt_frame, frames)))


def _is_prompt_frame(frame: StackFrame) -> bool:
    function_name = frame.function.rpartition(".")[2]
    file_pattern = _PROMPT_FILE_BY_FUNCTION.get(function_name)
    return bool(file_pattern and file_pattern.search(frame.file))
