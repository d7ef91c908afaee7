import re
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.faults.fuzz_targets import SEEDS_BY_TARGET
from tests.support.sandbox import ROOT, SYSMON

VALUE_PATTERN = re.compile(rb'(?<=[:=]) ?("[^"\n]*"|-?[\d.]+|null|\[[^][{}]*\])')
EDGE_CASE_VALUES = rb"""null true -1 0 0.5 1e308 -1e308 1e-320 9007199254740992
"" "x" "NaN" "1/0" "\u0000" [] [1] ["x"] {}""".split()
RESOURCE_LIMIT_PREFIX = ["prlimit", f"--as={400 << 20}", "--cpu=20"]


@pytest.mark.parametrize("parser", SEEDS_BY_TARGET, ids=lambda parser: parser.__name__)
@given(
    changes=st.lists(
        st.tuples(st.integers(0, 10**4), st.sampled_from(EDGE_CASE_VALUES) | st.binary(max_size=4)),
        max_size=4,
    )
)
def test_parsers_accept_or_reject_mutated_seeds(tmp_path_factory, parser, changes):
    data = SEEDS_BY_TARGET[parser]
    for index, value in changes:
        spans = [match.span() for match in VALUE_PATTERN.finditer(data)]
        start, end = spans[index * 7919 % len(spans)]
        data = data[:start] + b" " + value + data[end:]
    directory = tmp_path_factory.getbasetemp() / "parsers"
    directory.mkdir(exist_ok=True)
    assert parser(data, directory) is None


@pytest.mark.timeout(900)
@pytest.mark.parametrize("parser", SEEDS_BY_TARGET, ids=lambda parser: parser.__name__)
def test_fuzzing_finds_no_crash_or_hang(sandbox, is_long_suite, parser):
    fuzzer_options = [
        "-seed=1",
        "-timeout=10",
        "-rss_limit_mb=500",
        "-max_total_time=90" if is_long_suite else "-runs=300",
    ]
    command = [sys.executable, "-m", "tests.faults.fuzz_targets", parser.__name__, *fuzzer_options]
    # A direct child inherits pytest's peak RSS, which counts against -rss_limit_mb. A shell's child does not.
    stderr = sandbox.run("sh", "-c", '"$@"; exit', "sh", *command, env={"PYTHONPATH": str(ROOT)}).stderr
    print(*re.findall(r"^#\d+\s+DONE.*", stderr, re.MULTILINE))
    assert re.search(r"Done \d+ runs", stderr)


@pytest.mark.parametrize(
    ("command", "file_prefix", "expected_message"),
    [
        (["summary"], b"", "not a sysmon recording"),
        (["summary"], b'{"type": "header", "a": ' + b"[" * 100_000, "not a sysmon recording"),
        (["serve", "--config"], b"a = ", "over 1 MiB"),
        (["serve", "-o"], b"x", "was not modified"),
    ],
    ids=["zeros", "nesting", "config", "output"],
)
def test_huge_invalid_file_is_rejected_within_memory_and_cpu_limits(
    sandbox, command, file_prefix, expected_message
):
    with open(sandbox.directory / "huge", "wb") as file:
        file.write(file_prefix)
        file.truncate(100 << 30)
    assert expected_message in sandbox.run(*RESOURCE_LIMIT_PREFIX, *SYSMON, *command, "huge", status=1).stderr


def test_import_of_huge_single_line_uses_bounded_memory(sandbox):
    with open(sandbox.directory / "huge", "wb") as file:
        file.write(b"json_stats: " + b"[" * 100_000)
        file.truncate(500 << 20)
    assert (
        "no `json_stats"
        in sandbox.run(*RESOURCE_LIMIT_PREFIX, *SYSMON, "import", "huge", "-o", "x.json", status=1).stderr
    )
