import json
import sys

import click

import sysmon
from sysmon.cli import main
from tests.golden.golden_files import GOLDEN_DIRECTORY, assert_matches_golden

OPTION_KEYS = ("param_type_name", "required", "nargs", "multiple", "is_flag", "count", "hidden", "envvar")
TYPE_KEYS = ("param_type", "choices", "min", "max")


def read_signatures(sandbox, names):
    """Use a subprocess, which keeps the frameworks' imports out of the test process."""
    return json.loads(sandbox.run(sys.executable, GOLDEN_DIRECTORY / "print_signatures.py", *names).stdout)


def describe_parameter(parameter):
    info = parameter.to_info_dict()
    # An argument's name is internal, and so is the name under which an option's value is passed.
    description = {"flags": info["opts"] + info["secondary_opts"]} if "is_flag" in info else {}
    description |= {key: info[key] for key in OPTION_KEYS if info.get(key)}
    description |= {key: info["type"][key] for key in TYPE_KEYS if info["type"].get(key) is not None}
    if isinstance(info["default"], str | int | float) and info["default"] is not False:
        description["default"] = info["default"]
    return description


def describe_command(command):
    description = {"parameters": [describe_parameter(parameter) for parameter in command.params]}
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            description[name] = describe_command(command.get_command(context, name))
    return description


def test_package_signatures(sandbox):
    names = ["sysmon:Run", "sysmon:read", "sysmon:find", "sysmon:columns"]
    names += [f"sysmon:Run.{name}" for name in dir(sysmon.Run) if not name.startswith("_")]
    names.append("sysmon.client.run:_unpickle")  # Pickled runs refer to it by name.
    assert issubclass(sysmon.RecordingError, Exception)
    assert_matches_golden(
        "signatures", {"exports": sorted(sysmon.__all__), **read_signatures(sandbox, names)}
    )


def test_integration_signatures(sandbox):
    frameworks = ("lightning", "pytorch_lightning", "transformers", "keras")
    names = [f"sysmon.integrations.{framework}:SysmonCallback" for framework in frameworks]
    names += ["sysmon.integrations.pytorch:Listener", "sysmon.integrations.pytorch:Listener.remove"]
    assert_matches_golden("integration_signatures", read_signatures(sandbox, names))


def test_command_options():
    assert_matches_golden("commands", describe_command(main))
