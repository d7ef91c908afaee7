"""The Prometheus exporter, and the configuration, alerts and dashboard that ship with it."""

import json
import re
import socket
import urllib.parse
import urllib.request
from contextlib import ExitStack, suppress
from functools import partial

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.sandbox import ROOT, wait_until

CONFIG_DIRECTORY = ROOT / "service/prometheus"
TRAINER_SCRIPT = """
    rank = int(not os.fork())
    os.environ |= {"RANK": str(rank), "WORLD_SIZE": "2", "MASTER_PORT": "1"}
    with sysmon.Run('a "b"\\n', epochs=9) as run, run.epoch(3), run.phase("train"):
        for step in run.batches(range(100_000)):
            run.step({"loss": float("nan"), "lr": 0.5}, samples=4)
            time.sleep(0.02)
            if step == 3 and not rank:
                print("up")
"""


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def fetch_url(port, path="/metrics"):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    return opener.open(f"http://127.0.0.1:{port}{path}", timeout=60).read().decode()


def scrape_metrics(port):
    samples_by_name = {}
    for family in text_string_to_metric_families(fetch_url(port)):
        for sample in family.samples:
            samples_by_name.setdefault(sample.name.removeprefix("sysmon_"), []).append(sample)
    return samples_by_name


def get_listening_addresses(process):
    return [
        tuple(connection.laddr)
        for connection in psutil.Process(process.pid).net_connections()
        if connection.status == "LISTEN"
    ]


def test_exporter_is_off_by_default_and_binds_loopback_without_host(sandbox):
    for host, host_prefix in ((None, None), ("127.0.0.1", ""), ("127.0.0.2", "127.0.0.2:")):
        port = find_free_port()
        options = ["--prometheus", f"{host_prefix}{port}"] if host else []
        daemon = sandbox.start_daemon(*options)
        assert sandbox.run_sysmon("run", "-o", "off.json", "--prometheus", "off", "--", "true").stderr == ""
        assert get_listening_addresses(daemon) == ([(host, port)] if host else [])
        sandbox.stop_daemon(daemon)


def test_scrape_returns_latest_record_in_base_units_without_sampling(sandbox, mock_gpus):
    port = find_free_port()
    sandbox.start_daemon("--interval", 0, "--prometheus", port)
    sandbox.wait_for_record("hardware")
    trainer = sandbox.start_trainer(
        "run = sysmon.Run('r'); run.step(); print(run.emit('mark', epoch=2, wait=True)); input()"
    )
    snapshots = sandbox.read_records("snapshot")
    samples_by_name = scrape_metrics(port)
    last_snapshot = snapshots[-1]
    memory_sample = samples_by_name["job_memory_bytes"][0]
    assert memory_sample.labels == {"run": "r", "run_id": last_snapshot["run_id"]}
    assert memory_sample.value == last_snapshot["job"]["memory_bytes"]
    assert samples_by_name["run_epoch"][0].value == 2
    assert samples_by_name["rank_steps_total"][0].labels["rank"] == "0"
    assert samples_by_name["host_cpu_busy_seconds_total"][0].value == last_snapshot["cpu"]["busy_seconds"]
    assert [(sample.labels["gpu"], sample.value) for sample in samples_by_name["gpu_utilization_ratio"]] == [
        ("0", 0.9),
        ("1", pytest.approx(0.91)),
    ]
    assert samples_by_name["gpu_sm_clock_hertz"][0].value == last_snapshot["gpus"][0]["sm_clock_mhz"] * 1e6
    assert sandbox.read_records("snapshot") == snapshots
    trainer.kill()
    wait_until(lambda: "run_epoch" not in scrape_metrics(port))
    all_samples = [sample for samples in scrape_metrics(port).values() for sample in samples]
    assert not [sample for sample in all_samples if "run" in sample.labels]
    ended_run_samples = scrape_metrics(port)["runs_ended_total"]
    assert {sample.labels["status"] for sample in ended_run_samples if sample.value} == {"killed"}


def test_hung_scrapers_do_not_block_daemon(sandbox):
    port = find_free_port()
    sandbox.start_daemon("--interval", 0.05, "--prometheus", port)
    with ExitStack() as stack:
        for request in (b"", b"GET /met", b"GET /metrics HTTP/1.1\r\n\r\n", b"\xff" * 99 + b"\r\n") * 5:
            stack.enter_context(socket.create_connection(("127.0.0.1", port))).sendall(request)
        sandbox.connect_client().send_and_confirm("mark")
        sandbox.wait_for_interval_snapshot()
        assert scrape_metrics(port)["write_failing"][0].value == 0
    assert "Traceback" not in sandbox.daemon_log


def test_port_in_use_fails_serve_but_not_run(sandbox):
    with socket.create_server(("127.0.0.1", 0)) as server:
        option = ("--prometheus", server.getsockname()[1])
        assert "Address already in use" in sandbox.run_sysmon("serve", *option, status=1).stderr
        assert "Cannot serve Prometheus" in sandbox.run_sysmon("run", *option, "--", "true").stderr
    assert sandbox.summarize_runs()[0]["status"] == "finished"
    assert (
        "expected PORT or HOST:PORT" in sandbox.run_sysmon("serve", "--prometheus", "99999", status=1).stderr
    )


def test_real_prometheus_validates_metrics_fires_alerts_and_answers_dashboard_queries(sandbox, mock_gpus):
    port = find_free_port()
    sandbox.start_daemon("--interval", 0.1, "--prometheus", port)
    sandbox.start_trainer(TRAINER_SCRIPT)
    sandbox.run("promtool", "check", "config", CONFIG_DIRECTORY / "prometheus.yml")
    config = (
        (CONFIG_DIRECTORY / "prometheus.yml").read_text().replace("15s", "250ms").replace("9464", str(port))
    )
    (sandbox.directory / "prometheus.yml").write_text(
        config.replace("alerts.yml", str(CONFIG_DIRECTORY / "alerts.yml"))
    )
    with open(sandbox.directory / "prometheus.log", "w") as log:
        web_port = find_free_port()
        address_option = f"--web.listen-address=127.0.0.1:{web_port}"
        sandbox.spawn(
            "prometheus",
            "--config.file=prometheus.yml",
            "--storage.tsdb.path=data",
            address_option,
            stderr=log,
        )

    def run_query(expression):
        with suppress(OSError):
            response = fetch_url(web_port, "/api/v1/query?" + urllib.parse.urlencode({"query": expression}))
            return json.loads(response)["data"]["result"]

    dashboard = json.loads((CONFIG_DIRECTORY / "dashboard.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    queries += re.findall(r"label_values\((\w+)", json.dumps(dashboard))
    for expression in queries:
        expanded_query = expression.replace("$run", "(?s).*").replace("$__rate_interval", "5s")
        wait_until(partial(run_query, expanded_query))
    sandbox.run("promtool", "check", "metrics", input=fetch_url(port))
    sandbox.connect_client().send_and_confirm("run_start", run="other")
    sandbox.connect_client().send_and_confirm("run_end", run="other", error="KeyError")
    expected_alerts = {"TrainingFinding", "TrainingDied"}
    wait_until(lambda: {alert["metric"]["alertname"] for alert in run_query("ALERTS")} == expected_alerts)
