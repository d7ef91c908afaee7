"""The parsed form of a message on the daemon's socket."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from sysmon.protocol.gpu_environment import GpuEnvironment
from sysmon.protocol.json_values import JsonObject
from sysmon.protocol.position import Position
from sysmon.protocol.step_stats import StepStats

if TYPE_CHECKING:
    from sysmon.schema.record_types.literals import EndStatus


@dataclass(slots=True)
class Event:
    """One message. The fields are named after its keys, which `docs/wire.md` describes."""

    event: str = ""
    ask: str | None = None
    id: int | None = None
    wait: bool = False
    run: str | None = None
    run_id: str | None = None
    rank: int | None = None
    pid: int | None = None
    time: float | None = None
    epoch: int | None = None
    phase: str | None = None
    step: int | None = None
    samples: int | None = None
    seconds: float | None = None
    metrics: dict[str, float] | None = None
    tally: StepStats | None = None
    position: Position | None = None
    dropped: int | None = None
    guest: bool = False
    quiet: bool = False
    sequence: int | None = None  # Identifies an event that may also be in the sender's journal.
    coalesce: bool | None = None  # Whether a boundary is above the rate limit, if its sender tracks that.
    epoch_gap: float | None = None  # With `phase_start`: see `split_epoch_transition`.
    epochs: int | None = None
    world_size: int | None = None
    tasks: int | None = None
    slurm_job_id: int | None = None
    config: JsonObject | None = None
    command: str | None = None
    error: str | None = None
    cause: str | None = None
    exit_code: int | None = None
    signal: str | None = None
    gpus: GpuEnvironment | None = None
    largest_process_bytes: int | None = None
    child_peak_bytes: int | None = None  # The peak RSS of the sender's reaped children, if it increased.
    batch: int | None = None
    batches: int | None = None
    total_samples: int | None = None
    last_epoch: int | None = None
    last_step: int | None = None
    group: str | None = None
    note: str | None = None  # A code from `protocol.note_codes`.
    at: Position | None = None  # The position of a metrics row, if the trainer's may have changed since.
    arrays: JsonObject | None = None
    at_exit: bool = False  # With `run_end`: sent by an exit handler, which cannot read the exit status.
    cell_ended: bool = False  # The notebook cell that ran the training has ended.
    status: EndStatus | None = None  # For a trainer log without an end marker. Never read from a message.
    may_coalesce: bool = False  # Whether the triggers allow coalescing. Never read from a message.
