"""A metric became NaN or infinite."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from sysmon import formatting
from sysmon.analysis.model.finding import Finding
from sysmon.analysis.model.history import RunHistory
from sysmon.analysis.model.rule import Detector, Rule, Schedule
from sysmon.analysis.model.threshold import Threshold, collect_thresholds
from sysmon.analysis.model.timeline_update import TimelineUpdate
from sysmon.protocol.json_values import NON_FINITE_STRINGS
from sysmon.protocol.limits import MAX_NAME_COUNT
from sysmon.protocol.step_stats import StepStats

if TYPE_CHECKING:
    from sysmon.schema.record_types.finding import Evidence
    from sysmon.schema.record_types.literals import MetricValue, NonFiniteValue, Severity
    from sysmon.schema.record_types.run import PositionTags

MIN_CONSECUTIVE_RECORDS = Threshold(
    3,
    "count",
    "For a warning about a metric other than a loss. A gradient norm may overflow in mixed precision.",
)
_WORD_PATTERN = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_LOSS_TERM_PATTERN = re.compile(r"(?i)min[-_]?(snr|max)")  # Names of losses, not of running minima.
# The values with which a running extremum is initialized, by the word in its name.
_INITIAL_VALUES = {
    "best": ("Infinity", "-Infinity"),
    "min": ("Infinity",),
    "minimum": ("Infinity",),
    "max": ("-Infinity",),
    "maximum": ("-Infinity",),
}


@dataclass
class _MetricState:
    first_value: NonFiniteValue
    first_position: PositionTags
    consecutive_count: int = 0  # Of non-finite values up to the latest one. 0 once the metric has recovered.
    max_consecutive_count: int = 0


class NonfiniteMetricDetector(Detector):
    def __init__(self) -> None:
        self._states: dict[str, _MetricState] = {}  # Of the metrics that have been non-finite.

    def process_update(self, update: TimelineUpdate, history: RunHistory) -> None:
        record = update.record
        if not self._states and "metrics" not in record and all(map(StepStats.is_finite, update.step_stats)):
            return
        if record["type"] != "metrics":
            for entry in record.get("activity", ()):
                means = {name: metric["mean"] for name, metric in entry["metrics"].items()}
                self._add_values(means, entry["epoch"], entry["phase"], record["step"])
        self._add_values(record.get("metrics", {}), record["epoch"], record["phase"], record["step"])

    def detect_finding(self, history: RunHistory) -> Finding | None:
        if not self._states:
            return None
        findings = [_create_finding(name, state) for name, state in self._states.items()]
        return max(findings, key=lambda finding: finding.severity_rank)

    def _add_values(
        self, values: Mapping[str, MetricValue], epoch: int | None, phase: str | None, step: int | None
    ) -> None:
        for name, value in values.items():
            state = self._states.get(name)
            if not isinstance(value, str) or value not in NON_FINITE_STRINGS:
                if state:
                    state.consecutive_count = 0
                continue
            if state is None:
                if len(self._states) >= MAX_NAME_COUNT:
                    continue
                state = _MetricState(value, {"epoch": epoch, "phase": phase, "step": step})
                self._states[name] = state
            state.consecutive_count += 1
            state.max_consecutive_count = max(state.max_consecutive_count, state.consecutive_count)


def _get_severity(name: str, state: _MetricState) -> Severity:
    words = _WORD_PATTERN.findall(_LOSS_TERM_PATTERN.sub("", name))
    if any(state.first_value in _INITIAL_VALUES.get(word.lower(), ()) for word in words):
        return "info"
    if "loss" in name.lower():
        return "critical" if state.consecutive_count else "warning"
    return "warning" if state.max_consecutive_count >= MIN_CONSECUTIVE_RECORDS.value else "info"


def _create_finding(name: str, state: _MetricState) -> Finding:
    severity = _get_severity(name, state)
    position = formatting.format_position(state.first_position)
    position_clause = f" by {position}" if position else ""
    message = f"{name} became {state.first_value}{position_clause}."
    advice = "No action is needed unless the value persists or recurs."
    if not state.consecutive_count:
        message += " It has since recovered to a finite value."
    elif severity != "info":
        message += " Training after that point may be invalid."
        advice = (
            "Resume from an earlier checkpoint with a lower learning rate or gradient clipping, and check "
            "the input data near that step."
        )
    evidence: Evidence = {
        "metric": name,
        "value": state.first_value,
        "epoch": state.first_position["epoch"],
        "phase": state.first_position["phase"],
        "step": state.first_position["step"],
    }
    return Finding(RULE.kind, severity, message, advice, evidence)


RULE = Rule(
    kind="nonfinite_metric",
    description="A metric is NaN or infinite. For a loss this is critical until it recovers.",
    schedule=Schedule.EVERY_SAMPLE,
    detector=NonfiniteMetricDetector,
    thresholds=collect_thresholds(globals()),
    can_recover=True,
    resets_detection_time=True,  # A worse metric replaces the one that the finding was about.
)
