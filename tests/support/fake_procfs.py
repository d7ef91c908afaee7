"""A minimal fake /proc and /sys made of regular files."""

from sysmon.collectors.kernel_files import KernelPaths

MEMINFO = """\
MemTotal:       16000000 kB
MemFree:         1000000 kB
MemAvailable:   10000000 kB
Cached:          8000000 kB
SwapCached:            5 kB
SwapTotal:       2000000 kB
SwapFree:        1500000 kB
Shmem:           1000000 kB
"""


class FakeProcfs:
    def __init__(self, directory):
        self.directory = directory
        self.kernel_paths = KernelPaths(f"{directory}/proc", f"{directory}/sys")
        self.write_files({"proc/meminfo": MEMINFO, "proc/loadavg": "1.50 1.25 1.00 2/300 4711\n"})
        self.write_files(
            {"proc/self/mountinfo": "", "sys/block/sda/size": "1", "sys/class/net/eth0/device/x": ""}
        )
        self.set_cpu_ticks([0] * 8, [0] * 8)
        self.set_disk_counters(sda=(0, 0, 0))
        self.set_network_counters(eth0=(0, 0))
        self.set_pressure(0)

    def write_files(self, files):
        for name, text in files.items():
            path = self.directory / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(str(text))

    def set_cpu_ticks(self, *cores):
        """Set each core's ticks: user, nice, system, idle, iowait, irq, softirq and steal."""
        rows = {"cpu ": map(sum, zip(*cores, strict=True))}
        rows |= {f"cpu{index}": ticks for index, ticks in enumerate(cores)}
        lines = [f"{name} {' '.join(map(str, row))} 0 0\n" for name, row in rows.items()]
        self.write_files({"proc/stat": "".join(lines) + "intr 1 2 3\n"})

    def set_disk_counters(self, **disks):
        """Set each disk's sectors read, sectors written and milliseconds busy."""
        lines = [
            f"   8  0 {name} 1 0 {read_sectors} 0 1 0 {written_sectors} 0 0 {busy_ms} 0\n"
            for name, (read_sectors, written_sectors, busy_ms) in disks.items()
        ]
        self.write_files({"proc/diskstats": "".join(lines)})

    def set_network_counters(self, **interfaces):
        lines = [
            f"  {name}: {rx} 1 0 0 0 0 0 0 {tx} 1 0 0 0 0 0 0\n" for name, (rx, tx) in interfaces.items()
        ]
        self.write_files({"proc/net/dev": "Inter-|\n face |\n" + "".join(lines)})

    def set_pressure(self, microseconds):
        text = f"some avg10=0.00 avg60=0.00 avg300=0.00 total={microseconds}\nfull avg10=0.00 total=0\n"
        self.write_files({f"proc/pressure/{name}": text for name in ("cpu", "memory", "io")})
