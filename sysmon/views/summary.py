"""Formats a run summary as text."""

from __future__ import annotations

from itertools import islice
from typing import TYPE_CHECKING

from sysmon import formatting
from sysmon.protocol.note_codes import list_notes
from sysmon.schema.stack_frame import decode_frame
from sysmon.views import tables

if TYPE_CHECKING:
    from sysmon.schema.record_types.finding import FindingEntry
    from sysmon.schema.record_types.summary import RunSummary

_MAX_FRAMES = 4  # More would not fit on one terminal line.
_MAX_STACKS = 8  # One per GPU of a typical node.
# Callers in these directories are omitted, so that the frames shown are those of the user's code.
_LIBRARY_DIRECTORIES = (
    "torch/",
    "sysmon/",
    "lightning/",
    "pytorch_lightning/",
    "transformers/",
    "accelerate/",
    "keras/",
)


def format_summary(run: RunSummary) -> str:
    """Return the text that `sysmon summary` prints for one run."""
    lines = [f"{run['run']}: {run['verdict']}", *list_notes(run)]
    if resource_usage := _format_resource_usage(run):
        lines.append(resource_usage)
    for finding in run["findings"]:
        lines += ["", f"{finding['severity'].upper()} {finding['kind']}: {finding['message']}"]
        lines += [f"  {line}" for line in (finding["advice"], *format_stacks(finding))]
    if run["phases"] or run.get("epochs"):
        lines += ["", *tables.build_epoch_table(run).format_lines()]
        if omitted_count := run.get("epochs_left_out"):
            lines.append(f"Omitted epochs: {omitted_count}. Run `sysmon summary` to list all epochs.")
        lines += ["", _format_wall_time(run)]
    if len(run.get("nodes", ())) > 1:
        lines += ["", *tables.build_node_table(run["nodes"]).format_lines()]
    if len(run.get("ranks", ())) > 1:
        lines += ["", *tables.build_rank_table(run["ranks"]).format_lines()]
    return "\n".join(map(formatting.escape_unprintable, lines))


def format_stacks(finding: FindingEntry) -> list[str]:
    """Return one line per rank, with the innermost frame of its first thread and that frame's callers."""
    lines = []
    for rank, frames_by_thread in islice(finding["evidence"].get("stacks", {}).items(), _MAX_STACKS):
        frames: list[str] = next(iter(frames_by_thread.values()), [])
        callers = [frame for frame in frames[1:] if not _is_library_frame(frame)]
        displayed_frames = (frames[:1] + callers)[:_MAX_FRAMES]
        lines.append(f"rank {rank} is in {' < '.join(displayed_frames)}")
    return lines


def _is_library_frame(encoded_frame: str) -> bool:
    frame = decode_frame(encoded_frame)
    return frame is not None and frame.file.startswith(_LIBRARY_DIRECTORIES)


def _format_wall_time(run: RunSummary) -> str:
    components = [
        f"{component.label} {formatting.format_duration(component.seconds)}"
        for component in tables.get_wall_time_breakdown(run)
    ]
    return f"Wall time: {', '.join(components)}"


def _format_resource_usage(run: RunSummary) -> str:
    def format_memory(peak_bytes: float) -> str:
        return formatting.format_usage(peak_bytes, run["memory_limit_bytes"])

    fields: list[tuple[str, float | None, tables.CellFormatter]] = [
        ("CPU time", run.get("cpu_seconds"), formatting.format_duration),
        ("peak memory", run.get("memory_peak_bytes"), format_memory),
        ("read", run.get("read_bytes"), formatting.format_bytes),
        ("written", run.get("write_bytes"), formatting.format_bytes),
        ("GPU energy", run.get("gpu_energy_joules"), formatting.format_energy),
        ("host CPU time", run.get("host_cpu_seconds"), formatting.format_duration),
        ("host peak memory", run.get("host_memory_peak_bytes"), formatting.format_bytes),
        ("host GPU energy", run.get("host_gpu_energy_joules"), formatting.format_energy),
        ("Slurm job", run.get("slurm_job_id"), str),
    ]
    return ", ".join(
        f"{label} {format_value(value)}" for label, value, format_value in fields if value is not None
    )
