"""Selects the counter samples that delimit the windows over which rules measure."""

from sysmon.analysis.model.counter_window import CounterSample, CounterWindow, DownsampledSeries
from sysmon.analysis.model.threshold import Threshold

WARM_UP = Threshold(
    5.0, "seconds", "Excluded after the first step of a run without epochs, while caches and allocators fill."
)
MIN_EPOCH_WARM_UP = Threshold(
    1, "seconds", "With epochs, the warm-up is the first epoch, but at least this, since epochs may be tiny."
)
MAX_EPOCH_WARM_UP = Threshold(20.0, "seconds", "Ends the warm-up during a long first epoch.")
MIN_TIMED_STEPS = Threshold(10, "count", "Timed steps that a window needs, so that no single step dominates.")
MIN_WINDOW = Threshold(4, "seconds", "Duration that a window needs after the warm-up, to average out jitter.")
MIN_FINAL_WINDOW = Threshold(2, "seconds", "Replaces `MIN_WINDOW` at the run's end, when no more data comes.")
MIN_SHORT_RUN_WINDOW = Threshold(
    3, "seconds", "A run that ends sooner is measured with its warm-up, if its steps took this long."
)
MIN_STEPLESS_WINDOW = Threshold(
    60, "seconds", "Duration that a run without steps needs, since it may still be starting."
)
MIN_FINAL_STEPLESS_WINDOW = Threshold(5, "seconds", "Replaces `MIN_STEPLESS_WINDOW` at the run's end.")
RECENT_WINDOW = Threshold(
    600.0,
    "seconds",
    "A long run's last window is also checked alone, since its mean would hide a new problem.",
)
MIN_EPOCH = Threshold(0.2, "seconds", "Shorter epochs are too noisy to compare, and are grouped.")

_MIN_SAMPLE_SPACING_SECONDS = 0.9  # Slightly below the default snapshot interval.
RANK_DELAY_SECONDS = 1  # Every rank reports a step within this time of the first.


class WindowTracker:
    """Windows end at the last progress, so inactivity counts only once it is over."""

    def __init__(self, first_sample: CounterSample) -> None:
        self.has_steps = False
        self.latest_sample = first_sample
        self.epoch_series = DownsampledSeries(MIN_EPOCH.value)  # The start of each epoch.
        self.time_series = DownsampledSeries(_MIN_SAMPLE_SPACING_SECONDS)
        self._start_sample = first_sample
        self._warm_up_sample: CounterSample | None = None  # The end of the warm-up.
        self._recent_samples: list[CounterSample] = []  # The last two edges of a `RECENT_WINDOW`.
        self._restart_time: float | None = None

    @property
    def is_steady(self) -> bool:
        """Whether the warm-up is over, and no restart is pending."""
        return self._warm_up_sample is not None and not self._restart_time

    def add_sample(self, sample: CounterSample, *, has_new_steps: bool) -> None:
        if sample.epoch is not None and sample.epoch != self.latest_sample.epoch:
            self.epoch_series.add_sample(sample)
        self.latest_sample = sample
        if has_new_steps and not self.has_steps:  # This excludes the first step, and so any compilation.
            self.has_steps = True
            self._start_sample = sample
            self.time_series = DownsampledSeries(_MIN_SAMPLE_SPACING_SECONDS)
        self.time_series.add_sample(sample)
        if self._restart_time and sample.time >= self._restart_time:
            self._restart_time = None
            self._start_sample = sample
            self._end_warm_up(sample)
        if self.has_steps and not self._warm_up_sample:
            if sample.time - self._start_sample.time >= self._get_warm_up_seconds(sample):
                self._end_warm_up(sample)
        elif self._recent_samples and sample.time - self._recent_samples[-1].time >= RECENT_WINDOW.value:
            self._recent_samples = [self._recent_samples[-1], sample]

    def restart_windows(self, now: float) -> None:
        """Start the windows again, once every rank has reported the step that is in progress at `now`."""
        self._restart_time = now + RANK_DELAY_SECONDS

    def skip_to(self, sample: CounterSample) -> None:
        """Replace the latest sample, and shift all the others so that the time in between is in no window."""
        seconds = sample.time - self.latest_sample.time
        self.latest_sample = sample
        self._start_sample = self._start_sample.shift_time(seconds)
        if self._warm_up_sample:
            self._warm_up_sample = self._warm_up_sample.shift_time(seconds)
        for samples in (self._recent_samples, self.epoch_series.samples, self.time_series.samples):
            samples[:] = [earlier_sample.shift_time(seconds) for earlier_sample in samples]

    def get_windows(self, *, has_ended: bool) -> list[CounterWindow]:
        if self._restart_time:
            return []
        full_window = CounterWindow(self._start_sample, self.latest_sample)
        if not self.has_steps:
            min_duration = MIN_FINAL_STEPLESS_WINDOW if has_ended else MIN_STEPLESS_WINDOW
            return [full_window] if full_window.seconds >= min_duration.value else []
        steady_window = CounterWindow(self._warm_up_sample or self.latest_sample, self.latest_sample)
        if _has_enough_data(steady_window, MIN_FINAL_WINDOW if has_ended else MIN_WINDOW):
            if len(self._recent_samples) == 2:
                return [steady_window, CounterWindow(*self._recent_samples)]
            return [steady_window]
        if has_ended and _has_enough_data(full_window, MIN_SHORT_RUN_WINDOW):
            return [full_window]
        return []

    def get_epoch_samples(self, *, has_finished: bool) -> list[CounterSample]:
        samples = self.epoch_series.samples
        if has_finished and samples and self.latest_sample.time > samples[-1].time + MIN_EPOCH.value:
            return [*samples, self.latest_sample]
        return samples

    def _get_warm_up_seconds(self, sample: CounterSample) -> float:
        if sample.epoch is None:
            return WARM_UP.value
        is_first_epoch = sample.epoch == self._start_sample.epoch
        return MAX_EPOCH_WARM_UP.value if is_first_epoch else MIN_EPOCH_WARM_UP.value

    def _end_warm_up(self, sample: CounterSample) -> None:
        self._warm_up_sample = sample
        self._recent_samples = [sample]


def _has_enough_data(window: CounterWindow, min_duration: Threshold) -> bool:
    if window.seconds < min_duration.value:
        return False
    step_count = sum(window.get_delta(("timed", phase)) for phase in window.list_phases("timed"))
    return step_count >= MIN_TIMED_STEPS.value
