"""Undoes the division of a loss for gradient accumulation.

`(loss / 4).backward()` and `((a + b) / 4).backward()` look alike. What tells them apart is the number of
backward passes in the optimizer step: accumulation divides so that their weights add up to 1.
"""

from collections import Counter
from dataclasses import dataclass
from math import isclose
from typing import Any

from sysmon.client.deferred_scalar import DeferredScalar
from sysmon.instrumentation.call_stack import CallSite
from sysmon.instrumentation.pytorch.loss import ScriptLoss
from sysmon.instrumentation.training_reporter import TrainingReporter
from sysmon.protocol import note_codes

_TOLERANCE = 1e-4  # A reciprocal such as 1/3 may have been rounded to single precision.


@dataclass(slots=True)
class BackwardPass:
    value: float | DeferredScalar | None
    site: CallSite | None
    loss: ScriptLoss  # Without its tensor, which would keep the autograd graph alive.
    optimizer_ids: frozenset[int] = frozenset()  # Those whose parameters it reaches. Empty if unknown.
    samples: int | None = None


def count_terms(passes: list[BackwardPass]) -> int:
    """Return how many lines of the script call `backward` equally often, as a GAN does for real and fake."""
    counts = Counter(backward_pass.site for backward_pass in passes)
    return len(counts) if len(set(counts.values())) == 1 else 1


class LossReporter:
    """Reports one optimizer's losses as the metric `name`."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.accumulation_count: float | None = None  # Known once a step has had that many passes.
        self.has_terms: bool | None = None  # Whether passes from different lines are terms of one loss.
        self._carried_count = 0  # Passes of the current step that were reported with the previous epoch.
        self._divides_for_mean = False  # An earlier step has shown that the divisor is the batch size.
        self._is_ambiguous = False  # The divisor has equaled both the batch size and the pass count.
        self._has_stepped = False
        self._first_step: list[BackwardPass] = []

    @property
    def is_settled(self) -> bool:
        return not self._first_step and not self._carried_count

    def report_passes(
        self, reporter: TrainingReporter, passes: list[BackwardPass], term_count: int, *, is_step: bool
    ) -> None:
        """`passes` ended with an optimizer step, or else with their epoch.

        Every `term_count` of them are the terms of one loss.
        """
        if is_step and passes:
            self._learn_accumulation(passes, term_count)
            is_first_step = not self._has_stepped
            self._has_stepped = True
            self._carried_count = 0
            # `if index % 4 == 0: optimizer.step()` makes the first step shorter than the others.
            has_divisor = type(passes[0].loss.divisor) is float
            if is_first_step and has_divisor and self.accumulation_count is None and term_count == 1:
                self._first_step = passes
                return
        elif not is_step:
            self._carried_count += len(passes)
        self.flush(reporter)
        self._report_values(reporter, passes, term_count, is_step)

    def flush(self, reporter: TrainingReporter) -> None:
        """Report the first step, which was waiting for the second."""
        passes = self._first_step
        self._first_step = []
        self._report_values(reporter, passes, 1, True)

    def _learn_accumulation(self, passes: list[BackwardPass], term_count: int) -> None:
        count = (len(passes) + self._carried_count) / term_count
        is_divided = count > 1 and all(
            _is_close(backward_pass.loss.divisor, count) for backward_pass in passes
        )
        if is_divided and not all(map(_may_be_mean, passes)):
            self.accumulation_count = count

    def _report_values(
        self, reporter: TrainingReporter, passes: list[BackwardPass], term_count: int, is_step: bool
    ) -> None:
        if not passes:
            return
        factors = self._find_factors(passes, term_count, is_step)
        for backward_pass, factor in zip(passes, factors, strict=True):
            value = backward_pass.value
            loss = backward_pass.loss
            if factor is None or loss.note:
                reporter.add_note(loss.note or note_codes.LOSS_DIVIDED)
            elif value is not None:
                reporter.add_scalar(self.name, value, backward_pass.samples, factor * loss.scale * term_count)

    def _find_factors(self, passes: list[BackwardPass], term_count: int, is_step: bool) -> list[float | None]:
        """Return what each value must be multiplied by, or None where that is ambiguous."""
        divisors = [backward_pass.loss.divisor for backward_pass in passes]
        unchanged: list[float | None] = [1.0] * len(passes)
        unknown: list[float | None] = [None] * len(passes)
        if all(_is_close(divisor, self.accumulation_count) for divisor in divisors):
            return divisors
        if is_step and len(passes) == term_count:
            return unchanged
        if any(backward_pass.loss.is_compiled for backward_pass in passes):
            return unknown
        if any(divisor is None for divisor in divisors):
            return unchanged
        if not all(type(divisor) is float for divisor in divisors):
            # One tensor for the whole step is its token count. One for each pass makes a masked mean.
            return unknown if all(divisor is divisors[0] for divisor in divisors) else unchanged
        total_samples = sum(backward_pass.samples or 0 for backward_pass in passes)
        if all(
            backward_pass.loss.is_sum
            and backward_pass.samples
            and backward_pass.loss.divisor == total_samples
            for backward_pass in passes
        ):
            return [total_samples / (backward_pass.samples or 1) for backward_pass in passes]
        are_means = all(map(_may_be_mean, passes))
        if _is_close(sum(1 / divisor for divisor in divisors), term_count) and not self._divides_for_mean:
            self._is_ambiguous |= are_means
            return unknown if are_means else divisors
        if self._is_ambiguous and len(set(divisors)) == 1:  # A shorter step doesn't resolve it.
            return unknown
        self._divides_for_mean |= are_means and is_step
        if are_means or len(set(divisors)) > 1 or divisors[0] < len(passes) / term_count:
            return unchanged
        return unknown


def _is_close(divisor: Any, expected: float | None) -> bool:
    return type(divisor) is float and expected is not None and isclose(divisor, expected, rel_tol=_TOLERANCE)


def _may_be_mean(backward_pass: BackwardPass) -> bool:
    """Return whether the loss is a sum that is divided by the batch size."""
    loss = backward_pass.loss
    batch_size = backward_pass.samples or loss.summed_rows
    return loss.is_sum and (batch_size is None or _is_close(loss.divisor, batch_size))
