"""Prints the signatures of public names as JSON. Each argument is `MODULE:NAME`, and NAME may be dotted."""

import inspect
import json
import pkgutil
import sys


def format_signature(target):
    """Return the parameters' names, kinds and defaults, without annotations."""
    if isinstance(target, property):
        return "property"
    if isinstance(target, type):
        target = target.__init__
    parameters = inspect.signature(target).parameters.values()
    return str(inspect.Signature([item.replace(annotation=item.empty) for item in parameters]))


if __name__ == "__main__":
    signatures = {name: {"signature": format_signature(pkgutil.resolve_name(name))} for name in sys.argv[1:]}
    print(json.dumps(signatures))
