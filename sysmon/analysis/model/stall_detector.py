"""Measures a run's inactivity, and derives the stall timeout from the inactivity seen in each phase."""

from __future__ import annotations

from typing import TYPE_CHECKING

from sysmon.analysis.model.pause_tracker import PauseTracker
from sysmon.analysis.model.threshold import Threshold
from sysmon.analysis.model.timeline import Timeline
from sysmon.analysis.model.timeline_update import TimelineUpdate
from sysmon.protocol.event_names import BOUNDARY_EVENTS

if TYPE_CHECKING:
    from sysmon.schema.record_types.records import ProgressRecord

MIN_STEPS = Threshold(
    10, "count", "Steps after which a run or a phase is known. Fewer don't show its normal step time."
)
INACTIVITY_FACTOR = Threshold(
    5, "factor", "The timeout is at least this multiple of the longest step or gap so far, since those recur."
)
MIN_TIMEOUT = Threshold(
    10.0, "seconds", "Minimum timeout in a known phase. Shorter delays are common on shared storage."
)
AGE_FRACTION = Threshold(
    0.25, "fraction", "Of the run's age: the timeout in a known phase grows, to allow for rare long delays."
)
MAX_AGE_TIMEOUT = Threshold(300, "seconds", "Caps `AGE_FRACTION`, so that a late hang is reported promptly.")
NEW_PHASE_MIN_TIMEOUT = Threshold(
    60, "seconds", "Minimum timeout in a new phase, a checkpoint or no phase, whose duration is unknown."
)
NEW_PHASE_AGE_FRACTION = Threshold(0.5, "fraction", "Replaces `AGE_FRACTION` in those phases.")
NEW_PHASE_MAX_AGE_TIMEOUT = Threshold(1800, "seconds", "Replaces `MAX_AGE_TIMEOUT` in those phases.")
STARTUP_MIN_TIMEOUT = Threshold(
    1800, "seconds", "Minimum timeout before the run has `MIN_STEPS` steps, since it may be compiling."
)


class StallDetector:
    def __init__(self, timeline: Timeline) -> None:
        self.inactive_seconds = 0.0  # Since the last event of any rank, as of the latest record.
        self.ended_inactive_seconds = 0.0  # The inactivity that the latest record ended, or 0.
        self.configured_timeout: float | None = None  # The latest snapshot's `stall_after_seconds`.
        self._timeline = timeline
        self._max_inactive_seconds_by_phase: dict[str | None, float] = {}
        self._steps_by_phase: dict[str | None, int] = {}
        self._completed_phases: set[str | None] = set()
        self._run_age_seconds = 0.0  # Excludes pauses.
        self._last_record_time: float | None = None
        self._paused_seconds = 0.0

    def process_update(self, update: TimelineUpdate, record: ProgressRecord, pause: PauseTracker) -> None:
        timeline = self._timeline
        register_phase = timeline.phase_tracker.register_phase
        elapsed_seconds = timeline.now - (self._last_record_time or timeline.now)
        self._last_record_time = timeline.now
        if record["type"] == "snapshot":
            self.configured_timeout = record.get("stall_after_seconds")

        previous_seconds = self.inactive_seconds
        if pause.is_paused:
            self.inactive_seconds = 0
            self._paused_seconds += elapsed_seconds
        else:
            self.inactive_seconds = record["progress"].get("silent_seconds") or 0
        self._run_age_seconds = timeline.now - timeline.start_time - self._paused_seconds

        self.ended_inactive_seconds = 0
        has_resumed = (
            update.step_stats or update.event in BOUNDARY_EVENTS or self.inactive_seconds < previous_seconds
        )
        if has_resumed and not timeline.end and not pause.is_excluding:
            ended_seconds = previous_seconds
            if not update.step_stats:
                ended_seconds = max(ended_seconds, previous_seconds + elapsed_seconds - self.inactive_seconds)
            self.ended_inactive_seconds = ended_seconds
            self._update_max_inactivity(register_phase(update.previous_key[1]), ended_seconds)

        for stats in update.step_stats:
            phase = register_phase(stats.phase)
            self._steps_by_phase[phase] = self._steps_by_phase.get(phase, 0) + stats.step_count
            self._update_max_inactivity(phase, 0 if pause.is_excluding else stats.step_worst_seconds or 0)
        for boundary in update.coalesced_boundaries:
            if boundary.event == "phase_end":
                self._completed_phases.add(register_phase(boundary.previous_key[1]))
        if update.event == "phase_end":
            self._completed_phases.add(register_phase(update.key_before_event[1]))

    @property
    def has_stalled(self) -> bool:
        # This runs for every record, and no timeout is below the minimum.
        if self.inactive_seconds < (self.configured_timeout or MIN_TIMEOUT.value):
            return False
        timeout = self.get_stall_timeout(self.configured_timeout)
        return timeout is not None and self.inactive_seconds >= timeout

    def get_stall_timeout(self, configured_timeout: float | None, live_step_count: int = 0) -> float | None:
        """Return the stall timeout in seconds, or None if detection is disabled or there is no step yet.

        `configured_timeout` is `--stall-after`: None selects the adaptive timeout, and 0 disables detection.
        `live_step_count` is the daemon's count, which includes the steps that are in no record yet.
        """
        if configured_timeout is not None:
            return configured_timeout or None
        step_count = sum(self._steps_by_phase.values())
        if not step_count:
            return MIN_TIMEOUT.value if live_step_count >= MIN_STEPS.value else None
        longest_seconds = max(self._max_inactive_seconds_by_phase.values(), default=0)
        if step_count < MIN_STEPS.value:
            return max(STARTUP_MIN_TIMEOUT.value, INACTIVITY_FACTOR.value * longest_seconds)
        phase = self._timeline.phase_tracker.registered_key[1]
        if self._is_phase_known(phase):
            return max(
                MIN_TIMEOUT.value,
                INACTIVITY_FACTOR.value * self._max_inactive_seconds_by_phase.get(phase, 0),
                min(AGE_FRACTION.value * self._run_age_seconds, MAX_AGE_TIMEOUT.value),
            )
        return max(
            NEW_PHASE_MIN_TIMEOUT.value,
            INACTIVITY_FACTOR.value * longest_seconds,
            min(NEW_PHASE_AGE_FRACTION.value * self._run_age_seconds, NEW_PHASE_MAX_AGE_TIMEOUT.value),
        )

    def _is_phase_known(self, phase: str | None) -> bool:
        if self._steps_by_phase.get(phase, 0) >= MIN_STEPS.value:
            return True
        return phase in self._completed_phases and phase not in (None, "checkpoint")

    def _update_max_inactivity(self, phase: str | None, seconds: float) -> None:
        if seconds >= self._max_inactive_seconds_by_phase.get(phase, 0):
            self._max_inactive_seconds_by_phase[phase] = seconds
