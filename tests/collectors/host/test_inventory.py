"""The `hardware` record, as a real daemon writes it."""

import json
import platform
import re

import psutil

from tests.support.sandbox import wait_until


def test_inventory_describes_host_and_omits_addresses(sandbox):
    sandbox.start_daemon()
    hardware = wait_until(
        lambda: [record for record in sandbox.read_records("hardware") if record["cpu"]["flags"]]
    )[0]
    assert hardware["os"]["kernel"] == platform.release()
    assert hardware["cpu"]["logical_cores"] == psutil.cpu_count()
    assert hardware["memory"]["total_bytes"] == psutil.virtual_memory().total
    assert "lo" in [interface["name"] for interface in hardware["network"]]
    assert "/" in [filesystem["mount"] for filesystem in hardware["filesystems"]]
    assert {"machine", "disks", "gpus"} <= set(hardware)
    assert not re.search(r"serial\"|127\.0\.0\.1|(\w\w:){5}\w\w", json.dumps(hardware))


def test_cpuinfo_result_is_cached_per_boot(sandbox):
    env = {"XDG_CACHE_HOME": str(sandbox.directory / "cache")}
    daemon = sandbox.start_daemon(env=env)
    wait_until(lambda: [record for record in sandbox.read_records("hardware") if record["cpu"]["flags"]])
    sandbox.stop_daemon(daemon)
    [cache_path] = (sandbox.directory / "cache/sysmon").iterdir()
    content = json.loads(cache_path.read_text())
    content["cpu"]["brand_raw"] = "From the cache"
    cache_path.write_text(json.dumps(content))
    sandbox.start_daemon("-o", "second.json", env=env)
    assert sandbox.wait_for_record("hardware", file="second.json")["cpu"]["model"] == "From the cache"
