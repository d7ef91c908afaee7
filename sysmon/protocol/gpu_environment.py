"""GPU information that can be read only inside the trainer's process."""

from typing import NamedTuple


class GpuEnvironment(NamedTuple):
    """Identifies the job's GPUs. The values of environment variables are never recorded."""

    cuda: str | None = None  # CUDA_VISIBLE_DEVICES.
    hip: str | None = None  # HIP_VISIBLE_DEVICES.
    rocr: str | None = None  # ROCR_VISIBLE_DEVICES.
    pci_order: bool = False  # Whether CUDA_DEVICE_ORDER is PCI_BUS_ID.
    devices: tuple[str, ...] = ()  # Device nodes under /dev that the container and the cgroup permit.
    used: tuple[str, ...] = ()  # UUIDs, without a prefix, of the GPUs on which PyTorch has reserved memory.
    allocator: tuple[int, ...] = ()  # PyTorch's allocator totals in bytes, in the order of ALLOCATOR_FIELDS.
    assigned: bool = False  # Whether a container runtime assigned every accessible GPU to the job.


# From this fraction of a GPU's memory in use, a slightly larger batch or fragmentation can exhaust it.
FULL_MEMORY_FRACTION = 0.92
ALLOCATOR_FIELDS = ("torch_allocated_bytes", "torch_reserved_bytes", "torch_peak_bytes")
