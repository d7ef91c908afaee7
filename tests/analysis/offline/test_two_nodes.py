"""A real `torchrun` job on two nodes that share a directory."""

import json
import sys

import pandas
import pytest

from tests.support.nodes import create_two_nodes
from tests.support.sandbox import SYSMON, get_step_table
from tests.support.training_scripts import PYTORCH_PRELUDE, build_script

pytestmark = pytest.mark.root

TRAINER_SCRIPT = """
    torch.distributed.init_process_group("gloo")
    fault, rank = sys.argv[1], torch.distributed.get_rank()
    model = nn.parallel.DistributedDataParallel(nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    loader = data(100)
    model.module.register_forward_hook(lambda *_: time.sleep(0.06 if (fault, rank) == ("slow", 1) else 0.005))
    for epoch in range(4):
        for index, (inputs, targets) in enumerate(loader):
            if (fault, rank, epoch, index) == ("kill", 1, 2, 9):
                os.kill(os.getpid(), 9)
            optimizer.zero_grad()
            nn.functional.mse_loss(model(inputs), targets).backward()
            optimizer.step()
"""


def run_two_node_training(sandbox, fault):
    (sandbox.directory / "train.py").write_text(build_script(PYTORCH_PRELUDE, TRAINER_SCRIPT))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=10.0.0.1"]
    wrappers = []
    for node_rank, node_prefix in enumerate(create_two_nodes(sandbox)):
        command = [*torchrun, f"--node-rank={node_rank}", "train.py", fault]
        wrappers.append(
            sandbox.spawn(*node_prefix, *SYSMON, "run", "--", *command, env={"GLOO_SOCKET_IFNAME": "wire"})
        )
    for process in wrappers:
        stderr = process.communicate(timeout=150)[1]
        assert process.returncode == (fault == "kill"), stderr
    file_names = sorted(path.name for path in sandbox.directory.glob("*.json"))
    assert file_names == ["sysmon.node0.json", "sysmon.node1.json"]
    [run] = sandbox.summarize_runs()
    return run


def test_slow_node_is_straggler_of_merged_run_in_every_view(sandbox):
    run = run_two_node_training(sandbox, "slow")
    assert run["status"] == "finished"
    assert run["samples"] == 800
    assert get_step_table(run) == [(epoch, "train", 25) for epoch in range(4)]
    assert [(rank["rank"], rank["host"], rank["steps"]) for rank in run["ranks"]] == [
        (0, "node0", 100),
        (1, "node1", 100),
    ]
    [straggler] = (finding for finding in run["findings"] if finding["kind"] == "straggler")
    assert straggler["evidence"]["rank"] == 1
    assert straggler["evidence"]["host"] == "node1"
    node_runs = [sandbox.summarize_runs(path)[0] for path in sandbox.directory.glob("*.json")]
    assert run["cpu_seconds"] == pytest.approx(
        sum(node_run["cpu_seconds"] for node_run in node_runs), abs=0.01
    )
    assert run["notes"] == []
    assert [node_run["notes"][0][:13] for node_run in node_runs] == ["Missing: rank"] * 2

    assert "Rank 1, on node1, makes the others wait" in sandbox.run_sysmon("report", "-o", "-").stdout
    comparison = json.loads(sandbox.run_sysmon("compare", "--json", ".", "sysmon.node0.json").stdout)
    assert comparison["figures"]["samples_per_second"]["change_percent"] == pytest.approx(-50, abs=3)
    sandbox.run_sysmon("export", "-f", "logdir", "-o", "out")
    assert pandas.read_csv(sandbox.directory / "out/loss.csv").groupby("host").samples.sum().tolist() == [
        400,
        400,
    ]
    events = json.loads(sandbox.run_sysmon("export", "-f", "trace").stdout)["traceEvents"]
    assert len({event["pid"] for event in events if event["name"] == "train"}) == 2


def test_verdict_reports_killed_rank_and_not_its_peer(sandbox):
    run = run_two_node_training(sandbox, "kill")
    assert run["status"] == "killed"
    assert run["last"]["epoch"] == 2
    assert run["end"]["rank"] == 1
    assert "Rank 1, on node1, was the first to exit." in run["verdict"]
    assert (
        "the connection to another rank was lost" in sandbox.summarize_runs("sysmon.node0.json")[0]["verdict"]
    )
