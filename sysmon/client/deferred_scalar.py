"""Reads a scalar from an accelerator without synchronizing with it."""

import sys
from math import frexp
from time import monotonic, sleep
from typing import Any

from sysmon.client.once_logger import OnceLogger, is_from_signal_handler

# The timeout for reading device values after an exception. A working device lags by a few steps at most,
# but one that is blocked in a collective operation would keep the trainer from exiting.
FAILURE_TIMEOUT_SECONDS = 10.0
_POLL_SECONDS = 0.001  # `Event.synchronize` has no timeout, so the event is polled.


class GraphCaptureError(RuntimeError):
    """Querying or synchronizing a CUDA event would invalidate the trainer's graph capture."""

    def __str__(self) -> str:
        return "a CUDA graph is being captured; report the metric after each replay instead"


def _is_capturing() -> bool:
    return bool(sys.modules["torch.cuda"].is_current_stream_capturing())


class DeferredScalar:
    """A scalar whose computation may still be queued on a device. `read` multiplies it by `scale`."""

    __slots__ = ("_copy_event", "raw_value", "scale")

    def __init__(self, value: Any) -> None:
        self.scale = 1.0
        self._copy_event = None
        if getattr(value, "is_cuda", False):
            import torch

            if _is_capturing():
                raise GraphCaptureError
            # The copy is queued right after the kernels that compute `value`, so it misses in-place updates.
            self.raw_value = value.detach().to("cpu", non_blocking=True)
            self._copy_event = torch.cuda.current_stream(value.device).record_event()
        elif hasattr(value, "detach"):
            self.raw_value = value.detach().clone()
        else:
            self.raw_value = value

    def is_ready(self) -> bool:
        """Return whether `read` would not block. True after a device error, which `read` raises at once."""
        try:
            if self._copy_event is not None:
                return not _is_capturing() and bool(self._copy_event.query())
            return hasattr(self.raw_value, "is_ready") and bool(self.raw_value.is_ready())
        except Exception as error:
            if is_from_signal_handler(error):
                raise
            return True

    def read(self, deadline: float | None = None) -> float:
        """Block until the value is computed or, with CUDA, until the monotonic time `deadline`."""
        if self._copy_event is not None:
            if _is_capturing():
                raise GraphCaptureError
            while deadline is not None and not self.is_ready():
                if monotonic() >= deadline:
                    raise TimeoutError("the device did not compute it before the timeout")
                sleep(_POLL_SECONDS)
            self._copy_event.synchronize()
        return float(self.raw_value.item()) * self.scale

    def get_reduction_device(self) -> object | None:
        """Return the device of a plain tensor that can't be polled, which `compute_weighted_mean` accepts."""
        is_tensor = type(self.raw_value) is getattr(sys.modules.get("torch"), "Tensor", None)
        return self.raw_value.device if is_tensor and self._copy_event is None else None


def compute_weighted_mean(terms: list[tuple[DeferredScalar, float]]) -> DeferredScalar:
    """Queue the mean of (scalar, weight) pairs on their common device, without synchronizing with it."""
    import torch

    total_weight = sum(weight for _, weight in terms)
    # Dividing by a power of two adds no rounding error, and keeps the weighted sum from overflowing.
    _, exponent = frexp(total_weight)
    divisor = 2.0**exponent
    # The script's function and dispatch modes must not see these operations.
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        # Weights stay Python numbers, since copying a tensor of them to the device would synchronize.
        groups: dict[tuple[float, Any, Any], list[Any]] = {}
        for scalar, weight in terms:
            tensor = scalar.raw_value
            factor = scalar.scale * weight / divisor
            groups.setdefault((factor, tensor.dtype, tensor.shape), []).append(tensor)
        sums = [
            # At least single precision. Some devices, such as Apple's, have no double precision.
            (torch.stack(tensors).to(torch.promote_types(dtype, torch.float32)) * factor).sum()
            for (factor, dtype, _), tensors in groups.items()
        ]
        mean = DeferredScalar(torch.stack(sums).sum())
    mean.scale = divisor / total_weight
    return mean


def read_metric(
    name: str, value: DeferredScalar, logger: OnceLogger, deadline: float | None = None
) -> float | None:
    """Return the value of the metric `name`, or None with a warning if its device fails or times out."""
    try:
        return value.read(deadline)
    except Exception as error:
        if is_from_signal_handler(error):
            raise
        logger.warn_once(f"metric {name}", f"Cannot read metric {name!r} from its device: {error}")
        return None
