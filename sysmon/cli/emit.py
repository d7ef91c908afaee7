import os
import time
from contextlib import suppress

import click

from sysmon.cli.options import add_socket_option
from sysmon.protocol.control_client import ControlClient, NoReplyError
from sysmon.protocol.json_values import to_json_number

# Bounds the delay of a script when the daemon is unresponsive.
_ERROR_REPLY_TIMEOUT_SECONDS = 0.25


def _parse_metrics(
    context: click.Context, option: click.Parameter, pairs: tuple[str, ...]
) -> dict[str, float | str]:
    metrics: dict[str, float | str] = {}
    for pair in pairs:
        name, _, value = pair.rpartition("=")
        if name in metrics:
            raise click.BadParameter(f"metric {name!r} is given more than once")
        try:
            if not name:
                raise ValueError
            metrics[name] = to_json_number(float(value))
        except ValueError:
            raise click.BadParameter(f"expected NAME=NUMBER, not {pair!r}") from None
    return metrics


@click.command("emit")
@click.argument("event")
@click.option("--epoch", type=int, help="Epoch number, as counted by the trainer.")
@click.option("--phase", help="Phase name, such as train or validate.")
@click.option("--step", type=int, help="Step number.")
@click.option("--samples", type=int, help="Number of samples in the step.")
@click.option(
    "--seconds", type=click.FloatRange(min=0), help="Duration of the step or other event, in seconds."
)
@click.option("--run", envvar="SYSMON_RUN", help="Run name.  [default: $SYSMON_RUN]")
@click.option("--rank", type=int, help="Rank of the sender in a distributed run.")
@click.option(
    "--pid", type=int, help="For run_start: process id of the job. The run ends when that process exits."
)
@click.option(
    "--metric",
    "metrics",
    metavar="NAME=NUMBER",
    multiple=True,
    callback=_parse_metrics,
    help="Metric to attach to the event. Can be repeated.",
)
@click.option("--group", help="For log: name of the metric group.")
@click.option("--wait", is_flag=True, help="Wait until the event is written to the recording.")
@add_socket_option
def command(socket_paths: list[str], wait: bool, **fields: object) -> None:
    """Send one event to the daemon.

    EVENT is a built-in event name, such as run_start, epoch_start, phase_start, step or log, or a
    custom name.

    \b
    Example:
      sysmon emit epoch_start --epoch 3 --phase train --run resnet50
    """
    event = {key: value for key, value in fields.items() if value not in (None, {})}
    event["time"] = time.time()
    if "pid" in event:
        from sysmon.client.gpu_environment import read_gpu_environment

        event["gpus"] = read_gpu_environment(os.environ)
    with ControlClient(socket_paths) as client:
        if wait:
            client.send_request(event | {"wait": True})
            return
        # Replies are ordered, so an error for the event arrives before the reply to the ping. Waiting also
        # keeps the event of the next `emit` from being applied first.
        client.send_message(event)
        client.socket.settimeout(_ERROR_REPLY_TIMEOUT_SECONDS)
        with suppress(NoReplyError):
            client.send_request({"ask": "ping"})
