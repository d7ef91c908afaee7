"""Real recordings shared by the tests of the views."""

import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from tests.support import nvml
from tests.support.sandbox import Sandbox

TRAINER_SCRIPT = """
    scenario = sys.argv[1]
    rank = int(scenario == "two_ranks" and not os.fork())
    if scenario == "two_ranks":
        os.environ |= {"RANK": str(rank), "WORLD_SIZE": "2", "MASTER_PORT": "1"}
    with sysmon.Run("net", epochs=3, config={"lr": 0.1, "model": {"depth": 3}, "seed": 2**63}) as run:
        for epoch in range(3):
            with run.epoch(epoch):
                with run.phase("train"):
                    for batch in run.batches(range(8)):
                        time.sleep(0.01)
                        run.step({"loss": 3.0 - epoch} | ({"late": 7} if epoch == 2 else {}), samples=4)
                with run.phase("validate"):
                    run.log({"top1": 70 + epoch}, group="acc")
                    if scenario == "killed" and epoch == 2:
                        run.emit("mark", wait=True)
                        os.kill(os.getpid(), 9)
    if scenario == "two_ranks" and not rank:
        os.wait()
"""
HOSTILE_NAMES_SCRIPT = """
    name = sys.argv[1]
    with sysmon.Run(name, config={name: name}) as run, run.epoch(0), run.phase(name):
        for step in range(3):
            time.sleep(0.03)
            run.step({name: 1.0, name + "2": float("nan")})
            run.log({name: step}, group=name)
        for group in ("../../escape", "/tmp/escape", "loss", "Acc", "acc", None):
            run.log({"x": 1}, group=group)
"""
HOSTILE_TEXT = "=1+1 [red]<b>x</b></script><img src=x onerror=alert(1)> $a$ %{y}\x1b[2J"


@pytest.fixture(scope="session")
def recordings_directory(cache_directory, nvml_library):
    """A directory with one recording per scenario. The `two_ranks` recording has two mock GPUs."""
    with (
        tempfile.TemporaryDirectory(prefix="lab-") as directory,
        closing(Sandbox(Path(directory), cache_directory)) as sandbox,
    ):
        fake_nvml = nvml.FakeNvml(nvml_library, sandbox.directory / "nvml")
        for scenario in ("healthy", "killed", "two_ranks"):
            command = sandbox.write_script(TRAINER_SCRIPT)
            env = fake_nvml.environ if scenario == "two_ranks" else None
            options = ["-o", f"{scenario}.json", "--interval", 0.1]
            sandbox.run_sysmon("run", *options, "--", *command, scenario, env=env, status=None)
        sandbox.run_sysmon(
            "run", "-o", "hostile.json", "--", *sandbox.write_script(HOSTILE_NAMES_SCRIPT), HOSTILE_TEXT
        )
        yield sandbox.directory


@pytest.fixture(params=["healthy", "killed", "two_ranks"])
def recording_path(request, recordings_directory):
    return recordings_directory / f"{request.param}.json"


@pytest.fixture
def hostile_recording(recordings_directory):
    """The path of a recording in which every user-defined name is `HOSTILE_TEXT`, and that text."""
    return recordings_directory / "hostile.json", HOSTILE_TEXT
