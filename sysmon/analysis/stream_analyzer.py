"""Groups records into runs, and determines when a phase, an epoch or a run can be summarized."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING

from sysmon.analysis import summary
from sysmon.analysis.model.finding import Finding
from sysmon.analysis.model.phase_tracker import SpanKey
from sysmon.analysis.model.timeline import Timeline, get_job, is_run_start
from sysmon.analysis.run_analyzer import RuleErrorHandler, RunAnalyzer
from sysmon.schema.records import get_event_name

if TYPE_CHECKING:
    from sysmon.schema.record_types.job import RankSection
    from sysmon.schema.record_types.records import (
        FindingRecord,
        GapRecord,
        Record,
        RecordOrigin,
        RunSummaryRecord,
        SummaryRecord,
        TimelineRecord,
    )
    from sysmon.schema.record_types.run import PositionTags

    class _RequiredOrigin(RecordOrigin):
        run: str

    class _Origin(_RequiredOrigin, total=False):
        """The first keys of a derived record: `AnalysisOrigin` without `run_id`, which comes last."""

        note_codes: Sequence[str]


RunKey = tuple[str, str]  # A host and a run id.

# These bound a daemon's memory.
_MAX_RETAINED_RUNS = 8
_MAX_PENDING_SUMMARIES = 16


class StreamAnalyzer:
    """With `live`, memory is bounded, and `process_record` returns finding and summary records.

    An exception in a rule is passed to `on_rule_error`. Without that handler, `process_record` raises
    it after the other rules have run, so that an incomplete analysis never looks like a clean one.
    """

    def __init__(self, *, live: bool, on_rule_error: RuleErrorHandler | None = None) -> None:
        self.runs: deque[RunAnalyzer] = deque(maxlen=_MAX_RETAINED_RUNS if live else None)  # Oldest first.
        self.open_runs: dict[RunKey, RunAnalyzer] = {}
        self.last_analyzer: RunAnalyzer | None = None  # The one that processed the latest record, if any.
        self._is_live = live
        self._on_rule_error = on_rule_error or self._defer_rule_error
        self._rule_error: Exception | None = None
        self._pending_summaries: dict[RunKey, list[SpanKey]] = {}

    def process_record(self, record: Record) -> list[FindingRecord | SummaryRecord]:
        """Return the records that are derived from `record`. There are none unless `live` is set."""
        self.last_analyzer = None
        self._rule_error = None
        derived_records: list[FindingRecord | SummaryRecord] = []
        if record["type"] in ("snapshot", "event", "metrics"):
            if run_id := record.get("run_id"):
                derived_records = self._process_run_record(record, (record["host"], run_id))
        elif record["type"] == "finding":
            self._restore_finding(record)
        elif record["type"] == "gap":
            self._add_gap(record)
        if self._rule_error:
            raise self._rule_error
        return derived_records

    def _defer_rule_error(self, kind: str, error: Exception) -> None:
        self._rule_error = self._rule_error or error

    def _restore_finding(self, record: FindingRecord) -> None:
        for analyzer in reversed(self.runs):
            if (analyzer.timeline.host, analyzer.timeline.run_id) == (record["host"], record.get("run_id")):
                analyzer.restore_finding(record)
                return

    def _add_gap(self, gap: GapRecord) -> None:
        """A gap without a run id applies to every open run on its host."""
        for (host, run_id), analyzer in self.open_runs.items():
            if host == gap["host"] and (not gap.get("run_id") or gap["run_id"] == run_id):
                analyzer.data_loss.add_gap(gap)

    def _process_run_record(self, record: TimelineRecord, key: RunKey) -> list[FindingRecord | SummaryRecord]:
        analyzer = self.open_runs.get(key)
        # Ranks derive the run id from the launch, so a relaunch may reuse it.
        if analyzer is None or is_run_start(record):
            self._pending_summaries.pop(key, None)
            analyzer = RunAnalyzer(record, bounded=self._is_live, on_rule_error=self._on_rule_error)
            self.open_runs[key] = analyzer
            self.runs.append(analyzer)
        self.last_analyzer = analyzer
        findings = analyzer.process_record(record)
        timeline = analyzer.timeline
        if timeline.end:
            del self.open_runs[key]
        if not self._is_live:
            return []

        origin = _create_origin(record, timeline)
        derived_records: list[FindingRecord | SummaryRecord] = [
            _create_finding_record(finding, origin, record, timeline.run_id) for finding in findings
        ]
        for span_key in self._pop_due_spans(record, key, has_ended=timeline.end is not None):
            if span_record := _create_span_record(timeline, span_key, origin):
                derived_records.append(span_record)
        if timeline.end:
            derived_records.append(_create_run_record(analyzer, origin))
        return derived_records

    def _pop_due_spans(self, record: TimelineRecord, key: RunKey, *, has_ended: bool) -> list[SpanKey]:
        """Return the ended spans that every rank has left. A span with no phase stands for its epoch."""
        pending_spans = self._pending_summaries.pop(key, [])
        event = get_event_name(record)
        if event == "phase_end":
            pending_spans.append((record["epoch"], record["phase"]))
        elif event == "epoch_end":
            pending_spans.append((record["epoch"], None))
        due_spans = []
        while pending_spans and (
            has_ended
            or len(pending_spans) > _MAX_PENDING_SUMMARIES
            or not _is_waiting_for_rank(pending_spans[0], record)
        ):
            due_spans.append(pending_spans.pop(0))
        if pending_spans:
            self._pending_summaries[key] = pending_spans
        return due_spans


def _create_origin(record: TimelineRecord, timeline: Timeline) -> _Origin:
    origin: _Origin = {"time": record["time"], "host": record["host"], "run": timeline.name}
    if "note_codes" in record:
        origin["note_codes"] = record["note_codes"]
    return origin


def _create_finding_record(
    finding: Finding, origin: _Origin, position: PositionTags, run_id: str
) -> FindingRecord:
    return {
        "type": "finding",
        **origin,
        **finding.to_json(),
        "epoch": position["epoch"],
        "phase": position["phase"],
        "step": position["step"],
        "run_id": run_id,
    }


def _create_span_record(timeline: Timeline, span_key: SpanKey, origin: _Origin) -> SummaryRecord | None:
    epoch, phase = span_key
    if epoch not in timeline.epochs:  # It was merged into the totals while another rank caught up.
        return None
    spans = timeline.get_epoch_spans(epoch)
    if phase is None:
        epoch_summary = summary.summarize_epoch(epoch, spans)
        return {"type": "summary", **origin, "scope": "epoch", **epoch_summary, "run_id": timeline.run_id}
    if phase not in spans:
        return None
    phase_summary = summary.summarize_phase(phase, spans[phase])
    return {
        "type": "summary",
        **origin,
        "scope": "phase",
        "epoch": epoch,
        **phase_summary,
        "run_id": timeline.run_id,
    }


def _create_run_record(analyzer: RunAnalyzer, origin: _Origin) -> RunSummaryRecord:
    return {"type": "summary", **origin, "scope": "run", **summary.summarize_run_overview(analyzer)}


def _is_waiting_for_rank(span_key: SpanKey, record: TimelineRecord) -> bool:
    """Return whether another rank has not left the span, so that its last steps are still to come."""
    if record["type"] == "metrics":
        return True
    epoch, phase = span_key
    running_ranks = [rank for rank in get_job(record).get("ranks", ()) if rank["status"] == "running"]
    return any(
        (rank["epoch"] == epoch and phase in (None, rank["phase"])) or _is_rank_behind(rank, epoch)
        for rank in running_ranks[1:]
    )


def _is_rank_behind(rank: RankSection, epoch: int | None) -> bool:
    """Each rank has its own connection, so its start of `epoch` may be read after another rank's end."""
    if epoch is None:
        return False
    if rank["epoch"] is None:
        return rank["step"] is None
    return rank["epoch"] < epoch
