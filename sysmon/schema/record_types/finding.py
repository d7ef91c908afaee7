"""A finding, and the keys of its evidence that code outside its rule reads or writes."""

from typing import TypedDict

from sysmon.schema.record_types.literals import NonFiniteValue, Severity
from sysmon.schema.record_types.run import RankPosition


class CostEvidence(TypedDict, total=False):
    """The `evidence` of a finding whose cost is known, or that was measured over a window."""

    wall_time_percent: float
    limit_in_seconds: float | None
    window_seconds: float
    window_start_step: int | None
    window_end_step: int | None


class StackEvidence(TypedDict, total=False):
    """The keys that the daemon adds to a stall's `evidence`."""

    stacks: dict[str, dict[str, list[str]]]  # By rank, then by thread.
    stacks_missing: str


class StallEvidence(StackEvidence, total=False):
    """The `evidence` of a `stall`."""

    silent_seconds: float
    allowed_seconds: float
    resumed_after_seconds: float
    ranks: list[RankPosition]


class NonfiniteMetricEvidence(TypedDict, total=False):
    """The `evidence` of a `nonfinite_metric`. `input_bound` and `slowdown` share its position keys."""

    metric: str
    value: NonFiniteValue
    epoch: int | None
    phase: str | None
    step: int | None


class MemoryLeakEvidence(TypedDict, total=False):
    """The `evidence` of a `memory_leak`."""

    where: str
    growth_bytes: int
    growth_bytes_per_second: int


class Evidence(CostEvidence, StallEvidence, NonfiniteMetricEvidence, MemoryLeakEvidence, total=False):
    """Any finding's `evidence`. A rule declares its other keys in a subclass, in its own module."""

    hosts: list[str]


class FindingEntry(TypedDict):
    """An entry of a run summary's `findings`, and the same keys in a finding record."""

    kind: str
    severity: Severity
    message: str
    advice: str
    evidence: Evidence
