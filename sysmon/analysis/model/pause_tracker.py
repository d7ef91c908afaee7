"""The interval of a run that a deliberate pause distorts, which the rules must not see."""

from __future__ import annotations

from typing import TYPE_CHECKING

from sysmon.analysis.model.window_tracker import RANK_DELAY_SECONDS

if TYPE_CHECKING:
    from sysmon.schema.record_types.records import ProgressRecord


class PauseTracker:
    """The interval starts with the pause and ends once the step that spans it has been reported."""

    def __init__(self) -> None:
        self.is_paused = False
        self.is_excluding = False
        self._resumed_at: float | None = None

    def process_record(self, record: ProgressRecord, now: float, *, has_progress: bool) -> bool:
        """Return whether `record` is the last of an excluded interval."""
        if record["type"] == "event" and "pause" in record:
            self.is_paused = record["event"] == "pause_start"
            self.is_excluding = True
            self._resumed_at = None
        elif record["type"] == "event" and record.get("event") == "run_resume":
            self.is_paused = False  # A new daemon reports a pause that is still in progress.
        elif self.is_excluding and not self.is_paused and has_progress:
            self._resumed_at = self._resumed_at or now
            self.is_excluding = now < self._resumed_at + RANK_DELAY_SECONDS
            return not self.is_excluding
        return False
