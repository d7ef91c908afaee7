"""The messages between `NvidiaCollector` and the NVML worker. Import this only under TYPE_CHECKING."""

from typing import Literal, TypeAlias, TypedDict

from sysmon.schema.record_types.gpu import GpuInventory, GpuSection


class ScheduleMessage(TypedDict):
    """Tells the worker to sample at the monotonic times `origin + n * period`."""

    origin: float
    period: float
    sample_now: bool


class MissingReason(TypedDict):
    reason: str
    is_denied: bool


class DeviceMessage(TypedDict):
    """One GPU's sample."""

    metrics: GpuSection
    name: str | None
    device_node: str | None
    processes: list[tuple[str, int, int | None]] | None  # The fields of `GpuProcess`.
    # Xid numbers since the previous sample, by the UUID of the GPU or MIG instance. No entry if unknown.
    new_xids: dict[str, list[int]]


class SampleMessage(TypedDict):
    type: Literal["sample"]
    read_time: float
    gpus: list[DeviceMessage]
    missing: dict[str, MissingReason]
    inventory: GpuInventory | None  # Only in a worker's first sample.


class InitErrorMessage(TypedDict):
    type: Literal["init_error"]
    reason: str
    is_driver_missing: bool
    is_denied: bool


WorkerMessage: TypeAlias = SampleMessage | InitErrorMessage
