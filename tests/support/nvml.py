"""Builds and configures the fake NVML library. `fake_nvml.c` documents the settings."""

import subprocess
from pathlib import Path
from time import monotonic

from sysmon.collectors.gpu.nvidia.collector import NvidiaCollector, NvmlTimeouts
from sysmon.collectors.missing_fields import MissingFields
from tests.support.sandbox import wait_until

GIB = 2**30
NOT_SUPPORTED, NO_PERMISSION, DRIVER_NOT_LOADED = 3, 4, 9
FUNCTION_NOT_FOUND, GPU_IS_LOST, RESET_REQUIRED, UNKNOWN = 13, 15, 16, 999


def build_library(output_directory):
    source = Path(__file__).with_name("fake_nvml.c")
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-w", "-o", output_directory / "libnvidia-ml.so.1", source], check=True
    )
    return output_directory


def get_gpu_uuid(index):
    return f"GPU-{index}{index}abcdef-0000-1111-2222-33334444555{index}"


def get_mig_uuid(index, slot):
    return f"MIG-{index}{slot}fedcba-0000-1111-2222-333344445555"


def get_mig_device_number(index, slot):
    """Return the device number that identifies a MIG instance in the settings."""
    return 100 * (index + 1) + slot


class FakeNvml:
    def __init__(self, library_directory, directory, count=2):
        self.directory = directory
        self.environ = {"LD_LIBRARY_PATH": str(library_directory), "FAKE_NVML": str(directory)}
        self.environ["NVIDIA_VISIBLE_DEVICES"] = "0,1,2,3,4,5,6,7"  # The mock GPUs are assigned to the job.
        directory.mkdir()
        self.set(driver="580.65.06", cuda=13000)
        self.install_gpus(count)

    def install_gpus(self, count):
        self.set(count=count)
        for index in range(count):
            self.set(index, uuid=get_gpu_uuid(index), name="Fake H100", pci=f"00000000:{index + 1:02X}:00.0")
            self.set(index, utilization=90 + index, bus=40, used=10 * GIB, reserved=GIB // 2, total=80 * GIB)
            self.set(index, power=312_500, power_limit=700_000, energy=5_000_000, temperature=61)
            self.set(index, sm_clock=1980, memory_clock=2619)
            self.set(index, reasons=0, ecc_corrected=0, ecc_uncorrected=0, event_types=0xFF, processes="")

    def enable_mig(self, index, *slots):
        """Enable MIG. As on a real GPU, an unprivileged user's queries of the parent GPU then fail."""
        self.set(
            index, mig=1, slots=7, utilization=None, nvmlDeviceGetComputeRunningProcesses_v3=NO_PERMISSION
        )
        self.set(index, nvmlDeviceGetMemoryInfo_v2=NO_PERMISSION, nvmlDeviceGetMemoryInfo=NO_PERMISSION)
        for slot in slots:
            self.set(get_mig_device_number(index, slot), uuid=get_mig_uuid(index, slot), processes="")
            self.set(get_mig_device_number(index, slot), used=(slot + 1) * GIB, total=10 * GIB)
            self.set(get_mig_device_number(index, slot), gpu_instance_id=slot + 1, compute_instance_id=0)

    def raise_xid(self, index, number, slot=None):
        """Raise an Xid on the whole GPU, or on the MIG instance in `slot`."""
        gpu_instance_id = 0xFFFFFFFF if slot is None else slot + 1
        with open(self.directory / "events", "a") as events:
            events.write(f"{index} {number} {gpu_instance_id}\n")

    def set(self, device=None, **settings):
        """Write each setting atomically. None removes a setting, which makes its metric unsupported."""
        for key, value in settings.items():
            path = self.directory / (key if device is None else f"{device}.{key}")
            if value is None:
                path.unlink(missing_ok=True)
            else:
                temporary_path = self.directory / "temporary"
                temporary_path.write_bytes(value if isinstance(value, bytes) else str(value).encode())
                temporary_path.rename(path)

    def list_caller_pids(self, function):
        """Return the caller's pid for each call of `function` so far."""
        path = self.directory / "calls"
        if not path.exists():
            return []
        complete_lines = path.read_text().split("\n")[:-1]
        rows = map(str.split, complete_lines)
        return [int(pid) for name, pid in rows if name == function]


class NvidiaCollectorHarness:
    """An NVIDIA collector with the minimum sampling interval. Its worker starts at the first sample."""

    def __init__(self, environ):
        self.missing = MissingFields()
        self.failures = []
        self.nvidia = NvidiaCollector(environ, self.missing, self.failures.append, NvmlTimeouts(30, 1, 0.05))
        self.nvidia.set_schedule(monotonic(), 0.1)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.nvidia.close()

    def get_latest_metrics(self):
        samples = self.nvidia.get_latest_samples(monotonic())
        return None if samples is None else [sample.metrics for sample in samples]

    def wait_for_metrics(self, condition):
        def get_matching_metrics():
            metrics = self.get_latest_metrics()
            return metrics if metrics and condition(metrics) else None

        return wait_until(get_matching_metrics)
