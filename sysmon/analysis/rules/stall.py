"""No rank makes progress. `StallDetector` measures the inactivity, and defines the thresholds."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from sysmon import formatting
from sysmon.analysis.model import stall_detector
from sysmon.analysis.model.finding import Finding
from sysmon.analysis.model.history import RunHistory
from sysmon.analysis.model.rule import PERFORMANCE_KINDS, Detector, Resolution, Rule, Schedule
from sysmon.analysis.model.threshold import collect_thresholds
from sysmon.analysis.model.timeline import get_job

if TYPE_CHECKING:
    from sysmon.schema.record_types.finding import Evidence
    from sysmon.schema.record_types.records import TimelineRecord
    from sysmon.schema.record_types.run import RankPosition

_MAX_LISTED_RANKS = 8
_ADVICE = (
    "Look for a deadlock, a rank that skipped a collective operation, or unresponsive storage. A hung job "
    "can still show high GPU utilization. With py-spy installed, this finding includes the Python stacks."
)


class _ActiveStall(NamedTuple):
    finding: Finding
    position_text: str


class StallRuleDetector(Detector):
    def __init__(self) -> None:
        self._active_stall: _ActiveStall | None = None  # As last reported.

    def detect_finding(self, history: RunHistory) -> Finding | None:
        detector = history.stall_detector
        if not detector.has_stalled:
            return None
        timeout = detector.get_stall_timeout(detector.configured_timeout) or 0
        record = history.timeline.latest_record
        ranks = _list_rank_positions(record)
        position_text = _format_last_position(record, ranks)
        message = (
            f"No progress for {formatting.format_duration(detector.inactive_seconds)} (timeout: "
            f"{formatting.format_duration(timeout)}). {position_text}"
        )
        evidence: Evidence = {
            "silent_seconds": detector.inactive_seconds,
            "allowed_seconds": round(timeout, 1),
            "ranks": ranks,
        }
        finding = Finding(RULE.kind, "critical", message, _ADVICE, evidence)
        self._active_stall = _ActiveStall(finding, position_text)
        return finding

    def check_resolution(self, finding: Finding, history: RunHistory) -> Resolution | None:
        ended_seconds = history.stall_detector.ended_inactive_seconds
        # The events of an exit or of an exception are not progress.
        if not self._active_stall or not ended_seconds or history.has_rank_exited or history.is_unwinding:
            return None
        stall, position_text = self._active_stall
        self._active_stall = None
        history.restart_windows()
        seconds = max(ended_seconds, stall.evidence["silent_seconds"])
        message = f"Progress resumed after a stall of {formatting.format_duration(seconds)}."
        evidence: Evidence = {**stall.evidence, "resumed_after_seconds": round(seconds, 1)}
        return Resolution(
            notification=stall._replace(severity="info", message=message, evidence=evidence),
            summary_finding=finding._replace(
                severity="warning",
                message=f"{message} {position_text}",
                evidence={**finding.evidence, **evidence},
            ),
        )

    def merge_recorded_evidence(self, finding: Finding, recorded: Finding) -> Finding:
        """Keep the stacks that the daemon dumped when the stall was first reported."""
        evidence = finding.evidence.copy()
        if "stacks" in recorded.evidence:
            evidence["stacks"] = recorded.evidence["stacks"]
        if "stacks_missing" in recorded.evidence:
            evidence["stacks_missing"] = recorded.evidence["stacks_missing"]
        return finding._replace(evidence=evidence)


def _list_rank_positions(record: TimelineRecord) -> list[RankPosition]:
    return [
        {
            "rank": rank["rank"],
            "status": rank["status"],
            "epoch": rank["epoch"],
            "phase": rank["phase"],
            "step": rank["step"],
        }
        for rank in get_job(record).get("ranks", ())
    ]


def _format_last_position(record: TimelineRecord, ranks: list[RankPosition]) -> str:
    if len(ranks) <= 1:
        position = formatting.format_position(record) or "startup"
        return f"Last reported position: {position}. The run may be a few steps further."
    slowest_ranks = sorted(ranks, key=lambda rank: rank["step"] or 0)[:_MAX_LISTED_RANKS]
    positions = "; ".join(
        f"rank {rank['rank']} at {formatting.format_position(rank) or 'startup'}" for rank in slowest_ranks
    )
    return f"Last reported positions: {positions}. Each rank may be a few steps further."


RULE = Rule(
    kind="stall",
    description="No rank reports an event within the timeout. `--stall-after` replaces these thresholds.",
    schedule=Schedule.EVERY_RECORD,
    detector=StallRuleDetector,
    thresholds=collect_thresholds(vars(stall_detector)),
    symptoms=PERFORMANCE_KINDS,
)
