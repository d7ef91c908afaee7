import pandas

import sysmon
from tests.support.recordings import write_recording
from tests.support.sandbox import SYSMON, get_step_table

TRAINING_SCRIPT = """
    with sysmon.Run("net", epochs=2) as run:
        for epoch in range(2):
            with run.epoch(epoch):
                with run.phase("train"):
                    for batch in run.batches(range(5)):
                        run.step({"loss": 0.5, "lr": 0.125}, samples=2)
                with run.phase("validate"):
                    run.log({"top1": 70 + epoch}, group="acc")
"""
EXPECTED_TABLE = [(epoch, *phase) for epoch in range(2) for phase in (("train", 5), ("validate", 0))]


def test_run_prints_same_summary_as_summary_command(sandbox):
    result = sandbox.run(
        *SYSMON, "run", "--", *sandbox.write_script(TRAINING_SCRIPT), env={"SYSMON_QUIET": None}
    )
    assert (result.stdout, result.stderr) == ("", "\nsysmon: " + sandbox.run_sysmon("summary").stdout)
    assert all(
        substring in result.stderr for substring in ("net: ", "loss=0.5", "top1=71", "Wall time: startup")
    )
    assert get_step_table(sandbox.summarize_runs()[0]) == EXPECTED_TABLE


def test_status_is_running_while_recorded_and_unknown_after_daemon_kill(sandbox):
    daemon = sandbox.start_daemon("--interval", 0.05)
    sandbox.start_trainer(
        "run = sysmon.Run('r')\nprint(run.emit('phase_start', epoch=2, phase='train', wait=True))\ninput()"
    )
    assert sandbox.summarize_runs()[0]["status"] == "running"
    daemon.kill()
    daemon.wait()
    [run] = sandbox.summarize_runs()
    assert (run["status"], run["last"]) == ("unknown", {"epoch": 2, "phase": "train", "step": None})


def test_truncated_recording_is_summarized_up_to_damage(sandbox):
    sandbox.run(*SYSMON, "run", "--", *sandbox.write_script(TRAINING_SCRIPT))
    text = sandbox.recording_path.read_text()
    sandbox.recording_path.write_text(text[: text.rindex('"trigger": "epoch_start"') + 40])
    assert "corrupt data" in sandbox.run_sysmon("summary").stderr
    assert get_step_table(sandbox.summarize_runs()[0]) == EXPECTED_TABLE[:2]


def test_relaunch_with_same_name_is_separate_run(sandbox):
    sandbox.start_daemon()
    for _ in range(2):
        sandbox.run_python(TRAINING_SCRIPT, env={"RANK": "0", "WORLD_SIZE": "2", "MASTER_PORT": "29500"})
    assert list(map(get_step_table, sandbox.summarize_runs())) == [EXPECTED_TABLE, EXPECTED_TABLE]


def test_run_continues_across_daemon_restart(sandbox):
    daemon = sandbox.start_daemon()
    trainer = sandbox.start_trainer("""
        with sysmon.Run("r") as run, run.epoch(0), run.phase("train"):
            run.step()
            print(run.emit("mark", wait=True))
            input()
            run.step()
    """)
    sandbox.stop_daemon(daemon)
    sandbox.start_daemon()
    trainer.communicate("\n")
    assert [(run["status"], get_step_table(run)) for run in sandbox.summarize_runs()] == [
        ("finished", [(0, "train", 2)])
    ]


def test_epoch_table_does_not_depend_on_boundary_snapshots(sandbox):
    sandbox.run(*SYSMON, "run", "--on", "none", "--", *sandbox.write_script(TRAINING_SCRIPT))
    assert get_step_table(sandbox.summarize_runs()[0]) == EXPECTED_TABLE


def test_summary_escapes_control_characters_in_names(sandbox):
    sandbox.start_daemon()
    sandbox.connect_client().send_and_confirm("step", run="a\x1b[2J", phase="b\n", metrics={"c\x07": 1})
    sandbox.connect_client().send_and_confirm("run_end", run="a\x1b[2J")
    assert sandbox.run_sysmon("summary").stdout.replace("\n", "").isprintable()


def test_tail_shows_progress_and_only_selected_metrics(sandbox):
    sandbox.run(*SYSMON, "run", "--", *sandbox.write_script(TRAINING_SCRIPT))
    stdout = sandbox.run_sysmon("tail", "--all", "--no-follow", "--metric", "l*s", "-m", "top").stdout
    assert "5/5" in stdout
    assert "loss=0.5" in stdout
    assert "acc:  top1=70" in stdout
    assert "lr=" not in stdout


def test_find_matches_recordings_by_name_recursively(sandbox):
    for name in ("a/lr1.json", "a/b/lr2.jsonl", "other.json"):
        write_recording(sandbox.directory / name, range(300), rotation_bytes=10_000)
    (sandbox.directory / "a/lr3.json").write_text('{"lr": 3}')
    assert sysmon.find(sandbox.directory, "lr") == [
        sandbox.directory / "a/b/lr2.jsonl",
        sandbox.directory / "a/lr1.json",
    ]
    assert (
        "No recording found in the directory runtime"
        in sandbox.run_sysmon("summary", "runtime", status=1).stderr
    )


def test_columns_are_sorted_by_epoch_and_step_with_aligned_rows(sandbox):
    sandbox.start_daemon()
    client = sandbox.connect_client()
    client.send_and_confirm("log", epoch=1, step=10, metrics={"loss": 3, "late": "NaN"})
    client.send_and_confirm("log", epoch=0, step=9, metrics={"loss": 2})
    client.send_and_confirm("log", epoch=0, step=1, metrics={"loss": 1, "top1": 5})
    client.send_and_confirm("step", metrics={"lr": 4})
    client.send_and_confirm("run_end")
    tables = sysmon.columns(sandbox.recording_path, skip=["hardware", "snapshot", "finding"])
    assert set(tables) == {"header", "event", "metrics", "activity", "summary"}
    frame = pandas.DataFrame(tables["metrics"])
    assert frame[["epoch", "step", "metrics.loss"]].values.tolist() == [[0, 1, 1], [0, 9, 2], [1, 10, 3]]
    assert (tables["metrics"]["metrics.top1"], frame["metrics.late"].dtype) == ([5, None, None], float)
    assert tables["activity"]["metrics.lr"] == [4]
    assert "header" not in {record["type"] for record in sysmon.read(sandbox.recording_path, skip="header")}
