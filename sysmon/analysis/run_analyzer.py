"""Applies the rules to one run, at times that depend only on its records, and stores their findings."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from sysmon.analysis.model.data_loss import DataLossTracker
from sysmon.analysis.model.finding import Finding
from sysmon.analysis.model.history import RunHistory
from sysmon.analysis.model.rule import Detector, Schedule
from sysmon.analysis.model.termination_tracker import TerminationTracker
from sysmon.analysis.model.timeline import Timeline
from sysmon.analysis.model.timeline_update import TimelineUpdate
from sysmon.analysis.rules import RULES

if TYPE_CHECKING:
    from sysmon.schema.record_types.records import FindingRecord, TimelineRecord

RuleErrorHandler = Callable[[str, Exception], None]  # Receives the rule's kind and its exception.

# The period of `Schedule.PERIODIC` is a tenth of a young run's age, and a hundredth of an old run's.
_MIN_PERIOD_SECONDS = 5
_YOUNG_RUN_CHECK_COUNT = 10
_YOUNG_RUN_MAX_PERIOD_SECONDS = 60
_OLD_RUN_CHECK_COUNT = 100
_MAX_PERIOD_SECONDS = 300
# A check runs this many times sooner at an epoch's start, where a window contains whole epochs.
_EPOCH_START_PERIOD_DIVISOR = 5


def sort_findings(findings_by_kind: dict[str, Finding]) -> list[Finding]:
    """Return the findings by descending severity. A cause gets its worst symptom's, and precedes it."""
    findings = {kind: findings_by_kind[kind] for kind in RULES if kind in findings_by_kind}
    for kind in reversed(findings):
        cause = findings[kind]
        if cause.severity == "info" or cause.is_resolved:
            continue
        symptoms = [finding for finding in findings.values() if _is_symptom(finding.kind, kind)]
        worst = max([cause, *symptoms], key=lambda finding: finding.severity_rank)
        findings[kind] = cause._replace(severity=worst.severity)
    return sorted(findings.values(), key=lambda finding: -finding.severity_rank)


def _is_symptom(kind: str, cause_kind: str) -> bool:
    return kind in RULES[cause_kind].symptoms or cause_kind in RULES[kind].causes


class RunAnalyzer:
    """An exception in a rule is passed to `on_rule_error`, and the other rules still run."""

    def __init__(
        self, first_record: TimelineRecord, *, bounded: bool, on_rule_error: RuleErrorHandler
    ) -> None:
        self.timeline = Timeline(first_record, bounded=bounded)
        self.history = RunHistory(self.timeline)
        self.termination = TerminationTracker()
        self.data_loss = DataLossTracker(first_record)
        self.latest_update: TimelineUpdate  # Set by `process_record`.
        self.detection_times: dict[str, float] = {}  # By kind.
        self._on_rule_error = on_rule_error
        self._findings_by_kind: dict[str, Finding] = {}
        self._last_periodic_check_time = self.timeline.now
        self._detectors = {kind: rule.detector() for kind, rule in RULES.items()}
        # These are selected once, because the loops over them run for every record.
        self._stateful_detectors = [
            (kind, detector)
            for kind, detector in self._detectors.items()
            if type(detector).process_update is not Detector.process_update
        ]
        self._detectors_by_schedule = {
            schedule: [item for item in self._detectors.items() if RULES[item[0]].schedule <= schedule]
            for schedule in Schedule
        }

    @property
    def findings(self) -> list[Finding]:
        """The findings with their latest measurements, most severe first."""
        return sort_findings(self._findings_by_kind)

    def process_record(self, record: TimelineRecord) -> list[Finding]:
        """Return the findings to report: the resolved ones, and then the new ones."""
        self.data_loss.process_record(self.timeline.latest_record, record)
        update = self.timeline.process_record(record)
        self.latest_update = update
        self.history.process_update(update)
        self.termination.process_update(update, self.history)
        for kind, detector in self._stateful_detectors:
            try:
                detector.process_update(update, self.history)
            except Exception as error:
                self._on_rule_error(kind, error)
        notifications = self._resolve_findings() if self._findings_by_kind else []
        if new_kinds := self._run_checks(self._select_schedule(update.event)):
            notifications += [finding for finding in self.findings if finding.kind in new_kinds]
        return notifications

    def restore_finding(self, record: FindingRecord) -> None:
        """Add a recorded finding. It has evidence that only the daemon had, and outlasts a changed rule."""
        recorded = Finding.from_json(record)
        kind = recorded.kind
        if kind not in self._detectors:
            return
        finding = self._findings_by_kind.get(kind, recorded)
        self.detection_times.setdefault(kind, self.timeline.now)
        try:
            self._findings_by_kind[kind] = self._detectors[kind].merge_recorded_evidence(finding, recorded)
        except Exception as error:
            self._on_rule_error(kind, error)

    def _resolve_findings(self) -> list[Finding]:
        notifications = []
        for kind, finding in self._findings_by_kind.items():
            if finding.is_resolved:
                continue
            try:
                if resolution := self._detectors[kind].check_resolution(finding, self.history):
                    self._findings_by_kind[kind] = resolution.summary_finding
                    notifications.append(resolution.notification)
            except Exception as error:
                self._on_rule_error(kind, error)
        return notifications

    def _run_checks(self, schedule: Schedule) -> list[str]:
        """Return the kinds of the new findings."""
        new_kinds = []
        for kind, detector in self._detectors_by_schedule[schedule]:
            try:
                finding = detector.detect_finding(self.history)
                if finding and self._store_finding(finding):
                    new_kinds.append(kind)
            except Exception as error:
                self._on_rule_error(kind, error)
        return new_kinds

    def _store_finding(self, finding: Finding) -> bool:
        """Return whether `finding` is new: the first, a recurrence, or the first above `info`."""
        kind = finding.kind
        previous = self._findings_by_kind.get(kind)
        if previous is None or previous.is_resolved:
            self.detection_times.setdefault(kind, self.timeline.now)
            self._findings_by_kind[kind] = finding
            return True
        rule = RULES[kind]
        severity_change = finding.severity_rank - previous.severity_rank
        if severity_change > 0 and rule.resets_detection_time:
            self.detection_times[kind] = self.timeline.now
        # Otherwise the summary keeps the worst level that was reached.
        if severity_change >= 0 or rule.can_recover or rule.schedule is Schedule.PERIODIC:
            self._findings_by_kind[kind] = self._detectors[kind].merge_recorded_evidence(finding, previous)
        return severity_change > 0 and previous.severity == "info"

    def _select_schedule(self, event: str | None) -> Schedule:
        """Return the least frequent schedule that is due, and restart the period if that is `PERIODIC`."""
        if self.history.is_sample_skipped:
            return Schedule.EVERY_RECORD
        now = self.timeline.now
        age = now - self.timeline.start_time
        period = min(
            max(_MIN_PERIOD_SECONDS, age / _YOUNG_RUN_CHECK_COUNT),
            max(_YOUNG_RUN_MAX_PERIOD_SECONDS, age / _OLD_RUN_CHECK_COUNT),
            _MAX_PERIOD_SECONDS,
        )
        if event == "epoch_start":
            period /= _EPOCH_START_PERIOD_DIVISOR
        if self.timeline.end is None and now - self._last_periodic_check_time < period:
            return Schedule.EVERY_SAMPLE
        self._last_periodic_check_time = now
        return Schedule.PERIODIC
