"""Finds the loss that the script computed in the tensor that it passes to `backward`."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from math import frexp
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sysmon.client.deferred_scalar import DeferredScalar
from sysmon.instrumentation.context import context
from sysmon.protocol import note_codes

# A constant factor that is a power of two and at least this large is a static loss scale, not a weight.
# 128 is the smallest scale in common use, and weights are rarely both so large and a power of two.
_MIN_LOSS_SCALE = 128
_SUM_REDUCTION = 2  # `at::Reduction::Sum`
SCALING_NODES = frozenset({"DivBackward0", "MulBackward0", "CompiledFunctionBackward"})


class ScriptLoss(NamedTuple):
    """`tensor` times `scale` is the loss, once any division for gradient accumulation is undone."""

    tensor: Any = None  # None if there is no scalar loss, or if it is unknown.
    scale: float = 1.0
    divisor: Any = None  # What the last operation divided by: a number, or a tensor that can't be read.
    is_sum: bool = False  # The dividend is a sum, so the division may be that of a mean.
    summed_rows: int | None = None
    is_compiled: bool = False  # A compiled graph hides the last operation.
    note: str | None = None  # Why the loss is unknown.


class LossOrigins(threading.local):
    """What libraries were given before they divided or scaled it."""

    def __init__(self) -> None:
        self.library_loss: ScriptLoss | None = None  # While a library's `backward` method runs.
        self.unscaled: Any = None  # The last tensor that a `GradScaler` scaled.
        self.scaled_node: Any = None  # The autograd node of the result.


origins = LossOrigins()


_NO_OVERRIDES = nullcontext()
count_dispatch_modes = torch._C._len_torch_dispatch_stack
count_function_modes = torch._C._len_torch_function_stack
get_jit_trace = torch._C._get_tracing_state


def has_overrides() -> bool:
    """Return whether a function mode, a dispatch mode or a JIT trace would see tensor operations."""
    return bool(count_dispatch_modes() or count_function_modes() or get_jit_trace())


def hide_from_overrides(tensor: Any = None) -> AbstractContextManager[None]:
    """Hide operations from those, and from the tensor's subclass. Without `tensor`, from any subclass."""
    return _NO_OVERRIDES if type(tensor) is Tensor and not has_overrides() else _disable_overrides()


@contextmanager
def _disable_overrides() -> Iterator[None]:
    tracing_state = get_jit_trace()
    torch._C._set_tracing_state(None)
    try:
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            yield
    finally:
        torch._C._set_tracing_state(tracing_state)


def is_symbolic(tensor: Any) -> bool:
    """Tracers and memory estimators run training code on tensors that have no data."""
    with torch._C.DisableTorchFunction():
        return type(tensor).__name__ in ("FakeTensor", "FunctionalTensor") or bool(tensor.is_meta)


def is_scalar(value: Any) -> bool:
    """Return whether `value` is a tensor of one real number that this process holds."""
    if not issubclass(type(value), Tensor):
        return False
    if type(value).__name__ == "DTensor" and not all(
        placement.is_replicate() for placement in value.placements
    ):
        return False
    with hide_from_overrides(value):
        return bool(Tensor.numel(value) == 1 and not Tensor.is_complex(value))


def find_script_loss(roots: Any) -> ScriptLoss:
    """`roots` is the tuple of tensors that the backward pass starts from."""
    unscaled = origins.unscaled
    scaled_node = origins.scaled_node
    origins.unscaled = origins.scaled_node = None
    context.thread.has_loss_origin = origins.library_loss is not None
    if origins.library_loss:
        return origins.library_loss
    if len(roots) != 1 or not issubclass(type(roots[0]), Tensor):
        return ScriptLoss()
    if scaled_node is None:
        return inspect_loss(roots[0])
    with hide_from_overrides(roots[0]):
        node = roots[0].grad_fn
    if node is scaled_node:
        return inspect_loss(unscaled)
    if type(node).__name__ == "DivBackward0" and node.next_functions[0][0] is scaled_node:
        return inspect_loss(unscaled)._replace(divisor=None)
    return ScriptLoss(note=note_codes.LOSS_SCALED)


def inspect_loss(tensor: Any) -> ScriptLoss:
    """Read the loss scale and the divisor from the last operations in the tensor's autograd graph."""
    if not is_scalar(tensor):
        return ScriptLoss()
    with hide_from_overrides(tensor):
        node = tensor.grad_fn
        scale = 1.0
        divisor = None
        is_compiled = type(node).__name__ == "CompiledFunctionBackward"
        while (operand := _get_divisor(node)) is not None:
            if type(operand) is float and 0 < operand <= 1 / _MIN_LOSS_SCALE and frexp(operand)[0] == 0.5:
                scale *= operand
            elif divisor is not None:
                break
            elif type(operand) is not float or operand != 1:
                divisor = operand
            node = node.next_functions[0][0]
        summed_shape = node._saved_self_sym_sizes if type(node).__name__ == "SumBackward0" else None
        is_sum = summed_shape is not None or (
            type(node).__module__ == "builtins" and getattr(node, "_saved_reduction", None) == _SUM_REDUCTION
        )
    return ScriptLoss(tensor, scale, divisor, is_sum, summed_shape[0] if summed_shape else None, is_compiled)


def read_value(tensor: Any) -> float | DeferredScalar:
    """Return a CPU tensor's value, or start copying a device tensor's. Never synchronize."""
    if type(tensor).__name__ == "DTensor":
        tensor = tensor._local_tensor
    with hide_from_overrides(tensor):
        return float(tensor.item()) if tensor.is_cpu else DeferredScalar(tensor)


def _get_divisor(node: Any) -> Any:
    """Return the constant that `node` divides by, where a multiplication divides by the reciprocal."""
    node_name = type(node).__name__
    if node_name not in ("DivBackward0", "MulBackward0") or node.next_functions[1][0] is not None:
        return None
    if getattr(node._raw_saved_other, "unpack_hook", None):  # Reading it would call the script's hook.
        return None
    operand = node._saved_other
    if type(operand) is not Tensor or not operand.is_cpu:
        return operand if node_name == "DivBackward0" else None
    if operand.numel() != 1 or not (number := float(operand.item())):
        return None
    return number if node_name == "DivBackward0" else 1 / number
