"""Pressure stall information (PSI): the time that tasks waited for CPU, memory or I/O."""

from __future__ import annotations

from typing import TYPE_CHECKING

from sysmon.collectors.kernel_files import KernelFile
from sysmon.collectors.missing_fields import MissingFields
from sysmon.collectors.rates import compute_percent

if TYPE_CHECKING:
    from sysmon.schema.record_types.host import PressureFields


class PressureCollector:
    def __init__(self, path: str, field: str, missing_fields: MissingFields) -> None:
        self._file: KernelFile | None = KernelFile(path)
        self._field = field
        self._missing_fields = missing_fields

    def read(self) -> float | None:
        """Return the cumulative seconds during which at least one task was stalled."""
        if self._file is None:
            return None
        try:
            first_line, _, _ = self._file.read().partition(b"\n")
            _, _, microseconds = first_line.rpartition(b"total=")
            return int(microseconds) / 1e6
        except (OSError, ValueError) as error:
            self._missing_fields.add_reason(self._field, error)
            self._file = None  # PSI is enabled or disabled at boot, so a retry cannot succeed.
            return None


def compute_pressure_metrics(current: float | None, previous: float | None, seconds: float) -> PressureFields:
    """`current` and `previous` are results of `PressureCollector.read` that are `seconds` apart."""
    return {"pressure_percent": compute_percent(current, previous, seconds), "pressure_seconds": current}
