"""The data that a run's recording is known to lack."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING

from sysmon import formatting
from sysmon.analysis.model.finding import format_count
from sysmon.analysis.model.timeline import is_run_start
from sysmon.schema.records import get_event_name

if TYPE_CHECKING:
    from sysmon.schema.record_types.records import GapRecord, TimelineRecord


class DataLossTracker:
    def __init__(self, first_record: TimelineRecord) -> None:
        self._late_start_position: str | None = None
        if not is_run_start(first_record):
            self._late_start_position = _format_position_or_time(first_record)
        self._daemon_crash_position: str | None = None  # Of the first crash.
        self._lost_counts: Counter[str] = Counter()  # By singular noun.

    def add_gap(self, gap: GapRecord) -> None:
        if gap["lost"] in ("events", "records"):
            self._lost_counts[gap["lost"].removesuffix("s")] += gap["count"] or 0

    def process_record(self, previous_record: TimelineRecord, record: TimelineRecord) -> None:
        if (
            record["type"] == "event"
            and record.get("event") == "run_resume"
            and record is not previous_record
            and get_event_name(previous_record) != "daemon_stop"
            and self._daemon_crash_position is None
        ):
            self._daemon_crash_position = _format_position_or_time(previous_record)

    def describe_losses(self) -> str | None:
        """Return the losses as clauses of one sentence, or None if there are none."""
        clauses = []
        if self._late_start_position:
            clauses.append(f"the recording starts late, at {self._late_start_position}")
        if self._daemon_crash_position:
            clauses.append(
                f"the daemon died after {self._daemon_crash_position}, and its unwritten data was lost"
            )
        for noun, count in self._lost_counts.items():
            clauses.append(f"the recording lacks {format_count(count, noun)}")
        return "; ".join(clauses) or None


def _format_position_or_time(record: TimelineRecord) -> str:
    return formatting.format_position(record) or str(record["time"])
