"""Writes a simulated run to a recording file."""

import orjson


def write_simulated_run(sandbox, simulated_run, name="story.json"):
    path = sandbox.directory / name
    path.write_bytes(b"".join(orjson.dumps(record) + b"\n" for record in simulated_run.records))
    return path
