"""The interface between a rule and `RunAnalyzer`."""

from collections.abc import Mapping
from enum import IntEnum
from typing import NamedTuple

from sysmon.analysis.model.finding import Finding
from sysmon.analysis.model.history import RunHistory
from sysmon.analysis.model.threshold import Threshold
from sysmon.analysis.model.timeline_update import TimelineUpdate

# The kinds that any shortage of CPU time can cause.
PERFORMANCE_KINDS = ("straggler", "input_bound", "slow_checkpoint", "idle_gaps", "slowdown", "gpu_idle")


class Schedule(IntEnum):
    """When `Detector.detect_finding` is called. Each schedule's calls are a subset of the previous one's."""

    EVERY_RECORD = 0  # For a condition that may be gone by the next record.
    EVERY_SAMPLE = 1  # For a condition that persists. In a long run, this is at least every 10 seconds.
    PERIODIC = 2  # For a measurement over a window: every 5 seconds to 5 minutes, and at the run's end.


class Resolution(NamedTuple):
    """The end of a finding's condition. Both findings must have `resumed_after_seconds` in their evidence."""

    notification: Finding  # Written as a finding record.
    summary_finding: Finding  # Replaces the finding in the run's summary.


class Detector:
    """One rule's logic and state for one run. A subclass overrides at least `detect_finding`."""

    def detect_finding(self, history: RunHistory) -> Finding | None:
        """Return the finding if its condition holds. It stays in the summary when this returns None."""
        raise NotImplementedError

    def process_update(self, update: TimelineUpdate, history: RunHistory) -> None:
        """Update the detector's state. Called for every record, after `history` is updated."""

    def check_resolution(self, finding: Finding, history: RunHistory) -> Resolution | None:
        """Return a resolution if the condition of `finding` has ended. Its next occurrence is then reported.

        Called for every record until then, before any rule's `detect_finding`.
        """
        return None

    def merge_recorded_evidence(self, finding: Finding, recorded: Finding) -> Finding:
        """Return `finding` with the evidence that the daemon added to `recorded`, an earlier report of it."""
        return finding


class Rule(NamedTuple):
    kind: str
    description: str  # The condition, in one sentence for docs/thresholds.md.
    schedule: Schedule
    detector: type[Detector]  # Instantiated for each run, without arguments.
    thresholds: Mapping[str, Threshold]
    # A cause takes the severity of its worst symptom. Either of the two rules may declare the relation.
    symptoms: tuple[str, ...] = ()
    causes: tuple[str, ...] = ()
    can_recover: bool = False  # Whether the severity may decrease. That of a `PERIODIC` rule always may.
    resets_detection_time: bool = False  # Whether a higher severity counts as a new detection.
