import os

import click

from sysmon.cli import print_notice
from sysmon.cli.recording_inputs import PATH_TYPE, get_default_recording


@click.command("tail")
@click.argument("path", metavar="[FILE]", type=PATH_TYPE, required=False)
@click.option(
    "-n",
    "--lines",
    "record_count",
    type=click.IntRange(0),
    default=10,
    show_default=True,
    help="Number of existing records to print first.",
)
@click.option("--all", "from_start", is_flag=True, help="Start at the first record.")
@click.option(
    "-f",
    "--follow/--no-follow",
    default=True,
    help="Keep printing records as they are appended.  [default: follow]",
)
@click.option(
    "-m",
    "--metric",
    "metric_patterns",
    metavar="PATTERN",
    multiple=True,
    help="Show only the metrics whose name contains PATTERN. Can be repeated.",
)
@click.option("--json", "as_json", is_flag=True, help="Print complete records as JSON Lines.")
def command(
    path: str | None,
    record_count: int,
    from_start: bool,
    follow: bool,
    metric_patterns: tuple[str, ...],
    as_json: bool,
) -> None:
    """Follow a recording, printing one line per record.

    FILE defaults to the recording in the current directory, or that of the running daemon.

    \b
    Example:
      sysmon tail --json | jq .memory.used_bytes
    """
    import orjson

    from sysmon.store.follower import tail_records
    from sysmon.store.reader import iterate_records
    from sysmon.views.tail import format_record

    path = path or get_default_recording()
    if follow and not os.path.exists(path):
        print_notice(f"Waiting for {path} to be created.")
    if from_start and not follow:
        records = iterate_records(path)
    else:
        records = tail_records(path, None if from_start else record_count, follow=follow)
    for record in records:
        click.echo(orjson.dumps(record) if as_json else format_record(record, metric_patterns))
