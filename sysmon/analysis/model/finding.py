"""A rule's result, and the helpers that rules share to build one."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple, cast

from sysmon import formatting
from sysmon.analysis.model.counter_window import CounterWindow
from sysmon.analysis.model.threshold import Threshold

if TYPE_CHECKING:
    from sysmon.schema.record_types.finding import Evidence, FindingEntry
    from sysmon.schema.record_types.literals import Severity

SEVERITIES: tuple[Severity, ...] = ("info", "warning", "critical")
CRITICAL_TIME_FRACTION = Threshold(
    0.5,
    "fraction",
    "Of wall time. A finding that costs this much is critical: it doubles the run's duration.",
)


class Finding(NamedTuple):
    kind: str
    severity: Severity
    message: str  # The measurement.
    advice: str  # The next step.
    evidence: Evidence

    @classmethod
    def from_json(cls, entry: FindingEntry) -> Finding:
        evidence: Evidence = {**entry["evidence"]}
        return cls(entry["kind"], entry["severity"], entry["message"], entry["advice"], evidence)

    def to_json(self) -> FindingEntry:
        return {
            "kind": self.kind,
            "severity": self.severity,
            "message": self.message,
            "advice": self.advice,
            "evidence": self.evidence,
        }

    @property
    def severity_rank(self) -> int:
        return SEVERITIES.index(self.severity)

    @property
    def is_resolved(self) -> bool:
        """Whether the condition has ended. See `Detector.check_resolution`."""
        return "resumed_after_seconds" in self.evidence


def create_time_finding(
    kind: str, fraction: float, message: str, advice: str, *, window: CounterWindow, evidence: Evidence
) -> Finding:
    """Return a finding that costs `fraction` of `window`'s wall time. Floats in `evidence` are rounded."""
    severity: Severity = "critical" if fraction >= CRITICAL_TIME_FRACTION.value else "warning"
    full_evidence: dict[str, object] = {"wall_time_percent": to_percent(fraction)}
    for name, value in evidence.items():
        full_evidence[name] = round(value, 4) if isinstance(value, float) else value
    return add_window(Finding(kind, severity, message, advice, cast("Evidence", full_evidence)), window)


def add_window(finding: Finding, window: CounterWindow) -> Finding:
    """State the interval that `finding` was measured over, since other views cover the whole run."""
    first_step = window.start.step or 0
    last_step = window.end.step or 0
    duration = formatting.format_duration(window.seconds)
    if last_step > first_step:
        interval = f"steps {first_step + 1} to {last_step} ({duration})"
    else:
        interval = f"{duration} of the run"
    exclusion = ", excluding pauses" if window.get_delta(("paused",)) else ""
    evidence: Evidence = {
        **finding.evidence,
        "window_seconds": round(window.seconds, 4),
        "window_start_step": window.start.step,
        "window_end_step": window.end.step,
    }
    message = f"{finding.message} Measured over {interval}{exclusion}."
    return finding._replace(message=message, evidence=evidence)


def to_percent(fraction: float) -> float:
    """Return a percentage with one decimal. Timing errors may exceed 100, so it is capped."""
    return round(100 * min(fraction, 1.0), 1)


def format_fraction(fraction: float) -> str:
    return formatting.format_percent(to_percent(fraction))


def format_count(count: float, noun: str) -> str:
    """`1 core`, `0.5 cores` or `1,024 threads`."""
    if count == 1:
        return f"1 {noun}"
    return f"{count:.3g} {noun}s" if count < 1000 else f"{count:,.0f} {noun}s"
