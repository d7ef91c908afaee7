"""The summaries of a phase, an epoch and a run, and the output of `sysmon summary --json`."""

from collections.abc import Sequence
from typing import TypeAlias, TypedDict, final

from sysmon.schema.record_types.finding import FindingEntry
from sysmon.schema.record_types.literals import MetricValue, RankStatus, SummaryStatus
from sysmon.schema.record_types.run import EndSection, EventTotal, PositionTags, RunDescription


class Throughput(TypedDict):
    """The rates that every summary and a record's `progress` have."""

    steps_per_second: float | None
    samples_per_second: float | None


class HostUsage(TypedDict, total=False):
    """The keys that a summary has only if its run has no process to measure."""

    host_cpu_seconds: float | None
    host_cpu_cores: float | None
    host_memory_peak_bytes: int | None
    host_gpu_memory_peak_bytes: int | None
    host_gpu_utilization_percent: float | None
    host_gpu_energy_joules: float | None


class SpanTotals(Throughput, HostUsage):
    """The keys that the summaries of a phase, an epoch and a run share."""

    duration_seconds: float
    steps: int
    samples: int | None
    data_wait_seconds: float | None
    data_wait_percent: float | None
    cpu_seconds: float | None
    cpu_cores: float | None
    memory_peak_bytes: int | None
    gpu_memory_peak_bytes: int | None
    gpu_utilization_percent: float | None
    gpu_energy_joules: float | None
    read_bytes: int | None
    write_bytes: int | None


class PhaseSummary(SpanTotals):
    """An entry of a summary's `phases`."""

    phase: str | None
    step_mean_seconds: float | None
    step_median_seconds: float | None
    step_p95_seconds: float | None
    step_worst_seconds: float | None
    events: dict[str, EventTotal]
    metrics: dict[str, MetricValue]


class EpochSummary(SpanTotals):
    """An entry of a run summary's `epochs`."""

    epoch: int | None
    other_seconds: float
    metrics: dict[str, MetricValue]
    phases: list[PhaseSummary]


class EpochRow(EpochSummary):
    """The only row of an epoch without phases, in tables and exports."""

    phase: None


@final
class RemainderRow(TypedDict):
    """The row for the metrics that an epoch logged outside its phases, in tables and exports."""

    phase: None
    duration_seconds: float
    metrics: dict[str, MetricValue]


PhaseRow: TypeAlias = PhaseSummary | EpochRow | RemainderRow


class _RunDurations(SpanTotals):
    """The totals that a run's summary record and `RunTotals` share."""

    startup_seconds: float
    other_seconds: float
    gap_seconds: float
    shutdown_seconds: float
    metrics: dict[str, MetricValue]
    phases: list[PhaseSummary]


class RunTotals(_RunDurations):
    """The keys of a run summary that are computed from the timelines of its nodes."""

    epochs: list[EpochSummary]


class _RequiredRunOverview(_RunDurations, RunDescription):
    run: str
    run_id: str
    host: str
    started: str
    status: SummaryStatus
    verdict: str
    end: EndSection | None
    last: PositionTags
    memory_limit_bytes: int | None
    cpu_limit_cores: float | None
    findings: list[FindingEntry]


class RunOverview(_RequiredRunOverview, total=False):
    """The keys that a run's summary record and `RunSummary` share."""

    note_codes: Sequence[str]  # Absent from the summary records of version 0.2.1.


class RankSummary(PositionTags):
    """An entry of a run summary's `ranks`."""

    rank: int
    host: str
    status: RankStatus | None
    steps: int
    step_mean_seconds: float | None
    data_wait_mean_seconds: float | None
    forward_mean_seconds: float | None
    backward_mean_seconds: float | None
    cpu_seconds: float | None
    memory_peak_bytes: int | None


class NodeSummary(TypedDict):
    """An entry of a run summary's `nodes`."""

    host: str
    file: str
    run_id: str
    status: SummaryStatus
    last: PositionTags
    duration_seconds: float
    cpu_cores: float | None
    memory_peak_bytes: int | None
    gpu_utilization_percent: float | None
    gpu_energy_joules: float | None
    samples_per_second: float | None
    data_wait_percent: float | None
    ranks: list[int]
    clock_ahead_seconds: float


class RunSummaryExtras(TypedDict, total=False):
    """The keys of a run summary that depend on where it was computed."""

    epochs_left_out: int  # Only in a daemon. The keys below are only in a summary that was read from a file.
    ranks: list[RankSummary]
    file: str
    nodes: list[NodeSummary]
    notes: list[str]


class RunSummary(RunOverview, RunSummaryExtras):
    """An entry of `runs` in `sysmon summary --json`, or the summary that a daemon prints at its exit."""

    epochs: list[EpochSummary]


class SummaryDocument(TypedDict):
    """The output of `sysmon summary --json`."""

    runs: list[RunSummary]
