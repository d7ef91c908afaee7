"""The output of `sysmon compare --json`."""

from collections.abc import Sequence
from typing import Literal, TypeAlias, TypedDict

from sysmon.schema.record_types.finding import FindingEntry
from sysmon.schema.record_types.literals import SummaryStatus

ComparisonOutcome: TypeAlias = Literal[
    "better", "worse", "same", "inconclusive", "within_variation", "only_in_warm_up", "other_batch_size"
]


class ComparedRun(TypedDict):
    """A comparison's `a` or `b`."""

    run: str
    run_id: str
    file: str
    started: str
    status: SummaryStatus
    verdict: str
    notes: list[str]
    note_codes: Sequence[str]
    findings: list[FindingEntry]


class MetricDifference(TypedDict):
    """A value of a comparison's `figures`."""

    a: float | None
    b: float | None
    change_percent: float | None
    variation_percent: float | None
    outcome: ComparisonOutcome | None


class ValuePair(TypedDict):
    """A value of a comparison's `config` or `hardware`."""

    a: object
    b: object


class HardwareOverview(TypedDict):
    """A node's hardware in the report, and the source of a comparison's `hardware`."""

    cpu: str | None
    logical_cores: int | None
    memory_bytes: int | None
    gpus: str | None
    gpu_driver: str | None
    cuda_version: str | None
    system: str | None
    kernel: str | None


class ComparisonDocument(TypedDict):
    """The output of `sysmon compare --json`."""

    a: ComparedRun
    b: ComparedRun
    phase: str | None
    figures: dict[str, MetricDifference]
    config: dict[str, ValuePair]
    hardware: dict[str, ValuePair]
    regressions: list[str]
