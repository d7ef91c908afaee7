import click

from sysmon.formatting import escape_unprintable


@click.command("import")
@click.argument("log_path", metavar="LOG", type=click.Path(exists=True, dir_okay=False))
@click.option("-o", "--output", metavar="FILE", required=True, help="Path of the recording to create.")
@click.option("--force", is_flag=True, help="Overwrite an earlier import, or a file that is not a recording.")
def command(log_path: str, output: str, force: bool) -> None:
    """Convert a finished trainer log to a recording.

    Epochs, steps and metrics are read from the `json_stats:` lines of LOG.

    \b
    Example:
      sysmon import stdout.log -o slowfast.json && sysmon summary slowfast.json
    """
    from sysmon.trainer_logs.importer import import_log

    if output == "-":
        raise click.UsageError("`--output` must be a file path, not - (stdout).")
    result = import_log(log_path, output, force=force)
    noun = "run" if result.run_count == 1 else "runs"
    message = f"Wrote {result.run_count} {noun} to {output}, from {result.row_count} lines"
    if result.skipped_row_count:
        message += f"; skipped {result.skipped_row_count} truncated or unrecognized lines"
    click.echo(escape_unprintable(f"{message}."))
