"""Runs the cases of one module in this process: python runner.py MODULE MONITORED_DIRECTORY.

It writes CASE.observations.json to the working directory. If MONITORED_DIRECTORY exists, this is the
baseline execution, and it also loads the monitored execution's pickles with sysmon blocked.
"""

import importlib
import json
import random
import sys
import threading
import traceback
import warnings
from pathlib import Path

import numpy as np
import probes
import torch


def print_delimiter(case_name):
    for stream in (sys.stdout, sys.stderr):
        print(f"=== case {case_name}", file=stream, flush=True)


def reset_state():
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    probes.call_counts.clear()
    probes.pickle_digests.clear()
    if dynamo := sys.modules.get("torch._dynamo"):
        dynamo.reset()
        dynamo.utils.counters.clear()


def get_dynamo_counts():
    if not (dynamo := sys.modules.get("torch._dynamo")):
        return None
    return {
        "graph_count": dynamo.utils.counters["stats"]["unique_graphs"],
        "graph_break_count": sum(dynamo.utils.counters["graph_break"].values()),
        "recompilation_count": sum(map(len, dynamo.utils.guard_failures.values())),
    }


def observe_process():
    return {
        "rng": {
            "python": probes.compute_digest(random.getstate()),
            "numpy": probes.compute_digest(np.random.get_state()),
            "torch": probes.compute_digest(torch.get_rng_state()),
        },
        "calls": dict(probes.call_counts),
        "pickles": dict(probes.pickle_digests),
        "dynamo": get_dynamo_counts(),
        # The feeder threads of a DataLoader's queues exit asynchronously.
        "threads": sorted(
            thread.name for thread in threading.enumerate() if thread.name != "QueueFeederThread"
        ),
        "trace_functions": [repr(sys.gettrace()), repr(sys.getprofile())],
        "is_grad_enabled": torch.is_grad_enabled(),
    }


def run_case(function, step_count):
    reset_state()
    with warnings.catch_warnings(record=True) as caught_warnings:
        warnings.simplefilter("always")
        try:
            observations = function(step_count)
        except Exception:
            return {"exception": traceback.format_exc()}
    messages = [
        f"{warning.filename}:{warning.lineno}: {warning.category.__name__}: {warning.message}"
        for warning in caught_warnings
    ]
    return observations | observe_process() | {"warnings": messages, "step_count": step_count}


def load_pickles(directory):
    """Return the error of each pickle in `directory` that doesn't load without sysmon."""
    assert "sysmon" not in sys.modules
    sys.modules["sysmon"] = None
    errors = {}
    for path in directory.glob("*.pickle"):
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                torch.load(path, weights_only=False)
        except Exception as error:
            errors[path.name] = repr(error)
    return errors


def main(module_name, monitored_directory):
    module = importlib.import_module(module_name)
    names = [name for name in vars(module) if name.startswith("case_")]
    for index, name in enumerate(names):
        probes.case_name = name.removeprefix("case_")
        print_delimiter(probes.case_name)
        observations = run_case(getattr(module, name), step_count=probes.EPOCH_COUNT * (index + 2))
        Path(f"{probes.case_name}.observations.json").write_text(json.dumps(observations))
    print_delimiter("process")
    if monitored_directory.exists():
        Path("pickle_errors.json").write_text(json.dumps(load_pickles(monitored_directory)))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
