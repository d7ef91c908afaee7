"""Groups the node runs that belong to one launch, and estimates the offsets between their clocks."""

from collections import defaultdict
from math import inf
from statistics import median

from sysmon.analysis.offline.node_run import NodeRun


def group_nodes_by_launch(nodes: list[NodeRun]) -> list[list[NodeRun]]:
    """Return one group per launch, ordered by lowest rank, and set each node's `clock_offset_seconds`."""
    # A source is the list of node runs that have the same launch id, path and host.
    sources_by_launch_id: dict[str, dict[tuple[str, str], list[NodeRun]]] = {}
    for node in _remove_copies(nodes):
        launch_id = node.timeline.latest_record.get("launch_id") or node.timeline.run_id
        sources = sources_by_launch_id.setdefault(launch_id, {})
        sources.setdefault((node.path, node.host), []).append(node)
    groups = []
    for sources in sources_by_launch_id.values():
        groups += _match_launches(list(sources.values()))
    for group in groups:
        group.sort(key=lambda node: (min(node.ranks, default=inf), node.host))
        for node in group[1:]:
            node.clock_offset_seconds = _estimate_clock_offset(node, group[0])
    return groups


def _remove_copies(nodes: list[NodeRun]) -> list[NodeRun]:
    """Keep only the longest of duplicates, since a directory may contain copies and partial exports."""
    originals_by_id: defaultdict[tuple[str, str], list[NodeRun]] = defaultdict(list)
    longest_first = sorted(nodes, key=lambda node: node.timeline.now - node.timeline.start_time, reverse=True)
    for node in longest_first:
        candidates = originals_by_id[node.host, node.timeline.run_id]
        original = next((candidate for candidate in candidates if _is_copy(node, candidate)), None)
        if original:
            original.copy_paths.append(node.path)
        else:
            candidates.append(node)
    originals = {node for candidates in originals_by_id.values() for node in candidates}
    return [node for node in nodes if node in originals]


def _is_copy(node: NodeRun, original: NodeRun) -> bool:
    return (
        original.timeline.start_time <= node.timeline.start_time
        and node.timeline.now <= original.timeline.now
        and node.path != original.path
        and node.ranks <= original.ranks
    )


def _match_launches(sources: list[list[NodeRun]]) -> list[list[NodeRun]]:
    """Separate the launches that share one id, as a relaunch may.

    Sources with the same number of launches are matched in order, and others by the closest start time.
    """
    groups: list[list[NodeRun]] = []
    for source in sorted(sources, key=len, reverse=True):
        candidates = [group for group in groups if all(_can_share_launch(source[0], node) for node in group)]
        matches_in_order = len(candidates) == len(source)
        for node in source:
            if not candidates:
                groups.append([node])
                continue
            group = candidates[0] if matches_in_order else _find_closest_group(node, candidates)
            candidates.remove(group)
            group.append(node)
    return groups


def _can_share_launch(node: NodeRun, other: NodeRun) -> bool:
    if node.host == other.host and not (node.ranks and other.ranks):
        return False
    return node.ranks.isdisjoint(other.ranks)


def _find_closest_group(node: NodeRun, groups: list[list[NodeRun]]) -> list[NodeRun]:
    return min(groups, key=lambda group: abs(node.timeline.start_time - group[0].timeline.start_time))


def _estimate_clock_offset(node: NodeRun, reference: NodeRun) -> float:
    """Return the seconds by which `node`'s clock is ahead of `reference`'s.

    This assumes that ranks enter each epoch and phase simultaneously or, with none in common, start
    simultaneously.
    """
    reference_times = reference.timeline.entry_times
    offsets = [
        entry_time - reference_times[span_key]
        for span_key, entry_time in node.timeline.entry_times.items()
        if span_key in reference_times
    ]
    return median(offsets or [node.timeline.start_time - reference.timeline.start_time])
