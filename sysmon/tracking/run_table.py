"""The open runs, and the IDs of recently closed runs."""

from __future__ import annotations

import os
from collections import deque
from typing import TYPE_CHECKING

from sysmon.tracking.event_details import create_end_event
from sysmon.tracking.exit_status import get_final_termination
from sysmon.tracking.run_state import RunEvent, RunState

if TYPE_CHECKING:
    from sysmon.schema.record_types.tags import RecordDetails

_RUN_ID_BYTES = 6


def generate_run_id() -> str:
    return os.urandom(_RUN_ID_BYTES).hex()


class RunTable:
    def __init__(self, max_closed_count: int) -> None:
        self.runs: list[RunState] = []  # Oldest first.
        self._closed_run_ids: deque[str] = deque(maxlen=max_closed_count)

    def is_closed(self, run_id: str | None) -> bool:
        return run_id in self._closed_run_ids

    def is_id_used(self, run_id: str) -> bool:
        return self.is_closed(run_id) or any(run.id == run_id for run in self.runs)

    def close_if_ended(self, run: RunState, details: RecordDetails | None = None) -> list[RunEvent]:
        """Close `run` if all its ranks and commands have ended. Return its `run_end` event, or no event."""
        if run.commands or not run.have_ranks_ended():
            return []
        self.runs.remove(run)
        self._closed_run_ids.append(run.client_run_id or run.id)
        return [create_end_event(run, get_final_termination(run), details or {})]
