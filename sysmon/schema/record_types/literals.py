"""The enumerations and value types that several sections share."""

from typing import Literal, TypeAlias

EndStatus: TypeAlias = Literal["finished", "failed", "killed", "ended", "unknown"]
RankStatus: TypeAlias = Literal["running", EndStatus]
SummaryStatus: TypeAlias = Literal["running", "out_of_memory", EndStatus]
Severity: TypeAlias = Literal["info", "warning", "critical"]
PauseReason: TypeAlias = Literal["stopped", "suspended", "debugger", "notebook"]
LostData: TypeAlias = Literal["records", "snapshots", "events", "gpu_readings"]

# A trainer may send any event name, so the fields `event` and `trigger` are `str`.
TimedEventName: TypeAlias = Literal[
    "step", "data_wait", "forward_pass", "backward_pass", "gradient_calculation"
]

NonFiniteValue: TypeAlias = Literal["NaN", "Infinity", "-Infinity"]
MetricValue: TypeAlias = float | NonFiniteValue
