"""Runs the analysis in the daemon. An exception in the analysis never causes the loss of a record."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING

from sysmon.analysis.eta import estimate_progress
from sysmon.analysis.stream_analyzer import StreamAnalyzer
from sysmon.analysis.summary import summarize_run

if TYPE_CHECKING:
    from sysmon.schema.record_types.records import FindingRecord, Record
    from sysmon.schema.record_types.summary import RunSummary

log = logging.getLogger("sysmon")


class LiveAnalyzer:
    def __init__(self) -> None:
        self._stream_analyzer = StreamAnalyzer(live=True, on_rule_error=self._log_rule_error)
        self._failed_components: set[str] = set()

    def enrich_record(self, record: Record) -> list[Record]:
        """Return `record`, with rates and ETAs added to its `progress`, and the records derived from it."""
        try:
            derived_records = self._stream_analyzer.process_record(record)
            analyzer = self._stream_analyzer.last_analyzer
            if analyzer and record["type"] in ("snapshot", "event") and "progress" in record:
                record["progress"] |= estimate_progress(analyzer.timeline, record)
        except Exception as error:
            self._log_error_once("the live analysis", "Summaries and findings", error)
            return [record]
        return [record, *derived_records]

    def get_stall_timeout(
        self, host: str, run_id: str, configured_timeout: float | None, live_step_count: int
    ) -> float | None:
        """Return `StallDetector.get_stall_timeout` for the run, or None if the run is not open."""
        analyzer = self._stream_analyzer.open_runs.get((host, run_id))
        if analyzer is None:
            return None
        return analyzer.history.stall_detector.get_stall_timeout(configured_timeout, live_step_count)

    def process_finding(self, finding: FindingRecord) -> None:
        """Store the evidence that the daemon has added to `finding`, for the run's summary."""
        self._stream_analyzer.process_record(finding)

    def get_run_summaries(self) -> list[RunSummary]:
        return [summarize_run(analyzer) for analyzer in self._stream_analyzer.runs]

    def _log_rule_error(self, kind: str, error: Exception) -> None:
        self._log_error_once(f"the {kind} rule", "Its findings", error)

    def _log_error_once(self, component: str, affected_output: str, error: Exception) -> None:
        if component in self._failed_components:
            return
        self._failed_components.add(component)
        log.warning(
            "%s failed with %r. %s may be missing, but recording continues. This is a bug in sysmon; "
            "rerun with -v for the traceback.",
            component,
            error,
            affected_output,
        )
        log.debug("traceback of the failure in %s:", component, exc_info=error)
