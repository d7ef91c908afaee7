"""One rank makes the others wait."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from sysmon import formatting
from sysmon.analysis.model.counter_window import CounterWindow
from sysmon.analysis.model.finding import Finding, create_time_finding, format_fraction
from sysmon.analysis.model.history import RunHistory
from sysmon.analysis.model.rule import Detector, Rule, Schedule
from sysmon.analysis.model.threshold import Threshold, collect_thresholds

if TYPE_CHECKING:
    from sysmon.analysis.model.counter_window import AccumulatedEvent
    from sysmon.schema.record_types.finding import Evidence

    class StragglerEvidence(Evidence, total=False):
        rank: int
        host: str
        rank_seconds: float
        others_seconds: float


MIN_LAG_FRACTION = Threshold(
    0.2, "fraction", "Of a step: the slowest rank's lag behind the median rank. Ranks always differ somewhat."
)
MIN_LAG = Threshold(0.002, "seconds", "Per step. A smaller lag is scheduling jitter.")
MIN_TIME_FRACTION = Threshold(
    0.1, "fraction", "Of wall time that the lag costs, since steps may be a small part of the run."
)


class StepComponent(NamedTuple):
    description: str
    advice: str


# By id, in the order in which they are checked.
_STEP_COMPONENTS = {
    "data_wait": StepComponent(
        "waiting for data",
        "Distribute the data evenly across ranks, and check that rank's storage and data loader workers.",
    ),
    "outside_model": StepComponent(
        "outside the model", "Look for work that only that rank does, such as logging."
    ),
    "before_backward": StepComponent(
        "before the backward pass", "Check that rank's GPU and CPU cores, and whether its batches are larger."
    ),
}


class RankTiming(NamedTuple):
    """One rank's mean step in a window."""

    rank: int
    host: str
    window: CounterWindow
    steps_per_second: float
    step_seconds: float
    seconds_by_component: dict[str, float]


class StragglerDetector(Detector):
    def detect_finding(self, history: RunHistory) -> Finding | None:
        for window in history.get_windows():
            if finding := _find_straggler(_get_rank_timings(history, window), include_host=False):
                return finding
        return None


def check_across_nodes(nodes: list[RunHistory]) -> Finding | None:
    """Each node's window starts after the same warm-up, so the nodes' clocks need not agree."""
    timings: dict[int, RankTiming] = {}
    for history in nodes:
        if window := history.get_run_window():
            timings |= _get_rank_timings(history, window)
    return _find_straggler(timings, include_host=True)


def _find_straggler(timings: dict[int, RankTiming], *, include_host: bool) -> Finding | None:
    """Synchronization makes all steps equally long, so ranks are compared on the components before it."""
    if len(timings) <= 1:
        return None
    for component_id in _STEP_COMPONENTS:
        if not all(component_id in timing.seconds_by_component for timing in timings.values()):
            continue
        if finding := _check_component(timings, component_id, include_host=include_host):
            return finding
    return None


def _check_component(
    timings: dict[int, RankTiming], component_id: str, *, include_host: bool
) -> Finding | None:
    seconds_by_rank = {rank: timing.seconds_by_component[component_id] for rank, timing in timings.items()}
    slowest = timings[max(seconds_by_rank, key=lambda rank: (seconds_by_rank[rank], rank))]
    slowest_seconds = seconds_by_rank[slowest.rank]
    # The low median. `statistics` would add 1 MiB to the daemon.
    median_seconds = sorted(seconds_by_rank.values())[(len(seconds_by_rank) - 1) // 2]
    lag_seconds = slowest_seconds - median_seconds
    if lag_seconds < max(MIN_LAG.value, MIN_LAG_FRACTION.value * slowest.step_seconds):
        return None
    fraction = lag_seconds * slowest.steps_per_second
    if fraction < MIN_TIME_FRACTION.value:
        return None
    component = _STEP_COMPONENTS[component_id]
    subject = f"Rank {slowest.rank}, on {slowest.host}," if include_host else f"Rank {slowest.rank}"
    message = (
        f"{subject} makes the others wait for {format_fraction(fraction)} of the time: it spends "
        f"{formatting.format_duration(slowest_seconds)} per step {component.description}, and the median "
        f"rank spends {formatting.format_duration(median_seconds)}."
    )
    evidence: StragglerEvidence = {
        "rank": slowest.rank,
        "host": slowest.host,
        "rank_seconds": slowest_seconds,
        "others_seconds": median_seconds,
    }
    return create_time_finding(
        RULE.kind, fraction, message, component.advice, window=slowest.window, evidence=evidence
    )


def _get_rank_timings(history: RunHistory, window: CounterWindow) -> dict[int, RankTiming]:
    phase = window.main_phase
    ranks = window.list_ranks(phase, "steps")

    def get_mean_seconds(event: AccumulatedEvent, rank: str) -> float:
        if len(ranks) > 1:
            total_seconds = window.get_delta(("rank", phase, event, rank))
        else:  # A node with one rank records no seconds by rank.
            total_seconds = window.get_delta(("seconds", phase, event))
        return total_seconds / window.get_delta(("rank", phase, "steps", rank))

    timings = {}
    for rank in ranks:
        steps_per_second = window.get_rate(("rank", phase, "steps", rank))
        if not steps_per_second:
            continue
        step = get_mean_seconds("step", rank)
        data_wait = get_mean_seconds("data_wait", rank)
        forward = get_mean_seconds("forward_pass", rank)
        backward = get_mean_seconds("backward_pass", rank)
        components = {"data_wait": data_wait}
        if forward:
            components["before_backward"] = data_wait + forward
        # On a GPU, it is a fast rank that waits outside the model, wherever it next reads a result.
        if forward and backward and not history.gpus:
            gradient = get_mean_seconds("gradient_calculation", rank)
            components["outside_model"] = step - data_wait - forward - backward - gradient
        timing = RankTiming(int(rank), history.timeline.host, window, steps_per_second, step, components)
        timings[timing.rank] = timing
    return timings


RULE = Rule(
    kind="straggler",
    description="One rank takes longer than the others to reach each step's synchronization.",
    schedule=Schedule.PERIODIC,
    detector=StragglerDetector,
    thresholds=collect_thresholds(globals()),
    symptoms=("input_bound", "slowdown", "gpu_idle"),
)
