"""`sysmon top`, in a terminal emulator and as a single frame."""

import re
import signal
import termios

from sysmon import formatting
from tests.support import nvml
from tests.support.recording_generator import generate_recording
from tests.support.sandbox import SYSMON
from tests.support.simulated_run import SimulatedRun
from tests.support.simulated_run_files import write_simulated_run
from tests.support.terminal import Terminal

EIGHT_RANKS_SCRIPT = """
    rank = next((rank for rank in range(1, 8) if not os.fork()), 0)
    os.environ |= {"RANK": str(rank), "WORLD_SIZE": "8", "MASTER_PORT": "1"}
    with sysmon.Run("resnet50", epochs=90) as run, run.epoch(3), run.phase("train"):
        for step in run.batches(range(100_000)):
            run.step({"loss": float("nan"), "lr": 0.125}, samples=4)
            time.sleep(0.02)
            if step == 3 and not rank:
                print(flush=True, end="up\\n")
"""


def test_eight_gpus_and_eight_ranks_fit_on_small_screen(sandbox, nvml_library):
    sandbox.env |= nvml.FakeNvml(nvml_library, sandbox.directory / "nvml", count=8).environ
    sandbox.start_daemon("--interval", 0.1, "-o", sandbox.directory / "elsewhere/now.json")
    sandbox.start_trainer(EIGHT_RANKS_SCRIPT)
    terminal = Terminal(sandbox, *SYSMON, "top")
    expected_texts = (
        "resnet50  epoch 3 train",
        "━",
        "/100000",
        "samples/s",
        "ETA: epoch",
        "lr=0.125",
        "CRITICAL nonfinite_metric",
    )
    terminal.wait_for_text(*expected_texts, "cores ", "mem ", "▁")
    terminal.wait_for_text(
        *(f"{rank}      3  train" for rank in range(8)), *(f"\n  {gpu}   9{gpu}%" for gpu in range(8))
    )
    terminal.send_keys("q")
    assert terminal.wait_for_exit() == 0
    assert termios.tcgetattr(terminal.slave)[3] & termios.ECHO


def test_stale_warning_appears_and_clears(sandbox):
    daemon = sandbox.start_daemon("--interval", 0.1)
    terminal = Terminal(sandbox, *SYSMON, "top", env={"NO_COLOR": "1"})
    assert "STALE" not in terminal.wait_for_text("No run is being recorded", "host mem")
    daemon.send_signal(signal.SIGSTOP)
    terminal.wait_for_text("STALE: no new records for")
    daemon.send_signal(signal.SIGCONT)
    sandbox.connect_client().send_and_confirm("epoch_start", run="back", epoch=1)
    assert "STALE" not in terminal.wait_for_text("back  epoch 1")
    daemon.kill()
    terminal.wait_for_text("STALE", "no daemon is recording")
    assert not re.search(rb"\x1b\[[\d;]*3\dm", terminal.output)


def test_tab_key_selects_next_run(sandbox):
    sandbox.start_daemon("--interval", 0.1)
    for name in ("one", "two"):
        sandbox.connect_client().send_and_confirm("log", run=name, epoch=0, metrics={f"of_{name}": 1})
    terminal = Terminal(sandbox, *SYSMON, "top")
    focused_metric = (
        "of_two" if "of_two" in terminal.wait_for_text("one  epoch", "two  epoch", "of_") else "of_one"
    )
    terminal.send_keys("\t")
    terminal.wait_for_text({"of_one": "of_two", "of_two": "of_one"}[focused_metric])


def test_ended_run_shows_verdict_and_metrics_of_summary(sandbox, recording_path):
    output = " ".join(sandbox.run_sysmon("top", recording_path).stdout.split())
    [run] = sandbox.summarize_runs(recording_path)
    assert run["verdict"] in output
    assert (
        f"peak {formatting.format_bytes(run['memory_peak_bytes'])} of "
        f"{formatting.format_bytes(run['memory_limit_bytes'])}" in output
    )
    assert "validate/top1=72" in output
    assert "STALE" not in output
    assert "\x1b" not in output


def test_finding_from_rotated_file_is_shown(sandbox):
    sandbox.start_daemon("--interval", 0, "--rotate-size", "200kB")
    client = sandbox.connect_client()
    client.send_and_confirm("log", run="r", epoch=0, metrics={"loss": "NaN"})
    for _ in range(700):
        client.send("mark")
    client.send_and_confirm("mark")
    assert list(sandbox.directory.glob("*.part*"))
    assert "loss became NaN" in sandbox.run_sysmon("top").stdout


def test_output_is_cropped_to_narrow_ascii_terminal(sandbox, recording_template):
    path = generate_recording(sandbox.directory / "long.json", recording_template, 2000)
    output = sandbox.run_sysmon("top", path, env={"PYTHONIOENCODING": "ascii", "COLUMNS": "40"}).stdout
    assert "long  step" in output
    assert max(map(len, output.splitlines())) == 40


def test_top_escapes_hostile_names(sandbox, hostile_recording):
    path, hostile_text = hostile_recording
    terminal = Terminal(sandbox, *SYSMON, "top", path, columns=200)
    terminal.wait_for_text(formatting.escape_unprintable(hostile_text) + ": Finished")


def test_new_phase_does_not_show_rate_of_previous_phase(sandbox):
    simulation = SimulatedRun()
    for phase, samples in (("train", 8), ("validate", 100)):
        with simulation.open_span("phase", phase):
            simulation.run_steps(8, 0.25, samples=samples)
    simulation.emit("phase_start", phase="test")
    assert "samples/s" not in sandbox.run_sysmon("top", write_simulated_run(sandbox, simulation)).stdout
    simulation.emit("phase_end", phase="test")
    simulation.emit("epoch_start", epoch=1)
    simulation.emit("phase_start", phase="train")
    output = sandbox.run_sysmon("top", write_simulated_run(sandbox, simulation)).stdout
    assert "  32 samples/s" in "  " + output.replace("\n", "  ")


def test_last_record_without_newline_is_shown(sandbox):
    simulation = SimulatedRun().run_epochs([0])
    simulation.emit("run_end")
    path = write_simulated_run(sandbox, simulation)
    path.write_bytes(path.read_bytes().rstrip())
    assert "story: Finished" in sandbox.run_sysmon("top", path).stdout


def test_unrecognized_file_exits_with_error_message(sandbox):
    sandbox.recording_path.write_text("loss 0.5\n")
    terminal = Terminal(sandbox, *SYSMON, "top")
    assert terminal.wait_for_exit() == 1
    terminal.wait_for_text("is not a sysmon recording")
