"""Describes an exception by its type and cause. Its message may contain secrets, and is never recorded."""

from contextlib import suppress

from sysmon.client import conversion
from sysmon.protocol.json_values import JsonObject

# For each cause, substrings of an exception's qualified type name or message. The first match applies.
_CAUSE_PATTERNS = {
    "gpu_out_of_memory": (
        "CUDA out of memory",
        "CUDA error: out of memory",
        "CUBLAS_STATUS_ALLOC_FAILED",
        "HIP out of memory",
        "torch.OutOfMemoryError",
        "torch.cuda.OutOfMemoryError",
        "cupy.cuda.memory.OutOfMemoryError",
        "by allocator GPU_",  # TensorFlow.
        "Out of memory while trying to allocate",  # XLA's device allocator.
    ),
    "shared_memory_full": ("unable to write to file </torch_", "unable to allocate shared memory"),
    "worker_bus_error": ("is killed by signal: Bus error",),
    "worker_killed": ("is killed by signal: Killed",),
    "worker_died": ("DataLoader worker (pid",),
    "host_out_of_memory": (
        "MemoryError",  # Also the OutOfMemoryError of Ray and of Java.
        "DefaultCPUAllocator",
        "Cannot allocate memory",
        "std::bad_alloc",
        "by allocator cpu",  # TensorFlow.
        "by allocator mklcpu",
        "Out of memory allocating",  # XLA's CPU backend.
    ),
    "disk_full": (
        "No space left on device",
        "Disk quota exceeded",
        # `torch.save` discards errno.
        "PytorchStreamWriter failed writing file",
        "] . unexpected pos ",
        "basic_ios::clear: iostream error",
    ),
    "too_many_open_files": ("Too many open files", "received 0 items of ancdata"),
    "peer_lost": (
        "gloo/transport",
        "remote process exited",
        "collective operation timeout",
        "DistNetworkError",
        "ncclRemoteError",
    ),
}
_MAX_CHAIN_LENGTH = 5  # Frameworks wrap the original exception a few times, and a chain may be cyclic.
_EXIT_CODE_MODULUS = 256  # An exit status has 8 bits.


def describe_exception(error: BaseException | None) -> JsonObject:
    """Return the event fields `error`, `cause`, `exit_code` and `signal`, or {} if `error` is no failure."""
    if error is None or isinstance(error, GeneratorExit):
        return {}
    if type(error).__name__ == "SIGTERMException":  # Lightning raises it on SIGTERM, and exits with status 0.
        return {"signal": "SIGTERM"}
    if isinstance(error, SystemExit):
        return _describe_system_exit(error)
    fields = {"error": conversion.convert_name(type(error).__name__)}
    if cause := _find_cause(error):
        fields["cause"] = cause
    return fields


def _describe_system_exit(error: SystemExit) -> JsonObject:
    if not error.code:
        return {}
    if handled_fields := describe_exception(error.__context__):  # `sys.exit` was called in an `except` block.
        return handled_fields
    fields: JsonObject = {"error": "SystemExit"}
    if type(error.code) is int:
        fields["exit_code"] = error.code % _EXIT_CODE_MODULUS
    return fields


def _find_cause(error: BaseException) -> str | None:
    """Return the first key of _CAUSE_PATTERNS that matches `error` or an exception in its chain."""
    chain_text = ""
    for _ in range(_MAX_CHAIN_LENGTH):
        with suppress(Exception):  # A user-defined `__str__` may raise.
            chain_text += f"{type(error).__module__}.{type(error).__name__}: {error}\n"
        error = error.__cause__ or error.__context__ or error
    for cause, patterns in _CAUSE_PATTERNS.items():
        if any(pattern in chain_text for pattern in patterns):
            return cause
    return None
