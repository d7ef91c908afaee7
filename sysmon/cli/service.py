import os
from pathlib import Path

import click

from sysmon.cli import print_notice
from sysmon.formatting import escape_unprintable


@click.group("service")
def command() -> None:
    """Set up the daemon as a systemd service.

    \b
    Example:
      sysmon service install --user
    """


@command.command("install")
@click.option(
    "--user", "is_user_service", is_flag=True, help="Install a user service, which needs no root privileges."
)
@click.option(
    "--root",
    type=Path,
    default="/",
    metavar="DIRECTORY",
    help="Write the system service's files under this directory instead of /.",
)
@click.option(
    "--force", is_flag=True, help="Overwrite a modified unit file. An existing config file is always kept."
)
def install_service(is_user_service: bool, root: Path, force: bool) -> None:
    """Write the systemd unit and a config file for this installation.

    This does not reload systemd or start the service; it prints the commands that do.

    \b
    Example:
      sudo /opt/sysmon/bin/sysmon service install
    """
    from sysmon.daemon.systemd.unit_installer import install_system_service, install_user_service

    if is_user_service and root != Path("/"):
        raise click.UsageError(
            "`--root` applies only to the system service. With `--user`, set XDG_CONFIG_HOME instead."
        )
    if is_user_service:
        result = install_user_service(os.environ, force=force)
    else:
        result = install_system_service(root, force=force)
    lines = [f"Wrote {path}" for path in result.written_paths]
    lines += [f"Kept {path}" for path in result.preserved_paths]
    lines += ["", "To start the service:", *(f"  {step}" for step in result.next_steps), ""]
    if not is_user_service:
        lines.append("Warning: daemon-reload can revoke running containers' access to their GPUs.")
    click.echo("\n".join(map(escape_unprintable, lines)).rstrip())
    if result.warning:
        print_notice(result.warning)
