"""Filters records and summaries by run, epoch and phase."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from sysmon.analysis.offline.merged_run import MergedRun
from sysmon.analysis.summary import list_phase_rows
from sysmon.errors import SysmonError

if TYPE_CHECKING:
    from sysmon.schema.record_types.records import EventRecord, ProgressRecord, Record
    from sysmon.schema.record_types.run import ActivityEntry
    from sysmon.schema.record_types.summary import PhaseRow, RunSummary

_NO_MATCH_MESSAGE = (
    "No data matches `--epoch` and `--phase`. Run `sysmon summary` to list the epochs and phases."
)


class RecordFilter(NamedTuple):
    """An empty `epochs` matches every epoch, and an empty `phases` matches every phase."""

    epochs: Collection[range] = ()
    phases: Collection[str] = ()

    @property
    def is_active(self) -> bool:
        return bool(self.epochs or self.phases)

    def matches_position(self, epoch: int | None, phase: str | None) -> bool:
        if self.phases and phase not in self.phases:
            return False
        if not self.epochs:
            return True
        return epoch is not None and any(int(epoch) in epoch_range for epoch_range in self.epochs)

    def filter_phases(self, run: RunSummary) -> Iterator[tuple[int | None, PhaseRow]]:
        """Yield the epoch and the row of each matching phase."""
        for epoch in run["epochs"]:
            for row in list_phase_rows(epoch):
                if self.matches_position(epoch["epoch"], row["phase"]):
                    yield epoch["epoch"], row

    def filter_records(
        self, records: Iterable[Record], runs: Collection[tuple[str, str]] | None
    ) -> Iterator[Record]:
        """Yield the matching records, and all header and hardware records.

        `runs` has the (host, run id) pairs to keep, and None keeps all. An `activity` entry is matched by its
        own epoch and phase, which may differ from its record's. Raises SysmonError if the epochs and phases
        match nothing.
        """
        has_match = False
        for record in records:
            if record["type"] in ("header", "hardware"):
                yield record
                continue
            run_id = record["run_id"] if "run_id" in record else None
            if runs is not None and (record.get("host"), run_id) not in runs:
                continue
            filtered_record = self._filter_record(record) if self.is_active else record
            if filtered_record is not None:
                has_match = True
                yield filtered_record
        if self.is_active and not has_match:
            raise SysmonError(_NO_MATCH_MESSAGE)

    def require_matches(self, runs: list[MergedRun]) -> list[MergedRun]:
        """Return `runs`, or raise SysmonError if none of their phases matches."""
        if self.is_active and not any(any(self.filter_phases(run.summary)) for run in runs):
            raise SysmonError(_NO_MATCH_MESSAGE)
        return runs

    def _filter_record(self, record: Record) -> Record | None:
        if record["type"] in ("snapshot", "event"):
            return self._filter_progress_record(record)
        epoch = record["epoch"] if "epoch" in record else None
        phase = record["phase"] if "phase" in record else None
        return record if self.matches_position(epoch, phase) else None

    def _filter_progress_record(self, record: ProgressRecord) -> ProgressRecord | None:
        activity = [
            entry
            for entry in record.get("activity", ())
            if self.matches_position(entry["epoch"], entry["phase"])
        ]
        if not self.matches_position(record.get("epoch"), record.get("phase")):
            return _create_activity_record(record, activity) if activity else None
        filtered_record = record.copy()
        # The transitions would reintroduce the epochs and phases that are filtered out.
        filtered_record.pop("transitions", None)
        if "activity" in record:
            filtered_record["activity"] = activity
        return filtered_record


def _create_activity_record(source: ProgressRecord, activity: list[ActivityEntry]) -> EventRecord:
    """Return an event record for the matching `activity` of `source`, which itself does not match."""
    return {
        "type": "event",
        "time": source["time"],
        "host": source["host"],
        "event": "activity",
        "run": source["run"],
        "step": source["step"],
        "run_id": source["run_id"],
        "progress": source["progress"],
        "epoch": activity[-1]["epoch"],
        "phase": activity[-1]["phase"],
        "activity": activity,
    }
