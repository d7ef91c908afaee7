"""`step`, `batches`, `log` and `save_arrays`, from the trainer to the summary."""

import h5py
import numpy as np
import pytest
from pytest import approx


@pytest.fixture(autouse=True)
def daemon(sandbox):
    sandbox.start_daemon("--interval", 0.05)


def get_only_phase(sandbox):
    [phase] = sandbox.summarize_runs()[0]["phases"]
    return phase


def test_step_counts_are_exact_and_means_are_weighted_by_samples(sandbox):
    sandbox.run_python("""
        with sysmon.Run("r") as run:
            for step in range(200_000):
                run.step({"loss": float(step % 2)}, samples=1 + 2 * (step % 2))
    """)
    phase = get_only_phase(sandbox)
    assert (phase["steps"], phase["samples"], phase["metrics"]) == (200_000, 400_000, {"loss": 0.75})


def test_step_accepts_numeric_types_and_warns_once_for_invalid_value(sandbox):
    result = sandbox.run_python("""
        import numpy, torch, weakref
        with sysmon.Run("r") as run:
            for step in range(3):
                hidden = torch.ones(1, requires_grad=True) * 2
                reference = weakref.ref(hidden)
                loss = (hidden * hidden).sum()
                run.step({"loss": loss, "np": numpy.float32(0.5), "i": {"n": 3}, "lr": [1e-12, 2], "bad": ""})
                del hidden, loss
                assert reference() is None
            run.step({"late": float("nan"), "far": float("-inf")})
    """)
    expected = {"loss": 4, "np": 0.5, "i/n": 3, "lr/0": approx(1e-12, rel=1e-9, abs=0), "lr/1": 2}
    assert get_only_phase(sandbox)["metrics"] == expected | {"late": "NaN", "far": "-Infinity"}
    assert result.stderr.count("\n") == result.stderr.count("'bad'") == 1


def test_run_batches_times_waits_and_proxies_loader_attributes(sandbox):
    sandbox.run_python("""
        class Loader:
            dataset = "kept"
            def __len__(self): return 4
            def __iter__(self):
                time.sleep(0.2)
                return (time.sleep(0.05) for _ in range(4))
        with sysmon.Run("r") as run, run.phase("train"):
            batches = run.batches(Loader())
            assert (len(batches), batches.dataset) == (4, "kept")
            for batch in batches:
                time.sleep(0.05)
                run.step()
    """)
    phase = get_only_phase(sandbox)
    assert 0.4 <= phase["data_wait_seconds"] <= phase["duration_seconds"] - 0.199
    assert phase["events"]["first_batch"]["seconds"] >= 0.25
    assert phase["step_worst_seconds"] >= 0.3 > phase["step_median_seconds"] >= 0.097
    progress = sandbox.wait_for_record(trigger="phase_end")["progress"]
    assert (progress["batch"], progress["batches"]) == (4, 4)


def test_step_after_slow_data_wait_is_sent_immediately(sandbox):
    sandbox.start_trainer("""
        run = sysmon.Run("r")
        for batch in run.batches(time.sleep(0.7) for _ in range(9)):
            run.step()
            print("stepped")
            signal.pause()
    """)
    assert sandbox.wait_for_record(step=1)


def test_log_preserves_row_order_and_position(sandbox):
    sandbox.run_python("""
        with sysmon.Run("r") as run, run.epoch(2), run.phase("validate"):
            for row in range(3000):
                run.step()
                run.log({"top1": row}, group="acc")
    """)
    rows = [
        (record["group"], record["epoch"], record["phase"], record["step"], record["metrics"])
        for record in sandbox.read_records("metrics")
    ]
    assert rows == [("acc", 2, "validate", row + 1, {"top1": row}) for row in range(3000)]


def test_device_value_is_read_only_when_ready_or_at_phase_end(sandbox):
    sandbox.run_python("""
        class DeviceScalar:
            shape = ()
            is_read_allowed = False
            def is_ready(self): return False
            def item(self):
                assert DeviceScalar.is_read_allowed
                return 5.0
        with sysmon.Run("r") as run, run.phase("train"):
            run.step({"loss": DeviceScalar()})
            run.log({"top1": DeviceScalar()})
            run.log({"top1": 6})
            run.step()
            run.emit("mark", wait=True)
            DeviceScalar.is_read_allowed = True
    """)
    rows = [(record["step"], record["metrics"]["top1"]) for record in sandbox.read_records("metrics")]
    assert rows == [(1, 5), (1, 6)]
    assert get_only_phase(sandbox)["metrics"] == {"top1": 5.5, "loss": 5}


SAVE_ARRAYS_SCRIPT = """
    import numpy, torch
    with sysmon.Run("r") as run:
        for epoch in {epochs}:
            with run.epoch(epoch):
                weights = torch.full((2,), {value}, dtype=torch.bfloat16, requires_grad=True)
                assert run.save_arrays({{"fc/w": weights, "/../b": numpy.arange(3)}})
"""


def test_save_arrays_writes_group_per_epoch_and_keeps_arrays_on_resume(sandbox):
    sandbox.run_python(SAVE_ARRAYS_SCRIPT.format(epochs=[0, 1], value=1.0))
    sandbox.run_python(SAVE_ARRAYS_SCRIPT.format(epochs=[1, 2], value=2.0))
    with h5py.File(sandbox.directory / "ws.h5") as file:
        names = ("epoch_0/fc/w", "epoch_1/fc/w.1", "epoch_1/fc/w", "epoch_2/fc/w")
        assert [file[name][0] for name in names] == [1, 1, 2, 2]
        assert np.array_equal(file["epoch_0/b"], [0, 1, 2])
    arrays_field = sandbox.wait_for_record(trigger="save_arrays")["arrays"]
    assert arrays_field == {
        "file": str(sandbox.directory / "ws.h5"),
        "group": "epoch_0",
        "names": ["fc/w", "b"],
    }


def test_save_arrays_supports_concurrent_ranks(sandbox):
    code = sandbox.write_script("""
        with sysmon.Run("r") as run:
            assert all(run.save_arrays({f"w{index}": [index]}) for index in range(20))
    """)
    ranks = [sandbox.spawn(*code, env={"RANK": str(rank), "WORLD_SIZE": "2"}) for rank in range(2)]
    assert [(rank.communicate()[1], rank.returncode) for rank in ranks] == [("", 0)] * 2
    with h5py.File(sandbox.directory / "ws.h5") as file:
        assert (file["no_epoch/w19"][0], file["no_epoch/rank_1/w19"][0]) == (19, 19)


@pytest.mark.parametrize(
    ("fault_code", "cause"),
    [
        ("sys.modules['h5py'] = None", "pip install h5py"),
        ("open('ws.h5', 'w').write('mine')", "signature"),
    ],
)
def test_save_arrays_failure_causes_one_warning(sandbox, fault_code, cause):
    result = sandbox.run_python(f"""
        {fault_code}
        run = sysmon.Run()
        print(run.save_arrays({{"w": [1]}}), run.save_arrays({{"w": [1]}}))
    """)
    assert (result.stdout, result.stderr.count(cause)) == ("False False\n", 1)


def test_emit_accepts_numpy_seconds_and_rejects_infinity(sandbox):
    result = sandbox.run_python("""
        import numpy
        with sysmon.Run("r") as run, run.phase("train"):
            run.emit("forward_pass", seconds=numpy.float64(0.25))
            run.emit("backward_pass", seconds=float("inf"))
    """)
    events = get_only_phase(sandbox)["events"]
    assert (events["forward_pass"]["seconds"], events["backward_pass"]["count"]) == (0.25, 1)
    assert result.stderr == "sysmon: `seconds` is not recorded: expected a number from 0 to 2^53, got inf.\n"


LONG_NAME = "x" * 256


@pytest.mark.parametrize(
    ("first", "second", "name", "renamed"),
    [
        ({"a": {"b": 1.0}}, {"a/b": 3.0}, "a/b", "a/b#2"),
        ({"a/b": 1.0}, {"a": {"b": 3.0}}, "a/b", "a/b#2"),
        ({"lr": [1.0]}, {"lr/0": 3.0}, "lr/0", "lr/0#2"),
        ({"7": 1.0}, {7: 3.0}, "7", "7#2"),
        ({"unnamed": 1.0}, {"": 3.0}, "unnamed", "unnamed#2"),
        ({"\ud800": 1.0}, {"\ud801": 3.0}, "?", "?#2"),
        ({LONG_NAME + "a": 1.0}, {LONG_NAME: 3.0}, LONG_NAME, LONG_NAME[:-2] + "#2"),
    ],
    ids=["nested", "flat", "list", "integer", "empty", "surrogate", "truncated"],
)
def test_colliding_metric_keys_get_distinct_names(sandbox, first, second, name, renamed):
    result = sandbox.run_python(f"""
        with sysmon.Run("r") as run:
            run.emit("ready", wait=True)
            with run.phase("steps"):
                for metrics in [{first!a}, {second!a}] * 2:
                    run.step(metrics)
                    run.emit("flush")
            with run.phase("row"):
                run.log({first | second!a})
    """)
    assert [phase["metrics"] for phase in sandbox.summarize_runs()[0]["phases"]] == [
        {name: 1, renamed: 3}
    ] * 2
    assert result.stderr.count("\n") == result.stderr.count(f"recorded as {renamed!r}") == 1


def test_row_name_colliding_with_qualified_name_gets_suffix(sandbox):
    sandbox.run_python("""
        with sysmon.Run("r") as run, run.phase("validate"):
            run.log({"top1": 1}, group="a")
            run.log({"top1": 2}, group="b")
            run.log({"b/top1": 3})
            run.log({"top1": 4})
    """)
    assert get_only_phase(sandbox)["metrics"] == {"top1": 1, "b/top1": 2, "b/top1#2": 3, "top1#2": 4}


def test_emit_accepts_device_metrics(sandbox):
    result = sandbox.run_python("""
        class DeviceScalar:
            shape = ()
            def is_ready(self): return False
            def item(self): return 5.0
        with sysmon.Run("r") as run:
            run.emit("phase_start", phase="train", metrics={"start": DeviceScalar()})
            run.emit("custom", metrics={"custom": DeviceScalar(), "plain": 1})
            run.emit("phase_end", metrics={"end": DeviceScalar()})
    """)
    assert result.stderr == ""
    assert get_only_phase(sandbox)["metrics"] == {"start": 5, "custom": 5, "plain": 1, "end": 5}


def test_emitted_event_values_appear_in_summary(sandbox):
    sandbox.run_python("""
        run = sysmon.Run("r")
        run.emit("run_start", metrics={"parameters": 7})
        with run.phase("train"):
            run.emit("step", seconds=5, samples=2, metrics={"loss": 1.5})
            run.emit("step", seconds=3, samples=2)
            run.emit("forward_pass", metrics={"logit": 0.25})
            run.emit("upload", seconds=2, metrics={"megabytes": 9})
        run.emit("run_end", metrics={"best": 0.5})
    """)
    [run] = sandbox.summarize_runs()
    [phase] = run["phases"]
    assert (phase["events"]["step"], phase["samples"]) == ({"count": 2, "seconds": 8}, 4)
    assert (phase["step_worst_seconds"], phase["events"]["upload"]["seconds"]) == (5, 2)
    assert phase["metrics"] == {"loss": 1.5, "logit": 0.25, "megabytes": 9}
    assert run["metrics"] == {"parameters": 7, "best": 0.5}
