"""Classification of a failure's cause from the exception's type and message."""

import pytest
import torch

from sysmon.client.exception_info import describe_exception


@pytest.mark.parametrize(
    ("type_name", "message", "expected_cause"),
    [
        ("torch.OutOfMemoryError", "XPU out of memory.", "gpu"),
        ("cupy.cuda.memory.OutOfMemoryError", "Out of memory allocating 8,000 bytes", "gpu"),
        (
            "jaxlib.XlaRuntimeError",
            "RESOURCE_EXHAUSTED: Out of memory while trying to allocate 8 bytes.",
            "gpu",
        ),
        ("jaxlib.XlaRuntimeError", "RESOURCE_EXHAUSTED: Out of memory allocating 8 bytes.", "host"),
        ("tensorflow.ResourceExhaustedError", "OOM when allocating tensor by allocator GPU_0_bfc", "gpu"),
        ("tensorflow.ResourceExhaustedError", "OOM when allocating tensor by allocator cpu", "host"),
        ("ray.exceptions.OutOfMemoryError", "Task was killed due to the node running low on memory.", "host"),
        ("ray.exceptions.RayTaskError", "torch.OutOfMemoryError: CUDA out of memory.", "gpu"),
        ("py4j.protocol.Py4JJavaError", "java.lang.OutOfMemoryError: Java heap space", "host"),
    ],
)
def test_out_of_memory_error_is_attributed_to_host_or_gpu(type_name, message, expected_cause):
    module_name, _, class_name = type_name.rpartition(".")
    error_type = type(class_name, (Exception,), {"__module__": module_name})
    assert describe_exception(error_type(message)) == {
        "error": class_name,
        "cause": f"{expected_cause}_out_of_memory",
    }


@pytest.mark.parametrize(
    ("function", "expected_cause"),
    [
        (lambda: bytearray(1 << 60), "host_out_of_memory"),
        (lambda: torch.empty(1 << 58), "host_out_of_memory"),
        (lambda: torch.save(torch.zeros(1), "/dev/full"), "disk_full"),
        (lambda: torch.save(torch.zeros(1 << 20), "/dev/full"), "disk_full"),
    ],
)
def test_real_allocation_and_write_failures_are_classified(function, expected_cause):
    with pytest.raises((MemoryError, RuntimeError)) as raised:
        function()
    assert describe_exception(raised.value)["cause"] == expected_cause
