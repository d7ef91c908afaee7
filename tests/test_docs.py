"""Runs the examples in the README and the manual, and checks their links and quoted messages."""

import ast
import re
import shutil
import sys

import pytest

from sysmon.daemon.settings import load_settings
from tests.support.sandbox import ROOT
from tests.support.training_scripts import LIGHTNING_PRELUDE, PLAIN_LOOP_PRELUDE

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# Commands that install software, or need a service manager or a cluster, have separate tests.
SKIPPED_COMMAND_PATTERN = re.compile(
    r"(pip|pipx|uv|make|sudo|systemctl|loginctl|srun|torchrun|fish|service) |hostname|/var/log"
)
SHELL_PRELUDE = """
    set -o pipefail
    sysmon() {
        case $1 in
            tail) command sysmon "$@" --no-follow ;;
            start) command sysmon stop >/dev/null; command sysmon "$@" ;;
            *) command sysmon "$@" ;;
        esac
    }
    trap 'command sysmon stop' EXIT
    sysmon start >/dev/null
"""
TRAINING_SCRIPT = """
import sysmon
with sysmon.Run("resnet50") as run:
    for epoch in range(6):
        with run.epoch(epoch), run.phase("train"):
            run.step({"loss": 1.0}, samples=1), run.log({"top1": 70})
"""
PYTHON_PRELUDE = """
import pandas, sysmon
loader, train_step, evaluate = [([1], [1])], lambda x, y: 0.5, lambda: 70
"""


def get_code_blocks(language):
    return [
        pytest.param(code, id=f"{page.name}-{index}")
        for page in PAGES
        for index, code in enumerate(re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL))
        if language != "sh" or filter_runnable_commands(code)
    ]


def filter_runnable_commands(code):
    return "".join(
        line for line in code.splitlines(keepends=True) if not SKIPPED_COMMAND_PATTERN.search(line)
    )


def get_quoted_messages():
    """Return the code spans in the first column of Troubleshooting's message tables."""
    page_text = (ROOT / "docs/troubleshooting.md").read_text()
    tables = re.findall(r"^\| Message \|.*?\n\n", page_text, re.DOTALL | re.MULTILINE)
    return re.findall(r"^\| `([^`]+)` \|", "".join(tables), re.MULTILINE)


def get_source_strings():
    """Return the string literals of the package, with `...` in place of each f-string field."""
    strings = []
    for path in ROOT.glob("sysmon/**/*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                strings.append(node.value)
            elif isinstance(node, ast.JoinedStr):
                parts = [part.value if isinstance(part, ast.Constant) else "..." for part in node.values]
                strings.append("".join(parts))
    return strings


@pytest.fixture
def project(sandbox):
    for directory in ("tools", "out", "run"):
        (sandbox.directory / directory).mkdir()
    for name in ("train.py", "tools/run_net.py"):
        (sandbox.directory / name).write_text(TRAINING_SCRIPT)
    (sandbox.directory / "launch.sh").write_text("python train.py")
    (sandbox.directory / "launch.sh").chmod(0o755)
    (sandbox.directory / "out/stdout.log").write_text(
        'json_stats: {"_type": "train_iter", "iter": "1/2", "dt": 1}\n'
    )
    sandbox.run_sysmon("run", "--", sys.executable, "train.py")
    shutil.copytree(ROOT / "docs/examples", sandbox.directory / "docs/examples")
    for name in ("main.json", "branch.json", "before.json", "run/node0.json"):
        shutil.copy(sandbox.recording_path, sandbox.directory / name)
    return sandbox


@pytest.mark.parametrize("code", get_code_blocks("sh"))
def test_shell_example_runs_without_traceback(project, code):
    assert (
        "Traceback"
        not in project.run_shell(
            SHELL_PRELUDE + filter_runnable_commands(code).replace("[FILE]", "sysmon.json")
        ).stderr
    )


@pytest.mark.parametrize("code", get_code_blocks("python"))
def test_python_example_runs_without_warning(project, code):
    framework_prelude = ""
    if "Trainer(" in code:
        framework_prelude = f"{LIGHTNING_PRELUDE}\nTrainer = pl.Trainer\n"
    elif "Listener" in code:
        framework_prelude = f"{PLAIN_LOOP_PRELUDE}\nbatch = next(iter(train))\ntrain = lambda: step(batch)\n"
    project.start_daemon()
    assert "sysmon:" not in project.run_python(PYTHON_PRELUDE + framework_prelude + code).stderr


@pytest.mark.parametrize("code", get_code_blocks("toml"))
def test_config_example_loads_without_warning(tmp_path, code):
    (tmp_path / "c.toml").write_text(code)
    assert load_settings({"config": "c.toml"}, {}, str(tmp_path)).get_warnings() == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_and_anchors_exist(page):
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
            assert anchor in anchors


def test_index_links_to_every_page():
    linked_names = set(re.findall(r"\]\((\w+\.md)\)", (ROOT / "docs/README.md").read_text()))
    assert linked_names == {path.name for path in ROOT.glob("docs/*.md")} - {"README.md"}


def test_troubleshooting_messages_exist_in_source():
    messages = get_quoted_messages()
    assert messages
    source_text = "\n".join(get_source_strings())
    patterns = {
        message: ".*".join(re.escape(fragment) for fragment in message.split("...") if fragment)
        for message in messages
    }
    assert [message for message in messages if not re.search(patterns[message], source_text)] == []


def test_readme_example_is_diagnosed_as_input_bound(sandbox):
    sandbox.run_sysmon("run", "--", sys.executable, ROOT / "docs/examples/slow_loader.py")
    [run] = sandbox.summarize_runs()
    [finding] = [finding for finding in run["findings"] if finding["kind"] == "input_bound"]
    assert f"\n  {finding['advice']}\n" in (ROOT / "README.md").read_text()
