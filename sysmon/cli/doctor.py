from __future__ import annotations

import json
import os
from typing import TYPE_CHECKING

import click

from sysmon import formatting
from sysmon.cli.daemon_status import request_status
from sysmon.cli.options import add_socket_option
from sysmon.errors import SysmonError
from sysmon.protocol.control_client import ControlClient

if TYPE_CHECKING:
    from sysmon.schema.record_types.control import DoctorDaemon, DoctorDocument

_SOURCE_WIDTH = 24
_STATE_WIDTH = 8


def _query_daemon(socket_paths: list[str]) -> DoctorDaemon:
    try:
        with ControlClient(socket_paths) as client:
            status = request_status(client)
            return {
                "socket": client.path,
                "pid": client.pid or None,
                "output": status["output"],
                "tried": socket_paths,
            }
    except SysmonError as error:
        return {"socket": None, "problem": str(error), "tried": socket_paths}


def _format_report(document: DoctorDocument, pid: int | None) -> list[str]:
    lines = []
    for source in document["sources"]:
        lines.append(_format_row(source["source"], source["state"], source["cause"] or ""))
        if source["remedy"]:
            lines.append(_format_row("", "", f"remedy: {source['remedy']}"))
    subject = f"process {pid}" if pid else "a job started from this shell"
    cpu_limit = formatting.format_number(document["limits"]["cpu_limit_cores"])
    memory_limit = formatting.format_bytes(document["limits"]["memory_limit_bytes"])
    lines += ["", f"Resource limits of {subject}: {cpu_limit} CPU cores, {memory_limit} of memory."]
    daemon = document["daemon"]
    if daemon["socket"]:
        lines.append(f"Daemon: listening at {daemon['socket']}, recording to {daemon['output']}.")
    else:
        lines.append(f"Daemon: {daemon['problem'].removesuffix('.')}.")
    return lines


def _format_row(source: str, state: str, detail: str) -> str:
    return f"{source:{_SOURCE_WIDTH}} {state:{_STATE_WIDTH}} {detail}".rstrip()


@click.command("doctor")
@click.option(
    "--pid",
    type=click.IntRange(1),
    help="Process id of the job to check.  [default: the process of this command]",
)
@add_socket_option
@click.option("--json", "as_json", is_flag=True, help="Print the results as JSON.")
def command(pid: int | None, socket_paths: list[str], as_json: bool) -> None:
    """Check which metrics are available, and how to enable more.

    \b
    Example:
      sysmon doctor --pid $(pgrep -of train.py)
    """
    from sysmon.sampling.diagnostics import run_diagnostics

    results, snapshot = run_diagnostics(pid, os.environ)
    job = snapshot["job"] or {}
    document: DoctorDocument = {
        "sources": [
            {"source": result.source, "state": result.state, "cause": result.cause, "remedy": result.remedy}
            for result in results
        ],
        "limits": {
            "cpu_limit_cores": job.get("cpu_limit_cores"),
            "memory_limit_bytes": job.get("memory_limit_bytes"),
        },
        "daemon": _query_daemon(socket_paths),
    }
    if as_json:
        click.echo(json.dumps(document, indent=2))
    else:
        click.echo("\n".join(map(formatting.escape_unprintable, _format_report(document, pid))))
