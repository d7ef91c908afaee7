"""Options and functions that are shared by the commands that read recordings."""

from __future__ import annotations

import gc
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

import click

from sysmon.cli import discard_stdout, print_notice
from sysmon.cli.daemon_status import request_status
from sysmon.cli.progress_bar import show_progress_bar
from sysmon.errors import SysmonError, format_missing_extra
from sysmon.protocol.note_codes import list_notes
from sysmon.schema.records import DEFAULT_RECORDING_PATH

if TYPE_CHECKING:
    from sysmon.analysis.offline.merged_run import MergedRun

PATH_TYPE = click.Path(readable=False)  # Enables shell completion, and checks nothing.
# Records are numerous, short-lived and free of reference cycles, so frequent collections only cost time.
_GC_THRESHOLD = 20_000
# An unresponsive daemon should not delay for long a command that only looks for a default path.
_DAEMON_TIMEOUT_SECONDS = 2.0

paths_argument = click.argument("paths", metavar="[PATH]...", nargs=-1, type=PATH_TYPE)
run_option = click.option(
    "--run",
    "run_names",
    metavar="NAME",
    multiple=True,
    help="Select only the runs with this name or id. Can be repeated.",
)
force_option = click.option(
    "--force",
    is_flag=True,
    help="Overwrite an output file that sysmon did not create, or that is write-protected.",
)


def find_default_recordings() -> list[str]:
    """Return `sysmon.json`, else the current directory's recordings, newest first, else the daemon's."""
    from sysmon.store.discovery import find_recordings_in_directory

    local_paths = [str(path) for path in find_recordings_in_directory("", os.listdir())]
    local_paths.sort(key=get_modification_time, reverse=True)
    if DEFAULT_RECORDING_PATH in local_paths or os.path.exists(DEFAULT_RECORDING_PATH):
        if local_paths and local_paths[0] != DEFAULT_RECORDING_PATH:
            print_notice(f"Reading {DEFAULT_RECORDING_PATH}, although {local_paths[0]} is newer.")
        return [DEFAULT_RECORDING_PATH]
    return local_paths or _query_daemon_recordings()


def get_default_recording() -> str:
    """Return one default path, which may not exist yet, for a command that can wait for the file."""
    paths = find_default_recordings()
    return paths[0] if paths else DEFAULT_RECORDING_PATH


def resolve_input_paths(paths: Sequence[str]) -> list[str]:
    """Return `paths`, or the default recordings if it is empty."""
    input_paths = list(paths) or find_default_recordings()
    if not input_paths:
        raise SysmonError(
            "The current directory contains no recording, and no daemon is running. "
            "Pass the path of a recording."
        )
    return input_paths


def read_runs(
    paths: Sequence[str], run_names: Sequence[str] = (), *, with_time_series: bool = False
) -> list[MergedRun]:
    gc.set_threshold(_GC_THRESHOLD)
    from sysmon.analysis.offline.loader import filter_runs_by_name, load_runs
    from sysmon.store.discovery import expand_recording_paths

    recording_paths = expand_recording_paths(paths)
    with show_progress_bar(recording_paths) as on_progress:
        runs = load_runs(recording_paths, on_progress, with_time_series=with_time_series)
    return filter_runs_by_name(runs, run_names)


def require_runs(runs: list[MergedRun], paths: Sequence[str]) -> list[MergedRun]:
    if not runs:
        raise SysmonError(
            f"No run was found in {', '.join(paths)}, only host metrics. "
            "To export those, use `sysmon export --format csv`."
        )
    return runs


def print_run_notes(runs: list[MergedRun]) -> None:
    """Print the notes about missing data to stderr, for an output format that cannot include them."""
    for run in runs:
        for note in list_notes(run.summary):
            print_notice(f"{run.summary['run']}: {note}")


@contextmanager
def require_extra(name: str) -> Iterator[None]:
    """Convert a failed import in the block to an error that names the extra `name`."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise SysmonError(format_missing_extra(name)) from error


@contextmanager
def preserve_exit_status(*, is_failure: bool) -> Iterator[None]:
    """Exit with status 1 after the block if `is_failure`, even if a reader such as `head` closed stdout."""
    try:
        yield
    except BrokenPipeError:
        discard_stdout()
    if is_failure:
        sys.exit(1)


def get_modification_time(path: str) -> float:
    return os.path.getmtime(path) if os.path.exists(path) else 0


def _query_daemon_recordings() -> list[str]:
    from sysmon.protocol.control_client import ControlClient
    from sysmon.protocol.socket_paths import list_socket_paths

    with (
        suppress(SysmonError),
        ControlClient(list_socket_paths(os.environ), _DAEMON_TIMEOUT_SECONDS) as client,
    ):
        return [request_status(client)["output"]]
    return []
