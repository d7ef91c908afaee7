import sys

try:
    from sysmon.cli import main
except ModuleNotFoundError as error:
    # Under `sysmon run`, a trainer's Python finds this package without its dependencies.
    sys.exit(f"sysmon: {error.name} is not installed for {sys.executable}. Use the `sysmon` command instead.")

main()
