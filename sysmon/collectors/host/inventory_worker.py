"""The worker process that lists the hardware. It reports at once, and again when py-cpuinfo returns.

Serial numbers and network addresses are omitted, because users share their recordings.
"""

from __future__ import annotations

import logging
import os
import platform
import re
import signal
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import orjson
import psutil

from sysmon.collectors.debug_log import CollectorTimer
from sysmon.collectors.host.disk import SECTOR_BYTES, is_physical_disk
from sysmon.collectors.host.filesystems import select_storage_mounts
from sysmon.collectors.kernel_files import KernelPaths, list_directory, read_int, read_text
from sysmon.collectors.mounts import parse_mountinfo
from sysmon.protocol.json_values import JsonObject, to_json_text
from sysmon.worker_process import configure_worker_logging, create_report_function

if TYPE_CHECKING:
    from sysmon.schema.record_types.hardware import (
        CpuHardware,
        DiskHardware,
        FilesystemHardware,
        HostInventory,
        MachineHardware,
        MemoryHardware,
        NetworkHardware,
        OsHardware,
    )

log = logging.getLogger("sysmon")

SectionT = TypeVar("SectionT")

_CPUINFO_TIMEOUT_SECONDS = 30  # py-cpuinfo has been seen to hang.
_CPUINFO_NICENESS = 10  # py-cpuinfo should not compete with the job's startup.
_CONTAINER_INTERFACE_PREFIXES = ("veth", "cali", "lxc")  # A host has one such interface per container.


def _describe_os() -> OsHardware:
    name = None
    with suppress(OSError):
        name = platform.freedesktop_os_release().get("PRETTY_NAME")
    return {"name": name, "kernel": platform.release(), "architecture": platform.machine()}


def _describe_machine() -> MachineHardware:
    dmi_directory = "/sys/class/dmi/id"
    model = read_text(f"{dmi_directory}/product_name") or read_text("/proc/device-tree/model")
    return {"vendor": read_text(f"{dmi_directory}/sys_vendor"), "model": model}


def _describe_cpu(cpu_info: JsonObject) -> CpuHardware:
    """`cpu_info` is py-cpuinfo's result, or empty if it has not run since boot."""
    model_match = re.search(r"^model name\s*: (.+)$", read_text("/proc/cpuinfo") or "", re.MULTILINE)
    kernel_model = model_match[1] if model_match else None
    frequency_hertz = cpu_info.get("hz_advertised", [0])[0]

    def get_cache_bytes(key: str) -> int | None:
        size = cpu_info.get(key)
        return size if isinstance(size, int) else None

    return {
        "model": cpu_info.get("brand_raw") or kernel_model,
        "vendor": cpu_info.get("vendor_id_raw"),
        "physical_cores": psutil.cpu_count(logical=False),
        "logical_cores": psutil.cpu_count(),
        "frequency_mhz": round(frequency_hertz / 1e6) or None,
        "l1_data_cache_bytes": get_cache_bytes("l1_data_cache_size"),
        "l1_instruction_cache_bytes": get_cache_bytes("l1_instruction_cache_size"),
        "l2_cache_bytes": get_cache_bytes("l2_cache_size"),
        "l3_cache_bytes": get_cache_bytes("l3_cache_size"),
        "flags": " ".join(cpu_info.get("flags", ())) or None,
    }


def _describe_memory() -> MemoryHardware:
    return {"total_bytes": psutil.virtual_memory().total, "swap_total_bytes": psutil.swap_memory().total}


def _describe_disks() -> list[DiskHardware]:
    names = list_directory("/sys/block")
    return [_describe_disk(name) for name in names if is_physical_disk(name, KernelPaths())]


def _describe_disk(name: str) -> DiskHardware:
    sector_count = read_int(f"/sys/block/{name}/size")
    rotational_flag = read_int(f"/sys/block/{name}/queue/rotational")
    return {
        "name": name,
        "model": read_text(f"/sys/block/{name}/device/model"),
        "size_bytes": None if sector_count is None else sector_count * SECTOR_BYTES,
        "rotational": None if rotational_flag is None else bool(rotational_flag),
    }


def _describe_filesystems() -> list[FilesystemHardware]:
    mounts = select_storage_mounts(parse_mountinfo(Path("/proc/self/mountinfo").read_bytes()))
    return [
        {
            "mount": to_json_text(mount.mount_point),
            "type": mount.type,
            # A remote source may contain an address or a user name.
            "device": mount.source if mount.source.startswith("/dev/") else None,
        }
        for mount in mounts
    ]


def _describe_network() -> list[NetworkHardware]:
    return [
        {"name": name, "up": stats.isup, "speed_mbps": stats.speed or None, "mtu_bytes": stats.mtu}
        for name, stats in sorted(psutil.net_if_stats().items())
        if not name.startswith(_CONTAINER_INTERFACE_PREFIXES)
    ]


def _collect_inventory(cpu_info: JsonObject) -> HostInventory:
    """Return every section. One that raises an exception is None."""
    timer = CollectorTimer("inventory")

    def collect_section(name: str, describe: Callable[[], SectionT]) -> SectionT | None:
        try:
            return describe()
        except Exception:
            log.debug("cannot collect %s", name, exc_info=True)
            return None
        finally:
            timer.record_lap(name)

    inventory: HostInventory = {
        "os": collect_section("os", _describe_os),
        "machine": collect_section("machine", _describe_machine),
        "cpu": collect_section("cpu", lambda: _describe_cpu(cpu_info)),
        "memory": collect_section("memory", _describe_memory),
        "disks": collect_section("disks", _describe_disks),
        "filesystems": collect_section("filesystems", _describe_filesystems),
        "network": collect_section("network", _describe_network),
    }
    timer.log_durations()
    return inventory


def _get_cache_path() -> Path:
    # One file per host, because the nodes of a cluster share the home directory.
    cache_directory = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    return cache_directory / "sysmon" / f"cpu-{platform.node().replace('/', '_')}.json"


def _load_cached_cpu_info(boot_id: str | None) -> JsonObject | None:
    with suppress(OSError, ValueError, LookupError, TypeError):
        cache = orjson.loads(_get_cache_path().read_bytes())
        if cache["boot"] == boot_id:
            return dict(cache["cpu"])
    return None


def _read_and_cache_cpu_info(boot_id: str | None) -> JsonObject:
    import cpuinfo

    cpu_info: JsonObject = cpuinfo.get_cpu_info()
    with suppress(OSError):
        cache_path = _get_cache_path()
        cache_path.parent.mkdir(parents=True, exist_ok=True)
        cache_path.write_bytes(orjson.dumps({"boot": boot_id, "cpu": cpu_info}))
    return cpu_info


def main() -> None:
    configure_worker_logging()
    send_message = create_report_function()
    boot_id = read_text("/proc/sys/kernel/random/boot_id")
    cpu_info = _load_cached_cpu_info(boot_id)
    send_message(_collect_inventory(cpu_info or {}))
    if cpu_info is None:
        # The worker outlives a short run, to fill the cache for the next one.
        os.nice(_CPUINFO_NICENESS)
        signal.signal(signal.SIGALRM, lambda *_: os.killpg(0, signal.SIGKILL))
        signal.alarm(_CPUINFO_TIMEOUT_SECONDS)
        timer = CollectorTimer("inventory")
        cpu_info = _read_and_cache_cpu_info(boot_id)
        timer.record_lap("cpuinfo")
        timer.log_durations()
        send_message({"cpu": _describe_cpu(cpu_info)})


if __name__ == "__main__":
    main()
