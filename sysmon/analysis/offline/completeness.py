"""Describes the data that a run's recordings lack."""

from sysmon import formatting
from sysmon.analysis.offline.node_run import NodeRun

_MAX_LISTED_ITEMS = 4  # Keeps a note short on a large cluster.
_MAX_CHECKED_MEMBERS = 1 << 20  # Bounds the work for an implausible `world_size` or `tasks`.


def build_completeness_notes(nodes: list[NodeRun]) -> list[str]:
    """Return the `notes` of a run summary: missing ranks or tasks, truncated recordings and lost data."""
    notes = [
        _describe_missing_ranks(nodes) or _describe_missing_tasks(nodes),
        _describe_truncated_recordings(nodes),
    ]
    for node in nodes:
        if losses := node.analyzer.data_loss.describe_losses():
            location = f" on {node.host}" if len(nodes) > 1 else ""
            notes.append(f"Incomplete{location}: {losses}. Counts and rates may be too low.")
    return [note for note in notes if note]


def _describe_missing_ranks(nodes: list[NodeRun]) -> str | None:
    world_size = max(node.summary.get("world_size", 0) for node in nodes)
    return _describe_missing_members("rank", {rank for node in nodes for rank in node.ranks}, world_size)


def _describe_missing_tasks(nodes: list[NodeRun]) -> str | None:
    task_count = max(node.summary.get("tasks", 0) for node in nodes)
    recorded_tasks = {task for node in nodes for task in node.timeline.tasks}
    return _describe_missing_members("task", recorded_tasks, task_count)


def _describe_missing_members(noun: str, recorded_ids: set[int], expected_count: int) -> str | None:
    expected_count = min(expected_count, _MAX_CHECKED_MEMBERS)
    missing_ids = [member_id for member_id in range(expected_count) if member_id not in recorded_ids]
    if not missing_ids:
        return None
    label = f"{noun}s" if len(missing_ids) > 1 else noun
    ranges = _format_truncated_list(formatting.format_ranges(missing_ids))
    return (
        f"Missing: {label} {ranges} of {expected_count}. Either a node's recording was not "
        f"provided, or these {noun}s never reported. Metrics cover only the recorded {noun}s."
    )


def _describe_truncated_recordings(nodes: list[NodeRun]) -> str | None:
    """For a single node, the verdict already states this."""
    truncated_nodes = [node for node in nodes if node.summary["status"] == "unknown"]
    if not truncated_nodes or len(nodes) == 1:
        return None
    positions = [
        f"{node.host} ({formatting.format_position(node.timeline.latest_record) or 'at startup'})"
        for node in truncated_nodes
    ]
    return (
        f"Truncated: the recording of {_format_truncated_list(positions)}. "
        "Metrics exclude everything after that point."
    )


def _format_truncated_list(items: list[str]) -> str:
    text = ", ".join(items[:_MAX_LISTED_ITEMS])
    omitted_count = len(items) - _MAX_LISTED_ITEMS
    return f"{text} and {omitted_count} more" if omitted_count > 0 else text
