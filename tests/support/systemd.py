"""Boots a real systemd in separate namespaces, and runs commands inside them."""

import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.sandbox import ROOT, wait_until

TARGETS = ("default", "sysinit", "basic", "sockets", "shutdown")


def write_targets(directory):
    directory.mkdir(parents=True, exist_ok=True)
    for name in TARGETS:
        (directory / f"{name}.target").write_text(f"[Unit]\nDescription={name}\nAllowIsolate=yes\n")


class Systemd:
    def __init__(self, sandbox, *shared_paths):
        self.sandbox = sandbox
        self.unit_directory = sandbox.directory / "units"
        write_targets(self.unit_directory)
        mount = subprocess.check_output(["findmnt", "-nt", "cgroup2", "-o", "TARGET"], text=True).split()[0]
        current_cgroup = Path("/proc/self/cgroup").read_text().rpartition("0::")[2].strip()
        self.cgroup = Path(f"{mount}{current_cgroup}/sysmon-{sandbox.directory.name}")
        self.cgroup.mkdir()
        boot_script = Path(__file__).with_name("boot.sh")
        self._unshare_process = sandbox.spawn(
            *("sh", "-c", 'echo $$ > "$0/cgroup.procs" && exec "$@"', self.cgroup),
            *("unshare", "--kill-child", "--pid", "--mount", "--cgroup", "--net", "--uts", "--ipc"),
            *("bash", boot_script, sandbox.directory, ROOT, sys.base_prefix, sys.prefix, *shared_paths),
        )
        self.pid = wait_until(self._find_systemd_pid)
        self.root = Path(f"/proc/{self.pid}/root")

    def _find_systemd_pid(self):
        assert self._unshare_process.poll() is None, self._unshare_process.stderr.read()
        for child in psutil.Process(self._unshare_process.pid).children():
            if child.name() == "systemd" and Path(f"/proc/{child.pid}/root/run/systemd/private").exists():
                return child.pid
        return None

    def build_command(self, *argv, user=None):
        as_user = ["setpriv", f"--reuid={user}", "--regid=65534", "--init-groups"] if user else []
        return [
            "nsenter",
            f"--target={self.pid}",
            "--all",
            f"--wdns={self.sandbox.directory}",
            *as_user,
            *argv,
        ]

    def run(self, *argv, user=None, **options):
        return self.sandbox.run(*self.build_command(*argv, user=user), **options)

    def close(self):
        psutil.Process(self.pid).kill()
        self._unshare_process.wait()
        wait_until(self._remove_cgroups)

    def _remove_cgroups(self):
        with suppress(OSError):
            for directory in sorted(self.cgroup.glob("**/"), reverse=True):
                directory.rmdir()
        return not self.cgroup.exists()
