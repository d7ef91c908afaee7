import os

import click


@click.command("snapshot")
def command() -> None:
    """Print one snapshot of the host as JSON. No daemon is needed.

    \b
    Example:
      sysmon snapshot | jq .memory
    """
    import orjson

    from sysmon.collectors.host_name import get_host_name
    from sysmon.sampling.snapshot_sampler import take_single_snapshot
    from sysmon.store.codec import INDENTED_OPTIONS

    record, _ = take_single_snapshot(get_host_name(), os.environ)
    click.echo(orjson.dumps(record, option=INDENTED_OPTIONS), nl=False)
