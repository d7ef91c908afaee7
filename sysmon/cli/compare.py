from __future__ import annotations

import math
from typing import TYPE_CHECKING

import click

from sysmon.cli.recording_inputs import PATH_TYPE, preserve_exit_status, read_runs, require_runs
from sysmon.errors import SysmonError

if TYPE_CHECKING:
    from sysmon.analysis.offline.merged_run import MergedRun

_MAX_RUN_NAMES = 2  # One for A and one for B.


@click.command("compare")
@click.argument("path_a", metavar="A", type=PATH_TYPE)
@click.argument("path_b", metavar="[B]", type=PATH_TYPE, required=False)
@click.option(
    "--run",
    "run_names",
    metavar="NAME",
    multiple=True,
    help="Select a run by name or id. Pass it once for both A and B, or twice for A and then B.",
)
@click.option(
    "--threshold",
    type=click.FloatRange(0, 1e6),
    metavar="PERCENT",
    help="Exit with status 1 if B failed, has a new critical finding, or regressed by more than PERCENT "
    "and by more than the variation within the runs. Runs that are too short to compare pass as "
    "inconclusive.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the full comparison as JSON.")
def command(
    path_a: str, path_b: str | None, run_names: tuple[str, ...], threshold: float | None, as_json: bool
) -> None:
    """Compare two runs side by side.

    A and B are recordings or directories; the last run of each is used. Without B, the last two runs
    of A are compared.

    \b
    Example:
      sysmon compare main.json branch.json --threshold 5
    """
    import orjson

    from sysmon.analysis.offline.comparison import compare_runs
    from sysmon.analysis.offline.loader import guard_recordings
    from sysmon.views.compare import format_comparison

    if len(run_names) > _MAX_RUN_NAMES:
        raise click.UsageError(f"`--run` was given {len(run_names)} times; the maximum is 2 (A, then B).")
    if threshold is not None and math.isnan(threshold):
        raise click.UsageError("`--threshold` must be a number, not NaN.")
    with guard_recordings([path_a, path_b] if path_b else [path_a]):
        comparison = compare_runs(*_select_runs(path_a, path_b, run_names), threshold)
        output = (
            orjson.dumps(comparison, option=orjson.OPT_INDENT_2) if as_json else format_comparison(comparison)
        )
    with preserve_exit_status(is_failure=bool(comparison["regressions"])):
        click.echo(output)


def _select_runs(path_a: str, path_b: str | None, run_names: tuple[str, ...]) -> tuple[MergedRun, MergedRun]:
    from sysmon.analysis.offline.loader import filter_runs_by_name

    runs_a = require_runs(read_runs([path_a]), [path_a])
    runs_b = require_runs(read_runs([path_b]), [path_b]) if path_b else runs_a
    run_b = filter_runs_by_name(runs_b, run_names[-1:])[-1]
    candidates_a = [run for run in filter_runs_by_name(runs_a, run_names[:1]) if run is not run_b]
    if not candidates_a:
        raise SysmonError(f"{path_a} has only one matching run. Pass a second recording to compare it with.")
    return candidates_a[-1], run_b
