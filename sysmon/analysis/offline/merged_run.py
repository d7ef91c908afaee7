"""Merges the recordings of a run's nodes into one run."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterator
from itertools import repeat
from typing import TYPE_CHECKING

from sysmon.analysis.model.finding import Finding
from sysmon.analysis.model.verdict import FAILURE_STATUSES, determine_verdict, format_position_clause
from sysmon.analysis.offline.completeness import build_completeness_notes
from sysmon.analysis.offline.node_run import NodeRun
from sysmon.analysis.offline.time_series import TimeSeriesPoint
from sysmon.analysis.rules import straggler
from sysmon.analysis.run_analyzer import sort_findings
from sysmon.analysis.summary import get_main_phase, summarize_timelines

if TYPE_CHECKING:
    from sysmon.schema.record_types.literals import SummaryStatus
    from sysmon.schema.record_types.summary import NodeSummary, RunSummary

_CLOCK_TOLERANCE_SECONDS = 2.0  # The accuracy of the estimated clock offsets.
# After a node is lost, the others may report progress for this long, since its last record is older.
_LOST_NODE_TOLERANCE_SECONDS = 5.0
_PEER_LOST_PENALTY_SECONDS = 1e6  # Losing a peer is always the consequence of another failure.


class MergedRun:
    """A run on one or more nodes. All times are on the clock of the first node."""

    def __init__(self, nodes: list[NodeRun]) -> None:
        self.nodes = nodes
        self.start_time = min(node.timeline.start_time - node.clock_offset_seconds for node in nodes)
        self.end_time = max(node.timeline.now - node.clock_offset_seconds for node in nodes)
        failed_node = self._find_first_failed_node()
        self.failure_time = _get_failure_time(failed_node) if failed_node else None
        self.summary = self._merge_summaries(failed_node) if len(nodes) > 1 else nodes[0].summary.copy()
        self.summary["nodes"] = [_summarize_node(node) for node in nodes]
        self.summary["notes"] = build_completeness_notes(nodes)

    def iterate_points(self) -> Iterator[tuple[NodeRun, TimeSeriesPoint]]:
        """Yield the points of all nodes in time order, except for intervals, which appear when they end."""
        streams = (zip(repeat(node), node.iterate_points()) for node in self.nodes)
        return heapq.merge(*streams, key=lambda pair: pair[1].time)

    def matches_name(self, name: str) -> bool:
        """Return whether `name` is the run's name or id on any node."""
        return any(name in (node.timeline.name, node.timeline.run_id) for node in self.nodes)

    def _merge_summaries(self, failed_node: NodeRun | None) -> RunSummary:
        # Durations come from the longest complete recording.
        complete_nodes = [node for node in self.nodes if node.timeline.end or node.is_running]
        longest_node = max(complete_nodes or self.nodes, key=lambda node: node.summary["duration_seconds"])
        other_timelines = [node.timeline for node in self.nodes if node is not longest_node]
        verdict_node = failed_node or next((node for node in self.nodes if node.is_running), longest_node)
        status, verdict = self._determine_verdict(verdict_node, failed_node, len(complete_nodes))
        cpu_limits = [node.summary["cpu_limit_cores"] for node in self.nodes]
        ranks = [rank for node in self.nodes for rank in node.summary["ranks"]]
        return {
            **self.nodes[0].summary,
            **summarize_timelines([longest_node.timeline, *other_timelines]),
            "note_codes": sorted({code for node in self.nodes for code in node.summary["note_codes"]}),
            "status": status,
            "verdict": verdict,
            "end": verdict_node.summary["end"],
            "last": verdict_node.summary["last"],
            "cpu_limit_cores": sum(filter(None, cpu_limits)) if all(cpu_limits) else None,
            "findings": [finding.to_json() for finding in self._merge_findings()],
            "ranks": sorted(ranks, key=lambda rank: rank["rank"]),
        }

    def _determine_verdict(
        self, node: NodeRun, failed_node: NodeRun | None, complete_node_count: int
    ) -> tuple[SummaryStatus, str]:
        status, verdict = determine_verdict(
            node.timeline, node.analyzer.termination, is_running=node.is_running, is_multi_node=True
        )
        if failed_node and status == "unknown":
            position_clause = format_position_clause(failed_node.timeline.latest_record)
            return "killed", (
                f"The recording of {failed_node.host} stops{position_clause}, and the other nodes "
                "made no further progress. That node probably failed first; the cause is unknown."
            )
        if status == "finished" and complete_node_count < len(self.nodes):
            verdict += f" Only {complete_node_count} of {len(self.nodes)} nodes recorded the run's end."
        return status, verdict

    def _find_first_failed_node(self) -> NodeRun | None:
        failed_nodes = [node for node in self.nodes if node.summary["status"] in FAILURE_STATUSES]
        if not failed_nodes:
            return None
        last_progress_time = max(
            node.analyzer.history.last_progress_time - node.clock_offset_seconds for node in self.nodes
        )
        # A node that was lost records no termination. Unlike a truncated file, it also stops the other nodes.
        lost_nodes = [
            node
            for node in self.nodes
            if node.summary["status"] == "unknown"
            and last_progress_time < _get_failure_time(node) + _LOST_NODE_TOLERANCE_SECONDS
        ]
        return min(
            failed_nodes + lost_nodes, key=lambda node: _get_failure_time(node) + _get_ordering_penalty(node)
        )

    def _merge_findings(self) -> list[Finding]:
        """Return one finding per kind, from the node on which it is most severe."""
        occurrences_by_kind: defaultdict[str, list[tuple[Finding, str]]] = defaultdict(list)
        for node in self.nodes:
            for finding in node.analyzer.findings:
                occurrences_by_kind[finding.kind].append((finding, node.host))
        findings = {}
        for kind, occurrences in occurrences_by_kind.items():
            occurrences.sort(key=lambda occurrence: _get_impact(occurrence[0]), reverse=True)
            most_severe, location = occurrences[0]
            hosts = [host for _, host in occurrences]
            if len(hosts) > 1:
                location += f" and {len(hosts) - 1} more of {len(self.nodes)} nodes"
            findings[kind] = most_severe._replace(
                message=f"On {location}: {most_severe.message}",
                evidence=most_severe.evidence | {"hosts": hosts},
            )
        if straggler_finding := straggler.check_across_nodes([node.analyzer.history for node in self.nodes]):
            findings[straggler_finding.kind] = straggler_finding
        return sort_findings(findings)


def _get_impact(finding: Finding) -> tuple[int, float]:
    return finding.severity_rank, finding.evidence.get("wall_time_percent", 0)


def _get_failure_time(node: NodeRun) -> float:
    """Return the time of the node's first exit or termination signal, or else of its last record."""
    termination = node.analyzer.termination
    event_times = [event.time for event in (termination.first_exit, termination.termination_signal) if event]
    return min([node.timeline.now, *event_times]) - node.clock_offset_seconds


def _get_ordering_penalty(node: NodeRun) -> float:
    """Return seconds to add to the node's failure time, if its failure may result from another node's.

    This orders the failures that are closer together than the clock tolerance.
    """
    end = node.timeline.end
    if not end or end["signal"] in ("SIGTERM", "SIGABRT"):
        return 2 * _CLOCK_TOLERANCE_SECONDS
    # A launcher terminates the remaining ranks after a failure, and only the launcher sees their signal.
    if node.summary["status"] == "killed" and not end["signal"] and not end["error"]:
        return 2 * _CLOCK_TOLERANCE_SECONDS
    if node.timeline.failure_cause == "peer_lost":
        return _PEER_LOST_PENALTY_SECONDS
    return _CLOCK_TOLERANCE_SECONDS if end["error"] else 0


def _summarize_node(node: NodeRun) -> NodeSummary:
    summary = node.summary
    main_phase = get_main_phase(summary)
    return {
        "host": summary["host"],
        "file": summary["file"],
        "run_id": summary["run_id"],
        "status": summary["status"],
        "last": summary["last"],
        "duration_seconds": summary["duration_seconds"],
        "cpu_cores": summary["cpu_cores"],
        "memory_peak_bytes": summary["memory_peak_bytes"],
        "gpu_utilization_percent": summary["gpu_utilization_percent"],
        "gpu_energy_joules": summary["gpu_energy_joules"],
        "samples_per_second": main_phase["samples_per_second"] if main_phase else None,
        "data_wait_percent": main_phase["data_wait_percent"] if main_phase else None,
        "ranks": sorted(node.ranks),
        "clock_ahead_seconds": round(node.clock_offset_seconds, 3),
    }
