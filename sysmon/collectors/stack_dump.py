"""Dumps the Python stacks of stalled ranks with py-spy, without variables and without pausing them."""

from __future__ import annotations

import logging
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import orjson

from sysmon.errors import describe_error
from sysmon.protocol.json_values import JsonObject, to_json_text
from sysmon.schema.stack_frame import StackFrame, encode_frame

if TYPE_CHECKING:
    from sysmon.schema.record_types.finding import StackEvidence

log = logging.getLogger("sysmon")

_TIMEOUT_SECONDS = 10.0  # For all ranks together, because the stall finding waits for the dump.
# These bound the size of the finding record.
_MAX_THREADS = 8
_MAX_FRAMES = 30


class StackDump(NamedTuple):
    stacks: dict[int, dict[str, list[StackFrame]]]  # By rank, then by thread, innermost frame first.
    error: str | None = None  # Of the last rank that py-spy failed on.


def dump_python_stacks(pids: dict[int, int], environ: Mapping[str, str]) -> StackEvidence:
    """Return the evidence for a stall finding. `pids` maps ranks to pids."""
    dump = dump_stacks(pids, environ)
    evidence: StackEvidence = {}
    for rank, threads in dump.stacks.items():
        encoded_threads = {name: list(map(encode_frame, frames)) for name, frames in threads.items()}
        evidence.setdefault("stacks", {})[str(rank)] = encoded_threads
    if dump.error:
        evidence["stacks_missing"] = dump.error
    return evidence


def dump_stacks(pids: dict[int, int], environ: Mapping[str, str]) -> StackDump:
    """`pids` maps ranks to pids. The dump is empty if py-spy isn't installed."""
    search_path = os.pathsep.join([os.path.dirname(sys.executable), environ.get("PATH", os.defpath)])
    executable = shutil.which("py-spy", path=search_path)
    if not executable:
        return StackDump({})
    stacks = {}
    error_message = None
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    for rank, pid in pids.items():
        command = [executable, "dump", "--nonblocking", "--json", "--pid", str(pid)]
        try:
            result = subprocess.run(
                command, capture_output=True, timeout=deadline - time.monotonic(), check=False
            )
            if result.returncode:
                first_line, _, _ = result.stderr.decode(errors="replace").strip().partition("\n")
                raise ValueError(first_line)
            stacks[rank] = _parse_thread_stacks(orjson.loads(result.stdout))
        except (OSError, ValueError, LookupError, subprocess.TimeoutExpired) as error:
            log.debug("cannot dump the stacks of pid %d", pid, exc_info=True)
            error_message = to_json_text(f"py-spy: {describe_error(error)}")
    return StackDump(stacks, error_message)


def _parse_thread_stacks(threads: list[JsonObject]) -> dict[str, list[StackFrame]]:
    """Convert py-spy's JSON output to frames by thread name, with the main thread first."""
    sorted_threads = sorted(threads, key=lambda thread: thread["thread_name"] != "MainThread")
    return {
        thread["thread_name"] or f"thread {index}": [
            StackFrame(frame["name"], frame["short_filename"], frame["line"])
            for frame in thread["frames"][:_MAX_FRAMES]
        ]
        for index, thread in enumerate(sorted_threads[:_MAX_THREADS])
    }
