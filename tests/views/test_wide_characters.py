"""Text views are aligned by terminal columns, as a terminal emulator counts them."""

import pyte
import pytest

from sysmon.views.tables import Table
from sysmon.views.tail import format_record
from tests.support.simulated_run import SimulatedRun
from tests.support.simulated_run_files import write_simulated_run

MIXED_WIDTH_NAMES = ["train", "训练阶段", "🚀", "cafe\u0301"]


def get_column_count(text):
    screen = pyte.Screen(500, 1)
    pyte.Stream(screen).feed(text)
    return screen.cursor.x


@pytest.mark.parametrize("is_text", [True, False])
def test_table_rows_have_equal_width(is_text):
    lines = Table(["name", "n"], [is_text, False], [[name, "1"] for name in MIXED_WIDTH_NAMES]).format_lines()
    assert [get_column_count(text) for text in lines] == [11] * 5


def test_summary_columns_are_aligned(sandbox):
    simulation = SimulatedRun()
    for name in MIXED_WIDTH_NAMES:
        with simulation.open_span("phase", name):
            simulation.run_steps(4, 0.25)
    simulation.emit("run_end")
    rows = [
        row
        for row in sandbox.run_sysmon("summary", write_simulated_run(sandbox, simulation)).stdout.splitlines()
        if "250 ms" in row
    ]
    columns = [get_column_count(row.partition("250 ms")[0]) for row in rows]
    assert columns == [columns[0]] * 4


def test_tail_columns_are_aligned():
    record = SimulatedRun().records[0] | {"type": "event"}
    del record["trigger"]
    prefixes = [format_record(record | {"event": name}).partition("story")[0] for name in MIXED_WIDTH_NAMES]
    assert list(map(get_column_count, prefixes)) == [23] * 4


def test_top_wraps_wide_metric_names_without_losing_values(sandbox):
    simulation = SimulatedRun()
    with simulation.open_span("phase", "train"):
        simulation.run_steps(4, 0.25, **{f"训练损失函数{index}": index for index in range(6)})
    output = sandbox.run_sysmon("top", write_simulated_run(sandbox, simulation), env={"COLUMNS": "40"}).stdout
    assert [f"训练损失函数{index}={index}" in output for index in range(6)] == [True] * 6
    assert max(map(get_column_count, output.splitlines())) <= 40
