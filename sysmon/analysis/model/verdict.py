"""Determines a run's status and verdict from the way it ended."""

from __future__ import annotations

import signal
from typing import TYPE_CHECKING, NamedTuple

from sysmon import formatting
from sysmon.analysis.model.termination_tracker import (
    OOM_KILL_WINDOW_SECONDS,
    WORKER_KILL_WINDOW_SECONDS,
    ExitSnapshot,
    TerminationSignal,
    TerminationTracker,
)
from sysmon.analysis.model.timeline import Timeline
from sysmon.protocol.note_codes import format_epoch
from sysmon.schema.records import get_event_name

if TYPE_CHECKING:
    from sysmon.schema.record_types.job import JobSection
    from sysmon.schema.record_types.literals import SummaryStatus
    from sysmon.schema.record_types.run import EndSection, PositionTags

FAILURE_STATUSES: tuple[SummaryStatus, ...] = ("failed", "killed", "out_of_memory")
_SIGNAL_WINDOW_SECONDS = 1800.0  # A run that lasts this long after a SIGTERM was not ended by it.
_SIGNAL_DELAY_SECONDS = 1  # Slurm's signal may reach the trainer this long before it reaches `sysmon run`.
_SHELL_SIGNAL_OFFSET = 128  # A shell reports a signal as this plus the signal's number.
_CAUSE_MESSAGES = {
    "gpu_out_of_memory": "the GPU ran out of memory",
    "host_out_of_memory": "host memory ran out",
    "worker_killed": "a data loader worker was killed",
    "worker_bus_error": "a data loader worker crashed with a bus error",
    "worker_died": "a data loader worker exited unexpectedly",
    "shared_memory_full": "shared memory ran out",
    "disk_full": "a disk was full",
    "too_many_open_files": "the limit of open file descriptors was reached",
    "peer_lost": "the connection to another rank was lost",
}
_SIGNAL_CAUSE_MESSAGES = {
    "time_limit": "The Slurm job reached its time limit",
    "cancelled": "The Slurm job was cancelled",
    "preempted": "The Slurm job was preempted",
    "node_failure": "A node failure ended the Slurm job",
    "requeued": "The Slurm job was requeued",
    "slurm": "Slurm terminated the job with SIGTERM",
}


class Verdict(NamedTuple):
    status: SummaryStatus
    message: str


def determine_verdict(
    timeline: Timeline, tracker: TerminationTracker, *, is_running: bool, is_multi_node: bool = False
) -> Verdict:
    if timeline.end is None and is_running:
        position = format_position_clause(timeline.latest_record)
        return Verdict("running", f"Running for {_format_run_duration(timeline)}{position}.")
    verdict = _determine_exit_verdict(timeline, tracker, is_multi_node=is_multi_node)
    sigterm = tracker.termination_signal
    if (
        not sigterm
        or verdict.status == "out_of_memory"
        or timeline.now > sigterm.time + _SIGNAL_WINDOW_SECONDS
    ):
        return verdict
    return _apply_sigterm(verdict, sigterm, timeline, tracker.first_exit)


def format_position_clause(position: PositionTags) -> str:
    """Return ` in epoch 2, train, step 17`, ` after step 17`, or an empty string."""
    step = None if position["step"] is None else f"step {position['step']}"
    text = ", ".join(filter(None, (format_epoch(position), position["phase"], step)))
    if not text:
        return ""
    preposition = "in" if position["epoch"] is not None or position["phase"] else "after"
    return f" {preposition} {text}"


def _apply_sigterm(
    verdict: Verdict, sigterm: TerminationSignal, timeline: Timeline, first_exit: ExitSnapshot | None
) -> Verdict:
    end = timeline.end
    position = format_position_clause(sigterm.position)
    seconds_after_exit = sigterm.time - first_exit.time if first_exit else 0
    # Slurm also terminates the other tasks when one has failed, and then the failure is the cause.
    is_cause = seconds_after_exit <= 0 or (end is not None and end.get("signal") == "SIGTERM")
    is_delayed_cause = sigterm.cause != "slurm" and seconds_after_exit < _SIGNAL_DELAY_SECONDS
    if sigterm.cause in _SIGNAL_CAUSE_MESSAGES and (is_cause or is_delayed_cause):
        duration = formatting.format_duration(sigterm.time - timeline.start_time)
        message = f"{_SIGNAL_CAUSE_MESSAGES[sigterm.cause]}{position}, after {duration}."
        if verdict.status == "finished":
            message += " The command then exited cleanly."
        return Verdict("killed", message)
    is_sigterm_kill = verdict.status == "killed" and end is not None and _get_signal_name(end) == "SIGTERM"
    if is_cause and not is_sigterm_kill:
        return Verdict(verdict.status, f"{verdict.message} The job received SIGTERM{position}.")
    return verdict


def _determine_exit_verdict(
    timeline: Timeline, tracker: TerminationTracker, *, is_multi_node: bool
) -> Verdict:
    end = timeline.end
    first_exit = tracker.first_exit
    if end is None or first_exit is None:
        return _create_unknown_verdict(timeline)
    position = format_position_clause(timeline.latest_record)
    first_exit_note = _format_first_exit_note(timeline, end, is_multi_node=is_multi_node)
    memory_note = _format_memory_note(first_exit.memory_peak_bytes, first_exit.job)
    cause = end.get("cause")
    if _is_oom_kill(end, first_exit):
        message = f"Killed by the kernel's out-of-memory (OOM) killer{position}.{memory_note}"
        return Verdict("out_of_memory", message + first_exit_note)
    if end["status"] == "unknown":
        return _create_unknown_verdict(timeline)

    duration = _format_run_duration(timeline)
    oom_note = _format_oom_note(tracker.oom_kill_count)
    if end["status"] == "finished":
        return Verdict("finished", f"Finished after {duration}.{oom_note}")
    if end["status"] == "ended":
        message = f"The process ended{position}, after {duration}. Its exit status is unknown."
        return Verdict("ended", message + oom_note)
    if (
        cause in ("worker_killed", "worker_died")
        and first_exit.seconds_since_oom_kill <= WORKER_KILL_WINDOW_SECONDS
    ):
        message = (
            f"The kernel's out-of-memory (OOM) killer killed a data loader worker{position}.{memory_note}"
        )
        return Verdict("out_of_memory", message + first_exit_note)

    notes = first_exit_note + oom_note
    signal_name = _get_signal_name(end)
    if _is_abrupt_kill(end):
        signal_clause = f" by {signal_name}" if signal_name else ""
        if end["exit_code"] and not signal_name:
            notes += f" The command exited with code {end['exit_code']}."
        return Verdict(
            "killed", f"Killed{signal_clause}{position}. The cause is unknown.{memory_note}{notes}"
        )
    if end["error"] == "KeyboardInterrupt" or (signal_name and not end["error"]):
        return Verdict("killed", f"Killed by {signal_name or 'SIGINT'}{position}.{notes}")
    cause_clause = f": {_CAUSE_MESSAGES[cause]}" if cause in _CAUSE_MESSAGES else ""
    return Verdict("failed", f"Failed with {_format_error(end)}{position}{cause_clause}.{notes}")


def _is_oom_kill(end: EndSection, first_exit: ExitSnapshot) -> bool:
    if first_exit.seconds_since_oom_kill > OOM_KILL_WINDOW_SECONDS:
        return False
    if first_exit.lacks_exit_status:
        return True
    if end["status"] in ("unknown", "finished"):
        return False
    # A rank that was reported as killed may end the run as `ended`, if its launcher exits with 0.
    return _is_abrupt_kill(end) or (end["status"] == "ended" and not end.get("cause"))


def _is_abrupt_kill(end: EndSection) -> bool:
    """Return whether the process died without an exception, from SIGKILL or an unknown signal."""
    if end["error"]:
        return False
    signal_name = _get_signal_name(end)
    return signal_name == "SIGKILL" or (signal_name is None and end["status"] == "killed")


def _get_signal_name(end: EndSection) -> str | None:
    if end["signal"]:
        return end["signal"]
    try:
        return signal.Signals((end["exit_code"] or 0) - _SHELL_SIGNAL_OFFSET).name
    except ValueError:
        return None


def _create_unknown_verdict(timeline: Timeline) -> Verdict:
    record = timeline.latest_record
    subject = (
        "The daemon was stopped" if get_event_name(record) == "daemon_stop" else "The recording ends abruptly"
    )
    message = (
        f"{subject}{format_position_clause(record)}, after {_format_run_duration(timeline)}, so the run's "
        "exit status is unknown."
    )
    return Verdict("unknown", message + _format_memory_note(timeline.job.get("memory_bytes"), timeline.job))


def _format_run_duration(timeline: Timeline) -> str:
    return formatting.format_duration(timeline.now - timeline.start_time)


def _format_error(end: EndSection) -> str:
    exit_code = f"exit code {end['exit_code']}" if end["exit_code"] else None
    return " and ".join(filter(None, (end["error"], exit_code))) or "an error"


def _format_oom_note(oom_kill_count: int) -> str:
    if not oom_kill_count:
        return ""
    return f" The kernel's out-of-memory (OOM) killer killed {oom_kill_count} of the cgroup's processes."


def _format_first_exit_note(timeline: Timeline, end: EndSection, *, is_multi_node: bool) -> str:
    """Return a sentence that names the task, rank or host that exited first, if there are several."""
    host_clause = f", on {timeline.host}," if is_multi_node else ""
    if end["rank"] is None and "task" in end:
        subject = f"Task {end['task']}{host_clause}"
    elif is_multi_node and end.get("cause") == "peer_lost":  # Another node's failure caused this one.
        return ""
    elif end["rank"] is not None and (is_multi_node or len(timeline.job.get("ranks", ())) > 1):
        subject = f"Rank {end['rank']}{host_clause}"
    elif is_multi_node:
        subject = timeline.host
    else:
        return ""
    return f" {subject} was the first to exit."


def _format_memory_note(used_bytes: int | None, job: JobSection) -> str:
    """Return a sentence with the memory usage and its limit, or an empty string if the usage is unknown."""
    if not used_bytes:
        return ""
    if limit_bytes := job.get("memory_limit_bytes"):
        used = formatting.format_bytes(min(used_bytes, limit_bytes))
        text = f"{used} of {formatting.format_bytes(limit_bytes)}"
    else:
        text = formatting.format_bytes(used_bytes)
    workers = job.get("workers")
    if workers and (workers_bytes := workers.get("memory_bytes")):
        text += f", of which child processes used {formatting.format_bytes(min(workers_bytes, used_bytes))}"
    return f" Memory usage was {text}."
