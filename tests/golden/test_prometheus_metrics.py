import json
import socket
import urllib.request

from prometheus_client.parser import text_string_to_metric_families

from sysmon.views.prometheus import PrometheusExporter
from tests.golden.golden_files import INPUT_DIRECTORY, assert_matches_golden, read_golden_values


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def scrape_metrics(port):
    """Return the type and the label names of each of sysmon's own metrics."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://127.0.0.1:{port}/metrics", timeout=60) as response:
        exposition = response.read().decode()
    return {
        sample.name: {"type": family.type, "labels": sorted(sample.labels)}
        for family in text_string_to_metric_families(exposition)
        for sample in family.samples
        if sample.name.startswith("sysmon_")
    }


def test_metric_names_types_and_labels():
    """A null field has no series, so only fixed records give the same metrics on every host."""
    port = find_free_port()
    exporter = PrometheusExporter("127.0.0.1", port)
    for record in json.loads((INPUT_DIRECTORY / "all_metrics.json").read_text()):
        exporter.process_record(record)
    assert_matches_golden("prometheus", scrape_metrics(port))


def test_daemon_exports_only_pinned_metrics(sandbox, mock_gpus):
    port = find_free_port()
    sandbox.start_daemon("--prometheus", port, "--interval", 0.1)
    sandbox.start_trainer("""
        with sysmon.Run("job", epochs=2) as run, run.epoch(0), run.phase("train"):
            run.step({"loss": 1.0}, samples=4)
            run.emit("ready", wait=True)
            print("ready")
            sys.stdin.read()
    """)
    sandbox.wait_for_interval_snapshot(run="job")
    actual = {f"$.{name}": metric for name, metric in scrape_metrics(port).items()}
    assert "$.sysmon_job_cpu_seconds_total" in actual
    expected = read_golden_values("prometheus")
    assert actual == {path: expected.get(path) for path in actual}
