import click

from sysmon.cli.recording_inputs import (
    PATH_TYPE,
    force_option,
    paths_argument,
    read_runs,
    require_extra,
    require_runs,
    resolve_input_paths,
    run_option,
)
from sysmon.formatting import escape_unprintable


@click.command("report")
@paths_argument
@run_option
@click.option(
    "-o",
    "--output",
    metavar="FILE",
    type=PATH_TYPE,
    default="sysmon.html",
    show_default=True,
    help="Path of the HTML file.",
)
@force_option
def command(paths: tuple[str, ...], run_names: tuple[str, ...], output: str, force: bool) -> None:
    """Write a self-contained HTML report with charts.

    PATH is a recording or a directory. The default is the same as for `sysmon summary`.

    \b
    Example:
      sysmon report resnet.json -o resnet.html
    """
    from sysmon.analysis.offline.loader import guard_recordings
    from sysmon.store.atomic_output import STDOUT, OutputWriter
    from sysmon.store.discovery import expand_recording_paths

    with require_extra("report"):
        from sysmon.views.report.page import render_report

    input_paths = resolve_input_paths(paths)
    recording_paths = expand_recording_paths(input_paths)
    output_writer = OutputWriter(recording_paths, force=force)
    output_writer.check_file(output)
    with guard_recordings(recording_paths), output_writer.open_file(output) as file:
        runs = require_runs(read_runs(recording_paths, run_names, with_time_series=True), input_paths)
        file.write(render_report(runs).encode())
    if output != STDOUT:
        click.echo(escape_unprintable(f"Wrote {output}"), err=True)
