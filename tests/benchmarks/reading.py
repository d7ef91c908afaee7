"""Time and memory of the commands that read recordings, measured on generated recordings.

Arguments select benchmarks: jq, ten, week, cluster, exports.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.benchmarks.harness import format_ratio
from tests.support.browser import launch_chromium
from tests.support.recording_generator import generate_recording, record_template
from tests.support.sandbox import SYSMON

DAY_SECONDS = 86_400


def measure_command(*command):
    """Return seconds and peak MiB. GNU time runs `command`, since a child inherits its parent's peak RSS."""
    with tempfile.NamedTemporaryFile("r") as peak_file:
        start_time = time.perf_counter()
        subprocess.run(
            ["/usr/bin/time", "-o", peak_file.name, "-f", "%M", *map(str, command)],
            stdout=subprocess.DEVNULL,
            check=True,
        )
        return time.perf_counter() - start_time, int(peak_file.read()) / 1024


def print_result(name, seconds, mebibytes, comment=""):
    print(f"{name:44}{seconds:7.2f} s {mebibytes:5.0f} MiB  {comment}", flush=True)


def print_render_time(browser, report_path):
    size_mb = report_path.stat().st_size / 1e6
    print(f"  {size_mb:.1f} MB, rendered after {browser.open_page(report_path) / 1000:.1f} s")


def benchmark_against_jq(directory, templates):
    for name, record_templates in templates.items():
        path = generate_recording(directory / "day.json", record_templates, DAY_SECONDS)
        rounds = [
            (measure_command("jq", ".epoch", path), measure_command(*SYSMON, "summary", path))
            for _ in range(3)
        ]
        jq_result, summary_result = (sorted(results)[1] for results in zip(*rounds, strict=True))
        print_result(f"1 day, {name}: jq .epoch", *jq_result, f"{os.path.getsize(path) / 1e6:.0f} MB")
        print_result("  summary", *summary_result, format_ratio(summary_result[0] / jq_result[0], 0.5))


def benchmark_ten_days(directory, templates):
    for days in (1, 10):
        path = generate_recording(directory / "days.json", templates["1 GPU"], days * DAY_SECONDS)
        print_result(f"{days} days, 1 GPU: summary", *measure_command(*SYSMON, "summary", path))
    path.unlink()


def benchmark_week(directory, templates):
    path = generate_recording(directory / "week.jsonl", templates["8 GPUs and ranks"], 7 * DAY_SECONDS)
    report_path = directory / "week.html"
    print_result(
        "1 week, 8 GPUs and ranks: report", *measure_command(*SYSMON, "report", path, "-o", report_path)
    )
    path.unlink()
    with launch_chromium() as browser:
        print_render_time(browser, report_path)


def benchmark_cluster(directory, templates):
    cluster_directory = directory / "cluster"
    cluster_directory.mkdir()
    for node_count in (8, 64):
        for node in range(node_count):
            generate_recording(
                cluster_directory / f"{node}.json", templates["8 GPUs and ranks"], 3600, node, node_count
            )
        commands = [["summary"], ["report", "-o", directory / "cluster.html"]]
        for command in (*commands, ["export", "--table", "ranks", "-o", directory / "ranks.parquet"]):
            print_result(
                f"1 hour, {node_count} nodes of 8 ranks: {command[0]}",
                *measure_command(*SYSMON, *command, cluster_directory),
            )
    with launch_chromium() as browser:
        report_path = directory / "cluster.html"
        print_render_time(browser, report_path)
    shutil.rmtree(cluster_directory)


def benchmark_exports(directory, templates):
    for name, seconds in (("1 minute", 60), ("1 day", DAY_SECONDS)):
        path = generate_recording(directory / "input.json", templates["1 GPU"], seconds)
        export_formats = ("json", "jsonl", "csv", "parquet", "trace", "tensorboard", "logdir")
        commands = [["summary"], ["top"], ["compare", path], ["report", "-o", directory / "report.html"]]
        for export_format in export_formats:
            commands.append(["export", "-f", export_format, "-o", directory / f"{seconds}.{export_format}"])
        for command in commands:
            label = " ".join(command[:3] if command[0] == "export" else command[:1])
            print_result(f"{name}, 1 GPU: {label}", *measure_command(*SYSMON, *command, path))


def main(names):
    with tempfile.TemporaryDirectory(dir="/var/tmp") as temporary_directory:
        directory = Path(temporary_directory)
        sizes = {"no GPU": (1, 0), "1 GPU": (1, 1), "8 GPUs and ranks": (8, 8)}
        templates = {name: record_template(directory / str(size[1]), *size) for name, size in sizes.items()}
        benchmarks = {
            "jq": benchmark_against_jq,
            "ten": benchmark_ten_days,
            "week": benchmark_week,
            "cluster": benchmark_cluster,
            "exports": benchmark_exports,
        }
        for name, benchmark in benchmarks.items():
            if name in names or not names:
                benchmark(directory, templates)


if __name__ == "__main__":
    main(sys.argv[1:])
