from io import StringIO

from rich.console import Console

from sysmon.views.top.widgets import render_sparkline


def test_sparkline_clamps_values_outside_its_scale():
    line = render_sparkline(Console(file=StringIO(), width=80), "cores", [-100, 0, None, 2, 100], limit=2)
    assert line.plain.endswith("▁▁ ██")
