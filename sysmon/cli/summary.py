from __future__ import annotations

import os
from typing import TYPE_CHECKING

import click

from sysmon.analysis.model.finding import SEVERITIES
from sysmon.cli.recording_inputs import (
    paths_argument,
    preserve_exit_status,
    read_runs,
    resolve_input_paths,
    run_option,
)

if TYPE_CHECKING:
    from sysmon.schema.record_types.literals import Severity
    from sysmon.schema.record_types.summary import RunSummary, SummaryDocument


@click.command("summary")
@paths_argument
@run_option
@click.option("--json", "as_json", is_flag=True, help="Print the full summaries as JSON.")
@click.option("--full", is_flag=True, help="For a directory, print each run's summary instead of a table.")
@click.option(
    "--fail-on",
    type=click.Choice(SEVERITIES, case_sensitive=False),
    help="Exit with status 1 if a finding has at least this severity. A run that failed, was killed or has "
    "no recorded end counts as critical, as does a recording without a run.",
)
def command(
    paths: tuple[str, ...], run_names: tuple[str, ...], as_json: bool, full: bool, fail_on: Severity | None
) -> None:
    """Show each run's outcome, findings and resource usage.

    PATH is a recording, or a directory, whose runs are listed in a table. The default is sysmon.json,
    else every recording in the current directory, else that of the running daemon.

    \b
    Example:
      sysmon summary --json | jq '.runs[].epochs[].duration_seconds'
    """
    import orjson

    from sysmon.analysis.offline.loader import guard_recordings
    from sysmon.views import summary, tables

    input_paths = resolve_input_paths(paths)
    with guard_recordings(input_paths):
        summaries = [run.summary for run in read_runs(input_paths, run_names)]
        is_failure = fail_on is not None and _reaches_severity(summaries, fail_on)
    with preserve_exit_status(is_failure=is_failure), guard_recordings(input_paths):
        if as_json:
            document: SummaryDocument = {"runs": summaries}
            click.echo(orjson.dumps(document, option=orjson.OPT_INDENT_2))
        elif not summaries:
            click.echo("No run was recorded, only host metrics.")
        elif len(summaries) > 1 and any(map(os.path.isdir, paths)) and not full:
            click.echo("\n".join(tables.build_sweep_table(summaries).format_lines()))
        else:
            click.echo("\n\n".join(map(summary.format_summary, summaries)))


def _reaches_severity(summaries: list[RunSummary], min_severity: Severity) -> bool:
    """Return whether a run failed, which is critical, or has a finding of at least `min_severity`."""
    from sysmon.analysis.model.verdict import FAILURE_STATUSES

    # A kill that also terminates the daemon leaves a run without an end, or no run at all.
    if not summaries or any(summary["status"] in (*FAILURE_STATUSES, "unknown") for summary in summaries):
        return True
    failing_severities = SEVERITIES[SEVERITIES.index(min_severity) :]
    return any(
        finding["severity"] in failing_severities for summary in summaries for finding in summary["findings"]
    )
