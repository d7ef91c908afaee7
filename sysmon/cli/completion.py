import click


@click.command("completion")
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def command(context: click.Context, shell: str) -> None:
    """Print the tab completion script for a shell.

    \b
    Example:
      eval "$(sysmon completion bash)"
    """
    from click.shell_completion import shell_complete

    shell_complete(context.find_root().command, {}, "sysmon", "_SYSMON_COMPLETE", f"{shell}_source")
