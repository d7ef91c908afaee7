"""Import time and installation size, compared with wandb."""

import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.benchmarks.harness import format_ratio
from tests.support.sandbox import ROOT

IMPORT_SCRIPT = "from time import perf_counter as now; start_time = now(); {}; print(now() - start_time)"


def measure_install_mb(directory, requirement):
    """Install `requirement` into `directory`. Return its size in MB, with dependencies and bytecode."""
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--target", directory, requirement], check=True
    )
    return sum(path.stat().st_size for path in directory.rglob("*") if path.is_file()) / 1e6


def measure_import_ms(directory, statement):
    command = ["unshare", "-rn", sys.executable, "-S", "-c", IMPORT_SCRIPT.format(statement)]
    durations = [float(subprocess.check_output(command, cwd=directory)) for _ in range(9)]
    return 1000 * statistics.median(durations)


def main():
    [wandb_requirement] = re.findall(r"wandb\S+", (ROOT / "tests/benchmarks/peers.txt").read_text())
    with tempfile.TemporaryDirectory() as temporary_directory:
        sysmon_directory, wandb_directory = (
            Path(temporary_directory, "sysmon_install"),
            Path(temporary_directory, "wandb_install"),
        )
        sizes = (
            measure_install_mb(sysmon_directory, ROOT),
            measure_install_mb(wandb_directory, wandb_requirement),
        )
        print(
            f"install: {sizes[0]:.1f} MB, wandb {sizes[1]:.1f} MB, {format_ratio(sizes[0] / sizes[1], 0.25)}"
        )
        wandb_ms = measure_import_ms(wandb_directory, "import wandb")
        for statement in ("import sysmon", "from sysmon import Run"):
            sysmon_ms = measure_import_ms(sysmon_directory, statement)
            comparison = format_ratio(sysmon_ms / wandb_ms, 0.1)
            print(f"{statement}: {sysmon_ms:.1f} ms, import wandb {wandb_ms:.0f} ms, {comparison}")


if __name__ == "__main__":
    main()
