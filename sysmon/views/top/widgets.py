"""The layout primitives of `sysmon top`. Each returns whole lines, so that the caller can budget rows."""

from collections.abc import Sequence
from itertools import zip_longest

from rich.cells import cell_len, chop_cells
from rich.console import Console
from rich.progress_bar import ProgressBar
from rich.text import Text

from sysmon import formatting
from sysmon.views.alignment import align_left

_SPARKLINE_CHARACTERS = "▁▂▃▄▅▆▇█"
_ASCII_SPARKLINE_CHARACTERS = "_.:-=+*#"
_SPARKLINE_LABEL_WIDTH = 30  # Fits the longest label, which aligns the sparklines.
_NEAR_LIMIT_FRACTION = 0.9  # Leaves time to react before the limit is reached.
_MIN_BAR_WIDTH = 8
_MAX_BAR_WIDTH = 40
_MIN_WRAP_WIDTH = 20  # Narrower text would be unreadable, so it is cropped instead.
_MIN_TABLE_ROWS = 3  # The titles, one entry and the count of omitted entries.
_TABLE_SPACING = 3
_ELLIPSIS = " ..."  # rich's own ellipsis is not ASCII.


def create_text(text: str, style: str = "") -> Text:
    """Return `text` with unprintable characters escaped. It is never parsed as markup."""
    return Text.assemble((formatting.escape_unprintable(text), style))


def wrap_text(console: Console, text: str, style: str, max_lines: int) -> list[Text]:
    """Wrap `text` to the console's width. If it exceeds `max_lines`, the last line ends in an ellipsis."""
    width = max(_MIN_WRAP_WIDTH, console.width)
    lines = [line.plain.rstrip() for line in create_text(text).wrap(console, width, overflow="fold")]
    if len(lines) > max_lines:
        lines[max_lines - 1 :] = [_append_ellipsis(lines[max_lines - 1], width)]
    return [create_text(line, style) for line in lines]


def _append_ellipsis(line: str, width: int) -> str:
    """End `line` with an ellipsis within `width` columns. A word that doesn't fit is dropped entirely."""
    available_width = width - len(_ELLIPSIS)
    if cell_len(line) > available_width:
        cropped = chop_cells(line, available_width)[0]
        line = cropped.rpartition(" ")[0] or cropped
    return line + _ELLIPSIS


def render_progress_bar(console: Console, completed: int, total: int, label: str) -> Text:
    """Return a bar, followed by `label`."""
    label_text = create_text(f"  {label}")
    width = max(_MIN_BAR_WIDTH, min(_MAX_BAR_WIDTH, console.width - label_text.cell_len - 1))
    bar = ProgressBar(total=total, completed=completed, width=width, complete_style="green")
    line = Text.assemble(*((segment.text, segment.style or "") for segment in console.render(bar)))
    line.align("left", width)  # Without colors, rich omits the remaining part of the bar.
    return line + label_text


def render_sparkline(
    console: Console,
    label: str,
    values: Sequence[float | None],
    limit: float | None,
    *,
    highlight_near_limit: bool = False,
) -> Text:
    """Return `label` and the latest `values` that fit. Full height is `limit`, or else the maximum value."""
    characters = _ASCII_SPARKLINE_CHARACTERS if console.options.ascii_only else _SPARKLINE_CHARACTERS
    visible_values = values[-max(1, console.width - _SPARKLINE_LABEL_WIDTH) :]
    full_scale = limit or max(filter(None, visible_values), default=1)
    line = create_text(align_left(label, _SPARKLINE_LABEL_WIDTH))
    for value in visible_values:
        fraction = min(1.0, max(0.0, (value or 0) / full_scale))
        character = " " if value is None else characters[round(fraction * (len(characters) - 1))]
        is_highlighted = highlight_near_limit and fraction >= _NEAR_LIMIT_FRACTION
        line.append(character, "red" if is_highlighted else "cyan")
    return line


def render_table(lines: list[str], max_rows: int) -> list[Text]:
    """Return a table's `lines`, truncated to `max_rows`, with the title line dimmed."""
    if len(lines) > max_rows:
        if max_rows < _MIN_TABLE_ROWS:
            return []
        lines = [*lines[: max_rows - 1], f"and {len(lines) - max_rows + 1} more"]
    return [create_text(line, "dim" if index == 0 else "") for index, line in enumerate(lines)]


def render_table_pair(console: Console, first: list[str], second: list[str], max_rows: int) -> list[Text]:
    """Return two tables side by side if they fit, and otherwise one above the other."""
    first_width = max(map(cell_len, first)) + _TABLE_SPACING if first else 0
    if first_width + max(map(cell_len, second), default=0) > console.width:
        first_row_count = min(len(first), max_rows // 2)
        return render_table(first, max_rows // 2) + render_table(second, max_rows - first_row_count)
    # A rich grid would add about 3 ms to every frame.
    lines = [
        align_left(left, first_width) + right for left, right in zip_longest(first, second, fillvalue="")
    ]
    return render_table(lines, max_rows)
