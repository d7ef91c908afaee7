"""A script prefix that makes sysmon treat CPU tensors as those of an asynchronous accelerator."""

# With CUDA semantics, a non-blocking copy holds garbage until its event has completed. An event completes
# `latency` queries after it was recorded, when it is synchronized, or while the trainer handles an exception.
# Other devices have no events.
_SOURCE = """
import signal, sys, torch

class MockDevice:
    latency = float({latency!r})
    clock = completed_until = 0
    is_hung = False
    pending_copies = []

    @classmethod
    def complete(cls, until):
        cls.completed_until = max(cls.completed_until, until)
        while cls.pending_copies and cls.pending_copies[0][0] <= until:
            _, buffer, value = cls.pending_copies.pop(0)
            with torch.inference_mode():
                buffer.copy_(value)

class MockEvent:
    def __init__(self):
        self.recorded_at = MockDevice.clock
    def query(self):
        MockDevice.clock += 1
        is_failing = sys.exc_info()[0] is not None and not MockDevice.is_hung
        MockDevice.complete(MockDevice.clock - (0 if is_failing else MockDevice.latency))
        return self.recorded_at <= MockDevice.completed_until
    def synchronize(self):
        if MockDevice.is_hung:
            signal.pause()
        MockDevice.complete(self.recorded_at)

class MockStream:
    record_event = MockEvent

def is_called_by_sysmon():
    return sys._getframe(2).f_globals["__name__"].startswith("sysmon.")

def copy_tensor(tensor, *arguments, **options):
    if not (options.get("non_blocking") and is_called_by_sysmon()):
        return torch._C.TensorBase.to(tensor, *arguments, **options)
    MockDevice.clock += 1
    buffer = torch.full_like(tensor, 99)
    MockDevice.pending_copies.append((MockDevice.clock, buffer, tensor.clone()))
    return buffer

# PyTorch wraps a Python operand, such as a divisor, in a float64 tensor that stays on the CPU.
torch.Tensor.is_cpu = property(lambda tensor: not is_called_by_sysmon() or tensor.dtype == torch.float64)
torch.Tensor.is_cuda = property(lambda tensor: {is_cuda} and is_called_by_sysmon())
torch.Tensor.to = copy_tensor
torch.cuda.current_stream = lambda device=None: MockStream()
torch.cuda.is_current_stream_capturing = lambda: False
"""

MOCK_DEVICE_SCRIPTS = {
    "cuda_ready_later": _SOURCE.format(latency="7", is_cuda=True),
    "cuda_never_ready": _SOURCE.format(latency="inf", is_cuda=True),
    "without_events": _SOURCE.format(latency="inf", is_cuda=False),
}
