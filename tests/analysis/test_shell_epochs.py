"""Epochs that are signaled from a shell, with no process to measure."""

import os

from tests.support.simulated_run import GIB, SimulatedRun, create_gpu_metrics

EPOCHS_SHELL_SCRIPT = """
    for epoch in 0 1; do
        sysmon emit epoch_start --epoch $epoch --wait
        sleep 0.1
        sysmon emit epoch_end --metric loss=0.5 --wait
    done
    sysmon emit run_end --wait
"""
JOB_FIELDS = ("cpu_seconds", "cpu_cores", "memory_peak_bytes", "gpu_utilization_percent", "gpu_energy_joules")


def test_summary_has_metrics_and_labeled_host_usage(sandbox, mock_gpus):
    sandbox.start_daemon("--interval", 0.1)
    sandbox.wait_for_record("hardware")
    sandbox.wait_for_interval_snapshot()
    sandbox.run_shell(EPOCHS_SHELL_SCRIPT)
    [run] = sandbox.summarize_runs()
    for epoch in run["epochs"]:
        assert epoch["metrics"] == {"loss": 0.5}
        assert epoch["host_cpu_seconds"] > 0 and epoch["host_cpu_cores"] > 0
        assert epoch["host_memory_peak_bytes"] > 0
        assert epoch["host_gpu_utilization_percent"] == 90.5
        assert epoch["host_gpu_memory_peak_bytes"] == 10 * GIB
        assert [epoch[name] for name in JOB_FIELDS] == [None] * len(JOB_FIELDS)
    lines = sandbox.run_sysmon("summary").stdout.splitlines()
    assert lines[1].startswith("host CPU time")
    header_index = next(index for index, line in enumerate(lines) if line.startswith("epoch"))
    assert all(title in lines[header_index] for title in ("host cores", "host mem", "host gpu"))
    assert [line.split()[-1] for line in lines[header_index + 1 : header_index + 3]] == ["loss=0.5"] * 2


def test_run_with_process_has_no_host_usage(sandbox):
    sandbox.start_daemon()
    sandbox.run_shell(f"sysmon emit run_start --pid {os.getpid()} --wait\n{EPOCHS_SHELL_SCRIPT}")
    [run] = sandbox.summarize_runs()
    assert run["cpu_seconds"] is not None
    assert not [name for name in (*run, *run["epochs"][0]) if name.startswith("host_")]


def test_host_usage_is_attributed_to_each_epoch():
    simulation = SimulatedRun(interval_seconds=10**6)
    simulation.job = None
    simulation.host["gpus"] = [create_gpu_metrics(in_job=None, energy_joules=0.0)]
    for epoch, (busy_seconds, used_bytes, joules) in enumerate([(40, 3 * GIB, 500), (10, 2 * GIB, 100)]):
        simulation.host["memory"] = {"used_bytes": GIB}
        with simulation.open_span("epoch", epoch):
            simulation.now += 10
            simulation.host["cpu"]["busy_seconds"] += busy_seconds
            simulation.host["memory"] = {"used_bytes": used_bytes}
            simulation.host["gpus"][0]["energy_joules"] += joules
    field_names = ("host_cpu_cores", "host_memory_peak_bytes", "host_gpu_energy_joules")
    assert [[epoch[name] for name in field_names] for epoch in simulation.summarize_run()["epochs"]] == [
        [4, 3 * GIB, 500],
        [1, 2 * GIB, 100],
    ]


def test_emit_accepts_seconds_and_rejects_repeated_metric(sandbox):
    sandbox.start_daemon()
    sandbox.run_sysmon("emit", "step", "--seconds", 5, "--wait")
    sandbox.run_sysmon("emit", "run_end", "--wait")
    assert sandbox.summarize_runs()[0]["phases"][0]["step_mean_seconds"] == 5
    result = sandbox.run_sysmon("emit", "step", "--metric", "a=1", "--metric", "a=3", status=2)
    assert "metric 'a' is given more than once" in result.stderr
