"""Wraps every NVML call, so that a failed call nulls only its own field."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal

import pynvml

from sysmon.collectors.debug_log import TracebackLogger
from sysmon.errors import describe_error

if TYPE_CHECKING:
    from sysmon.collectors.gpu.nvidia.messages import MissingReason

GpuFault = Literal["lost", "reset_required"]

_PERMANENT_ERRORS = (
    pynvml.NVML_ERROR_NOT_SUPPORTED,
    pynvml.NVML_ERROR_NO_PERMISSION,
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
    pynvml.NVML_ERROR_ARGUMENT_VERSION_MISMATCH,
)
_FAULTS_BY_ERROR: dict[int, GpuFault] = {
    pynvml.NVML_ERROR_GPU_IS_LOST: "lost",
    pynvml.NVML_ERROR_RESET_REQUIRED: "reset_required",
}


class NvmlCaller:
    """Calls NVML for one device, and adds the reason for each null field to `missing_reasons` once."""

    def __init__(
        self, missing_reasons: dict[str, MissingReason], traceback_logger: TracebackLogger | None = None
    ) -> None:
        self.fault: GpuFault | None = None
        self._missing_reasons = missing_reasons
        self._traceback_logger = traceback_logger or TracebackLogger()
        self._reported_fields: set[str] = set()
        self._unsupported_calls: set[tuple[str, int]] = set()  # The field, and the call's index.

    def call_function(self, field: str, function: Callable[..., Any], *arguments: Any) -> Any:
        return self.call_first_supported(field, lambda: function(*arguments))

    def call_first_supported(self, field: str, *calls: Callable[[], Any]) -> Any:
        """Return the result of the first of `calls` that the driver and pynvml support, or None."""
        last_error: Exception | None = None
        for index, call in enumerate(calls):
            # Each call acquires the driver's lock, so one that can never succeed is not repeated.
            if (field, index) in self._unsupported_calls:
                continue
            try:
                return call()
            except pynvml.NVMLError as error:
                last_error = error
                if error.value not in _PERMANENT_ERRORS:
                    self.fault = _FAULTS_BY_ERROR.get(error.value, self.fault)
                    break
            except Exception as error:  # pynvml itself fails on an old driver, or a name that isn't UTF-8.
                last_error = error
            self._unsupported_calls.add((field, index))
        if last_error is not None:
            self._report_exception(field, last_error)
        return None

    def clear_unsupported_calls(self) -> None:
        self._unsupported_calls.clear()

    def create_instance_caller(self) -> NvmlCaller:
        """Return a caller for a MIG instance. A call that one instance denies may succeed on another."""
        return NvmlCaller(self._missing_reasons, self._traceback_logger)

    def report_missing(self, field: str, reason: str, *, is_denied: bool = False) -> None:
        if field not in self._reported_fields:
            self._reported_fields.add(field)
            self._missing_reasons[field] = {"reason": reason, "is_denied": is_denied}

    def report_error_code(self, field: str, code: int) -> None:
        self.report_missing(field, str(pynvml.NVMLError(code)), is_denied=is_permission_error(code))

    def _report_exception(self, field: str, error: Exception) -> None:
        self._traceback_logger.log_once(f"gpus.{field}", error)
        if isinstance(error, pynvml.NVMLError):
            self.report_error_code(field, error.value)
        elif isinstance(error, AttributeError):
            self.report_missing(field, "the installed nvidia-ml-py lacks this function; upgrade it")
        else:
            self.report_missing(field, describe_error(error), is_denied=isinstance(error, PermissionError))


def is_permission_error(code: int) -> bool:
    return bool(code == pynvml.NVML_ERROR_NO_PERMISSION)
