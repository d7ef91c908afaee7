"""Pads text by its width in terminal columns."""

from rich.cells import cell_len


def align_left(cell: str, width: int) -> str:
    """Pad `cell` to `width` terminal columns. A wide character takes two, and a combining one none."""
    return cell + " " * (width - cell_len(cell))


def align_right(cell: str, width: int) -> str:
    """Like `align_left`, with the padding in front."""
    return " " * (width - cell_len(cell)) + cell
